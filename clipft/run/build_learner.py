"""Load the model under a plan, and put together the step and the updater."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from clipft.checkpoint.format import OPTIMIZER, Checkpoint
from clipft.checkpoint.state import RunState
from clipft.config.schema import Config
from clipft.losses.objective import Objective
from clipft.memory.forecast import update_sizes
from clipft.memory.workload import Plan, Workload
from clipft.models import build as model
from clipft.models.encoder import Chunk, Encoder
from clipft.models.precision import choose_precision, fast_dtypes
from clipft.models.stored import StoredModel
from clipft.models.tuning import narrow_frozen_matrices
from clipft.models.weights import digest_of_weights
from clipft.optim.algorithms import choose_rule
from clipft.optim.optimizer import Updater
from clipft.optim.scaler import LossScaler
from clipft.optim.stores import DeviceStore, DiskStore, HostStore, Store
from clipft.parallel.group import Group
from clipft.parallel.strategies import Strategy
from clipft.reporting import console
from clipft.training.chunks import Chunker
from clipft.training.learner import Learner
from clipft.training.step import Step
from clipft.util.host import cache_root


def load_encoder(
    config: Config,
    encoder: Encoder,
    stored: StoredModel,
    work: Workload,
    plan: Plan,
    strategy: Strategy,
    state: RunState,
) -> None:
    """The model's transforms, in the one order that works."""
    precision = choose_precision(config.precision, strategy.device)
    if not precision.is_fast:
        fast = fast_dtypes(strategy.device)[0]
        console.warn(
            f"This hardware runs {precision.name} slowly. Use precision={fast}, as precision=auto does."
        )
    weights = strategy.group.each(stored.unmerged)
    if stored.tuned is None:
        state.frozen_digest = digest_of_weights(weights, encoder.weights.frozen())
        state.leaves_out_frozen = stored.source.has_stored_base
        state.initial_log_scale = weights["logit_scale"].read().item()
    encoder.initial_log_scale = state.initial_log_scale
    encoder.run_on(strategy.device, precision)
    encoder.recompute(plan.recompute_image_blocks, plan.recompute_text_blocks)
    if plan.frozen_bf16:
        narrow_frozen_matrices(encoder)
    for tower in encoder.towers.values() if config.train.compile else ():
        tower.compile()
    strategy.shard(encoder, [block for tower in encoder.towers.values() for block in tower.layers.blocks])
    encoder.load(weights, strategy.place)
    model.attach_feature_caches(config, encoder, stored.source, state.frozen_digest, work.cached_towers)
    encoder.train()


def build_learner(
    config: Config,
    encoder: Encoder,
    work: Workload,
    plan: Plan,
    strategy: Strategy,
    stack: contextlib.ExitStack,
) -> Learner:
    """Its step runs on this rank alone until `join_ranks`."""
    inputs, scaler = work.inputs, LossScaler(encoder.precision.name == "fp16", strategy.device)
    filler = Chunk(
        np.zeros((1, *inputs.image.size, 3), np.uint8), inputs.tokenize(["a"]), np.zeros(1, np.uint64)
    )
    step = Step(
        encoder=encoder,
        forward=encoder,
        strategy=Strategy(Group(), strategy.device),
        chunker=Chunker(plan.chunk_size, plan.text_limit, encoder.text.load, filler, config.seed),
        objective=Objective(
            model.loss_kind(config, encoder),
            plan.loss_tile,
            config.loss.contrastive_weight,
            config.loss.caption_weight,
            config.loss.matryoshka,
        ),
        scaler=scaler,
    )
    rule = choose_rule(config.optim)
    rule.load_library()
    open_store = partial(_open_store, config, plan, strategy.device)
    updater = Updater(encoder, config.optim, rule, open_store, *update_sizes(work, plan), scaler, strategy)
    stack.callback(updater.store.close)
    stack.callback(encoder.close)
    return Learner(step, updater, work.can_chunk)


def restore(learner: Learner, checkpoint: Checkpoint) -> None:
    learner.updater.restore(checkpoint.tensors(OPTIMIZER), checkpoint.state.updates)
    learner.updater.scaler.restore(checkpoint.state.scaler)


def join_ranks(learner: Learner) -> None:
    strategy, step = learner.updater.strategy, learner.step
    step.chunker.size = min(strategy.group.gather(step.chunker.size))
    learner.step = replace(step, forward=strategy.wrap(step.encoder), strategy=strategy)


def _open_store(config: Config, plan: Plan, device: torch.device, sizes: Sequence[int]) -> Store:
    if plan.offload == "disk":
        folder = Path(config.memory.offload_dir or cache_root(config.cache.dir)).expanduser()
        return DiskStore(sizes, device, folder)
    return (HostStore if plan.offload == "host" else DeviceStore)(sizes, device)
