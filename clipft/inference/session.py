"""What scoring and embedding need, from a config."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from clipft.checkpoint.format import Checkpoint
from clipft.config.schema import Config, DataConfig
from clipft.data.datasets import open_dataset
from clipft.data.loading.loader import Loader
from clipft.data.order.dataset import Dataset
from clipft.errors import DoesNotFitError
from clipft.inference.evaluator import Evaluator
from clipft.memory.forecast import CUDA_CONTEXT_BYTES, FIRST_STEP_BYTES, scoring_bytes
from clipft.memory.limits import read_limits
from clipft.memory.planner import HEADROOM
from clipft.memory.profile import profile
from clipft.memory.workers import choose_workers
from clipft.models import build as model
from clipft.models.encoder import Encoder
from clipft.models.precision import Precision, choose_precision, cuda_arithmetic
from clipft.models.source import ModelSource
from clipft.models.stored import StoredModel
from clipft.util import allocator
from clipft.util.devices import choose_device, explaining_out_of_memory, is_gpu
from clipft.util.host import tree_memory
from clipft.util.units import format_bytes

_UNSTATED_SIZE = 10_000


def build_evaluator(config: Config, loader: Loader, batch_size: int, **surroundings: Any) -> Evaluator:
    stated = [prompt for entry in config.eval.templates for prompt in _prompts(entry)]
    own, general = stated or [config.data.template], stated or [DataConfig().template]
    return Evaluator(
        loader, batch_size, own, general, config.loss.matryoshka, config.data.max_skipped, **surroundings
    )


def open_general(config: Config) -> Dataset | None:
    """The `data` keys describe the user's own data, so all is detected here."""
    return open_dataset(config.eval.general, DataConfig(), config.cache) if config.eval.general else None


def scored_samples(*datasets: Dataset | None) -> int:
    """The most that are scored at once."""
    return max((dataset.size or _UNSTATED_SIZE for dataset in datasets if dataset), default=0)


@dataclass(frozen=True)
class Inference:
    """A stored model, with a batch size and a loader that keep it inside the budget."""

    stored: StoredModel
    device: torch.device
    precision: Precision
    batch_size: int
    loader: Loader

    def encoder(self, alpha: float = 1.0) -> Encoder:
        allocator.give_back()  # an earlier blend
        return self.stored.encoder(self.device, self.precision, alpha)


@contextlib.contextmanager
def open_inference(config: Config, checkpoint: Checkpoint | None, scored: int = 0) -> Iterator[Inference]:
    """`scored` counts the samples whose embeddings will be kept and ranked."""
    device, stored = choose_device(config.device), model.stored_model(config, checkpoint)
    size, loader = _fitting(config, stored.source, device, scored)
    precision = (
        Precision() if config.precision.dtype == "auto" else choose_precision(config.precision, device)
    )
    try:
        with loader, cuda_arithmetic(tf32=False), explaining_out_of_memory("in the model"):
            yield Inference(stored, device, precision, size, loader)
    finally:
        allocator.give_back()


def _fitting(config: Config, source: ModelSource, device: torch.device, scored: int) -> tuple[int, Loader]:
    """The batch size and the loader that the limits have room for."""
    inputs, skeleton = source.preprocessing, model.skeleton(config, source)
    weights = sum(parameter.nbytes for parameter in skeleton.parameters())
    measured = profile(skeleton, inputs)
    limits, on_gpu = read_limits(config.memory, device, shares_machine=False), is_gpu(device)
    host_room = HEADROOM * limits.host - sum(tree_memory()) - FIRST_STEP_BYTES
    room = HEADROOM * limits.device - CUDA_CONTEXT_BYTES if limits.device else host_room
    room -= weights + scoring_bytes(scored, measured.embedding_size, measured.forward_bytes)
    if room < 0:
        raise DoesNotFitError(
            f"Running this model, whose weights take {format_bytes(weights)}, needs {format_bytes(-room)} "
            "more than the limit allows.\n"
            f"Raise memory.{'budget, or use device=cpu' if on_gpu else 'host_budget'}."
        )
    size = config.memory.chunk_size or min(256 if on_gpu else 16, 1 + int(room / 2 / measured.forward_bytes))
    spare = int(host_room if on_gpu else room / 4)
    workers, prefetch = choose_workers(
        config.data, inputs.image, batch_size=size, room=spare, on_accelerator=on_gpu
    )
    return size, Loader(inputs, workers, prefetch)


def _prompts(entry: str) -> list[str]:
    if entry != "imagenet":
        return [entry]
    from open_clip import OPENAI_IMAGENET_TEMPLATES

    return [template("{}") for template in OPENAI_IMAGENET_TEMPLATES]
