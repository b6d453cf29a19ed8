"""Run one trial: rehearse a recipe with the `Trainer` on each fold, and judge each blend of the result."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from clipft.data.datasets import Datasets
from clipft.data.holdout.apart import Validation
from clipft.data.sources.demo import DemoPart
from clipft.data.sources.labels import Labeller
from clipft.data.sources.storage.part import Selection
from clipft.data.stream.order import Collection, Dataset
from clipft.errors import ClipftError, DivergedError, DoesNotFitError
from clipft.fitting.costs import UNRELATED_PICTURES
from clipft.fitting.criterion import Judgement, drift, judge, merit
from clipft.fitting.record import DIVERGED, TOO_BIG, TOO_SLOW, Candidate, Trial
from clipft.inference.embedded_set import EmbeddedSet
from clipft.reporting import console
from clipft.run.launch import Launch
from clipft.run.trainer import Trainer, fit_heads, with_trainer
from clipft.util.signals import StopSignals

_STEPS_TIMED, _RECENT_STEPS = 8, 64


class _TooSlow(ClipftError):
    pass


class Assessed(NamedTuple):
    """One model on one fold."""

    judgement: Judgement
    unrelated: EmbeddedSet


Assessments = dict[float, Assessed]  # by blend, the base model's 0 included


@dataclass
class TrialRunner:
    minds_drift: bool
    base: Candidate | None = None  # as the last trial saw it
    _bases: dict[str, Assessed] = field(default_factory=dict)  # by the held-out pictures' fingerprint

    def run(
        self,
        launch: Launch,
        trial: Trial,
        folds: Iterable[Datasets],
        blends: Sequence[float],
        signals: StopSignals,
        seconds: float,
        is_needed: bool,
        has_rival: bool,
    ) -> None:
        """Fills `trial` in. Running out of time or of memory, or diverging, ends only this trial.

        One that `is_needed` goes on past its time, until the folds so far show that it beats the base model.
        One that `has_rival` is compared fold for fold. Any other keeps the folds that it had time for.
        """
        started, done = time.monotonic(), list[Assessments]()
        deadline = started + seconds
        rehearse = partial(self._rehearse, trial, blends, signals, None if is_needed else deadline)
        try:
            for data in folds:
                with console.quiet():  # a trial is meant to find out whether its loss runs away
                    heads = fit_heads(launch, data) if launch.config.tune.head_steps else None
                    done.append(with_trainer(launch, data, rehearse, heads))
                self.fill_in(trial, done, launch.config.tune.mode)
                digests = np.concatenate([part.picture_digests() for part in data.train.parts])
                trial.pictures, each = len(np.unique(digests)), (time.monotonic() - started) / len(done)
                trial.overhead = max(0.0, each - (trial.step_seconds or 0) * trial.recipe["train.steps"])
                is_late = time.monotonic() + each > deadline
                if not has_rival and launch.group.gather(is_late and (trial.beats_base or not is_needed))[0]:
                    break
        except (_TooSlow, DivergedError, DoesNotFitError) as error:
            if launch.group.world > 1 and not error.on_every_rank:
                raise
            if has_rival or not (done and isinstance(error, _TooSlow)):
                trial.failure = {_TooSlow: TOO_SLOW, DivergedError: DIVERGED}.get(type(error), TOO_BIG)
                trial.candidates = []
        trial.folds = trial.folds if trial.failure else len(done)
        trial.seconds = time.monotonic() - started

    def assess(
        self, trainer: Trainer, held_out: Validation, blends: Sequence[float], check: Callable[[], None]
    ) -> Assessments:
        pictures = held_out.scored
        assert pictures

        def at(blend: float) -> Assessed:
            # In the precision of training, so that the trials and the final run share one cache.
            with trainer.evaluator(blend, check, in_fp32=False) as evaluator:
                embedded = replace(evaluator, validation=held_out).embed(pictures)
                unrelated = replace(evaluator, classes=None).embed(_unrelated())
            return Assessed(
                trainer.launch.group.first(partial(judge, embedded, trainer.config.eval.metric)), unrelated
            )

        if pictures.fingerprint not in self._bases:
            self._bases[pictures.fingerprint] = at(0.0)
        return {0.0: self._bases[pictures.fingerprint]} | {blend: at(blend) for blend in blends if blend}

    def fill_in(self, trial: Trial, folds: Sequence[Assessments], mode: str) -> None:
        pooled = {blend: Judgement.pooled([fold[blend].judgement for fold in folds]) for blend in folds[0]}
        base, trial.candidates = pooled[0.0], []
        self.base = Candidate(0.0, base.accuracy, base.score, 0.0, base.score, beats_base=False)
        for blend in [blend for blend in pooled if blend] or [0.0]:
            own = pooled[blend]
            moved = statistics.fmean(drift(fold[blend].unrelated, fold[0.0].unrelated) for fold in folds)
            worth = merit(own.score, base.score, moved, mode) if self.minds_drift else own.score
            trial.candidates.append(Candidate(blend, own.accuracy, own.score, moved, worth, own.beats(base)))
        trial.probability = pooled[trial.best.blend].probability.round(4).tolist()
        trial.accuracies = [fold[trial.best.blend].judgement.accuracy for fold in folds]

    def _rehearse(
        self,
        trial: Trial,
        blends: Sequence[float],
        signals: StopSignals,
        deadline: float | None,
        trainer: Trainer,
    ) -> Assessments:
        times: list[float] = []

        def between_steps() -> None:
            times.append(time.monotonic())
            if len(times) > min(_STEPS_TIMED, trainer.state.total_steps - 2) > 0:
                pairs = itertools.pairwise(times[-_RECENT_STEPS:])
                trial.step_seconds = statistics.median(after - before for before, after in pairs)
            steps_left = trainer.state.total_steps - trainer.state.step
            if deadline and time.monotonic() + (trial.step_seconds or 0) * steps_left > deadline:
                raise _TooSlow

        stops = trainer.stop_conditions(signals)
        trainer.rehearse(replace(stops, on_check=between_steps))
        return self.assess(trainer, trainer.data.validation, blends, stops.check)


def _unrelated() -> Dataset:
    """Drawn shapes stand in for all that the user's data is not about. Its own pictures are meant to move."""
    demo = DemoPart(held_out=True)
    rows = np.arange(UNRELATED_PICTURES) * 5  # this stride mixes the colours, the shapes and the backgrounds
    return Collection([Selection(demo, demo.picture_digests(), rows)], Labeller("{}"))
