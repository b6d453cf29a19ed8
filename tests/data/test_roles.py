"""The one rule that gives columns their roles, in every kind of source."""

import json
from pathlib import Path

import openpyxl
import pytest

import clipft
from clipft.config.schema import DataConfig
from clipft.data.datasets import open_dataset, open_datasets
from clipft.data.migration import catalog_of
from clipft.data.sources.cells import pictures_in
from clipft.data.sources.layout import TRAINING
from clipft.data.spool import spool
from clipft.errors import AmbiguousData, DataError
from data.kit import picture, samples, tar_bytes, write_files
from data.layouts import as_csv, as_lines, as_parquet, put
from support import ON_CPU

KINDS = ["csv", "untidy", "jsonl", "parquet", "xlsx", "objects", "shard", "files"]
TABLES = KINDS[:6]


@pytest.fixture
def read(cache):
    """Writes these rows as one kind of source, and gives its samples under these overrides."""

    def read(kind, rows, *words):
        data = clipft.load_config("data=demo", *words).data
        for name in {name for row in rows for name in str(row).split("'") if name.endswith(".jpg")}:
            put(name, picture(name)) if name[:-4].removeprefix("img/").isdigit() else None
        header, cells = list(rows[0]), [list(row.values()) for row in rows]
        beside = [
            member
            for n, row in enumerate(rows)
            for member in (
                (f"{n}.jpg", picture(str(row["image"]))),
                (f"{n}.json", json.dumps({name: row[name] for name in row if name != "image"})),
            )
        ]
        if kind == "xlsx":
            book = openpyxl.Workbook()
            for row in (header, *cells):
                book.active.append(row)
            book.save(path := "t.xlsx")
        elif kind == "objects":
            spool(rows, Path(path := "own").absolute(), data, TRAINING, cache)
        elif kind == "files":
            path = write_files(Path("a/b/set"), beside)
        else:
            loud = [name if name[0].isupper() else name.upper() for name in header]
            writers = {
                "csv": lambda: as_csv(header, cells),
                "untidy": lambda: "Spring export;;\r\n\r\n" + as_csv(loud, cells, delimiter=";"),
                "jsonl": lambda: as_lines(rows),
                "parquet": lambda: as_parquet(rows),
                "shard": lambda: tar_bytes(beside),
            }
            path = put("0.tar" if kind == "shard" else f"t.{kind}", writers[kind]())
        return samples(open_dataset((str(Path(path).absolute()),), data, cache))

    return read


def offered(read, *arguments):
    with pytest.raises(AmbiguousData) as stop:
        read(*arguments)
    return [words for _, words in stop.value.readings]


def said(found):
    return [(*each.captions, *each.labels) for each in found]


SHOP = [{"image": f"img/{n}.jpg", "title": f"Mug no. {n}", "category": "ab"[n % 2]} for n in range(4)]
TITLES = [(row["title"],) for row in SHOP]
CATEGORIES = [(f"a photo of a {row['category']}.", row["category"]) for row in SHOP]


@pytest.mark.parametrize("kind", KINDS)
def test_a_title_beside_a_category_stops_and_a_key_chooses_only_one(kind, read):
    assert [said(read(kind, SHOP, *words)) for words in offered(read, kind, SHOP)] == [TITLES, CATEGORIES]
    assert said(read(kind, SHOP, "data.label_key=none")) == TITLES
    assert said(read(kind, SHOP, "data.caption_key=none")) == CATEGORIES
    both = read(kind, SHOP, "data.caption_key=title", "data.label_key=category")
    assert said(both) == [(row["title"], row["category"]) for row in SHOP]


def test_a_text_beside_a_class_in_a_shard_is_a_choice_too(tmp_path, load):
    members = [
        (f"{n}.{end}", each)
        for n in range(3)
        for end, each in (("jpg", picture(n)), ("txt", "a mug"), ("cls", "cup"))
    ]
    path = tmp_path / put("0.tar", tar_bytes(members))
    with pytest.raises(AmbiguousData, match=r"(?s)caption_key=txt.*label_key=cls"):
        load(path)
    assert said(samples(load(path, label_key=("cls",)))) == [("a photo of a cup.", "cup")] * 3


