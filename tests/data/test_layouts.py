import contextlib
import json
import shlex
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clipft.config.schema import CacheConfig, DataConfig
from clipft.data.datasets import open_dataset, open_datasets
from clipft.data.sources.layout import TRAINING, VALIDATION
from clipft.errors import AmbiguousData, DataError
from data.kit import captions, encoded, noise, pairs, picture, samples, skips, tar_bytes, train, write_files
from data.layouts import DOUBTFUL, LAYOUTS, WITH_SPLITS, as_csv, as_parquet, class_folders, put, stored

PAIRS = [(picture(number), f"a tile, in shade {number} of grey") for number in range(8)]
TRAIN, TEST = PAIRS[:6], PAIRS[6:]


def read(location, cache, role=TRAINING, **keys):
    """Every pair, as the picture's bytes and the caption."""
    found = samples(open_dataset((str(Path(location).absolute()),), DataConfig(**keys), cache, role))
    return sorted((each.picture.read(), text) for each in found if not each.problem for text in each.captions)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_its_training_pairs_as_it_is(name, cache):
    assert read(LAYOUTS[name](TRAIN, TEST), cache) == sorted(TRAIN)


@pytest.mark.parametrize("name", sorted(WITH_SPLITS))
def test_validation_takes_its_own_split_and_a_key_overrides(name, cache):
    location = LAYOUTS[name](TRAIN, TEST)
    other = "val" if "flag" in name else "test"
    assert read(location, cache, VALIDATION) == read(location, cache, split=(other,)) == sorted(TEST)
    assert read(location, cache, split=("all",)) == sorted(PAIRS)
    with pytest.raises(DataError, match="Its splits are"):
        read(location, cache, split=("spring",))


WORDS = [
    "train",
    "test",
    "007",
    "None",
    "café",
    "猫",
    "a,b",
    '"quoted"',
    "it's",
    "<b>",
    "${x}",
    "{}",
    "12/3",
    "photo.jpg",
    "#1",
    "[x]",
    "\\n",
    ";",
    "|",
    "dog",
]


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(
    st.sampled_from(sorted(LAYOUTS)),
    st.lists(st.lists(st.sampled_from(WORDS), min_size=1, max_size=5).map(" ".join), min_size=4, max_size=8),
    st.sampled_from(["plain", "my photos (2)", "données/test", "train/猫"]),
)
def test_any_layout_gives_the_same_pairs_whatever_its_captions_and_its_place(name, texts, above):
    if name == "ids_and_dates_beside_an_unnamed_caption":  # only words show that this column has the captions
        texts = [f"a {text} tile" for text in texts]
    written = [(picture(number), text) for number, text in enumerate(texts)]
    with tempfile.TemporaryDirectory() as scratch:
        (home := Path(scratch, "a/b", above)).mkdir(parents=True)
        with contextlib.chdir(home):
            location = LAYOUTS[name](written[2:], written[:2])
            assert read(location, CacheConfig(dir=f"{scratch}/cache")) == sorted(written[2:])


def offered_readings(location, command, capsys):
    """How many commands the refusal gives. Each must work, and give other samples."""
    assert command("pack", f"src={location}", "out=packed", "data.workers=0", "overwrite=true") == 2
    offered = [line for line in capsys.readouterr().err.splitlines() if line.startswith("  clipft pack ")]
    readings = set()
    for line in offered:
        assert command(*shlex.split(line)[1:]) == 0
        readings.add(Path("packed/000000.tar").read_bytes())
    assert len(readings) == len(offered)
    return len(offered)


def two_tables():
    rows = [(Path(path).name, text) for path, text in stored(TRAIN, "set/{}.jpg")]
    put("set/human.csv", as_csv(("image", "caption"), rows))
    put("set/machine.csv", as_csv(("image", "caption"), [(name, text.upper()) for name, text in rows]))


def a_table_and_caption_files():
    two_tables()
    Path("set/machine.csv").unlink()
    write_files(Path("set"), [(f"{number}.txt", f"tag {number}") for number in range(len(TRAIN))])


