"""Pictures of more than 8 bits keep their contrast, by one rule that stays with the model."""

import io

import imagecodecs
import numpy as np
import pytest
from PIL import Image

import clipft
from clipft.config.convert import replaced
from clipft.config.schema import Config
from clipft.data.images import as_viewed, opened
from clipft.data.sample import BadSample
from clipft.data.sources.objects import picture_bytes
from clipft.data.stream.pixel_range import with_pixel_range
from clipft.errors import DataError
from data.kit import encoded, samples, write, write_files
from support import ON_CPU, cli

RAMP = np.linspace(0, 1, 1600).reshape(40, 40)
COLOURS = np.dstack([RAMP, RAMP.T, 1 - RAMP])


def tiff(values, dtype, **options):
    options = {"photometric": "rgb" if 3 in values.shape else "minisblack"} | options
    return bytes(imagecodecs.tiff_encode(np.ascontiguousarray(values, dtype), **options))


def png(values):
    return bytes(imagecodecs.png_encode(np.ascontiguousarray(values, np.uint16)))


def netpbm(values, white, is_text=False):
    values = values.round().astype(">u2")
    header = f"P{values.ndim + 3 * (not is_text)}\n# from a camera\n40 40\n{white}\n".encode()
    return header + (" ".join(map(str, values.ravel())).encode() if is_text else values.tobytes())


def jp2(values, bits, dtype="u2"):
    return bytes(
        imagecodecs.jpeg2k_encode(values.round().astype(dtype), 0, bitspersample=bits, reversible=True)
    )


def avif(values):
    return bytes(imagecodecs.avif_encode(values.astype("u2"), 100, speed=10, bitspersample=12, numthreads=1))


def viewed(data, pixel_range=None):
    with opened(data) as image:
        return np.asarray(as_viewed(image, pixel_range)).astype(int)


def folder_of(root, files, suffix="tif"):
    return write_files(root, [(f"{'ab'[n % 2]}/{n}.{suffix}", content) for n, content in enumerate(files)])


def range_of(train, val=None, stated=None, inherited=None):
    config = replaced(Config(), {"model.pixel_range": stated})
    return with_pixel_range(config, train, val, inherited).model.pixel_range


DEEP = {
    "grey PNG": (lambda: png(4000 * RAMP), RAMP[..., None]),
    "colour PNG": (lambda: png(4000 * COLOURS), COLOURS),
    "opaque PNG": (lambda: png(np.dstack([4000 * RAMP, np.full_like(RAMP, 65535)])), RAMP[..., None]),
    "signed TIFF": (lambda: tiff(4000 * RAMP, "i2"), RAMP[..., None]),
    "big-endian TIFF": (lambda: tiff(4000 * RAMP, "f4", byteorder=">", compression="lzw"), RAMP[..., None]),
    "infrared as opacity": (
        lambda: tiff(4000 * np.dstack([COLOURS, RAMP]), "u2", photometric="rgb", extrasample=2),
        COLOURS,
    ),
    "double TIFF": (lambda: tiff(4000 * RAMP, "f8"), RAMP[..., None]),
    "white at 0": (lambda: tiff(4000 * RAMP, "u2", photometric="miniswhite"), 1 - RAMP[..., None]),
    "colour TIFF": (lambda: tiff(4000 * COLOURS, "u2", compression="lzw"), COLOURS),
    "float colour TIFF": (lambda: tiff(4000 * COLOURS, "f4", bigtiff=True), COLOURS),
    "planar TIFF": (lambda: tiff(4000 * COLOURS.transpose(2, 0, 1), "u2", planarconfig="separate"), COLOURS),
    "ZSTD TIFF": (lambda: tiff(4000 * RAMP, "u2", compression="zstd"), RAMP[..., None]),
    "big-endian BigTIFF": (lambda: tiff(4000 * COLOURS, "u2", bigtiff=True, byteorder=">"), COLOURS),
    "PGM of 12 bits": (lambda: netpbm(4000 * RAMP, 4000), RAMP[..., None]),
    "PGM of 16 bits": (lambda: netpbm(4000 * RAMP, 65535), RAMP[..., None]),
    "PPM": (lambda: netpbm(4000 * COLOURS, 65535), COLOURS),
    "PPM as text": (lambda: netpbm(4000 * COLOURS, 16383, is_text=True), COLOURS),
    "grey JPEG 2000": (lambda: jp2(4000 * RAMP, 14), RAMP[..., None]),
    "signed JPEG 2000": (lambda: jp2(4000 * RAMP, 16, "i2"), RAMP[..., None]),
    "colour JPEG 2000": (lambda: jp2(4000 * COLOURS, 16), COLOURS),
    "infrared in JPEG 2000": (lambda: jp2(4000 * np.dstack([COLOURS, RAMP]), 16), COLOURS),
    "array": (lambda: picture_bytes((4000 * COLOURS).astype(np.uint16)), COLOURS),
    "float array": (lambda: picture_bytes(4000 * RAMP), RAMP[..., None]),
    "loaded image": (lambda: picture_bytes(Image.fromarray((4000 * RAMP).astype("u2"))), RAMP[..., None]),
}


