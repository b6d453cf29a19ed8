"""Run one trial: make the steps that `clipft train` would, write nothing, and judge each blend."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from clipft.checkpoint.fit_record import Candidate, Trial
from clipft.config.schema import Config
from clipft.data.datasets import Datasets
from clipft.data.loading.loader import Loader
from clipft.data.order.dataset import Collection, Dataset
from clipft.data.sources.demo import DemoPart
from clipft.data.sources.labels import Labeller
from clipft.data.storage.part import Selection
from clipft.errors import ClipftError, DivergedError, DoesNotFitError, Interrupted
from clipft.inference.embedded import EmbeddedSet
from clipft.inference.session import build_evaluator
from clipft.memory.forecast import scoring_batch
from clipft.memory.watch import Watchdog
from clipft.parallel.group import Group
from clipft.reporting import console
from clipft.reporting.journal import Journal
from clipft.run.fit.costs import UNRELATED_PICTURES
from clipft.run.fit.criterion import drift, judge, merit
from clipft.run.fit.search import DIVERGED, TOO_SLOW
from clipft.run.prepare import Prepared, open_batches, open_loader, prepare, schedule_of
from clipft.run.request import Request
from clipft.training.stops import OutOfTime
from clipft.util import allocator
from clipft.util.devices import explaining_out_of_memory, release_cached_memory
from clipft.util.signals import StopSignals

_STEPS_TIMED = 8
_LEAST_ENCODING_SECONDS = 30.0


class _TooSlow(ClipftError):
    pass


@dataclass
class TrialRunner:
    datasets: Datasets  # its validation set is the part of the training data that is held out
    group: Group
    device: torch.device
    watchdog: Watchdog
    signals: StopSignals
    launch_deadline: float | None  # on `time.time()`
    base: Candidate | None  # the first trial judges it
    minds_drift: bool

    def run(
        self, config: Config, trial: Trial, blends: Sequence[float], seconds: float, *, encodes_first: bool
    ) -> None:
        """Fills `trial` in. Running out of time or of memory, or diverging, ends only this trial."""
        started = time.monotonic()
        try:
            with ExitStack() as stack, explaining_out_of_memory("in a trial"):
                self._run(config, trial, blends, started + seconds, encodes_first, stack)
        except (_TooSlow, DivergedError, DoesNotFitError) as error:
            has_nothing_cheaper = isinstance(error, DoesNotFitError) and self.base is None
            if has_nothing_cheaper or (self.group.world > 1 and not error.on_every_rank):
                raise
            trial.failure = {_TooSlow: TOO_SLOW, DivergedError: DIVERGED}.get(
                type(error), "does not fit in memory"
            )
        allocator.give_back()
        release_cached_memory(self.device)
        trial.seconds = time.monotonic() - started

    def _run(
        self,
        config: Config,
        trial: Trial,
        blends: Sequence[float],
        deadline: float,
        encodes_first: bool,
        stack: ExitStack,
    ) -> None:
        started, held_out = time.monotonic(), self.datasets.val
        assert held_out
        with console.quiet():
            ready = prepare(Request(config), self.datasets, self.group, self.device, self.watchdog, stack)
        loader, encoder = open_loader(ready, stack), ready.step.encoder
        loading = time.monotonic() - started

        def check(still_needed: float = 0.0) -> None:
            with self.group.together():
                if self.signals.received:
                    raise Interrupted(self.signals.received)
                if time.monotonic() + still_needed > deadline:
                    raise _TooSlow
                if reason := self.watchdog.check(loader.shed):
                    raise DoesNotFitError(reason)

        def check_launch() -> None:
            """Only the encoding can stop for `train.max_time` with nothing lost, since the cache keeps it."""
            check()
            with self.group.together():
                has_advanced = time.monotonic() - started > loading + _LEAST_ENCODING_SECONDS
                if has_advanced and time.time() > (self.launch_deadline or math.inf):
                    raise OutOfTime("train.max_time is reached.")

        # In the precision of training, so that the trials and the final run share one cache.
        evaluator = build_evaluator(
            config,
            loader,
            scoring_batch(ready.work, ready.plan),
            group=self.group,
            is_sharded=ready.work.is_sharded,
            in_fp32=False,
            between_batches=check,
        )

        def embed(blend: float) -> tuple[EmbeddedSet, EmbeddedSet]:
            with ready.handing_back(blend):
                return evaluator.embed(encoder, held_out), evaluator.embed(encoder, _unrelated())

        if encodes_first and encoder.cached_images:  # so that the steps are timed at their true speed
            replace(evaluator, doing="Encoding", between_batches=check_launch).embed(
                encoder, self.datasets.train
            )
        untrained, unmoved = embed(1.0)
        base = self.group.first(partial(judge, untrained, config.eval.metric))
        self.base = self.base or Candidate(0.0, base.accuracy, base.score, 0.0, base.score, beats_base=False)
        _train(config, ready, loader, trial, check)

        trained, candidates, judgements = time.monotonic(), [], []
        for blend in blends:
            embedded, unrelated = embed(blend)
            judgements.append(own := self.group.first(partial(judge, embedded, config.eval.metric)))
            moved = drift(unrelated, unmoved)
            worth = merit(own.score, base.score, moved) if self.minds_drift else own.score
            candidates.append(Candidate(blend, own.accuracy, own.score, moved, worth, own.beats(base)))
        trial.overhead, trial.candidates = loading + time.monotonic() - trained, candidates
        best = int(np.argmax([each.merit for each in candidates]))
        trial.probability = judgements[best].probability.round(4).tolist()


def _unrelated() -> Dataset:
    """Drawn shapes stand in for all that the user's data is not about. Its own pictures are meant to move."""
    demo = DemoPart(held_out=True)
    rows = np.arange(UNRELATED_PICTURES) * 5  # this stride mixes the colours, the shapes and the backgrounds
    return Collection([Selection(demo, demo.picture_digests(), rows)], Labeller("{}"))


def _train(
    config: Config, ready: Prepared, loader: Loader, trial: Trial, check: Callable[[float], None]
) -> None:
    state, schedule, times = ready.state, schedule_of(config, ready.state), deque[float](maxlen=64)
    with (
        open_batches(config, ready, loader, Journal(None)) as batches,
        console.progress("Trying", state.total_steps) as advance,
    ):
        while not state.is_complete:
            started, batch = time.monotonic(), next(batches)
            if batch.size:
                ready.step(batch, state.step + 1, schedule(state.step + 1))
            batch.count_in(state)
            times.append(time.monotonic() - started)
            advance()
            if len(times) >= min(_STEPS_TIMED, state.total_steps):
                trial.step_seconds = max(ready.step.strategy.group.gather(statistics.median(times)))
            check((trial.step_seconds or 0) * (state.total_steps - state.step))
