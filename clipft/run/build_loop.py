"""Put the loop together around a learner."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from clipft.checkpoint.manager import Saver
from clipft.checkpoint.run_folder import RunFolder
from clipft.checkpoint.state import RunState
from clipft.config.schema import Config
from clipft.data.batch import Position
from clipft.data.datasets import Datasets
from clipft.data.loading.loader import Loader
from clipft.data.order.dataset import Dataset
from clipft.data.skips import check_skipped
from clipft.inference.examples import with_thumbnails
from clipft.inference.scores import Scores
from clipft.inference.session import build_evaluator
from clipft.memory.forecast import checkpoint_parts, forecast, scoring_batch
from clipft.memory.trimmer import trimming_above
from clipft.memory.watch import Watchdog
from clipft.memory.workload import Limits, Plan, Workload
from clipft.models.source import ModelSource
from clipft.optim.schedule import Schedule
from clipft.parallel.group import Group
from clipft.reporting.journal import Journal
from clipft.reporting.report import EXAMPLES
from clipft.training.feed import SharedBatch, feed
from clipft.training.health import Health
from clipft.training.keeper import Keeper
from clipft.training.learner import Learner
from clipft.training.loop import Loop
from clipft.training.step_log import StepLog
from clipft.training.stops import Stops
from clipft.training.validator import Scoreboard
from clipft.util import allocator
from clipft.util.files import read_json, write_json, writing
from clipft.util.signals import StopSignals

_ROOMY = 0.8  # of the limit
_REUSE_ALLOWANCE = 1.03  # of the forecast


@dataclass
class Prepared:
    """A run that is ready for its first step, and has written nothing yet."""

    config: Config
    state: RunState
    source: ModelSource
    datasets: Datasets
    general: Dataset | None
    work: Workload
    plan: Plan
    limits: Limits
    learner: Learner


@dataclass
class Surroundings:
    """What a launch has from the moment that it starts."""

    run: RunFolder
    group: Group
    watchdog: Watchdog
    signals: StopSignals
    started: float  # on `time.time()`
    stack: contextlib.ExitStack


def build_loop(ready: Prepared, around: Surroundings, journal: Journal) -> Loop:
    config, state, plan, group = ready.config, ready.state, ready.plan, around.group
    loader = Loader(
        ready.work.inputs,
        plan.workers,
        plan.prefetch,
        group.rank,
        group.world,
        tokenizer_worker=plan.tokenizer_worker,
    )
    around.stack.enter_context(loader)
    deadline = config.train.max_time and around.started + config.train.max_time
    checkpoint_bytes = sum(checkpoint_parts(ready.work).values())
    stops = Stops(around.signals, around.watchdog, loader.shed, group, deadline, checkpoint_bytes)
    if ready.work.device == "cpu":
        _hold_to_forecast(ready, around.stack)
    lr, decays = config.optim.lr or 0.0, config.optim.schedule == "cosine"
    return Loop(
        state=state,
        batches=_batches(ready, around, journal, loader),
        schedule=Schedule(lr, state.warmup_steps, state.total_steps, decays),
        learner=ready.learner,
        keeper=_keeper(ready, around),
        scoreboard=_scoreboard(ready, around, journal, loader, stops),
        stops=stops,
        log=_step_log(ready, journal),
        on_first_step=lambda: group.first(partial(around.run.note, has_trained=True)),
    )


def _hold_to_forecast(ready: Prepared, stack: contextlib.ExitStack) -> None:
    expected = forecast(ready.work, ready.plan)
    level = (
        expected.host_peak - expected.host["loader"] - ready.work.launcher_bytes
    ) // ready.work.local_world
    # Kept blocks can carry the process past the level for a moment, which a tight plan has no room for.
    if expected.share_of(ready.limits) <= _ROOMY:
        stack.enter_context(allocator.keeping_freed_blocks())
        level = int(_REUSE_ALLOWANCE * level)
    stack.enter_context(trimming_above(level))


def _batches(
    ready: Prepared, around: Surroundings, journal: Journal, loader: Loader
) -> Iterator[SharedBatch]:
    batches = loader.batches(
        ready.datasets.train,
        batch_size=ready.config.train.batch_size,
        seed=ready.config.seed,
        start=Position(ready.state.epoch, ready.state.sample),
        augment=bool(ready.config.data.augment),
        cached=ready.learner.step.encoder.cached_images,
    )
    ahead = ready.work.has_own_memory and ready.plan.workers > 0
    fed = feed(
        batches, ready.learner.step.encoder, around.group, partial(_record_skips, ready, journal), ahead=ahead
    )
    return around.stack.enter_context(contextlib.closing(fed))


def _step_log(ready: Prepared, journal: Journal) -> StepLog:
    config, state = ready.config, ready.state
    health = Health(config.optim.lr or 0.0, state.precision == "fp16")
    log = StepLog(config.log, state.total_steps, journal, health, ready.learner.step.encoder.device)

    def record_chunk(size: int) -> None:
        state.plan["chunk_size"] = log.notes["chunk_size"] = size

    ready.learner.on_smaller_chunk = record_chunk
    return log


def _keeper(ready: Prepared, around: Surroundings) -> Keeper:
    config, state, clock_start = ready.config.checkpoint, ready.state, around.started - ready.state.seconds

    def bring_up_to_date() -> None:
        state.seconds = time.time() - clock_start
        state.host_peak_bytes, state.device_peak_bytes = around.watchdog.peak, around.watchdog.device_peak

    saver = Saver(around.run, config.keep, _held_copy(ready.source), around.group, ready.work.is_sharded)
    around.stack.callback(saver.close)
    around.stack.callback(bring_up_to_date)
    return Keeper(config, state, ready.learner, saver, ready.plan.background_save, bring_up_to_date)


def _held_copy(source: ModelSource) -> Callable[[Path], None]:
    """The source's small files may lie in a checkpoint that retention will delete."""
    with tempfile.TemporaryDirectory() as folder, writing(Path(folder)):
        source.write_config(Path(folder))
        held = {
            path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
        }

    def write(target: Path) -> None:
        for name, content in held.items():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (target / name).write_bytes(content)

    return write


def _record_skips(ready: Prepared, journal: Journal, batch: SharedBatch) -> None:
    journal.skips(batch.skipped)
    skipped = ready.state.skipped + len(batch.skipped)
    seen = ready.state.seen + len(batch.skipped) + batch.size
    check_skipped(skipped, seen, ready.datasets.train.size, ready.config.data.max_skipped, batch.skipped)


def _scoreboard(
    ready: Prepared, around: Surroundings, journal: Journal, loader: Loader, stops: Stops
) -> Scoreboard:
    val, path = ready.datasets.val, around.run.path / EXAMPLES
    evaluator = build_evaluator(
        ready.config,
        loader,
        scoring_batch(ready.work, ready.plan),
        group=around.group,
        is_sharded=ready.work.is_sharded,
        on_skips=journal.skips,
        between_batches=stops.check,
    )

    def write_examples(name: str, scores: Scores) -> None:
        assert val
        earlier: dict[str, Any] = read_json(path) if name == "after" else {}
        write_json(path, earlier | {name: with_thumbnails(scores, val)})

    return Scoreboard(
        ready.config.eval,
        ready.state.evaluations,
        partial(evaluator.score, ready.learner.step.encoder, val, ready.general) if val else None,
        journal,
        lambda name, scores: around.group.first(partial(write_examples, name, scores)),
    )
