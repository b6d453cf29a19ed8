"""Updates, against the libraries' own optimizers."""

import math

import pytest
import torch
from safetensors.torch import save_file

from clipft.config.schema import OptimConfig
from clipft.models.tuning import decays
from clipft.optim.optimizer import INITIAL_SCALE, LossScaler
from clipft.optim.schedule import Schedule, warmup_steps
from clipft.training.step import BatchLoss
from support import TINY, built_step, random_batch, shared

LR = 1e-2


def reference_optimizer(name, groups):
    if name == "sgd":
        return torch.optim.SGD(groups, LR, momentum=0.9)
    if name == "adamw":
        return torch.optim.AdamW(groups, LR, betas=(0.9, 0.98), eps=1e-6)
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit(groups, LR, betas=(0.9, 0.98), eps=1e-6)


def give_gradients(generator, *weight_sets):
    for same in zip(*weight_sets, strict=True):
        gradient = torch.randn(same[0].shape, generator=generator)
        for weight in same:
            weight.grad = gradient.clone()


@pytest.mark.parametrize("name", ["adamw", "sgd", "adamw-8bit"])
def test_updates_match_the_library_and_offloading_changes_no_bit(name):
    # A gradient that differs in its last bit can round to another 8-bit code, so that case goes unclipped.
    clip_norm, results = None if name == "adamw-8bit" else 1.0, []
    for offload in ("none", "disk"):
        words = (
            f"optim={name}",
            f"memory.offload={offload}",
            "optim.weight_decay=0.1",
            f"optim.clip_norm={clip_norm or 'null'}",
        )
        with built_step(*TINY, *words) as (step, _):
            weights, generator = step.optimizer.weights, torch.Generator().manual_seed(0)
            copies = {key: torch.nn.Parameter(weight.detach().clone()) for key, weight in weights.items()}
            groups = [
                {"params": [copies[key]], "weight_decay": 0.1 * decays(step.encoder, key)} for key in copies
            ]
            theirs = reference_optimizer(name, groups)
            for _ in range(3):
                give_gradients(generator, weights.values(), copies.values())
                if clip_norm:
                    torch.nn.utils.clip_grad_norm_(copies.values(), clip_norm)
                theirs.step()
                step.optimizer.step(LR, torch.zeros(()))
            torch.testing.assert_close(weights, copies, rtol=1e-4, atol=1e-5)
            results.append(weights)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["adamw", "sgd", "adamw-8bit"])
def test_a_gradient_that_is_not_finite_changes_nothing_and_halves_the_scale(name):
    with built_step(*TINY, f"optim={name}", "precision=fp16") as (step, _):
        optimizer = step.optimizer
        before = {key: weight.detach().clone() for key, weight in optimizer.weights.items()}
        give_gradients(torch.Generator().manual_seed(0), optimizer.weights.values())
        optimizer.weights["visual.proj"].grad[0, 0] = math.inf
        assert optimizer.step(LR, torch.zeros(()))["skipped"] == 1
        torch.testing.assert_close(
            {key: weight.detach() for key, weight in optimizer.weights.items()}, before, rtol=0, atol=0
        )
        assert not any(lazy.read().any() for lazy in optimizer.state_dict().values())
        assert (optimizer.updates.value, optimizer.scaler.scale) == (0, INITIAL_SCALE / 2)


def test_the_loss_scale_follows_torchs_scaler(monkeypatch):
    monkeypatch.setattr("clipft.optim.optimizer.GROWTH_INTERVAL", 3)
    ours = LossScaler(True, torch.device("cpu"))
    theirs = torch.amp.GradScaler("cpu", init_scale=INITIAL_SCALE, growth_interval=3)
    weight = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)
    for overflows in (0, 0, 1, 0, 0, 0, 0, 1, 1, 0, 0, 0):
        optimizer.zero_grad()
        theirs.scale(weight.sum() * (math.inf if overflows else 1)).backward()
        theirs.step(optimizer)
        theirs.update()
        ours.update(torch.tensor(bool(overflows)))
        assert ours.scale.item() == theirs.get_scale()


def test_the_loss_scale_is_taken_out_before_the_update():
    norms = []
    for precision in ("fp32", "fp16"):
        with built_step(*TINY, f"precision={precision}") as (step, source):
            norms.append(step(shared(step, random_batch(source)), 1, LR)["grad_norm"].item())
    assert norms[1] == pytest.approx(norms[0], rel=0.02)


def test_the_temperature_is_clamped():
    with built_step(*TINY, "optim=sgd", "optim.clip_norm=null") as (step, _):
        log_scale = step.encoder.logit_scale
        log_scale.grad = torch.tensor(-50.0)
        step.optimizer.step(1.0, torch.zeros(()))
        assert log_scale.exp().item() == pytest.approx(100)


def test_the_rate_warms_up_and_then_follows_a_cosine():
    assert [warmup_steps(OptimConfig(warmup=warmup), 50) for warmup in (0, 0.1, 7)] == [0, 5, 7]
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 2.0)
    cosine, expected = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8), [1.0, 2.0]
    for _ in range(8):
        expected += cosine.get_last_lr()
        optimizer.step()
        cosine.step()
    assert [Schedule(2.0, 2, "cosine")(step, 10) for step in range(1, 11)] == pytest.approx(expected)
    assert Schedule(2.0, 2, "constant")(10, 10) == 2.0
    assert [Schedule(2.0, 2, "wsd")(step, 10) for step in range(1, 11)] == [1, 2, 2, 2, 2, 2, 2, 1.5, 1, 0.5]


def test_a_loss_that_is_not_finite_skips_the_update_even_with_a_finite_gradient(monkeypatch):
    metrics = BatchLoss.metrics
    monkeypatch.setattr(BatchLoss, "metrics", lambda self: metrics(self) | {"loss": torch.tensor(math.inf)})
    with built_step(*TINY) as (step, source):
        assert step(shared(step, random_batch(source)), 1, LR)["skipped"] == 1


def test_layer_decay_scales_each_blocks_update():
    words = ("optim=sgd", "optim.layer_decay=0.5", "optim.weight_decay=0", "optim.clip_norm=null")
    names = ("visual.proj", *(f"visual.transformer.resblocks.{block}.mlp.c_fc.weight" for block in (1, 0)))
    with built_step(*TINY, *words) as (step, _):
        weights = [step.optimizer.weights[name] for name in names]
        for weight in weights:
            weight.grad = torch.ones_like(weight.detach().zero_())
        step.optimizer.step(1.0, torch.zeros(()))
    assert [weight.unique().tolist() for weight in weights] == [[-1], [-0.5], [-0.25]]


def test_a_model_that_starts_above_the_limit_on_the_scale_keeps_its_scale():
    with built_step(*TINY) as (_, source):
        weights = {name: lazy.read() for name, lazy in source.base_weights().items()}
    save_file(weights | {"logit_scale": torch.tensor(117.0).log()}, "sharp.safetensors")
    with built_step(*TINY, "model.pretrained=sharp.safetensors") as (step, source):
        step(shared(step, random_batch(source)), 1, 0.0)
        assert step.encoder.logit_scale.exp().item() == pytest.approx(117)
