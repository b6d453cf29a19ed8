import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import confusion_matrix, precision_score, recall_score

import clipft
from clipft.auditing.labelling import Classified, worth_labelling
from clipft.checkpoint.classifier import Classifier
from clipft.inference.classifying import calibrated
from clipft.reporting.classes import changes_since_earlier, compared
from pages import Page
from support import COLOURS, ON_CPU, class_folders, cli, summary

SHORT = ("model=tiny", "train.batch_size=12", "optim.lr=1e-3", *ON_CPU)
NAMES = sorted(COLOURS)


def paint(folder, colour, count):
    Path(folder).mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng([count, *colour])
    for number in range(count):
        pixels = np.array(colour) + noise.integers(-20, 20, (32, 32, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(f"{folder}/{number}.png")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A run with a template of its own, and a picture in its validation data that is misfiled."""
    home = tmp_path_factory.mktemp("classify")
    for name, each in (("train", 12), ("val", 8), ("new", 3)):
        class_folders(home / name, each)
    shutil.move(home / "val/deep_red/0.png", home / "val/blue/really-red.png")
    paint(home / "foreign", (230, 230, 30), 2)
    data = ("data=folder", f"data.train={home}/train", f"data.val={home}/val", "data.template=all {}")
    assert cli("train", *SHORT, *data, "train.steps=20", f"run.dir={home}/run") == 0
    return home


def classified(capsys, *words):
    capsys.readouterr()
    assert cli("classify", *words, *ON_CPU, "--json") == 0
    return json.loads(capsys.readouterr().out)


def rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_a_run_labels_its_own_subject_as_the_data_spells_it_and_declines_another(home, capsys):
    records = classified(capsys, f"ckpt={home}/run", f"images={home}/new", "out=labels.csv")
    assert [each["label"] for each in records] == [Path(each["image"]).parent.name for each in records]
    assert rows("labels.csv") == [
        ["image", "label", "confidence"],
        *([each["image"], each["label"], f"{each['confidence']:.4f}"] for each in records),
    ]
    model = clipft.load(home / "run", *ON_CPU)
    assert model.classes == NAMES and len(records) == 9
    cosines = (
        model.encode_images(home / "new") @ model.encode_texts(["all blue", "all deep red", "all green"]).T
    )
    odds = np.exp(json.loads((home / "run/model/classifier.json").read_text())["scale"] * cosines)
    assert [each["confidence"] for each in records] == pytest.approx(odds.max(1) / odds.sum(1), abs=1e-4)
    assert [each["label"] for each in model.classify(home / "new")] == [each["label"] for each in records]

    assert cli("classify", f"ckpt={home}/run", f"images={home}/foreign", "out=labels.csv", *ON_CPU) == 0
    assert [row[1:] for row in rows("labels.csv")[1:]] == [["", "0.0000"]] * 2
    assert all(each["label"] for each in model.classify(home / "foreign", tolerance=1e6))


def test_a_copied_model_folder_needs_nothing_else_and_other_weights_lose_the_calibration(home, capsys):
    shutil.copytree(home / "run/model", "alone")
    images = f"images={home}/foreign"
    expected = classified(capsys, f"ckpt={home}/run", images)
    assert classified(capsys, "ckpt=alone", images) == expected
    assert classified(capsys, f"ckpt={home}/run/checkpoints/step-00000020", images)[0]["label"] is None
    resized = classified(capsys, "ckpt=alone", "model.image_size=48", images)[0]
    assert resized["label"] in NAMES
    shutil.copytree(home / "run", "unfinished", ignore=shutil.ignore_patterns("summary.json"))
    assert classified(capsys, "ckpt=unfinished", images)[0]["label"] in NAMES

    Path("alone/classifier.npz").write_bytes(b"cut")
    assert cli("classify", "ckpt=alone", images) == 2 and "damaged" in capsys.readouterr().err
    Path("alone/classifier.json").write_text('{"format": 2}')
    assert cli("classify", "ckpt=alone", images) == 2 and "newer clipft" in capsys.readouterr().err


def test_a_run_of_an_earlier_release_takes_its_classes_from_its_data(home, capsys):
    shutil.copytree(home / "run", "old", ignore=shutil.ignore_patterns("classifier.*"))
    Path("old/summary.json").write_text(
        json.dumps({k: v for k, v in summary("old").items() if k != "classes"})
    )
    records = classified(capsys, "ckpt=old", f"images={home}/new")
    assert [each["label"] for each in records] == [Path(each["image"]).parent.name for each in records]


def test_classes_are_those_of_the_training_data_whatever_is_held_out(home):
    shutil.copytree(home / "val/blue", "val/blue")
    data = ("data=folder", f"data.train={home}/train", "train.steps=20", *SHORT)
    assert cli("train", *data, "data.val=val", "run.dir=run") == 0
    assert summary("run")["after"]["zero_shot_top1"] == pytest.approx(8 / 9)
    assert cli("train", *data, "run.dir=unscored") == 0
    for run in ("run", "unscored"):
        model = clipft.load(run, *ON_CPU)
        assert model.classes == NAMES
        assert model.classify(home / "new/green/0.png")[0]["top"][0]["label"] == "green"


def test_other_names_work_for_any_model_and_stay_text(home, capsys):
    shutil.copytree(home / "new/blue", "=photos")
    Path("names.txt").write_text("=1+1\r\n\r\n@<b>two</b>\r\n=1+1\r\n", "utf-16")
    words = ("classify", "model=tiny", "images==photos", *ON_CPU)
    assert cli(*words) == cli(*words, "classes=missing.txt") == 2
    assert "classes=[cat,dog]" in capsys.readouterr().err
    assert (
        cli(*words, "classes=names.txt", "out=a.csv") == cli(*words, "classes=names.txt", "out=a.html") == 0
    )
    assert "not calibrated" in capsys.readouterr().err
    for image, label, _ in rows("a.csv")[1:]:
        assert image.startswith("'=photos/") and label in ("'=1+1", "'@<b>two</b>")
    tags = [tag for tag, _ in Page("a.html").tags]
    assert tags.count("figure") == 3 and "@<b>two</b>" in Page("a.html").text

    model = clipft.load(home / "run", *ON_CPU)
    pictures = [Image.open(home / "new/deep_red/0.png").copy(), home / "foreign/0.png"]
    first, second = model.classify(pictures, classes=["Deep Red", "green"])
    assert (first["image"], first["label"], second["label"]) == (None, "Deep Red", None)
    assert "not calibrated" not in capsys.readouterr().err
    for _ in range(2):
        top = model.classify(pictures, ["cat", "dog"])[0]["top"]
    assert {each["label"] for each in top} == {"cat", "dog"}
    assert capsys.readouterr().err.count("not calibrated") == 1


@pytest.mark.parametrize("name", ["mine.csv", "mine.html", "labels.txt"])
def test_results_replace_no_file_of_the_users(home, name):
    Path(name).write_bytes(mine := b"image,label,confidence\r\na.jpg,cat,0.1234\r\nb.jpg,dog,1\r\n")
    assert cli("classify", f"ckpt={home}/run", f"images={home}/new", f"out={name}") == 2
    assert Path(name).read_bytes() == mine


def test_pages_and_notebooks_show_whole_pictures(home, monkeypatch):
    Path("wide").mkdir()
    Image.new("RGB", (800, 200), "blue").save("wide/<i>.png")
    Path("wide/bad.png").write_text("no picture")
    assert cli("search", "model=tiny", "images=wide", "query=<script>", "out=found.html", *ON_CPU) == 0
    page = Page("found.html")
    assert [picture.size for picture in page.pictures()] == [(384, 96)]
    assert "<script>" in page.text and not {"script", "i"} & {tag for tag, _ in page.tags}

    model = clipft.load(home / "run", *ON_CPU)
    with pytest.raises(clipft.DataError, match=r"wide/bad\.png"):
        model.encode_images("wide")
    found = model.search([home / "new", Image.new("RGB", (9, 5), "green")], "all green", top=4)
    assert sum("green" in (each["image"] or "green") for each in found) == 4
    Path("cell.html").write_text(found._repr_html_())
    assert sorted(picture.size for picture in Page("cell.html").pictures()) == [(9, 5), *[(32, 32)] * 3]

    monkeypatch.setattr("clipft.auditing.labelling.MOST_CARDS", 3)
    assert cli("classify", f"ckpt={home}/run", f"images={home}/new", "out=found.html", *ON_CPU) == 0
    least = min(model.classify(home / "new/blue"), key=lambda each: each["confidence"])
    page = Page("found.html")
    names = [own["alt"] for tag, own in page.tags if tag == "img" and own["alt"].startswith("new/")]
    assert sorted(Path(name).parent.name for name in names) == NAMES and "the 3 least certain" in page.text
    assert least["image"].removeprefix(f"{home}/") in names


def test_a_model_of_several_labels_gives_several(capsys):
    mixes = {"red": (220, 20, 20), "blue": (20, 20, 220), "green": (20, 220, 20), "red|blue": (220, 20, 220)}
    for name, count in (("train", 9), ("val", 6)):
        lines = ["image,label"]
        for number, (labels, colour) in enumerate(mixes.items()):
            paint(f"{name}/{number}", colour, count)
            lines += [f"{name}/{number}/{each}.png,{labels}" for each in range(count)]
        Path(f"{name}.csv").write_text("\n".join(lines))
    data = ("data=table", "data.train=train.csv", "data.val=val.csv", "data.multi_label=true")
    assert cli("train", *SHORT, *data, "train.steps=30", "run.dir=run") == 0
    records = classified(capsys, "ckpt=run", "images=val", "out=labels.csv")
    assert [set(each["labels"]) for each in records] == [
        set(mix.split("|")) for mix in mixes for _ in range(6)
    ]
    assert len(rows("labels.csv")) == 1 + 5 * 6
    (record,) = clipft.load("run", *ON_CPU).classify("val/3/0.png", ["red", "blue", "white"])
    assert record["labels"][0] == record["label"]


def test_pick_takes_doubtful_pictures_and_no_two_that_are_alike():
    def picture(direction, confidence):
        top = [{"confidence": confidence}, {"confidence": 1 - confidence}]
        return Classified(None, np.eye(4)[direction], {"label": "a", "top": top})

    pictures = [picture(0, 0.5)] * 5 + [picture(1, 0.6)] * 3 + [picture(2, 0.7), *[picture(3, 0.99)] * 9]
    assert [each.embedding.argmax() for each in worth_labelling(pictures[::-1], 3)] == [0, 1, 2]


def simulated(rng, centres, count):
    truth = rng.integers(len(centres), size=count)
    images = centres[truth] + 0.4 * rng.normal(size=(count, centres.shape[1]))
    return (images / np.linalg.norm(images, axis=1, keepdims=True)).astype(np.float32), truth


def test_confidence_and_the_share_declined_hold_on_new_pictures():
    rng, centres = np.random.default_rng(0), np.eye(6, 24, dtype=np.float32)
    centres[:, -1] = 1.5  # the subject, which the classes share
    prompts = centres / np.linalg.norm(centres, axis=1, keepdims=True)
    plain = Classifier(list("abcdef"), ["{}"], embeddings=prompts, scale=100.0)
    images, truth = simulated(rng, centres[:5], 300)  # none of the last class is held out
    fitted = calibrated(plain, np.repeat(images, 3, 0), np.repeat(truth, 3)[:, None], np.arange(900) // 3)
    images, truth = simulated(rng, centres, 5000)

    def error(classifier):
        confidences = classifier.confidences(images)
        gaps = confidences.max(1) - (confidences.argmax(1) == truth)
        return np.abs(np.bincount((10 * confidences.max(1)).astype(int), gaps)).sum() / len(gaps)

    assert error(fitted) < 0.03 and error(plain) > 0.1
    declined = np.array([each["label"] is None for each in fitted.records(images)])
    assert 0.005 < declined.mean() < 0.04 and declined[truth == 5].mean() < 0.05
    foreign, _ = simulated(rng, -centres, 200)
    assert not any(each["label"] for each in fitted.records(foreign))


def test_few_pictures_of_many_classes_give_neither_certainty_nor_undue_doubt():
    prompts = np.eye(100, dtype=np.float32)
    images = prompts[:20] + 0.9 * prompts[20:40]  # each is right, and has one near rival
    plain = Classifier(list(map(str, range(100))), ["{}"], embeddings=prompts)
    fitted = calibrated(plain, images, np.arange(20)[:, None], np.arange(20))
    assert fitted.confidences(images).max(1) == pytest.approx(21 / 22, abs=0.01)  # Laplace's rule


def test_a_classifiers_report_speaks_of_classes_and_agrees_with_scikit_learn(home):
    records = clipft.load(home / "run", *ON_CPU).classify(home / "val")
    truth, given = (
        [Path(each["image"]).parent.name for each in records],
        [e["top"][0]["label"] for e in records],
    )
    classes = sorted(summary(home / "run")["by_class"], key=lambda each: each["name"])
    assert [each["recall"] for each in classes] == list(recall_score(truth, given, average=None))
    assert [each["precision"] for each in classes] == list(precision_score(truth, given, average=None))
    text = "".join(Page(home / "run/report.html").text.split())
    counts = confusion_matrix(truth, given)
    assert (
        "".join(name + "".join(str(n or "") for n in row) for name, row in zip(NAMES, counts, strict=True))
        in text
    )
    assert "balancedaccuracy" in text and not any(word in text for word in ("zero-shot", "R@1", "meanrecall"))


def test_a_later_run_is_compared_with_the_earlier_one_class_by_class(home, capsys):
    for name, count in (("train", 14), ("val", 10)):
        paint(f"{name}/blue", COLOURS["blue"], count)
        paint(f"{name}/deep_red", COLOURS["deep_red"], count if name == "val" else 1)
        paint(f"{name}/scarlet", (205, 20, 20), count)
    data = ("data=folder", "data.train=train", "data.val=val", f"model.pretrained={home}/run")
    assert cli("train", *SHORT[1:], *data, "train.steps=30", "run.dir=run") == 0
    said = capsys.readouterr().out
    assert "1 class got worse than in the earlier run: deep_red (10 to 0 right of 10)." in said
    assert "too large to be chance for deep_red" in said and "scarlet (10 right of 10)" in said
    assert "This data lacks green" in said and "clipft classify ckpt=" in said
    assert "1 class got worse" in Page("run/report.html").text


def test_a_small_fall_is_not_called_real():
    before = {"name": "a", "is_known": True, "hits": [1, 1, 1, 0], "given": 3, "taken_for": {}}
    classes = compared([before], [before | {"hits": [0, 0, 1, 1]}])
    assert list(changes_since_earlier(classes, []))[1] == "With so few pictures, that may be chance."
    assert list(changes_since_earlier(compared([before], [before]), [])) == [
        "No class got worse than in the earlier run."
    ]


def test_one_bad_file_is_counted_once_however_many_epochs_meet_it(home, capsys):
    shutil.copytree(home / "train", "train")
    Path("train/blue/bad.png").write_text("no picture")
    assert cli("train", *SHORT, "data=folder", "data.train=train", "train.epochs=3", "run.dir=run") == 0
    assert "Left out 1 sample:" in capsys.readouterr().err and summary("run")["skipped"] == 1


def test_fit_calibrates_its_model_and_compares_it_with_an_earlier_run(home, capsys):
    paint("more/dark_yellow", (150, 150, 10), 16)
    for name, colour in COLOURS.items():
        paint(f"more/{name}", colour, 16)
    data = ("data=folder", "data.train=more", "data.val_fraction=0.25", "tune=head", "train.steps=4")
    recipe = ("optim.lr=1e-3", "train.blend=1")
    assert cli("fit", f"model.pretrained={home}/run", *data, *recipe, *ON_CPU, "run.dir=run") == 0
    said = capsys.readouterr().out
    assert "got worse than in the earlier run" in said and "New since the earlier run: dark_yellow" in said
    classifier = Classifier.read(Path("run/model"))
    assert (classifier.classes, classifier.calibrated_on) == (sorted([*NAMES, "dark_yellow"]), 16)
