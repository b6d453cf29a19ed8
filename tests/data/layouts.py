"""One set of pairs, written in the layouts that people publish.

A writer takes the training pairs and the test pairs, each a list of (picture, caption). It writes into the
working directory, and returns the location to train on. Layouts with no splits leave the test pairs out.
"""

import csv
import io
import json
from pathlib import Path
from xml.etree import ElementTree

import pyarrow
import pyarrow.parquet

from data.kit import tar_bytes, write

LAYOUTS = {}
WITH_SPLITS = set()


def layout(writer):
    LAYOUTS[writer.__name__] = writer
    return writer


def split_layout(writer):
    WITH_SPLITS.add(writer.__name__)
    return layout(writer)


def put(path, content):
    write(Path(path), content)
    return path


def stored(pairs, pattern, start=0):
    """Writes the pictures, and gives each caption with its picture's path."""
    return [(put(pattern.format(n), image), text) for n, (image, text) in enumerate(pairs, start)]


def by_split(train, test):
    return ("train", train, 0), ("test", test, len(train))


def below(folder, rows):
    return [(path.removeprefix(f"{folder}/"), text) for path, text in rows]


def stored_in(folder, pairs):
    """Every folder gets the same bare names."""
    return below(folder, stored(pairs, f"{folder}/{{}}.jpg"))


