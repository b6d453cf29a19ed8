"""The feature store. Every embedding outside a training step comes from here."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from clipft.data.batch import EvalBatch, Skip
from clipft.data.sample import Sample
from clipft.data.stream.loader import Loader
from clipft.data.stream.order import Dataset
from clipft.errors import DataError, DoesNotFitError
from clipft.models.encoder import Chunk, Encoder
from clipft.models.feature_cache import FeatureCache
from clipft.models.precision import cuda_arithmetic
from clipft.parallel.group import Group
from clipft.reporting import console
from clipft.util.devices import unless_out_of_memory
from clipft.util.preprocessing import LazyImages

_TOKENIZE_AT_ONCE, _NAMED_SKIPS = 1024, 10

Embed = Callable[[str, Any], np.ndarray]
"""A side, `image` or `text`, and a batch of uint8 pictures or of tokens, to unit rows."""
B = TypeVar("B", "Embedded", EvalBatch)


class Embedded(NamedTuple):
    """Pictures, with a row of `embeddings` for each."""

    samples: list[Sample]
    ids: list[int]
    embeddings: np.ndarray
    skipped: list[Skip]


@dataclass(frozen=True)
class FeatureStore:
    """One model's embeddings. The ranks share the work, and each gets all of the result."""

    embed: Embed
    loader: Loader
    batch_size: int  # for each rank
    device: torch.device
    is_cached: Callable[[int], bool] | None = None  # such a picture is not even read
    group: Group = field(default_factory=Group)
    is_sharded: bool = False
    between_batches: Callable[[], None] = lambda: None  # may raise, on every rank together, to abandon it
    logit_scale: float = 100.0  # the model's own, which is CLIP's for most

    def kept_in(self, cache: FeatureCache) -> "FeatureStore":
        """For weights that no longer change: a picture is then embedded once, by whichever command."""

        def compute(images: LazyImages) -> Sequence[torch.Tensor]:
            return torch.from_numpy(self.embed("image", np.asarray(images))).split(1)

        def embed(side: str, inputs: Any) -> np.ndarray:
            if not isinstance(inputs, LazyImages):
                return self.embed(side, inputs)
            return cache.rows(inputs, compute, torch.device("cpu"), at_once=None).numpy()

        return replace(self, embed=embed, is_cached=cache.holds)

    def image_batches(self, dataset: Dataset, doing: str = "Embedding") -> Iterator[Embedded]:
        """In stored order, so that a set of any size can be streamed."""
        blank = np.zeros((1, *self.loader.preprocessing.image.size, 3), np.uint8)
        batches = self.loader.eval_batches(dataset, self.batch_size * self.group.world, self.is_cached)
        with contextlib.closing(batches), console.progress(doing, dataset.size) as advance:
            while True:
                with self.group.together():
                    batch = next(batches, None)
                if not batch:
                    return
                # Under FSDP a rank with nothing to encode must still take part.
                rows = self._embed("image", batch.images if batch.samples else blank)[: len(batch.samples)]
                own = Embedded(batch.samples, batch.image_ids.tolist(), rows, batch.skipped)
                for part in self.group.gather(own):
                    advance(len(part.samples) + len(part.skipped))
                    yield part

    def images(self, dataset: Dataset, doing: str = "Embedding") -> Embedded:
        """The whole set as one matrix."""
        samples, ids, rows, skipped = zip(*self.image_batches(dataset, doing), strict=True)
        return Embedded(_joined(samples), _joined(ids), np.concatenate(rows), _joined(skipped))

    def fill(self, dataset: Dataset) -> None:
        """Put the set's pictures and captions into the cache of a model's frozen layers."""
        captions = (
            text
            for each in self.image_batches(dataset, "Encoding")
            for sample in each.samples
            for text in sample.captions
        )
        self.texts(list(dict.fromkeys(captions)))

    def texts(self, texts: Sequence[str]) -> tuple[np.ndarray, list[int]]:
        """One embedding for each text that the model can tell from the others, and each text's row."""
        distinct: dict[bytes, int] = {}
        places = [
            distinct.setdefault(tokens.astype(np.int32).tobytes(), len(distinct))
            for start in range(0, len(texts), _TOKENIZE_AT_ONCE)
            for tokens in self.loader.preprocessing.tokenize(texts[start : start + _TOKENIZE_AT_ONCE])
        ]
        everything, parts = list(distinct), []
        for start in range(0, len(everything), self.batch_size * self.group.world):
            first = start + self.group.rank * self.batch_size
            own = everything[first : first + self.batch_size]
            tokens = np.array([np.frombuffer(row, np.int32) for row in own or everything[:1]], np.int64)
            parts += self.group.gather(self._embed("text", tokens)[: len(own)])
        return np.concatenate(parts or [np.zeros((0, 0), np.float32)]), places

    def _embed(self, side: str, inputs: Any) -> np.ndarray:
        self.between_batches()
        # Sharded ranks wait for each other inside the forward pass, so one cannot stop to tell the others.
        with contextlib.nullcontext() if self.is_sharded else self.group.together():
            return self.embed(side, inputs)


def embedding_with(encoder: Encoder, *, can_split: bool = True) -> Embed:
    """If memory runs out, a batch is embedded in halves."""

    def embed(side: str, inputs: Any) -> np.ndarray:
        chunk = Chunk(images=inputs) if side == "image" else Chunk(tokens=inputs)
        with torch.no_grad(), cuda_arithmetic(tf32=False):
            out = unless_out_of_memory(lambda: encoder(chunk), encoder.device)
        if out is not None:
            return out.embeddings[side].cpu().numpy()
        if len(inputs) == 1 or not can_split:
            raise DoesNotFitError(
                "Memory ran out in the model. State what is really free with memory.budget."
            )
        half = len(inputs) // 2
        return np.concatenate([embed(side, inputs[:half]), embed(side, inputs[half:])])

    return embed


def readable(batches: Iterable[B]) -> Iterator[B]:
    """The batches that hold a picture. Those that could not be read are named."""
    kept = skipped = 0
    for batch in batches:
        for skip in batch.skipped[: max(0, _NAMED_SKIPS - skipped)]:
            console.warn(f"Left out {skip.key}: {skip.reason}")
        kept, skipped = kept + len(batch.samples), skipped + len(batch.skipped)
        if batch.samples:
            yield batch
    if not kept:
        raise DataError("None of the images could be read. Name an image file or a folder of images.")
    if skipped > _NAMED_SKIPS:
        console.warn(f"Left out {skipped:,} images in all.")


def _joined(lists: Iterable[list[Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(lists))
