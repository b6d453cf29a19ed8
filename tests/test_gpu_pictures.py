"""A GPU's pictures: crops from a canvas, sets that stay decoded, and JPEGs that the device decodes."""

import contextlib
import io
import json
import random
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import clipft
from clipft.data.datasets import open_datasets
from clipft.data.images import opened
from clipft.data.sample import Position
from clipft.data.stream.decode import decode_pictures
from clipft.data.stream.loader import Loader
from clipft.data.stream.nvjpeg import JpegDecoder
from clipft.data.stream.transforms import CROP_DRAWS, Canvas, crop_box, crop_boxes, evaluation_view
from clipft.models.towers import cropped
from clipft.models.transformer_towers import TextTower, VisionTower
from clipft.run import pace, parts
from clipft.training.prepare import Table
from clipft.util.preprocessing import ImageSpec, Preprocessing
from clipft.util.transfer import on_device
from models import zoo
from plain_tokenizer import tokenize
from processes import in_a_child
from simulate_gpu import GPU, simulated_gpu
from support import TINY, class_folders, cli, losses, saved_steps, summary

HALF = (0.5,) * 3
FOLDER = ("data=folder", "data.train=train", "train.batch_size=4", "device=cuda", "run.dir=run")


def smooth(width, height, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def saved(image, turn=1, **options):
    exif = Image.Exif()
    exif[0x0112] = turn
    image.save(file := io.BytesIO(), "JPEG", **{"quality": 95, "exif": exif} | options)
    return file.getvalue()


@pytest.mark.parametrize("augment", [True, "zoom", "mirror", "flip"])
@pytest.mark.parametrize(
    ("size", "turn", "spec"),
    [
        ((400, 300), 1, ImageSpec((64, 64), HALF, HALF)),
        ((900, 250), 6, ImageSpec((64, 64), HALF, HALF, resize_to=72)),
        ((40, 30), 1, ImageSpec((48, 64), HALF, HALF, "squash", "bilinear")),
    ],
)
def test_the_device_cuts_the_box_that_pillow_would_and_boxes_follow_the_hosts_rules(
    augment, size, turn, spec
):
    canvas, data = Canvas(spec, augment), saved(smooth(*size), turn)
    whole = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    with opened(data) as image:
        pixels = torch.from_numpy(np.array(canvas.view(image)))
    sizes = np.array([whole.size] * 64)
    crops = canvas.crops(sizes, range(64), seed=0, epoch=0)
    assert (np.abs(crops.boxes).sum(1) <= 1 + 1e-6).all(), "a crop leaves the canvas"
    centres, halves = (crops.boxes * (sizes / 2 - canvas.margins(sizes))[:, None]).swapaxes(0, 1)
    for ours, centre, half in zip(
        cropped(pixels.expand(8, -1, -1, -1), on_device(crops.of(slice(8)), pixels.device)),
        centres,
        halves,
        strict=False,
    ):
        box = np.r_[sizes[0] / 2 + centre - abs(half), sizes[0] / 2 + centre + abs(half)].clip(
            0, [*whole.size] * 2
        )
        theirs = np.array(whole.resize(spec.size[::-1], Image.Resampling.BICUBIC, tuple(box)))
        assert np.abs(ours.numpy() - theirs[:: int(np.sign(half[1])), :: int(np.sign(half[0]))]).mean() < 2
    assert (halves < 0).any(0).tolist() == [augment in ("mirror", "flip"), augment == "flip"]
    if augment is True and size == (400, 300):
        assert 0.895 < (shares := 4 * halves.prod(1) / (400 * 300)).min() < shares.max() < 1.001
    elif augment is not True:  # at its widest, a zoom is the model's own view
        widest = abs(halves).max(0) / 0.997
        box = np.r_[sizes[0] / 2 - widest, sizes[0] / 2 + widest].clip(0, [*whole.size] * 2)
        theirs = np.array(whole.resize(spec.size[::-1], Image.Resampling.BICUBIC, tuple(box)), int)
        assert np.abs(np.array(evaluation_view(whole, spec)) - theirs).mean() < 4
        assert (abs(halves).min(0) / widest > 0.84).all()
    assert (canvas.crops(sizes[5:], range(5, 64), 0, 0).boxes == crops.boxes[5:]).all()


def test_a_batchs_boxes_are_those_that_the_host_would_draw_from_the_same_numbers():
    sizes = np.random.default_rng(0).integers(1, 60, (300, 2)) ** 2
    draws = np.array([[rng.random() for _ in range(CROP_DRAWS)] for rng in map(random.Random, range(300))])
    corners, sides = crop_boxes(sizes, draws)
    boxes = [crop_box(*size, random.Random(seed)) for seed, size in enumerate(sizes.tolist())]
    assert (np.c_[corners, corners + sides] == boxes).all()


def test_a_full_table_starts_again_and_still_gives_each_id_its_row():
    table, made = Table(4, torch.device("cpu")), []
    with mock.patch.object(torch, "empty", lambda *size, dtype, pin_memory: torch.zeros(size, dtype=dtype)):
        for ids in ([5, 6, 5], [6, 7, 8], [8, 5], [9, 5, 1], [1, 9]):
            make = lambda places, ids=np.array(ids): made.extend(ids[places]) or 10 * ids[places, None]  # noqa: B008, E731
            assert table.rows(ids, make).flatten().tolist() == [10 * each for each in ids]
    assert made == [5, 6, 7, 8, 9, 5, 1]


@pytest.mark.parametrize(("budget", "said"), [("80GiB", "device"), ("1100MiB", "host")])
def test_a_set_stays_on_the_card_if_it_fits_and_else_in_ram(budget, said, capsys):
    words = ("plan", *TINY, "model.image_size=128", "device=cuda", f"memory.budget={budget}", "--json")
    plans = [
        (cli(*words, f"train.epochs={epochs}"), json.loads(capsys.readouterr().out))[1] for epochs in (1, 2)
    ]
    assert [plan["resident"] for plan in plans] == ["none", said]
    assert plans[1][f"{said}_parts"]["resident set"] >= 1920 * 3 * 154**2


@pytest.mark.parametrize("home", ["device", "host"])
@in_a_child
def test_a_resident_picture_is_decoded_once_and_siglips_frozen_layers_run_once(home):
    class_folders("train", 4)
    words = ("train", *zoo.words("siglip"), *FOLDER, "tune=head", "train.epochs=4", f"memory.resident={home}")
    with (
        simulated_gpu(),
        mock.patch.object(Canvas, "view", autospec=True, side_effect=Canvas.view) as decoded,
        mock.patch.object(
            VisionTower, "features", autospec=True, side_effect=VisionTower.features
        ) as pictures,
        mock.patch.object(TextTower, "features", autospec=True, side_effect=TextTower.features) as captions,
    ):
        assert cli(*words, "memory.auto=false") == 0
    assert (decoded.call_count, pictures.call_count, summary("run")["replayed_steps"]) == (12, 3, 12)
    assert 1 <= captions.call_count <= 3


def odd_jpegs(folder):
    """Returns the names of those that are the device's to decode."""
    picture, plain = smooth(120, 90), saved(smooth(120, 90, 1))
    table = plain.index(b"\xff\xc4")
    files = {
        "plain": plain,
        "wide": saved(smooth(300, 70), subsampling=0, restart_marker_rows=1),
        "grey": saved(picture.convert("L")),
        "refused": plain[: table + 5] + b"\xff" * 16 + plain[table + 21 :],  # an impossible Huffman table
        "turned": saved(picture, 6),
        "progressive": saved(picture, progressive=True),
        "cmyk": saved(picture.convert("CMYK")),
        "rgb": saved(picture, keep_rgb=True, subsampling=0),
        "cut": plain[: len(plain) // 2],
        "text": b"not a picture",
    }
    picture.save(file := io.BytesIO(), "PNG")
    for name, data in (files | {"png": file.getvalue()}).items():
        Path(folder, name).mkdir(parents=True)
        Path(folder, name, "0.jpg").write_bytes(data)
    return {name for name, data in files.items() if name in ("plain", "wide", "grey", "refused")}


@pytest.mark.parametrize("augment", [False, "zoom"])
@in_a_child
def test_the_device_takes_only_plain_jpegs_and_gives_the_hosts_pictures_and_skips(augment):
    plain, config = odd_jpegs("train"), clipft.load_config(*TINY, *FOLDER)
    train, spec = open_datasets(config.data, config.cache, 0).train, ImageSpec((32, 32), HALF, HALF)
    leaving = Canvas(spec, augment, leaves_jpegs=True)

    def first_batch(canvas, decoder=None):
        with Loader(Preprocessing(spec, tokenize, len, 16), 0, 0) as loader:
            options = {"batch_size": 16, "seed": 0, "start": Position(), "augment": augment}
            with contextlib.closing(
                loader.batches(train, **options, canvas=canvas, decoder=decoder)
            ) as batches:
                return next(batches)

    samples = list(map(train.sample, train.in_order()))
    found = decode_pictures([each.picture for each in samples], leaving, np.empty((11, *leaving.size, 3)))
    assert {
        each.label for each, own in zip(samples, found, strict=True) if getattr(own, "jpeg", None)
    } == plain
    with simulated_gpu(values=True):
        ours = first_batch(leaving, JpegDecoder(leaving, torch.device(GPU)))
        pixels = ours.images.cpu().numpy()
    theirs = first_batch(Canvas(spec, augment))
    assert (ours.keys, ours.skipped, len(ours.skipped)) == (theirs.keys, theirs.skipped, 3)
    errors = np.abs(pixels.astype(int) - theirs.images).mean((1, 2, 3))
    assert all(
        error < (4 if each.label in plain else 1e-9) for each, error in zip(ours.samples, errors, strict=True)
    )


@pytest.mark.parametrize(
    ("host", "card", "step", "pixels"), [(9, 1, 1, "nvjpeg"), (9, 1, 80, "canvas"), (9, 10, 1, "canvas")]
)
@in_a_child
def test_the_device_decodes_only_if_that_is_quicker_and_a_run_keeps_its_choice(host, card, step, pixels):
    class_folders("train", 4, "jpg")

    def stored():
        state = Path(f"run/checkpoints/step-{saved_steps('run')[-1]:08d}/state.json").read_text()
        return f'"pixels": "{pixels}"' in state

    with (
        simulated_gpu(values=True),
        mock.patch.object(
            JpegDecoder, "__call__", autospec=True, side_effect=JpegDecoder.__call__
        ) as decoder,
    ):
        with mock.patch.multiple(
            pace, _decoding_seconds=lambda *_: (host, 0, card), _step_seconds=lambda *_: step
        ):
            assert cli("train", *TINY, *FOLDER, "train.steps=1", "train.graph=false", "tune=lora") == 0
        assert stored() and decoder.call_count == (pixels == "nvjpeg")
        if pixels == "nvjpeg":
            assert cli("resume", "ckpt=run", "train.steps=4", "memory.auto=false") == 0
            assert stored() and decoder.call_count == 4
    assert cli("resume", "ckpt=run", "train.steps=5", "device=cpu") == 0 and stored()


@in_a_child
def test_the_feed_thread_decodes_beside_the_graphs_and_says_if_nvjpeg_fails():
    class_folders("train", 4, "jpg")
    words = ("train", *TINY, *FOLDER, "data.decode=device", "tune=head", "train.epochs=2", "data.workers=1")
    with simulated_gpu(values=True), contextlib.redirect_stderr(said := io.StringIO()):
        assert cli(*words) == 0 and "the GPU does not" not in said.getvalue()
        with mock.patch("torchvision.io.decode_jpeg", side_effect=RuntimeError("built without nvJPEG")):
            assert cli(*words, "run.dir=without") == 0
    assert said.getvalue().count("the GPU does not: built without nvJPEG") == 1
    assert summary("run")["replayed_steps"] == 6
    assert dict(losses("run")) == pytest.approx(dict(losses("without")), abs=0.02)


@in_a_child
def test_a_dry_step_that_runs_out_moves_the_set_off_the_card_before_it_shrinks_the_chunk():
    with simulated_gpu() as tally:
        build = parts.build_optimizer

        def then_less_room(*arguments):
            optimizer = build(*arguments)
            tally.total_bytes = tally.live_bytes + 1920 * 3 * 39**2
            return optimizer

        with (
            mock.patch.object(parts, "build_optimizer", then_less_room),
            mock.patch.object(parts, "open_loader", side_effect=KeyboardInterrupt) as opening,
        ):
            cli("train", *TINY, "device=cuda", "train.epochs=2", "data.decode=host")
    assert (opening.call_args.args[1].resident, opening.call_args.args[1].chunk_size) == ("host", 8)


@in_a_child
def test_a_run_that_began_with_the_hosts_crops_keeps_them_on_a_gpu():
    class_folders("train", 4)
    assert cli("train", *TINY, *FOLDER, "device=cpu", "train.steps=1", "tune=lora") == 0
    with simulated_gpu(), mock.patch.object(Canvas, "view", side_effect=AssertionError):
        assert cli("resume", "ckpt=run", "device=cuda", "train.steps=5") == 0
    assert (summary("run")["plan"]["resident"], summary("run")["replayed_steps"]) == ("none", 4)