@pytest.mark.parametrize("name", DEEP)
def test_every_kind_of_deep_picture_keeps_its_contrast(name):
    data, shades = DEEP[name][0](), DEEP[name][1]
    for pixel_range in ((0, 4000), "each", None):
        assert np.abs(viewed(data, pixel_range) - 255 * shades).max() <= 1


def test_twelve_bits_are_read_in_their_own_units_and_shown_as_in_a_viewer():
    heif = io.BytesIO()
    pixels = (1600 * COLOURS).astype("<u2")
    pytest.importorskip("pillow_heif").encode(
        "RGB;12", (40, 40), pixels.tobytes(), heif, quality=-1, chroma=444
    )
    for data in (avif(pixels), heif.getvalue(), jp2(pixels, 12), netpbm(pixels, 4095)):
        assert np.abs(viewed(data, (0, 1600)) - 255 * COLOURS).max() <= 1.5
        assert np.abs(viewed(data) - 255 * COLOURS * 1600 / 4095).max() <= 1.5


@pytest.mark.parametrize("save", [netpbm, jp2])
def test_a_model_whose_range_was_measured_in_sixteen_bits_sees_the_same_pictures(save):
    data = save(4000 * RAMP, 4095 if save is netpbm else 12)
    scaled = np.asarray(Image.open(io.BytesIO(data))).astype(int)
    for pixel_range, white in ((0, 64000), 64000), ("full", 65535):
        assert np.abs(viewed(data, pixel_range)[..., 0] - 255 * scaled / white).max() <= 1


PHOTO = (200 * COLOURS).astype("u1")
FOUR_BANDS = {
    "GDAL's TIFF": lambda bands: tiff(bands, "u1", photometric="rgb", extrasample=2),
    "premultiplied": lambda bands: tiff(bands, "u1", photometric="rgb", extrasample=1),
    "ZSTD": lambda bands: tiff(bands, "u1", photometric="rgb", extrasample=2, compression="zstd"),
    "JPEG 2000": lambda bands: jp2(bands, 8, "u1"),
    "array": lambda bands: picture_bytes(bands.astype("u1")),
}


