"""A loaded model that classifies, searches and embeds: what `clipft.load` returns."""

import heapq
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from clipft.checkpoint.classifier import Classifier
from clipft.data.images import is_image_name, opened
from clipft.data.sample import BadSample
from clipft.data.sources.folders.read import pictures_under
from clipft.data.sources.objects import picture_of
from clipft.data.sources.storage import archives
from clipft.data.stream.transforms import evaluation_view
from clipft.errors import DataError, first_line
from clipft.inference.classifying import chosen, embedded, warn_if_uncalibrated
from clipft.inference.features import FeatureStore
from clipft.inference.open_model import OpenModel
from clipft.inference.results import IN_A_NOTEBOOK, Results


class Model:
    """`images` is one image or any iterable of them: paths, folders, bytes, PIL images or arrays."""

    def __init__(self, model: OpenModel, store: FeatureStore) -> None:
        self._model, self._store, self._inputs = model, store, store.loader.preprocessing
        self._embed, self._batch_size = store.embed, store.batch_size
        self._last_used: Classifier | None = None

    @property
    def classes(self) -> list[str] | None:
        """The names that it was trained on."""
        return list(self._trained.classes) if self._trained else None

    def classify(
        self, images: Any, classes: str | Iterable[str] | None = None, tolerance: float = 1.0
    ) -> Results:
        """For each image, the record that `clipft classify --json` prints."""
        wanted = chosen(self._model.config, self._trained, classes)
        last = self._last_used
        if not (last and (last.classes, last.templates) == (wanted.classes, wanted.templates)):
            warn_if_uncalibrated(wanted)
            last = self._last_used = embedded(wanted, self._store)
        records = []
        shown: list[Any] = []
        for image, row in self._embedded(images):
            records.append({"image": _path_of(image), **last.records(row[None], tolerance)[0]})
            if len(shown) < IN_A_NOTEBOOK:
                shown.append(image)
        return Results(records, shown)

    def search(self, images: Any, query: Any, top: int = 5) -> Results:
        """The images that are nearest to a text or to an image, as `clipft search --json` prints them."""
        is_text = isinstance(query, str) and not names_a_picture(query)
        (wanted,) = self.encode_texts(query) if is_text else self.encode_images(query)
        scored = ((float(row @ wanted), image) for image, row in self._embedded(images))
        found = heapq.nlargest(top, scored, key=lambda pair: pair[0])
        records = ({"image": _path_of(image), "score": score} for score, image in found)
        return Results(records, [image for _, image in found])

    def encode_images(self, images: Any) -> np.ndarray:
        """A float32 unit row for each. A folder gives its images, in the order of their paths."""
        views = itertools.starmap(self._view, enumerate(_each_image(images)))
        return self._in_batches(views, lambda batch: self._embed("image", np.stack(batch)))

    def encode_texts(self, texts: str | Iterable[str]) -> np.ndarray:
        cleaned = itertools.starmap(_cleaned, enumerate([texts] if isinstance(texts, str) else texts))
        return self._in_batches(cleaned, lambda batch: self._embed("text", self._inputs.tokenize(batch)))

    @cached_property
    def _trained(self) -> Classifier | None:
        return self._model.classifier()

    def _embedded(self, images: Any) -> Iterator[tuple[Any, np.ndarray]]:
        """Each image is read as it comes, since a generator may reuse it."""
        views = ((image, self._view(position, image)) for position, image in enumerate(_each_image(images)))
        while batch := list(itertools.islice(views, self._batch_size)):
            given, pixels = zip(*batch, strict=True)
            yield from zip(given, self._embed("image", np.stack(pixels)), strict=True)

    def _view(self, position: int, image: Any) -> np.ndarray:
        try:
            if not isinstance(picture := picture_of(image), bytes):
                return np.asarray(evaluation_view(picture, self._inputs.image))
            with opened(picture) as decoded:
                return np.asarray(evaluation_view(decoded, self._inputs.image))
        except (BadSample, OSError) as reason:
            path = f" ({_path_of(image)})" if _path_of(image) else ""
            raise DataError(f"Image {position}{path} cannot be used: {first_line(reason)}.") from None

    def _in_batches(self, items: Iterable[Any], embed: Callable[[list[Any]], np.ndarray]) -> np.ndarray:
        items = iter(items)
        rows = list(map(embed, iter(lambda: list(itertools.islice(items, self._batch_size)), [])))
        return np.concatenate(rows) if rows else self.encode_texts("a")[:0]


def names_a_picture(query: str) -> bool:
    return is_image_name(query) or (os.sep in query and os.path.isfile(query))


def _each_image(images: Any) -> Iterator[Any]:
    dimensions = getattr(images, "ndim", 0)
    is_array = dimensions == 2 or (dimensions == 3 and _has_channels(images))
    for image in (
        [images] if is_array or isinstance(images, str | os.PathLike | bytes | Image.Image) else images
    ):
        if not (
            isinstance(image, str | os.PathLike) and archives.is_dir(folder := os.path.expanduser(image))
        ):
            yield image
        elif paths := sorted(pictures_under(folder)):
            yield from paths
        else:
            raise DataError(f"{folder} holds no images.")


def _path_of(image: Any) -> str | None:
    return (
        os.fspath(image) if isinstance(image, str | os.PathLike) else getattr(image, "filename", "") or None
    )


def _has_channels(array: Any) -> bool:
    return bool({array.shape[0], array.shape[2]} & {1, 3, 4})


def _cleaned(position: int, text: object) -> str:
    """White space is treated as in the captions of training."""
    if not isinstance(text, str):
        raise DataError(f"Text {position} is a {type(text).__name__}, and not a string.")
    return " ".join(text.split())
