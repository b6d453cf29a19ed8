"""A loaded model that embeds pictures and texts: what `clipft.load` returns."""

import itertools
import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from PIL import Image

from clipft.data.images import opened
from clipft.data.loading.transforms import evaluation_view
from clipft.data.objects import picture_of
from clipft.data.sample import BadSample
from clipft.errors import DataError, first_line
from clipft.inference.features import FeatureStore


class Model:
    """Each method takes one input or any iterable of them, and returns a float32 unit row for each."""

    def __init__(self, store: FeatureStore) -> None:
        self._inputs = store.loader.preprocessing
        self._embed, self._batch_size = store.embed, store.batch_size

    def encode_images(self, images: Any) -> np.ndarray:
        """An image is a path, bytes, a PIL image or an array."""
        is_one = isinstance(images, str | os.PathLike | bytes | Image.Image)
        is_one |= getattr(images, "ndim", 0) == 2 or (
            getattr(images, "ndim", 0) == 3 and _has_channels(images)
        )
        views = itertools.starmap(self._view, enumerate([images] if is_one else images))
        return self._in_batches(views, lambda batch: self._embed("image", np.stack(batch)))

    def encode_texts(self, texts: str | Iterable[str]) -> np.ndarray:
        cleaned = itertools.starmap(_cleaned, enumerate([texts] if isinstance(texts, str) else texts))
        return self._in_batches(cleaned, lambda batch: self._embed("text", self._inputs.tokenize(batch)))

    def _view(self, position: int, image: Any) -> np.ndarray:
        try:
            if not isinstance(picture := picture_of(image), bytes):
                return np.asarray(evaluation_view(picture, self._inputs.image))
            with opened(picture) as decoded:
                return np.asarray(evaluation_view(decoded, self._inputs.image))
        except (BadSample, OSError) as reason:
            raise DataError(f"Image {position} cannot be used: {first_line(reason)}.") from None

    def _in_batches(self, items: Iterable[Any], embed: Callable[[list[Any]], np.ndarray]) -> np.ndarray:
        items = iter(items)
        rows = list(map(embed, iter(lambda: list(itertools.islice(items, self._batch_size)), [])))
        return np.concatenate(rows) if rows else self.encode_texts("a")[:0]


def _has_channels(array: Any) -> bool:
    return bool({array.shape[0], array.shape[2]} & {1, 3, 4})


def _cleaned(position: int, text: object) -> str:
    """White space is treated as in the captions of training."""
    if not isinstance(text, str):
        raise DataError(f"Text {position} is a {type(text).__name__}, and not a string.")
    return " ".join(text.split())
