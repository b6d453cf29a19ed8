"""Pictures that learn to find other pictures: the data, the loss, the scores and `fit`."""

import csv
import json
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import average_precision_score

import clipft
import troubles
from clipft.data.datasets import open_datasets
from clipft.data.sample import Sample
from clipft.data.sources.layout import TRAINING
from clipft.data.spool import spool
from clipft.errors import AmbiguousData, ClipftError
from clipft.fitting.record import FitRecord
from simulate_gpu import simulated_gpu
from support import (
    ON_CPU,
    TINY,
    assert_same_gradients,
    assert_same_run,
    built_step,
    cli,
    final_weights,
    lines,
    losses,
    normalised,
    random_batch,
    step_gradients,
)

ITEMS = "data=folder", "data.train=train", "data.item_key=folder"
PAIRS = "data=table", "data.train=pairs.csv", "data.match_key=product"
SHORT = "model=tiny", *ON_CPU, "train.batch_size=8", "train.steps=6"


def draw_items(root, items, each, first=0):
    """An item is a pair of colours, and each of its pictures has clutter and a light of its own."""
    for item in range(first, first + items):
        own = np.random.default_rng(item)
        colours = own.integers(60, 196, (2, 1, 3)).repeat(16, 0)
        Path(root, f"i{item}").mkdir(parents=True)
        for number in range(each):
            clutter = own.integers(-45, 45, (8, 8, 1)).repeat(4, 0).repeat(4, 1) + own.integers(-40, 40)
            pixels = (colours + clutter).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(f"{root}/i{item}/{number}.png")


def table(header, rows, name="pairs.csv"):
    with open(name, "w", newline="") as file:
        csv.writer(file).writerows([header.split(), *rows])


def picture(item, number):
    return f"train/i{item}/{number}.png"


def triplets(items=6):
    return [[picture(n, k), picture(n, 0), picture((n + 1) % items, 0)] for n in range(items) for k in (1, 2)]


def opened(*words):
    config = clipft.load_config("model=tiny", *words)
    return open_datasets(config.data, config.cache, config.seed)


def epoch(dataset, seed=0):
    return [dataset.sample(slot) for slot in dataset.first_epoch(seed)]


def folder_of(sample):
    return Path(sample.name).parent.name


def test_the_gradient_is_that_of_a_dense_loss_over_items_and_captions():
    items, captions = ["a", "a", "b", "b", "b", "", "c"], ["a dog", "", "fog", "a boat", "", "", "snow"]
    samples = [
        Sample("", "", None, (text,) if text else (), extras={"matching": {"item": item}})
        for item, text in zip(items, captions, strict=True)
    ]
    with built_step(*TINY, "memory.chunk_size=3", "memory.loss_tile=2") as (step, source):
        batch = replace(random_batch(source, captions), samples=samples, image_ids=np.arange(1, 8))
        loss, gradients = step_gradients(step, batch)
        model = source.build()
        model.load_state_dict({name: lazy.read() for name, lazy in source.base_weights().items()})
    image = model.encode_image(normalised(source, batch), normalize=True)
    texts = [row for row, text in enumerate(captions) if text]
    text = model.encode_text(torch.from_numpy(batch.tokens[texts]), normalize=True)
    same = torch.tensor([[one == other for other in items] for one in items])

    def summed(logits, right):
        return sum(
            -row.log_softmax(0)[own].mean() for row, own in zip(logits, right, strict=True) if own.any()
        )

    logits, others = model.logit_scale.exp() * image @ text.T, ~torch.eye(7, dtype=torch.bool)
    expected = (summed(logits, same[:, texts]) + summed(logits.T, same[texts])) / 2
    expected += summed((image @ image.T / 0.05)[others].view(7, 6), same[others].view(7, 6))
    (expected / 7).backward()
    assert loss == pytest.approx(expected.item() / 7, rel=1e-5)
    assert_same_gradients(gradients, {name: weight.grad for name, weight in model.named_parameters()})


