"""`data.corrections`, as people edit and save it."""

import contextlib
import os
import re
import shutil
import time
from pathlib import Path

import pytest

from clipft.config.schema import DataConfig
from clipft.data.datasets import open_datasets, open_validation
from clipft.data.holdout.corrections import identify, write_rows
from clipft.data.sources.catalog import Catalog
from clipft.errors import DataError
from data.kit import picture, samples, write, write_files, write_shards
from data.test_urls import serve, table  # noqa: F401

HEADER = "image,kind,score,label,suggestion,other,action"
CLASSES = ("cat", "big_dog", "=sum")


@pytest.fixture
def photos(tmp_path):
    """Every folder has the same file names."""
    names = [f"{split}/{label}/{n}.jpg" for split in ("train", "val") for label in CLASSES for n in (0, 1)]
    return write_files(tmp_path / "photos", [(name, picture(seed)) for seed, name in enumerate(names)])


def config(root, *lines, **keys):
    if lines:
        write(Path("issues.csv"), "\n".join([HEADER, *lines]))
    places = {"kind": "folder", "train": (f"{root}/train",), "val": (f"{root}/val",)}
    return DataConfig(**places | {"corrections": ("issues.csv",)} | keys)


def labels(*datasets):
    every = (sample for dataset in datasets for sample in samples(dataset))
    return {"/".join(Path(sample.name).parts[-3:]): sample.label for sample in every}


def edits(root):
    return [
        f"{root}/train/cat/0.jpg,label,0.9,cat,big_dog,,relabel",
        f"{root}/train/cat/1.jpg,label,0.5,cat,big_dog,,",
        f"{root}/val/cat/0.jpg,leak,1,cat,,{root}/train/cat/0.jpg,",
        f"{root}/train/=sum/0.jpg,label,0.4,'=sum,cat,,drop",
        f"{root}/val/big_dog/1.jpg,label,0.3,big_dog,'=sum,,relabel",
    ]


@pytest.mark.parametrize("saved", ["clean", "by excel", "guarded", "relative", "moved", "copied"])
def test_the_edits_apply_to_both_splits_however_they_were_saved(saved, photos, cache):
    plain = open_datasets(config(photos, corrections=()), cache, 0)
    expected = labels(plain.train, plain.val) | {"train/cat/0.jpg": "big dog", "val/big_dog/1.jpg": "=sum"}
    del expected["train/=sum/0.jpg"]
    clean = open_datasets(config(photos, *edits(photos)), cache, 0)
    text = Path("issues.csv").read_text()
    if saved == "by excel":
        text = text.replace(",", ";").replace("relabel", "Relabel ").replace("image", "Image")
        text = "\ufeff" + text.replace(";big_dog", ";Big Dog").replace("\n", "\r\n") + "\r\n;;;;;;\r\n"
    elif saved == "guarded":
        text = text.replace("'=sum", '"\'=sum"').replace(",cat,", ',"=""cat""",')
    elif saved == "relative":
        text = text.replace(f"{photos}/", "").replace("/", "\\")
    elif saved in ("moved", "copied"):
        photos = (shutil.move if saved == "moved" else shutil.copytree)(photos, Path("elsewhere").absolute())
    write(Path("issues.csv"), text)
    data = open_datasets(config(photos), cache, 0)
    assert labels(data.train, data.val) == expected
    assert samples(data.train)[-2].captions == ("a photo of a big dog.",)
    assert data.train.fingerprint == clean.train.fingerprint != plain.train.fingerprint


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["train/cat/7.jpg,,,,,,drop"], "line 2: train/cat/7.jpg is not in the data"),
        (["cat/0.jpg,,,,,,drop", "big_dog/0.jpg,,,,,,"], "could be"),
        (["train/cat/0.jpg,,,,,,delete"], "'delete' is not an action"),
        (["train/cat/0.jpg,,,,,,relabel"], "needs a suggestion"),
        (["train/cat/0.jpg,,,cat,big_dgo,,relabel"], "not a class. Did you mean 'big_dog'"),
        (["train/cat/0.jpg,,,=sum,big_dog,,relabel"], "Leave the column label as it was"),
        (["train/cat/0.jpg,,,,,,drop", "train/cat/0.jpg,,,,big_dog,,relabel"], "line 3: an earlier row"),
        (["train/cat/0.jpg,,,cat,=sum,,relabel", "train/cat/0.jpg,,,,big_dog,,relabel"], "an earlier row"),
    ],
)
def test_a_correction_that_cannot_be_obeyed_stops(lines, message, photos, cache):
    with pytest.raises(DataError, match=message):
        open_datasets(config(photos, *lines), cache, 0)


