"""Python objects as data."""

import io
import itertools
import shutil
import signal
import weakref
from pathlib import Path

import datasets
import numpy as np
import pandas
import pytest
import torch
from PIL import Image

import clipft
import processes
import troubles
from clipft.config.schema import CacheConfig, DataConfig
from clipft.data.datasets import open_dataset
from clipft.data.sources.layout import TRAINING
from clipft.data.spool import spool
from clipft.training.step import TrainStep
from data.kit import encoded, noise, samples, write
from support import ON_CPU, assert_same_run, lines, summary

RUN = ("model=tiny", *ON_CPU, "train.batch_size=4", "train.steps=4")
IMAGES, CAPTIONS = [noise(n, (40, 32)) for n in range(6)], [f"tile number {n}" for n in range(6)]
VAL = [(noise(f"val {n}", (40, 32)), CAPTIONS[n]) for n in range(3)]


def files():
    return [write(Path(f"files/{n}.png").absolute(), encoded(image)) for n, image in enumerate(IMAGES)]


def paired(images):
    return list(zip(images, CAPTIONS, strict=True))


def one_buffer():
    buffer = np.zeros((32, 40, 3), np.uint8)
    for image, caption in paired(IMAGES):
        buffer[:] = image
        yield buffer, caption


def one_file():
    for image, caption in paired(IMAGES):
        yield write(Path("files/frame.png"), encoded(image)), caption


class Indexed(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, number):
        return torch.from_numpy(np.array(IMAGES[number])).permute(2, 0, 1) / 255, CAPTIONS[number]


class Streamed(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"pixels": image, "text": caption, "id": 7} for image, caption in paired(IMAGES))


def of_datasets():
    columns = {"image": [str(path) for path in files()], "caption": CAPTIONS}
    return datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())


KINDS = {
    "paths": lambda: paired(files()),
    "bytes": lambda: paired(map(encoded, IMAGES)),
    "opened": lambda: paired(map(Image.open, files())),
    "generator": one_buffer,
    "one file": one_file,
    "frame": lambda: pandas.DataFrame(
        {"Photo": files(), "words": CAPTIONS, "price": [1.5, *[pandas.NA] * 5]}
    ),
    "datasets": of_datasets,
    "splits": lambda: datasets.DatasetDict(test=of_datasets().select([0]), train=of_datasets()),
    "streaming": lambda: of_datasets().to_iterable_dataset(),
    "filtered": lambda: of_datasets().to_iterable_dataset().filter(bool),
    "torch": Indexed,
    "torch stream": Streamed,
}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken") / "run"
    return clipft.train(*RUN, f"run.dir={run}", data=paired(IMAGES), val=VAL)["run_dir"]


def stored(run, name="train"):
    return samples(open_dataset((f"{run}/own-data/{name}",), DataConfig(), CacheConfig()))


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_stored_alike(kind, unbroken):
    spool(KINDS[kind](), Path("run/own-data/train").absolute(), DataConfig(), TRAINING, CacheConfig())
    shutil.rmtree("files", ignore_errors=True)
    found = stored(Path("run").absolute())
    assert [Image.open(io.BytesIO(each.picture.read())).tobytes() for each in found] == [
        i.tobytes() for i in IMAGES
    ]
    assert [(each.key, each.captions) for each in found] == [
        (each.key, each.captions) for each in stored(unbroken)
    ]


@pytest.mark.parametrize("kind", ["one file", "splits"])
def test_a_run_resumes_in_another_process_without_its_objects(kind, unbroken, monkeypatch):
    monkeypatch.setattr(TrainStep, "__call__", TrainStep.__call__)  # put back afterwards
    troubles.at_step(2, troubles.send_self, signal.SIGINT)
    with pytest.raises(clipft.Interrupted):
        clipft.train(*RUN, "run.dir=run", data=KINDS[kind](), val=VAL)
    shutil.rmtree("files", ignore_errors=True)
    Path("run").rename("moved")
    process = processes.command("resume", "ckpt=moved")
    assert process.wait() == 0, process.output
    assert_same_run("moved", unbroken)
    assert summary("moved")["after"] == summary(unbroken)["after"]


