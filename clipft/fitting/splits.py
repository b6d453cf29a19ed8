"""How many pictures `fit` uses and holds out, for the verdict and for its trials, and which ones."""

import math
from collections.abc import Iterator
from dataclasses import replace

from clipft.config.schema import Config
from clipft.data.datasets import Datasets, combine
from clipft.data.holdout import TooAlike, Validation, hold_out, without_copies
from clipft.data.order.split import sample_pictures
from clipft.errors import ConfigError, DataError
from clipft.fitting.costs import MARGIN, Costs, Size
from clipft.fitting.record import FitRecord, Recipe, Timing
from clipft.util.units import format_seconds

FOLDS = 5
_MOST_HELD_OUT, _LARGEST_SHARE = 1000, 0.25
_FEWEST_PICTURES, _SMALLEST_SAMPLE, _SMALLEST_CAP = 10, 50, 40
_JUDGING_SHARE, _VERDICT_SHARE = 0.03, 0.1  # of the time, for one trial and for one scoring of the final run
# The share of the time that one pass over the trials' pictures may take. A CPU makes it once, into the cache.
_ONE_PASS_ON_CPU, _ONE_PASS_ON_GPU = 0.6, 0.05
_SCORING_ALWAYS_ALLOWED = 60.0


def validation_share(config: Config, size: Size, timing: Timing) -> float:
    """Enough pictures for a verdict, and no more than there is time to score."""
    scoring_all = size.seconds(timing) * timing.in_fp32
    in_time = _VERDICT_SHARE * config.fit.max_time / scoring_all
    share = min(config.data.val_fraction or 0.0, in_time, _MOST_HELD_OUT / size.pictures)
    return float(f"{min(max(share, _SMALLEST_CAP / size.pictures), _LARGEST_SHARE):.2g}")


def pictures_in_time(costs: Costs, first: Recipe, seconds_left: float) -> tuple[int, int]:
    """The most pictures that the trials can use, and the most of those that they can be judged on."""
    config, scoring, is_cached = costs.config, costs.scoring(first), costs.is_cached(first)
    if scoring > max(config.fit.max_time, _SCORING_ALWAYS_ALLOWED):
        raise ConfigError(
            f"Scoring the validation data takes about {format_seconds(scoring)} here, which is more "
            "than fit.max_time.\n"
            f"Use fit.max_time={math.ceil(4 * scoring / 60)}m, or less validation data."
        )
    seconds = seconds_left - MARGIN * scoring
    pictures = seconds * (_ONE_PASS_ON_GPU if costs.on_gpu else _ONE_PASS_ON_CPU) / costs.pair(first)
    room = 0.8 * config.cache.features / costs.timing(first).cached_bytes if is_cached else math.inf
    judging = (1 + len(costs.blends(first))) * costs.pair(first)
    held_out = math.inf if is_cached else max(_SMALLEST_CAP, _JUDGING_SHARE * seconds / judging)
    return max(_SMALLEST_SAMPLE, int(min(pictures, room))), int(min(_MOST_HELD_OUT, held_out))


def set_aside(config: Config, data: Datasets, record: FitRecord) -> Datasets:
    """The trials' data, in which the held-out pictures take the place of the validation data."""
    pictures, own = sample_pictures(data.sources, record.wanted, config.seed), config.data
    for_the_verdict = 0 if own.val else len(data.validation.clusters)
    if (count := len(pictures) + for_the_verdict) < _FEWEST_PICTURES:
        raise DataError(
            f"`clipft fit` needs {_FEWEST_PICTURES} different pictures or more, to set some aside, and there "
            f"are {count}. Add pictures, or use `clipft train`."
        )
    record.pictures = min(record.wanted, len(pictures))
    record.held_out = min(record.held_out, max(1, round(record.pictures / FOLDS)))
    if record.is_split_by_digest:
        rest = pictures[record.held_out : record.pictures]
        validation = Validation(combine(pictures[: record.held_out], own))
    else:
        share = replace(own, val_fraction=record.held_out / record.pictures)
        try:
            rest, validation = hold_out(pictures[: record.pictures], share, config.cache, config.seed, None)
        except TooAlike:
            raise DataError(
                "`clipft fit` needs two training pictures that are neither copies nor of one group, to set "
                "some aside. Add pictures, or use `clipft train`."
            ) from None
    filled = [number for number, parts in enumerate(rest) if any(part.count for part in parts)]
    sources = [rest[number] for number in filled]
    weights = [own.weights[number] for number in filled] if own.weights else []
    return Datasets(combine(sources, own, weights), validation, sources)


def other_folds(config: Config, first: Datasets) -> Iterator[Datasets]:
    """In each, another part of what `first` trains on is held out."""
    assert first.val
    rest, done = first.sources, list(first.val.parts)
    for left in range(FOLDS - 1, 1, -1):
        try:
            share = replace(config.data, val_fraction=1 / left)
            rest, fold = hold_out(rest, share, config.cache, config.seed, None)
        except TooAlike:
            break
        assert fold.scored
        yield Datasets(combine([done, *rest], config.data), fold)
        done += fold.scored.parts
    last = without_copies(combine(rest, config.data), [], config.data, config.cache, None)
    yield Datasets(combine([done], config.data), last)
