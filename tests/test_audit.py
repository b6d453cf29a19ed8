import csv
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

import clipft
from clipft.auditing import suspects
from clipft.data.datasets import open_datasets
from pages import Page
from support import COLOURS, ON_CPU, class_folders, cli

DATA = ("data=folder", "data.train=photos/train", "data.val=photos/val")
AUDIT = ("audit", "model=tiny", *ON_CPU)


def unit(rows):
    return np.float32(rows / np.linalg.norm(rows, axis=-1, keepdims=True))


def read(path="audit/issues.csv"):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def save(rows):
    with open("audit/issues.csv", "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


@pytest.fixture
def photos():
    """One fault of each kind. The wrong label has a copy, which must not vouch for it."""
    class_folders("photos/train", 12)
    class_folders("photos/val", 4)
    for split in ("train", "val"):
        Path(f"photos/{split}/blue").rename(f"photos/{split}/=<b>blue")
    shutil.move("photos/train/deep_red/0.png", "photos/train/=<b>blue/red.png")
    ImageOps.mirror(Image.open("photos/train/=<b>blue/red.png")).save("photos/train/=<b>blue/red2.png")
    ImageOps.scale(Image.open("photos/train/green/1.png"), 2).save("photos/val/green/large.png")
    Image.new("RGB", (32, 32), "white").save("photos/train/green/white.png")
    return Path("photos").absolute()


def test_each_kind_is_found_and_the_edited_file_mends_it(photos, capsys):
    before = {path: path.read_bytes() for path in photos.rglob("*.png")}
    assert cli(*AUDIT, *DATA, "out=audit") == 0
    rows = read()
    assert list(rows[0]) == ["image", "kind", "score", "label", "suggestion", "other", "action", "digest"]
    found = [
        [cell.removeprefix(f"{photos}/") for name, cell in row.items() if name not in ("score", "digest")]
        for row in rows
    ]
    assert found == [
        ["train/=<b>blue/red.png", "label", "'=<b>blue", "deep_red", "", ""],
        ["train/=<b>blue/red2.png", "label", "'=<b>blue", "deep_red", "", ""],
        ["train/=<b>blue/red2.png", "copy", "'=<b>blue", "", "train/=<b>blue/red.png", ""],
        ["val/green/large.png", "leak", "green", "", "train/green/1.png", ""],
        ["train/green/white.png", "outlier", "green", "", "", ""],
    ]
    assert "<b>blue" not in Path("audit/index.html").read_text()
    assert [tag for tag, _ in Page("audit/index.html").tags].count("figure") == 4  # one for each picture

    save([row | {"action": action} for row, action in zip(rows, ["relabel", "", *["drop"] * 3], strict=True)])
    assert cli(*AUDIT, *DATA, "out=audit") == 2
    assert "overwrites nothing" in capsys.readouterr().err
    assert clipft.audit(*AUDIT[1:], *DATA, "data.corrections=audit/issues.csv", out="again") == []
    assert [row["action"] for row in read("again/issues.csv")] == ["relabel", *["drop"] * 3]
    assert clipft.audit(*AUDIT[1:], *DATA, "data.corrections=again/issues.csv", out="third") == []
    assert before == {path: path.read_bytes() for path in photos.rglob("*") if path.is_file()}


def test_a_corrected_run_resumes_exactly_or_says_that_its_corrections_changed(photos, capsys):
    assert cli(*AUDIT, *DATA, "out=audit") == 0
    save(rows := [row | {"action": "relabel"} for row in read()[:2]])
    train = ("train", "model=tiny", *DATA, "data.corrections=audit/issues.csv", "train.batch_size=8", *ON_CPU)
    steps = ("train.steps=2", "checkpoint.every_steps=1", "checkpoint.keep=2")
    assert cli(*train, *steps, "run.dir=whole") == 0
    shutil.copytree("whole/checkpoints/step-00000001", "lone")
    save([rows[0], rows[1] | {"suggestion": "green"}])
    assert cli("resume", "ckpt=lone", "run.dir=changed") == 2
    assert "corrections have changed" in capsys.readouterr().err
    save(rows[::-1])
    assert cli("resume", "ckpt=lone", "run.dir=resumed") == 0
    weights = [next(Path(run).glob("model/*.safetensors")).read_bytes() for run in ("whole", "resumed")]
    assert weights[0] == weights[1]
    assert {row["kind"] for row in clipft.audit(ckpt="whole", out="own")} == {"copy", "leak", "outlier"}
    other = clipft.audit("data=folder", "data.train=photos/val", ckpt="whole", out="other")
    assert "leak" not in {row["kind"] for row in other}


@pytest.mark.parametrize("is_released", [False, True])
def test_a_run_keeps_its_corrections_and_passes_them_on(is_released, photos):
    assert cli(*AUDIT, *DATA, "out=audit") == 0
    actions = {"red.png": "relabel", "white.png": "drop"}
    save([row | {"action": actions.get(Path(row["image"]).name, "")} for row in read()])
    short = ("data=folder", "train.batch_size=64", "train.steps=1", *ON_CPU)
    assert (
        cli("train", "model=tiny", *DATA, *short, "data.corrections=audit/issues.csv", "run.dir=first") == 0
    )
    if is_released:
        Path("first/applied-corrections.csv").unlink()
    else:
        shutil.rmtree("audit")
        assert cli("eval", "ckpt=first") == cli("resume", "ckpt=first", "train.steps=2") == 0

    def trained_on(*words):
        config = clipft.load_config(*words, *short, "data.train=[photos/train,new]")
        train = open_datasets(config.data, config.cache, 0).train
        return {Path(each.name).name: each.label for each in map(train.sample, train.in_order())}

    class_folders("new", 1, "jpg")
    Path("new/blue").rename("new/=<b>blue")
    plain = trained_on("model=tiny")
    assert trained_on("model.pretrained=first", "data.corrections=null") == plain
    del plain["white.png"]
    assert trained_on("model.pretrained=first") == plain | {"red.png": "deep red"}
    Path("more.csv").write_text("image,action\nred2.png,drop")
    only_new = "data.train=new", "model.pretrained=first", "run.dir=second"
    assert cli("train", *short, *only_new) == 0
    shutil.rmtree("first")
    del plain["red2.png"]
    assert trained_on("model.pretrained=second", "data.corrections=more.csv") == plain | {
        "red.png": "deep red"
    }


def test_a_group_on_both_sides_is_a_leak_and_no_copy(photos):
    rows = clipft.audit(
        *AUDIT[1:], *DATA, "data.group_key='(green/3|[^/]+/(?!3)|.*red/3|.*blue/3)'", out="audit"
    )
    assert [row["kind"] for row in rows].count("copy") == 1
    leaks = {row["image"]: row["other"] for row in rows if row["kind"] == "leak"}
    assert leaks[f"{photos}/val/green/3.png"] == f"{photos}/train/green/3.png"


def test_the_results_stay_out_of_the_data(photos, capsys):
    assert cli(*AUDIT, *DATA, "out=photos/train/audit") == 2
    assert "inside the data" in capsys.readouterr().err


def test_a_wrong_caption_is_found_with_a_better_one():
    class_folders("photos", 8)
    lines = [f"photos/{name}/{n}.png,all {name}" for name in COLOURS for n in range(8)]
    Path("right.csv").write_text("\n".join(["image,caption", *lines]))
    Path("wrong.csv").write_text("\n".join(["image,caption", *lines, "photos/green/2.png,all blue"]))
    train = ("model=tiny", "train.batch_size=12", "optim.lr=1e-3", "train.steps=20", *ON_CPU)
    clipft.train(*train, "run.dir=run", data="right.csv")
    rows = clipft.audit("data=table", "data.train=wrong.csv", ckpt="run", out="audit")
    found = [
        (Path(row["image"]).name, row["label"], row["suggestion"]) for row in rows if row["kind"] == "label"
    ]
    assert found == [("2.png", "all blue", "all green")]


def made_up(count, classes=10, width=16):
    random = np.random.default_rng(0)
    centres, labels = unit(random.normal(size=(classes, width))), np.arange(count) % classes
    images = unit(centres[labels] + 0.1 * random.normal(size=(count, width)))
    swapped = random.choice(count, count // 10, replace=False)
    given = labels.copy()
    given[swapped] = (labels[swapped] + random.integers(1, classes, len(swapped))) % classes
    return images, centres, given, dict(zip(swapped, labels[swapped], strict=True))


def test_swapped_labels_are_found_whatever_the_size_of_a_block(monkeypatch):
    images, _, given, swapped = made_up(300)
    arguments = images, given[:, None], np.arange(300)
    whole = list(suspects.wrong_labels(*arguments))
    assert {row: better for row, _, _, better in whole} == swapped
    monkeypatch.setattr(suspects, "_BLOCK_CELLS", 200)
    np.testing.assert_allclose(list(suspects.wrong_labels(*arguments)), whole, atol=1e-6)


def test_a_large_set_needs_no_square_matrix(monkeypatch):
    monkeypatch.setattr(suspects, "_RIVALS", 256)
    monkeypatch.setattr(suspects, "_SUGGESTIONS", 256)
    monkeypatch.setattr(suspects, "_BLOCK_CELLS", 2**16)
    images, centres, given, swapped = made_up(10_000)
    images[7], every = -unit(centres.sum(0)), np.arange(10_000)
    tracemalloc.start()
    labels = {row for row, *_ in suspects.wrong_labels(images, given[:, None], every)}
    captions = {row for row, *_ in suspects.wrong_captions(images, centres, np.stack([every, given], 1))}
    strangers = suspects.outliers(images)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000**2 / 10
    assert len(labels ^ set(swapped)) < 20 > len(captions ^ set(swapped))
    assert max(strangers, key=strangers.get) == 7