def as_csv(header, rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows([header, *rows])
    return file.getvalue()


def as_lines(objects):
    return "".join(json.dumps(each) + "\n" for each in objects)


def as_parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


def members(pairs, start=0):
    return [
        member
        for n, (image, text) in enumerate(pairs, start)
        for member in ((f"{n:09}.jpg", image), (f"{n:09}.txt", text))
    ]


@layout
def table_among_folders(train, _):
    rows = [(put(f"set/shelf {n % 2}/{n}.jpg", image), text) for n, (image, text) in enumerate(train)]
    put("set/labels.tsv", as_csv(("file", "caption"), below("set", rows), delimiter="\t"))
    return "set"


@layout
def table_above_the_folder(train, _):
    put("set/captions.csv", as_csv(("image", "text"), below("set", stored(train, "set/images/{}.jpg"))))
    return "set/images"


@layout
def table_of_bare_names(train, _):
    rows = [(put(f"set/{n % 3}/{n}.jpg", image), text) for n, (image, text) in enumerate(train)]
    return put("set/t.csv", as_csv(("image", "caption"), [(Path(path).name, text) for path, text in rows]))


@layout
def ids_and_dates_beside_an_unnamed_caption(train, _):
    rows = below("set", stored(train, "set/{}.jpg"))
    cells = [(f"rec_{n:05}", path, f"2021-03-{n + 1:02}", text) for n, (path, text) in enumerate(rows)]
    return put("set/t.csv", as_csv(("record", "Bild", "taken", "Beschreibung"), cells))


@split_layout
def split_column(train, test):
    cells = [
        (*row, name.upper())
        for name, pairs, start in by_split(train, test)
        for row in below("set", stored(pairs, "set/{}.jpg", start))
    ]
    return put("set/t.csv", as_csv(("image", "caption", "subset"), cells[::-1]))


@split_layout
def split_flag(train, test):
    cells = [
        (*row, name == "test")
        for name, pairs, start in by_split(train, test)
        for row in below("set", stored(pairs, "set/{}.jpg", start))
    ]
    return put("set/t.csv", as_csv(("image", "caption", "is_valid"), cells))


@split_layout
def a_table_for_each_split(train, test):
    for name, pairs, start in by_split(train, test):
        rows = below("set", stored(pairs, "set/images/{}.jpg", start))
        put(f"set/{name}.csv", as_csv(("image", "caption"), rows))
    return "set"


@split_layout
def karpathy(train, test):
    images = [
        {"filepath": f"{name}2014", "filename": Path(path).name, "imgid": n, "cocoid": 900 + n}
        | {"split": "restval" if name == "train" and n % 2 else name, "sentids": [n]}
        | {"sentences": [{"tokens": text.split(), "raw": text, "imgid": n, "sentid": n}]}
        for name, pairs, start in by_split(train, test)
        for n, (path, text) in enumerate(stored(pairs, f"set/{name}2014/{{}}.jpg", start))
    ]
    return put("set/dataset_coco.json", json.dumps({"images": images, "dataset": "coco"}))


@split_layout
def coco(train, test):
    for name, pairs, start in by_split(train, test):
        rows = list(enumerate(stored(pairs, f"set/{name}2017/{{}}.jpg", start)))
        images = [{"id": n, "file_name": Path(path).name} for n, (path, _) in rows]
        notes = [{"id": n, "image_id": n, "caption": text} for n, (_, text) in rows]
        put(f"set/annotations/captions_{name}2017.json", json.dumps({"images": images, "annotations": notes}))
    return "set"


@layout
def llava(train, _):
    def turns(text):
        said = ("<image>\nDescribe it.", text, "Anything else?", "No, there is nothing else.")
        return [{"from": ("human", "gpt")[n % 2], "value": value} for n, value in enumerate(said)]

    rows = below("set/images", stored(train, "set/images/{:06}.jpg"))
    records = [{"id": Path(path).stem, "image": path, "conversations": turns(text)} for path, text in rows]
    return put("set/chat.json", json.dumps(records))


@layout
def chat_messages(train, _):
    def turns(text):
        asked = [{"type": "image"}, {"type": "text", "text": "What is this?"}]
        answer = [{"type": "text", "text": text}]
        return [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]

    rows = below("set", stored(train, "set/{}.jpg"))
    return put("set/chat.jsonl", as_lines({"messages": turns(text), "images": [path]} for path, text in rows))


@split_layout
def hub_parquet(train, test):
    put("set/README.md", "A data set")
    for name, pairs, _ in by_split(train, test):
        for part in range(2):
            rows = [{"image": {"bytes": image, "path": None}, "text": text} for image, text in pairs[part::2]]
            put(f"set/data/{name}-{part:05}-of-00002.parquet", as_parquet(rows))
    return "set"


@split_layout
def hub_metadata_at_the_root(train, test):
    rows = [
        row for name, pairs, start in by_split(train, test) for row in stored(pairs, f"set/{name}/{{}}.jpg")
    ]
    put("set/metadata.jsonl", as_lines({"file_name": p, "text": text} for p, text in below("set", rows)))
    return "set"


@layout
def hub_metadata_above_the_split(train, test):
    return hub_metadata_at_the_root(train, test) + "/train"


@split_layout
def hub_metadata_in_each_split(train, test):
    for name, pairs, _ in by_split(train, test):
        rows = stored_in(f"set/{name}", pairs)
        put(f"set/{name}/metadata.csv", as_csv(("file_name", "text"), rows))
    return "set"


@layout
def img2dataset_files(train, _):
    rows = stored(train, "set/00000/{:09}.jpg")
    for path, text in rows:
        put(path.replace(".jpg", ".txt"), text)
        put(path.replace(".jpg", ".json"), json.dumps({"caption": text, "key": Path(path).stem}))
    log = [{"caption": text, "url": "http://127.0.0.1/a.jpg", "key": Path(path).stem} for path, text in rows]
    put("set/00000.parquet", as_parquet([row | {"status": "success"} for row in log]))
    put("set/00000_stats.json", json.dumps({"count": len(rows), "successes": len(rows)}))
    return "set"


@layout
def img2dataset_shards(train, _):
    put("set/00000.tar", tar_bytes(members(train)))
    put("set/00000.parquet", as_parquet([{"caption": text, "status": "success"} for _, text in train]))
    put("set/00000_stats.json", json.dumps({"successes": len(train)}))
    return "set"


@layout
def img2dataset_parquet(train, _):
    rows = [{"caption": "lost", "url": "http://127.0.0.1/x.jpg", "status": "failed_to_download", "jpg": None}]
    rows += [rows[0] | {"caption": text, "status": "success", "jpg": image} for image, text in train]
    put("set/00000.parquet", as_parquet(rows))
    return "set"


@layout
def kohya(train, _):
    for path, text in stored(train, "set/img/10_sks dog/{}.png"):
        put(path.replace(".png", ".txt"), text)
        put(path.replace(".png", ".npz"), b"latents")
    return "set"


@layout
def kohya_metadata(train, _):
    rows = below("set", stored(train, "set/{}.png"))
    put("set/meta_cap.json", json.dumps({Path(path).stem: {"caption": text} for path, text in rows}))
    return "set"


@split_layout
def clip_benchmark(train, test):
    put("set/dataset_type.txt", "retrieval")
    for name, pairs, start in by_split(train, test):
        put(f"set/{name}/nshards.txt", "1")
        put(f"set/{name}/0.tar", tar_bytes(members(pairs, start)))
    return "set"


@layout
def label_studio(train, _):
    def task(number, path, text):
        result = {"from_name": "caption", "to_name": "image", "type": "textarea", "value": {"text": [text]}}
        annotation = {"id": number, "result": [result], "created_at": "2024-05-01T10:00:00Z"}
        address = f"/data/upload/3/0a1b2c3d-{Path(path).name}"
        cancelled = {"result": [result | {"value": {"text": ["no good"]}}], "was_cancelled": True}
        return {"id": number, "data": {"image": address}, "annotations": [cancelled, annotation]}

    rows = enumerate(stored(train, "set/images/{}.jpg"))
    return put("set/project-3.json", json.dumps([task(number, *row) for number, row in rows]))


@layout
def label_studio_csv(train, _):
    rows = enumerate(stored(train, "set/images/{}.jpg"))
    cells = [
        (n, 1, text, "2024-05-01T10:00:00Z", n, f"/data/local-files/?d=images/{Path(path).name}", 3.5)
        for n, (path, text) in rows
    ]
    header = "annotation_id", "annotator", "caption", "created_at", "id", "image", "lead_time"
    return put("set/project-3.csv", as_csv(header, cells))


@layout
def cvat(train, _):
    root = ElementTree.Element("annotations")
    for number, (path, text) in enumerate(stored(train, "set/images/{}.jpg")):
        image = ElementTree.SubElement(root, "image", id=str(number), name=Path(path).name)
        tag = ElementTree.SubElement(image, "tag", label="described")
        ElementTree.SubElement(tag, "attribute", name="caption").text = text
    put("set/annotations.xml", ElementTree.tostring(root, "utf-8", xml_declaration=True))
    return "set"


@split_layout
def a_folder_for_each_flag(train, test):
    rows = [
        (*row, flag)
        for pairs, name, flag in ((train, "train", "N"), (test, "val", "Y"))
        for row in stored_in(f"set/{name}", pairs)
    ]
    return put("set/t.csv", as_csv(("image", "caption", "is_valid"), rows))


@layout
def a_column_names_the_folder(train, _):
    rows = [
        (*row, name)
        for name, pairs in (("cat", train[::2]), ("dog", train[1::2]))
        for row in stored_in(f"set/{name}", pairs)
    ]
    return put("set/t.csv", as_csv(("image", "caption_en", "title"), rows))


@split_layout
def split_folders_with_longer_names(train, test):
    for name, pairs, _ in by_split(train, test):
        for path, text in stored(pairs, f"set/flowers_{name}/{{}}.jpg"):
            put(path.replace(".jpg", ".txt"), text)
    return "set"


@split_layout
def tables_beside_folders_of_equal_names(train, test):
    for name, pairs, _ in by_split(train, test):
        rows = stored_in(f"set/{name}_images", pairs)
        put(f"set/{name}.csv", as_csv(("image", "caption"), rows))
    return "set/*.csv"


@split_layout
def json_by_split(train, test):
    document = {
        name: [
            {"image": path, "text": text, "hash": 2**64, "score": 0.5}
            for path, text in below("set", stored(pairs, "set/{}.jpg", start))
        ]
        for name, pairs, start in by_split(train, test)
    }
    return put("set/t.json", json.dumps(document, indent=1))


@layout
def table_in_a_folder_beside(train, test):
    return coco(train, test) + "/train2017"


@layout
def questions_and_answers(train, _):
    later = {"user": "Is it square?", "assistant": "Yes."}
    rows = below("set", stored(train, "set/{}.jpg"))
    return put(
        "set/t.jsonl",
        as_lines(
            {"image": path, "texts": [{"user": "What?", "assistant": text}, later]} for path, text in rows
        ),
    )


DOUBTFUL = {}  # layouts that the releases read one way in silence, and that now stop for a choice


def doubtful(writer):
    DOUBTFUL[writer.__name__] = writer
    return writer


def class_folders(pairs, names=("cat", "dog"), root="set/images"):
    return [put(f"{root}/{names[n % 2]}/{n}.jpg", image) for n, (image, _) in enumerate(pairs)]


@doubtful
def a_stray_table_of_a_few_pictures(train, _):
    put(
        "predictions.csv",
        as_csv(("image", "label"), [(p, Path(p).parent.name) for p in class_folders(train)[:2]]),
    )
    return "set/images"


@doubtful
def a_table_that_contradicts_the_folders(train, _):
    rows = [(path, ("cat", "dog")[number > 3]) for number, path in enumerate(class_folders(train))]
    put("predictions.csv", as_csv(("image", "label"), rows))
    return "set/images"


@doubtful
def names_above_the_table_and_below_it(train, test):
    stored(train[::-1], "set/{}.jpg")
    return put("set/own/t.csv", as_csv(("image", "caption"), stored_in("set/own/images", train)))


@doubtful
def names_in_two_folders_beside_the_table(train, test):
    stored(test, "set/other/{}.jpg")
    return put("set/t.csv", as_csv(("image", "caption"), stored_in("set/pictures", train)))


@doubtful
def a_caption_on_each_line(train, _):
    for path, text in stored(train, "set/{}.jpg"):
        put(path.replace(".jpg", ".txt"), f"{text}\nanother {text}\n")
    return "set"


@doubtful
def a_bar_in_a_label(train, _):
    rows = [(name, ("red", "red|round")[n % 2]) for n, (name, _) in enumerate(stored_in("set", train))]
    return put("set/t.csv", as_csv(("image", "label"), rows))


@doubtful
def captions_in_a_parallel_folder(train, _):
    for path, (_, text) in zip(class_folders(train), train, strict=True):
        put(path.replace("images", "text").replace(".jpg", ".txt"), text)
    return "set"


@doubtful
def a_list_of_the_test_pictures(train, _):
    put("set/held_out.txt", "\n".join(path.removeprefix("set/") for path in class_folders(train)[:3]))
    return "set"


@doubtful
def folders_that_are_no_classes(train, _):
    class_folders(train, ("part0", "part1"))
    return "set"


@doubtful
def a_split_among_the_classes(train, test):
    class_folders(train, root="set")
    class_folders(test, root="set/test")
    return "set"
