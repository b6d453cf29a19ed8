"""Write unit-length embeddings of images or of texts to a file that `numpy.load` reads.

    clipft embed ckpt=runs/shop images=photos/ out=photos.npz
    clipft embed model=siglip-b-16 texts=queries.txt out=queries.npz

The file holds `embeddings`, and `keys`: each image's path, or each text's line number.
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
    out: str = key(REQUIRED, "A new `.npz` file.")
    ckpt: str | None = key(None, CKPT_HELP)
    images: str | None = key(None, "An image, or a folder of them.")
    texts: str | None = key(None, "A file with one text on each line.")


def run(call: Call) -> None:
    arguments = call.arguments(Arguments)
    out, texts = Path(arguments.out).expanduser(), Path(arguments.texts or "").expanduser()
    if bool(arguments.images) == bool(arguments.texts):
        raise ConfigError("Give one of images=FILE_OR_FOLDER and texts=FILE.")

    from clipft.data.datasets import open_images
    from clipft.inference.embeddings_file import refuse_unfit, write_embeddings
    from clipft.inference.features import readable
    from clipft.inference.open_model import open_model

    refuse_unfit(out)
    model = open_model(arguments.ckpt, call.overrides())
    if arguments.images:
        pictures = open_images(arguments.images, model.config.cache)
        with model.features() as store:
            batches = readable(store.image_batches(pictures))
            keyed = (([sample.key for sample in each.samples], each.embeddings) for each in batches)
            count, size = write_embeddings(out, keyed)
    else:
        lines = _lines(texts, model.config.data.encoding)
        if not (first := next(lines, None)):
            raise DataError(f"{texts} holds no text. Name a file with one text on each line.")
        with model.features(is_kept=False) as store:
            count, size = write_embeddings(out, _embedded(store, itertools.chain([first], lines)))
    console.say(f"Wrote {console.counted(count, 'embedding')} of {size} dimensions to {out}.")


def _embedded(store: "FeatureStore", lines: Iterator[tuple[str, str]]) -> Iterator[tuple[list[str], Any]]:
    with console.progress("Embedding", None) as advance:
        while batch := dict(itertools.islice(lines, store.batch_size)):
            embeddings, rows = store.texts(list(batch.values()))
            yield list(batch), embeddings[rows]
            advance(len(batch))


def _lines(path: Path, encoding: str | None) -> Iterator[tuple[str, str]]:
    from clipft.data.sources.text import text_lines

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
