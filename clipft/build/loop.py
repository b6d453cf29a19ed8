"""Put the loop together around a learner."""

import contextlib
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from clipft.build.scoring import build_evaluator
from clipft.checkpoint.run_folder import RunFolder
from clipft.checkpoint.saver import Saver
from clipft.checkpoint.state import RunState
from clipft.data.batch import Position
from clipft.data.datasets import Dataset, Datasets
from clipft.data.pipeline import Loader
from clipft.data.skips import check_skipped
from clipft.evaluation.examples import with_thumbnails
from clipft.evaluation.scores import Scores
from clipft.files import read_json, write_json, writing
from clipft.memory.forecast import checkpoint_parts, scoring_batch
from clipft.memory.watch import Watchdog
from clipft.memory.workload import Plan, Workload
from clipft.models.source import ModelSource
from clipft.parallel.group import Group
from clipft.reporting.journal import Journal
from clipft.reporting.report import EXAMPLES
from clipft.schema import Config
from clipft.signals import StopSignals
from clipft.training.feed import SharedBatch, feed
from clipft.training.health import Health
from clipft.training.keeper import Keeper
from clipft.training.learner import Learner
from clipft.training.loop import Loop
from clipft.training.schedule import Schedule
from clipft.training.scoreboard import Scoreboard
from clipft.training.step_log import StepLog
from clipft.training.stops import Stops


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
    config, state, plan, group, learner = ready.config, ready.state, ready.plan, around.group, ready.learner
    encoder, lr = learner.step.encoder, config.optim.lr or 0.0
    loader = around.stack.enter_context(
        Loader(ready.work.inputs, plan.workers, plan.prefetch, group.rank, group.world)
    )
    batches = loader.batches(
        ready.datasets.train,
        batch_size=config.train.batch_size,
        seed=config.seed,
        start=Position(state.epoch, state.sample),
        augment=bool(config.data.augment),
    )
    around.stack.callback(batches.close)
    deadline = config.train.max_time and around.started + config.train.max_time
    stops = Stops(
        around.signals,
        around.watchdog,
        loader.shed,
        group,
        deadline,
        sum(checkpoint_parts(ready.work).values()),
    )
    log = StepLog(
        config.log, state.total_steps, journal, Health(lr, state.precision == "fp16"), encoder.device
    )
    saver = Saver(around.run, config.checkpoint.keep, _held_copy(ready.source), group, ready.work.is_sharded)
    around.stack.callback(saver.close)

    def record_chunk(size: int) -> None:
        state.plan["chunk_size"] = log.notes["chunk_size"] = size

    learner.on_smaller_chunk = record_chunk
    up_to_date = partial(bring_up_to_date, state, around.watchdog, around.started - state.seconds)
    around.stack.callback(up_to_date)
    return Loop(
        state=state,
        batches=feed(batches, encoder, group, partial(_record_skips, ready, journal)),
        schedule=Schedule(lr, state.warmup_steps, state.total_steps, config.optim.schedule == "cosine"),
        learner=learner,
        keeper=Keeper(config.checkpoint, state, learner, saver, plan.background_save, up_to_date),
        scoreboard=_scoreboard(ready, around, journal, loader, stops),
        stops=stops,
        log=log,
        on_first_step=lambda: group.first(partial(around.run.note, has_trained=True)),
    )


def bring_up_to_date(state: RunState, watchdog: Watchdog, clock_start: float) -> None:
    state.seconds = time.time() - clock_start
    state.host_peak_bytes, state.device_peak_bytes = watchdog.peak, watchdog.device_peak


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
    skipped, seen = (
        ready.state.skipped + len(batch.skipped),
        ready.state.seen + len(batch.skipped) + batch.size,
    )
    check_skipped(skipped, seen, ready.datasets.train.size, ready.config.data.max_skipped, batch.skipped)


def _scoreboard(
    ready: Prepared, around: Surroundings, journal: Journal, loader: Loader, stops: Stops
) -> Scoreboard:
    val, path = ready.datasets.val, around.run.path / EXAMPLES
    evaluator = build_evaluator(ready.config, loader, scoring_batch(ready.work, ready.plan))
    evaluator.group, evaluator.on_skips, evaluator.between_batches = around.group, journal.skips, stops.check
    evaluator.is_sharded = ready.work.is_sharded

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
