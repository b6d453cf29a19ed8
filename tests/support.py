"""What many tests share: commands run in this process, run folders read back, and a step built by hand."""

import contextlib
import functools
import hashlib
import json
import os
import pickle
from pathlib import Path

import numpy as np
import open_clip
import torch
from open_clip.loss import ClipLoss
from PIL import Image
from safetensors.torch import load_file

import clipft
from clipft.cli import main
from clipft.config import compose
from clipft.data.sample import Batch, Position
from clipft.inference.scores import CUTS, Outcomes, Scores
from clipft.memory.launch_plan import plan_memory
from clipft.models import build
from clipft.models.backends.open_clip.source import TINY as TINY_MODEL
from clipft.parallel.group import Group
from clipft.parallel.strategies import choose_strategy
from clipft.run.parts import build_encoder, build_optimizer, build_step
from clipft.training.feed import arrange, share
from clipft.util import devices

# Here `model=tiny` is narrower still, since writing and reducing its token table was most of a test's time.
TINY_MODEL["text_cfg"]["width"], TINY_MODEL["vision_cfg"]["width"] = 12, 48
# Reading the vocabulary takes longer than most tests, and a tokenizer never changes.
open_clip.factory.SimpleTokenizer = functools.cache(open_clip.factory.SimpleTokenizer)
open_clip.tokenizer.basic_clean = functools.lru_cache(4096)(open_clip.tokenizer.basic_clean)


@functools.cache
def _presets_of_the_session(choices, composed=compose._presets):
    """Hydra takes a quarter of a second for each set of choices, so only the first process asks it."""
    path = Path(os.environ["CLIPFT_TESTS_SHARED"], hashlib.sha1(repr(choices).encode()).hexdigest())
    if not path.exists():
        (own := path.with_suffix(f".{os.getpid()}")).write_bytes(pickle.dumps(composed(choices)))
        own.replace(path)
    return pickle.loads(path.read_bytes())


if "CLIPFT_TESTS_SHARED" in os.environ:
    compose._presets = _presets_of_the_session

ON_CPU = ("device=cpu", "precision=fp32", "data.workers=0")
TINY = ("model=tiny", "data=demo", "train.batch_size=8", *ON_CPU)
CAPTIONS = (
    "a dog",
    "two cats asleep on a very old red sofa",
    "a boat",
    "snow on the hills at dawn",
    "a plate of food",
    "people wait for a train",
    "fog",
)
_TOWER = {"width": 16, "layers": 1}
_TEXT = _TOWER | {"context_length": 15, "heads": 2}
_POOLER = {"attentional_pool": True, "attn_pooler_heads": 2, "attn_pooler_queries": 4}
SMALL_COCA = {
    "embed_dim": 16,
    "vision_cfg": _TOWER
    | _POOLER
    | {"image_size": 16, "patch_size": 8, "head_width": 8, "output_tokens": True},
    "text_cfg": _TEXT | {"embed_cls": True, "output_tokens": True},
    "multimodal_cfg": _TEXT,
}


def cli(*words):
    """The command's exit code."""
    return main([str(word) for word in words])


def lines(run, name="metrics.jsonl"):
    return [json.loads(line) for line in (Path(run) / name).read_text().splitlines()]


def losses(run):
    return [(line["step"], line["loss"]) for line in lines(run) if "loss" in line]


def summary(run):
    return json.loads((Path(run) / "summary.json").read_text())


def saved_steps(run):
    return sorted(int(path.name[5:]) for path in Path(run).glob("checkpoints/step-*"))


def final_weights(run):
    (path,) = Path(run).glob("model/*.safetensors")
    return load_file(path)


def scores_of(clusters=None, **ranks):
    """From the ranks of each task, where every answer is equally common."""
    some = next(iter(ranks.values()))
    ranks, outcomes = {"image_to_text": some, "text_to_image": some} | ranks, {}
    for task, each in ranks.items():
        count = len(each)
        own = np.arange(count) if clusters is None else clusters
        outcomes[task] = Outcomes(each, np.zeros((count, len(CUTS[task]))), own, np.ones(count))
    return Scores(outcomes)


