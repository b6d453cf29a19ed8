"""A loaded model that classifies, searches and embeds: what `clipft.load` returns."""

import contextlib
import heapq
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
from PIL import Image

from clipft.checkpoint.classifier import Classifier
from clipft.config.compose import Overrides
from clipft.data.images import is_image_name, opened
from clipft.data.picture_rows import is_table, open_rows
from clipft.data.sample import BadSample
from clipft.data.sources.objects import picture_of
from clipft.data.sources.paths import pictures_under
from clipft.data.sources.storage import archives
from clipft.data.stream.decode import image_id
from clipft.data.stream.transforms import evaluation_view
from clipft.errors import DataError, first_line
from clipft.inference.classifying import chosen, embedded, warn_if_uncalibrated
from clipft.inference.embeddings_file import header_of, read_parquet, refuse_other_model
from clipft.inference.features import FeatureStore, shortened
from clipft.inference.index import Index
from clipft.inference.open_model import OpenModel
from clipft.inference.results import IN_A_NOTEBOOK, Results
from clipft.util.preprocessing import LazyImages


class Model:
    """`images` is one image or any iterable of them: paths, folders, bytes, PIL images or arrays."""

    def __init__(self, model: OpenModel, store: FeatureStore, overrides: Overrides | None = None) -> None:
        self._model, self._store, self._overrides = model, store, overrides or Overrides()
        self._lock = threading.Lock()  # a web server's threads share it, which a tokenizer does not allow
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
            with self._lock:
                last = self._last_used = embedded(wanted, self._store)
        records = []
        shown: list[Any] = []
        for image, row in self._embedded(images):
            records.append({"image": _path_of(image), **last.records(row[None], tolerance)[0]})
            if len(shown) < IN_A_NOTEBOOK:
                shown.append(image)
        return Results(records, shown)

    def search(self, images: Any, query: Any, top: int = 5, distinct: str | None = None) -> Results:
        """One search. For several, keep an `index`."""
        if distinct or is_table(images):
            return self.index(images).search(query, top, distinct)
        wanted = self._query(query)
        scored = ((float(row @ wanted), image) for image, row in self._embedded(images))
        found = heapq.nlargest(top, scored, key=lambda pair: pair[0])
        records = ({"image": _path_of(image), "score": score} for score, image in found)
        return Results(records, [image for _, image in found])

    def index(self, images: Any, *overrides: str, dim: int | None = None) -> Index:
        """Of a table, a folder, a Parquet file of `clipft embed`, or images. `data` keys read the table."""
        if not isinstance(images, str | os.PathLike):
            found = [(_path_of(image), shortened(row, dim)) for image, row in self._embedded(images)]
            columns = {"image": [path for path, _ in found], "position": range(len(found))}
            shown = images if isinstance(images, list) and len(images) == len(found) else columns["image"]
            return Index(self._query, self._matrix(row for _, row in found), columns, shown.__getitem__)
        location, cache = os.path.expanduser(images), self._model.config.cache
        with self._store.working(cache) as store:
            if not (header := header_of(location)):
                asked = Overrides.parse([*self._overrides.own_values.items(), *overrides])
                return Index.of(self._query, open_rows(location, cache, asked), store, dim)
            with self._lock:
                refuse_other_model(location, header, store.fingerprint())
        vectors, cells = read_parquet(location)
        folder, paths = header["folder"], cells["image"]
        if not os.path.isdir(folder):  # it may have moved with the file
            folder = os.path.dirname(os.path.abspath(location))
        return Index(
            self._query, shortened(vectors, dim), cells, lambda n: os.path.join(folder, str(paths[n]))
        )

    def encode_images(self, images: Any, dim: int | None = None) -> np.ndarray:
        """A float32 unit row for each. A folder gives its images, in the order of their paths."""
        return self._matrix(shortened(row, dim) for _, row in self._embedded(images))

    def encode_texts(self, texts: str | Iterable[str], dim: int | None = None) -> np.ndarray:
        cleaned = list(itertools.starmap(_cleaned, enumerate([texts] if isinstance(texts, str) else texts)))
        with self._lock, self._store.working() as store:
            embeddings, rows = store.texts(cleaned or ["a"])
        return shortened(embeddings[rows[: len(cleaned)]], dim)

    @cached_property
    def _trained(self) -> Classifier | None:
        return self._model.classifier()

    def _query(self, query: Any) -> np.ndarray:
        if isinstance(query, str) and not names_a_picture(query):
            if not query.strip():
                raise DataError("The query is blank. Give a text or an image.")
            return self.encode_texts(query)[0]
        if len(rows := self.encode_images(query)) != 1:
            raise DataError(f"A query is one text or one image, and not {len(rows)} images.")
        return rows[0]

    def _embedded(self, images: Any) -> Iterator[tuple[Any, np.ndarray]]:
        """Each image is read as it comes, since a generator may reuse it. Objects stay out of the cache."""
        each = ((image, *self._read(position, image)) for position, image in enumerate(_each_image(images)))
        batch = list(itertools.islice(each, self._store.batch_size))
        are_files = all(isinstance(image, str | os.PathLike) for image, _, _ in batch)

        def view(place: int) -> np.ndarray:
            return batch[place][2]()

        with self._store.working(self._model.config.cache if are_files else None) as store:
            embed = store.remembering().embed
            while batch:
                given, ids, _ = zip(*batch, strict=True)
                with self._lock:
                    rows = embed("image", LazyImages(np.array(ids), np.arange(len(ids)), view))
                yield from zip(given, rows, strict=True)
                batch[:] = itertools.islice(each, self._store.batch_size)

    def _read(self, position: int, image: Any) -> tuple[int, Callable[[], np.ndarray]]:
        """Its id, and what gives its pixels. A file is decoded only if no embedding of it is kept."""
        spec = self._store.loader.preprocessing.image

        @contextlib.contextmanager
        def named() -> Iterator[None]:
            try:
                yield
            except (BadSample, OSError) as reason:
                path = f" ({_path_of(image)})" if _path_of(image) else ""
                raise DataError(f"Image {position}{path} cannot be used: {first_line(reason)}.") from None

        def decoded(data: bytes) -> np.ndarray:
            with named(), opened(data) as picture:
                return np.asarray(evaluation_view(picture, spec))

        with named():
            if isinstance(picture := picture_of(image), bytes):
                return image_id(picture), partial(decoded, picture)
            view = np.asarray(evaluation_view(picture, spec))
        return image_id(view.tobytes()), lambda: view

    def _matrix(self, rows: Iterable[np.ndarray]) -> np.ndarray:
        return np.stack(found) if (found := list(rows)) else self.encode_texts([])


def names_a_picture(query: str) -> bool:
    return is_image_name(query) or (os.sep in query and os.path.isfile(query))


def _each_image(images: Any) -> Iterator[Any]:
    dimensions = getattr(images, "ndim", 0)
    is_array = dimensions == 2 or (dimensions == 3 and _has_channels(images))
    is_one = isinstance(images, str | os.PathLike | bytes | Image.Image | None) or hasattr(images, "readinto")
    for image in [images] if is_array or is_one else images:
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
