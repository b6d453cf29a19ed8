"""From a request and its data to a step that is ready to run. Nothing is written."""

import contextlib
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import torch

from clipft.checkpoint.format import AVERAGE, OPTIMIZER, TOKEN_ROWS, WEIGHTS
from clipft.checkpoint.state import RunState, Stateful
from clipft.config.schema import Config, LossConfig
from clipft.data.batch import Position
from clipft.data.datasets import Datasets
from clipft.data.loading.loader import Loader
from clipft.data.skips import check_skipped
from clipft.errors import ConfigError
from clipft.losses.objective import Objective
from clipft.memory.dry_step import confirm_plan
from clipft.memory.forecast import texts_per_pair, update_sizes
from clipft.memory.measure import Measurements, measure
from clipft.memory.planning import inherited_plan, new_plan
from clipft.memory.trimmer import held_to_forecast
from clipft.memory.watch import Watchdog
from clipft.memory.workload import Plan, Workload
from clipft.models import build
from clipft.models.coca import CocaEncoder
from clipft.models.encoder import Chunk, Encoder
from clipft.models.precision import choose_precision
from clipft.models.stored import StoredModel
from clipft.models.tuning import narrow_frozen_matrices
from clipft.models.weights import digest_of_weights
from clipft.optim.averaging import MovingAverage, handed_back
from clipft.optim.optimizer import Optimizer
from clipft.optim.schedule import Schedule
from clipft.optim.stores import open_store
from clipft.parallel.group import Group
from clipft.parallel.strategies import Strategy, choose_strategy
from clipft.reporting.journal import Journal
from clipft.run import messages
from clipft.run.request import Request
from clipft.run.state import starting_state
from clipft.training.chunks import Chunker
from clipft.training.feed import GlobalBatch, feed
from clipft.training.negatives import Negatives
from clipft.training.step import TrainStep
from clipft.training.suspects import Suspects
from clipft.util import allocator
from clipft.util.host import cache_root


@dataclass(frozen=True)
class Prepared:
    """A run that is ready for its first step, and has written nothing yet."""

    state: RunState
    datasets: Datasets
    measured: Measurements
    work: Workload
    plan: Plan
    step: TrainStep
    stored: StoredModel
    suspects: Suspects
    stateful: dict[str, Stateful]

    def handing_back(self, blend: float) -> contextlib.AbstractContextManager[None]:
        base = self.stored.base() if blend != 1 else {}
        return handed_back(self.step.encoder, self.step.strategy, self.step.average, base, blend)


def prepare(
    request: Request,
    datasets: Datasets,
    group: Group,
    device: torch.device,
    watchdog: Watchdog,
    stack: ExitStack,
) -> Prepared:
    """Everything that can refuse a run, the cheapest first."""
    config = request.config
    with group.together():
        state = starting_state(request, datasets, choose_precision(config.precision, device).name)
        stored = build.stored_model(config, request.checkpoint)
        encoder = build.tuned_skeleton(config, stored.source)
        if not request.checkpoint:
            _refuse_idle_losses(config, encoder, datasets.train.size)
        measured = measure(config, stored.source, datasets, device, group.job)
        build.keep_to_used_rows(config, encoder, measured.used_tokens, request.checkpoint)
        planner = measured.planner(config, encoder)

    work, planned_for = planner.work, f"{group.world} x {device.type}"
    inherited = group.first(partial(inherited_plan, config, request.origin, planner, planned_for))
    plan = inherited or new_plan(config, measured, planner, group)

    strategy = choose_strategy(config.parallel.strategy, group, device)
    state = load_encoder(config, encoder, stored, work, plan, strategy, state)
    with group.together():
        optimizer = build_optimizer(config, encoder, work, plan, strategy, stack)
    average = MovingAverage(config.train.ema, encoder, strategy) if config.train.ema else None
    suspects, left_out = (
        Suspects(),
        build.left_to_the_base(config, encoder) if state.leaves_out_frozen else (),
    )
    stateful: dict[str, Stateful] = {
        WEIGHTS: build.TrainedWeights(encoder, strategy, set(left_out)),
        OPTIMIZER: optimizer,
        "updates": optimizer.updates,
        "scaler": optimizer.scaler,
        "suspects": suspects,
        **({AVERAGE: average} if average else {}),
        **({TOKEN_ROWS: encoder.token_rows} if encoder.token_rows else {}),
    }
    if request.checkpoint:
        request.checkpoint.restore(stateful)
    allocator.trim()

    if config.memory.auto and work.can_chunk and not (inherited or strategy.is_sharded):
        with group.together():
            alone = build_step(config, encoder, optimizer, work, plan, Strategy(Group(), device))
            plan = confirm_plan(plan, alone, planner, measured.captions, watchdog)
        plan = replace(plan, chunk_size=min(group.gather(plan.chunk_size)))
    messages.describe_plan(config, planner, plan, device)
    step = replace(build_step(config, encoder, optimizer, work, plan, strategy), average=average)
    state = replace(state, plan=asdict(plan), planned_for=planned_for)
    return Prepared(state, datasets, measured, work, plan, step, stored, suspects, stateful)


