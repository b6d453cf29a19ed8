"""Lists of splits, masks, tags and rows that belong together."""

import io
import json
from pathlib import Path

import pytest
from PIL import Image

from clipft.config.schema import DataConfig
from clipft.data.datasets import open_datasets
from clipft.errors import AmbiguousData
from data.kit import captions, encoded, picture, samples
from data.layouts import as_csv, put

PATHS = [f"{['finch', 'grey heron'][n % 2]}/p{n}.jpg" for n in range(8)]
TRAINED = PATHS[:5]


def listed(form, paths=PATHS):
    def line(path):
        name, is_trained = path.partition("/")[2], path in TRAINED
        cells = {
            "path": path,
            "bare": path[:-4],
            "name": name,
            "stem": name[:-4],
            "id": PATHS.index(path) + 1,
        }
        return form.format(**cells, flag=int(is_trained), split="train" if is_trained else "test") + "\n"

    return "".join(map(line, paths))


LISTS = {
    "by id": {"images.txt": listed("{id} {path}"), "train_test_split.txt": listed("{id} {flag}")},
    "no suffix": {"meta/train.txt": listed("{bare}", TRAINED), "meta/test.txt": listed("{bare}", PATHS[5:])},
    "with numbers": {"annotations/trainval.txt": "#id class\n" + listed("{stem} {id} 1 {flag}", TRAINED)},
    "with labels": {"test.txt": listed("images/{path} {flag}", PATHS[5:])},
    "camel case": {"TestImages.txt": listed("{path}", PATHS[5:]).replace("/", "\\")},
    "a column": {"partition.txt": "file split\n" + listed("{name} {split}")},
    "joined words": {"testlist01.txt": listed("{path}", PATHS[5:])},
    "two folders down": {"ImageSets/Main/train.txt": listed("{stem}", TRAINED)},
    "all in one": {"Eval/list_eval_partition.txt": listed("{name} {flag}")},
    "any name": {"info.csv": "id,subset\n" + listed("{stem},{split}")},
    "with an index": {"test.csv": ",id\n" + listed("{id},{stem}", PATHS[5:])},
    "from elsewhere": {"test.list": listed("/home/ann/birds/{path}", PATHS[5:])},
    "by split": {"splits.json": json.dumps({"train": TRAINED, "test": PATHS[5:]})},
    "by picture": {"split.json": json.dumps({p: "train" if p in TRAINED else "test" for p in PATHS})},
    "yaml": {"splits.yaml": "val:\n" + listed("- {stem}", PATHS[5:])},
}


def offered(load, *locations, **keys):
    """The keys of each reading."""
    with pytest.raises(AmbiguousData) as stop:
        load(*locations, **keys)
    pairs = ([word.removeprefix("data.").split("=") for word in words] for _, words in stop.value.readings)
    return [{key: tuple(value.strip("[]").split(",")) for key, value in words} for words in pairs]


@pytest.mark.parametrize("folder", ["set", "set/images"])
@pytest.mark.parametrize("name", LISTS)
def test_a_list_of_splits_stops_the_run_and_can_be_obeyed(name, folder, tmp_path, load):
    for path in PATHS:
        put(f"set/images/{path}", picture(path))
    for path, text in LISTS[name].items():
        put(f"set/{path}", text)
    results = [
        sorted(each.name.partition("/images/")[2] for each in samples(load(tmp_path / folder, **keys)))
        for keys in offered(load, tmp_path / folder)
    ]
    assert results[-2:] == [sorted(TRAINED), sorted(PATHS)]


def test_a_list_of_splits_also_divides_a_table_and_gives_the_validation_data(tmp_path, load, cache):
    rows = [(put(f"set/{path}", picture(path))[4:], f"a bird, {path[-5]}") for path in PATHS]
    put("set/captions.csv", as_csv(("image", "caption"), rows))
    put("set/Birds.devImages.txt", listed("{name}", PATHS[5:]))
    keys, both = offered(load, tmp_path / "set")[0], (str(tmp_path / "set"),)
    sets = open_datasets(DataConfig("folder", both, both, **keys), cache, 0)
    assert (sets.train.size, sets.val.size) == (5, 3)


def mask(number):
    image = Image.new("L", (40, 40))
    image.paste(255, (5, 5, 10 + number, 30))
    return encoded(image)


