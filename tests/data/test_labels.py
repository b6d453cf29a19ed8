"""One class for labels that differ only in spelling, and all the labels of a picture."""

import shlex

import pytest

from clipft.config.schema import DataConfig
from clipft.data.datasets import open_datasets
from clipft.data.stream import census
from clipft.errors import AmbiguousData
from data.kit import picture, samples, tar_bytes, write_files
from data.layouts import as_csv, put

SPELT = ["SeaLake", "sea_lake", "Sea  Lake", "sea_lake", "Red", "red", "red"]
MERGED = ["sea lake"] * 4 + ["red"] * 3


def table(labels, name="t.csv"):
    rows = [(put(f"{name}-{n}.jpg", picture(f"{name}{n}")), label) for n, label in enumerate(labels)]
    return put(name, as_csv(("image", "label"), rows))


def shard(labels, name):
    members = [m for n, label in enumerate(labels) for m in ((f"{n}.jpg", picture(n)), (f"{n}.cls", label))]
    return put(name, tar_bytes(members))


def labels(dataset):
    return [sample.label for sample in samples(dataset)]


def test_spellings_of_a_label_are_one_class_in_every_source(tmp_path, load, command):
    dataset = load(tmp_path / table(SPELT))
    assert labels(dataset) == MERGED
    assert {sample.captions for sample in samples(dataset)} == {
        ("a photo of a sea lake.",),
        ("a photo of a red.",),
    }
    assert labels(load(tmp_path / shard(SPELT[:3], "0.tar"), tmp_path / shard(SPELT[3:], "1.tar"))) == MERGED
    assert labels(load(f"pipe:cat {shlex.quote(shard(SPELT, '2.tar'))}")) == MERGED
    assert command("pack", "src=t.csv", "out=packed", "data.workers=0", "shard_size=1") == 0
    assert sorted(labels(load("pipe:cat packed/{000000..000006}.tar"))) == sorted(MERGED)


def test_validation_data_takes_the_spelling_of_the_training_data(tmp_path, cache):
    names = [f"val/{name}/{n}.jpg" for name in ("SEA LAKE", "Red", "New") for n in range(5)]
    write_files(tmp_path, [(name, picture(name)) for name in names])
    sets = open_datasets(
        DataConfig("table", (str(tmp_path / table(SPELT)),), (str(tmp_path / "val"),)), cache, 0
    )
    assert (labels(sets.train), set(labels(sets.val))) == (MERGED, {"sea lake", "red", "New"})


@pytest.mark.parametrize("cell", ["red|round", "red; round", "red,round", "red, round"])
def test_a_cell_that_may_list_labels_stops_for_a_choice(cell, tmp_path, load):
    path = tmp_path / table(["red"] * 150 + [cell])
    with pytest.raises(AmbiguousData, match=r"(?s)data\.multi_label=true.*data\.multi_label=false"):
        load(path)
    assert samples(load(path, multi_label=True))[-1].labels == ["red", "round"]
    assert samples(load(path, multi_label=False))[-1].labels == [cell]


def test_a_comma_in_a_name_or_in_a_list_needs_no_choice(tmp_path, load):
    found = samples(load(tmp_path / table(["tench, Tinca tinca", "cat", "['a|b' 'cat']", "[1, 2]"])))
    assert [sample.labels for sample in found] == [
        ["tench, Tinca tinca"],
        ["cat"],
        ["a|b", "cat"],
        ["1", "2"],
    ]


def test_every_class_prompt_is_in_the_bank_however_rare(tmp_path, load, monkeypatch):
    monkeypatch.setattr(census, "SAMPLES_READ", 2)
    bank = census.CaptionBank.of(load(tmp_path / table(["a", "b", "c", "d"]), template="{}!"), 0)
    assert sorted(bank.captions) == ["a!", "b!", "c!", "d!"]