def test_each_picture_comes_beside_another_of_its_item_and_a_hold_out_keeps_items_whole():
    draw_items("train", 12, 3)
    data = opened(*ITEMS, "data.val_fraction=0.25")
    order, held = epoch(data.train), [data.val.sample(slot) for slot in data.val.in_order()]
    assert len(held) == 9 and len({*map(folder_of, held)} - {*map(folder_of, order)}) == 3
    assert len({each.name for each in order}) == 27 and not any(each.captions for each in order)
    for one, other in zip(order[::2], order[1::2], strict=True):
        assert folder_of(one) == folder_of(other) and one.name != other.name
    assert [each.name for each in epoch(data.train, 1)] != [each.name for each in order]
    assert len({*map(folder_of, epoch(opened(*ITEMS, "data.max_pictures=12").train))}) == 4


@pytest.mark.parametrize("form", ["table", "packed"])
def test_a_query_comes_with_its_match_and_its_wrong_picture(form):
    draw_items("train", 6, 3)
    table("photo product other", triplets())
    words = *PAIRS, "data.negative_key=other"
    if form == "packed":
        assert cli("pack", "src=pairs.csv", "out=shards", *words[2:], "data.workers=0") == 0
        words = ("data.train=shards",)
    found = [each.picture.read() for each in epoch(opened(*words).train)]
    expected = [
        (Path(query).read_bytes(), Path(wrong).read_bytes(), Path(match).read_bytes())
        for query, match, wrong in triplets()
    ]
    assert sorted(zip(found[::3], found[1::3], found[2::3], strict=True)) == sorted(expected)


def test_a_wrong_picture_that_is_held_out_is_not_trained_on():
    draw_items("train", 6, 3)
    table("photo product other", triplets())
    data = opened(*PAIRS, "data.negative_key=other", "data.val_fraction=0.33")
    held = {folder_of(data.val.sample(slot)) for slot in data.val.in_order()}
    assert len(held) == 2 and not held & {*map(folder_of, epoch(data.train))}


def test_a_flag_beside_two_pictures_stops_and_then_makes_the_second_one_wrong():
    draw_items("train", 3, 2)
    rows = [[picture(n, 0), picture((n + k) % 3, 1), ("1", "0", "")[k]] for n in range(3) for k in range(3)]
    table("photo product label", rows)
    with pytest.raises(AmbiguousData, match="where 'label' says"):
        opened(*PAIRS)
    order = [folder_of(each) for each in epoch(opened(*PAIRS, "data.relevance_key=label").train)]
    assert sorted(zip(order[::3], order[1::3], order[2::3], strict=True)) == [
        (f"i{n}", f"i{(n + 1) % 3}", f"i{n}") for n in range(3)
    ]


def pairs_of(dataset):
    order = [each.key for each in epoch(dataset) if not each.problem]
    return sorted(zip(order[::2], order[1::2], strict=True))


def test_a_match_is_in_the_split_of_its_query_and_a_placeholder_is_no_match():
    for root, first in ("train", 0), ("val", 0), ("shop", 0):
        draw_items(root, 4, 3, first)
    rows = [[f"{split}/i{n}/1.png", f"shop/i{n}/0.png"] for split in ("train", "val") for n in range(3)]
    table("photo product", [*rows, ["train/i3/1.png", "NA"], ["train/i3/2.png", "NA"]])
    assert pairs_of(opened(*PAIRS).train) == list(map(tuple, rows[:3]))
    Path("test.txt").write_text("val/i0/1.png")
    with pytest.raises(ClipftError, match="could part"):
        opened(*PAIRS, "data.split_file=test.txt")


def test_a_match_is_in_the_split_of_the_queries_that_one_cell_lists():
    for root in ("train", "val", "shop"):
        draw_items(root, 2, 3)
    rows = [
        {"photo": [f"{split}/i{n}/{k}.png" for k in (1, 2)], "product": f"shop/i{n}/0.png"}
        for split in ("train", "val")
        for n in range(2)
    ]
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = opened("data=table", "data.train=pairs.jsonl", "data.match_key=product")
    assert pairs_of(data.train) == [(each, row["product"]) for row in rows[:2] for each in row["photo"]]


