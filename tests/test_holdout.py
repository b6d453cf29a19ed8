"""Copies and groups stay on one side, and a picture that was trained on is never scored."""

import io
import random
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.recfunctions import repack_fields
from PIL import Image, ImageOps

import clipft
from clipft.data.datasets import open_datasets, open_validation
from clipft.data.holdout import copies, survey
from clipft.data.holdout.apart import History
from clipft.data.holdout.survey import kinship
from clipft.data.migration import catalog_of
from clipft.data.sources.catalog import Catalog
from clipft.fitting.folds import Folds
from support import ON_CPU, cli, lines, summary

REAL = Path(__file__).parents[2] / "shared/data"
FOLDER = ("model=tiny", "data=folder", "data.train=all", "train.batch_size=16", *ON_CPU)
CHANGES = {
    "smaller.jpg": lambda image: image.resize((40, 30)),
    "larger.webp": lambda image: image.resize((150, 150)),
    "mirrored.png": ImageOps.mirror,
    "flipped.bmp": ImageOps.flip,
    "grey.tif": ImageOps.grayscale,
    "palette.gif": lambda image: image,
}


def picture(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(pixels).resize((64, 48), Image.Resampling.BICUBIC)


def save(image, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def three_sizes(count, seed=0):
    """With random labels, so that there is nothing to learn."""
    labels = random.Random(seed).choices(["cat", "dog", "owl", "bee"], k=count)
    for number, label in enumerate(labels):
        for side in (64, 48, 32):
            save(picture([seed, number]).resize((side, side)), f"all/{label}/{number}-{side}.jpg")


def sides(*words):
    config = clipft.load_config(*words)
    data = open_datasets(config.data, config.cache, config.seed)
    return [[each.sample(slot) for slot in each.in_order()] for each in (data.train, data.val)]


def originals(samples):
    return {Path(sample.key).name.partition("-")[0] for sample in samples}


def kinship_of(files):
    rows = (np.uint64([n + 1, 0, 0, 0]).tobytes() + b"\1" + copies.looks(f) for n, f in enumerate(files))
    return kinship(np.frombuffer(b"".join(rows), survey.ROW))


def test_every_kind_of_copy_is_joined_to_its_picture_and_to_no_other():
    files = []
    for number in range(40):
        for name, change in {"own.png": lambda image: image, **CHANGES}.items():
            kind = Image.registered_extensions()[Path(name).suffix]
            change(picture(number)).save(file := io.BytesIO(), kind)
            files.append(file.getvalue())
    assert kinship_of(files).copies.tolist() == np.arange(0, 280, 7).repeat(7).tolist()


@pytest.mark.skipif(not REAL.is_dir(), reason="needs ../shared/data")
@pytest.mark.parametrize("name", ["eurosat", "symbols"])
def test_real_pictures_that_look_alike_stay_apart(name):
    found = kinship_of(path.read_bytes() for path in (REAL / name).rglob("*.[jp][pn]g")).copies
    assert (np.bincount(found)[found] > 1).mean() < 0.01


def scene(seed):
    """Has detail at every scale, as a photograph has."""
    noise = np.random.default_rng(seed).integers(0, 256, (40, 40, 3), np.uint8)
    layers = [np.asarray(Image.fromarray(noise[:n, :n]).resize((96, 96))) for n in (5, 14, 40)]
    return Image.fromarray(np.uint8(np.mean(layers, axis=0)))


def part(seed, shot):
    """All parts share an outline and a lamp, and have faint marks of their own."""
    lamp = 60 + 90 * np.sin(np.linspace(0.3, 2.8, 96) + shot / 20)
    pixels = (0.8 + np.asarray(scene(seed).convert("L")) / 640) * lamp * 1.35 ** (shot - 2)
    framed = ImageOps.expand(Image.fromarray(np.uint8(pixels.clip(0, 255))), 5)
    left, top, right, bottom = np.random.default_rng([seed, shot]).integers(0, 4, 4).tolist()
    return framed.crop((left, top, 106 - right, 106 - bottom))


SHOTS = {
    "pan": lambda seed, shot: scene(seed).crop((3 * shot, shot, 80 + 3 * shot, 80 + shot)),
    "turn": lambda seed, shot: scene(seed).rotate(4 * shot).crop((12, 12, 84, 84)),
    "zoom": lambda seed, shot: ImageOps.crop(scene(seed), 2 * shot),
    "exposure": part,
}


@pytest.mark.parametrize("kind", SHOTS)
def test_a_hold_out_keeps_the_shots_of_a_scene_together_whatever_they_are_called(kind):
    names = np.random.default_rng(0).permutation(160).reshape(40, 4)
    for (seed, shot), name in np.ndenumerate(names):
        save(SHOTS[kind](seed, shot), f"all/{'ab'[seed % 2]}/{name}.jpg")
    config = clipft.load_config(*FOLDER, "data.val_fraction=0.25")
    data = open_datasets(config.data, config.cache, config.seed)
    held_out = np.isin(names, [int(Path(data.val.sample(slot).key).stem) for slot in data.val.in_order()])
    assert (
        held_out.any(1).sum()
        == held_out.all(1).sum()
        == pytest.approx(10, abs=1 if kind == "exposure" else 0)
    )
    assert len(set(data.validation.clusters.values())) <= held_out.sum() / 4  # for the intervals
    folds = Folds.of(config, data.sources, 3, None)
    trained = [int(Path(data.train.sample(slot).key).stem) for slot in data.train.in_order()]
    by_name = dict(zip(trained, folds.numbers, strict=True))
    assert {len({by_name[name] for name in own}) for own in names[~held_out[:, 0]]} == {1}


def test_near_copies_are_found_among_more_pictures_than_are_compared_at_once(monkeypatch):
    monkeypatch.setattr(copies, "_BLOCK", 64)
    monkeypatch.setattr(copies, "_CELL", 12)
    files = [io.BytesIO() for _ in range(200)]
    for number, file in enumerate(files):  # a scene's two shots lie far apart in the data
        SHOTS["pan"](number % 100, number // 100).save(file, "BMP")
    scenes = kinship_of(file.getvalue() for file in files).scenes
    assert (scenes[100:] == np.arange(100)).mean() >= 0.95 and len(set(scenes)) >= 100


@pytest.mark.parametrize("cameras", [1, 5])
def test_a_fixed_camera_has_both_classes_trained_and_scored(cameras):
    for number in range(80):
        random = np.random.default_rng(number)
        pixels = np.asarray(scene(number // 2 % cameras)) + random.normal(0, 2, (96, 96, 3))
        top, left = random.integers(10, 80, 2)
        pixels[top : top + 3, left : left + 3] /= 1 + number % 2
        folder = f"{'all' if number < 60 else 'val'}/{('good', 'flawed')[number % 2]}"
        save(Image.fromarray(np.uint8(pixels.clip(0, 255))), f"{folder}/{number}.jpg")
    shutil.copy("all/good/0.jpg", "val/good/again.jpg")
    assert Counter(s.label for s in sides(*FOLDER, "data.val=val")[1]) == {"good": 10, "flawed": 10}
    config = clipft.load_config(*FOLDER, "data.val=val")
    assert len(set(open_datasets(config.data, config.cache, 0).validation.clusters.values())) == 20
    train, val = (Counter(s.label for s in each) for each in sides(*FOLDER, "data.val_fraction=0.3"))
    assert min(val["good"], val["flawed"]) >= 6 and min(train["good"], train["flawed"]) >= 18


def test_only_a_true_copy_leaves_out_a_validation_picture():
    for number in range(4):
        save(scene(number), f"all/good/{number}.png")
    spotted = np.array(scene(2))
    spotted[40:44, 40:44] //= 2
    save(scene(0).resize((64, 64)), "val/good/smaller.png")
    save(scene(1).resize((64, 64)), "val/flawed/misfiled.png")
    save(Image.fromarray(spotted), "val/flawed/spotted.png")
    save(SHOTS["pan"](3, 1), "val/good/panned.png")
    scored = sides(*FOLDER, "data.val=val", "data.label_key=folder")[1]
    assert {Path(sample.key).stem for sample in scored} == {"spotted", "panned"}


def test_a_released_checkpoint_gets_the_split_and_the_reserve_of_its_release():
    for seed, shot in np.ndindex(8, 3):
        # The split goes by the files' bytes, and a PNG's depend on the version of its compressor.
        save(SHOTS["pan"](seed, shot), f"all/{'ab'[seed % 2]}/{seed}{shot}.ppm")
    config = clipft.load_config(*FOLDER, "data.val_fraction=0.25", "data.reserve=0.2")
    data = open_datasets(config.data, config.cache, config.seed, catalog=catalog_of({"format": 2}, {}))
    val, train = (
        {Path(each.sample(slot).key).stem for slot in each.in_order()} for each in (data.val, data.train)
    )
    found = [sorted(val), sorted({path.stem for path in Path("all").glob("*/*")} - val - train)]
    assert found == [["02", "11", "12", "21", "22", "52"], ["10", "20", "50", "60"]]  # as 7f86fb5 chose them


def test_a_record_of_format_1_still_knows_its_pictures_copies():
    for number in range(8):
        save(scene(number), f"all/{'ab'[number % 2]}/{number}.png")
        save(scene(number + 4).resize((70, 70)), f"val/{'ab'[number % 2]}/{number}.jpg")
    config = clipft.load_config(*FOLDER, "data.val=val")
    rows, counts = survey.survey(
        open_datasets(config.data, config.cache, 0).train.parts, config.data, config.cache
    )
    rows = repack_fields(rows[["digest", "group", "label", "is_decoded", "signature"]])
    np.savez(
        "old.npz",
        format=1,
        name="old",
        identity="old",
        counts=counts,
        rows=rows,
        sides=np.zeros(8, "u1"),
        listed=np.zeros(0, "u8"),
    )
    validation = open_validation(config.data, config.cache, 0, History(Path("old.npz")), Catalog())
    assert (validation.shared_pictures, len(set(validation.clusters.values()))) == (4, 4)


def test_nothing_is_held_out_after_an_export_or_after_a_run_that_began_from_one(capsys):
    for number in range(24):
        save(picture(number), f"{('all', 'val')[number // 20]}/{'ab'[number % 2]}/{number}.png")
    clipft.train(*FOLDER, "run.dir=first")
    clipft.export(ckpt="first", out="export")
    shutil.copytree("first/model", "copied")
    config = shutil.copytree("export", Path("released")) / "open_clip_config.json"
    config.write_text(config.read_text().replace("clipft_tuned", "unread"))  # so that only its card tells
    assert clipft.train(*FOLDER[1:], "model.pretrained=export", "data.val=val", "run.dir=second")["verdict"]
    for model in ("export", "copied", "released", "second"):
        assert cli("train", *FOLDER[1:], f"model.pretrained={model}", "data.val_fraction=0.2") == 2
        assert "has trained on are not known" in capsys.readouterr().err
    assert cli("eval", *FOLDER[1:3], "ckpt=export", "data.val_fraction=0.2") == 2
    clipft.export("model=tiny", out="base")
    assert clipft.train(*FOLDER[1:], "model.pretrained=base", "data.val_fraction=0.2")["verdict"]


def test_a_hold_out_keeps_copies_together_and_has_the_share_asked_for(monkeypatch):
    three_sizes(50)
    train, val = sides(*FOLDER, "data.val_fraction=0.2")
    assert (len(train), len(val), len(originals(val))) == (120, 30, 10)
    assert not originals(train) & originals(val)

    decoded, decode = [], survey.looks
    monkeypatch.setattr(survey, "looks", lambda data: decoded.append(data) or decode(data))
    save(picture(99), "all/cat/99-64.jpg")
    assert originals(sides(*FOLDER, "data.val_fraction=0.2", "seed=1")[1]) != originals(val)
    assert len(decoded) == 1


@pytest.mark.parametrize("seed", range(3))
def test_each_class_is_on_both_sides_where_it_can_be(seed):
    for label, count in {"cat": 100, "dog": 2, "owl": 1}.items():
        for number in range(count):
            save(picture([count, number]), f"all/{label}/{number}.png")
    train, val = (
        Counter(s.label for s in each) for each in sides(*FOLDER, "data.val_fraction=0.1", f"seed={seed}")
    )
    assert (val, train) == ({"cat": 9, "dog": 1}, {"cat": 91, "dog": 1, "owl": 1})


def test_no_group_is_on_both_sides_and_intervals_count_groups():
    for number in range(80):
        save(picture(number), f"all/{'ab'[number % 2]}/patient{number // 8}-{number}.png")
    words = (*FOLDER, "data.val_fraction=0.3", r"data.group_key=(patient\d+)")
    train, val = sides(*words)
    assert len(val) == 24 and not originals(train) & originals(val)
    result = clipft.train(*words, "train.steps=1")
    assert (result["after"]["images"], result["after"]["groups"]) == (24, 3)
    low, high = result["change"]["interval"]
    assert high - low > 0.7  # which 24 independent pictures could not give

    save(picture(100), "val/a/patient1-100.png")
    save(picture(101), "val/b/patient77-101.png")
    assert originals(sides(*FOLDER, words[-1], "data.val=val")[1]) == {"patient77"}


def test_validation_pictures_with_a_copy_are_left_out_and_counted(capsys):
    for number in range(12):
        save(picture(number), f"all/{'ab'[number % 2]}/{number}.png")
    for number, (name, change) in enumerate(CHANGES.items()):
        save(change(picture(number)), f"val/{'ab'[number % 2]}/{name}")
    result = clipft.train(*FOLDER, "data.val=val")
    assert (result["shared_pictures"], result["verdict"], result["after"]) == (6, None, None)
    assert "There is no verdict. None of the 6 validation pictures" in capsys.readouterr().out

    for number in range(20, 24):
        save(picture(number), f"val/{'ab'[number % 2]}/{number}.png")
    result = clipft.train(*FOLDER, "data.val=val")
    assert (result["shared_pictures"], result["before"]["images"], result["after"]["images"]) == (6, 4, 4)


def test_eval_and_resume_keep_to_the_pictures_that_the_run_held_out(capsys):
    for number in range(40):
        save(picture(number), f"all/{'ab'[number % 2]}/{number}.png")
    words = (*FOLDER, "data.val_fraction=0.25")
    held_out = {Path(sample.key).stem for sample in sides(*words)[1]}
    after = clipft.train(*words, "train.steps=2", "run.dir=run")["after"]
    assert after.items() <= clipft.evaluate("seed=5", ckpt="run").items()

    for path in Path("all").glob("*/*.png"):
        Image.open(path).resize((50, 40)).save(path.with_suffix(".jpg"))
        path.unlink()
    assert clipft.evaluate(ckpt="run")["images"] == 10
    everything = clipft.evaluate("data.val=all", ckpt="run/model")
    assert (everything["images"], everything["shared_pictures"]) == (10, 30)
    result = clipft.resume("train.steps=5", "data.allow_changes=true", "log.keys=true", ckpt="run")
    trained = {Path(key).stem for line in lines("run") for key in line.get("keys", ())}
    assert len(trained) == 30 and not trained & held_out and result["verdict"]

    result = clipft.train(*words[1:], "model.pretrained=run", "seed=7", "log.keys=true", "run.dir=next")
    assert {Path(key).stem for line in lines("next") for key in line.get("keys", ())} >= trained
    assert (result["after"]["images"], result["shared_pictures"]) == (10, 0)


def test_a_large_run_with_no_validation_data_lists_its_pictures_and_looks_at_them_later(monkeypatch, capsys):
    monkeypatch.setattr("clipft.data.holdout.apart._MOST_SURVEYED_UNASKED", 0)
    three_sizes(6)
    assert cli("train", *FOLDER, "run.dir=run") == 0
    save(picture([0, 0]), "val/cat/again.png")
    assert cli("eval", "ckpt=run", "data.val=val", "data.label_key=folder") == 2
    assert "None of the 1 validation pictures" in capsys.readouterr().err
    shutil.move("all", "moved")
    assert cli("eval", "ckpt=run", "data.val=moved") == 2
    assert "None of the 18 validation pictures" in capsys.readouterr().err

    again = ("train", *FOLDER, "model.pretrained=run", "data.train=moved", "data.val_fraction=0.3")
    for number in range(8):
        save(picture(200 + number), f"moved/cat/new-{number}.png")
    assert cli(*again) == 2
    shutil.copytree("moved", "all")
    assert cli(*again) == 0
    next(Path("all").glob("*/*.jpg")).unlink()
    assert cli(*again) == 2
    assert capsys.readouterr().err.count("put a run's data back") == 2


def test_a_run_with_no_validation_data_is_not_scored_on_its_training_data(capsys):
    three_sizes(6)
    assert cli("train", *FOLDER, "run.dir=run") == 0
    assert cli("eval", "ckpt=run", "data.val=all") == 2
    assert "None of the 18 validation pictures" in capsys.readouterr().err
    shutil.move("all", "moved")
    for path in Path("moved").glob("*/*.jpg"):
        Image.open(path).save(path, quality=60)
    assert cli("eval", "ckpt=run", "data.val=moved") == 2
    assert "None of the 18 validation pictures" in capsys.readouterr().err


def test_a_model_remembers_every_picture_that_it_or_its_forebears_trained_on(capsys):
    for number in range(24):
        save(picture(number), f"{('all', 'more')[number // 12]}/{'ab'[number % 2]}/{number}.png")
    clipft.train(*FOLDER, "run.dir=first")
    clipft.train(*FOLDER[1:], "model.pretrained=first", "data.train=more", "run.dir=second")
    for number in range(4):
        save(picture(100 + number), f"val/{'ab'[number % 2]}/{100 + number}.png")
        shutil.move(f"all/{'ab'[number % 2]}/{number}.png", f"val/{'ab'[number % 2]}")
    resumed = clipft.resume(
        "data.val=val", "data.allow_changes=true", "train.steps=2", "run.dir=on", ckpt="first"
    )
    for scores in (
        resumed["after"],
        *(clipft.evaluate("data.val=val", ckpt=run) for run in ("first", "second")),
    ):
        assert (scores["images"], scores["shared_pictures"]) == (4, 4)
    capsys.readouterr()
    clipft.evaluate("data.val=val", ckpt=clipft.export(ckpt="first", out="out"))
    assert "does not record its training data" in capsys.readouterr().err


@pytest.mark.parametrize("earlier", ["data.val_fraction=0", "data.val_fraction=0.25"])
def test_a_run_that_starts_from_another_trains_on_most_of_its_new_pictures(earlier):
    for number in range(40):
        save(picture(number), f"all/{'ab'[number % 2]}/{number}.png")
    clipft.train(*FOLDER, earlier, "run.dir=first")
    for number in range(100, 108):
        save(picture(number), f"all/fox/{number}.png")
    words = "model.pretrained=first", "data.val_fraction=0.25", "log.keys=true", "run.dir=run"
    result = clipft.train(*FOLDER[1:], *words)
    assert sum(key.startswith("fox") for line in lines("run") for key in line.get("keys", ())) == 6
    assert (result["after"]["images"], result["shared_pictures"]) == (2 if earlier.endswith("=0") else 12, 0)


def test_a_damaged_picture_is_never_held_out():
    for number in range(12):
        save(picture(number), f"all/{'ab'[number % 2]}/{number}.png")
    Path("all/a/0.png").write_bytes(Path("all/a/0.png").read_bytes()[:200])
    for seed in range(6):
        assert "a/0" not in {
            sample.key for sample in sides(*FOLDER, "data.val_fraction=0.5", f"seed={seed}")[1]
        }


def test_remote_training_shards_are_searched_for_copies_or_stop_for_a_choice(monkeypatch, capsys):
    three_sizes(4)
    assert cli("pack", "src=all", "out=shards", "data.workers=0") == 0
    for number in range(2, 6):
        save(picture([0, number]), f"val/{'ab'[number % 2]}/{number}.png")
    words = (
        "train",
        *FOLDER,
        "data=shards",
        f"data.train=pipe:cat {Path.cwd()}/shards/000000.tar",
        "data.val=val",
        "train.steps=1",
    )
    assert cli(*words, "run.dir=run") == 0 and summary("run")["shared_pictures"] == 2
    monkeypatch.setattr("clipft.data.holdout.apart._MOST_UNCOUNTED_SHARDS", 0)
    assert cli(*words) == 2 and "data.find_copies=false" in capsys.readouterr().err


@pytest.mark.parametrize("command", [clipft.train, clipft.fit])
def test_random_labels_on_copies_are_not_learnt(command):
    three_sizes(40)
    result = command(
        *FOLDER, "data.val_fraction=0.3", "train.steps=60", "data.augment=false", "optim.lr=1e-3"
    )
    assert (result["verdict"], result["after"]["groups"]) == ("unclear", 12)
