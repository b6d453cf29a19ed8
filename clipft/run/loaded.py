"""A model that stays loaded, and the runs that borrow it one after another."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Self

from clipft.config.convert import replaced
from clipft.config.recipes import heads_alone
from clipft.config.saved import to_saved
from clipft.config.schema import Config
from clipft.data.datasets import Datasets
from clipft.errors import Interrupted
from clipft.reporting import console
from clipft.run.data import open_data
from clipft.run.folder import describe
from clipft.run.launch import Launch
from clipft.run.result import Result, conclude
from clipft.run.trainer import FittedHeads, Trainer
from clipft.util import allocator
from clipft.util.devices import explaining_out_of_memory, release_cached_memory
from clipft.util.signals import StopSignals

# Runs that differ only in these train the same weights with the same step.
_FREE_KEYS = (
    *("train.steps", "train.epochs", "train.min_steps", "train.blend", "tune.head_steps", "optim.head_lr"),
    *("optim.lr", "optim.warmup", "optim.min_warmup_steps", "optim.schedule"),
    *("data.max_pictures", "data.max_skipped", "data.reserve"),
)


class LoadedModel:
    """It keeps its decoders, its memory plan, and the pictures or features that are on the device."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._trainer: Trainer | None = None
        self._built_for: tuple[Config, int | None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        """The memory is given back at once."""
        self._built_for = self._trainer = None
        try:
            self._stack.__exit__(*error)
        finally:
            self._stack = ExitStack()

    @property
    def trainer(self) -> Trainer:
        """The one that was lent last."""
        assert self._trainer
        return self._trainer

    def lend(self, launch: Launch, data: Datasets, heads: FittedHeads | None = None) -> Trainer:
        """At its first step. The model is loaded anew if other weights are to train, or on more data."""
        kind, size = replaced(launch.config, dict.fromkeys(_FREE_KEYS)), data.train.size
        if self._built_for and not launch.checkpoint:
            built, room = self._built_for
            if kind == built and (room is None or (size is not None and size <= room)):
                self.trainer.restart(launch, data, heads)
                return self.trainer
        self.unload()
        self._stack.callback(release_cached_memory, launch.device)
        self._stack.callback(allocator.release_memory)
        with explaining_out_of_memory("while the model was loading"):
            self._trainer = Trainer(launch, data, self._stack, heads)
        self._built_for = kind, size
        return self._trainer

    def unload(self) -> None:
        self.__exit__(None, None, None)


def train(launch: Launch) -> dict[str, Any]:
    """All that `clipft train` does on one rank. Returns what `summary.json` holds."""
    data = open_data(launch)
    launch = replace(launch, config=data.applied_to(launch.config))
    if (size := data.train.size) and size < launch.config.train.batch_size:
        console.warn(f"There are only {size} samples, fewer than train.batch_size: each step takes them all.")
    return conclude(launch, run_training(launch, data, LoadedModel()))


def run_training(
    launch: Launch,
    data: Datasets,
    model: LoadedModel,
    steer: Callable[[Trainer], None] = lambda trainer: None,
    heads: FittedHeads | None = None,
) -> Result:
    """It unloads the model. `steer` is called between steps, and `heads` are what `fit_heads` gave."""
    with model:
        if launch.config.tune.head_steps and not (heads or launch.checkpoint):
            # The heads take a while, and `resume` must then know what to start again.
            launch.group.first(partial(describe, launch.folder, *to_saved(launch.config), data))
            heads = fit_heads(launch, data, model, scores_base=True)
        return model.lend(launch, data, heads).train(steer)


def fit_heads(launch: Launch, data: Datasets, model: LoadedModel, scores_base: bool = False) -> FittedHeads:
    """The first phase of a run with `tune.head_steps`. It saves nothing, so no deadline cuts it short."""
    console.say(f"Training the heads alone for {launch.config.tune.head_steps:,} steps first.")
    with StopSignals() as signals:
        alone = replace(launch, config=heads_alone(launch.config), origin=None, deadline=None)
        trainer = model.lend(alone, data)
        stops = trainer.stop_conditions(signals)
        base_scores = trainer.score(stops.check) if scores_base and data.val else None
        with console.quiet():
            trainer.rehearse(stops)
        heads = FittedHeads(trainer.trained_weights(), base_scores)
        with launch.group.together():
            if signals.received:
                raise Interrupted(signals.received)
    return heads
