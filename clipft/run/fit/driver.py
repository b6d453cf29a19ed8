"""Set a part of the training data aside, search on the rest within the time, and record every trial."""

import math
import time
from dataclasses import asdict, dataclass, field, replace
from functools import partial

import torch

from clipft.checkpoint.fit_record import FitRecord, Recipe, Trial
from clipft.checkpoint.run_folder import SUMMARY, RunFolder
from clipft.config.recipes import with_recipe
from clipft.config.saved import to_saved
from clipft.config.schema import Config
from clipft.data.datasets import Datasets, combine, open_datasets
from clipft.data.order.split import sample_pictures
from clipft.errors import ConfigError, DataError, Interrupted, first_line
from clipft.memory.watch import Watchdog
from clipft.models import build
from clipft.optim.schedule import total_steps
from clipft.parallel.group import Group
from clipft.reporting import console, fit_text
from clipft.run.fit.costs import MARGIN, Costs
from clipft.run.fit.criterion import may_have_forgotten
from clipft.run.fit.search import Search
from clipft.run.fit.speed import Speed, measure_speed
from clipft.run.fit.trials import TrialRunner
from clipft.run.request import Request
from clipft.training.stops import OutOfTime
from clipft.util.devices import is_gpu
from clipft.util.signals import StopSignals
from clipft.util.units import format_seconds

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.2, 1000
_FEWEST_PICTURES, _SMALLEST_SAMPLE, _SMALLEST_CAP = 10, 50, 40
_JUDGING_SHARE = 0.03  # of the time, for one trial
# The share of the time that one pass over the trials' pictures may take. A CPU makes it once, into the cache.
_ONE_PASS_ON_CPU, _ONE_PASS_ON_GPU = 0.6, 0.05
# A run that is nearly done is worth more than a punctual stop.
_GRACE_SHARE, _LEAST_GRACE = 0.1, 60.0


def choose_recipe(
    request: Request,
    run: RunFolder,
    datasets: Datasets,
    group: Group,
    device: torch.device,
    watchdog: Watchdog,
) -> tuple[Request, Datasets]:
    """The request for the final run, and its data."""
    config, record, deadline = request.config, request.fit, None
    assert record
    if record.chosen is None:
        fit = _Fit(request, record, run, group, began=request.started - record.seconds)
        with group.together():  # this also imports the model's library, which must not count as its loading
            has_bias = build.skeleton(config, build.stored_model(config, None).source).logit_bias is not None
        inner, costs = fit.plan(datasets, is_gpu(device))
        minds_drift = bool(config.model.pretrained) and "train.blend" not in record.fixed
        with StopSignals() as signals:
            runner = TrialRunner(
                inner, group, device, watchdog, signals, request.deadline, record.base, minds_drift
            )
            fit.search(runner, costs, has_bias, datasets.train.size)
            if signal := max(number or 0 for number in group.gather(signals.received)):
                with group.together():
                    raise Interrupted(signal)
        deadline = fit.began + config.fit.max_time + max(_LEAST_GRACE, _GRACE_SHARE * config.fit.max_time)
    assert record.chosen is not None
    config = with_recipe(config, record.fixed, record.chosen)
    console.say("\n".join(fit_text.choice_lines(asdict(record))))
    if "data.max_pictures" in record.chosen:
        with group.together():
            datasets = replace(
                open_datasets(config.data, config.cache, config.seed), reading=datasets.reading
            )
    return replace(request, config=config, fit_deadline=deadline), datasets