def two_kinds_of_caption_file():
    write_files(Path("set"), [*pairs(range(4)), *((f"{n}.caption", f"a long one, {n}") for n in range(4))])


def two_subsets():
    for language in ("de", "en"):
        rows = [{"image": {"bytes": image}, "text": f"{language} {text}"} for image, text in TRAIN]
        put(f"set/{language}/train-00000.parquet", as_parquet(rows))


def splits_of_other_names():
    rows = stored(TRAIN, "set/{}.jpg")
    cells = [(Path(path).name, text, ("spring", "autumn")[n % 2]) for n, (path, text) in enumerate(rows)]
    put("set/metadata.csv", as_csv(("file_name", "text", "split"), cells))


@pytest.mark.parametrize(
    "make",
    [two_tables, a_table_and_caption_files, two_kinds_of_caption_file, two_subsets, splits_of_other_names],
)
def test_several_readings_are_refused_with_a_command_for_each_that_works(make, command, capsys):
    make()
    assert offered_readings("set", command, capsys) >= 2


@pytest.mark.parametrize("cell", ["set_train_0004", "2021-03-04", "/old/place/4.txt", "12 May 2020 10:00"])
def test_ids_dates_and_paths_are_never_taken_for_captions(load, cell):
    put("t.csv", as_csv(("image", "other"), [(path, cell) for path, _ in stored(TRAIN, "{}.jpg")]))
    with pytest.raises(DataError, match="no caption column is found"):
        load(Path("t.csv").absolute())


def test_bare_names_two_folders_down_are_refused_until_the_image_folder_is_named(tmp_path, load):
    names = [Path(put(f"set/img/{n % 3}/{n}.jpg", picture())).name for n in range(4)]
    table = tmp_path / put("set/t.csv", as_csv(("image", "caption"), [(name, "a tile") for name in names]))
    with pytest.raises(DataError, match=r"data\.image_root"):
        load(table)
    assert len(captions(load(table, image_root=str(tmp_path / "set/img")))) == 4


def test_another_splits_table_is_not_for_a_folder_that_has_the_same_names(cache):
    LAYOUTS["tables_beside_folders_of_equal_names"](TRAIN, TEST)
    assert read("set/train_images", cache) == sorted(TRAIN)
    assert read("set/test_images", cache) == sorted(TEST)


def test_ids_that_name_a_split_are_no_split_column(tmp_path, load):
    put("a.jpg", picture())
    put(
        "t.csv",
        as_csv(("record", "image", "text"), [(f"train_{n:04}", "a.jpg", f"x {n}") for n in range(300)]),
    )
    assert [len(texts) for texts in captions(load(tmp_path / "t.csv")).values()] == [300]


@pytest.mark.parametrize("cell", ["['a dog' \"it's\"]", '["a dog", null, "it\'s"]'])
def test_a_list_in_a_cell_as_numpy_and_json_write_it(tmp_path, load, cell):
    path = put("t.csv", as_csv(("image", "caption"), [(put("a.jpg", picture()), cell)]))
    assert captions(load(tmp_path / path)) == {"a.jpg": ["a dog", "it's"]}


def test_half_an_emoji_costs_only_itself(tmp_path, load):
    rows = [{"image": put("a.jpg", picture()), "text": text} for text in ("a \ude00", "b 😀", "c \\ude00")]
    found = captions(load(tmp_path / put("t.json", json.dumps(rows))))
    assert found == {"a.jpg": ["a \ufffd", "b 😀", "c \\ude00"]}


def test_a_prompt_is_not_taken_for_the_caption_beside_its_response(tmp_path, load):
    rows = [(put("a.jpg", picture()), "Describe this.", "a tile")]
    with pytest.raises(AmbiguousData, match="'prompt' or 'response'"):
        load(tmp_path / put("t.csv", as_csv(("image", "prompt", "response"), rows)))


def test_a_caption_file_is_chosen_by_its_key(tmp_path, load):
    two_kinds_of_caption_file()
    assert captions(load(tmp_path / "set", caption_key=("caption",)))["2"] == ["a long one, 2"]
    assert captions(load(tmp_path / "set", caption_key=("txt",)))["2"] == ["caption 2"]


