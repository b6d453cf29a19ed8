import signal
from html.parser import HTMLParser
from pathlib import Path

import pytest
from PIL import Image

from clipft.reporting import trackers
from processes import stopped_at
from support import ON_CPU, TINY, cli, losses

HOSTILE = "<script>alert(1)</script> [bold] \x1b[2J"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_report_is_self_contained_and_shows_hostile_text_inert(capsys):
    rows = ["image\tcaption", "<img src=x>\x1b[2J.png\tmissing"]
    for number in range(3):
        Image.new("RGB", (40, 40), (80 * number, 0, 0)).save(f"{number}.png")
        rows.append(f"{number}.png\t{number} {HOSTILE}")
    Path("pairs.tsv").write_text("\n".join(rows))
    words = (
        "train",
        "model=tiny",
        "data=table",
        "data.train=pairs.tsv",
        "data.val=pairs.tsv",
        *ON_CPU,
        "run.dir=run",
    )
    assert cli(*words) == 2
    assert cli(*words, "data.max_skipped=0.5", "train.epochs=3") == 0
    printed = "".join(capsys.readouterr())
    assert "<img src=x>" in printed and "\x1b" not in printed

    page = Page("run/report.html")
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert len(sources) == 2 * 3 * 3 and all(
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


def test_trackers_continue_across_a_resume():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    words = (*TINY, "train.steps=4", "log.trackers=[tensorboard,wandb]", "run.dir=run")
    assert stopped_at(2, signal.SIGTERM, *words).wait() == 128 + signal.SIGTERM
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