@pytest.mark.parametrize("name", FOUR_BANDS)
def test_a_fourth_band_of_8_bits_fades_a_picture_only_if_it_is_a_mask(name):
    water, field_with_a_roof, cloud = 20 * RAMP, (300 * RAMP).clip(0, 255), (90 + 900 * RAMP).clip(0, 255)
    for infrared in (water, field_with_a_roof, cloud):
        assert np.array_equal(viewed(FOUR_BANDS[name](np.dstack([PHOTO, infrared]))), PHOTO)
    mask = RAMP[..., None] > 0.7
    assert np.array_equal(
        viewed(FOUR_BANDS[name](np.dstack([PHOTO, 255 * mask]))), np.where(mask, PHOTO, 255)
    )


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "zstd"},
        {"compression": "webp", "level": 101},
        {"compression": "lzma"},
        {"compression": "lerc"},
        {"bigtiff": True, "byteorder": ">"},
    ],
)
def test_a_tiff_that_pillow_may_not_read_is_still_a_photograph(options, tmp_path, load):
    files = [tiff(PHOTO // n, "u1", **options) for n in (1, 8)]
    assert range_of(load(folder_of(tmp_path, files))) is None
    for pixel_range in (None, (0, 4000), "full"):
        assert np.abs(viewed(files[1], pixel_range) - PHOTO // 8).max() <= 3 * ("level" in options)


def test_such_a_tiff_keeps_its_palette_and_its_shades():
    palette = np.random.default_rng(0).integers(0, 256, (3, 256)).astype("u2") * 257
    for options in {"photometric": "palette", "colormap": palette}, {"photometric": "miniswhite"}:
        plain, other = (tiff(200 * RAMP, "u1", **options, compression=each) for each in ("none", "zstd"))
        assert np.array_equal(viewed(other), Image.open(io.BytesIO(plain)).convert("RGB"))


@pytest.mark.parametrize(("dtype", "low", "high"), [("u4", 0, 4e9), ("i1", -127, 127)])
def test_a_tiffs_numbers_keep_their_sign(dtype, low, high):
    assert np.abs(viewed(tiff(low + (high - low) * RAMP, dtype), (low, high))[..., 0] - 255 * RAMP).max() <= 2


def test_a_float_tiff_is_turned_upright_once():
    data = encoded(Image.fromarray(RAMP[:20].astype("f4")), "TIFF", tiffinfo={274: 6})
    for pixel_range in ((0, 1), "full"):
        assert np.abs(viewed(data, pixel_range)[..., 0] - 255 * np.rot90(RAMP[:20], -1)).max() <= 1


def test_a_run_of_an_earlier_release_keeps_its_dark_pictures():
    assert viewed(png(4000 * RAMP), "full").max() == 16
    assert viewed(png(4000 * COLOURS), "full").max() == 15


@pytest.mark.parametrize("gap", [np.nan, np.inf, -9999, -3.4e38, 65535, [-9999, -32768] * 4])
def test_gaps_and_hot_pixels_do_not_take_the_range(gap):
    values = 0.3 * RAMP
    values[:, :8], values[20, 20] = gap, 0.9
    expected = 255 * (RAMP - RAMP[0, 8]) / (1 - RAMP[0, 8])
    assert np.abs(viewed(tiff(values, "f4"), "each")[21:, 8:, 0] - expected[21:, 8:]).max() <= 2


@pytest.mark.parametrize(("bands", "dtype"), [(2, "f4"), (4, "u2"), (13, "u2"), (13, "u1")])
def test_a_file_with_too_many_bands_is_refused_as_that(bands, dtype):
    for axis, order in ((2, "contig"), (0, "separate")):
        data = tiff(np.stack([200 * RAMP] * bands, axis), dtype, planarconfig=order, extrasample=0)
        with pytest.raises(BadSample, match=f"has {bands} bands"):
            viewed(data)


def test_a_set_has_one_range_so_a_darker_picture_stays_darker(tmp_path, load):
    scans = load(folder_of(tmp_path, [png(RAMP * (4095 - 300 * n)) for n in range(8)], "png"))
    assert range_of(scans) == (0, 4100)
    found = {sample.key[2:]: viewed(sample.picture.read(), (0, 4100)).max() for sample in samples(scans)}
    assert [found[str(n)] for n in range(8)] == [round(255 * (4095 - 300 * n) / 4100) for n in range(8)]
    assert range_of(scans, stated=(100, 200)) == (100, 200)
    assert range_of(scans, inherited=(0, 5000)) == (0, 5000)
    with pytest.raises(DataError, match=r"(?s)training pictures run from 0 to 4100.*pixel_range=each"):
        range_of(scans, inherited=(0, 1e6))


@pytest.mark.parametrize(
    "ends",
    [
        [(-25, -2), (0, 1), (-1000, 1500)],
        [(0, 4095), (0, 65535)],
        [(0, 255), (0, 4095), (0, 4000), (0, 3900)],
    ],
)
def test_pictures_with_no_common_range_are_stretched_one_by_one(ends, tmp_path, load):
    files = [tiff(low + (high - low + n / 100) * RAMP, "f4") for low, high in ends for n in range(2)]
    assert range_of(load(folder_of(tmp_path, files))) == "each"


def test_photographs_have_no_range_and_validation_data_in_other_units_stops(tmp_path, load):
    photos = [encoded(Image.new("L", (8, 8), n)) for n in range(2)]
    assert range_of(load(folder_of(tmp_path / "photos", photos, "png"))) is None
    train, val = (
        load(folder_of(tmp_path / name, [tiff(top * RAMP + n / 100, "f4") for n in range(2)]))
        for name, top in (("scans", 4000), ("others", 1))
    )
    with pytest.raises(DataError, match="validation pictures run from 0 to"):
        range_of(train, val)


def test_the_range_stays_with_the_model_and_with_packed_shards(tmp_path, capsys):
    folder_of(tmp_path / "scans", [png(np.rot90(RAMP, n) * (4095 - 300 * n)) for n in range(4)], "png")
    dark = write(tmp_path / "dark.png", png(500 * RAMP))
    as_meant = Image.fromarray((np.floor(500 * RAMP) * 255 / 4100).round().astype("u1"))
    assert cli("pack", "src=scans", "out=packed", "data.workers=0") == 0
    for run, data in (("a", ("data=folder", "data.train=scans")), ("b", ("data.train=packed",))):
        capsys.readouterr()
        assert cli("train", "model=tiny", *ON_CPU, *data, "train.steps=1", f"run.dir={run}") == 0
        assert "model.pixel_range=[0,4100]" in capsys.readouterr().out
    assert cli("resume", "ckpt=a", "train.steps=2") == 0
    assert cli("export", "ckpt=a", "format=open_clip", "out=exported") == 0
    for place in ("a", "b/model", "exported"):
        ours, expected = clipft.load(place).encode_images([dark, as_meant])
        assert np.allclose(ours, expected, atol=1e-6)
    assert cli("pack", "src=scans", "out=other", "data.workers=0", "model.pixel_range=[0,9000]") == 0
    assert cli("inspect", "model=tiny", "data.train=[packed,other]", "sheet=null") == 2
    assert "Pack them again" in capsys.readouterr().err
