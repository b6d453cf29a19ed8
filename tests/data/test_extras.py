"""`Record.extras` reach the batch, and an index without them is the one that the first release wrote."""

import gzip
import hashlib
import shlex

import pytest

from clipft.config.schema import DataConfig
from clipft.data.datasets import open_datasets
from clipft.data.sources import members
from clipft.data.storage.index import IndexInfo, Record, write_index
from data.kit import keys, picture, samples, tar_bytes, train, write

RECORDS = [
    Record("a", "/data/a.jpg", 1, ["a café"]),
    Record("b", [512, 9], 2, [], "dog", "the image is damaged"),
]


def extras_of(key):
    """Every third sample has none."""
    return {"negatives": [f"not {key}"], "weight": int(key) / 2} if int(key) % 3 else {}


def shard(numbers):
    """Labelled pictures. Number 4 cannot be decoded, and number 7 has no label."""
    pictures = [(f"{n}.jpg", b"?" if n == 4 else picture(n)) for n in numbers]
    return tar_bytes(pictures + [(f"{n}.cls", str(n % 2)) for n in numbers if n != 7])


@pytest.fixture
def shards_give_extras(monkeypatch):
    def with_extras(key, *arguments):
        return record(key, *arguments)._replace(extras=extras_of(key))

    record = members._record
    monkeypatch.setattr(members, "_record", with_extras)


@pytest.mark.usefixtures("shards_give_extras")
@pytest.mark.parametrize("form", ["plain", "compressed", "remote", "mixture", "split", "compressed split"])
def test_extras_stay_with_their_samples_when_shuffled_and_skipped(tmp_path, cache, form):
    compress = gzip.compress if "compressed" in form else bytes
    paths = [str(write(tmp_path / f"{n}.tar", compress(shard(range(n, n + 10))))) for n in (0, 10)]
    data = DataConfig(
        train=tuple(f"pipe:cat {shlex.quote(path)}" if form == "remote" else path for path in paths),
        class_names=("cat", "dog"),
        weights=(1, 1) if form == "mixture" else (),
        val_fraction=0.2 if "split" in form else 0,
    )
    sets = open_datasets(data, cache, seed=0)
    batches = train(sets.train, batch_size=6, workers=int(form == "plain"))
    held_out = samples(sets.val) if sets.val else []

    assert [sample.extras for sample in held_out] == [extras_of(sample.key) for sample in held_out]
    skipped = [skip.key for batch in batches for skip in batch.skipped]
    assert skipped and set(skipped) <= {"4", "7"}
    assert len(keys(batches)) + len(skipped) + len(held_out) == 20
    assert keys(batches) != sorted(keys(batches), key=int)


@pytest.mark.parametrize("extras", [None, {}])
def test_an_index_without_extras_keeps_its_released_bytes(tmp_path, extras):
    index = write_index(tmp_path / "index", [r._replace(extras=extras) for r in RECORDS], IndexInfo())
    assert index.digest == "e687cf8a214dba947ff3ddafae3c1d7a"
    assert hashlib.sha256(index.path.read_bytes()).hexdigest()[:32] == "27c56a35267480f045e3a273caaca67f"
    assert index.record(0) == RECORDS[0]


def test_extras_count_in_the_digest_whatever_the_order_of_their_keys(tmp_path):
    def digest(extras):
        return write_index(tmp_path / "index", [RECORDS[0]._replace(extras=extras)], IndexInfo()).digest

    assert len({digest(None), digest({"a": 1}), digest({"a": 2}), digest({"b": 1})}) == 4
    assert digest({"a": 1, "b": 2}) == digest({"b": 2, "a": 1})
