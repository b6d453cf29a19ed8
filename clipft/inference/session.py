"""Open a stored model for scoring, embedding or captioning."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from clipft.checkpoint.format import Checkpoint
from clipft.config.schema import Config, DataConfig
from clipft.data.loading.loader import Loader
from clipft.inference.evaluator import Evaluator
from clipft.memory.inference import plan_inference
from clipft.models import build
from clipft.models.encoder import Encoder
from clipft.models.precision import Precision, choose_precision, cuda_arithmetic
from clipft.models.stored import StoredModel
from clipft.util import allocator
from clipft.util.devices import choose_device, explaining_out_of_memory


def templates_of(config: Config) -> list[str]:
    return [prompt for entry in config.eval.templates for prompt in _prompts(entry)] or [config.data.template]


def build_evaluator(config: Config, loader: Loader, batch_size: int, **surroundings: Any) -> Evaluator:
    own = templates_of(config)
    general = own if config.eval.templates else [DataConfig().template]
    return Evaluator(
        loader, batch_size, own, general, config.loss.matryoshka, config.data.max_skipped, **surroundings
    )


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
    device, stored = choose_device(config.device), build.stored_model(config, checkpoint)
    size, workers, prefetch = plan_inference(config, stored.source, device, scored)
    loader = Loader(stored.source.preprocessing, workers, prefetch)
    precision = (
        Precision() if config.precision.dtype == "auto" else choose_precision(config.precision, device)
    )
    try:
        with loader, cuda_arithmetic(tf32=False), explaining_out_of_memory("in the model"):
            yield Inference(stored, device, precision, size, loader)
    finally:
        allocator.give_back()


def _prompts(entry: str) -> list[str]:
    if entry != "imagenet":
        return [entry]
    from open_clip import OPENAI_IMAGENET_TEMPLATES

    return [template("{}") for template in OPENAI_IMAGENET_TEMPLATES]
