"""Set a part of the training data aside, search on the rest within the time, and train the winner."""

import math
import time
from dataclasses import replace
from functools import partial
from typing import Any

from clipft.checkpoint.run_folder import SUMMARY
from clipft.config.convert import replaced
from clipft.config.recipes import with_recipe
from clipft.config.saved import to_saved
from clipft.config.schema import Config
from clipft.data.datasets import Datasets, combine, open_datasets, open_general
from clipft.data.holdout import Validation, hold_out
from clipft.data.order.split import Sources, sample_pictures
from clipft.errors import ConfigError, DataError, DoesNotFitError, Interrupted, first_line
from clipft.fitting import text
from clipft.fitting.costs import MARGIN, Costs, Size
from clipft.fitting.criterion import may_have_forgotten
from clipft.fitting.record import FitRecord, Recipe, Trial
from clipft.fitting.search import KILLED, TOO_BIG, Search, modes_of, plain_recipe
from clipft.fitting.timing import measure_timing
from clipft.fitting.trials import TrialRunner
from clipft.models import build
from clipft.optim.schedule import total_steps
from clipft.reporting import console
from clipft.reporting.verdict_text import command
from clipft.run.data import open_data
from clipft.run.folder import describe
from clipft.run.launch import Launch
from clipft.run.result import STATUSES, conclude
from clipft.run.trainer import Trainer, with_trainer
from clipft.training.stops import Deadline, OutOfTime
from clipft.util import files
from clipft.util.devices import is_gpu
from clipft.util.signals import StopSignals
from clipft.util.units import format_seconds

_HELD_OUT_SHARE, _MOST_HELD_OUT, _LARGEST_SHARE = 0.2, 1000, 0.25
_FEWEST_PICTURES, _SMALLEST_SAMPLE, _SMALLEST_CAP = 10, 50, 40
_JUDGING_SHARE, _VERDICT_SHARE = 0.03, 0.1  # of the time, for one trial and for one scoring of the final run
# The share of the time that one pass over the trials' pictures may take. A CPU makes it once, into the cache.
_ONE_PASS_ON_CPU, _ONE_PASS_ON_GPU = 0.6, 0.05
_GRACE_SHARE, _LEAST_GRACE = 0.1, 60.0  # a run that is nearly done is worth more than a punctual stop
_FEWEST_TIMED, _MOST_TIMED, _TIMED_SECONDS = 4, 32, 1.0
_MOST_ATTEMPTS = 2  # a trial that is killed twice may be what the system kills for
_IN_A_TRIAL = {
    "eval.general": (),
    "data.max_skipped": 1.0,
}  # a small sample can have more than its share of skips


