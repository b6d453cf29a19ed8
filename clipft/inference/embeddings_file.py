"""The files of `clipft embed`, `.npz` and Parquet. Both are written without holding the embeddings."""

import contextlib
import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from clipft.checkpoint.format import refuse_newer
from clipft.data.picture_rows import PictureRows
from clipft.data.sources.storage import archives
from clipft.errors import ConfigError, DataError, first_line, require
from clipft.util import files

FORMAT = 1
_HEADER = b"clipft"  # in the Parquet file's metadata
_GROUP_BYTES = 16 * 2**20  # of embeddings in a row group, which is what a reader holds at once
_SAME_MODEL = 5e-4  # between fingerprints. Libraries and devices round differently, by about 1e-6


def refuse_unfit(path: Path) -> None:
    if path.exists():
        raise ConfigError(f"{path} exists, and is not overwritten. Name another out=.")
    if is_parquet(path):
        _arrow()
    elif path.suffix.lower() != ".npz":
        choices = " or ".join(f"out={path.with_suffix(suffix)}" for suffix in (".parquet", ".npz"))
        raise ConfigError(f"Embeddings are written as Parquet or for numpy. Use {choices}.")


def is_parquet(path: str | Path) -> bool:
    return os.fspath(path).lower().endswith(".parquet")


def write_embeddings(path: Path, batches: Iterable[tuple[list[str], np.ndarray]]) -> tuple[int, int]:
    """Returns the shape. An array's header holds its length, so the rows go to a temporary file first."""
    count = size = longest = 0
    with (
        files.output_file(path, lambda: refuse_unfit(path)) as partial,
        tempfile.TemporaryFile(dir=path.parent) as rows,
        tempfile.TemporaryFile("w+", dir=path.parent) as keys,
    ):
        for names, embeddings in batches:
            rows.write(embeddings.astype("<f4").tobytes())
            keys.writelines(json.dumps(name) + "\n" for name in names)
            count, size, longest = count + len(names), embeddings.shape[1], max(longest, *map(len, names))
        rows.seek(0)
        keys.seek(0)
        with zipfile.ZipFile(partial, "w") as archive:
            with _array(archive, "format", "<i8", ()) as member:
                member.write(FORMAT.to_bytes(8, "little"))
            with _array(archive, "embeddings", "<f4", (count, size)) as member:
                shutil.copyfileobj(rows, member)
            with _array(archive, "keys", f"<U{longest}", (count,)) as member:
                member.writelines(np.array(json.loads(line), f"<U{longest}").tobytes() for line in keys)
    return count, size


def _array(archive: zipfile.ZipFile, name: str, dtype: str, shape: tuple[int, ...]) -> IO[bytes]:
    member = archive.open(f"{name}.npy", "w", force_zip64=True)
    np.lib.format.write_array_header_1_0(member, {"descr": dtype, "fortran_order": False, "shape": shape})
    return member


def write_parquet(
    path: Path, batches: Iterable[tuple[Any, np.ndarray]], rows: PictureRows, model: dict[str, Any]
) -> tuple[int, int]:
    """Returns the shape. A batch has the numbers of a table's rows, or a folder's paths."""
    arrow, parquet = _arrow()
    layout, types = rows.layout, {}
    if layout and layout.file.format == "parquet":
        with archives.open_file(layout.file.path) as source:
            types = {column.name: column.type for column in parquet.read_schema(source)}
    table = arrow.table({name: _column(cells, types.get(name)) for name, cells in rows.columns.items()})
    header = {"format": FORMAT, "model": model, "folder": (layout and layout.root) or os.getcwd()}
    count, writer = 0, None
    with files.output_file(path, lambda: refuse_unfit(path)) as partial, contextlib.ExitStack() as stack:
        for keys, embeddings in _regrouped(batches):
            count, size = count + len(keys), embeddings.shape[1]
            group = table.take(keys) if layout else arrow.table({"image": _column(keys)})
            vectors = arrow.FixedSizeListArray.from_arrays(embeddings.ravel(), size)
            group = group.add_column(1, "embedding", vectors)
            if not writer:
                schema = group.schema.with_metadata({_HEADER: json.dumps(header)})
                options = {"use_dictionary": False, "write_page_checksum": True}
                writer = stack.enter_context(parquet.ParquetWriter(partial, schema, **options))
            writer.write_table(group)
    return count, size


