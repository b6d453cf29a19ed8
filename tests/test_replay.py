"""The step as a graph, on the simulated GPU. With values, a run is held to the same run on the CPU."""

import contextlib
import csv
import io
import random
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

import clipft
import processes
import troubles
from clipft.models.blocks import Block, TokenLayout
from clipft.models.encoder import Encoder
from clipft.optim import algorithms, optimizer
from clipft.run import pace
from clipft.training import replay
from clipft.training.loop import Loop
from clipft.util.devices import is_capturing
from models import zoo
from processes import in_a_child
from simulate_gpu import GPU, simulated_gpu
from support import (
    ON_CPU,
    TINY,
    assert_same_gradients,
    assert_same_run,
    built_step,
    class_folders,
    cli,
    final_weights,
    losses,
    summary,
)

COCO = Path(__file__).parents[2] / "shared/data/coco/captions.csv"
WORDS = "a the red small dog bus plate table street people sits on near with of two old".split()  # noqa: SIM905
DATA = ("data=table", "data.train=pairs.csv", "data.augment=false", "train.batch_size=8", "train.steps=20")
RUN = ("model=tiny", *ON_CPU, *DATA, "optim.lr=1e-3")
LAST = ("tune=last", "tune.image_blocks=1", "tune.text_blocks=1")