def marked(name, yes, no):
    return [
        {"image": f"img/{n}.jpg", "text": f"{word} {n}", name: flag}
        for n in range(3)
        for word, flag in (("not", no), ("mug", yes))
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_a_pair_that_is_marked_false_is_a_wrong_caption(kind, read):
    rows = marked("label", 1, 0)
    found = read(kind, rows, *offered(read, kind, rows)[0])
    assert said(found) == [(f"mug {n}",) for n in range(3)]
    if kind != "files":  # where each file is a picture of its own
        assert [each.negatives for each in found] == [[f"not {n}"] for n in range(3)]


@pytest.mark.parametrize(
    ("name", "yes", "no"),
    [("passt", "WAHR", "FALSCH"), ("ok", "Yes", "no"), ("label", "1,0", "-1"), ("clicks", 12, 0)],
)
def test_a_flag_is_known_by_its_values_and_none_ignores_it(name, yes, no, read):
    rows = marked(name, yes, no)
    words = ["data.caption_key=text"]
    wrong, every = offered(read, "csv", rows, *words)
    words += offered(read, "csv", rows, *words, *wrong)[1] if no == "-1" else []
    assert said(read("csv", rows, *words, *wrong)) == [(f"mug {n}",) for n in range(3)]
    assert said(read("csv", rows, words[0], *every)) == [(f"not {n}", f"mug {n}") for n in range(3)]


def test_a_flag_that_seems_to_be_about_something_else_is_warned_of(tmp_path, load):
    rows = [(put(f"{n}.jpg", picture(n)), f"mug {n}", n % 2, 5 + n) for n in range(4)]
    path = tmp_path / put("t.csv", as_csv(("image", "title", "in stock", "price"), rows))
    assert "'in stock'" in load(path).notes[0] and not load(path, relevance_key="none").notes


def findings(yes, no, **more):
    names = "Edema", "Mass", "Nodule"
    flags = ({name: yes if n % 4 == k else no for k, name in enumerate(names)} for n in range(8))
    return [{"image": f"img/{n}.jpg", **more, **own} for n, own in enumerate(flags)]


CLASSES = [["Edema"], ["Mass"], ["Nodule"], []] * 2


@pytest.mark.parametrize("kind", TABLES)
def test_a_column_for_each_class_and_a_row_of_zeros_has_none(kind, read):
    rows = findings(1.0, 0.0, sex="Female", age=41)
    for found in (read(kind, findings(True, False)), read(kind, rows, *offered(read, kind, rows)[0])):
        assert [each.labels for each in found] == CLASSES
        assert all(each.captions and not each.problem for each in found)


def test_a_picture_of_no_class_survives_a_pack_and_shards_may_list_their_classes(read, load, command):
    read("csv", findings("x", ""))
    assert command("pack", "src=t.csv", "out=packed", "data.workers=0") == 0
    found = samples(load(Path("packed").absolute()))
    assert sorted(each.labels for each in found if not each.problem) == sorted(CLASSES)
    found = read("shard", findings(1, 0), "data.label_key=[Edema,Mass,Nodule]")
    assert [each.labels for each in found] == CLASSES


def test_a_total_or_a_slip_hides_no_class(read):
    rows = findings("1.00E+00", "0,0")
    assert [
        each.labels for each in read("csv", [*rows, dict.fromkeys(rows[0], 2) | {"image": "Total"}])
    ] == CLASSES
    rows[0]["Edema"] = "about 1"
    with pytest.raises(DataError, match="'about 1' under 'Edema'"):
        read("csv", rows)


@pytest.mark.parametrize("kind", ["csv", "objects"])
def test_an_uncertain_finding_stops_for_a_choice(kind, read):
    rows = findings("1.0", "")
    rows[3]["Mass"] = "-1.0"
    assert [read(kind, rows, *words)[3].labels for words in offered(read, kind, rows)] == [["Mass"], []]


@pytest.mark.parametrize("kind", TABLES)
def test_pictures_are_never_text(kind, read):
    rows = [{"image": f"img/{n}.jpg", "other": f"img/{n + 4}.jpg", "label": n % 2} for n in range(4)]
    for words in ((), ("data.image_key=image",)):
        with pytest.raises(DataError, match=r"(?i)match_key=other data.relevance_key=label"):
            read(kind, rows, *words)
    assert [each.label for each in read(kind, rows, *offered(read, kind, rows)[-1])] == ["0", "1"] * 2
    for key in ("caption", "label", "item"):
        with pytest.raises(DataError, match="that column holds pictures"):
            read(kind, rows, "data.image_key=image", f"data.{key}_key=other")


@pytest.mark.parametrize(
    ("kind", "join"),
    [
        *(("csv", gap.join) for gap in (", ", "|", ";", "\n", " ")),
        ("csv", repr),
        ("parquet", list),
        ("objects", list),
    ],
)
def test_the_pictures_of_one_cell_are_a_group(kind, join, read):
    galleries = [[put(f"my photos/{n}-{k}.png", picture(f"{n}-{k}")) for k in range(1 + n)] for n in range(3)]
    found = read(kind, [{"image": join(own), "text": f"mug {n}"} for n, own in enumerate(galleries)])
    assert [(each.picture.read(), *each.captions) for each in found] == [
        (picture(f"{n}-{k}"), f"mug {n}") for n in range(3) for k in range(1 + n)
    ]
    assert [each.group == found[-1].group for each in found] == [False] * 3 + [True] * 3
    assert found[1].group and found[1].group == found[2].group


def test_an_address_keeps_its_own_commas():
    urls = ["https://shop.test/w_300,h_200/a.jpg?v=1", "https://shop.test/b", "https://shop.test/c.png"]
    assert pictures_in(",".join(urls)) == urls


@pytest.mark.parametrize("kind", ["csv", "shard"])
def test_markup_is_dropped_and_other_brackets_stay(kind, read):
    shown = {
        '<p id="a"><style>p {}</style>A <B>bo</B>ld mug.</p><li>tall<li>wide': "A bold mug. tall wide",
        '<!-- <b> --><a title="1 > 0">fine</a>ly<script>a<b</script> &lt;3': "finely <3",
        "<p title='a>b'><![if !lists]>1.<![endif]><style>p {}</style > jug</p>": "1. jug",
        "salt &amp; pepper<br/>mill": "salt & pepper mill",
        "R&D&#39;s <sks> dog": "R&D's <sks> dog",
        "2 < 3 and 5 > 4": "2 < 3 and 5 > 4",
    }
    rows = [{"image": f"img/{n}.jpg", "text": text} for n, text in enumerate(shown)]
    assert said(read(kind, rows)) == [(text,) for text in shown.values()]
    assert said(read(kind, rows, "data.keep_markup=true")) == [(text,) for text in shown]


@pytest.mark.parametrize("start", ["PHOTOS/Day1/", "photos\\day1\\", ""])
def test_a_name_in_another_letter_case_is_found_where_only_one_file_fits(start, tmp_path, load):
    names = (
        "day1/IMG_0.JPG",
        "day1/IMG_1.jpg",
        "day2/other.jpg",
        *(["day1/b.JPG", "day1/B.jpg"] if start else []),
    )
    for name in names:
        put(f"photos/{name}", picture(name))
    rows = [(start + name, "a mug") for name in ("img_0.jpg", "IMG_1.JPG", "b.jpg")]
    root = {} if start else {"image_root": str(tmp_path / "photos")}
    found = samples(load(tmp_path / put("t.csv", as_csv(("image", "caption"), rows)), **root))
    assert [each.picture.read() for each in found if not each.problem] == [
        picture(name) for name in names[:2]
    ]


def test_queries_that_share_a_picture_are_held_out_together(tmp_path, cache):
    rows = [
        (f"topic{topic} query {query}", put(f"{topic}-{n}.jpg", picture(f"{topic}-{n}")))
        for topic in range(6)
        for query in range(3)
        for n in (query, query + 1)
    ]
    path = str(tmp_path / put("clicks.csv", as_csv(("query", "image"), rows)))
    sets = open_datasets(DataConfig("table", (path,), group_key="query", val_fraction=0.3), cache, 0)
    trained, scored = (
        {text[:6] for each in samples(side) for text in each.captions} for side in (sets.train, sets.val)
    )
    assert (sets.train.size + sets.val.size, len(trained | scored)) == (24, 6)
    assert scored and not trained & scored


def test_a_split_column_can_be_named_or_turned_off(read):
    rows = [
        {"image": f"img/{n}.jpg", "text": f"mug {n}", "fold": n + 2, "split": "test" if n else "train"}
        for n in range(3)
    ]
    assert said(read("csv", rows, "data.split_key=fold", "data.split=3")) == [("mug 1",)]
    assert len(read("csv", rows, "data.split_key=none")) == 3


def test_a_run_is_judged_on_what_it_trains():
    rows = [(put(f"{n}.jpg", picture(n)), f"mug {n}", "ab"[n % 2]) for n in range(12)]
    put("t.csv", as_csv(("image", "title", "category"), rows[:8]))
    put("v.csv", as_csv(("image", "title", "category"), rows[8:]))
    words = "model=tiny", *ON_CPU, "train.steps=1", "data=table", "data.train=t.csv", "data.val=v.csv"
    assert clipft.train(*words, "data.label_key=category")["metric"] == "zero_shot_top1"
    both = clipft.train(*words, "data.label_key=category", "data.caption_key=title")
    assert (both["metric"], both["after"]["classes"]) == ("mean_r1", 2)


@pytest.mark.parametrize("name", ["Body (HTML)", "a, b", "it's ${x}", "[1]", "7"])
def test_an_offered_command_names_any_column(name, read):
    rows = marked(name, 1, 0)
    assert len(read("csv", rows, *offered(read, "csv", rows)[0])[0].negatives) == 1
    rows = [{"image": "img/0.jpg", "other": "a tall mug", name: "a tall cup"}]
    assert said(read("csv", rows, *offered(read, "csv", rows)[1])) == [("a tall cup",)]


def test_a_run_of_the_last_release_keeps_its_reading_when_its_table_moves(tmp_path, cache):
    names = "0.jpg", "1.JPG", "0.jpg, 1.jpg"
    rows = [(name, "a <b>mug</b>", "red mug", n % 2) for n, name in enumerate(names)]
    write_files(tmp_path, [("0.jpg", picture(0)), ("1.jpg", picture(1)), ("test.txt", "0.jpg")])
    path = str(tmp_path / put("t.csv", as_csv(("image", "title", "query", "label"), rows)))
    fields = {"image": "image", "captions": ["title"], "label": "label"}
    layouts = {"old": {"file": {"path": "/elsewhere/t.csv", "format": "delimited"}, "fields": fields}}
    catalog = catalog_of({"format": 3, "layouts": layouts}, {})
    found = samples(open_dataset((path,), DataConfig(), cache, catalog=catalog))
    assert [bool(each.problem) for each in found] == [False, True, True]
    assert said(found)[0] == ("a <b>mug</b>", "0")


def test_the_last_releases_copy_of_python_objects_keeps_its_wrong_captions(tmp_path, cache):
    document = {"clipft": 1, "name": "data[0]", "captions": ["a mug"], "wrong": ["a lamp"]}
    path = str(tmp_path / put("0.tar", tar_bytes([("0.jpg", picture()), ("0.json", json.dumps(document))])))
    catalog = catalog_of({"format": 3}, {})
    (found,) = samples(open_dataset((path,), DataConfig(negative_key="wrong"), cache, catalog=catalog))
    assert (found.captions, found.negatives) == (("a mug",), ["a lamp"])


@pytest.mark.parametrize("kind", ["csv", "jsonl", "shard"])
def test_the_offered_command_reads_a_flag_that_means_wrong_the_other_way(read, kind):
    rows = [
        {"image": f"img/{n}.jpg", "caption": f"a {word} text", "foil": word == "false"}
        for n in range(3)
        for word in ("true", "false")
    ]
    assert set(said(read(kind, rows, *offered(read, kind, rows)[0]))) == {("a true text",)}


def test_a_flag_in_cocos_annotations_is_not_ignored(read, cache):
    images = [{"id": 1, "file_name": str(put("1.jpg", picture("1")))}]
    annotations = [{"image_id": 1, "caption": f"a text, {foil}", "foil": foil} for foil in (False, True)]
    path = put("foil.json", json.dumps({"images": images, "annotations": annotations}))
    with pytest.raises(AmbiguousData, match="foil"):
        open_dataset((str(Path(path).absolute()),), DataConfig(), cache)


def test_a_stated_caption_keeps_the_samples_of_classes_0_and_1(cache):
    files = ((".jpg", picture), (".txt", "thing {}".format), (".cls", str))
    path = put("0.tar", tar_bytes([(f"{n}{end}", make(str(n))) for n in range(4) for end, make in files]))
    found = samples(open_dataset((str(Path(path).absolute()),), DataConfig(caption_key=("txt",)), cache))
    assert [each.captions[0] for each in found] == [f"thing {n}" for n in range(4)]


def test_a_label_in_json_that_repeats_the_class_is_no_unused_flag(tmp_path, load):
    files = ((".jpg", picture), (".cls", str), (".json", lambda n: json.dumps({"label": n, "width": 8})))
    path = put("0.tar", tar_bytes([(f"{n}{end}", make(n % 2)) for n in range(4) for end, make in files]))
    assert not load(tmp_path / path, class_names=("cat", "dog")).notes


@pytest.mark.parametrize(("last", "form"), [("train", bool), ("date", int)])
def test_a_class_may_be_called_like_a_split_or_like_bookkeeping(read, last, form):
    names = "bus", "fig", last
    rows = [{"image": f"img/{n}.jpg"} | {name: form(name == names[n]) for name in names} for n in range(3)]
    assert [each.label for each in read("csv", rows)] == [*names]


def test_one_finding_is_offered_beside_a_column_of_any_words(read):
    rows = [
        {"image": f"img/{n}.jpg", "age": 30 + n, "sex": ("Male", "Female")[n % 2], "Pneumonia": n // 2}
        for n in range(4)
    ]
    assert ["data.label_key=Pneumonia"] in map(list, offered(read, "csv", rows))


def test_an_address_with_bars_is_one_picture():
    address = "https://example.com/I/a._CLa|2140,2000|61x.png|0,0,2140_AC_.png"
    assert pictures_in(address) == [address]