def test_a_generator_may_write_every_match_to_one_file():
    draw_items("train", 20, 2)

    def rows():
        for n in range(20):
            yield {"image": picture(n, 1), "product": shutil.copy(picture(n, 0), "latest.png")}
        yield {"image": picture(0, 1), "product": picture(0, 0)}

    config = clipft.load_config("model=tiny", "data.match_key=product")
    spool(rows(), Path("own").absolute(), config.data, TRAINING, config.cache)
    assert sorted(opened("data=shards", "data.train=own").train.item_sizes) == [2] * 19 + [4]


def test_a_column_of_folders_completes_the_path_of_a_match():
    draw_items("train", 3, 2)
    table("folder photo product", [[f"train/i{n}", "0.png", "1.png"] for n in range(3)])
    assert pairs_of(opened(*PAIRS).train) == [(picture(n, 0), picture(n, 1)) for n in range(3)]


@pytest.mark.parametrize("form", ["{split}/{item}", "{item}/{split}", "cars_{split}/{item}"])
def test_a_folder_is_one_item_in_every_split(form):
    draw_items("all", 3, 4)
    for path in list(Path("all").glob("*/*.png")):
        folder = Path("set", form.format(split=["train", "val"][int(path.stem) // 2], item=path.parent.name))
        folder.mkdir(parents=True, exist_ok=True)
        path.rename(folder / path.name)
    data = opened("data=folder", "data.train=set", "data.item_key=folder", "data.split=all")
    assert list(data.train.item_sizes) == [4] * 3


def test_items_of_one_name_in_two_sets_are_two_items():
    for root in ("set/cars_train", "set/bikes_train"):
        draw_items(root, 2, 2)
    data = opened("data=folder", "data.train=set", "data.item_key=folder")
    assert {each.matching.item for each in data.train.samples()} == {
        f"{kind}/i{n}" for kind in ("cars", "bikes") for n in range(2)
    }


def test_items_that_share_a_picture_keep_their_names():
    draw_items("train", 3, 2)
    table("image sku", [[picture(n, k), f"s{n}"] for n in range(3) for k in (0, 1)] + [[picture(0, 0), "s1"]])
    data = opened("data=table", "data.train=pairs.csv", "data.item_key=sku")
    assert Counter(each.matching.item for each in data.train.samples()) == {"s0": 2, "s1": 3, "s2": 2}


def test_a_wrong_picture_is_never_a_wrong_caption():
    draw_items("train", 2, 1)
    rows = [[picture(0, 0), f"thing {n}", ""] for n in range(120)]
    table("image caption other", [*rows, [picture(0, 0), "a mug", picture(1, 0)]])
    with pytest.raises(ClipftError, match="holds pictures"):
        opened("data=table", "data.train=pairs.csv", "data.negative_key=other")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("data.item_key=skuu",), "data.item_key has no effect"),
        (("data.item_key=id",), "the largest has 1 picture"),
        (("data.item_key=shop",), "has 1 item"),
        (("data.match_key=sku",), "holds no pictures"),
        (("data.item_key=sku", "data.match_key=id"), "not both"),
        (("data.item_key=sku", "train.batch_size=2"), "train.batch_size=4"),
    ],
)
def test_what_cannot_be_matched_is_refused(words, message):
    draw_items("train", 3, 2)
    rows = [[picture(n, k), ("mug", "cup", "pot")[n], 2 * n + k, "main"] for n in range(3) for k in range(2)]
    table("image sku id shop", rows)
    with pytest.raises(ClipftError, match=message):
        clipft.train(*SHORT, "data=table", "data.train=pairs.csv", *words)


def test_the_scores_are_scikit_learns_and_no_picture_finds_its_copy():
    draw_items("val", 5, 4)
    paths = sorted(Path("val").glob("*/*.png"))
    Image.open(paths[0]).save("val/i0/again.bmp")
    paths.append(Path("val/i0/again.bmp"))
    clipft.export("model=tiny", out="base")
    vectors = clipft.load("base").encode_images(paths)
    hits, precisions = [], []
    for row, path in enumerate(paths):
        others = [n for n in range(len(paths)) if n != row and {n, row} != {0, 20}]
        cosines = np.round(vectors[others] @ vectors[row], 6)
        right = np.array([paths[n].parent == path.parent for n in others])
        hits.append(right[cosines.argmax()])
        precisions.append(average_precision_score(right, cosines))
    scores = clipft.evaluate("model=tiny", *ON_CPU, "data.val=val", "data.item_key=folder")
    assert scores["image_to_image_r1"] == pytest.approx(np.mean(hits)) and np.mean(hits) < 1
    assert scores["image_to_image_map"] == pytest.approx(np.mean(precisions), abs=0.01)  # the copies tie
    assert (scores["items"], scores["captions"]) == (5, 0) and "image_to_image_map" in scores["intervals"]


