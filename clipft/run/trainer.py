"""The `Trainer`: the parts of a run, in the order that they are built."""

import contextlib
import math
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from clipft.checkpoint.format import WEIGHTS
from clipft.checkpoint.manager import CheckpointManager
from clipft.config.convert import replaced
from clipft.config.saved import to_saved
from clipft.data.datasets import Datasets
from clipft.data.sample import Position, Skip, check_skipped
from clipft.data.stream.census import CaptionBank
from clipft.data.stream.nvjpeg import JpegDecoder
from clipft.errors import ClipftError, DoesNotFitError
from clipft.inference.classifying import training_classes
from clipft.inference.evaluator import Evaluator
from clipft.inference.features import FeatureStore, embedding_with
from clipft.inference.scores import Scores
from clipft.memory import readings
from clipft.memory.forecast import checkpoint_parts, scoring_batch
from clipft.memory.launch_plan import describe_plan, plan_memory
from clipft.models.build import stored_model
from clipft.optim.averaging import MovingAverage, reset_weights, using_final_weights
from clipft.optim.schedule import Schedule, peak_rate
from clipft.parallel.strategies import choose_strategy
from clipft.reporting.journal import Journal
from clipft.reporting.trackers import Trackers
from clipft.run import parts
from clipft.run.examples import add_nearest, is_at_hand
from clipft.run.folder import begin
from clipft.run.launch import Launch
from clipft.run.pace import with_pace
from clipft.run.result import Result
from clipft.run.state import starting_state, with_plan
from clipft.run.verdict import keep_scores
from clipft.training.feed import GlobalBatch, Negatives, feed
from clipft.training.health import Health
from clipft.training.loop import Loop, NearRamLimit, StopConditions, Validator
from clipft.training.step_log import StepLog
from clipft.util.devices import explaining_out_of_memory
from clipft.util.signals import StopSignals
from clipft.util.tensorfile import LazyTensor, Tensors

_OF_THE_MODEL = (
    *("plan", "planned_for", "pixels", "is_compiled"),
    *("initial_log_scale", "base_digest", "frozen_digest", "leaves_out_frozen"),
)  # the fields of a `RunState` that a restart keeps


class FittedHeads(NamedTuple):
    weights: Tensors
    base_scores: Scores | None = None  # which the heads' cache makes cheap


