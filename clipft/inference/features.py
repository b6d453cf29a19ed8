"""The feature store. Every embedding outside a training step comes from here."""

import contextlib
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from PIL import Image

from clipft.config.schema import CacheConfig
from clipft.data.sample import Batch, Sample, Skip
from clipft.data.stream.loader import Loader
from clipft.data.stream.order import Dataset
from clipft.data.stream.transforms import evaluation_view
from clipft.errors import ConfigError, DataError, DoesNotFitError
from clipft.models.encoder import Chunk, Encoder
from clipft.models.feature_cache import FeatureCache
from clipft.models.precision import cuda_arithmetic
from clipft.parallel.group import Group
from clipft.reporting import console
from clipft.util import allocator
from clipft.util.devices import unless_out_of_memory
from clipft.util.preprocessing import LazyImages

_TOKENIZE_AT_ONCE, _NAMED_SKIPS = 1024, 10
_MOST_REMEMBERED = 50_000  # so that RAM does not grow with a stream
_PATTERN_ID = 1  # in the cache, where a picture's id is a digest

Embed = Callable[[str, Any], np.ndarray]
"""A side, `image` or `text`, and a batch of uint8 pictures or of tokens, to unit rows."""
B = TypeVar("B", "Embedded", Batch)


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
    identity: Callable[[], str] | None = None  # names its disk cache, if the weights no longer change
    in_fp32: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext

    @contextlib.contextmanager
    def working(self, config: CacheConfig | None = None) -> Iterator["FeatureStore"]:
        """With workers of its own. With a cache, a picture is embedded once, by whichever command."""

        def compute(images: LazyImages) -> Sequence[torch.Tensor]:
            return torch.from_numpy(self.embed("image", np.asarray(images))).split(1)

        def embed(side: str, inputs: Any) -> np.ndarray:
            if not isinstance(inputs, LazyImages):
                return self.embed(side, inputs)
            if not cache:
                return self.embed(side, np.asarray(inputs))
            return cache.rows(inputs, compute, torch.device("cpu"), at_once=None).numpy()

        cache = (
            FeatureCache(config, self.identity()) if config and config.features and self.identity else None
        )
        loader = Loader(self.loader.preprocessing, self.loader.workers, self.loader.prefetch)
        with loader, allocator.keeping_freed_blocks(), contextlib.ExitStack() as stack:
            if cache:
                stack.callback(cache.close)
            yield replace(self, embed=embed, loader=loader, is_cached=cache.holds if cache else None)

    def remembering(self, repeated: Container[int] | None = None) -> "FeatureStore":
        """It embeds a picture once, whatever the cache has room for. `repeated` are the only ids to keep."""
        known: dict[int, np.ndarray] = {}

        def embed(side: str, images: Any) -> np.ndarray:
            if not isinstance(images, LazyImages):
                return self.embed(side, images)
            ids = images.ids.tolist()
            new = {each: place for place, each in enumerate(ids) if each not in known}
            rows = dict(zip(new, self.embed(side, images[list(new.values())]) if new else (), strict=True))
            if repeated is not None or len(known) < _MOST_REMEMBERED:
                known.update((each, rows[each]) for each in rows if repeated is None or each in repeated)
            return np.stack([rows[each] if each in rows else known[each] for each in ids])

        return replace(self, embed=embed, is_cached=self.is_cached or known.__contains__)

    def fingerprint(self) -> np.ndarray:
        """The embedding of a fixed pattern, which no format of the weights changes. Files record it."""
        spec = self.loader.preprocessing.image
        y, x, channel = np.indices((spec.side, spec.side, 3))
        pattern = (x * x // 16 + x * y // 8 + 3 * y) * (channel + 1) % 256
        view = np.asarray(evaluation_view(Image.fromarray(pattern.astype(np.uint8)), spec))
        with self.in_fp32():
            return self.embed("image", LazyImages(np.array([_PATTERN_ID]), np.arange(1), lambda _: view))[0]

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


def readable(batches: Iterable[B], names_all: bool = False) -> Iterator[B]:
    """The batches that hold a picture. Those that could not be read are named."""
    kept = skipped = 0
    for batch in batches:
        for skip in batch.skipped[: None if names_all else max(0, _NAMED_SKIPS - skipped)]:
            console.warn(f"Left out {skip.key}: {skip.reason}")
        kept, skipped = kept + len(batch.samples), skipped + len(batch.skipped)
        if batch.samples:
            yield batch
    if not kept:
        raise DataError("None of the images could be read. Name an image file or a folder of images.")
    if skipped > _NAMED_SKIPS:
        console.warn(f"Left out {skipped:,} images in all.")


def shortened(rows: np.ndarray, dim: int | None) -> np.ndarray:
    """The first `dim` numbers of each embedding, at unit length again."""
    if dim in (None, rows.shape[-1]):
        return rows
    if not (isinstance(dim, int | np.integer) and 0 < dim < rows.shape[-1]):
        raise ConfigError(f"dim={dim!r} must be a whole number from 1 to this model's {rows.shape[-1]}.")
    return torch.nn.functional.normalize(torch.from_numpy(rows[..., :dim]), dim=-1).numpy()


def _joined(lists: Iterable[list[Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(lists))
