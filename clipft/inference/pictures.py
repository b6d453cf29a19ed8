"""Load images that have no captions, for `caption` and `embed`."""

import contextlib
from collections.abc import Iterator

from clipft.data.batch import EvalBatch
from clipft.data.loading.loader import Loader
from clipft.data.order.dataset import Dataset
from clipft.errors import DataError
from clipft.reporting import console

_NAMED_SKIPS = 10


def readable_batches(loader: Loader, pictures: Dataset, size: int, doing: str) -> Iterator[EvalBatch]:
    """Yields non-empty batches in stored order, and warns about images that cannot be read."""
    kept = skipped = 0
    with (
        contextlib.closing(loader.eval_batches(pictures, size)) as batches,
        console.progress(doing, pictures.size) as advance,
    ):
        for batch in batches:
            for skip in batch.skipped[: max(0, _NAMED_SKIPS - skipped)]:
                console.warn(f"Left out {skip.key}: {skip.reason}")
            kept, skipped = kept + len(batch.keys), skipped + len(batch.skipped)
            if batch.keys:
                yield batch
            advance(len(batch.keys) + len(batch.skipped))
    if not kept:
        raise DataError("None of the images could be read. Name an image file or a folder of images.")
    if skipped > _NAMED_SKIPS:
        console.warn(f"Left out {skipped:,} images in all.")
