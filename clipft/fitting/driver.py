"""One launch of `clipft fit`: its record, its clock and its model, and the run that it has chosen."""

import contextlib
import time
from dataclasses import replace
from functools import partial
from typing import Any

from clipft.checkpoint.locate import Origin
from clipft.checkpoint.run_folder import SUMMARY
from clipft.config.convert import replaced
from clipft.config.recipes import as_overrides
from clipft.config.schema import Config
from clipft.data.datasets import Datasets
from clipft.errors import ClipftError, DivergedError, DoesNotFitError, Interrupted
from clipft.fitting import text
from clipft.fitting.criterion import deep_wins, judge
from clipft.fitting.folds import held_out
from clipft.fitting.recipes import ITEMS, configured
from clipft.fitting.record import FitRecord, Fold, Settings, Trial
from clipft.optim.schedule import Pace, is_decaying
from clipft.reporting import console
from clipft.reporting.verdict_text import command
from clipft.run.data import open_data
from clipft.run.launch import Launch
from clipft.run.loaded import LoadedModel, run_training
from clipft.run.result import STATUSES, Result
from clipft.run.trainer import FittedHeads, Trainer
from clipft.training.loop import OutOfTime
from clipft.util import files
from clipft.util.clock import Clock
from clipft.util.signals import StopSignals

_FEWEST_STEPS, _PACE_GRACE = 20, 0.03  # the second is a share of the time
_STATED_GRACE, _LEAST_GRACE = 0.1, 60.0  # for a run whose length the user has set


class _NoGain(Exception):
    pass


