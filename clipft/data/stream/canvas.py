"""A GPU cuts its own crops. A picture is decoded to a canvas of one size, with all that they reach."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from clipft.data.images import orientation, upright_size
from clipft.data.stream.transforms import (
    CROP_AREA,
    CROP_DRAWS,
    CROP_RATIO,
    LEAST_ZOOMED_SIDE,
    crop_boxes,
    evaluation_view,
    resized_box,
)
from clipft.util.hashing import scramble
from clipft.util.preprocessing import Crops, ImageSpec

MOST_JPEG_PIXELS = 2**22  # a larger one is quicker on the host, which decodes it at a fraction of its size
_ENLARGED = 1.2  # so that a crop still has about as many pixels as the model takes
_SAMPLINGS = ((1, 1), (2, 1), (2, 2))  # 4:4:4, 4:2:2 and 4:2:0
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7]")  # within a scan, any but a restart


@dataclass(frozen=True)
class Canvas:
    """Sizes are [n, 2] arrays of widths and heights. With no `augment`, a canvas is the model's own input."""

    spec: ImageSpec
    augment: bool | str
    leaves_jpegs: bool = False

    @staticmethod
    def suits(spec: ImageSpec) -> bool:
        """Not if the picture is padded or cut into patches, or needs a filter that torch lacks."""
        is_filled = spec.resize_mode in ("shortest", "squash") and (spec.resize_to or math.inf) >= max(
            spec.size
        )
        return is_filled and spec.interpolation in ("bicubic", "bilinear")

    @property
    def size(self) -> tuple[int, int]:
        height, width = (math.ceil(side * (_ENLARGED if self.augment else 1)) for side in self.spec.size)
        return height, width

    def margins(self, sizes: np.ndarray) -> np.ndarray:
        """The whole pixels on either side of each picture that no crop reaches."""
        if self.augment is True:
            reach = sizes[:, ::-1] * CROP_RATIO[1] / CROP_AREA[0]
        else:
            least = LEAST_ZOOMED_SIDE if self.augment else 1
            reach = least * self._viewed(sizes) + (1 - least) * sizes
        return np.maximum(0, (sizes - reach) // 2).astype(np.int64)

    def crops(self, sizes: np.ndarray, positions: Sequence[int], seed: int, epoch: int) -> Crops:
        """They follow the host's rules, with other random numbers."""
        counters = CROP_DRAWS * np.array(positions, np.uint64)[:, None] + np.arange(
            CROP_DRAWS, dtype=np.uint64
        )
        draws = (scramble(counters, seed, "crop", epoch) >> np.uint64(11)) / 2**53
        if self.augment is True:
            corners, sides = crop_boxes(sizes, draws)
            shifts = corners + (sides - sizes) / 2
        else:
            share = 1 - (1 - LEAST_ZOOMED_SIDE) * draws[:, :1]
            shifts = (draws[:, 1:3] - 0.5) * (1 - share) * sizes
            may_flip = [self.augment in ("mirror", "flip"), self.augment == "flip"]
            sides = share * self._viewed(sizes) * np.where(may_flip & (draws[:, 3:5] < 0.5), -1, 1)
        reach = sizes - 2 * self.margins(sizes)
        boxes = np.stack([2 * shifts, sides], axis=1) / reach[:, None]
        return Crops(boxes.astype(np.float32), self.spec.size, self.spec.interpolation)

    def view(self, image: Image.Image) -> Image.Image:
        if not self.augment:
            return evaluation_view(image, self.spec)
        left, top = self.margins(np.array([upright_size(image)]))[0].tolist()
        left, top = (top, left) if orientation(image) >= 5 else (left, top)
        return resized_box(image, (left, top, image.width - left, image.height - top), self.size, self.spec)

    def _viewed(self, sizes: np.ndarray) -> np.ndarray:
        """The size of the part that the model's own transform keeps."""
        own = np.array(self.spec.size[::-1])
        scales = sizes / (self.spec.resize_to or own)
        return own * (scales if self.spec.resize_mode == "squash" else scales.min(1, keepdims=True))


def is_plain_jpeg(image: Any, data: bytes) -> bool:
    """Upright, of a usual kind, and with one whole scan. nvJPEG can pass over damage that Pillow names."""
    if image.format != "JPEG" or image.mode not in ("RGB", "L"):
        return False
    scan = image.fp.tell()  # Pillow stops reading where the scan begins
    first, *others = (tuple(layer[1:3]) for layer in image.layer)
    is_usual = first in _SAMPLINGS and set(others) <= {(1, 1)} and image.layer[0][0] == 1
    is_usual &= image.info.get("adobe_transform", 1) == 1 and "progressive" not in image.info
    end = _MARKER.search(data, scan)
    is_whole = end is not None and end[0] == b"\xff\xd9"
    return (
        is_usual and is_whole and image.width * image.height <= MOST_JPEG_PIXELS and orientation(image) == 1
    )
