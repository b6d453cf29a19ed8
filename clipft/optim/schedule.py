"""The length of a run, and the learning rate at each of its steps."""

import math
from collections import deque
from dataclasses import dataclass, field
from itertools import pairwise

from clipft.config.checks import HEAD_WARMUP_STEPS, LEARNING_RATES
from clipft.config.schema import OptimConfig, TrainConfig
from clipft.errors import ConfigError

DECAY_SHARE = 0.4  # of a `wsd` run. Until then its length can change, as if it had been planned so
_FEWEST_TIMED, _MOST_TIMED = 5, 32  # steps
_WORTH_A_CHANGE = 0.03


def total_steps(train: TrainConfig, samples: int | None) -> int:
    if train.steps:
        return train.steps
    if samples is None:
        raise ConfigError(
            "These shards do not state how many samples they hold, so an epoch has no known length.\n"
            "Give train.steps=…, or put a sizes.json beside the shards."
        )
    return max(train.min_steps or 0, train.epochs * math.ceil(samples / train.batch_size))


def warmup_steps(optim: OptimConfig, total: int) -> int:
    warmup, least = optim.warmup or 0, optim.min_warmup_steps or 0
    least = min(least, total // 2) if _has_default_rates(optim) else least
    return max(least, math.ceil(warmup * total)) if 0 < warmup < 1 else int(warmup)


def peak_rate(optim: OptimConfig, warmup: int) -> float:
    """After a warm-up that was cut short, the default rate of the heads would do harm."""
    share = min(1.0, warmup / HEAD_WARMUP_STEPS) if _has_default_rates(optim) else 1.0
    return (optim.lr or 0.0) * math.sqrt(share)


def _has_default_rates(optim: OptimConfig) -> bool:
    is_share = 0 < (optim.warmup or 0) < 1
    return is_share and (optim.lr, optim.min_warmup_steps) == (LEARNING_RATES["head"], HEAD_WARMUP_STEPS)


@dataclass(frozen=True)
class Schedule:
    peak: float
    warmup: int
    shape: str  # as `optim.schedule`

    def __call__(self, step: int, total: int) -> float:
        """Steps count from 1, and none of them has a rate of zero."""
        if step <= self.warmup:
            return self.peak * step / self.warmup
        if self.shape == "wsd":
            return self.peak * min(1.0, (total - step + 1) / (DECAY_SHARE * total))
        done = (step - self.warmup - 1) / max(1, total - self.warmup)
        return self.peak * (1 + math.cos(math.pi * done)) / 2 if self.shape == "cosine" else self.peak


@dataclass
class Pace:
    """With the WSD schedule, a length that is set before the decay begins gives the run that it names."""

    most_steps: int
    least_steps: int = 1
    grace: float = 0.0  # seconds; a run that ends as planned is worth more than a punctual one
    _marks: deque[float] = field(default_factory=lambda: deque(maxlen=_MOST_TIMED + 1))

    def total_steps(self, step: int, total: int, seconds_left: float) -> int:
        """To be called before the first step and after each."""
        self._marks.append(seconds_left)
        if len(self._marks) <= _FEWEST_TIMED or step >= total:
            return total
        # The two slowest have loaded a kernel, captured a graph or saved a checkpoint.
        usual = sorted(before - after for before, after in pairwise(self._marks))[:-2]
        each = max(1e-6, sum(usual) / len(usual))
        in_time, in_grace = (step + int((seconds_left + more) / each) for more in (0, self.grace))
        least = max(step + 1, min(self.least_steps, self.most_steps))
        if is_decaying(step, total):
            return max(least, min(total, in_grace))
        with_whole_decay = math.ceil(step / (1 - DECAY_SHARE))
        wanted = max(least, min(self.most_steps, max(in_time, min(with_whole_decay, in_grace))))
        return wanted if wanted == self.most_steps or abs(wanted - total) > _WORTH_A_CHANGE * total else total


def is_decaying(step: int, total: int) -> bool:
    return step > (1 - DECAY_SHARE) * total