def test_a_caption_a_line(tmp_path, load):
    path = tmp_path / put("0.tar", tar_bytes([("a.jpg", picture()), ("a.txt", "one\r\ntwo\n\nthree\n")]))
    with pytest.raises(AmbiguousData, match=r"data\.caption_lines=each"):
        load(path)
    readings = {"whole": ["one two three"], "each": ["one", "two", "three"], "first": ["one"]}
    for lines, expected in readings.items():
        dataset = load(path, caption_lines=lines)
        assert (captions(dataset), dataset.notes) == ({"a": expected}, [])


def test_a_few_captions_of_several_lines_are_joined(tmp_path, load):
    write_files(tmp_path, [*pairs(range(3)), ("0.txt", "a long\ncaption")])
    assert captions(load(tmp_path))["0"] == ["a long caption"]


def test_captions_in_a_parallel_folder_are_used_or_named(cache):
    assert read(DOUBTFUL["captions_in_a_parallel_folder"](TRAIN, TEST), cache) == sorted(TRAIN)
    with pytest.raises(AmbiguousData, match=r"text/cat/0\.txt may be a caption"):
        read("set/images", cache)


@pytest.mark.parametrize("name", sorted(set(DOUBTFUL) - {"captions_in_a_parallel_folder"}))
def test_a_doubt_stops_the_run_with_commands_that_work(name, command, capsys):
    assert offered_readings(DOUBTFUL[name](TRAIN, TEST), command, capsys) >= 1


@pytest.mark.parametrize("labels", [("Cat", "Dog"), ("tabby", "puppy"), ("0", "1")])
def test_a_table_that_agrees_with_the_class_folders_is_no_second_reading(labels, tmp_path, load):
    put(
        "labels.csv",
        as_csv(("image", "label"), [(p, labels[n % 2]) for n, p in enumerate(class_folders(TRAIN))]),
    )
    assert [sample.label for sample in samples(load(tmp_path / "set/images"))] == [*labels] * 3


def test_notes_and_boxes_beside_class_folders_raise_no_doubt(tmp_path, load):
    for path in class_folders(TRAIN, ("mask", "no_mask")):
        put(f"set/labels/{Path(path).stem}.txt", "0 0.5 0.5 0.1 0.1")
    put("set/README.txt", "Pictures like 0.jpg")
    assert {sample.label for sample in samples(load(tmp_path / "set"))} == {"mask", "no mask"}


def test_clip_benchmarks_classes_get_the_names_beside_them(tmp_path, load):
    put("set/classnames.txt", "cat\nsea_lake\n")
    put("set/train/0.tar", tar_bytes([("a.webp", picture(0, "WEBP")), ("a.cls", "1")]))
    for location in ("set", "set/train", "set/train/0.tar"):
        assert captions(load(tmp_path / location)) == {"a": ["a photo of a sea lake."]}


def test_a_kohya_picture_with_no_caption_file_gets_its_folders_words(tmp_path, load):
    write_files(tmp_path / "set/10_sks dog", [*pairs([0]), ("1.jpg", picture(1))])
    assert list(captions(load(tmp_path / "set")).values()) == [["caption 0"], ["sks dog"]]


def test_class_folders_inside_splits_and_a_class_named_train(tmp_path, load):
    names = ["set/train/cat/0.jpg", "set/train/dog/1.jpg", "set/test/cat/2.jpg", "set/test/dog/3.jpg"]
    names += ["vehicles/train/0.jpg", "vehicles/bus/1.jpg"]
    write_files(tmp_path, [(name, picture(name)) for name in names])
    assert [(s.key, s.label) for s in samples(load(tmp_path / "set"))] == [
        ("train/cat/0", "cat"),
        ("train/dog/1", "dog"),
    ]
    assert [sample.label for sample in samples(load(tmp_path / "vehicles"))] == ["bus", "train"]