class Fit:
    """Every rank keeps the same record, and decides by the first rank's clock."""

    def __init__(self, launch: Launch, record: FitRecord) -> None:
        self.record, self.group, self.folder = record, launch.group, launch.folder
        self.began = launch.started - record.seconds  # as if all launches so far had run without a pause
        self.has_tried = False  # in this launch
        self.launch = launch
        with (
            self.group.together()
        ):  # this also imports the model's library, which must not count as its loading
            source = build.stored_model(launch.config, launch.checkpoint).source
            self.has_logit_bias = "logit_bias" in source.table.slots
        if launch.config.data.val_fraction and "data.val_fraction" not in record.fixed and not launch.origin:
            self.launch = self._with_validation_share()
        self.config = self.launch.config

    def run(self) -> dict[str, Any]:
        launch, record, data = self.launch, self.record, None
        if record.chosen is None:
            data = open_data(launch)
            try:
                self._search(data)
            except (Interrupted, OutOfTime) as stop:
                return self._pause(stop)
            limit = self.config.fit.max_time
            own = Deadline(self.began + limit + max(_LEAST_GRACE, _GRACE_SHARE * limit), "fit.max_time")
            launch = replace(launch, deadline=min(own, launch.deadline or own))
        assert record.chosen is not None
        if not launch.checkpoint:
            launch = replace(launch, config=with_recipe(self.config, record.fixed, record.chosen))
            console.say("\n".join(text.choice_lines(record)))
        if not data or "data.max_pictures" in record.chosen:
            data = open_data(launch)
        self.group.first(self._write_record)
        return conclude(launch, with_trainer(launch, data, Trainer.train), text.remarks(record))

    def seconds_left(self) -> float:
        return self.group.gather(self.began + self.config.fit.max_time - time.time())[0]

    def _with_validation_share(self) -> Launch:
        """Enough pictures for a verdict, and no more than there is time to score."""
        config = self.launch.config
        with self.group.together(), console.quiet():
            whole = open_datasets(
                replace(config.data, val_fraction=None, max_pictures=None), config.cache, config.seed
            )
        timing = self.record.timings[self._first_mode(whole)]
        size, share = Size.of(whole.train), config.data.val_fraction or 0.0
        in_time = (
            _VERDICT_SHARE * config.fit.max_time * size.pictures / (size.seconds(timing) * timing.in_fp32)
        )
        count = max(min(share * size.pictures, in_time, _MOST_HELD_OUT), _SMALLEST_CAP)
        share = float(f"{min(count / size.pictures, _LARGEST_SHARE):.2g}")
        self.record.typed.append(f"data.val_fraction={share}")
        return replace(self.launch, config=replaced(config, {"data.val_fraction": share}))

    def _search(self, data: Datasets) -> None:
        config, record = self.config, self.record
        if "train.epochs" in record.fixed:
            total_steps(config.train, data.train.size)  # refuses data of unknown size before the trials
        if record.data_fingerprint not in ("", data.train.fingerprint):
            console.warn("The training data has changed, so the trials start again.")
            record.trials, record.base, record.wanted, record.is_split_by_digest = [], None, 0, False
        record.data_fingerprint, size = data.train.fingerprint, Size.of(data.train)
        if size.captions == 1 and size.pictures > 1:
            raise DataError("Every picture has the same caption or label, so there is nothing to tell apart.")
        scored = Size.of(data.val, open_general(config))
        costs = Costs(config, record, size.captions / size.pictures, scored, is_gpu(self.launch.device))
        first = {"tune.mode": self._first_mode(data)}
        if not record.wanted:
            record.wanted, record.held_out = pictures_in_time(costs, first, self.seconds_left())
        with self.group.together():
            inner = _set_aside(config, data, record)
        self.group.first(self._write_record)  # first, or a kill would leave what looks like a plain run
        self.group.first(partial(describe, self.folder, *to_saved(config), data.validation.pictures))
        console.say(f"Run: {self.folder.path}\n{text.plan_line(record, config.fit.max_time)}")

        minds_drift = bool(config.model.pretrained) and "train.blend" not in record.fixed
        costs = replace(costs, samples=inner.train.size or 0)
        with StopSignals() as signals:
            runner = TrialRunner(self.launch, inner, signals, record.base, minds_drift)
            is_usable, run_trial = partial(self._is_usable, inner), partial(self._run_trial, runner, costs)
            search = Search(
                costs, is_usable, run_trial, self.seconds_left, self.has_logit_bias, data.train.size
            )
            search.run()
            if winner := search.winner:
                record.winner, record.blend = record.trials.index(winner[0]), winner[1].blend
                if minds_drift and may_have_forgotten(winner[1].drift):
                    console.warn(
                        "Only a large change to the model gave this gain, so it may have forgotten other "
                        "subjects. eval.general measures that, and a lower train.blend limits it."
                    )
            record.chosen = search.final_recipe()
            self._save()
            with self.group.together():
                if signals.received:
                    raise Interrupted(signals.received)

    def _first_mode(self, data: Datasets) -> str:
        return next(mode for mode in modes_of(self.launch.config, self.record) if self._is_usable(data, mode))

    def _is_usable(self, data: Datasets, mode: str) -> bool:
        """Times a tune mode when it is first asked for. A model may have no head, or no blocks."""
        config, record, timings = self.launch.config, self.record, self.record.timings
        if mode in timings or mode in record.refused:
            return mode in timings
        size = Size.of(data.train)
        recipe = plain_recipe(config, record, mode, size.captions / size.pictures) | _IN_A_TRIAL
        measure = partial(
            measure_timing, self.launch, with_recipe(config, record.fixed, recipe), data.sources
        )
        try:
            known = next(iter(timings.values()), None) or measure(_FEWEST_TIMED)
            # A fast device is only at its best with many pictures.
            count = min(_MOST_TIMED, max(_FEWEST_TIMED, int(_TIMED_SECONDS / known.picture[0])))
            timings[mode] = measure(count) if timings or count > 2 * _FEWEST_TIMED else known
        except (ConfigError, DoesNotFitError) as error:
            is_too_big = isinstance(error, DoesNotFitError)
            has_no_other = not timings and (is_too_big or mode == modes_of(config, record)[-1])
            if has_no_other or (self.group.world > 1 and not error.on_every_rank):
                raise
            record.refused[mode] = TOO_BIG if is_too_big else first_line(error)
            console.say(f"Passing over tune={mode}: {record.refused[mode]}")
        return mode in timings

    def _run_trial(self, runner: TrialRunner, costs: Costs, recipe: Recipe, seconds: float) -> Trial:
        record, trial, deadline = self.record, Trial(recipe), self.launch.deadline
        with self.group.together():  # every launch makes a trial, or a short limit would never let it end
            if (
                self.has_tried
                and deadline
                and time.time() + costs.trial(recipe, recipe["train.steps"]) > deadline.at
            ):
                raise OutOfTime("train.max_time is reached.")
        self.has_tried, record.attempts = True, record.attempts + 1
        self._save()
        if record.attempts > _MOST_ATTEMPTS:
            trial.failure = KILLED
        else:
            blends = costs.blends(recipe)  # a blend makes the plan leave room for scoring
            config = with_recipe(
                self.config, record.fixed, recipe | _IN_A_TRIAL | {"train.blend": min(blends)}
            )
            runner.run(config, trial, blends, seconds)
        if runner.base and not record.base:
            record.base = self.group.gather(runner.base)[0]
            console.say(text.base_line(record.base))
        record.trials.append(self.group.gather(trial)[0])
        record.attempts = 0
        self._save()
        self.group.first(partial(self.folder.note, has_trained=True))
        console.say(text.trial_line(record, self.seconds_left()))
        return record.trials[-1]

    def _pause(self, stop: Interrupted | OutOfTime) -> dict[str, Any]:
        self.record.attempts = 0
        self._save()
        summary: dict[str, Any] = {
            "status": STATUSES[type(stop)],
            "verdict": None,
            "chosen": None,
            "steps": 0,
        }
        summary |= {"model": self.config.model.name, "run_dir": str(self.folder.path), "message": str(stop)}
        self.group.first(partial(files.write_json, self.folder.path / SUMMARY, summary))
        resume = command(self.config, "resume", f"ckpt={self.folder.path}")
        console.say(f"The trials so far are saved. Continue with: {resume}")
        if isinstance(stop, Interrupted):
            raise stop
        return summary

    def _save(self) -> None:
        self.record.seconds = time.time() - self.began
        self.group.first(self._write_record)

    def _write_record(self) -> None:
        self.folder.note(request=self.launch.name or self.folder.header.get("request"))
        self.record.write(self.folder.path)