@dataclass
class _Fit:
    """Every rank keeps the same record, and decides by the first rank's clock."""

    request: Request
    record: FitRecord
    run: RunFolder
    group: Group
    began: float  # as if all launches so far had run without a pause
    tried: list[Recipe] = field(default_factory=list)  # in this launch

    def seconds_left(self) -> float:
        return self.group.gather(self.began + self.request.config.fit.max_time - time.time())[0]

    def plan(self, datasets: Datasets, on_gpu: bool) -> tuple[Datasets, Costs]:
        config, record = self.request.config, self.record
        if "train.epochs" in record.fixed:
            total_steps(config.train, datasets.train.size)  # refuses data of unknown size before the trials
        if record.data_fingerprint != datasets.train.fingerprint:
            if record.data_fingerprint:
                console.warn("The training data has changed, so the trials start again.")
            record.data_fingerprint, record.trials, record.base = datasets.train.fingerprint, [], None
            record.speed, record.wanted = self.group.first(lambda: asdict(measure_speed(config, datasets))), 0
        speed = Speed(**record.speed)
        costs = Costs(config, record, speed, on_gpu, samples=0)
        if not record.wanted:
            record.wanted, record.held_out = _pictures_in_time(costs, self.seconds_left())
        with self.group.together():
            inner = _set_aside(config, datasets, record)
        self.group.first(partial(_begin, config, record, self.run))
        console.say(f"Run: {self.run.path}\n{fit_text.plan_line(asdict(record), config.fit.max_time)}")
        return inner, replace(costs, samples=inner.train.size or 0)

    def search(self, runner: TrialRunner, costs: Costs, has_bias: bool, all_samples: int | None) -> None:
        record = self.record
        search = Search(
            costs, partial(self._run_trial, runner, costs), self.seconds_left, has_bias, all_samples
        )
        try:
            search.run()
            if winner := search.winner:
                record.winner, record.blend = record.trials.index(winner[0]), winner[1].blend
                if runner.minds_drift and may_have_forgotten(winner[1].drift):
                    console.warn(
                        "Only a large change to the model gave this gain, so it may have forgotten other "
                        "subjects. eval.general measures that, and a lower train.blend limits it."
                    )
            record.chosen = search.final_recipe()
        except (Interrupted, OutOfTime):
            self._save()
            raise
        self._save()

    def _run_trial(self, runner: TrialRunner, costs: Costs, recipe: Recipe, seconds: float) -> Trial:
        record, trial = self.record, Trial(recipe)
        with self.group.together():  # every launch makes a trial, or a short limit would never let it end
            ends = time.time() + costs.trial(recipe, recipe["train.steps"])
            if self.tried and ends > (self.request.deadline or math.inf):
                raise OutOfTime("train.max_time is reached.")
        is_new_mode = all(each.get("tune.mode") != recipe.get("tune.mode") for each in self.tried)
        self.tried.append(recipe)
        # A blend makes the plan leave room for scoring. A small sample can have more than its share of skips.
        blends = costs.blends(recipe)
        changes = {"eval.general": (), "train.blend": min(blends), "data.max_skipped": 1.0}
        try:
            config = with_recipe(self.request.config, record.fixed, recipe | changes)
            runner.run(config, trial, blends, seconds, encodes_first=is_new_mode)
        except ConfigError as error:  # such as a model with no head, or no blocks
            if recipe.get("tune.mode", "full") == "full" and not record.base:
                raise
            trial.failure = first_line(error)
        if runner.base and not record.base:
            record.base = self.group.gather(runner.base)[0]
            console.say(fit_text.base_line(asdict(record)))
        record.trials.append(self.group.gather(trial)[0])
        self._save()
        self.group.first(partial(self.run.note, has_trained=True))
        console.say(fit_text.trial_line(asdict(record), self.seconds_left()))
        return record.trials[-1]

    def _save(self) -> None:
        self.record.seconds = time.time() - self.began
        self.group.first(partial(self.record.write, self.run.path))


def _pictures_in_time(costs: Costs, seconds_left: float) -> tuple[int, int]:
    """The most pictures that the trials can use, and the most of those that they can be judged on."""
    config, speed, first = costs.config, costs.speed, {"tune.mode": costs.modes[0]}
    if speed.scoring > max(config.fit.max_time, _LEAST_GRACE):
        raise ConfigError(
            f"Scoring the validation data takes about {format_seconds(speed.scoring)} here, which is more "
            "than fit.max_time.\n"
            f"Use fit.max_time={math.ceil(4 * speed.scoring / 60)}m, or less validation data."
        )
    seconds, is_cached = seconds_left - MARGIN * speed.scoring, costs.is_cached(first)
    pictures = seconds * (_ONE_PASS_ON_GPU if costs.on_gpu else _ONE_PASS_ON_CPU) / speed.pair
    room = 0.8 * config.cache.features / speed.cached_bytes if is_cached else math.inf
    judging = (1 + len(costs.blends(first))) * speed.pair * speed.in_batches
    held_out = math.inf if is_cached else max(_SMALLEST_CAP, _JUDGING_SHARE * seconds / judging)
    return max(_SMALLEST_SAMPLE, int(min(pictures, room))), int(min(_MOST_HELD_OUT, held_out))


def _set_aside(config: Config, datasets: Datasets, record: FitRecord) -> Datasets:
    """The trials' data, in which the held-out pictures take the place of the validation data."""
    pictures = sample_pictures(datasets.sources, record.wanted, config.seed)
    if len(pictures) < _FEWEST_PICTURES:
        raise DataError(
            f"`clipft fit` needs {_FEWEST_PICTURES} different pictures or more, to set some aside, and there "
            f"are {len(pictures)}. Add pictures, or use `clipft train`."
        )
    record.pictures = min(record.wanted, len(pictures))
    record.held_out = min(record.held_out, round(_HELD_OUT_SHARE * record.pictures))
    rest = pictures[record.held_out : record.pictures]
    filled = [number for number, parts in enumerate(rest) if any(part.count for part in parts)]
    weights = [config.data.weights[number] for number in filled] if config.data.weights else []
    train = combine([rest[number] for number in filled], config.data, weights)
    return Datasets(train, combine(pictures[: record.held_out], config.data))


def _begin(config: Config, record: FitRecord, run: RunFolder) -> None:
    record.write(run.path)  # first, or a kill would leave what looks like a plain run
    run.write_config(*to_saved(config))
    (run.path / SUMMARY).unlink(missing_ok=True)
