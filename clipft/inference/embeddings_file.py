"""Write embeddings to an `.npz` file without holding them in memory."""

import json
import shutil
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import numpy as np

from clipft.errors import ConfigError
from clipft.util import files

FORMAT = 1


def refuse_unfit(path: Path) -> None:
    if path.exists():
        raise ConfigError(f"{path} exists, and is not overwritten. Name another out=.")
    if path.suffix.lower() != ".npz":
        raise ConfigError(f"Embeddings are written as an .npz file. Use out={path.with_suffix('.npz')}.")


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