@pytest.mark.parametrize(
    "pattern",
    [
        "{kind}/masks/{n}.png",
        "{kind}/outlines/{n}.png",
        "{kind}/images/{n}_mask.png",
        "{kind}/images/{n}_Segmentation_1.png",
        "ground_truth/{kind}-{n}.png",
        "{kind}/images/mask_{n}.png",
        "{kind}/images/{n}Mask.png",
        "{kind}/images/{n}.gif",
        "{kind}/SegmentationClass/s{n}.png",
    ],
)
def test_masks_stop_the_run_and_can_be_left_out(pattern, tmp_path, load):
    for n in range(6):
        put(f"set/{'ab'[n % 2]}/images/{n}.png", picture(n, "PNG"))
        put("set/" + pattern.format(kind="ab"[n % 2], n=n), mask(n))
    without, with_them = (load(tmp_path / "set", **keys) for keys in offered(load, tmp_path / "set"))
    assert {Image.open(io.BytesIO(each.picture.read())).mode for each in samples(without)} == {"RGB"}
    assert (without.size, with_them.size) == (6, 12)


def test_photographs_of_masks_and_drawings_with_equal_names_are_classes(tmp_path, load):
    for n in range(3):
        for kind, content in (("mask", picture(n)), ("no_mask", picture(n + 3)), ("sign", mask(n))):
            put(f"set/{kind}/{n}.png", content)
    assert load(tmp_path / "set").size == 9


def test_a_class_named_like_masks_may_repeat_a_name_in_its_own_folders(tmp_path, load):
    for n in range(8):
        put(f"set/{['thumbs_up', 'fist'][n % 2]}/person{n // 4}/{n // 2 % 2}.jpg", picture(n))
    assert load(tmp_path / "set").size == 8


def test_masks_stop_the_run_when_something_else_is_excluded(tmp_path, load):
    for n in range(4):
        for folder, content in (("images", picture(n)), ("masks", mask(n)), ("old", picture(n + 4))):
            put(f"set/{'ab'[n % 2]}/{folder}/{n}.png", content)
    assert offered(load, tmp_path / "set", exclude=("old",))[0] == {"exclude": ("old", "masks")}


def test_the_files_of_single_pictures_hide_no_list_and_no_table(tmp_path, load):
    for number, path in enumerate(PATHS):
        put(f"set/images/{path}", picture(number))
    for number in range(99):
        for name in (f"Finch_{number}.txt", f"Heron_{number}.txt", f"{number:04}.xml", f"{number:05}.xml"):
            put(f"set/annotations/{name}", "x")
    put("set/annotations/captions_2017.csv", as_csv(("image", "caption"), [(p, "a bird") for p in PATHS]))
    assert captions(load(tmp_path / "set/images")) == {path[:-4]: ["a bird"] for path in PATHS}
    put("set/annotations/test.txt", listed("{path}", PATHS[5:]))
    with pytest.raises(AmbiguousData, match=r"test\.txt"):
        load(tmp_path / "set/images")


def test_the_ids_of_another_splits_folder_divide_nothing(tmp_path, load):
    for n in range(6):
        put(f"set/train/{'ab'[n % 2]}/{n}.jpg", picture(n))
    put("set/test/0.jpg", picture(6))
    put("set/test.csv", "id\n0\n")
    assert load(tmp_path / "set/train").size == 6


@pytest.mark.parametrize("folder", ["set", "set/images"])
@pytest.mark.parametrize("name", ["captions/{}.caption", "text/{}.jpg.txt", "captions/{}.json"])
def test_captions_in_another_folder_are_not_passed_over(name, folder, tmp_path, load):
    for path in PATHS:
        put(f"set/images/{path}", picture(path))
        put("set/" + name.format(path[:-4]), '{"caption": "a bird"}' if "json" in name else "a bird")
    with pytest.raises(AmbiguousData, match="may be a caption"):
        load(tmp_path / folder)


def test_a_detectors_labels_are_no_captions(tmp_path, load):
    for path in PATHS:
        put(f"set/images/{path}", picture(path))
        put(f"set/labels/{path[:-4]}.txt", "Bird 0.00 0 -1.58 587.01 173.33 614.12 200.12")
    assert captions(load(tmp_path / "set"))["images/finch/p0"] == ["a photo of a finch."]


