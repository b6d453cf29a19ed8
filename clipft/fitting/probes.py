"""What `fit` asks of a loaded model: how fast it is, and whether a flipped picture keeps its class."""

import math
import re
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from clipft.data.datasets import combine
from clipft.data.holdout.split import sample_pictures
from clipft.fitting.record import Speed
from clipft.inference.evaluator import Evaluator
from clipft.run.trainer import Trainer
from clipft.util.devices import is_gpu

_FOR_EACH_CLASS, _FEWEST, _MOST = 3, 24, 400
_ALLOWED_LOSS = 0.07  # of the accuracy
# The heads may be unable to tell such classes apart, and then lose nothing by a flip.
_SIDES = {
    "mirror": re.compile(r"left|right|east|west|clockwise|mirror|flip", re.IGNORECASE),
    "flip": re.compile(
        r"(?<![a-z])(up|down|upper|lower|upside|top|bottom|north|south)(?![a-z])", re.IGNORECASE
    ),
}
_AXES = {"mirror": 2, "flip": 1}
_LONG_ENOUGH = 0.1  # seconds


def measure_speed(trainer: Trainer) -> Speed:
    inputs, group, encoder = trainer.loader.preprocessing, trainer.launch.group, trainer.encoder
    captions = np.resize(trainer.data.train.sample_captions(64) or [""], 64)
    pictures = np.zeros((64, *inputs.image.size, 3), np.uint8)
    tokens = inputs.tokenize([f"{number} {caption}" for number, caption in enumerate(captions)])

    def seconds(side: str, rows: np.ndarray, in_fp32: bool = False) -> float:
        """The best of growing batches, since the first loads kernels, and a GPU needs many at once."""
        best = math.inf
        with trainer.evaluator(1.0, lambda: None, in_fp32=in_fp32) as evaluator, encoder.without_caches():
            for count in (min(count, evaluator.store.batch_size) for count in (1, 2, 4, 16, 64, 64)):
                started = time.monotonic()
                evaluator.store.embed(side, rows[:count])
                took = group.gather(time.monotonic() - started)[0]
                best = min(best, took / count / group.world)
                if count > 2 and took > _LONG_ENOUGH and not is_gpu(encoder.device):
                    break
        return best

    picture = seconds("image", pictures)
    in_fp32 = seconds("image", pictures, True) / picture if encoder.precision.is_mixed else 1.0
    return Speed(picture, seconds("text", tokens), in_fp32)


def harmless_flips(trainer: Trainer, affordable: float, check: Callable[[], None]) -> str:
    """A value for `data.augment`, from at most `affordable` pictures. In doubt nothing is flipped."""
    held_out, names = trainer.data.val, trainer.classes.classes if trainer.classes else []
    count, found = max(_FEWEST, _FOR_EACH_CLASS * len(names)), "zoom"
    if not (held_out and names) or count > min(affordable, _MOST) or trainer.memory.work.inputs.image.patches:
        return found
    pictures = sample_pictures([list(held_out.parts)], count, trainer.config.seed)
    some = combine(pictures[: int(min(affordable, _MOST, 2 * count))], trainer.config.data)
    if sum(bool(sample.labels) for sample in some.typical_samples(_MOST)) < count:
        return found

    def hits(evaluator: Evaluator) -> np.ndarray:
        """For each class, how many of its pictures are named rightly."""
        task = evaluator.embed(some).tasks()["zero_shot"]
        guesses, (queries, classes) = (
            (task.queries @ task.candidates.T).argmax(1).cpu().numpy(),
            task.positives.T,
        )
        return np.bincount(classes, guesses[queries] == classes, len(task.candidates))

    with trainer.evaluator(1.0, check, in_fp32=False) as evaluator:
        upright = hits(evaluator)
        for name, axis in _AXES.items():
            if any(map(_SIDES[name].search, names)):
                break
            flipped = hits(_flipping(evaluator, axis))
            has_lost_a_class = ((upright >= 2) & (flipped < upright / 2)).any()
            if has_lost_a_class or flipped.sum() < (1 - _ALLOWED_LOSS) * upright.sum():
                break
            found = name
    return found


def _flipping(evaluator: Evaluator, axis: int) -> Evaluator:
    def embed(side: str, inputs: Any) -> np.ndarray:
        return evaluator.store.embed(
            side, np.flip(np.asarray(inputs), axis).copy() if side == "image" else inputs
        )

    return replace(evaluator, store=replace(evaluator.store, embed=embed, is_cached=None))
