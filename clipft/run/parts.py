"""How each part of a `Trainer` is built."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from clipft.checkpoint.format import AVERAGE, OPTIMIZER, TOKEN_ROWS, WEIGHTS, Checkpoint, Stateful
from clipft.config.schema import Config
from clipft.data.stream.loader import Loader
from clipft.losses.objective import Objective
from clipft.memory.dry_step import confirm_plan
from clipft.memory.forecast import texts_per_pair, update_sizes
from clipft.memory.launch_plan import MemoryPlan
from clipft.memory.limits import held_to_forecast
from clipft.memory.watchdog import Watchdog
from clipft.memory.workload import Plan, Workload
from clipft.models import build
from clipft.models.encoder import Chunk, Encoder
from clipft.models.stored import StoredModel
from clipft.models.tuning import cast_frozen_to_bf16, frozen_table
from clipft.models.weights import MappedTable
from clipft.optim.averaging import MovingAverage
from clipft.optim.offload import open_store
from clipft.optim.optimizer import Optimizer
from clipft.parallel.group import Group
from clipft.parallel.strategies import Strategy
from clipft.run.pace import keep_compiled_code
from clipft.training.chunks import Chunker
from clipft.training.prepare import Preparer, Table
from clipft.training.replay import ReplayedStep
from clipft.training.step import TrainStep
from clipft.util import allocator
from clipft.util.host import cache_root


def build_encoder(
    config: Config,
    stored: StoredModel,
    checkpoint: Checkpoint | None,
    memory: MemoryPlan,
    strategy: Strategy,
    stack: ExitStack,
) -> Encoder:
    """The transforms in the one order that works, with the weights that no checkpoint holds."""
    with strategy.group.together():
        base = {name: lazy for name, lazy in stored.unmerged().items() if name not in (stored.tuned or {})}
    log_scale = checkpoint.state.initial_log_scale if checkpoint else base["logit_scale"].read().item()
    encoder, plan = build.tuned_skeleton(config, stored.source, strategy.device, log_scale), memory.plan
    build.keep_to_used_rows(config, encoder, memory.measured.used_tokens, checkpoint)
    encoder.recompute(plan.recompute_image_blocks, plan.recompute_text_blocks)
    if plan.frozen_bf16:
        cast_frozen_to_bf16(encoder)
    if memory.work.mapped_weights(plan) and (table := frozen_table(encoder)):
        encoder.mapped_table = MappedTable(table, encoder.weights.slots[table][0], _offload_dir(config))
    strategy.shard(encoder, [block for tower in encoder.towers.values() for block in tower.layers.blocks])
    # What a checkpoint holds must be at hand, and so must what DDP sends to the other ranks.
    deferrable = _left_out(config, checkpoint, stored, encoder) if strategy.group.world == 1 else ()
    stack.callback(encoder.close)
    build.attach_feature_caches(config, encoder, stored, memory.work.cached_towers, deferrable)
    encoder.load(base, strategy.place)
    return encoder.train()


def build_optimizer(
    config: Config, encoder: Encoder, memory: MemoryPlan, strategy: Strategy, stack: ExitStack
) -> Optimizer:
    allocator.trim()  # what loading left behind
    store = partial(open_store, memory.plan.offload, _offload_dir(config), strategy.device)
    with strategy.group.together():
        sizes, has_trials = update_sizes(memory.work, memory.plan), memory.work.is_replayed(memory.plan)
        optimizer = Optimizer(config.optim, encoder, strategy, store, *sizes, has_trials)
        stack.callback(optimizer.store.close)
    return optimizer


def _offload_dir(config: Config) -> Path:
    return Path(config.memory.offload_dir or cache_root(config.cache.dir)).expanduser()


def restored(
    config: Config,
    checkpoint: Checkpoint | None,
    stored: StoredModel,
    optimizer: Optimizer,
    average: MovingAverage | None,
) -> dict[str, Stateful]:
    """Everything that has state, under its name in a checkpoint. Saving and restoring walk this mapping."""
    encoder = optimizer.encoder
    left_out = _left_out(config, checkpoint, stored, encoder)
    stateful: dict[str, Stateful] = {
        WEIGHTS: build.TrainedWeights(encoder, optimizer.strategy, left_out),
        OPTIMIZER: optimizer,
        "updates": optimizer.updates,
        "scaler": optimizer.scaler,
    }
    if average:
        stateful[AVERAGE] = average
    if encoder.token_rows:
        stateful[TOKEN_ROWS] = encoder.token_rows
    if checkpoint:
        checkpoint.restore(stateful)
    allocator.trim()
    return stateful


def _left_out(
    config: Config, checkpoint: Checkpoint | None, stored: StoredModel, encoder: Encoder
) -> set[str]:
    """Of the run's checkpoints."""
    leaves_out = checkpoint.state.leaves_out_frozen if checkpoint else stored.source.has_stored_base
    return set(build.left_to_the_base(config, encoder) if leaves_out else ())


