"""A detector's boxes as labels, and the files in a folder that have no role."""

import json

import pytest

from clipft.config.schema import DataConfig
from clipft.data.datasets import open_datasets
from clipft.errors import AmbiguousData, DataError
from data.kit import picture, samples, skips, zip_bytes
from data.layouts import put

NAMES = ["bolt", "hex nut", "washer"]
SHOWN = [[0], [1], [2], [1, 0], [2], [0]]  # the classes in each picture


def yolo(classes):
    return "".join(f"{number} 0.5 .25 1 1.5e-02\r\n" for number in classes * 2)


def voc(classes):
    boxes = "".join(f"<object><name>{NAMES[n]}</name><part><name>rim</name></part></object>" for n in classes)
    return f"\ufeff<annotation><filename>x.jpg</filename>{boxes}</annotation>"


def labelme(classes):
    return json.dumps({"shapes": [{"label": NAMES[n], "points": []} for n in classes], "imagePath": "x.jpg"})


def kitti(classes):
    return "".join(
        f"{name} 0.00 0 -1.58 587 173 614 200\n" for name in [*(NAMES[n] for n in classes), "DontCare"]
    )


LISTED = "\n".join(NAMES)
SETS = {  # where the pictures are, where their boxes are, their form, and the file that names the classes
    "ultralytics": ("images/train", "labels/train/{}.txt", yolo, {"data.yaml": f"nc: 3\nnames: {NAMES}"}),
    "mapping": ("images/train", "labels/train/{}.txt", yolo, {"a.yml": f"names: {dict(enumerate(NAMES))}"}),
    "roboflow": ("train/images", "train/labels/{}.txt", yolo, {"data.yaml": f"names: {NAMES}"}),
    "labelimg": ("photos", "photos/{}.TXT", yolo, {"photos/classes.txt": LISTED}),
    "commas": ("obj", "obj/{}.txt", lambda classes: yolo(classes).replace(" ", ","), {"obj.names": LISTED}),
    "tabs": ("obj", "obj/{}.txt", lambda classes: kitti(classes).replace(" ", "\t"), {}),
    "darknet": ("obj", "obj/{}.txt", yolo, {"obj.names": LISTED}),
    "voc": ("JPEGImages", "Annotations/{}.xml", voc, {}),
    "voc beside": ("photos", "photos/{}.xml", voc, {}),
    "labelme": ("photos", "photos/{}.json", labelme, {}),
    "kitti": ("image_2", "label_2/{}.txt", kitti, {}),
}


def detection_set(name):
    folder, boxes, form, others = SETS[name]
    files = {f"{folder}/{n}.jpg": picture(n) for n in range(len(SHOWN))} | others
    return files | {boxes.format(n): form(classes) for n, classes in enumerate(SHOWN)}


def written(files):
    for path, content in files.items():
        put(f"set/{path}", content)


def labels(dataset):
    return [list(sample.labels) for sample in samples(dataset)]


@pytest.mark.parametrize("name", SETS)
def test_the_classes_of_a_pictures_boxes_are_its_labels(name, tmp_path, load):
    written(files := detection_set(name))
    put("set.zip", zip_bytes(files.items()))
    for location in ("set", f"set/{SETS[name][0]}", "set.zip"):
        dataset = load(tmp_path / location)
        assert labels(dataset) == [[NAMES[number] for number in classes] for classes in SHOWN]
        assert sorted(dataset.sources_read[0].classes) == NAMES


def test_each_split_has_its_own_boxes_though_their_names_are_the_same(tmp_path, cache):
    files = detection_set("ultralytics") | {"images/val/0.jpg": picture(9), "labels/val/0.txt": yolo([2])}
    written(files | {"images/test/1.jpg": picture(10)})
    both = (str(tmp_path / "set"),)
    assert labels(open_datasets(DataConfig("folder", both, both), cache, 0).val) == [["washer"]]
    assert open_datasets(DataConfig("folder", both, split=("all",)), cache, 0).train.size == len(SHOWN) + 1


def test_a_background_is_passed_over_a_damaged_file_is_skipped_and_an_edit_is_seen(tmp_path, load):
    written(detection_set("ultralytics") | {"labels/train/0.txt": "", "labels/train/1.txt": "1 0.5"})
    dataset = load(location := tmp_path / "set/images/train")
    assert dataset.sources_read[0].findings.passed_over["pictures with no boxes"] == 1
    assert "its boxes cannot be read" in skips(dataset)["1"]
    put("set/labels/train/0.txt", yolo([2]))
    assert labels(load(location, class_names=("a", "b", "c")))[0] == ["c"]


def test_one_odd_file_does_not_make_captions_of_the_boxes_beside_it(tmp_path, load):
    written(detection_set("tabs") | {"obj/1.txt": "nothing here"})
    dataset = load(tmp_path / "set")
    assert labels(dataset)[0] == ["bolt"]
    assert list(skips(dataset)) == ["obj/1"]