def labelled(cells):
    rows = [(put(f"{n}.jpg", picture(n)), cell) for n, cell in enumerate(cells)]
    return Path(put("t.csv", as_csv(("image", "label"), rows))).absolute()


def test_tags_with_spaces_stop_for_the_separator_but_names_of_several_words_do_not(load):
    tags = ["sunny forest", "sunny forest river", "thick_fog", "sunny bare_soil river"]
    for keys in ({}, {"multi_label": True}):
        assert offered(load, labelled(tags), **keys)[0] == {"label_separator": ("space",)}
    assert samples(load(labelled(tags), label_separator="space"))[3].labels == ["sunny", "bare soil", "river"]
    names = [f"{colour} {shape}" for colour in ("red", "tan", "blue") for shape in ("dot", "bar", "ring")]
    for cells in (names, ["apple", "red apple", "green apple"]):
        assert [each.label for each in samples(load(labelled(cells)))] == cells


@pytest.mark.parametrize("keys", [{}, {"caption_key": ("Title",), "group_key": "Handle"}])
def test_a_products_further_pictures_take_its_title_and_its_group(keys, tmp_path, load):
    rows = [
        (f"tile-{n // 2}", "" if n % 2 else f"Tile {n}", put(f"{n}.jpg", picture(n)), "") for n in range(6)
    ]
    rows.insert(1, ("tile-0", "", "", ""))  # another size of it
    path = tmp_path / put("t.csv", as_csv(("Handle", "Title", "Image Src", "Image Alt Text"), rows))
    found = [(each.captions, each.group) for each in samples(load(path, **keys))]
    assert found == [((f"Tile {n - n % 2}",), f"tile-{n // 2}") for n in range(6)]


def test_a_scan_with_no_label_does_not_take_that_of_its_patient(tmp_path, load):
    cells = [("ann", "clear"), ("ann", "shadow"), ("bob", "clear"), ("bob", "")]
    rows = [(put(f"{n}.jpg", picture(n)), *row) for n, row in enumerate(cells)]
    path = tmp_path / put("t.csv", as_csv(("image", "patient", "label"), rows))
    assert list(captions(load(path, group_key="patient"))) == ["0.jpg", "1.jpg", "2.jpg"]


def test_roboflows_versions_of_a_photograph_stay_on_one_side(tmp_path, cache):
    for n in range(24):
        put(f"set/{'ab'[n // 12]}/p{n // 3}_jpg.rf.{n * 7919:032x}.jpg", picture(n))
    sets = open_datasets(DataConfig("folder", (str(tmp_path / "set"),), val_fraction=0.3), cache, 0)
    train, val = (
        {each.key.partition(".rf.")[0] for each in samples(side)} for side in (sets.train, sets.val)
    )
    assert val and not train & val


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("my images/{n}.jpg {label}", "a photo of a tit."),
        ("my images/{n}.jpg   {label} ", "a photo of a tit."),
        ("my images/{n}.jpg a tile, no. {n}", "a tile, no. 1"),
    ],
)
def test_a_plain_list_of_paths(line, expected, tmp_path, load):
    for n in range(4):
        put(f"my images/{n}.jpg", picture(n))
    path = put("train.txt", "".join(line.format(n=n, label=n % 2) + "\n" for n in range(4)))
    names = ("finch", "tit") if "label" in line else ()
    found = captions(load(tmp_path / path, class_names=names))
    assert (len(found), found["my images/1.jpg"]) == (4, [expected])


@pytest.mark.parametrize("name", ["no suffix", "camel case", "any name", "by split"])
def test_a_list_of_splits_beside_a_table_stops_the_run_too(name, tmp_path, load):
    rows = [(put(f"set/images/{path}", picture(path))[11:], f"a bird, {path[-5]}") for path in PATHS]
    table = tmp_path / put("set/entries.csv", as_csv(("image", "caption"), rows))
    assert list(captions(load(table))) == PATHS
    for path, text in LISTS[name].items():
        put(f"set/{path}", text)
    assert [list(captions(load(table, **keys))) for keys in offered(load, table)] == [TRAINED, PATHS]
