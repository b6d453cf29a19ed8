"""What the commands say about the data before they use it."""

import sys
from pathlib import Path

import pytest

from clipft.data import images
from data.kit import pairs, picture, tar_bytes, write_files
from data.layouts import as_csv, put, stored
from support import ON_CPU, class_folders

TRAIN = ("model=tiny", *ON_CPU, "train.steps=1", "train.batch_size=4")
LONG = "a <b>dog</b> " + "and a cat " * 40


@pytest.fixture
def table():
    rows = stored([(picture(n), LONG if n == 0 else f"tile {n}") for n in range(14)], "images/{}.jpg")
    cells = [(Path(path).name, text, "test" if n > 11 else "train", 5) for n, (path, text) in enumerate(rows)]
    return put("t.csv", as_csv(("image", "text", "split", "stars"), cells, delimiter=";"))


@pytest.mark.parametrize("name", ["train", "fit", "inspect", "pack"])
def test_each_command_shows_the_reading(name, table, command, capsys):
    words = [*TRAIN, "data=table", f"data.train={table}", "tune=full", "optim.lr=1e-4", "data.val_fraction=0"]
    assert (
        command(name, *([f"src={table}", "out=packed", "data.workers=0"] if name == "pack" else words)) == 0
    )
    said = capsys.readouterr()
    for line in (
        f"12 samples from {Path(table).absolute()}, a table",
        "caption column: 'text' (data.caption_key)",
        f"image folder: {Path('images').absolute()} (data.image_root)",
        "separator: ';' (data.separator)",
        "split: train (data.split)",
        "unused columns (1): 'stars'",
        "passed over: 2 samples of the split test",
    ):
        assert line in said.out
    assert said.out.count('.jpg: "') == 3
    assert ("1 of 12 captions are longer than the model's" in said.err) == (name != "pack")


def test_the_report_keeps_the_reading_as_text(command):
    write_files(Path("set"), [*pairs([1]), ("0.jpg", picture()), ("0.txt", LONG), ("logo.svg", "<svg/>")])
    assert (
        command("train", *TRAIN, "data=folder", "data.train=set", "data.keep_markup=true", "run.dir=run") == 0
    )
    page = Path("run/report.html").read_text()
    assert "passed over: 1 .svg file" in page and "(cut here)" in page
    assert "&lt;b&gt;dog" in page and "<b>dog" not in page


@pytest.mark.parametrize(
    ("source", "word"),
    [
        ("classes", "data.caption_key=text"),
        ("classes", "data.split=train"),
        ("classes", "data.image_root=."),
        ("classes", "data.class_names=[a,b]"),
        ("classes", "data.caption_lines=each"),
        ("0.tar", "data.separator=;"),
        ("0.tar", "data.template=a {}"),
        ("0.tar", "data.label_key=kind"),
        ("0.tar", "data.multi_label=true"),
        ("t.csv", "data.partial_shards=true"),
    ],
)
def test_a_key_with_no_effect_on_the_source_is_refused(source, word, table, command, capsys):
    class_folders("data/sets/classes", 1)
    put("0.tar", tar_bytes(pairs(range(3))))
    location = "data/sets/classes" if source == "classes" else source
    assert command("pack", f"src={location}", "out=packed", word) == 2
    assert f"{word.partition('=')[0]} has no effect" in capsys.readouterr().err


def test_without_the_extra_phone_pictures_are_counted_with_its_name(command, capsys, monkeypatch, request):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    images.reads_heic.cache_clear()
    request.addfinalizer(images.reads_heic.cache_clear)
    write_files(Path("set"), [*pairs(range(2)), ("a.heic", b"\0\0\0\x18ftypheic"), ("a.txt", "a phone")])
    assert command("pack", "src=set", "out=packed", "data.workers=0") == 0
    assert '1 picture will be skipped: HEIC needs an extra; install it with: pip install "clipft[heic]"' in (
        capsys.readouterr().err
    )
