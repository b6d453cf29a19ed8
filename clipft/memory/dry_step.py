"""Try a plan's worst step on made-up data before the run relies on it."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from clipft.data.batch import Batch, Position
from clipft.errors import DoesNotFitError
from clipft.memory.forecast import largest_chunks, loss_bytes, update_bytes
from clipft.memory.workload import Plan, Workload
from clipft.reporting import console
from clipft.training.feed import arrange, share
from clipft.training.step import Step
from clipft.util.devices import unless_out_of_memory


def confirm_chunk(
    step: Step, work: Workload, plan: Plan, captions: Sequence[str], pairs: int, had_room: Callable[[], bool]
) -> None:
    """Shrinks the step's chunk until it has run within the limits, on `pairs` at most. Changes no weight."""

    def fits(size: int, holds_gradients: bool) -> bool:
        batch = _made_up(step, work, captions, min(pairs, size))
        trial = partial(_run, step, work, plan, batch, holds_gradients)
        ran = unless_out_of_memory(trial, step.strategy.device)
        step.encoder.zero_grad()
        return bool(ran) and had_room()

    while not all(itertools.starmap(fits, largest_chunks(work, step.chunker.size))):
        count = min(pairs, step.chunker.size)
        if count == 1:
            raise DoesNotFitError(
                "A dry step took more memory than was forecast, even one pair at a time.\n"
                "Try memory=low, optim=adamw-8bit or tune=lora, or raise the budget."
            )
        step.chunker.size = max(1, count * 3 // 4)
        console.warn(f"A dry step took more memory than was forecast; trying chunks of {step.chunker.size}.")


def _run(step: Step, work: Workload, plan: Plan, batch: Batch, holds_gradients: bool) -> bool:
    """One chunk, beside all that a real step holds at that moment. The optimizer's state is already there."""

    def ballast(size: int) -> torch.Tensor:
        return torch.zeros(size, dtype=torch.uint8, device=step.strategy.device)

    is_chunked, is_replicated = step.chunker.size < work.own_batch, work.world > 1
    # DDP's buckets hold the gradients of a single chunk, and lie beside those of several.
    is_in_buckets = is_replicated and not is_chunked
    for weight in step.encoder.weights.trainable().values() if holds_gradients or is_in_buckets else ():
        weight.grad = torch.zeros_like(weight)
    buckets = ballast(4 * sum(work.model.trained) * (is_chunked and is_replicated))
    rest_of_loss = ballast(loss_bytes(work, plan) * (is_chunked or is_replicated))
    step(share(arrange(batch, step.encoder), step.strategy.group), 0)
    del rest_of_loss
    ballast(update_bytes(work, plan))
    del buckets
    return True


def _made_up(step: Step, work: Workload, captions: Sequence[str], count: int) -> Batch:
    images = np.full((count, *work.inputs.image.size, 3), 128, np.uint8)
    tokens = work.inputs.tokenize([captions[number % len(captions)] for number in range(count)])
    if work.device != "cpu":  # a feature cache would answer for equal pictures without running the layers
        images[:, 0] = np.random.default_rng().integers(0, 256, images[:, 0].shape)
    # On a CPU the longest captions would themselves take the run past the peak that it was forecast.
    if work.has_own_memory:
        tokens = _longest_allowed(step, work, tokens)
    return Batch(images, tokens, np.arange(count), [""] * count, [], 0, Position(), [{}] * count)


def _longest_allowed(step: Step, work: Workload, tokens: np.ndarray) -> np.ndarray:
    """As many different captions of full length as the chunker would let into one chunk."""
    filler = " word" * work.inputs.context_length
    longest = work.inputs.tokenize([f"{number}{filler}" for number in range(len(tokens))])

    def with_longest(count: int) -> np.ndarray:
        return np.concatenate([longest[:count], tokens[count:]])

    counts = range(1, len(tokens) + 1)
    return with_longest(
        bisect.bisect_left(counts, True, key=lambda n: step.chunker.is_too_long(with_longest(n)))
    )
