"""Makes small datasets, and reads them back through the loader."""

import contextlib
import io
import itertools
import random
import tarfile
import zipfile
import zlib

import numpy as np
from PIL import Image

from clipft.data.sample import Position
from clipft.data.stream.loader import Loader
from clipft.util.preprocessing import ImageSpec, Preprocessing

SPEC = ImageSpec((16, 16), (0.5,) * 3, (0.5,) * 3)


def tokenize(captions):
    return np.array([[zlib.crc32(caption.encode())] * 8 for caption in captions], np.int64)


PREPROCESSING = Preprocessing(SPEC, tokenize, lambda caption: len(caption.split()) + 2, 8)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def noise(seed, size=(24, 20)):
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(size[0] * size[1] * 3))


def picture(seed=0, kind="JPEG", size=(24, 20)):
    return encoded(noise(seed, size), kind)


PETS = [(f"pets/{['cat', 'chiên'][n % 2]}/{n}.jpg", picture(n)) for n in range(6)]


def pairs(numbers):
    """Shard members: a picture and a caption for each number."""
    return [m for n in numbers for m in ((f"{n}.jpg", picture(n)), (f"{n}.txt", f"caption {n}"))]


def tar_bytes(members, tar_format=tarfile.PAX_FORMAT):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=tar_format) as tar:
        for name, content in members:
            content = content.encode() if isinstance(content, str) else content
            header = tarfile.TarInfo(name)
            header.size = len(content)
            tar.addfile(header, io.BytesIO(content))
    return file.getvalue()


def zip_bytes(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, content in files:
            archive.writestr(name, content)
    return file.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_files(folder, files):
    for name, content in files:
        write(folder / name, content)
    return folder


def write_shards(folder, counts):
    for number, (first, end) in enumerate(itertools.pairwise(itertools.accumulate(counts, initial=0))):
        write(folder / f"{number:03d}.tar", tar_bytes(pairs(range(first, end))))
    return folder


def samples(dataset):
    """As indexed; nothing is decoded."""
    return list(dataset.samples())


def captions(dataset):
    return {sample.key: list(sample.captions) for sample in samples(dataset) if not sample.problem}


def evaluate(dataset):
    with Loader(PREPROCESSING, 0, 0) as loader:
        return list(loader.eval_batches(dataset, 64))


def skips(dataset):
    return {skip.key: skip.reason for batch in evaluate(dataset) for skip in batch.skipped}


def train(dataset, epochs=1, batch_size=8, start=None, seed=0, workers=0, prefetch=2, rank=0, world=1):
    """The batches from `start` to the end of so many epochs."""
    with Loader(PREPROCESSING, workers, prefetch, rank, world) as loader:
        stream = loader.batches(
            dataset, batch_size=batch_size, seed=seed, start=start or Position(), augment=True
        )
        batches = []
        with contextlib.closing(stream):
            while not batches or batches[-1].following.epoch < epochs:
                batches.append(next(stream))
        return batches


def keys(batches):
    return [key for batch in batches for key in batch.keys]


def contents(batches):
    return [(b.keys, b.images.tobytes(), b.tokens.tobytes(), b.skipped, b.following) for b in batches]
