"""A released run resumes with the samples that it began with, even where they were misread."""

import json
import random
from pathlib import Path

import pytest
import yaml

from data.kit import captions
from data.layouts import LAYOUTS
from support import ON_CPU, cli, lines

# PPM, whose bytes no library affects, and large enough that version 1 hashed only a part of each.
PAIRS = [
    (b"P6 64 64 255 " + random.Random(n).randbytes(64 * 64 * 3), f"a tile, in shade {n} of grey")
    for n in range(8)
]
# As the first release made them.
FINGERPRINTS = {
    "table_among_folders": "fd4a9728efb2",
    "split_column": "b448809c9957",
    "split_flag": "2a51a7b5be03",
    "karpathy": "14f8ec99d9ea",
    "coco": "0561e3332be1",
    "hub_metadata_at_the_root": "35a6c9889032",
    "img2dataset_files": "3924d9359c54",
    "img2dataset_shards": "da06bdaefb94",
    "kohya": "0946e629c0e6",
    "label_studio_csv": "7ebeac42b0f9",
}


@pytest.mark.parametrize("name", FINGERPRINTS)
def test_version_1_gives_the_released_samples(name, tmp_path, load):
    dataset = load(tmp_path / LAYOUTS[name](PAIRS[:6], PAIRS[6:]), reader_version=1)
    assert dataset.fingerprint.startswith(FINGERPRINTS[name]), captions(dataset)


def test_a_run_that_names_no_reader_goes_on_with_the_first_and_says_so(capsys):
    table = LAYOUTS["split_column"](PAIRS[:6], PAIRS[6:])
    words = "model=tiny", "data=table", f"data.train={table}", *ON_CPU, "run.dir=run"
    assert cli("train", *words, "data.reader_version=1") == 0
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    del config["data"]["reader_version"]
    Path("run/config.yaml").write_text(json.dumps(config))
    assert cli("resume", "ckpt=run", "train.epochs=2", "log.keys=true") == 0
    assert "read as it was then" in capsys.readouterr().err
    assert len(lines("run")[-1]["keys"]) == 8  # the test split too
