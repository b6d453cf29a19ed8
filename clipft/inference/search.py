"""The nearest pictures to an embedding. A picture is embedded once, until its file or the model changes."""

import contextlib
import functools
import heapq
import os
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from clipft.config.schema import CacheConfig
from clipft.data.sample import BadSample
from clipft.data.storage.index import file_stamp
from clipft.errors import DataError
from clipft.inference.loading import Loaded
from clipft.inference.model import view_of
from clipft.models.feature_cache import FeatureCache
from clipft.reporting import console
from clipft.util.cached_images import CachedImages
from clipft.util.host import cache_root
from clipft.util.preprocessing import LazyImages

_NAMED_SKIPS = 10


def nearest(
    loaded: Loaded, paths: Sequence[str], query: np.ndarray, top: int, config: CacheConfig
) -> list[tuple[str, float]]:
    """The best first, each with its cosine."""
    cache = FeatureCache(
        cache_root(config.dir) / "features", f"search{loaded.image_identity()}", config.features
    )
    with contextlib.closing(cache):
        batches = _embedded(loaded, paths, cache)
        scored = (pair for kept, rows in batches for pair in zip(kept, (rows @ query).tolist(), strict=True))
        if not (best := heapq.nlargest(top, scored, key=lambda pair: pair[1])):
            raise DataError("None of the images could be read. Name an image file or a folder of images.")
        return best


def _embedded(
    loaded: Loaded, paths: Sequence[str], cache: FeatureCache
) -> Iterator[tuple[list[str], np.ndarray]]:
    def compute(missing: LazyImages) -> Sequence[torch.Tensor]:
        return torch.from_numpy(loaded.embed("image", np.asarray(missing))).split(1)

    skipped = 0
    with (
        console.progress("Embedding", len(paths)) as advance,
        CachedImages(cache.path, False).lookup() as is_cached,
    ):
        for start in range(0, len(paths), loaded.batch_size):
            kept, ids, readers = [], [], []
            for path in paths[start : start + loaded.batch_size]:
                number = int(file_stamp([os.path.abspath(path)])[:15], 16)
                read = functools.cache(functools.partial(view_of, path, loaded.inputs))
                try:
                    is_cached(number) or read()
                except BadSample as reason:
                    if (skipped := skipped + 1) <= _NAMED_SKIPS:
                        console.warn(f"Left out {path}: {reason}")
                else:
                    kept.append(path)
                    ids.append(number)
                    readers.append(read)
                advance()
            if kept:
                yield (
                    kept,
                    cache.rows(
                        LazyImages(np.array(ids), readers), compute, torch.device("cpu"), alone=False
                    ).numpy(),
                )
    if skipped > _NAMED_SKIPS:
        console.warn(f"Left out {skipped:,} images in all.")
