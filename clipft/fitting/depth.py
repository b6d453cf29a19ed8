"""Find out from one pass over some pictures how many blocks a short deep run should train.

Where low blocks already predict the captions as well as any, the pictures differ in what those blocks see,
and it pays to train them. Otherwise the time is better spent on more steps of the upper blocks.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from clipft.data.datasets import combine
from clipft.data.holdout.split import sample_pictures
from clipft.models.transformer_towers import VisionTower
from clipft.run.trainer import Trainer

_FEWEST, _MOST = 64, 256  # pictures
_PENALTIES = (0.01, 0.1, 1.0, 10.0)  # for a kernel whose diagonal is 1 on average
_NEARLY = 0.95  # of what the best block explains
_LEAST_EXPLAINED = 0.02
_LEAD = 0.25  # of the blocks: training begins this far below the first that is nearly the best


def measure_depth(trainer: Trainer, affordable: float, check: Callable[[], None]) -> int | None:
    """A value for `tune.image_blocks`, from at most `affordable` pictures. None if they cannot tell."""
    encoder, tower, config = trainer.encoder, trainer.encoder.image, trainer.config
    count = int(min(affordable, _MOST))
    if count < _FEWEST or not isinstance(tower, VisionTower) or trainer.memory.work.is_sharded:
        return None
    if len(pictures := sample_pictures([list(trainer.data.train.parts)], count, config.seed)) < _FEWEST:
        return None
    with trainer.evaluator(1.0, check, in_fp32=False) as evaluator:

        def embed(side: str, inputs: Any) -> np.ndarray:
            if side == "text":
                return evaluator.store.embed(side, inputs)
            with encoder.precision.autocast(encoder.device):
                return tower.block_means(np.asarray(inputs)).float().cpu().numpy()

        store = replace(evaluator.store, embed=embed, is_cached=None)
        found = replace(evaluator, store=store, classes=None).embed(combine(pictures[:count], config.data))
    own, captions = found.pairs[np.unique(found.pairs[:, 0], return_index=True)[1]].T
    means, targets = found.images.cpu()[own], found.texts.cpu()[captions]
    return blocks_to_train([explained_variance(features, targets) for features in means.unbind(1)])


def blocks_to_train(explained: Sequence[float]) -> int | None:
    if (best := max(explained)) < _LEAST_EXPLAINED:
        return None
    first = next(index for index, share in enumerate(explained) if share >= _NEARLY * best)
    return min(len(explained), len(explained) - first + math.ceil(_LEAD * len(explained)))


def explained_variance(features: torch.Tensor, targets: torch.Tensor) -> float:
    """By ridge regression, whose leave-one-out error has a closed form."""
    features, targets = (rows.double() - rows.double().mean(0) for rows in (features, targets))
    features = features / features.std(0).clamp(min=1e-9)
    # The constant stands for an intercept, without which a picture that is left out would give itself away.
    kernel = features @ features.T / features.shape[1] + 100
    inverses = ((kernel + penalty * torch.eye(len(kernel))).inverse() for penalty in _PENALTIES)
    error = min(float((each @ targets / each.diagonal()[:, None]).square().sum()) for each in inverses)
    return 1 - error / total if (total := float(targets.square().sum())) else 0.0
