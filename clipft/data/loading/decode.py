"""What a worker does with a few pictures."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import xxhash

from clipft.data.images import as_viewed, opened, upright_size
from clipft.data.loading.transforms import evaluation_view, training_view
from clipft.data.sample import BadSample, Picture
from clipft.util.cached_images import CachedImages
from clipft.util.preprocessing import ImageSpec
from clipft.util.units import MIB


class Decoded(NamedTuple):
    pixels: bytes  # empty where the feature cache holds the picture
    image_id: int


class Described(NamedTuple):
    image_id: int
    width: int
    height: int
    format: str


def task_size(spec: ImageSpec) -> int:
    """The pictures that a worker decodes for one reply, which should fit one pipe buffer."""
    return max(1, min(32, MIB // spec.nbytes))


def image_id(data: bytes) -> int:
    return xxhash.xxh3_64_intdigest(data) >> 1  # fits int64


def decode_piece(
    pictures: Sequence[tuple[Picture, int | None]], spec: ImageSpec, cached: CachedImages | None = None
) -> list[Decoded | str]:
    """Each picture comes with the seed of its crop, or none for the exact transform. A string is a skip."""
    with cached.lookup() if cached else contextlib.nullcontext(lambda _: False) as is_cached:
        return [_decode(picture, seed, spec, is_cached) for picture, seed in pictures]


def describe(data: bytes) -> Described:
    """Decodes at the smallest scale, which meets the same damage as the largest."""
    with opened(data) as image:
        described = Described(image_id(data), *upright_size(image), image.format or "")
        image.draft(None, (1, 1))
        as_viewed(image)
        return described


def _decode(
    picture: Picture, seed: int | None, spec: ImageSpec, is_cached: Callable[[int], bool]
) -> Decoded | str:
    try:
        data = picture.read()
        if is_cached(identity := image_id(data)):
            return Decoded(b"", identity)
        with opened(data) as image:
            view = evaluation_view(image, spec) if seed is None else training_view(image, spec, seed)
            return Decoded(view.tobytes(), identity)
    except BadSample as reason:
        return str(reason)