def test_a_column_for_each_class(tmp_path, load):
    stored(TRAIN, "{}.jpg")
    put("_classes.csv", "filename, cat, dog\n0.jpg, 1, 0\n1.jpg, 0, 1\n")
    assert [sample.label for sample in samples(load(tmp_path / "_classes.csv"))] == ["cat", "dog"]


def test_another_folders_pictures_are_warned_of(tmp_path, load):
    stored(TRAIN, "cats/{}.jpg")
    (note,) = load(tmp_path / put("dogs/t.csv", "image,caption\n0.jpg,a dog\n1.jpg,a pup\n")).notes
    assert str(tmp_path / "cats") in note and "data.image_root" in note


def test_a_bad_row_costs_only_that_row(tmp_path, load):
    stored(TRAIN, "{}.jpg")
    lines = ["caption,image", "x,0.jpg", "red, green,1.jpg", '"a 12" pizza","2.jpg"', "y,3.jpg"]
    dataset = load(tmp_path / put("t.csv", "\n".join(lines)))
    assert (list(captions(dataset)), list(skips(dataset))) == (["0.jpg", "3.jpg"], ["line 3", "line 4"])
    rows = [{"image": "0.jpg", "text": "x"}, 7, {"image": "1.jpg", "text": float("nan")}]
    dataset = load(tmp_path / put("t.json", json.dumps(rows)))
    assert (list(captions(dataset)), list(skips(dataset))) == (["0.jpg"], ["entry 2", "1.jpg"])


def test_a_comma_in_the_last_column_is_part_of_it_where_that_is_the_caption(tmp_path, load):
    stored(TRAIN, "images/50{}.jpg")
    path = tmp_path / put("t.csv", "id,kind,shown\n500,Shirts,blue\n501,Shirts,red, slim fit\n")
    assert list(captions(load(path, caption_key=("shown",))).values()) == [["blue"], ["red, slim fit"]]


def test_text_that_is_cut_inside_a_letter_keeps_the_rest(tmp_path, load):
    path = put("0.tar", tar_bytes([("a.jpg", picture()), ("a.txt", "crème brûlée au café".encode()[:-1])]))
    assert captions(load(tmp_path / path)) == {"a": ["crème brûlée au caf"]}


def test_files_that_differ_anywhere_are_different_pictures(tmp_path, cache):
    for number in range(40):
        scan = noise(0, (128, 128))
        scan.putpixel((number, 30), (1, 2, 3))
        write_files(tmp_path, [(f"set/{number}.bmp", encoded(scan, "BMP")), (f"set/{number}.txt", "a scan")])
    data = DataConfig("folder", (str(tmp_path / "set"),), val_fraction=0.25, find_copies=False)
    assert open_datasets(data, cache, 0).val.size == 10


def test_phone_pictures(tmp_path, load):
    pytest.importorskip("pillow_heif").register_heif_opener()
    write_files(tmp_path / "set", [("IMG_1.HEIC", picture(0, "HEIF", (64, 64))), ("IMG_1.txt", "a phone")])
    for workers in (0, 1):
        (batch,) = train(load(tmp_path / "set"), workers=workers)
        assert (batch.keys, batch.skipped) == (["IMG_1"], [])


def test_ambiguity_is_a_data_error_in_python_too(tmp_path, load):
    two_tables()
    with pytest.raises(AmbiguousData, match=r"data=table data\.train=.*human\.csv"):
        load(tmp_path / "set")


@pytest.mark.parametrize("has_both", [True, False])
def test_two_folders_that_a_tables_paths_could_start_in_stop_for_a_choice(cache, has_both):
    for number in range(8):
        for side, folder in enumerate(("a", "images")):  # `a` is no word of `data.csv`
            if has_both or side == number % 2:
                put(f"set/{folder}/p/{number}.jpg", picture(number + 20 * side))
    put("set/data.csv", as_csv(("image", "caption"), [(f"p/{number}.jpg", "a tile") for number in range(8)]))
    with pytest.raises(AmbiguousData, match="image folder could be"):
        read("set/data.csv", cache)