def _refuse_idle_losses(config: Config, encoder: Encoder, samples: int | None) -> None:
    loss, has_decoder = config.loss, isinstance(encoder, CocaEncoder)
    has_rivals = (
        min(config.train.batch_size, samples or 2) > 1 or loss.extra_captions or config.data.negative_key
    )
    if (
        not (has_rivals or (has_decoder and loss.caption_weight))
        and build.loss_kind(config, encoder) == "softmax"
    ):
        raise ConfigError(
            "With one pair in a batch, the softmax loss has nothing to contrast it with, and is always 0.\n"
            "Use train.batch_size=2 or more, which is split to fit in memory, or loss.extra_captions=256."
        )
    if not has_decoder and loss.caption_weight not in (0, LossConfig().caption_weight):
        raise ConfigError(f"loss.caption_weight needs a CoCa model, and {config.model.name} is none.")


def load_encoder(
    config: Config,
    encoder: Encoder,
    stored: StoredModel,
    work: Workload,
    plan: Plan,
    strategy: Strategy,
    state: RunState,
) -> RunState:
    """Transform the skeleton in the one order that works, and load the weights that no checkpoint holds."""
    with strategy.group.together():
        base = {name: lazy for name, lazy in stored.unmerged().items() if name not in (stored.tuned or {})}
    if stored.tuned is None:
        state = replace(
            state,
            frozen_digest=digest_of_weights(base, build.left_to_the_base(config, encoder)),
            leaves_out_frozen=stored.source.has_stored_base,
            initial_log_scale=base["logit_scale"].read().item(),
        )
    encoder.initial_log_scale = state.initial_log_scale
    encoder.run_on(strategy.device, choose_precision(config.precision, strategy.device))
    encoder.recompute(plan.recompute_image_blocks, plan.recompute_text_blocks)
    if plan.frozen_bf16:
        narrow_frozen_matrices(encoder)
    for tower in encoder.towers.values() if config.train.compile else ():
        tower.compile()
    strategy.shard(encoder, [block for tower in encoder.towers.values() for block in tower.layers.blocks])
    encoder.load(base, strategy.place)
    build.attach_feature_caches(config, encoder, stored, work.cached_towers)
    encoder.train()
    return state


def build_optimizer(
    config: Config, encoder: Encoder, work: Workload, plan: Plan, strategy: Strategy, stack: ExitStack
) -> Optimizer:
    allocator.trim()  # what loading left behind
    offload_dir = Path(config.memory.offload_dir or cache_root(config.cache.dir)).expanduser()
    store = partial(open_store, plan.offload, offload_dir, strategy.device)
    optimizer = Optimizer(config.optim, encoder, strategy, store, *update_sizes(work, plan))
    stack.callback(optimizer.store.close)
    stack.callback(encoder.close)
    return optimizer


def build_step(
    config: Config, encoder: Encoder, optimizer: Optimizer, work: Workload, plan: Plan, strategy: Strategy
) -> TrainStep:
    loss, filler = config.loss, Chunk.blank(work.inputs)
    chunker = Chunker(
        plan.chunk_size,
        work.can_chunk,
        plan.text_limit,
        encoder.text.activation_cost,
        filler,
        config.seed,
        strategy,
        texts_per_pair(work),
    )
    kind = build.loss_kind(config, encoder)
    objective = Objective(kind, plan.loss_tile, loss.contrastive_weight, loss.caption_weight, loss.matryoshka)
    return TrainStep(encoder, strategy.wrap(encoder), strategy, chunker, objective, optimizer)


def schedule_of(config: Config, state: RunState) -> Schedule:
    decays = config.optim.schedule == "cosine"
    return Schedule(config.optim.lr or 0.0, state.warmup_steps, state.total_steps, decays)


def open_loader(ready: Prepared, stack: ExitStack) -> Loader:
    work, plan, group = ready.work, ready.plan, ready.step.strategy.group
    loader = Loader(
        work.inputs,
        plan.workers,
        plan.prefetch,
        group.rank,
        group.world,
        tokenizer_worker=plan.tokenizer_worker,
    )
    stack.enter_context(loader)
    if work.device == "cpu":
        stack.enter_context(held_to_forecast(work, plan, ready.measured.limits))
    return loader


def open_batches(
    config: Config, ready: Prepared, loader: Loader, journal: Journal
) -> contextlib.AbstractContextManager[Iterator[GlobalBatch]]:
    state, train, encoder = ready.state, ready.datasets.train, ready.step.encoder
    journal.skips(train.skipped)

    def record_skips(batch: GlobalBatch) -> None:
        journal.skips(batch.skipped)
        skipped, seen = state.skipped + len(batch.skipped), state.seen + len(batch.skipped) + batch.size
        if batch.skipped:  # those of data that has since been mended are no reason to stop
            check_skipped(skipped, seen, train.size, config.data.max_skipped, batch.skipped)

    batches = loader.batches(
        train,
        batch_size=config.train.batch_size,
        seed=config.seed,
        start=Position(state.epoch, state.sample),
        augment=bool(config.data.augment),
        cached=encoder.cached_images,
    )
    ahead = ready.work.has_own_memory and ready.plan.workers > 0
    group, bank = ready.step.strategy.group, ready.measured.bank
    count = ready.measured.extra_captions(config)
    negatives = Negatives(bank, count, ready.work.inputs, config.seed) if bank else None
    return contextlib.closing(feed(batches, encoder, group, record_skips, ahead=ahead, negatives=negatives))