def test_no_picture_is_kept_and_a_lazy_one_is_never_loaded():
    lazy, alive, most = [Image.open(path) for path in files()], weakref.WeakValueDictionary(), []

    def made():
        for number in range(40):
            most.append(len(alive))
            yield alive.setdefault(number, noise(number)), f"made {number}"

    clipft.train(*RUN, data=made(), val=paired(lazy))
    assert max(most) <= 2 and all(image.tile for image in lazy)
    assert lazy[0].tobytes() == IMAGES[0].tobytes()


def test_bad_items_are_skipped_by_their_position():
    class Troubled(Indexed):
        def __len__(self):
            return 12

        def __getitem__(self, number):
            bad = [("lost.jpg", "x"), (IMAGES[0], None), "text", (b"junk", "x"), (torch.randn(3, 8, 8), "x")]
            return super().__getitem__(number) if number < 6 else bad[number - 6]

    result = clipft.train(*RUN, "train.steps=3", "data.max_skipped=0.9", data=Troubled())
    reasons = {int(line["key"]): line["reason"] for line in lines(result["run_dir"], "skipped.jsonl")}
    expected = [
        "not found",
        "caption is missing",
        "pair or a dict",
        "not a readable",
        "normalised",
        "IndexError",
    ]
    assert sorted(reasons) == list(range(6, 12))
    assert all(word in reasons[number] for number, word in enumerate(expected, 6))


def test_an_endless_iterable_is_asked_for_a_limit(monkeypatch):
    monkeypatch.setattr("clipft.data.spool.MOST_UNCOUNTED", 50)
    for endless in (itertools.cycle(paired(IMAGES)), ((noise(n), f"tile {n}") for n in itertools.count())):
        with pytest.raises(clipft.DataError, match=r"data\.max_pictures"):
            clipft.train(*RUN, data=endless)
    assert not list(Path().rglob("*.tar"))
    assert len(stored(clipft.train(*RUN, "data.max_pictures=60", data=endless)["run_dir"])) == 60


def test_labels_keys_and_splits_work_as_in_a_table():
    rows = [
        {
            "photo": image,
            "mask": image,
            "Kind": n % 2,
            "bad": f"no {n}",
            "split": "test" if n > 3 else "train",
        }
        for n, image in enumerate(IMAGES)
    ]
    with pytest.raises(clipft.DataError, match=r"data\.image_key=photo"):
        clipft.train(*RUN, data=rows)
    keys = (
        "data.image_key=photo",
        "data.label_key=Kind",
        "data.negative_key=bad",
        "data.class_names=[cat,dog]",
    )
    result = clipft.train(*RUN, *keys, "train.steps=1", data=rows, val=rows)
    assert (result["samples"], result["after"]["images"], result["after"]["classes"]) == (4, 2, 2)


def test_a_subset_keeps_the_names_of_its_classes():
    whole = torch.utils.data.TensorDataset(torch.rand(4, 3, 8, 8), torch.tensor([[0], [1], [1], [0]]))
    whole.classes = ["cat", "dog"]
    result = clipft.train(*RUN, "train.steps=1", data=torch.utils.data.Subset(whole, [1, 3]))
    assert [sample.label for sample in stored(result["run_dir"])] == ["dog", "cat"]


def test_a_mistake_in_the_overrides_does_not_cost_the_generator():
    pairs = one_buffer()
    with pytest.raises(clipft.ConfigError):
        clipft.fit(*RUN, "tune.rank=3", data=pairs)
    assert len(list(pairs)) == 6


def test_a_resume_into_a_new_folder_takes_the_data_along(unbroken):
    shutil.copytree(unbroken, "old")
    clipft.resume("train.steps=5", "run.dir=new", ckpt="old")
    shutil.rmtree("old")
    assert clipft.resume("train.steps=6", ckpt="new")["steps"] == 6
