"""A run of an earlier release resumes with the samples that it began with, even where they were misread.

The fingerprints are those that the releases gave.
"""

import gzip
import json
import shutil
from pathlib import Path

import pytest

import released_data
from clipft.config.schema import DataConfig
from clipft.data.datasets import open_dataset
from clipft.data.migration import catalog_of
from clipft.util.hashing import digest_of
from data.kit import samples, tar_bytes, write_files
from data.layouts import DOUBTFUL, LAYOUTS, members, put

FIXTURES = Path(__file__).parents[1] / "fixtures"
PAIRS = [(released_data.picture(number), f"a tile, in shade {number} of grey") for number in range(8)]
SAVED = {"deac3fd": {"data": {}}, "1d8ab78": {"data": {"reader_version": 2}}}


def packed(*_):
    return shutil.copytree(FIXTURES / "1d8ab78/shards", "set")


def compressed(train, _):
    return put("set/0.tgz", gzip.compress(tar_bytes(members(train)[::-1])))


def piped(train, _):
    return "pipe:cat " + put("set/0.tar", tar_bytes(members(train)))


WRITERS = LAYOUTS | DOUBTFUL | {writer.__name__: writer for writer in (packed, compressed, piped)}


def written(name):
    location = WRITERS[name](PAIRS[:6], PAIRS[6:])
    return location if location.startswith("pipe:") else str(Path(location).absolute())


@pytest.mark.parametrize("release", SAVED)
def test_every_layout_keeps_its_fingerprint(release, cache, tmp_path, monkeypatch):
    expected, found = json.loads((FIXTURES / release / "fingerprints.json").read_text()), {}
    for name in expected:
        (tmp_path / name / "a").mkdir(parents=True)
        monkeypatch.chdir(tmp_path / name / "a")
        catalog = catalog_of({}, SAVED[release])
        found[name] = open_dataset((written(name),), DataConfig(), cache, catalog=catalog).fingerprint[:12]
    assert found == expected


def test_a_new_run_on_plain_data_has_the_last_releases_fingerprint(load):
    expected = json.loads((FIXTURES / "1d8ab78/fingerprints.json").read_text())
    assert load(written("packed")).fingerprint.startswith(expected["packed"])


def test_a_first_release_run_skips_heic_and_its_samples_have_whole_digests(tmp_path, cache, load):
    files = [("a.ppm", PAIRS[0][0]), ("a.txt", "x"), ("b.heic", PAIRS[1][0]), ("b.txt", "y")]
    location = str(write_files(tmp_path / "set", files))
    old = samples(open_dataset((location,), DataConfig(), cache, catalog=catalog_of({}, SAVED["deac3fd"])))
    assert [bool(sample.problem) for sample in old] == [False, True]
    assert [sample.digest for sample in old] == [sample.digest for sample in samples(load(location))]


def test_a_run_with_a_catalog_of_format_1_keeps_its_names_its_masks_and_its_groups(tmp_path, cache):
    files = [(f"set/{n % 2 + 1}/p_jpg.rf.{n:032}.png", PAIRS[n][0]) for n in range(4)]
    files += [(name.replace("/p_", "/masks/p_"), content) for name, content in files]
    write_files(tmp_path, [*files, ("names.txt", "1 cat\n2 dog\n3 bird\n")])
    data, catalog = DataConfig(class_names=(str(tmp_path / "names.txt"),)), catalog_of({"format": 1}, {})
    found = samples(open_dataset((str(tmp_path / "set"),), data, cache, catalog=catalog))
    assert [(sample.label, sample.group) for sample in found] == [("2 dog", None)] * 4 + [
        ("3 bird", None)
    ] * 4
    # The name by which that release stored a layout.
    fields = "image=None, captions=(), label=None, flags=(), negatives=None, split=None, group=None"
    fields += ", group_pattern=None, encoding=None, lines=None, multi_label=None, probe=False"
    assert list(catalog.layouts) == [
        digest_of(str(tmp_path / "set"), f"(Fields({fields}), None, None)", True, False)
    ]
