"""How a trial is judged.

Accuracy on a hundred pictures moves in steps that are too coarse to choose by. The criterion is a smooth form
of it: the probability that the model gives to a right answer, at the temperature that suits it best.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F

from clipft.fitting.record import Judgement, Trial
from clipft.inference.embedded_set import EmbeddedSet
from clipft.inference.scores import MATCHES, WAYS, Matches, Task

_SCALES = np.geomspace(1, 200, 24).tolist()  # inverse temperatures; trained models have about 100
# The base is compared with several blends, after each fold. Both bars allow for one lucky look.
_STANDARD_ERRORS, _LEAST_GAIN = 2.5, 0.005
_BENEFIT_OF_DOUBT = 1.0  # standard errors
_UNKNOWN_VARIANCE = 1e6


def beats_base(trial: Trial | None) -> bool:
    """A model that has only learnt which answers are common does not."""
    if not trial or trial.failure or not trial.folds:
        return False
    own, base = trial.judged(), trial.judged(0.0)
    gain = np.subtract(own.probability, base.probability)
    real_gain = np.subtract(own.above_chance, base.above_chance)
    # Finding the four dogs among two hundred cats is no luck, though the gain rests on four pictures.
    by_luck = math.sqrt(max(sum(own.chance_variance), sum(base.chance_variance))) / len(gain)
    errors = _standard_error(gain), min(_standard_error(real_gain), by_luck)
    freedom = max(1, len(gain) - 1)
    bar = _STANDARD_ERRORS * (1 + 2 / freedom + 16 / freedom**3)  # near the quantile of Student's t
    return all(
        each.mean() > max(_LEAST_GAIN, bar * error)
        for each, error in zip((gain, real_gain), errors, strict=True)
    )


def is_no_worse(deep: Judgement, heads: Judgement, least_gain: float | None = None) -> bool:
    """On the folds that judged both. Where depth usually pays, a loss that is within chance is none."""
    count = min(len(deep.probability), len(heads.probability))
    gain = np.subtract(deep.probability[:count], heads.probability[:count])
    return bool(gain.mean() >= (least_gain or -_BENEFIT_OF_DOUBT * _standard_error(gain)))


def deep_wins(deep: Trial, heads: Trial | None, may_keep_heads: bool, least_gain: float | None) -> bool:
    if heads and beats_base(heads) and is_no_worse(deep.judged(), heads.judged(), least_gain):
        return True
    return beats_base(deep) and not (beats_base(heads) and may_keep_heads)


def _standard_error(values: np.ndarray) -> float:
    return float(values.std(ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else math.inf


def judge(embedded: EmbeddedSet, metric: str | None) -> Judgement:
    """By matching, by classification or by retrieval, whichever the run's verdict will use."""
    tasks, matches = embedded.tasks(), embedded.matches
    if matches and (not metric or metric.startswith(MATCHES)):
        clusters, (hits, *rest) = matches.clusters, _by_picture(matches)
    elif "zero_shot" in tasks and ("top" in metric if metric else not embedded.has_own_captions):
        clusters, (hits, *rest) = tasks["zero_shot"].clusters, _by_query(tasks["zero_shot"])
    else:
        by_picture, by_caption = (_by_query(tasks[way]) for way in WAYS)
        clusters, (pictures, captions) = tasks[WAYS[0]].clusters, tasks[WAYS[0]].positives.T
        of_own_captions = [np.bincount(pictures, row[captions]) / np.bincount(pictures) for row in by_caption]
        hits, *rest = (by_picture + of_own_captions) / 2
    numbers = np.unique(clusters, return_inverse=True)[1]
    means = (np.bincount(numbers, row) / np.bincount(numbers) for row in rest)
    return Judgement(float(hits.mean()), *(row.round(5).tolist() for row in means))


def _by_query(task: Task) -> np.ndarray:
    """Whether the top answer is right, and then the arrays of a `Judgement`."""
    cosines = (task.queries @ task.candidates.T).cpu()
    is_right = torch.zeros_like(cosines, dtype=torch.bool)
    is_right[tuple(torch.from_numpy(task.positives.copy()).T)] = True

    def log_likelihood(scale: float) -> float:
        return (scale * cosines).log_softmax(1).where(is_right, -torch.inf).logsumexp(1).sum().item()

    probabilities = (max(_SCALES, key=log_likelihood) * cosines).softmax(1)
    frequencies = is_right.float().mean(0)
    right, by_chance = (probabilities * is_right).sum(1), probabilities @ frequencies
    variance = (probabilities - by_chance[:, None]).square() @ frequencies
    if is_right.sum() > len(is_right):
        variance.fill_(_UNKNOWN_VARIANCE)
    hits = is_right.gather(1, cosines.argmax(1, keepdim=True)).flatten()
    return torch.stack([hits, right, right - by_chance, variance]).double().numpy()


def _by_picture(task: Matches) -> np.ndarray:
    """Each right picture must beat the wrong ones on its own, as among few items one nearly always does."""
    cosines, is_right = task.compared(slice(None))

    def log_chances(scale: float) -> torch.Tensor:
        wrong = (scale * cosines).masked_fill(is_right, -torch.inf).logsumexp(1, keepdim=True)
        return F.logsigmoid(scale * cosines - wrong).where(is_right, 0)

    best = max(map(log_chances, _SCALES), key=torch.sum)
    right = (best.exp() * is_right).sum(1) / is_right.sum(1)
    hits = is_right.gather(1, cosines.argmax(1, keepdim=True)).flatten()
    return torch.stack([hits, right, right, torch.full_like(right, _UNKNOWN_VARIANCE)]).double().numpy()