class Trainer:
    """Whatever can refuse a run comes early, the cheapest first. Nothing is written until `train`."""

    def __init__(self, launch: Launch, data: Datasets, stack: ExitStack, heads: FittedHeads | None) -> None:
        config, group, checkpoint = launch.config, launch.group, launch.checkpoint
        self.launch, self.config, self.data, self._stack = launch, config, data, stack
        with group.together():
            progress = starting_state(launch, data)
            self.stored = stored_model(config, checkpoint)
            self.census = data.census(config, self.stored.source.preprocessing)
        self.memory = memory = plan_memory(
            config, launch.origin, self.stored.source, self.census, launch.device, group
        )
        self.strategy = choose_strategy(config.parallel.strategy, group, launch.device)
        self.encoder = parts.build_encoder(config, self.stored, checkpoint, memory, self.strategy, stack)
        self.optimizer = parts.build_optimizer(config, self.encoder, memory, self.strategy, stack)
        self.average = (
            MovingAverage(config.train.ema, self.encoder, self.strategy) if config.train.ema else None
        )
        self.stateful = parts.restored(config, checkpoint, self.stored, self.optimizer, self.average)
        if heads and heads.weights:
            self.encoder.load(heads.weights, self.strategy.place)
        self._begin(heads)
        self.plan = parts.confirmed_plan(config, self.optimizer, memory, launch.watchdog)
        state = with_plan(progress, launch, self.stored, self.encoder, self.plan)
        self.state = group.first(partial(with_pace, state, launch, memory, self.plan, data.train))
        self.step = parts.build_step(
            config,
            self.optimizer,
            self.average,
            memory.work,
            self.plan,
            self.strategy,
            self.state.is_compiled,
        )
        stack.callback(self.step.release)
        self.loader = parts.open_loader(memory, self.plan, group, stack)
        adapters = self.encoder.weights.trainable().keys() - self.stored.table.slots.keys()
        self._adapters = {} if checkpoint else self._copies(adapters)  # as they begin

    def restart(self, launch: Launch, data: Datasets, heads: FittedHeads | None) -> None:
        """Begin another run of the same kind, exactly as a new trainer would."""
        with launch.group.together():
            state = starting_state(launch, data)
        if self.census.bank and data.train is not self.data.train:
            self.census = replace(self.census, bank=CaptionBank.of(data.train, launch.config.seed))
        if self._has_changed or heads:
            self.step.release()
            start = {**self.stored.base(), **self._adapters, **(heads.weights if heads else {})}
            reset_weights(self.encoder, self.strategy, self.average, start)
            self.optimizer.reset()
        self.launch, self.config, self.data = launch, launch.config, data
        self.state = replace(state, **{name: getattr(self.state, name) for name in _OF_THE_MODEL})
        self._begin(heads)

    def train(self, steer: Callable[["Trainer"], None] = lambda trainer: None) -> Result:
        """Train in the launch's folder. An error that clipft can explain is part of the result."""
        launch, state, group, folder = self.launch, self.state, self.launch.group, self.launch.folder
        describe_plan(self.config, self.memory.planner, self.plan, state, launch.device)
        signals = self._stack.enter_context(StopSignals())  # until here a signal had nothing to save
        state.evaluations = group.first(partial(begin, folder, launch.origin, state, self.data))
        journal = self._journal()
        group.first(partial(readings.clear, folder))
        size = sum(checkpoint_parts(self.memory.work).values())
        checkpoints = self._checkpoints(size)
        stops = replace(
            self.stop_conditions(signals),
            seconds_to_save=lambda: checkpoints.seconds_to_save + launch.seconds_to_upload(size),
        )
        validator = self._validator(journal, stops)
        leave_reading = partial(readings.leave_reading, folder, state.plan) if group.is_first else None
        failure = None
        try:
            with launch.watchdog.reporting(leave_reading):
                self._run_loop(stops, journal, validator, checkpoints, partial(steer, self))
        except ClipftError as error:
            error.__context__ = error.__cause__ = None  # a traceback would keep the model in memory
            failure = error.with_traceback(None)
        if isinstance(failure, DoesNotFitError):
            readings.note_ran_out(folder, "host" if isinstance(failure, NearRamLimit) else "device")
        elif group.is_first:
            readings.clear(folder)
        return Result(state, self.data, self.memory.planner.limits, failure, validator.metric)

    def rehearse(self, stops: StopConditions, steer: Callable[[], None] = lambda: None) -> None:
        """Make the same steps as `train`, but score nothing and write nothing."""
        journal = Journal(None)
        self._run_loop(stops, journal, Validator(self.config.eval, self.state, None, journal), None, steer)

    def set_length(self, steps: int) -> None:
        """On the way, as if the run had begun so."""
        self.config = replaced(self.config, {"train.steps": steps})
        (self.state.config, withheld), self.state.total_steps = to_saved(self.config), steps
        self.launch.group.first(partial(self.launch.folder.write_config, self.state.config, withheld))

    def trained_weights(self) -> Tensors:
        return self._copies(self.encoder.weights.trainable())

    def score(
        self, check: Callable[[], None], on_skips: Callable[[list[Skip]], None] = lambda skipped: None
    ) -> Scores:
        """Of the validation data. Before the first step, the scores are the base model's."""
        assert self.data.val
        if self._base_scores and not self.state.step:
            return self._base_scores
        with self.evaluator(self.config.train.blend if self.state.step else 1.0, check) as evaluator:
            return replace(evaluator, on_skips=on_skips).score(self.data.val, self.census.general)

    def stop_conditions(self, signals: StopSignals) -> StopConditions:
        check_ram = partial(self.launch.watchdog.check, self.loader.shed)
        return StopConditions(signals, self.launch.deadline, check_ram, self.launch.group)

    @contextlib.contextmanager
    def evaluator(
        self, blend: float, check: Callable[[], None], *, in_fp32: bool = True
    ) -> Iterator[Evaluator]:
        """For the weights that `model/` would get at this blend. `check` runs between batches."""
        encoder, is_sharded = self.encoder, self.memory.work.is_sharded
        self.step.release()
        base = self.stored.base() if blend != 1 else {}
        with (
            using_final_weights(encoder, self.strategy, self.average, base, blend),
            encoder.scoring(widen=in_fp32),
        ):
            store = FeatureStore(
                embedding_with(encoder, can_split=not is_sharded),
                self.loader,
                scoring_batch(self.memory.work, self.plan),
                encoder.device,
                encoder.is_cached,
                self.launch.group,
                is_sharded,
                between_batches=check,
            )
            yield Evaluator(self.config, store, self.data.validation, classes=self.classes)

    def _begin(self, heads: FittedHeads | None) -> None:
        train, val = self.data.train, self.data.val
        self.classes = training_classes(self.config, train, val) if val else None
        self._base_scores, self._has_changed = heads and heads.base_scores, bool(heads)

    def _copies(self, names: Collection[str]) -> Tensors:
        """Whole, and on the host."""
        weights = self.stateful[WEIGHTS].state_dict() if names else {}
        return {
            name: LazyTensor.of(lazy.read().to("cpu", copy=True).view(lazy.shape))
            for name, lazy in weights.items()
            if name in names
        }

    def _run_loop(
        self,
        stops: StopConditions,
        journal: Journal,
        validator: Validator,
        checkpoints: CheckpointManager | None,
        steer: Callable[[], None],
    ) -> None:
        optim, state, step, self._has_changed = self.config.optim, self.state, self.step, True
        schedule = Schedule(peak_rate(optim, state.warmup_steps), state.warmup_steps, optim.schedule)
        health = Health(optim.lr or 0.0, self.encoder, self.strategy, step.preparer.filler, state.total_steps)
        uncached = (self.data.train.size or 0) if self.encoder.is_cached else 0
        caching_steps = math.ceil(uncached / self.config.train.batch_size)
        log = StepLog(
            self.config.log, state, journal, health, self.launch.watchdog.recent_peak, caching_steps
        )
        with self._batches(journal) as batches, explaining_out_of_memory("between two steps"):
            Loop(state, batches, schedule, step, checkpoints, validator, stops, health, log, steer).run()

    def _batches(self, journal: Journal) -> contextlib.AbstractContextManager[Iterator[GlobalBatch]]:
        config, state, train, measured = self.config, self.state, self.data.train, self.memory.measured
        journal.skips(train.skipped)

        def record_skips(batch: GlobalBatch) -> None:
            journal.skips(batch.skipped)
            skipped, seen = state.skipped + len(batch.skipped), state.seen + len(batch.skipped) + batch.size
            check_skipped(skipped, seen, train.size, config.data.max_skipped, batch.skipped)

        work, negatives = self.memory.work, None
        canvas, decoder = work.canvas, None
        if canvas and state.pixels == "nvjpeg" and work.may_decode(self.plan):
            decoder = JpegDecoder(canvas := replace(canvas, leaves_jpegs=True), self.launch.device)
        batches = self.loader.batches(
            train,
            batch_size=config.train.batch_size,
            seed=config.seed,
            start=Position(state.epoch, state.sample),
            augment=config.data.augment or False,
            is_cached=self.encoder.is_cached,
            canvas=canvas,
            decoder=decoder,
            is_kept=bool(work.tables(self.plan)),
        )
        if self.census.bank:
            inputs = self.loader.preprocessing
            negatives = Negatives(self.census.bank, measured.extra_captions(config), inputs, config.seed)
        # Between replays of a resident set this thread is idle, and a second would fight it for the GIL.
        is_idle = work.is_replayed(self.plan) and work.tables(self.plan)
        return contextlib.closing(
            feed(
                batches,
                self.encoder,
                self.launch.group,
                record_skips,
                ahead=work.on_gpu and self.plan.workers > 0 and not is_idle,
                negatives=negatives,
                prepare=self.step.preparer,
                first_step=state.step + 1,
            )
        )

    def _journal(self) -> Journal:
        if not self.launch.group.is_first:
            return Journal(None)
        folder, state = self.launch.folder, self.state
        trackers = Trackers(
            self.config.log.trackers, folder.path, folder.header["id"], state.step, state.config
        )
        self._stack.callback(trackers.close)
        journal = Journal(folder.path, trackers, in_background=self.memory.work.on_gpu)
        return self._stack.enter_context(contextlib.closing(journal))

    def _checkpoints(self, expected_bytes: int) -> CheckpointManager:
        state, watchdog = self.state, self.launch.watchdog
        clock_start = self.launch.started - state.seconds

        def note_usage() -> None:
            state.seconds = time.time() - clock_start - self.launch.seconds_paused()
            state.host_peak_bytes, state.device_peak_bytes = watchdog.peak, watchdog.device_peak

        checkpoints = CheckpointManager(
            self.config.checkpoint,
            self.launch.folder,
            state,
            self.stateful,
            self.strategy,
            write_base=self.stored.source.write_config,
            before_saving=note_usage,
            in_background=self.plan.background_save,
            expected_bytes=expected_bytes,
        )
        self._stack.callback(checkpoints.close)
        self._stack.callback(note_usage)
        return checkpoints

    def _validator(self, journal: Journal, stops: StopConditions) -> Validator:
        if not (val := self.data.val):
            return Validator(self.config.eval, self.state, None, journal)

        seconds_each = 0.0

        def score() -> Scores:
            nonlocal seconds_each
            began, scores = time.time(), self.score(stops.check, journal.skips)
            seconds_each = (time.time() - began) / (val.size or 1)
            return scores

        def keep(step: int, scores: Scores) -> None:
            train, group = self.data.train, self.launch.group
            is_wanted = step and scores.review["misses"]
            if is_wanted and all(group.gather(is_at_hand(train, self.encoder, seconds_each))):
                with self.evaluator(self.config.train.blend, lambda: None, in_fp32=False) as evaluator:
                    add_nearest(scores.review, evaluator.store, train)
            group.first(partial(keep_scores, self.launch.folder.path, step, scores, val))

        return Validator(self.config.eval, self.state, score, journal, keep)
