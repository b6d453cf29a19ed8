import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFilter

from clipft.data.images import as_viewed, opened
from clipft.data.sample import BadSample
from clipft.data.stream.transforms import crop_box, evaluation_view, training_view
from clipft.util.preprocessing import ImageSpec
from data.kit import encoded, noise

HALF = (0.5,) * 3
SIZES = [(64, 48), (47, 90), (33, 32), (20, 11), (32, 32), (101, 37)]
RED = (200, 30, 30)


def viewed(data):
    with opened(data) as image:
        return np.asarray(as_viewed(image)).astype(int)


def ours(image, spec):
    return np.asarray(evaluation_view(image, spec)).transpose(2, 0, 1)


def flat(mode, colour):
    return Image.new(mode, (8, 8), colour)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (encoded(flat("RGBA", (0, 0, 0, 0))), (255, 255, 255)),
        (encoded(flat("LA", (0, 128))), (127, 127, 127)),
        (encoded(flat("I;16", 32896)), (128, 128, 128)),
        (encoded(flat("F", 0.5), "TIFF"), (128, 128, 128)),
        (encoded(flat("RGB", RED).convert("CMYK"), "JPEG", quality=100), RED),
        (encoded(flat("RGB", RED).quantize()), RED),
        (encoded(flat("RGB", RED).quantize(), transparency=0), (255, 255, 255)),
        (encoded(flat("RGB", RED), "GIF", save_all=True, append_images=[flat("RGB", "blue")]), RED),
    ],
    ids=["alpha", "grey alpha", "16-bit", "float", "cmyk", "palette", "palette alpha", "animated"],
)
def test_pictures_look_as_in_a_viewer(data, colour):
    assert np.abs(viewed(data) - colour).max() <= 2


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_rotation_is_undone(kind):
    upright = Image.linear_gradient("L").resize((40, 24)).convert("RGB")
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encoded(upright.transpose(Image.Transpose.ROTATE_90), kind, exif=exif)
    assert np.abs(viewed(data) - np.asarray(upright)).mean() < 3


def test_a_giant_image_is_skipped_from_its_header():
    data = encoded(flat("L", 0))
    header = b"IHDR" + struct.pack(">II", 30_000, 30_000) + data[24:29]
    with pytest.raises(BadSample, match="past the limit of 200,000,000 pixels"):
        viewed(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


@pytest.mark.parametrize("mode", ["shortest", "longest", "squash"])
@pytest.mark.parametrize("size", [(32, 32), (24, 40)])
def test_the_evaluation_transform_is_open_clips(mode, size):
    from open_clip.transform import image_transform

    theirs = image_transform(size, is_train=False, mean=(0,) * 3, std=(1,) * 3, resize_mode=mode)
    for image in (noise(0, size) for size in SIZES):
        assert np.array_equal(ours(image, ImageSpec(size, HALF, HALF, mode)), (theirs(image) * 255).round())


@pytest.mark.parametrize(
    ("name", "settings", "spec"),
    [
        ("CLIP", {"size": {"shortest_edge": 36}, "crop_size": 32}, {"resize_to": 36, "crop_offset": "floor"}),
        ("Siglip", {"size": {"height": 32, "width": 32}}, {"resize_mode": "squash"}),
    ],
)
def test_the_evaluation_transform_is_transformers(name, settings, spec):
    transformers = pytest.importorskip("transformers")
    on_pillow = getattr(transformers, f"{name}ImageProcessorPil", None) or getattr(
        transformers, f"{name}ImageProcessor"
    )
    theirs = on_pillow(do_normalize=False, do_rescale=False, **settings)
    for image in (noise(0, size) for size in SIZES):
        assert np.array_equal(
            ours(image, ImageSpec((32, 32), HALF, HALF, **spec)), theirs(image)["pixel_values"][0]
        )


@pytest.mark.parametrize("turn", [1, 6])
@pytest.mark.parametrize("size", [(640, 480), (333, 1001), (70, 64), (9, 7)])
def test_the_quick_training_view_is_close_to_a_full_decode(size, turn):
    exif = Image.Exif()
    exif[0x0112] = turn
    scene = noise(1, (12, 12)).resize(size, Image.Resampling.BICUBIC).filter(ImageFilter.SMOOTH)
    data = encoded(scene, "JPEG", quality=95, exif=exif)
    box = crop_box(*size, random.Random(5))
    exact = Image.open(io.BytesIO(data)).resize(
        (64, 48) if turn == 1 else (48, 64), Image.Resampling.BICUBIC, box
    )
    exact = exact if turn == 1 else exact.transpose(Image.Transpose.ROTATE_270)
    with opened(data) as image:
        quick = training_view(image, ImageSpec((48, 64), HALF, HALF), seed=5)
    assert np.abs(np.asarray(quick).astype(int) - np.asarray(exact)).mean() < 3


@pytest.mark.parametrize("size", [(1, 1), (60_000, 1), (1, 60_000)])
def test_thread_thin_pictures_are_resized(size):
    image, spec = Image.new("RGB", size, RED), ImageSpec((224, 224), HALF, HALF)
    for view in (evaluation_view(image, spec), training_view(image, spec, 0)):
        assert view.getcolors() == [(224 * 224, RED)]
