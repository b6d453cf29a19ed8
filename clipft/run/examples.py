"""`examples.json`: the pictures and captions that the report shows."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from clipft.data.sample import BadSample, Sample
from clipft.data.stream.decode import image_id
from clipft.data.stream.order import Dataset
from clipft.inference.features import FeatureStore
from clipft.inference.results import thumbnail
from clipft.inference.review import nearest
from clipft.models.encoder import Encoder
from clipft.reporting.pages import relative
from clipft.reporting.report import EXAMPLES
from clipft.util.devices import is_gpu
from clipft.util.files import read_json, write_json

_MOST_COMPARED, _MOST_WORK = 2000, 4e9  # pictures, and on a CPU pictures times weights
_MOST_SECONDS, _SMALL = 10, 256


def write_review(folder: Path, review: Mapping[str, Any], dataset: Dataset, *, is_base: bool) -> None:
    path, retrievals = folder / EXAMPLES, review["retrievals"]
    pictures = [picture for found in retrievals for picture in (*found["pictures"], found["answer"])]
    pictures += [found["picture"] for found in retrievals if "picture" in found]
    if is_base:
        _add_thumbnails(pictures, dataset)
        write_json(path, read_json(path) | {"before": retrievals})
    else:
        _add_thumbnails(pictures + [miss["picture"] for miss in review["misses"]], dataset)
        mistakes = {name: review[name] for name in ("misses", "missed")}
        write_json(path, read_json(path) | {"after": retrievals} | mistakes)


def is_at_hand(train: Dataset, encoder: Encoder, seconds_each: float) -> bool:
    """Whether all the training pictures can be embedded in a few seconds.

    `seconds_each` is what a validation picture took, which may have had its features in the cache.
    """
    if not train.size or any(part.remote or part.staged for part in train.parts):
        return False
    if train.size > _MOST_COMPARED or train.size * seconds_each > _MOST_SECONDS:
        return False
    if is_gpu(encoder.device) or train.size * sum(map(Tensor.numel, encoder.parameters())) < _MOST_WORK:
        return True
    samples = (sample for sample in train.typical_samples(train.size) if not sample.problem)
    return bool(encoder.is_cached and all(encoder.is_cached(sample.image_id) for sample in samples))


def add_nearest(review: Mapping[str, Any], store: FeatureStore, train: Dataset) -> None:
    """Each miss gets the training pictures that the model finds most like it."""
    samples, _, images, _ = store.images(Dataset(train.parts, train.labeller), "Comparing")
    for miss, embedding in zip(review["misses"], review["embeddings_of_misses"], strict=True):
        miss["nearest"] = [
            _shown(each, each.picture, _SMALL) | {"label": ", ".join(each.labels or each.captions[:1])}
            for each in (samples[row] for row in nearest(np.asarray(embedding, np.float32), images))
        ]


def _shown(sample: Sample, picture: Any, *side: int) -> dict[str, Any]:
    return {"name": relative(sample.name, sample.source), "jpeg": thumbnail(picture, *side)}


def _add_thumbnails(pictures: Iterable[dict[str, Any]], dataset: Dataset) -> None:
    """Two shards can use one key, so a picture's id is compared too."""
    waiting: dict[tuple[str, int], list[dict[str, Any]]] = defaultdict(list)
    for picture in pictures:
        waiting[picture["key"], picture["id"]].append(picture)
    keys = {key for key, _ in waiting}
    with contextlib.closing(dataset.in_order()) as slots:
        for sample in map(dataset.sample, slots):
            if sample.key in keys and not sample.problem:
                with contextlib.suppress(BadSample):
                    data = sample.picture.read()
                    for picture in waiting.pop((sample.key, image_id(data)), ()):
                        picture |= _shown(sample, data)
            if not waiting:
                break
