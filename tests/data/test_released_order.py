"""A checkpoint stores only a position and a fingerprint, so the order may never change.

The expected values were made by the first release. The pictures are PPM, whose bytes no library affects.
"""

import gzip
import itertools
import random
import zlib

import pytest

from clipft.config.schema import DataConfig
from clipft.data.datasets import open_datasets
from clipft.data.holdout.apart import History
from clipft.data.migration import split_by_digest
from clipft.data.sample import Position
from data.kit import keys, tar_bytes, train, write

SEED = 5
OPTIONS = {
    "plain": {},
    "windows": {"shuffle_shards": 2},
    "compressed": {},
    "mixture": {"weights": (2, 3)},
    "split": {"val_fraction": 0.25},
}
# The fingerprint, the keys of two epochs, and a checksum of their captions and crop seeds.
RELEASED = {
    "plain": ("dceb05f5fd6d69d1cebb7251b6f6904a", "vbhzdyxlkjgewcafidxfygjealbwvczhki", 3723406410),
    "windows": ("c243e2a251ddcdc689e281b409f45250", "bcaigdefhkyzwxvjljlkizvxfhwgyacedb", 4123036016),
    "compressed": ("5522579b05cedc482de1404efbc83751", "bhdgecafikzvwjxylxfygjlwvzhkieacbd", 1362583857),
    "mixture": ("f94ec028ce2baa80aebe4f4db676942a", "zyevlxwcvfzxdyjwavygzkwxixbvwhylzj", 3441314751),
    "split": ("af0e484f6bc58a102c394c340cc4ba94", "ybdjxwvhlcagiyagbjdixwhclv", 3974853942),
}


def shard(letters):
    members = []
    for letter in letters:
        members.append((f"{letter}.ppm", b"P6 2 2 255 " + random.Random(letter).randbytes(12)))
        members.append((f"{letter}.json", f'{{"captions": ["{letter}1", "{letter}2", "{letter}3"]}}'))
    return tar_bytes(members)


def observe(folder, cache, form):
    compress = gzip.compress if form == "compressed" else bytes
    for number, letters in enumerate(["abc", "de", "fgh", "i", "jkl"]):
        write(folder / f"first/{number}.tar", compress(shard(letters)))
    write(folder / "second/0.tar", shard("vwxyz"))
    data = DataConfig(train=(str(folder / "first"), str(folder / "second")), **OPTIONS[form])
    dataset = open_datasets(data, cache, SEED, History(rule=split_by_digest)).train
    batches = train(dataset, epochs=2, batch_size=4, seed=SEED)
    slots = itertools.islice(dataset.shuffled(SEED, Position()), 2 * dataset.size)
    draws = [batch.tokens[:, 0].tolist() for batch in batches], [slot.crop_seed(SEED) for slot in slots]
    return dataset.fingerprint, "".join(keys(batches)), zlib.crc32(repr(draws).encode())


@pytest.mark.parametrize("form", OPTIONS)
def test_the_order_and_the_fingerprint_are_the_released_ones(tmp_path, cache, form):
    assert observe(tmp_path, cache, form) == RELEASED[form]
