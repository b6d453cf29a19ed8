"""Run one trial: rehearse a recipe with the `Trainer`, and judge each blend of the result."""

import itertools
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from clipft.config.schema import Config
from clipft.data.datasets import Datasets
from clipft.data.order.dataset import Collection, Dataset
from clipft.data.readers.demo import DemoPart
from clipft.data.readers.labels import Labeller
from clipft.data.storage.part import Selection
from clipft.errors import ClipftError, DivergedError, DoesNotFitError
from clipft.fitting.costs import UNRELATED_PICTURES
from clipft.fitting.criterion import Judgement, drift, judge, merit
from clipft.fitting.record import Candidate, Trial
from clipft.fitting.search import DIVERGED, TOO_BIG, TOO_SLOW
from clipft.inference.embedded_set import EmbeddedSet
from clipft.reporting import console
from clipft.run.launch import Launch
from clipft.run.trainer import Trainer, with_trainer
from clipft.training.stops import OutOfTime
from clipft.util.signals import StopSignals

_STEPS_TIMED, _RECENT_STEPS = 8, 64
_LEAST_ENCODING_SECONDS = 30.0


class _TooSlow(ClipftError):
    pass


@dataclass
class TrialRunner:
    launch: Launch
    data: Datasets  # its validation set is the part of the training data that is held out
    signals: StopSignals
    base: Candidate | None  # the first trial judges it
    minds_drift: bool

    def run(
        self, config: Config, trial: Trial, blends: Sequence[float], seconds: float
    ) -> list[tuple[Judgement, Judgement]]:
        """Fills `trial` in, and returns the judgements of the base model and of each blend.

        Running out of time or of memory, or diverging, ends only this trial.
        """
        started, launch = time.monotonic(), replace(self.launch, config=config, origin=None, deadline=None)
        try:
            return with_trainer(
                launch, self.data, partial(self._run, trial, blends, started, started + seconds)
            )
        except (_TooSlow, DivergedError, DoesNotFitError) as error:
            if launch.group.world > 1 and not error.on_every_rank:
                raise
            trial.failure = {_TooSlow: TOO_SLOW, DivergedError: DIVERGED}.get(type(error), TOO_BIG)
            return []
        finally:
            trial.seconds = time.monotonic() - started

    def _run(
        self, trial: Trial, blends: Sequence[float], started: float, deadline: float, trainer: Trainer
    ) -> list[tuple[Judgement, Judgement]]:
        loaded, held_out, group = time.monotonic(), self.data.val, self.launch.group
        assert held_out
        times: list[float] = []

        def check_clock() -> None:
            steps_left = trainer.state.total_steps - trainer.state.step
            if time.monotonic() + (trial.step_seconds or 0) * steps_left > deadline:
                raise _TooSlow

        def while_encoding() -> None:
            """Only now can a trial stop for `train.max_time` and lose nothing, thanks to the cache."""
            check_clock()
            is_late = time.time() > (self.launch.deadline.at if self.launch.deadline else math.inf)
            if is_late and time.monotonic() > loaded + _LEAST_ENCODING_SECONDS:
                raise OutOfTime("train.max_time is reached.")

        def between_steps() -> None:
            times.append(time.monotonic())
            if len(times) > min(_STEPS_TIMED, trainer.state.total_steps - 2) > 0:
                trial.step_seconds = statistics.median(
                    b - a for a, b in itertools.pairwise(times[-_RECENT_STEPS:])
                )
            check_clock()

        stops = trainer.stop_conditions(self.signals)

        def embed(blend: float) -> tuple[EmbeddedSet, EmbeddedSet]:
            # In the precision of training, so that the trials and the final run share one cache.
            with trainer.evaluator(
                blend, replace(stops, on_check=check_clock).check, in_fp32=False
            ) as evaluator:
                return evaluator.embed(held_out), evaluator.embed(_unrelated())

        if trainer.encoder.is_cached:  # so that the steps are timed at their true speed
            with trainer.evaluator(
                1.0, replace(stops, on_check=while_encoding).check, in_fp32=False
            ) as evaluator:
                evaluator.store.fill(self.data.train)
        untrained, unmoved = embed(1.0)
        base = group.first(partial(judge, untrained, trainer.config.eval.metric))
        self.base = self.base or Candidate(0.0, base.accuracy, base.score, 0.0, base.score, beats_base=False)
        with console.quiet():  # a trial is meant to find out whether its loss runs away
            trainer.rehearse(replace(stops, on_check=between_steps))

        trained, candidates, judgements = time.monotonic(), [], []
        for blend in blends:
            embedded, unrelated = embed(blend)
            judgements.append(own := group.first(partial(judge, embedded, trainer.config.eval.metric)))
            moved = drift(unrelated, unmoved)
            worth = merit(own.score, base.score, moved) if self.minds_drift else own.score
            candidates.append(Candidate(blend, own.accuracy, own.score, moved, worth, own.beats(base)))
        trial.overhead, trial.candidates = loaded - started + time.monotonic() - trained, candidates
        trial.probability = judgements[candidates.index(trial.best)].probability.round(4).tolist()
        return [(base, own) for own in judgements]


def _unrelated() -> Dataset:
    """Drawn shapes stand in for all that the user's data is not about. Its own pictures are meant to move."""
    demo = DemoPart(held_out=True)
    rows = np.arange(UNRELATED_PICTURES) * 5  # this stride mixes the colours, the shapes and the backgrounds
    return Collection([Selection(demo, demo.picture_digests(), rows)], Labeller("{}"))
