import os

import pytest

from clipft.config.schema import DataConfig
from clipft.data.datasets import open_datasets, open_images
from clipft.errors import DataError
from data.kit import (
    captions,
    keys,
    pairs,
    picture,
    samples,
    skips,
    tar_bytes,
    train,
    write,
    write_files,
)

JPEG = picture()


def test_captions_beside_images(tmp_path, load):
    files = {"photo v2.0.JPG": JPEG, "photo v2.0.txt": "café".encode("cp1252"), "._photo.jpg": b"\0"}
    files |= {"d/b.png": JPEG, "d/b.png.txt": "猫".encode("utf-16"), "e/mute.jpg": JPEG}
    dataset = load(write_files(tmp_path, files.items()))
    assert captions(dataset) == {"photo v2.0": ["café"], "d/b": ["猫"]}
    assert skips(dataset) == {"e/mute": "the caption is missing or empty"}


@pytest.mark.parametrize("above", ["", "images/"])
def test_class_folders(tmp_path, load, above):
    names = ["sea_lake/1.jpg", "sea_lake/deep/2.jpg", "forest/1.jpg", ".ipynb_checkpoints/1.jpg"]
    found = samples(load(write_files(tmp_path, [(above + name, JPEG) for name in names]), template="{}!"))
    assert [sample.labels for sample in found] == [["forest"], ["sea lake"], ["sea lake"]]
    assert [sample.captions for sample in found] == [("forest!",), ("sea lake!",), ("sea lake!",)]


@pytest.mark.parametrize(
    "metadata",
    [
        ("metadata.csv", "file_name,text\nd/a.jpg,a dog\n"),
        ("metadata.jsonl", '{"file_name": "d/a.jpg", "text": "a dog"}'),
    ],
)
def test_hugging_face_metadata(tmp_path, load, metadata):
    dataset = load(write_files(tmp_path, [("d/a.jpg", JPEG), ("d/b.jpg", JPEG), metadata]))
    assert captions(dataset) == {"d/a": ["a dog"]}
    assert dataset.sources_read[0].findings.passed_over == {"images that no table names with a caption": 1}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.jpg"], "no captions"),
        (["images/a.jpg", "captions.csv"], r"captions\.csv has the captions"),
        (["notes.md"], "no images"),
    ],
)
def test_a_folder_without_captions_is_refused(tmp_path, load, names, message):
    with pytest.raises(DataError, match=message):
        load(write_files(tmp_path, [(name, JPEG) for name in names]))


def test_an_edited_caption_is_seen(tmp_path, load):
    load(write_files(tmp_path, pairs([0])))
    write(tmp_path / "0.txt", "edited")
    assert captions(load(tmp_path)) == {"0": ["edited"]}


def test_loops_dead_links_and_pipes_do_not_hang(tmp_path, load):
    write_files(tmp_path, [*pairs([0]), ("dead.txt", "x"), ("pipe.txt", "x")])
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "dead.jpg").symlink_to(tmp_path / "nowhere")
    (tmp_path / "self.jpg").symlink_to(tmp_path / "self.jpg")
    os.mkfifo(tmp_path / "pipe.jpg")
    (batch,) = train(load(tmp_path))
    assert (batch.keys, sorted(skip.key for skip in batch.skipped)) == (["0"], ["dead", "pipe", "self"])


def test_the_wrong_form_names_the_right_one(tmp_path, cache):
    write_files(tmp_path, pairs([0]))
    with pytest.raises(DataError, match="Use data=folder"):
        open_datasets(DataConfig("shards", (str(tmp_path),)), cache, 0)
    write(tmp_path / "download.tar", tar_bytes(pairs([5])))
    assert keys(train(open_datasets(DataConfig("folder", (str(tmp_path),)), cache, 0).train)) == ["0"]


def test_images_without_captions_keep_their_paths(tmp_path, cache, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, [("p/a.jpg", JPEG), ("p/d/b.png", JPEG)]))
    assert [sample.key for sample in samples(open_images("p", cache))] == ["p/a.jpg", "p/d/b.png"]
    assert [sample.key for sample in samples(open_images("p/a.jpg", cache))] == ["p/a.jpg"]
