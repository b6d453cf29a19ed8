"""An image file in the form that every webdataset reader shows correctly."""

import io
from typing import NamedTuple

from PIL import Image

from clipft.data.images import as_viewed, opened, orientation, upright_size

JPEG_QUALITY = 95
_KEPT = {"JPEG": "jpg", "MPO": "jpg", "PNG": "png"}
_LOSSY = ("JPEG", "MPO", "WEBP", "AVIF", "JPEG2000")


class Recoded(NamedTuple):
    extension: str
    data: bytes
    shrunk: bool = False
    converted: bool = False


def recode(data: bytes, max_side: int | None) -> Recoded:
    """The bytes stay as they are where they can. They are decoded either way, to find damage."""
    with opened(data) as image:
        kind, size = image.format or "", upright_size(image)
        scale = min(1.0, max_side / max(size)) if max_side else 1.0
        plain = image.mode in ("RGB", "L", "P", "1") and not image.has_transparency_data
        if scale == 1 and kind in _KEPT and plain and orientation(image) == 1:
            image.draft(None, (1, 1))
            image.load()
            return Recoded(_KEPT[kind], data)
        image.draft(None, (max(1, int(2 * scale * image.width)), max(1, int(2 * scale * image.height))))
        target = (max(1, round(size[0] * scale)), max(1, round(size[1] * scale)))
        view = as_viewed(image).resize(target, Image.Resampling.LANCZOS)
        view.info.clear()  # its profile and its EXIF describe the old pixels
        file = io.BytesIO()
        if kind in _LOSSY:
            view.save(file, "JPEG", quality=JPEG_QUALITY)
        else:
            view.save(file, "PNG")
        return Recoded("jpg" if kind in _LOSSY else "png", file.getvalue(), scale < 1, scale == 1)
