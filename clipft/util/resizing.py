"""A model's evaluation transform, as its library does it."""

from PIL import Image

from clipft.util.preprocessing import ImageSpec

# Resizing a very thin picture by its short side would take gigabytes, nearly all cropped away.
_MAX_RESIZED_PIXELS = 2**24


def resized_view(image: Image.Image, spec: ImageSpec) -> Image.Image:
    height, width = spec.size
    resized = _resized_size(image.size, spec)
    left, top = _crop_start(resized[0], width, spec), _crop_start(resized[1], height, spec)
    if resized[0] * resized[1] > _MAX_RESIZED_PIXELS and min(left, top) >= 0:
        x, y = image.width / resized[0], image.height / resized[1]
        box = (left * x, top * y, min(image.width, (left + width) * x), min(image.height, (top + height) * y))
        return image.resize((width, height), pil_filter(spec), box)
    view = Image.new("RGB", (width, height), (spec.fill,) * 3)
    view.paste(image.resize(resized, pil_filter(spec)), (-left, -top))
    return view


def _resized_size(size: tuple[int, int], spec: ImageSpec) -> tuple[int, int]:
    width, height = size
    target_height, target_width = (spec.resize_to, spec.resize_to) if spec.resize_to else spec.size
    if spec.resize_mode == "squash":
        return target_width, target_height
    if spec.resize_mode == "shortest" and target_height == target_width:
        long_side = int(target_width * max(size) / min(size))
        return (target_width, long_side) if width <= height else (long_side, target_height)
    choose = min if spec.resize_mode == "shortest" else max
    ratio = choose(height / target_height, width / target_width)
    return max(1, round(width / ratio)), max(1, round(height / ratio))


def _crop_start(have: int, want: int, spec: ImageSpec) -> int:
    """Negative where the picture is padded."""
    if spec.crop_offset == "floor":
        return (have - want) // 2
    return round((have - want) / 2) if have >= want else -((want - have) // 2)


def pil_filter(spec: ImageSpec) -> Image.Resampling:
    return Image.Resampling[spec.interpolation.upper()]