def test_a_run_learns_unseen_items_resumes_exactly_and_leaves_the_text_tower():
    draw_items("train", 24, 4)
    draw_items("val", 16, 4, first=100)
    words = "model=tiny", *ON_CPU, *ITEMS, "data.val=val", "train.batch_size=32", "train.steps=40"
    words += "checkpoint.every_steps=20", "data.augment=zoom"
    result = clipft.train(*words, "run.dir=run")
    assert (result["metric"], result["verdict"]) == ("image_to_image_r1", "better")
    assert "What queries retrieve" in Path("run/report.html").read_text()
    assert all(
        found["picture"]["jpeg"] for found in json.loads(Path("run/examples.json").read_text())["after"]
    )
    assert cli("resume", "ckpt=run/checkpoints/step-00000020", "run.dir=again") == 0
    assert losses("again")[-20:] == losses("run")[-20:]
    torch.testing.assert_close(final_weights("again"), final_weights("run"), rtol=0, atol=0)
    base = clipft.export("model=tiny", out="base") and clipft.load("base")
    assert np.array_equal(clipft.load("run").encode_texts("a mug"), base.encode_texts("a mug"))


def test_objects_with_captions_train_both_and_score_both():
    draw_items("train", 8, 3)
    rows = [
        {"image": Image.open(query), "product": match, "caption": f"thing {number // 2}"}
        for number, (query, match, _) in enumerate(triplets(8))
    ]
    result = clipft.train(*SHORT, "data.match_key=product", "data.val_fraction=0.25", data=rows)
    assert (result["after"]["items"], result["after"]["images"], result["after"]["captions"]) == (2, 4, 2)
    assert {"image_to_image_map", "text_to_image_r1"} <= result["after"].keys()


def test_a_replayed_run_is_the_run_on_a_cpu():
    draw_items("train", 7, 3)
    table("query image other", [[f"thing {n}", picture(n, 0), picture(n, 1)] for n in range(7)])
    wrong = "data=table", "data.train=pairs.csv", "data.image_key=image", "data.negative_key=other"
    for name, data in (("items", ITEMS), ("wrong", wrong)):
        words = *SHORT, *data, "data.augment=false", "train.steps=8"
        clipft.train(*words, f"run.dir={name}")
        with simulated_gpu(values=True):
            assert clipft.train(*words, "device=cuda", f"run.dir={name}-gpu")["replayed_steps"]
        assert np.allclose(losses(f"{name}-gpu"), losses(name), rtol=1e-3)


@pytest.mark.parametrize("rate", [1e-3, 0.3])
def test_fit_judges_its_deep_run_on_items_that_it_left_out(rate, monkeypatch):
    draw_items("train", 40, 4)
    draw_items("val", 8, 3, first=100)
    clipft.export("model=tiny", out="base")
    troubles.slow_machine(1.0, monkeypatch.setattr)
    words = "model=open-clip", "model.name=local-dir:base", *ON_CPU, *ITEMS, "data.val=val", "log.keys=true"
    result = clipft.fit(*words, f"optim.lr={rate}", "fit.max_time=4000", "run.dir=run")
    record = FitRecord.read(Path("run"))
    assert len(record.deep.folds) == 1
    if rate > 0.1:
        assert result["after"]["image_to_image_map"] >= result["before"]["image_to_image_map"]
        assert not any(word.startswith("data.reserve") for word in result["chosen"])
        return
    trained = {key for line in lines("run") for key in line.get("keys", ())}
    assert len({key.partition("/")[0] for key in trained}) == 40 - len(record.deep.judged().probability) == 32
    assert cli("train", *record.typed, *result["chosen"], "run.dir=again") == 0
    assert_same_run("run", "again")