def header_of(path: str) -> dict[str, Any] | None:
    """None for a file that `embed` did not write, which may be a table of pictures."""
    if path.lower().endswith(".npz"):
        raise DataError(f"{path} does not record its model. Use a file of `clipft embed out=FILE.parquet`.")
    if not (is_parquet(path) and os.path.isfile(path)):
        return None
    with _reading(path):
        header = json.loads((_arrow()[1].read_schema(path).metadata or {}).get(_HEADER, "null"))
    refuse_newer(Path(path), header or {}, FORMAT)
    return header


def refuse_other_model(path: str, header: dict[str, Any], fingerprint: np.ndarray) -> None:
    theirs = np.array(header["model"]["fingerprint"])
    if not (theirs.shape == fingerprint.shape and np.linalg.norm(theirs - fingerprint) < _SAME_MODEL):
        raise ConfigError(
            f"{path} was made by another model, {header['model']['name']}, so this one cannot search it.\n"
            "Use that model as it was then, or embed the pictures again with this one."
        )


def read_parquet(path: str) -> tuple[np.ndarray, dict[str, Any]]:
    """The embeddings, and the other columns. Arrow would take several times their size to read it whole."""
    arrow, parquet = _arrow()
    options = {"buffer_size": 2**20, "pre_buffer": False, "page_checksum_verification": True}
    with _reading(path), parquet.ParquetFile(path, **options) as file:
        size, start = file.schema_arrow.field("embedding").type.list_size, 0
        vectors = np.empty((file.metadata.num_rows, size), np.float32)
        for batch in file.iter_batches(256, columns=["embedding"], use_threads=False):
            vectors[start : start + len(batch)] = batch[0].flatten().to_numpy().reshape(len(batch), size)
            start += len(batch)
        names = dict.fromkeys(name for name in ("image", *file.schema_arrow.names) if name != "embedding")
        table = file.read(list(names), use_threads=False)
        columns = {name: table[name] for name in names}
    arrow.default_memory_pool().release_unused()
    return vectors, columns


def _arrow() -> tuple[Any, Any]:
    arrow, parquet = (require(name, "parquet", "A Parquet file") for name in ("pyarrow", "pyarrow.parquet"))
    return arrow, parquet


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except (_arrow()[0].ArrowException, OSError, ValueError, KeyError, AttributeError) as error:
        raise DataError(f"{path} is not a readable Parquet file: {first_line(error)}") from None


def _column(cells: list[Any], stated: Any = None) -> Any:
    """Of the type that its table states, or else that its cells share. Without one, it is text."""
    arrow = _arrow()[0]
    for kind in (stated, None):
        with contextlib.suppress(arrow.ArrowException, ValueError, TypeError, OverflowError):
            if "struct<>" not in str((column := arrow.array(cells, kind)).type):  # which Parquet cannot hold
                return column
    texts = (each if isinstance(each, str | None) else json.dumps(each, default=str) for each in cells)
    return arrow.array([text and text.encode(errors="backslashreplace").decode() for text in texts])


def _regrouped(batches: Iterable[tuple[Any, np.ndarray]]) -> Iterator[tuple[list[Any], np.ndarray]]:
    batches = iter(batches)
    for first in batches:
        group = [first]
        room = _GROUP_BYTES - first[1].nbytes
        while room > 0 and (batch := next(batches, None)):
            group.append(batch)
            room -= batch[1].nbytes
        yield [key for keys, _ in group for key in keys], np.concatenate([rows for _, rows in group])
