"""Extra captions, wrong captions and several labels: a whole run's first update against a dense loss."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import clipft
import processes
from clipft.data.datasets import open_datasets
from clipft.data.sample import Position
from clipft.data.stream.loader import Loader
from clipft.losses.contrastive import Pairs, contrastive_loss
from clipft.models import build
from clipft.models.encoder import Chunk
from support import ON_CPU, assert_same_gradients, assert_same_run, cli, final_weights, summary

LABELS = [
    ["cat"],
    ["cat", "sofa"],
    ["dog", "sofa"],
    ["boat"],
    ["fog", "boat", "sea"],
    ["sea"],
    ["dog"],
    ["bus"],
]
WRONG = [
    ["a photo of a dog."],
    [],
    ["a lamp", "a rug"],
    ["a lamp"],
    [],
    ["a photo of a fog."],
    [],
    ["a tram"],
]
DATA = ("model=tiny", "data=table", "data.train=pairs.jsonl", *ON_CPU)
# With these, the first update is the gradient itself.
ONE_STEP = ("train.steps=1", "optim=sgd", "optim.lr=1", "optim.warmup=0", "optim.weight_decay=0")
PLAIN = (*DATA, *ONE_STEP, "optim.clip_norm=null", "data.augment=false", "train.batch_size=5")
BOTH = ("loss.extra_captions=all", "data.negative_key=wrong")


@pytest.fixture(autouse=True)
def source():
    source = build.stored_model(clipft.load_config("model=tiny"), None).source
    noise, size = np.random.default_rng(0), source.preprocessing.image.size
    with open("pairs.jsonl", "w") as table:
        for number, (labels, wrong) in enumerate(zip(LABELS, WRONG, strict=True)):
            Image.fromarray(noise.integers(0, 256, (*size, 3), np.uint8)).save(f"{number}.png")
            print(json.dumps({"image": f"{number}.png", "label": labels, "wrong": wrong}), file=table)
    return source


def prompts(labels):
    return [f"a photo of a {label}." for label in labels]


def assert_dense_update(source, words):
    config = clipft.load_config(*PLAIN)
    train = open_datasets(config.data, config.cache, config.seed).train
    with Loader(source.preprocessing, workers=0, prefetch=0) as loader:
        batch = next(loader.batches(train, batch_size=5, seed=config.seed, start=Position(), augment=False))
    numbers = [int(Path(key).stem) for key in batch.keys]
    every = prompts({label for labels in LABELS for label in labels})
    by_tokens = dict(zip(map(tuple, source.preprocessing.tokenize(every)), every, strict=True))
    drawn = [by_tokens[tuple(tokens)] for tokens in batch.tokens]
    extra = {text for labels in LABELS for text in prompts(labels) if BOTH[0] in words}
    extra |= {text for number in numbers for text in WRONG[number] if BOTH[1] in words}
    texts = drawn + sorted(extra - set(drawn))
    right = torch.tensor([[text in prompts(LABELS[number]) for text in texts] for number in numbers]).float()
    assert len(numbers) == 5 and right.sum() > 5

    model, spec = source.build(), source.preprocessing.image
    model.load_state_dict({name: lazy.read() for name, lazy in source.base_weights().items()})
    pixels = torch.from_numpy(np.stack([Image.open(f"{number}.png") for number in numbers])) / 255
    pixels = ((pixels - torch.tensor(spec.mean)) / torch.tensor(spec.std)).permute(0, 3, 1, 2)
    text = model.encode_text(torch.from_numpy(source.preprocessing.tokenize(texts)), normalize=True)
    logits = model.logit_scale.exp() * model.encode_image(pixels, normalize=True) @ text.T
    ways = (logits, right), (logits.T[:5], right.T[:5])
    (sum(F.cross_entropy(way, target / target.sum(1, keepdim=True)) for way, target in ways) / 2).backward()
    after = final_weights("run")
    ours = {name: weight.detach() - after[name] for name, weight in model.named_parameters()}
    assert_same_gradients(ours, {name: weight.grad for name, weight in model.named_parameters()}, 1e-3)


@pytest.mark.parametrize(
    "words",
    [(), BOTH[:1], BOTH[1:], BOTH, (*BOTH, "memory.chunk_size=1", "memory.loss_tile=2")],
    ids=["labels", "extra", "wrong", "all", "all in chunks"],
)
def test_the_gradient_is_the_dense_one(source, words):
    assert cli("train", *PLAIN, *words, "run.dir=run") == 0
    assert_dense_update(source, words)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_get_the_dense_gradient(source, strategy):
    ranks = processes.ranks(
        "train", *PLAIN, *BOTH, f"parallel={strategy}", "memory.chunk_size=2", "run.dir=run"
    )
    assert [rank.wait() for rank in ranks] == [0, 0], ranks[0].output
    assert_dense_update(source, BOTH)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_rank_may_have_no_extra_text_and_a_batch_none_at_all(strategy):
    words = (*PLAIN, "optim.lr=0.01", "train.steps=6", "train.batch_size=3", "loss.extra_captions=1")
    ranks = processes.ranks("train", *words, f"parallel={strategy}", "run.dir=run")
    assert cli("train", *words, "run.dir=alone") == 0
    assert [rank.wait() for rank in ranks] == [0, 0], ranks[0].output
    torch.testing.assert_close(final_weights("run"), final_weights("alone"), rtol=1e-4, atol=1e-5)


def test_the_sigmoid_loss_takes_each_pictures_other_captions_as_positives():
    image, text = (F.normalize(torch.randn(n, 8, generator=torch.Generator().manual_seed(n))) for n in (3, 5))
    pairs = Pairs(torch.arange(3), torch.arange(10, 15), torch.tensor([[11, 14], [-1, -1], [13, -1]]))
    right = torch.tensor([[1.0, 1, 0, 0, 1], [0, 1, 0, 0, 0], [0, 0, 1, 1, 0]])
    dense = F.binary_cross_entropy_with_logits(4 * image @ text.T - 1, right, reduction="sum") / 3
    ours = contrastive_loss("sigmoid", image, text, torch.tensor(4.0), torch.tensor(-1.0), pairs, 2)
    torch.testing.assert_close(ours, dense)


def test_a_caption_of_a_copy_of_the_picture_is_never_its_negative(source):
    for name in ("cat", "sofa"):
        Path("train", name).mkdir(parents=True)
        Path("train", name, "0.png").write_bytes(Path("0.png").read_bytes())
    words = ("model=tiny", "data=folder", "data.train=train", "train.batch_size=1", *ON_CPU, *ONE_STEP)
    assert cli("train", *words, BOTH[0], "data.augment=false", "run.dir=run") == 0
    (line,) = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    model = build.stored_model(clipft.load_config(*words), None).encoder(torch.device("cpu"))
    tokens = source.preprocessing.tokenize(prompts(["cat", "sofa"]))
    out = model(Chunk(np.array(Image.open("0.png"))[None], tokens))
    expected = F.cross_entropy(out.scale * out.image @ out.text.T, torch.tensor([[0.5, 0.5]])) / 2
    assert line["loss"] == pytest.approx(expected.item(), rel=1e-4)


def test_drawn_captions_resume_bit_for_bit():
    words = (*DATA, "train.batch_size=4", "loss.extra_captions=2", BOTH[1], "optim.schedule=constant")
    assert cli("train", *words, "optim.warmup=0", "train.steps=5", "run.dir=whole") == 0
    assert cli("train", *words, "optim.warmup=0", "train.steps=3", "run.dir=run") == 0
    assert cli("resume", "ckpt=run", "train.steps=5") == 0
    assert_same_run("run", "whole")


def test_any_of_a_pictures_labels_is_a_right_answer():
    rows = ({"image": f"{number}.png", "label": ["cat", "dog", "sea"]} for number in range(8))
    Path("val.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert cli("train", *DATA, BOTH[1], "data.val=val.jsonl", "run.dir=run") == 0
    assert summary("run")["shared_pictures"] == 8
    scores = clipft.evaluate("model=tiny", "data.val=val.jsonl", "data.multi_label=true")
    assert (scores["zero_shot_top1"], scores["classes"]) == (1, 3)


def test_a_key_that_names_no_wrong_captions_is_refused(capsys):
    assert cli("train", *DATA, "data.negative_key=typo") == 2
    assert cli("pack", "src=pairs.jsonl", "out=shards", "data.negative_key=typo") == 2
    assert capsys.readouterr().err.count("data.negative_key=typo finds no wrong caption") == 2