class Driver:
    """Every rank keeps the same record, and decides by the first rank's clock."""

    def __init__(self, launch: Launch, record: FitRecord, stack: contextlib.ExitStack) -> None:
        self.record, self.group = record, launch.group
        is_over = launch.checkpoint and launch.checkpoint.state.is_complete
        has_more_time = is_over and record.outlook and launch.config.fit.max_time > record.max_time
        if has_more_time and record.chosen and record.most_steps:
            record.chosen["train.steps"], record.is_repeatable = record.most_steps, False
        elif has_more_time:
            record.forget_trials()
            record.chosen, record.has_abandoned = None, True
        # Work that a kill has lost does not count.
        spent = launch.checkpoint.state.seconds if launch.checkpoint else record.seconds
        self.began = launch.started - (record.seconds if record.has_abandoned else spent)
        self.clock = stack.enter_context(Clock(self.began))
        self.model, self.signals = stack.enter_context(LoadedModel()), stack.enter_context(StopSignals())
        self.launch = replace(launch, seconds_paused=self.clock.paused)
        if record.has_abandoned:
            self._leave_checkpoints()

    @property
    def config(self) -> Config:
        return self.launch.config

    def seconds_left(self) -> float:
        return self.group.gather(self.config.fit.max_time - self.clock.spent())[0]

    def launch_of(self, settings: Settings) -> Launch:
        config = configured(self.config, self.record.fixed, settings)
        return replace(self.launch, config=config, started=self.began)

    def check(self, needed: float | None = None) -> None:
        """Stop for a signal, or if `train.max_time` does not leave the seconds that are `needed`."""
        with self.group.together():
            if self.signals.received:
                raise Interrupted(self.signals.received)
            if needed is not None and self.launch.deadline and time.time() + needed > self.launch.deadline.at:
                raise OutOfTime("train.max_time is reached.")

    def save(self, counts_time: bool = True, **facts: bool) -> None:
        def write() -> None:
            folder.note(request=self.launch.name or folder.header.get("request"), **facts)
            record.write(folder.path)

        record, folder = self.record, self.launch.folder
        record.seconds = self.clock.spent() if counts_time else record.seconds
        record.max_time = self.config.fit.max_time
        self.group.first(write)

    def failure_of(self, error: ClipftError) -> str:
        """For an error that ends only one recipe, which all the ranks must know of."""
        if self.group.world > 1 and not error.on_every_rank:
            raise error
        return "diverged" if isinstance(error, DivergedError) else "does not fit in memory"

    def train(self, data: Datasets | None, heads: FittedHeads | None) -> tuple[Launch, Result]:
        """The chosen run, or else its fallback. It has `data` if it was chosen in this launch."""
        record, is_new = self.record, data is not None
        while True:
            assert record.chosen is not None
            launch = self._amended(self.launch) if self.launch.checkpoint else self.launch_of(record.chosen)
            if not launch.checkpoint:
                words = " ".join(as_overrides(record.chosen))
                console.say(text.THE_BASE if record.is_base else f"Now training: {words}")
            own = data
            if not own or record.chosen.get("data.max_pictures") or record.chosen.get("data.reserve"):
                with console.quiet() if is_new else contextlib.nullcontext():  # it has been described
                    own = open_data(launch)
            launch = replace(launch, config=own.applied_to(launch.config))
            pace = Pace(record.most_steps, _FEWEST_STEPS, _PACE_GRACE * self.config.fit.max_time)
            try:
                result = run_training(launch, own, self.model, partial(self._steer, pace, is_new), heads)
                if not (record.fallback and isinstance(result.error, DivergedError)):
                    record.outlook = text.outlook(record, result)
                    self.save(counts_time=not result.error)
                    return self._amended(launch), result
                raise result.error
            except (DivergedError, DoesNotFitError) as error:
                if not record.fallback:
                    raise
                record.deep = Trial(record.chosen, failure=self.failure_of(error))
                console.say(text.trial_line(record, record.deep, self.seconds_left()))
            except _NoGain:
                console.say(text.NO_GAIN)
            record.reserve = []
            record.chosen, record.fallback, record.most_steps, heads = record.fallback, None, 0, None
            record.has_abandoned = record.is_repeatable = True
            self._leave_checkpoints()
            self.save()

    def pause(self, stop: Interrupted | OutOfTime) -> dict[str, Any]:
        """Before the chosen run has begun."""
        folder = self.launch.folder.path
        self.save()
        summary = {"status": STATUSES[type(stop)], "verdict": None, "chosen": None, "steps": 0}
        summary |= {"model": self.config.model.name, "run_dir": str(folder), "message": str(stop)}
        self.group.first(partial(files.write_json, folder / SUMMARY, summary))
        if (folder / "model").is_dir():
            console.say(text.FIRST_MODEL.format(folder / "model"))
        more = command(self.config, "resume", f"ckpt={folder}")
        console.say(f"The trials so far are saved. Continue with: {more}")
        if isinstance(stop, Interrupted):
            raise stop
        return summary

    def _steer(self, pace: Pace, is_new: bool, trainer: Trainer) -> None:
        record, state, left = self.record, trainer.state, self.seconds_left()
        assert record.chosen is not None
        if record.has_abandoned or record.max_time != self.config.fit.max_time:
            record.has_abandoned = False  # the folder now describes this run, with its time and its length
            self.save(counts_time=False)
        self.check()  # for a signal that came while the model was loading
        if record.reserve and state.is_complete:
            self._judge(trainer)
        if record.most_steps:
            total = pace.total_steps(state.step, state.total_steps, left - record.closing)
            if total != state.total_steps:
                has_own_schedule = {"optim.schedule", "optim.warmup"} <= record.chosen.keys()
                is_in_time = not is_decaying(state.step, min(total, state.total_steps))
                record.is_repeatable &= has_own_schedule and is_in_time
                record.chosen["train.steps"] = total
                self.save(counts_time=False)
                trainer.set_length(total)
        elif is_new and "train.steps" not in record.chosen and state.step and not state.is_complete:
            with self.group.together():
                if -left > max(_LEAST_GRACE, _STATED_GRACE * self.config.fit.max_time):
                    raise OutOfTime("fit.max_time is reached.")

    def _judge(self, trainer: Trainer) -> None:
        """The finished run, on its reserve. One that has passed may be made longer."""
        record, step, blend = self.record, trainer.state.step, trainer.config.train.blend
        deep, heads = record.deep, record.heads
        assert deep and heads and record.fallback
        if not deep.folds:
            reserve, first = held_out(trainer.data.sources, record.reserve, self.config.data), heads.folds[0]
            with trainer.evaluator(blend, self.check, in_fp32=False) as evaluator:
                assert reserve.scored
                lenient = replaced(trainer.config, {"data.max_skipped": 1.0})
                embedded = replace(evaluator, config=lenient, validation=reserve).embed(reserve.scored)
            judged = self.group.first(partial(judge, embedded, self.config.eval.metric))
            seconds = self.clock.spent() - record.seconds
            deep.folds = [Fold(first.pictures, step, seconds, {0.0: first.blends[0.0], blend: judged})]
            self.save(counts_time=False)
            console.say(text.trial_line(record, deep, self.seconds_left()))
        if not deep_wins(deep, heads, record.fallback.get("train.blend") != 0, ITEMS.least_gain):
            raise _NoGain

    def _amended(self, launch: Launch) -> Launch:
        """The record is written before the run's own config."""
        chosen = self.record.chosen or {}
        changes: Settings = {key: chosen[key] for key in ("train.steps", "train.blend") if key in chosen}
        return replace(launch, config=replaced(launch.config, changes))

    def _leave_checkpoints(self) -> None:
        """The next run resumes this one from no checkpoint, so that its bucket and its trackers go on."""
        launch = self.launch
        is_described = (launch.folder.path / "config.yaml").exists()
        run = launch.origin.run if launch.origin and not is_described else launch.folder
        config = configured(launch.config, self.record.fixed, {})
        self.launch = replace(launch, origin=Origin(run, None), config=config)
