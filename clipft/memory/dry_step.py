"""Try a plan's worst step on made-up data before the run relies on it."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from clipft.data.sample import Batch, Position
from clipft.errors import DoesNotFitError
from clipft.memory.forecast import (
    forecast,
    input_bytes,
    largest_chunks,
    loss_bytes,
    resident_bytes,
    update_bytes,
)
from clipft.memory.planner import Planner
from clipft.memory.watchdog import ALARM, Watchdog
from clipft.memory.workload import Plan, Workload
from clipft.reporting import console
from clipft.training.feed import arrange, share
from clipft.training.step import TrainStep
from clipft.util.devices import unless_out_of_memory

_ROOMY = 0.5  # of the limit: below this, no error of the forecast matters on a CPU


def confirm_plan(
    plan: Plan, step: TrainStep, planner: Planner, captions: Sequence[str], watchdog: Watchdog
) -> Plan:
    """The plan, made leaner until it has run within the limits. Changes no weight."""
    work = planner.work
    # The workers have not started yet, and will need their room too.
    room = ALARM * planner.limits.host - forecast(work, plan).host["loader"]
    is_roomy = not work.on_gpu and planner.share(plan) < _ROOMY
    most = 2 if is_roomy else work.own_batch

    def fits(size: int, holds_gradients: bool) -> bool:
        watchdog.forget_peak()
        batch = _made_up(step, work, captions or ["a"], min(most, size))
        trial = partial(_run, step, work, plan, batch, holds_gradients)
        ran = unless_out_of_memory(trial, step.strategy.device)
        step.encoder.zero_grad()
        return bool(ran) and watchdog.recent_peak() <= room

    while not all(itertools.starmap(fits, largest_chunks(work, step.chunker.size))):
        if plan.resident == "device" and not planner.memory.resident:  # it was only given spare room
            plan = replace(plan, resident="host")
            plan = plan if planner.fits(plan) else replace(plan, resident="none", resident_features=False)
            continue
        if (tried := min(most, step.chunker.size)) == 1:
            raise DoesNotFitError(
                "A dry step took more memory than was forecast, even one pair at a time.\n"
                "Try memory=low, optim=adamw-8bit or tune=lora, or raise the budget."
            )
        step.chunker.size = max(1, tried * 3 // 4)
        console.warn(f"A dry step took more memory than was forecast; trying chunks of {step.chunker.size}.")
    watchdog.forget_peak()
    return replace(plan, chunk_size=step.chunker.size)


def _run(step: TrainStep, work: Workload, plan: Plan, batch: Batch, holds_gradients: bool) -> bool:
    """One chunk, beside all that a real step holds at that moment. The optimizer's state is already there."""

    def ballast(size: int) -> torch.Tensor:
        return torch.zeros(size, dtype=torch.uint8, device=step.strategy.device)

    plan = replace(plan, chunk_size=step.chunker.size)
    is_chunked, is_in_buckets, is_replicated = work.is_chunked(plan), work.is_in_buckets(plan), work.world > 1
    for weight in step.encoder.weights.trainable().values() if holds_gradients or is_in_buckets else ():
        weight.grad = torch.zeros_like(weight)
    buckets = ballast(4 * sum(work.model.trained) if is_chunked and is_replicated else 0)
    rest_of_loss = ballast(loss_bytes(work, plan) if is_chunked or is_replicated else 0)
    inputs = ballast(input_bytes(work, plan) + resident_bytes(work, plan, "device"))
    prepared = step.prepared(share(arrange(batch, step.encoder), step.strategy.group), 0)
    step.backward(prepared.on(step.strategy.device))
    del rest_of_loss
    ballast(update_bytes(work, plan))
    del buckets, inputs
    return True


def _made_up(step: TrainStep, work: Workload, captions: Sequence[str], count: int) -> Batch:
    images = np.full((count, *work.inputs.image.size, 3), 128, np.uint8)
    tokens = work.inputs.tokenize([captions[number % len(captions)] for number in range(count)])
    if work.device != "cpu":  # a feature cache would answer for equal pictures without running the layers
        images[:, 0] = np.random.default_rng().integers(0, 256, images[:, 0].shape)
    # The longest captions take the run past its forecast, so they are tried only where they may not fit.
    if work.on_gpu and (step.chunker.text_limit or work.world > 1):
        tokens = _longest_allowed(step, work, tokens)
    return Batch(images, tokens, np.arange(count), [""] * count, [], 0, Position(), np.arange(count))


def _longest_allowed(step: TrainStep, work: Workload, tokens: np.ndarray) -> np.ndarray:
    """As many different captions of full length as the chunker would let into one chunk."""
    filler = " word" * work.inputs.context_length
    longest = work.inputs.tokenize([f"{number}{filler}" for number in range(len(tokens))])

    def with_longest(count: int) -> np.ndarray:
        return np.concatenate([longest[:count], tokens[count:]])

    counts = range(1, len(tokens) + 1)
    return with_longest(
        bisect.bisect_left(counts, True, key=lambda n: step.chunker.is_too_long(with_longest(n)))
    )
