"""Thumbnails of what a few captions retrieve, for the report."""

import base64
import contextlib
import io
from pathlib import Path
from typing import Any

from PIL import Image

from clipft.data.loading.decode import decode_pictures
from clipft.data.order.dataset import Dataset
from clipft.inference.scores import Scores
from clipft.util.files import read_json, write_json
from clipft.util.preprocessing import ImageSpec

_THUMBNAIL = ImageSpec((96, 96), (0.0,) * 3, (1.0,) * 3)


def write_examples(path: Path, scores: Scores, dataset: Dataset, *, is_base: bool) -> None:
    earlier = {} if is_base else read_json(path)
    write_json(path, earlier | {"before" if is_base else "after": _with_thumbnails(scores, dataset)})


def _with_thumbnails(scores: Scores, dataset: Dataset) -> list[dict[str, Any]]:
    wanted = {(key, image_id) for _, found in scores.examples for key, image_id, _ in found}
    keys, thumbnails = {key for key, _ in wanted}, {}
    with contextlib.closing(dataset.in_order()) as slots:
        for sample in map(dataset.sample, slots):
            if sample.key in keys and not sample.problem:
                decoded = decode_pictures([(sample.picture, None)], _THUMBNAIL)[0]
                if not isinstance(decoded, str) and (sample.key, decoded.image_id) in wanted:
                    thumbnails[sample.key, decoded.image_id] = _jpeg(decoded.pixels)
            if len(thumbnails) == len(wanted):
                break
    return [
        {
            "query": query,
            "pictures": [
                {"key": key, "is_right": is_right, "jpeg": thumbnails.get((key, image_id), "")}
                for key, image_id, is_right in found
            ],
        }
        for query, found in scores.examples
    ]


def _jpeg(pixels: bytes) -> str:
    file = io.BytesIO()
    Image.frombytes("RGB", _THUMBNAIL.size, pixels).save(file, "JPEG", quality=80)
    return base64.b64encode(file.getvalue()).decode()
