"""Placement, without a GPU. Meta and fake tensors refuse to mix with the host's, and to be read by it."""

import contextlib

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import clipft
from clipft.checkpoint.state import RunState
from clipft.config.schema import PrecisionConfig
from clipft.memory.planning import Survey
from clipft.models import build as model
from clipft.models.encoder import Chunk
from clipft.models.precision import Precision, choose_precision
from clipft.parallel.group import Group
from clipft.parallel.job import Job
from clipft.parallel.strategies import Strategy
from clipft.run.build_learner import build_learner, load_encoder
from support import TINY, cli, random_batch, shared

META, CPU = torch.device("meta"), torch.device("cpu")


@pytest.mark.parametrize(
    "words", [("tune=full", "model.patch_dropout=0.5"), ("tune=lora", "loss.matryoshka=[8]")]
)
def test_a_whole_step_stays_on_the_device_and_never_waits_for_it(words):
    config = clipft.load_config(*TINY, "memory.chunk_size=4", "memory.recompute_image_blocks=1", *words)
    stored = model.stored_model(config, None)
    encoder = model.tuned_skeleton(config, stored.source)
    planner = Survey.of(config, stored.source, None, CPU, Job()).planner(config, encoder)
    strategy, plan = Strategy(Group(), META), planner.choose()
    load_encoder(config, encoder, stored, plan, strategy, RunState({}, [], "", "", 0, 0))
    with contextlib.ExitStack() as stack:
        learner = build_learner(config, encoder, planner.work, plan, strategy, stack)
        learner.step.scaler.enabled = True
        metrics = learner.step(shared(learner, random_batch(stored.source)), 1)
        gradients = [weight.grad for weight in learner.updater.weights.values()]
        metrics |= learner.updater.apply(1e-3, metrics["loss"])
        state = [lazy.read() for lazy in learner.updater.state().values()]
    everything = (*encoder.parameters(), *encoder.buffers(), *gradients, *state, *metrics.values())
    assert {tensor.device for tensor in everything} == {META}


def test_the_towers_run_on_a_fake_cuda_device():
    config, cuda = clipft.load_config(*TINY), torch.device("cuda:0")
    source = model.stored_model(config, None).source
    encoder, batch = model.skeleton(config, source), random_batch(source)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        encoder.run_on(cuda, Precision())
        fakes = {name: torch.empty(t.shape, device=cuda) for name, t in encoder.named_parameters()}
        out = torch.func.functional_call(encoder, fakes, (Chunk(batch.images, batch.tokens),))
    assert {out.image.device, out.text.device, out.scale.device} == {cuda}


@pytest.mark.parametrize(("generation", "expected"), [(6, "fp32"), (7, "fp16"), (8, "bf16")])
def test_auto_precision_follows_the_gpus_generation(monkeypatch, generation, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (generation, 0))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: generation >= 8)
    assert choose_precision(PrecisionConfig(tf32=False), torch.device("cuda:0")).name == expected


@pytest.mark.parametrize(("has_bf16", "expected"), [(False, "fp32"), (True, "bf16")])
def test_auto_precision_follows_the_cpus_instructions(monkeypatch, has_bf16, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    assert choose_precision(PrecisionConfig(), CPU).name == expected


def test_a_missing_device_is_refused(capsys):
    assert cli("train", *TINY, "device=cuda:63") == 2
    assert "device=cpu" in capsys.readouterr().err
