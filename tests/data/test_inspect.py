import json

import pytest

from data.kit import picture, write_files


@pytest.fixture
def inspect(tmp_path, command, capsys, monkeypatch):
    def inspect(*words):
        common = ["model=tiny", "data=table", "data.train=t.csv", "data.val=v.csv", "data.workers=0"]
        assert command("inspect", *common, *words) == 0
        return capsys.readouterr()

    training = (
        f"image,caption\na.jpg,<script>\na.jpg,a dog\ncopy.jpg,a dog\nwide.png,{'word ' * 100}\nbad.jpg,x\n"
    )
    files = {
        "a.jpg": picture(0),
        "copy.jpg": picture(0),
        "wide.png": picture(1, "PNG", (300, 200)),
        "bad.jpg": b"?",
    }
    files |= {
        "leak.jpg": picture(0),
        "new.jpg": picture(2),
        "t.csv": training,
        "v.csv": "new.jpg,x\nleak.jpg,y\n",
    }
    monkeypatch.chdir(write_files(tmp_path, files.items()))
    return inspect


def test_the_json_report(inspect):
    report = json.loads(inspect("--json").out)
    train = report["train"]
    assert (train["samples"], train["usable"], report["val"]["samples"]) == (4, 3, 2)
    assert train["images"]["formats"] == {"JPEG": 2, "PNG": 1}
    assert train["images"]["width"] == {"min": 24, "median": 24, "max": 300}
    assert [train["captions"][name] for name in ("count", "distinct", "cut", "cut_examples")] == [
        4,
        3,
        1,
        ["wide.png"],
    ]
    assert train["duplicates"] == {"count": 1, "examples": ["copy.jpg"]}
    assert [skip["key"] for skip in train["bad"]["samples"]] == ["bad.jpg"]
    assert report["overlap"] == {"count": 1, "examples": ["leak.jpg"]}


def test_the_report_for_people_and_the_contact_sheet(inspect, tmp_path):
    said = inspect()
    assert "bad.jpg" in said.out and "leak.jpg" in said.err and "training would stop" in said.err
    page = (tmp_path / "contact-sheet.html").read_text()
    assert page.count("<img") == 5
    assert page.count("</del></span>") == 1
    assert "&lt;script&gt;" in page and "<script>" not in page


def test_a_limit_and_no_sheet(inspect, tmp_path):
    report = json.loads(inspect("--json", "limit=1", "sheet=null").out)
    assert (report["train"]["samples"], report["sheet"]) == (1, None)
    assert not list(tmp_path.glob("*.html"))


def test_twins_are_named_and_one_file_in_two_classes_is_a_fault(tmp_path, command, capsys):
    files = {
        f"train/{name}/{n}.jpg": picture(n)
        for name, own in (("cat", (0, 1, 2)), ("dog", (2, 3)))
        for n in own
    }
    write_files(tmp_path, (files | {"val/cat/a.jpg": picture(1), "val/dog/b.jpg": picture(4)}).items())
    assert (
        command("inspect", "model=tiny", "data=folder", "data.train=train", "data.val=val", "data.workers=0")
        == 0
    )
    said = capsys.readouterr()
    assert f"{tmp_path}/train/dog/2.jpg (dog) and {tmp_path}/train/cat/2.jpg (cat)" in said.err
    assert f"{tmp_path}/val/cat/a.jpg and {tmp_path}/train/cat/1.jpg" in said.err
    rows = [line.split() for line in said.out.splitlines()]
    assert ["cat", "3", "1"] in rows and ["dog", "2", "1"] in rows and "repeated by" not in said.out