@pytest.fixture(autouse=True)
def pairs():
    """21 pictures, of which one is damaged, so batches have 8, 7, 5 or 4. Captions have 1 to 12 words."""
    rng, noise = random.Random(0), np.random.default_rng(0)
    with open("pairs.csv", "w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["image", "caption", "wrong"])
        for number in range(21):
            Image.fromarray(noise.integers(0, 256, (40, 48, 3), np.uint8)).save(f"{number}.png")
            for _ in range(1 + number % 3):
                caption, wrong = (" ".join(rng.choices(WORDS, k=rng.randint(1, 12))) for _ in range(2))
                table.writerow([f"{number}.png", caption, wrong * (number % 4 == 0)])
    Path("7.png").write_bytes(Path("7.png").read_bytes()[:200])


def on_gpu(run, *words, values=True):
    """What the run says."""
    said = io.StringIO()
    with simulated_gpu(values=values), contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        code = cli("train", *words, "device=cuda", "data.max_skipped=1", f"run.dir={run}")
    assert code == 0, said.getvalue()
    return " ".join(said.getvalue().split())


def distance_from_the_cpu(run, *words):
    """As a share of how far training moved the weights."""
    for name, more in (("cpu", ()), ("start", ("optim.lr=0", "train.steps=1"))):
        assert (
            Path(name).exists() or cli("train", *words, *more, "data.max_skipped=1", f"run.dir={name}") == 0
        )
    ours, exact, start = (
        torch.cat([weight.flatten() for _, weight in sorted(final_weights(name).items())])
        for name in (run, "cpu", "start")
    )
    return float((ours - exact).norm() / (exact - start).norm())


@pytest.mark.parametrize(
    "more",
    [
        (
            *("memory.chunk_size=5", "memory.recompute_text_blocks=1", "memory.loss_tile=6", "train.ema=0.9"),
            *(
                "loss.extra_captions=6",
                "data.negative_key=wrong",
                "loss.smoothing=0.1",
                "optim.layer_decay=0.8",
            ),
        ),
        ("tune=lora", "tune.text_blocks=0", "model.patch_dropout=0.5", "optim=sgd", "loss.matryoshka=[8]"),
        ("siglip", "tune=head", "loss.extra_captions=all", "memory.resident=host"),
    ],
    ids=["chunks and extra captions", "lora and a frozen tower", "features in RAM"],
)
@in_a_child
def test_twenty_padded_replays_give_the_cpus_weights(more):
    words = (*zoo.words("siglip"), *DATA, "optim.lr=1e-3", *more[1:]) if "siglip" in more else (*RUN, *more)
    assert "Step: replayed as a CUDA graph" in on_gpu("gpu", *words)
    assert summary("gpu")["replayed_steps"] == 20
    assert distance_from_the_cpu("gpu", *words) < 2e-3
    assert dict(losses("gpu")) == pytest.approx(dict(losses("cpu")), rel=1e-3)


@in_a_child
def test_replays_give_the_eager_bits_while_the_loss_scale_rises_and_overflows():
    words, scales = (*RUN, "precision=fp16", "train.ema=0.9", *LAST, "data.augment=flip"), []
    optimizer.GROWTH_INTERVAL, train = 2, Loop._train

    def noting(loop, number):
        train(loop, number)
        scales.append(loop.step.optimizer.scaler.scale.item())

    with mock.patch.object(Loop, "_train", noting):
        on_gpu("replayed", *words)
    with mock.patch.object(replay.ReplayedStep, "_run", replay.ReplayedStep._eagerly):
        on_gpu("eager", *words)
    assert set(np.sign(np.diff(scales))) == {-1, 0, 1}
    assert [summary(run)["replayed_steps"] for run in ("replayed", "eager")] == [20, 0]
    assert_same_run("replayed", "eager")


@in_a_child
def test_a_rate_that_a_capture_froze_ruins_the_weights_unless_the_check_finds_it():
    words, update = (*RUN, "tune=head", "optim.warmup=0.5", "train.steps=8"), algorithms.AdamW.update

    def freezing(self, segments, lr, *rest):
        update(self, segments, 2.5e-4 if is_capturing(torch.device(GPU)) else lr, *rest)

    with mock.patch.object(algorithms.AdamW, "update", freezing):
        said = on_gpu("checked", *words)
        with mock.patch.object(replay, "_mismatch", return_value=None):
            on_gpu("unchecked", *words)
    assert "goes on without a CUDA graph" in said and "differed from the eager step in its weights" in said
    assert [summary(run)["replayed_steps"] for run in ("checked", "unchecked")] == [0, 8]
    assert (
        distance_from_the_cpu("checked", *words) < 2e-3 and distance_from_the_cpu("unchecked", *words) > 0.3
    )


@pytest.mark.parametrize("fault", ["waits", "copies"])
@in_a_child
def test_a_step_that_cannot_be_captured_says_so_and_goes_on_or_stops_if_told_to(fault):
    words, encode = (*RUN, "tune=head", "train.steps=2"), Encoder._encode

    def faulty(self, inputs):
        if fault == "waits":
            self.logit_scale.item()
        elif self.device.type != "cpu":
            torch.ones(1).pin_memory().to(self.device, non_blocking=True)
        return encode(self, inputs)

    with mock.patch.object(Encoder, "_encode", faulty):
        assert "goes on without a CUDA graph, and so more slowly: it failed" in on_gpu("gpu", *words)
        if fault == "waits":
            with pytest.raises(AssertionError, match=r"train\.graph=true, but it failed"):
                on_gpu("required", *words, "train.graph=true", values=False)
    assert (summary("gpu")["replayed_steps"], summary("gpu")["steps"]) == (0, 2)
    assert distance_from_the_cpu("gpu", *words) < 2e-3


@in_a_child
def test_a_library_that_waits_only_outside_a_capture_is_replayed():
    encode = Encoder._encode

    def like_transformers(self, inputs):
        if not is_capturing(self.device):
            self.logit_scale.item()
        return encode(self, inputs)

    with mock.patch.object(Encoder, "_encode", like_transformers):
        on_gpu("gpu", *RUN, "tune=head", "train.steps=1", values=False)
    assert summary("gpu")["replayed_steps"] == 1


@pytest.mark.parametrize(
    ("family", "word", "reason"),
    [
        ("vit", "train.graph=false", "train.graph is false"),
        ("vit", "optim=adamw-8bit", "8-bit"),
        ("vit", "memory.offload=host", "offloaded"),
        ("vit", "parallel.procs=2", "several processes"),
        ("vit", "train.batch_size=200000", "a chunk at a time"),
        ("coca", "loss.caption_weight=1", "caption loss"),
        ("resnet", "model.freeze_batch_norm=false model.image_size=64", "BatchNorm"),
        ("scaled-vit", "model.patch_dropout=0.5", "random numbers"),
        ("naflex", "seed=0", "grid of patches"),
        ("custom", "seed=0", "own code"),
        ("resnet", "seed=0", None),
    ],
)
def test_the_plan_says_why_a_step_is_eager(family, word, reason, capsys):
    cli("plan", *zoo.words(family), *word.split(), "data.train=nothing", "device=cuda", "memory.budget=80GiB")
    said = " ".join(capsys.readouterr().out.partition("Step: ")[2].partition("\n\n")[0].split())
    assert reason in said if reason else said == "replayed as a CUDA graph"


def test_a_graph_or_a_decoder_that_is_required_stops_a_run_on_the_cpu(capsys):
    assert [cli("train", *TINY, word) for word in ("train.graph=true", "data.decode=device")] == [2, 2]
    said = capsys.readouterr().err
    assert "not a CUDA GPU" in said and "data.decode=device needs" in said


@pytest.mark.skipif(not COCO.exists(), reason="it needs COCO's captions")
@in_a_child
def test_real_captions_need_few_graphs_and_a_replay_few_launches_and_no_wait():
    steps, train = [], Loop._train

    def counting(loop, number):
        tally.reset()
        train(loop, number)
        steps.append((tally.replays, tally.kernels + tally.transfers, tally.syncs, len(loop.step._examples)))

    words = (*TINY, "data=table", f"data.train={COCO}", "model.context_length=77", "train.batch_size=16")
    with simulated_gpu() as tally, mock.patch.object(Loop, "_train", counting):
        assert cli("train", *words, "device=cuda", "train.steps=200", "run.dir=run") == 0
    assert summary("run")["replayed_steps"] == 200 and steps[-1][3] <= 6
    assert sum(replays == 1 and launches <= 30 and not syncs for replays, launches, syncs, _ in steps) >= 190


def simulated(*words, kill_at=None):
    if kill_at:
        troubles.at_step(kill_at, troubles.send_self, signal.SIGKILL)
    with simulated_gpu(values=True):
        return cli(*words)


@in_a_child
def test_fit_replays_its_steps_and_a_borrowed_model_trains_as_a_new_one_does():
    class_folders("train", 8)
    with simulated_gpu(values=True):
        clipft.export("model=tiny", "device=cpu", out="base")
        words = "model=open-clip", "model.name=local-dir:base", "data=folder", "data.train=train"
        words += "device=cuda", "precision=fp32", "data.workers=0", "data.val_fraction=0"
        words += "tune=head", "optim.lr=0.01", "train.steps=4"
        result = clipft.fit(*words, "run.dir=run")
        clipft.train(*words, *result["chosen"], "run.dir=again")
    assert result["replayed_steps"] == 4 and "train.blend=0.0" not in result["chosen"]
    assert_same_run("run", "again")


def test_a_killed_run_resumes_on_the_replayed_path_to_the_same_bits():
    words = (*RUN, "device=cuda", "data.augment=true", "train.steps=7", "data.max_skipped=1", *LAST)
    words += ("checkpoint.every_steps=2", "memory.background_save=false")
    for more, kill_at, code in (
        (("train", *words, "run.dir=unbroken"), None, 0),
        (("train", *words, "run.dir=killed", "data.workers=1"), 5, -signal.SIGKILL),
        (("resume", "ckpt=killed", "memory.resident=none", "data.workers=0"), None, 0),
    ):
        child = processes.Process(processes.call_in, __file__, "simulated", more, {"kill_at": kill_at})
        assert child.wait() == code, child.output
    assert summary("killed")["replayed_steps"] == 7
    assert_same_run("killed", "unbroken")


@pytest.mark.parametrize("error", [1, 2, None])
@in_a_child
def test_only_a_long_run_compiles_and_only_what_gives_the_models_own_gradient(error):
    captured = []

    def compiler(block, dynamic, **_):
        def compiled(x, *rest):
            captured.append(is_capturing(x.device) and not dynamic)
            out = block(x, *rest)
            return out + (error - 1) * (out - out.detach())  # the right value, and perhaps a wrong gradient

        return compiled

    words = (*RUN, "train.steps=2", *LAST)
    with mock.patch.object(torch, "compile", compiler):
        if error == 1:
            assert "compiled" not in on_gpu("short", *words, values=False) and not captured
        with mock.patch.object(pace, "_step_seconds", return_value=200):
            said = on_gpu("gpu", *words)
    assert "blocks are compiled" in said and summary("gpu")["replayed_steps"] == 2
    assert ("go on uncompiled" in said, any(captured)) == (error != 1, error == 1)


def test_inductor_gives_a_padded_blocks_gradient(monkeypatch, tmp_path):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)  # scalar kernels build far sooner
    pace.keep_compiled_code(clipft.load_config(*TINY, "cache.dir=cache"))
    lengths, spans = np.array([3, 7, 1, 5]), np.array([6, 7, 2, 5])
    layout = TokenLayout.ragged(lengths, spans, 8, torch.device("cpu"))
    layout = TokenLayout(*layout[:3], *map(torch.from_numpy, layout[3:]))
    with built_step(*TINY) as (step, _):
        tower, gradients = step.encoder.text, []
        block = tower.layers.blocks[0]
        x, pull = torch.randn(2, 20, block.ln_1.weight.numel(), generator=torch.Generator().manual_seed(0))
        assert isinstance(tower.forwards[0].eager, Block)
        for shapes in ("static", None):
            tower.compile(shapes)
            leaves = {"x": x.clone().requires_grad_(), **dict(block.named_parameters())}
            found = torch.autograd.grad((block(leaves["x"], layout, False) * pull).sum(), [*leaves.values()])
            gradients.append(dict(zip(leaves, found, strict=True)))
    assert_same_gradients(*gradients)
    assert any((tmp_path / "cache/compiled").rglob("*.so")), "Inductor made no kernel"
