"""Embed images or texts, and write the result to an `.npz` file without holding it in memory."""

import itertools
import json
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from clipft.data.order.dataset import Dataset
from clipft.inference.pictures import readable_batches
from clipft.inference.session import Inference
from clipft.models.encoder import Chunk
from clipft.reporting import console
from clipft.util import files

FORMAT = 1

Embedded = tuple[list[str], np.ndarray]  # a batch's keys and embeddings


def embed_images(inference: Inference, pictures: Dataset) -> Iterator[Embedded]:
    encoder = inference.encoder()
    for batch in readable_batches(inference.loader, pictures, inference.batch_size, "Embedding"):
        yield batch.keys, encoder(Chunk(images=batch.images)).image.cpu().numpy()


def embed_texts(inference: Inference, lines: Iterator[tuple[str, str]]) -> Iterator[Embedded]:
    encoder, tokenize = inference.encoder(), inference.loader.preprocessing.tokenize
    with console.progress("Embedding", None) as advance:
        while batch := dict(itertools.islice(lines, inference.batch_size)):
            yield list(batch), encoder(Chunk(tokens=tokenize(list(batch.values())))).text.cpu().numpy()
            advance(len(batch))


def write_embeddings(path: Path, batches: Iterable[Embedded]) -> tuple[int, int]:
    """Returns the shape. An array's header holds its length, so the rows go to a temporary file first."""
    count = size = longest = 0
    with (
        files.replacing(path) as partial,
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
