import contextlib
import json
import os
import shutil
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image

from clipft.models.precision import Precision
from clipft.reporting import console, trackers
from clipft.training import step_log
from clipft.training.health import Health
from clipft.training.step import TrainStep
from pages import Page
from processes import stopped_at
from support import ON_CPU, TINY, class_folders, cli, losses, summary

HOSTILE = "<script>alert(1)</script> [bold] \x1b[2J"


def test_the_report_is_self_contained_and_shows_hostile_text_inert(capsys):
    rows = ["image\tcaption", "<img src=x>\x1b[2J.png\tmissing"]
    for number in range(3):
        Image.new("RGB", (40, 40), (80 * number, 0, 0)).save(f"{number}.png")
        Image.new("RGB", (40, 40), (80 * number, 0, 90)).save(f"{number}.bmp")
        rows.append(f"{number}.png\t{number} {HOSTILE}")
    Path("pairs.tsv").write_text("\n".join(rows))
    Path("others.tsv").write_text("\n".join(rows).replace(".png\t", ".bmp\t").replace("J.bmp", "J.png"))
    words = (
        "train",
        "model=tiny",
        "data=table",
        "data.train=pairs.tsv",
        "data.val=others.tsv",
        "data.keep_markup=true",
        *ON_CPU,
        "run.dir=run",
    )
    assert cli(*words) == 2
    assert cli(*words, "data.max_skipped=0.5", "train.epochs=3") == 0
    printed = "".join(capsys.readouterr())
    assert "<img src=x>" in printed and "\x1b" not in printed

    page = Page("run/report.html")
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    misses = round(3 * (1 - summary("run")["after"]["image_to_text_r1"]))
    assert len(sources) == 2 * 3 * 3 + 4 * misses and all(
        source.startswith("data:image/jpeg;base64,/9j/") for source in sources
    )
    assert not {"script", "link", "a"} & {tag for tag, _ in page.tags}
    for shown in (
        "<script>alert(1)</script>",
        "<img src=x>",
        "Loss",
        "Learning rate",
        "Samples a second",
        "RAM",
        "R@1",
    ):
        assert shown in page.text


def test_the_report_points_at_wrong_labels_in_validation():
    class_folders("train", 12)
    class_folders("val", 4)
    shutil.move("val/deep_red/0.png", "val/blue/really-red.png")
    data = ("data=folder", "data.train=train", "data.val=val", "train.batch_size=12", "train.epochs=12")
    assert cli("train", "model=tiny", *data, *ON_CPU, "run.dir=run") == 0
    found = json.loads(Path("run/examples.json").read_text())
    weakest = {"name": "blue", "pictures": 5, "right": 4, "taken_for": {"deep_red": 1}}
    assert weakest.items() <= summary("run")["by_class"][0].items()
    (miss,) = found["misses"]
    assert (miss["picture"]["key"], miss["right"], miss["guess"]) == ("blue/really-red", ["blue"], "deep_red")

    page = Page("run/report.html")
    titles = [attributes["alt"] for tag, attributes in page.tags if tag == "img"]
    assert titles[0] == "val/blue/really-red.png"
    assert [Path(title).parent for title in titles[1:4]] == [Path("train/deep_red")] * 3  # the nearest
    assert "✓ blue✗ deep_red" in page.text and "accuracy" in page.text
    assert "top-5" not in page.text  # of three classes


def test_a_caption_that_finds_only_wrong_pictures_is_shown_the_right_one():
    assert cli("train", *TINY, "train.steps=1", "run.dir=run") == 0
    found = json.loads(Path("run/examples.json").read_text())
    missed = [
        query["answer"]["name"]
        for before, after in zip(found["before"], found["after"], strict=True)
        for query in (before, after)
        if not any(picture["is_right"] for picture in query["pictures"])
    ]
    tags = Page("run/report.html").tags
    assert missed and missed == [each["title"] for _, each in tags if each.get("class") == "thumbnail missed"]


def test_a_score_that_cannot_be_missed_comes_with_a_caveat(capsys):
    class_folders("val", 1)
    Path("val/blue/0.txt").write_text("a blue square")
    assert cli("eval", "model=tiny", "data.val=val/blue", *ON_CPU) == 0
    said = capsys.readouterr().err
    assert "1 picture is too small" in said and "any model scores 1.000" in said


