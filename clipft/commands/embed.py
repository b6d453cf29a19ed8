"""Write unit-length embeddings of images or of texts to a file.

    clipft embed ckpt=runs/shop images=catalogue.csv out=catalogue.parquet dim=256
    clipft embed model=siglip-b-16 texts=queries.txt out=queries.npz

A `.parquet` file has `image`, `embedding` and the table's columns, and `clipft search` reads it.
An `.npz` file has `embeddings`, and `keys`: each image's path, or each text's line number.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clipft.commands.call import CKPT_HELP, Call
from clipft.config.schema import REQUIRED, key
from clipft.errors import ConfigError, DataError
from clipft.reporting import console

if TYPE_CHECKING:
    from clipft.inference.features import FeatureStore


@dataclass(frozen=True)
class Arguments:
    out: str = key(REQUIRED, "A new `.parquet` or `.npz` file.")
    ckpt: str | None = key(None, CKPT_HELP)
    images: str | None = key(None, "An image, a folder of them, or a table.")
    texts: str | None = key(None, "A file with one text on each line.")
    dim: int | None = key(None, "Keep only the first so many dimensions.", at_least=1)


def run(call: Call) -> None:
    arguments = call.arguments(Arguments)
    out, texts = Path(arguments.out).expanduser(), Path(arguments.texts or "").expanduser()
    if bool(arguments.images) == bool(arguments.texts):
        raise ConfigError("Give one of images=FOLDER_OR_TABLE and texts=FILE.")

    from clipft.data.picture_rows import open_rows
    from clipft.inference.embeddings_file import is_parquet, refuse_unfit, write_embeddings, write_parquet
    from clipft.inference.index import embedded
    from clipft.inference.open_model import open_model

    refuse_unfit(out)
    if arguments.texts and is_parquet(out):
        raise ConfigError(f"A Parquet file is for pictures. For texts, use out={out.with_suffix('.npz')}.")
    model, left_out = open_model(arguments.ckpt, overrides := call.overrides()), 0
    if arguments.images:
        rows = open_rows(arguments.images, model.config.cache, overrides)
        with model.features() as store:
            batches = ((rows.keys(samples), each) for samples, each in embedded(rows, store, arguments.dim))
            if is_parquet(out):
                made_by = {"name": model.name, "fingerprint": store.fingerprint().tolist()}
                count, size = write_parquet(out, batches, rows, made_by)
            else:
                count, size = write_embeddings(out, ((rows.names(keys), each) for keys, each in batches))
        left_out = (rows.pictures.size or 0) - count
    else:
        lines = _lines(texts, model.config.data.encoding)
        if not (first := next(lines, None)):
            raise DataError(f"{texts} holds no text. Name a file with one text on each line.")
        with model.features(is_kept=False) as store:
            count, size = write_embeddings(
                out, _embedded(store, itertools.chain([first], lines), arguments.dim)
            )
    rest = f", and left out {console.counted(left_out, 'picture')}" if left_out else ""
    console.say(f"Wrote {console.counted(count, 'embedding')} of {size} dimensions to {out}{rest}.")


def _embedded(
    store: "FeatureStore", lines: Iterator[tuple[str, str]], dim: int | None
) -> Iterator[tuple[list[str], Any]]:
    from clipft.inference.features import shortened

    with console.progress("Embedding", None) as advance:
        while batch := dict(itertools.islice(lines, store.batch_size)):
            embeddings, rows = store.texts(list(batch.values()))
            yield list(batch), shortened(embeddings[rows], dim)
            advance(len(batch))


def _lines(path: Path, encoding: str | None) -> Iterator[tuple[str, str]]:
    from clipft.data.sources.tables.rows import text_lines

    notes: list[str] = []
    try:
        for number, line in enumerate(text_lines(str(path), encoding, notes), 1):
            if notes:
                console.warn(f"{path}: {notes.pop()}")
            if line.strip():
                yield str(number), line.strip()
    except OSError as error:
        raise DataError(
            f"{path} cannot be read: {error.strerror}. texts= names a file with one text on each line."
        ) from None