def assert_same_run(one, other):
    assert losses(one) == losses(other)
    torch.testing.assert_close(final_weights(one), final_weights(other), rtol=0, atol=0)


@contextlib.contextmanager
def built_step(*words, group=None):
    """The step that `clipft train` would build, with its model source."""
    config, group = clipft.load_config(*words), group or Group()
    device = devices.choose_device(config.device)
    stored, strategy = (
        build.stored_model(config, None),
        choose_strategy(config.parallel.strategy, group, device),
    )
    memory = plan_memory(config, None, stored.source, None, device, group)
    with contextlib.ExitStack() as stack:
        encoder = build_encoder(config, stored, None, memory, strategy, stack)
        optimizer = build_optimizer(config, encoder, memory, strategy, stack)
        compiles = config.train.compile is True
        yield build_step(config, optimizer, None, memory.work, memory.plan, strategy, compiles), stored.source


def compile_with(backend, monkeypatch):
    """In place of Inductor, which is slow."""
    real = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda code, dynamic, **_: real(code, dynamic=dynamic, backend=backend)
    )


def random_batch(source, captions=CAPTIONS, rows=slice(None)):
    """Seeded noise with these captions; `rows` is one rank's part of it."""
    inputs = source.preprocessing
    images = np.random.default_rng(0).integers(0, 256, (len(captions), *inputs.image.size, 3), np.uint8)
    ids = np.arange(len(captions))[rows]
    return Batch(
        images[rows],
        inputs.tokenize(captions)[rows],
        ids,
        list(map(str, ids)),
        [],
        0,
        Position(),
        ids,
    )


def normalised(source, batch):
    """The batch's pictures as the model's own library takes them."""
    spec = source.preprocessing.image
    pixels = (torch.from_numpy(batch.images) / 255 - torch.tensor(spec.mean)) / torch.tensor(spec.std)
    return pixels.permute(0, 3, 1, 2).contiguous()


def shared(step, batch):
    return share(arrange(batch, step.encoder), step.strategy.group)


def inputs_of(step, batch, number=1):
    return step.prepared(shared(step, batch), number).on(step.strategy.device)


def step_gradients(step, batch):
    """The loss of one step, and the gradient of each weight that trains."""
    loss = step.backward(inputs_of(step, batch))["loss"]
    strategy, gradients = step.strategy, {}
    for name, weight in step.optimizer.weights.items():
        if weight.grad is not None:
            whole = strategy.whole(strategy.local(weight.grad), strategy.span(weight))
            gradients[name] = whole.reshape(weight.shape).cpu() / step.optimizer.scaler.scale.item()
    step.encoder.zero_grad()
    return loss.item(), gradients


def assert_same_gradients(ours, theirs, tolerance=1e-4):
    """Each tensor is held to its own size, with a floor for those whose true gradient is zero."""
    assert set(ours) == set(theirs)
    largest = max(gradient.norm() for gradient in theirs.values())
    for name, gradient in theirs.items():
        assert (ours[name] - gradient).norm() <= tolerance * max(gradient.norm(), 1e-2 * largest), name


@functools.cache
def dense_gradients():
    with built_step(*TINY) as (_, source):
        model, batch = source.build(), random_batch(source)
        model.load_state_dict({name: lazy.read() for name, lazy in source.base_weights().items()})
    image = model.encode_image(normalised(source, batch), normalize=True)
    text = model.encode_text(torch.from_numpy(batch.tokens), normalize=True)
    loss = ClipLoss()(image, text, model.logit_scale.exp())
    loss.backward()
    return loss.item(), {name: weight.grad for name, weight in model.named_parameters()}


COLOURS = {"deep_red": (200, 20, 20), "green": (20, 200, 20), "blue": (20, 20, 200)}


def class_folders(root, each, suffix="png"):
    noise = np.random.default_rng(each)
    for name, colour in COLOURS.items():
        Path(root, name).mkdir(parents=True)
        for number in range(each):
            pixels = np.array(colour) + noise.integers(-20, 20, (32, 32, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(f"{root}/{name}/{number}.{suffix}")
