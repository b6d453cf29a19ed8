"""Python objects as rows of a table, and as pictures. None of their libraries is imported."""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from clipft.data.images import as_viewed, is_deep, is_opacity, orientation, upright
from clipft.data.sample import BadSample, ImageFile
from clipft.data.sources.cells import Row, is_url
from clipft.data.sources.paths import ImageRoot
from clipft.data.sources.storage import archives
from clipft.errors import DataError, first_line


def picture_of(value: Any, root: str | None = None) -> bytes | Image.Image:
    """A file's bytes where there are any, so that a lazily opened image is never loaded."""
    if isinstance(value, Mapping):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, str | os.PathLike):
        if not (path := ImageRoot(root or os.getcwd()).find(os.fspath(value))):
            raise BadSample(
                "the image is an address; download it first"
                if is_url(str(value))
                else f"the image is not found at {value}"
            )
        return archives.picture_at(path).read()
    if isinstance(value, Image.Image):
        return _unread_bytes(value) or value
    if getattr(value, "ndim", 0) in (2, 3):
        return _from_array(value)
    raise BadSample(f"the image is a {type(value).__name__}, and not a path, bytes, a PIL image or an array")


def picture_bytes(value: Any, root: str | None = None) -> bytes:
    if isinstance(picture := picture_of(value, root), bytes):
        return picture
    try:
        if is_deep(picture):
            return _as_tiff(np.asarray(upright(picture, orientation(picture))))
        as_viewed(picture).save(file := io.BytesIO(), "PNG", compress_level=1)
    except (OSError, ValueError, AssertionError) as error:
        raise BadSample(f"the image is damaged or closed: {first_line(error)}") from None
    return file.getvalue()


def _unread_bytes(image: Any) -> bytes | None:
    """Pillow drops its list of tiles as it loads, and every change to an image loads it first."""
    if not getattr(image, "tile", None) or image.tell():
        return None
    if (file := image.fp) and not getattr(file, "closed", False):
        file.seek(0)
        return file.read()
    return ImageFile(image.filename).read() if os.path.isfile(image.filename or "") else None


def _from_array(value: Any) -> bytes | Image.Image:
    if is_tensor := hasattr(value, "detach"):
        value = (value.float() if value.is_floating_point() else value).detach().cpu()
    array = np.asarray(value)
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and (array.shape[2] not in (1, 3, 4) or is_tensor):
        array = array.transpose(1, 2, 0)
    if not array.size or array.dtype.kind not in "uifb" or array.shape[2:] not in ((), (1,), (3,), (4,)):
        raise BadSample(f"the image is an array that is no picture: {array.dtype} {list(array.shape)}")
    if _is_deep(array):
        return _as_tiff(array[..., 0] if array.shape[2:] == (1,) else array)
    is_normalised = array.dtype.kind == "f" and 1.001 < array.max() < 4
    if array.dtype.kind in "fb" and array.max() <= 1.001:
        array = array * 255.0
    if is_normalised or not -0.5 <= array.min() <= array.max() <= 255.5:
        raise BadSample("the image seems to be normalised; give pixels from 0 to 1, or from 0 to 255")
    array = array if array.dtype == np.uint8 else array.round().clip(0, 255).astype(np.uint8)
    if array.shape[2:] == (4,) and not is_opacity(array, 255):
        array = array[..., :3]
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _is_deep(array: np.ndarray) -> bool:
    """Whether it holds measurements, and not the 8 bits of a photograph in a wider type."""
    if array.dtype.kind in "iu" and array.itemsize == 2:
        return True
    low, high = np.nanmin(array), np.nanmax(array)
    if array.dtype.kind == "f" and array.shape[2:] in ((), (1,)):
        return not -4 < low < 0 or high > 4  # or else it is normalised
    return array.dtype.kind != "b" and (low < -4 or high > 255.5)


def _as_tiff(array: np.ndarray) -> bytes:
    import imagecodecs

    array = np.ascontiguousarray(array, array.dtype.newbyteorder("=") if array.itemsize == 2 else np.float32)
    return bytes(imagecodecs.tiff_encode(array, photometric="rgb" if array.ndim == 3 else "minisblack"))