def test_compare_shows_the_scores_and_only_the_settings_that_differ(capsys):
    class_folders("val", 2)
    assert cli("train", *TINY, "train.steps=2", "optim.lr=1e-3", "run.dir=first") == 0
    assert cli("train", *TINY, "train.steps=2", "optim.lr=1e-4", "run.dir=second") == 0
    assert cli("train", *TINY, "train.steps=1", "data.val=val", "run.dir=other") == 0
    capsys.readouterr()
    assert cli("compare", "first", "second") == 0
    said = capsys.readouterr()
    rows = [line.split() for line in said.out.splitlines()]
    recalls = [f"{summary(run)['after']['mean_recall']:.3f}" for run in ("first", "second")]
    assert ["optim.lr", "0.001", "0.0001"] in rows and ["mean", "recall", *recalls] in rows
    assert "train.steps" not in said.out and not said.err

    Path("second/summary.json").unlink()  # as after a kill
    assert cli("compare", "first", "second", "other") == 0
    said = capsys.readouterr()
    assert "unfinished" in said.out and "different validation data" in said.err
    assert cli("compare", "first", "second", "--json") == 0
    assert [run["settings"] for run in json.loads(capsys.readouterr().out)] == [
        {"optim.lr": 1e-3},
        {"optim.lr": 1e-4},
    ]
    assert cli("compare", "first") == cli("compare", "first", "val") == 2


def test_trackers_continue_across_a_resume():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    words = (*TINY, "train.steps=4", "log.trackers=[tensorboard,wandb]", "run.dir=run")
    assert stopped_at(2, signal.SIGTERM, *words).wait() == 128 + signal.SIGTERM
    time.sleep(1 - time.time() % 1)  # TensorBoard orders its files by the second in their names
    assert cli("resume", "ckpt=run") == 0
    events = EventAccumulator("run/tensorboard").Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [
        (step, pytest.approx(loss)) for step, loss in losses("run")
    ]
    launches = list(Path("run/wandb").glob("offline-run-*/run-*.wandb"))
    assert len(launches) == 2 and len({path.name for path in launches}) == 1


@pytest.mark.parametrize("method", ["__init__", "log", "close"])
def test_a_tracker_that_fails_does_not_stop_training(monkeypatch, capsys, method):
    def fail(*_):
        raise ConnectionError("no route")

    monkeypatch.setattr(trackers.TensorBoard, method, fail)
    assert cli("train", *TINY, "train.steps=2", "log.trackers=[tensorboard]", "run.dir=run") == 0
    assert capsys.readouterr().err.count("no route") == 1
    assert len(losses("run")) == 2


def test_a_contact_sheet_replaces_an_earlier_one_but_no_other_page():
    Path("index.html").write_text("<title>My shop</title>")
    assert [cli("inspect", *TINY, "limit=2", f"sheet={name}.html") for name in ("a", "a", "index")] == [
        0,
        0,
        2,
    ]
    assert Path("index.html").read_text() == "<title>My shop</title>"


def count_to(total):
    with console.progress("Counting [bold]", total) as advance:
        for number in range(total):
            advance(detail=f"at {number}\x1b[2J")
    with console.progress("Brief", None) as advance:
        advance()


def test_progress_in_a_log_is_a_few_plain_lines(capsys):
    count_to(500)
    assert [line.split() for line in capsys.readouterr().out.splitlines()] == [
        ["Counting", "[bold]", count, "at", f"{last}\\x1b[2J"]
        for count, last in (("1/500", 0), ("500/500", 499))
    ]


def test_progress_in_a_terminal_is_a_bar_that_ends_full(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    window, terminal = os.openpty()
    with open(terminal, "w", encoding="utf-8") as stream, contextlib.redirect_stdout(stream):
        count_to(500)
        print("<end>", flush=True)
        drawn = b""
        while b"<end>" not in drawn:
            drawn += os.read(window, 2**16)
    os.close(window)
    assert "━".encode() in drawn and b"500/500" in drawn and b"\x1b[2J" not in drawn


@pytest.mark.parametrize(
    ("high", "is_warned"), [(range(5, 25), False), (range(5, 81), True), (range(70, 81), True)]
)
def test_a_loss_that_leaps_and_falls_again_is_no_alarm(high, is_warned, capsys):
    health = Health(1e-3, SimpleNamespace(precision=Precision()), None, None, total_steps=80)
    for step in range(1, 81):
        health.observe(step, 8, {"loss": 9.0 if step in high else 1.0, "similarity": 0.5, "skipped": 0})
    assert ("getting worse" in capsys.readouterr().err) == is_warned


def test_the_time_left_does_not_take_the_first_epochs_speed_for_the_cached_ones(monkeypatch, capsys):
    class_folders("train", 8)
    clock, step = [0.0], TrainStep.__call__

    def timed(self, batch, *rest):
        clock[0] += 1 if batch.own.epoch else 60
        return step(self, batch, *rest)

    monkeypatch.setattr(TrainStep, "__call__", timed)
    monkeypatch.setattr(step_log, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(console, "PLAIN_LINE_SECONDS", 0)
    data = ("data=folder", "data.train=train", "train.batch_size=8", "train.epochs=4")
    assert cli("train", "model=tiny", "tune=head", *data, *ON_CPU) == 0
    said = {line.split()[1]: line for line in capsys.readouterr().out.splitlines() if "samples/s" in line}
    assert "0:01:00 left of the first epoch" in said["2/12"] and "0:00:08 left" in said["4/12"]