def test_a_namesake_is_never_corrected_in_a_pictures_place(photos, cache):
    other = shutil.copytree(photos, Path("next-month").absolute())
    write(other / "train/cat/0.jpg", picture(99))
    with pytest.raises(DataError, match="is not in the data"):
        open_datasets(config(other, *edits(photos)), cache, 0)
    only_training = config(other, "/gone/train/cat/1.jpg,,,,,,drop")
    assert open_validation(only_training, cache, 0, None, Catalog()).scored.size == 6


def test_the_file_is_never_taken_for_the_labels(photos, load):
    write(photos / "train/issues.csv", "\n".join([HEADER, *edits(photos)]))
    assert load(photos / "train").size == 6


@pytest.mark.parametrize("place", ["labels.csv", "train/labels.csv"])
def test_a_models_guesses_are_never_taken_for_the_labels(photos, load, place):
    before = labels(load(photos / "train"))
    rows = [f"{path},guess,0.9000\r\n" for path in (photos / "train").glob("*/*.jpg")]
    (photos / place).write_bytes("".join(["image,label,confidence\r\n", *rows]).encode())
    assert labels(load(photos / "train")) == before


def test_eval_applies_those_of_its_own_split(photos, cache):
    scored = open_validation(config(photos, *edits(photos), train=()), cache, 0, None, Catalog()).scored
    assert labels(scored)["val/big_dog/1.jpg"] == "=sum"


def test_one_caption_or_label_of_several_is_replaced_and_a_number_stands_for_its_name(photos, load):
    write(photos / "captions.csv", "image,caption\ntrain/cat/0.jpg,a cat\ntrain/cat/0.jpg,a café")
    config(photos, "0.jpg,label,1,a cafe\u0301,a sleeping cat,,relabel")
    (sample,) = samples(load(photos / "captions.csv", corrections=("issues.csv",)))
    assert sample.captions == ("a cat", "a sleeping cat")
    write(photos / "labels.csv", "image,label\ntrain/cat/0.jpg,0\ntrain/cat/0.jpg,1\ntrain/cat/1.jpg,2")
    config(photos, "0.jpg,label,1,bus,sofa,,relabel")
    dataset = load(photos / "labels.csv", corrections=("issues.csv",), class_names=("cat", "bus", "sofa"))
    assert [list(sample.labels) for sample in samples(dataset)] == [["cat", "sofa"], ["sofa"]]


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_member_of_a_shard_is_corrected(scheme, tmp_path, load):
    place = f"{scheme}{write_shards(tmp_path / 'shards', [3, 3])}/{{000..001}}.tar"
    before = samples(load(place))
    config(tmp_path, f"{before[0].name},,,,,,drop", f"{before[1].name},,,,mended,,relabel")
    after = samples(load(place, corrections=("issues.csv",)))
    assert [each.captions for each in after] == [("mended",), *(each.captions for each in before[2:])]
    assert after[0].picture.read() == before[1].picture.read()


def mark(dataset, file="issues.csv", **actions):
    """Rows as an audit writes them. Each action is of the pictures whose names hold one of its texts."""
    every = samples(dataset)
    rows = [
        {
            "image": each.name,
            "action": action,
            "label": (each.labels or each.captions)[0],
            "suggestion": "big_dog",
        }
        | {"digest": identify(every)[each.digest, each.name]}
        for action, names in actions.items()
        for each in every
        if any(name in each.name for name in names)
    ]
    write_rows(Path(file), rows)
    return (file,)


@pytest.mark.parametrize("has_a_twin", [False, True])
def test_a_correction_of_a_picture_that_was_deleted_or_replaced_touches_no_other(has_a_twin, photos, load):
    train = photos / "train"
    if has_a_twin:
        shutil.copy(train / "cat/0.jpg", train / "big_dog/0.jpg")
    corrections = mark(load(train), drop=["cat/0"], relabel=["cat/1"])
    assert labels(load(train)).keys() - labels(load(train, corrections=corrections)).keys() == {
        "train/cat/0.jpg"
    }
    (train / "cat/0.jpg").unlink()
    write(train / "cat/1.jpg", picture(99))
    assert labels(load(train, corrections=corrections)) == labels(load(train))


