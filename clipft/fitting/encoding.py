"""Encode the training pictures into the feature cache, for as long as the clock allows."""

import math
import time
from collections.abc import Callable
from functools import partial

from clipft.data.datasets import combine
from clipft.data.holdout.split import Sources, sample_pictures
from clipft.errors import ConfigError
from clipft.fitting.costs import Costs
from clipft.fitting.record import Recipe
from clipft.fitting.splits import FEWEST_JUDGED, FOLDS, MOST_JUDGED
from clipft.reporting import console
from clipft.run.trainer import Trainer
from clipft.util.units import format_seconds

_SMALLEST_SAMPLE, _MOST_UNCACHED = 48, 20_000
_SMALLEST_SLICE, _SLICE_SECONDS = 8, 20.0
_SHARE_IF_NOT_ALL = 0.7  # of the time; a sample that is a little larger is worth less than the trials
_JUDGING_SHARE = 0.01  # of the time, for one pass over a fold's held-out pictures
_FOLDS_ASSURED = 2  # of the first trial; more pictures are worth more than its other folds
_SCORING_ALWAYS_ALLOWED = 60.0


def refuse_long_scoring(costs: Costs, first: Recipe) -> None:
    if (scoring := costs.scoring(first)) > max(costs.config.fit.max_time, _SCORING_ALWAYS_ALLOWED):
        raise ConfigError(
            f"Scoring the validation data takes about {format_seconds(scoring)} here, which is more "
            "than fit.max_time.\n"
            f"Use fit.max_time={math.ceil(4 * scoring / 60)}m, or less validation data."
        )


def most_pictures(costs: Costs, first: Recipe, seconds_left: float) -> int:
    """That the trials could use, by the speed that was timed."""
    if not costs.is_cached(first):
        return max(_SMALLEST_SAMPLE, min(_MOST_UNCACHED, int(seconds_left / costs.pair(first))))
    in_time = _spare(costs, first, seconds_left) / costs.pair(first)
    return max(_SMALLEST_SAMPLE, int(min(_cache_room(costs, first), in_time)))


def fold_count(costs: Costs, first: Recipe, pictures: int) -> int:
    """More than the usual where a fold would otherwise take long to judge."""
    in_time = _JUDGING_SHARE * costs.config.fit.max_time / costs.pair(first, again=True)
    return max(FOLDS, round(pictures / min(MOST_JUDGED, max(FEWEST_JUDGED, in_time))))


def encode_in_time(
    costs: Costs,
    first: Recipe,
    sources: Sources,
    seconds_left: Callable[[], float],
    check: Callable[[Trainer], None],
    trainer: Trainer,
) -> int:
    """Returns how many pictures are cached: the first of those that `data.max_pictures` would take."""
    config, group, timing = costs.config, trainer.launch.group, costs.timing(first)
    room = _cache_room(costs, first)
    pictures = sample_pictures(sources, room, config.seed)
    most, done, timed = min(len(pictures), max(room, _SMALLEST_SAMPLE)), 0, timing.picture[0]
    kept = (1 - _SHARE_IF_NOT_ALL) * max(0.0, _spare(costs, first, seconds_left()))
    with (
        trainer.evaluator(1.0, partial(check, trainer), in_fp32=False) as evaluator,
        console.progress("Encoding", most) as advance,
    ):
        while done < most:
            affordable = _spare(costs, first, seconds_left()) / costs.pair(first)
            if affordable < most - done:
                affordable -= kept / costs.pair(first)
            if affordable < _SMALLEST_SLICE and done >= _SMALLEST_SAMPLE:
                break
            # A third, since the machine may be about to slow down.
            size = max(_SMALLEST_SLICE, int(min(affordable / 3, _SLICE_SECONDS / costs.pair(first))))
            size, started = min(size, most - done), time.monotonic()
            with console.quiet():
                evaluator.store.fill(combine(pictures[done : done + size], config.data))
            each = group.gather((time.monotonic() - started) / size)[0]
            if size >= _SMALLEST_SLICE and each > timed / 4:  # or an earlier launch has cached them
                picture = each * timing.picture[0] / costs.pair(first)
                timing.picture = (timing.picture[0] + picture) / 2, timing.picture[1]
            done += size
            advance(size)
    return done


def _cache_room(costs: Costs, first: Recipe) -> int:
    """In pictures, with room left for the validation data."""
    return int(0.8 * costs.config.cache.features / costs.timing(first).cached_bytes)


def _spare(costs: Costs, first: Recipe, seconds_left: float) -> float:
    """Once the first trial and the final run have their time."""
    return seconds_left - _FOLDS_ASSURED * costs.fold(first) - costs.final(first)
