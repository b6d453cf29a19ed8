"""What a run stores about its data, and what a later launch does with it."""

import json
import shutil
from pathlib import Path

import pytest

import clipft
from clipft.config.schema import DataConfig
from clipft.data.datasets import open_general
from clipft.data.migration import catalog_of
from clipft.data.sources.catalog import Catalog
from clipft.data.sources.layout import TRAINING
from clipft.errors import DataError
from data.kit import picture, write, write_files
from data.layouts import DOUBTFUL, LAYOUTS, as_csv, put
from support import ON_CPU, assert_same_run, class_folders, cli

RUN = ("model=tiny", *ON_CPU, "train.batch_size=3", "optim.schedule=constant", "optim.warmup=0")
PAIRS = [(picture(number), f"a tile, in shade {number} of grey") for number in range(6)]


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_stored_layout_gives_the_same_samples_and_facts_with_no_detection(name, cache, monkeypatch):
    def opened(catalog):
        (source,) = catalog.open([location], DataConfig(), cache, TRAINING)
        return [part.identity for part in source.parts], source.findings

    location, catalog = str(Path(LAYOUTS[name](PAIRS[:4], PAIRS[4:])).absolute()), Catalog()
    first = opened(catalog)
    shutil.rmtree(cache.dir)
    monkeypatch.delattr(Catalog, "_detect")
    assert opened(catalog_of(json.loads(json.dumps(catalog.stored())), {})) == first


def test_a_file_that_would_now_be_a_second_reading_does_not_disturb_a_resume():
    class_folders("set", 2)
    words = *RUN, "data=folder", "data.train=set"
    assert cli("train", *words, "train.steps=3", "run.dir=whole") == 0
    assert cli("train", *words, "train.steps=1", "run.dir=run") == 0
    put("predictions.csv", "image,label\nset/blue/0.png,green\nset/green/0.png,green\n")
    assert cli("resume", "ckpt=run", "train.steps=3") == 0
    assert cli("train", *words) == 2
    assert_same_run("run", "whole")


@pytest.mark.parametrize(
    ("stored", "message"),
    [({"format": 5}, "Upgrade clipft"), ({"format": 1, "layouts": {"a": {}}}, "damaged")],
)
def test_a_newer_or_damaged_catalog_is_refused(stored, message):
    with pytest.raises(DataError, match=message):
        catalog_of(stored, {})


def test_a_doubt_about_the_general_set_names_a_way_on_that_works(capsys):
    general = DOUBTFUL["a_caption_on_each_line"](PAIRS, [])
    assert cli("train", *RUN, "data=demo", "train.steps=1", f"eval.general={general}") == 2
    assert "`clipft pack` and data.caption_lines=each" in capsys.readouterr().err
    assert cli("pack", f"src={general}", "out=packed", "data.caption_lines=each", "data.workers=0") == 0
    assert open_general(clipft.load_config("data=demo", "eval.general=packed")).size == len(PAIRS)


def test_an_edit_to_any_picture_of_a_long_table_is_noticed(tmp_path, load):
    names = [f"img/{number}.jpg" for number in range(20_010)]  # most are missing, to keep it quick
    write_files(tmp_path, [(name, picture(name)) for name in (*names[:100], names[-1])])
    table = tmp_path / put("t.csv", as_csv(("image", "caption"), [(name, "a tile") for name in names]))
    before = load(table).fingerprint
    write(tmp_path / names[-1], picture("edited"))
    assert load(table).fingerprint != before


def test_a_missing_picture_that_turns_up_is_noticed(tmp_path, load):
    write_files(tmp_path, [("img/a.jpg", picture()), ("t.csv", "image,caption\nimg/a,x\nimg/b,y\n")])
    assert load(tmp_path / "t.csv").parts[0].sample(1).problem
    write(tmp_path / "img/b.png", picture(1))
    assert not load(tmp_path / "t.csv").parts[0].sample(1).problem
