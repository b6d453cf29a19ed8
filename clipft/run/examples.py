"""`examples.json`: the pictures and captions that the report shows."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from clipft.data.sample import BadSample
from clipft.data.stream.decode import image_id
from clipft.data.stream.order import Dataset
from clipft.inference.results import thumbnail
from clipft.reporting.report import EXAMPLES
from clipft.util.files import read_json, write_json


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
                        picture |= {"name": sample.name, "jpeg": thumbnail(data)}
            if not waiting:
                break