def test_the_list_of_classes_is_the_nearest_to_the_boxes(tmp_path, load):
    written(detection_set("roboflow") | {"train/old/coco.names": "person\nbicycle\ncar"})
    put("labels.txt", "x\ny\nz")
    for location in ("set", "set/train"):
        assert sorted(load(tmp_path / location).sources_read[0].classes) == NAMES


@pytest.mark.parametrize("place", ["images", "text"])
def test_captions_may_hold_numbers_but_numbers_are_no_captions(place, tmp_path, load):
    written({f"images/{n}.jpg": picture(n) for n in range(4)})
    written({f"{place}/{n}.txt": f"a red shoe, in sizes {n}, 7, 8, 9 and more" for n in range(6)})
    dataset = load(tmp_path / "set")
    assert [len(each.captions) for each in samples(dataset)] == [1] * 4
    assert dataset.sources_read[0].findings.passed_over == {".txt files": 2}
    written({f"{place}/{n}.txt": f"{n}0\t20\t30    40\t7" for n in range(6)})
    with pytest.raises(DataError, match="is no caption"):
        load(tmp_path / "set")


def test_a_splits_name_gives_no_role_to_a_file_that_is_no_list(tmp_path, load):
    written({f"{NAMES[n % 2]}/{n}.jpg": picture(n) for n in range(4)})
    written({f"bolt/train_{n}.exr": b"\xff" for n in range(4)})
    with pytest.raises(AmbiguousData, match="have no role"):
        load(tmp_path / "set")


def test_class_folders_and_boxes_that_say_more_stop_for_a_choice(tmp_path, load):
    for n, classes in enumerate(SHOWN):
        written(
            {
                f"{['day', 'night'][n % 2]}/{n}.{end}": each
                for end, each in (("jpg", picture(n)), ("xml", voc(classes)))
            }
        )
    with pytest.raises(AmbiguousData, match=r"(?s)data\.label_key=folder.*data\.label_key=boxes"):
        load(tmp_path / "set")
    assert labels(load(tmp_path / "set", label_key=("folder",)))[0] == ["day"]
    assert labels(load(tmp_path / "set", label_key=("boxes",)))[0] == ["bolt"]


@pytest.mark.parametrize(
    ("name", "content", "what"),
    [
        ("{kind}/{n}.xml", "<dicom><age>40</age></dicom>", "it begins '<dicom>"),
        ("labels/{n}.txt", "10 20 30 40 1", "it begins '10 20 30 40 1'"),
        ("{kind}/{n}.txt", "1,10,20,30,40", "it begins '1,10,20,30,40'"),
        ("{kind}/clip{n}.mp4", b"\0\0\0\x18ftyp\xff", "is video/mp4"),
        ("{kind}/raw{n}.nii", b"\x5c\x01\xff", "6 .nii files have no role"),
    ],
)
def test_files_with_no_role_stop_the_run_and_are_named(name, content, what, tmp_path, load):
    for n in range(6):
        written({f"{'ab'[n % 2]}/{n}.jpg": picture(n), name.format(kind="ab"[n % 2], n=n): content})
    with pytest.raises(AmbiguousData, match=what):
        load(tmp_path / "set")
    for keys in ({"label_key": ("folder",)}, {"exclude": ("*" + name[-4:],)}):
        assert labels(load(tmp_path / "set", **keys)) == [["a"]] * 3 + [["b"]] * 3


def test_what_viewers_leave_among_pictures_stops_nothing(tmp_path, load):
    for n in range(6):
        left = (f"{n}.jpg:Zone.Identifier", f"{n}.AAE", "Thumbs.db", "README.txt")
        written({f"{'abcdef'[n]}/{name}": "x" for name in left} | {f"{'abcdef'[n]}/{n}.jpg": picture(n)})
    assert load(tmp_path / "set").size == 6


def test_a_folder_with_no_pictures_says_what_its_files_are(tmp_path, load):
    written({f"{n}.pdf": b"%PDF\xff" for n in range(3)})
    with pytest.raises(DataError, match="is application/pdf, which clipft does not read"):
        load(tmp_path / "set")


def test_cocos_boxes_are_labels_unless_it_has_captions_too(tmp_path, load):
    images = [{"id": n, "file_name": f"{n}.jpg"} for n in range(len(SHOWN) + 1)]  # the last is a background
    written({f"train2017/{each['file_name']}": picture(each["id"]) for each in images})
    boxes = [
        {"image_id": n, "category_id": 7 + k, "bbox": [1, 2, 3, 4]}
        for n, own in enumerate(SHOWN)
        for k in own
    ]
    classes = [{"id": 7 + number, "name": name} for number, name in enumerate(NAMES)]
    document = {"images": images, "annotations": boxes, "categories": classes}
    table = put("set/annotations/instances_train2017.json", json.dumps(document))
    for location in (table, "set"):
        assert labels(load(tmp_path / location)) == [[NAMES[number] for number in own] for own in SHOWN]
    document["annotations"] = [{"image_id": each["id"], "caption": "a small part"} for each in images]
    put("set/annotations/captions_train2017.json", json.dumps(document))
    assert {each.captions for each in samples(load(tmp_path / "set"))} == {("a small part",)}