def test_a_correction_follows_a_picture_that_was_renamed(photos, load):
    corrections = mark(load(train := photos / "train"), relabel=["cat/0"])
    (train / "cat/0.jpg").rename(train / "cat/5.jpg")
    write(train / "cat/0.jpg", picture(99))
    after = labels(load(train, corrections=corrections))
    assert (after["train/cat/0.jpg"], after["train/cat/5.jpg"]) == ("cat", "big dog")


def test_a_row_that_was_edited_to_name_another_picture_means_that_one(photos, load):
    corrections = mark(load(train := photos / "train"), drop=["cat/0"])
    write(Path("issues.csv"), Path("issues.csv").read_text().replace("cat/0", "cat/1"))
    assert labels(load(train)).keys() - labels(load(train, corrections=corrections)).keys() == {
        "train/cat/1.jpg"
    }


def test_corrections_are_not_lost_in_silence_when_the_pictures_were_saved_again(photos, load):
    corrections = mark(load(train := photos / "train"), drop=["cat/0"], relabel=["cat/1"])
    for path in train.glob("*/*"):
        write(path, path.read_bytes() + b"\0")
    with pytest.raises(DataError, match="empty the column digest"):
        load(train, corrections=corrections)


def test_a_later_file_and_a_second_audit_correct_what_the_first_made_of_a_label(photos, load):
    first = mark(load(train := photos / "train"), "first.csv", relabel=["cat/"])
    config(photos, "cat/0.jpg,,,big_dog,'=sum,,relabel", "cat/1.jpg,,,,,,drop")
    after = labels(load(train, corrections=(*first, "issues.csv")))
    assert after["train/cat/0.jpg"] == "=sum" and "train/cat/1.jpg" not in after
    config(photos, "cat/0.jpg,,,big_dog,'=sum,,relabel", "cat/0.jpg,,,cat,big_dog,,relabel")
    assert labels(load(train, corrections=("issues.csv",)))["train/cat/0.jpg"] == "=sum"


@pytest.mark.parametrize("gone", ["train/cat/0.jpg", "train/cat", "train"])
def test_a_row_with_no_digest_never_passes_to_a_namesake(gone, photos, cache):
    config(photos, f"{photos}/train/cat/0.jpg,,,,,,drop")
    shutil.copytree(photos / "val", photos / "more")
    (photos / gone).rename("deleted")
    train = (f"{photos}/{'more' if gone == 'train' else 'train'}",)
    with pytest.raises(DataError, match="is not in the data"):
        open_datasets(config(photos, train=train), cache, 0)


def test_a_row_with_no_digest_follows_a_folder_that_was_renamed(photos, cache):
    config(photos, f"{photos}/train/cat/0.jpg,,,,,,drop")
    (photos / "train").rename(photos / "pets")
    after = labels(open_datasets(config(photos, train=(f"{photos}/pets",), val=()), cache, 0).train)
    assert len(after) == 5 and "pets/cat/0.jpg" not in after


@pytest.mark.parametrize("has_digests", [True, False])
def test_a_row_that_is_inserted_in_a_table_of_urls_shifts_no_correction(has_digests, load, serve):  # noqa: F811
    server = serve()
    urls = [f"{server.url}/get?id={n}" for n in range(4)]
    before = load(path := table(urls[1:]), private_urls=True)
    corrections, unwanted = mark(before, drop=["(line 3)"]), samples(before)[1].digest
    if not has_digests:
        write(Path("issues.csv"), re.sub("xxh3.*", "", Path("issues.csv").read_text()))
        assert load(path, private_urls=True, corrections=corrections).size == 2
    os.utime(table(urls), (time.time() + 5,) * 2)
    with contextlib.nullcontext() if has_digests else pytest.raises(DataError, match="has changed since"):
        after = samples(load(path, private_urls=True, corrections=corrections))
        assert len(after) == 3 and unwanted not in [each.digest for each in after]


def test_a_table_that_is_trained_on_is_not_said_to_be_unused(photos, command, capsys):
    write(photos / "labels.csv", "image,label,confidence\r\ntrain/cat/0.jpg,cat,0.9000\r\n")
    for train, is_said in ((f"{photos}/val", True), (f"[{photos}/val,{photos}/labels.csv]", False)):
        assert command("inspect", "model=tiny", "data=folder", f"data.train={train}", "sheet=null") == 0
        assert ("labels.csv is not used" in capsys.readouterr().out) == is_said