def rows_of(items: Any, what: str) -> Iterator[Row]:
    """A picture's cell holds its bytes or its path. It is encoded at once, since a generator may reuse it."""
    classes, position = _classes_of(items), 0
    items, convert = _undecoded(items)
    try:
        for item in _items(items):
            if isinstance(item, BadSample):
                yield Row(f"item {position}", {}, str(item))
            else:
                yield _row(position, convert(item), classes)
            position += 1
    except DataError:
        raise
    except Exception as error:  # an iterator that has raised cannot go on
        raise DataError(
            f"{what} raised {type(error).__name__} at item {position}: {first_line(error)}"
        ) from error


def _classes_of(items: Any) -> Sequence[str]:
    """torch's subsets and concatenations wrap the data set that knows them."""
    inner = [items.dataset] if hasattr(items, "dataset") else getattr(items, "datasets", [])
    found = {tuple(_classes_of(each)) for each in inner} if isinstance(inner, list) else set()
    return list(getattr(items, "classes", found.pop() if len(found) == 1 else ()))


def _items(items: Any) -> Iterable[Any]:
    if hasattr(items, "itertuples"):
        rows = items.itertuples(index=False, name=None)
        return (dict(zip(items.columns, row, strict=True)) for row in rows)
    if isinstance(items, Mapping):
        return items.items()
    is_indexed = not hasattr(items, "__iter__") and hasattr(items, "__len__")
    return (_item_at(items, number) for number in range(len(items))) if is_indexed else items


def _item_at(items: Any, number: int) -> Any:
    try:
        return items[number]
    except Exception as error:  # the user's code can raise anything
        return BadSample(f"reading it raised {type(error).__name__}: {first_line(error)}")


def _undecoded(items: Any) -> tuple[Any, Callable[[Any], Any]]:
    """A data set of `datasets` gives its files' bytes, and the names of its classes."""
    features = (items.features or {}) if hasattr(items, "cast_column") else {}
    is_transformed = (getattr(items, "format", None) or {}).get("type") == "custom" if features else False
    pictures = [
        name for name, kind in features.items() if type(kind).__name__ == "Image" and not is_transformed
    ]
    kinds = {name: getattr(kind, "feature", kind) for name, kind in features.items()}
    names = {name: kind.names for name, kind in kinds.items() if hasattr(kind, "names")}
    for name in pictures:
        items = items.cast_column(name, type(features[name])(decode=False))

    def convert(item: Any) -> Any:
        for name in pictures:
            if isinstance(cell := item[name], dict) and _is_in_a_store(cell["path"] or ""):
                import fsspec

                item[name] = cell["bytes"] or fsspec.open(cell["path"]).open().read()
        named = {name: _class_name(item.get(name), each) for name, each in names.items()}
        return item | named if named else item

    return items, convert


def _is_in_a_store(path: str) -> bool:
    """Like `hf://…`. A web address is fetched like any other picture's."""
    return is_url(path) and not path.lower().startswith(("http:", "https:"))


def _class_name(number: Any, names: Sequence[str]) -> Any:
    if isinstance(number := _plain(number), list):
        return [_class_name(each, names) for each in number]
    if not (isinstance(number, int) and names):
        return number
    return names[number] if 0 <= number < len(names) else None


def _row(position: int, item: Any, classes: Sequence[str]) -> Row:
    place = f"item {position}"
    if isinstance(item, tuple | list) and len(item) == 2 and not hasattr(item, "_asdict"):
        values = value if isinstance(value := _plain(item[1]), list) else [value]
        is_label = bool(values) and all(isinstance(each, int) for each in values)
        text = {"label": _class_name(item[1], classes)} if is_label else {"caption": item[1]}
        item = {"image": item[0]} | text
    item = item._asdict() if hasattr(item, "_asdict") else item
    if not isinstance(item, Mapping):
        return Row(place, {}, f"it is a {type(item).__name__}, and not an (image, caption) pair or a dict")
    return Row(place, {str(name): _cell(value) for name, value in item.items()})


def _cell(value: Any) -> Any:
    if isinstance(value, list | tuple) and any(isinstance(each, Image.Image | os.PathLike) for each in value):
        return [_cell(each) for each in value]
    if isinstance(value, Image.Image | bytearray | memoryview) or getattr(value, "ndim", 0) > 1:
        try:
            return picture_bytes(value)
        except BadSample as reason:
            return reason
    return _plain(value)


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    value = value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, tuple) else value
    return value if isinstance(value, str | bytes | int | float | list | dict) else None
