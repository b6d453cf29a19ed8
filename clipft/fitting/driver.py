"""`clipft fit` on one rank: search, train what was chosen, and fall back if that disappoints."""

import contextlib
from dataclasses import replace
from functools import partial
from typing import Any

from clipft.checkpoint.locate import Origin
from clipft.checkpoint.run_folder import SUMMARY
from clipft.config.convert import replaced
from clipft.data.datasets import Datasets
from clipft.errors import DivergedError, DoesNotFitError, Interrupted
from clipft.fitting import text
from clipft.fitting.criterion import may_have_forgotten
from clipft.fitting.record import DIVERGED, KILLED, TOO_BIG, FitRecord, Trial
from clipft.fitting.searcher import MOST_ATTEMPTS, Searcher
from clipft.fitting.state import FitState
from clipft.fitting.steering import Disappoints, Steering
from clipft.fitting.trials import TrialRunner
from clipft.reporting import console
from clipft.reporting.verdict_text import command
from clipft.run.data import open_data
from clipft.run.launch import Launch
from clipft.run.result import STATUSES, Result, conclude
from clipft.run.trainer import run_training
from clipft.training.stops import Deadline, OutOfTime
from clipft.util import files

_GRACE_SHARE, _LEAST_GRACE = 0.1, 60.0  # a run that is nearly done is worth more than a punctual stop


class Fit:
    def __init__(self, launch: Launch, record: FitRecord) -> None:
        # Work that a kill has lost does not count.
        spent = (
            launch.checkpoint.state.seconds
            if launch.checkpoint and not record.has_abandoned
            else record.seconds
        )
        self.fit, self.record = FitState(launch, record, launch.started - spent), record
        self.runner = TrialRunner(self.fit.minds_drift)

    def run(self) -> dict[str, Any]:
        fit, record = self.fit, self.record
        try:
            if is_new := record.chosen is None:
                Searcher(fit, self.runner).run()
            while True:
                launch = self._final_launch(is_new)
                with console.quiet() if is_new else contextlib.nullcontext():  # it has been described
                    data = open_data(launch)
                launch = replace(launch, config=data.applied_to(launch.config))
                if result := self._train(launch, data):
                    break
                record.chosen, record.fallback, record.most_steps = record.fallback, None, 0
                record.has_abandoned = is_new = True
                fit.save()
        except (Interrupted, OutOfTime) as stop:
            return self._pause(stop)
        winner = None if record.winner is None else record.trials[record.winner]
        drift = winner.best.drift if winner and fit.minds_drift and not result.error else 0.0
        if may_have_forgotten(drift, launch.config.tune.mode):
            console.warn(text.MAY_HAVE_FORGOTTEN)
        return conclude(self._as_amended(launch), result, text.remarks(record))

    def _final_launch(self, is_new: bool) -> Launch:
        fit, record, launch = self.fit, self.record, self.fit.launch
        assert record.chosen is not None
        if record.has_abandoned:  # as a resume of the same run, so that its bucket and its trackers go on
            is_described = (launch.folder.path / "config.yaml").exists()
            run = launch.origin.run if launch.origin and not is_described else launch.folder
            launch = replace(launch, origin=Origin(run, None))
        elif launch.checkpoint:
            return self._as_amended(launch)
        console.say("\n".join(text.choice_lines(record)))
        config = fit.configured(record.chosen)
        is_brief = config.tune.mode == "head" and record.tried("head") and "train.steps" in record.chosen
        if is_new and not (is_brief or (record.fallback and record.most_steps)):
            limit = config.fit.max_time
            own = Deadline(fit.began + limit + max(_LEAST_GRACE, _GRACE_SHARE * limit), "fit.max_time")
            launch = replace(launch, deadline=min(own, launch.deadline or own))
        return replace(launch, config=config, started=fit.began)

    def _as_amended(self, launch: Launch) -> Launch:
        chosen = self.record.chosen or {}
        changes: dict[str, Any] = {
            key: chosen[key] for key in ("train.steps", "train.blend") if key in chosen
        }
        return replace(launch, config=replaced(launch.config, changes))

    def _train(self, launch: Launch, data: Datasets) -> Result | None:
        """None if the fallback is to take its place."""
        record = self.record
        assert record.chosen is not None
        record.attempts = 0 if launch.checkpoint else record.attempts + 1
        self.fit.save(counts_time=False)
        if record.fallback and record.attempts > MOST_ATTEMPTS:
            self.fit.add(Trial(record.chosen, "reserve", failure=KILLED))
            return None
        try:
            result = run_training(launch, data, Steering(self.fit, self.runner, data))
        except (DoesNotFitError, DivergedError) as error:  # before its first step
            if not record.fallback or (launch.group.world > 1 and not error.on_every_rank):
                raise
            failure = TOO_BIG if isinstance(error, DoesNotFitError) else DIVERGED
            self.fit.add(Trial(record.chosen, "reserve", failure=failure))
            return None
        if record.fallback and isinstance(result.error, DivergedError):
            self.fit.add(Trial(record.chosen, "reserve", failure=DIVERGED))
        elif not isinstance(result.error, Disappoints):
            record.attempts = 0
            self.fit.save()
            return result
        return None

    def _pause(self, stop: Interrupted | OutOfTime) -> dict[str, Any]:
        config, folder = self.fit.config, self.fit.launch.folder
        self.record.attempts = 0
        self.fit.save()
        summary: dict[str, Any] = {
            "status": STATUSES[type(stop)],
            "verdict": None,
            "chosen": None,
            "steps": 0,
        }
        summary |= {"model": config.model.name, "run_dir": str(folder.path), "message": str(stop)}
        self.fit.launch.group.first(partial(files.write_json, folder.path / SUMMARY, summary))
        if (folder.path / "model").is_dir():
            console.say(text.first_answer_line(folder.path))
        console.say(
            f"The trials so far are saved. Continue with: {command(config, 'resume', f'ckpt={folder.path}')}"
        )
        if isinstance(stop, Interrupted):
            raise stop
        return summary
