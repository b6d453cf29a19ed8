"""Results as people see them: pictures in a page or a notebook, and cells in a spreadsheet."""

import base64
import io
from typing import Any

from PIL import Image

from clipft.data.images import as_viewed, opened
from clipft.data.objects import picture_of
from clipft.data.sample import BadSample

_THUMBNAIL = (384, 384)
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def thumbnail(picture: Any) -> str | None:
    """The whole picture as a JPEG in base64, from a path, bytes, an image or an array. None if it is bad."""
    try:
        if not isinstance(picture := picture_of(picture), bytes):
            return _jpeg(as_viewed(picture).copy())
        with opened(picture) as image:
            image.draft(None, _THUMBNAIL)
            return _jpeg(as_viewed(image))
    except (BadSample, OSError):
        return None


def _jpeg(image: Image.Image) -> str:
    image.thumbnail(_THUMBNAIL)
    image.save(file := io.BytesIO(), "JPEG", quality=75)
    return base64.b64encode(file.getvalue()).decode()


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula. An apostrophe keeps it text."""
    return f"'{cell}" if cell.startswith(_FORMULA_STARTS) else cell
