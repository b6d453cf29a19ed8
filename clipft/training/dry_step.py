"""Try a plan's chunk on made-up data before the run relies on it."""

from collections.abc import Callable, Sequence

import numpy as np

from clipft.data.batch import Batch, Position
from clipft.devices import unless_out_of_memory
from clipft.errors import DoesNotFitError
from clipft.preprocessing import Preprocessing
from clipft.reporting import console
from clipft.training.feed import share
from clipft.training.step import Step


def confirm_chunk(
    step: Step, inputs: Preprocessing, captions: Sequence[str], batch_size: int, had_room: Callable[[], bool]
) -> None:
    """Shrinks the step's chunk until it has run within the limits. Changes no weight."""
    while True:
        # Two chunks show the gradients of one lying beside the activations of the next.
        count = min(batch_size, step.chunker.size + 1)
        batch = _made_up(inputs, captions, count, is_new=step.strategy.device.type != "cpu")
        if _runs(step, batch) and had_room():
            return
        if min(step.chunker.size, count) == 1:
            raise DoesNotFitError(
                "A dry step took more memory than was forecast, even one pair at a time.\n"
                "Try memory=low, optim=adamw-8bit or tune=lora, or raise the budget."
            )
        step.chunker.size = max(1, min(step.chunker.size, count) * 3 // 4)
        console.warn(f"A dry step took more memory than was forecast; trying chunks of {step.chunker.size}.")


def _runs(step: Step, batch: Batch) -> bool:
    shared = share(batch, step.encoder, step.strategy.group)
    metrics = unless_out_of_memory(lambda: step(shared, 0), step.strategy.device)
    step.encoder.zero_grad()
    return metrics is not None


def _made_up(inputs: Preprocessing, captions: Sequence[str], count: int, is_new: bool) -> Batch:
    images = np.full((count, *inputs.image.size, 3), 128, np.uint8)
    if is_new:  # a feature cache would answer for these without running the frozen layers
        images[:, 0] = np.random.default_rng().integers(0, 256, images[:, 0].shape)
    return Batch(
        images=images,
        tokens=inputs.tokenize([captions[number % len(captions)] for number in range(count)]),
        image_ids=np.arange(count),
        keys=[""] * count,
        skipped=[],
        epoch=0,
        following=Position(),
    )
