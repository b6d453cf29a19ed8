"""Write unit-length embeddings of images or of texts to a file that `numpy.load` reads.

    clipft embed ckpt=best images=photos/ out=photos.npz
    clipft embed model=siglip-b-16 texts=queries.txt out=queries.npz

The file holds `embeddings`, and `keys`: each image's path, or each text's line number.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from clipft.commands.call import CKPT_HELP, Call
from clipft.config.schema import REQUIRED, key
from clipft.errors import ConfigError, DataError
from clipft.reporting import console


@dataclass(frozen=True)
class Arguments:
    out: str = key(REQUIRED, "A new `.npz` file.")
    ckpt: str | None = key(None, CKPT_HELP)
    images: str | None = key(None, "An image, or a folder of them.")
    texts: str | None = key(None, "A file with one text on each line.")


def run(call: Call) -> None:
    from clipft.data.datasets import open_images
    from clipft.run.request import for_inference

    arguments = call.arguments(Arguments)
    out, texts = Path(arguments.out).expanduser(), Path(arguments.texts or "").expanduser()
    if bool(arguments.images) == bool(arguments.texts):
        raise ConfigError("Give one of images=FILE_OR_FOLDER and texts=FILE.")
    if out.exists():
        raise ConfigError(f"{out} exists, and is not overwritten. Name another out=.")
    if out.suffix == ".npy":
        raise ConfigError(f"A .npy file has no room for the keys. Use out={out.with_suffix('.npz')}.")
    request = for_inference(arguments.ckpt, call.overrides(), reads_data=False)
    config = request.config
    pictures = open_images(arguments.images, config.cache) if arguments.images else None
    lines = _lines(texts, config.data.encoding)
    first = [] if pictures else list(itertools.islice(lines, 1))
    if not (pictures or first):
        raise DataError(f"{texts} holds no text. Name a file with one text on each line.")

    from clipft.inference.embedding import embed_images, embed_texts, write_embeddings
    from clipft.inference.session import open_inference

    with open_inference(config, request.checkpoint) as inference:
        if pictures:
            batches = embed_images(inference, pictures)
        else:
            batches = embed_texts(inference, itertools.chain(first, lines))
        count, size = write_embeddings(out, batches)
    console.say(f"Wrote {count:,} embeddings of {size} dimensions to {out}.")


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
