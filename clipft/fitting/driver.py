"""Set a part of the training data aside, search on the rest within the time, and train the winner."""

import time
from dataclasses import replace
from functools import partial
from typing import Any

from clipft.checkpoint.run_folder import SUMMARY
from clipft.config.convert import replaced
from clipft.config.recipes import with_recipe
from clipft.config.saved import to_saved
from clipft.config.schema import Config
from clipft.data.datasets import Datasets, open_datasets, open_general
from clipft.errors import ConfigError, DataError, DoesNotFitError, Interrupted, first_line
from clipft.fitting import text
from clipft.fitting.costs import Costs, Size
from clipft.fitting.criterion import Judgement, may_have_forgotten
from clipft.fitting.record import FitRecord, Recipe, Trial
from clipft.fitting.search import KILLED, TOO_BIG, Search, modes_of, plain_recipe
from clipft.fitting.splits import other_folds, pictures_in_time, set_aside, validation_share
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

_GRACE_SHARE, _LEAST_GRACE = 0.1, 60.0  # a run that is nearly done is worth more than a punctual stop
_FEWEST_TIMED, _MOST_TIMED, _TIMED_SECONDS = 4, 32, 1.0
_MOST_ATTEMPTS = 2  # a trial that is killed twice may be what the system kills for
# A small sample can have more than its share of skips.
_IN_A_TRIAL = {"eval.general": (), "data.max_skipped": 1.0}


class Fit:
    """Every rank keeps the same record, and decides by the first rank's clock."""

    def __init__(self, launch: Launch, record: FitRecord) -> None:
        self.record, self.group, self.folder = record, launch.group, launch.folder
        self.began = launch.started - record.seconds  # as if all launches so far had run without a pause
        self.has_tried = False  # in this launch
        self.launch = launch
        # This also imports the model's library, which must not be timed as its loading.
        with self.group.together():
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
        config = self.launch.config
        everything = replace(config.data, val_fraction=None, max_pictures=None)
        with self.group.together(), console.quiet():
            whole = open_datasets(everything, config.cache, config.seed)
        share = validation_share(config, Size.of(whole.train), self.record.timings[self._first_mode(whole)])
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
            inner = set_aside(config, data, record)
        self.group.first(self._write_record)  # first, or a kill would leave what looks like a plain run
        self.group.first(partial(describe, self.folder, *to_saved(config), data.validation.pictures))
        console.say(f"Run: {self.folder.path}\n{text.plan_line(record, config.fit.max_time)}")

        minds_drift = bool(
            config.fit.keep_general and config.model.pretrained and "train.blend" not in record.fixed
        )
        costs = replace(costs, samples=inner.train.size or 0)
        with StopSignals() as signals:
            runner = TrialRunner(self.launch, inner, signals, record.base, minds_drift)
            search = Search(
                costs,
                partial(self._is_usable, inner),
                partial(self._run_trial, runner, costs),
                partial(self._cross_validate, runner),
                self.seconds_left,
                self.has_logit_bias,
                data.train.size,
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
            blends = costs.blends(recipe)
            runner.run(self._in_a_trial(recipe, min(blends)), trial, blends, seconds)
        if runner.base and not record.base:
            record.base = self.group.gather(runner.base)[0]
            console.say(text.base_line(record.base))
        record.trials.append(self.group.gather(trial)[0])
        record.attempts = 0
        self._save()
        self.group.first(partial(self.folder.note, has_trained=True))
        console.say(text.trial_line(record, self.seconds_left()))
        return record.trials[-1]

    def _cross_validate(self, runner: TrialRunner, trial: Trial, seconds: float) -> None:
        """Judge the trial's best blend on the pictures that had no part in choosing it."""
        best, ends, judged = trial.best, self.seconds_left() - seconds, []
        with self.group.together():
            folds = list(other_folds(self.config, runner.data))
        for fold in folds:
            config, again = self._in_a_trial(trial.recipe, best.blend), Trial(trial.recipe)
            judged += replace(runner, data=fold).run(config, again, [best.blend], self.seconds_left() - ends)
            if again.failure:
                break
        if judged:
            base, tuned = (Judgement.pooled(each) for each in zip(*judged, strict=True))
            best.beats_base = tuned.beats(base)
            console.say(text.cross_validation_line(base, tuned, best.beats_base))
        trial.is_cross_validated = True
        self._save()

    def _in_a_trial(self, recipe: Recipe, blend: float) -> Config:
        """With a blend, the memory plan leaves room for scoring it."""
        return with_recipe(self.config, self.record.fixed, recipe | _IN_A_TRIAL | {"train.blend": blend})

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