def pictures_in_time(costs: Costs, first: Recipe, seconds_left: float) -> tuple[int, int]:
    """The most pictures that the trials can use, and the most of those that they can be judged on."""
    config, scoring, is_cached = costs.config, costs.scoring(first), costs.is_cached(first)
    if scoring > max(config.fit.max_time, _LEAST_GRACE):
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


def _set_aside(config: Config, data: Datasets, record: FitRecord) -> Datasets:
    """The trials' data, in which the held-out pictures take the place of the validation data."""
    pictures, own = sample_pictures(data.sources, record.wanted, config.seed), config.data
    count = len(pictures) + (
        0 if "data.val_fraction" in record.fixed or own.val else len(data.validation.clusters)
    )
    if count < _FEWEST_PICTURES:
        raise DataError(
            f"`clipft fit` needs {_FEWEST_PICTURES} different pictures or more, to set some aside, and there "
            f"are {count}. Add pictures, or use `clipft train`."
        )
    record.pictures = min(record.wanted, len(pictures))
    record.held_out = min(record.held_out, max(1, round(_HELD_OUT_SHARE * record.pictures)))
    rest: Sources
    if record.is_split_by_digest:
        rest = pictures[record.held_out : record.pictures]
        validation = Validation(combine(pictures[: record.held_out], own))
    else:
        share = replace(own, val_fraction=record.held_out / record.pictures)
        rest, validation = hold_out(pictures[: record.pictures], share, config.cache, config.seed, None)
    filled = [number for number, parts in enumerate(rest) if any(part.count for part in parts)]
    sources, weights = (
        [rest[number] for number in filled],
        [own.weights[number] for number in filled if own.weights],
    )
    return Datasets(combine(sources, own, weights), validation, sources)