def confirmed_plan(config: Config, optimizer: Optimizer, memory: MemoryPlan, watchdog: Watchdog) -> Plan:
    """A new plan is tried in a dry step, which can make its chunk smaller."""
    plan, work, group, device = memory.plan, memory.work, optimizer.strategy.group, optimizer.strategy.device
    if config.memory.auto and work.can_chunk and not (memory.is_inherited or work.is_sharded):
        with group.together():
            # The dry step holds ballast in place of the graph's inputs and the resident set.
            bare = replace(work, is_eager_because="it is a dry step", keepable={})
            alone = build_step(config, optimizer, None, bare, plan, Strategy(Group(), device))
            plan = confirm_plan(plan, alone, memory.planner, memory.measured.captions, watchdog)
        plan = replace(plan, chunk_size=min(group.gather(plan.chunk_size)))
    return plan


def build_step(
    config: Config,
    optimizer: Optimizer,
    average: MovingAverage | None,
    work: Workload,
    plan: Plan,
    strategy: Strategy,
    compiles: bool = False,
) -> TrainStep:
    encoder, loss = optimizer.encoder, config.loss
    chunker = Chunker(
        plan.chunk_size,
        work.can_chunk,
        plan.text_limit,
        encoder.text.activation_cost,
        config.seed,
        strategy,
        texts_per_pair(work),
    )
    home, is_replayed = (
        strategy.device if plan.resident == "device" else torch.device("cpu"),
        work.is_replayed(plan),
    )
    tables = {side: Table(count, home) for side, (count, _) in work.tables(plan).items()}
    padding = work.padding if is_replayed else None
    preparer = Preparer(encoder, chunker, Chunk.blank(work.inputs), padding, tables, work.features(plan))
    kind = build.loss_kind(config, encoder)
    objective = Objective(
        kind,
        plan.loss_tile,
        loss.contrastive_weight,
        loss.caption_weight,
        loss.matryoshka,
        0.0 if loss.temperature else loss.smoothing,
        loss.temperature,
    )
    if compiles:
        keep_compiled_code(config)
    parts = encoder, strategy.wrap(encoder), strategy, preparer, objective, optimizer, average
    if is_replayed:
        return ReplayedStep(*parts, is_required=work.needs_graph, compiles=compiles)
    encoder.compile_blocks(
        "dynamic" if compiles else None
    )  # without padding, lengths change with every batch
    return TrainStep(*parts)


def open_loader(memory: MemoryPlan, plan: Plan, group: Group, stack: ExitStack) -> Loader:
    loader = Loader(
        memory.work.inputs.remembering() if memory.work.tables(plan) else memory.work.inputs,
        plan.workers,
        plan.prefetch,
        group.rank,
        group.world,
        tokenizer_worker=plan.tokenizer_worker,
    )
    stack.enter_context(loader)
    if memory.work.device == "cpu":
        stack.enter_context(held_to_forecast(memory.work, plan, memory.planner.limits))
    return loader
