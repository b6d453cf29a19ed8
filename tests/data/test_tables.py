import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clipft.config.schema import DataConfig
from clipft.data.sample import MAX_TEXT_BYTES
from clipft.data.sources.tables.detect import detect_file
from clipft.data.sources.tables.rows import read_rows
from clipft.errors import DataError
from data.kit import captions, contents, keys, picture, samples, skips, train, write, write_files

ROWS = [("img/a.jpg", "a café, at night"), ("img/b.jpg", 'a 12" pizza'), ("img/c.jpg", "None")]
EXPECTED = {name: [caption] for name, caption in ROWS}
quick = settings(max_examples=80, derandomize=True, database=None, deadline=None)


def saved(rows, header=("image", "caption"), **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows([header, *rows] if header else rows)
    return file.getvalue()


def typed(separator, rows=ROWS):
    return "".join(separator.join(row) + "\n" for row in [("image", "caption"), *rows])


@pytest.fixture
def table(tmp_path, load):
    write_files(tmp_path, [(name, picture(name)) for name, _ in ROWS])
    return lambda content, name="t.csv", **keys: load(write(tmp_path / name, content), **keys)


@pytest.fixture(scope="module")
def cells_of(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "t.csv"
    return lambda content: [
        list(row.cells.values())
        for row in read_rows(detect_file(str(write(path, content)), DataConfig(), []))
    ]


CLEAN = saved(ROWS)
OBJECTS = [{"file_name": name, "text": caption} for name, caption in ROWS]
COCO = {
    "annotations": [{"image_id": number, "caption": caption} for number, (_, caption) in enumerate(ROWS)],
    "images": [{"id": number, "file_name": name} for number, (name, _) in enumerate(ROWS)],
}
FORMS = {
    "semicolons": saved(ROWS, delimiter=";"),
    "tabs": saved(ROWS, delimiter="\t"),
    "bars": saved(ROWS, delimiter="|"),
    "sep line": "sep=;\r\n" + saved(ROWS, delimiter=";"),
    "all quoted": saved(ROWS, quoting=csv.QUOTE_ALL),
    "old mac line ends": saved(ROWS, lineterminator="\r"),
    "backslash before a quote": saved(ROWS, quoting=csv.QUOTE_ALL).replace('""', '\\"'),
    "space after the last quote": CLEAN.replace("\r\n", " \r\n"),
    "windows": CLEAN.encode("cp1252"),
    "utf-8 mark": CLEAN.encode("utf-8-sig"),
    "utf-16": saved(ROWS, delimiter="\t").encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "title": "My photos, summer\r\n,\r\n" + CLEAN,
    "blank rows": CLEAN.replace("\r\n", "\r\n\r\n,\r\n"),
    "empty columns": saved([("", *row, "", "") for row in ROWS], ("", "image", "caption", "", "")),
    "footer": CLEAN + "3 rows\r\n",
    "joined files": saved(ROWS[:1]) + "\ufeff" + saved(ROWS[1:]),
    "other case": saved(ROWS, (" File Name", "CAPTION ")),
    "other names": saved(ROWS, ("Bild", "Beschreibung")),
    "no header": saved(ROWS, None),
    "pandas index": saved([(n, *row[::-1]) for n, row in enumerate(ROWS)], ("", "title", "filepath")),
    "backslashes": CLEAN.replace("/", "\\"),
    "typed commas": typed(","),
    "typed with spaces": typed(", "),
    "typed tabs": typed("\t"),
    "line break in a cell": CLEAN.replace("café, at", "café,\nat"),
    "list in a cell": saved([(name, repr([caption])) for name, caption in ROWS]),
    "json lines": "\n".join(map(json.dumps, OBJECTS)),
    "json lines with remarks": "\n".join(
        [json.dumps(OBJECTS[0]), "// more", *map(json.dumps, OBJECTS[1:]), "```"]
    ),
    "stray zero byte": CLEAN.replace("at night", "at\0night"),
    "json mapping on one line": json.dumps(dict(ROWS)),
    "json list": json.dumps(OBJECTS, indent=1).encode("utf-16"),
    "json mapping": json.dumps(dict(ROWS), indent=1),
    "coco": json.dumps(COCO).encode("utf-8-sig"),
    "karpathy": json.dumps({"images": [{"filename": n, "sentences": [{"raw": c}]} for n, c in ROWS]}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_batches_of_a_clean_table(table, form):
    name = "other.json" if form in ("json list", "json mapping", "coco", "karpathy") else "other.csv"
    dataset = table(FORMS[form], name)
    assert {key.replace("\\", "/"): texts for key, texts in captions(dataset).items()} == EXPECTED
    other, clean = train(dataset), train(table(CLEAN))
    assert [batch[1:] for batch in contents(other)] == [batch[1:] for batch in contents(clean)]
    assert [key.replace("\\", "/") for key in keys(other)] == keys(clean)


def test_captions_stay_as_typed(table):
    words = ["None", "N/A", "007", "nan", "1e3", "TRUE", "#1 dog", "[a dog]"]
    assert captions(table(saved([("img/a.jpg", word) for word in words]))) == {"img/a.jpg": words}


@pytest.mark.parametrize("separator", ["\t", ","])
@pytest.mark.parametrize("texts", [['"open', "plain", 'shut"'], ['"Hi" she said', '"never shut', "last"]])
def test_a_stray_quote_swallows_no_row(table, separator, texts):
    rows = [(name, text) for (name, _), text in zip(ROWS, texts, strict=True)]
    assert captions(table(typed(separator, rows))) == {name: [text] for name, text in rows}


def test_rows_after_a_cell_with_line_breaks_keep_their_line_numbers(table):
    dataset = table('image,caption\nimg/a.jpg,"one,\n\n""two"""\nimg/b.jpg,"open\n,orphan\nimg/c.jpg,x\n')
    assert captions(dataset) == {"img/a.jpg": ['one, "two"'], "img/b.jpg": ['"open'], "img/c.jpg": ["x"]}
    assert list(skips(dataset)) == ["line 6"]


def test_rows_of_one_image_are_one_sample_with_all_its_captions(table):
    found = captions(table("img/a.jpg#0\tone\nimg/b.jpg#0\ttwo\n./img/a.jpg#1\tthree\n", "t.token"))
    assert list(found.values()) == [["one", "three"], ["two"]]


def test_numbered_caption_columns_and_labels(table):
    assert captions(table("image,caption_1,caption_2\nimg/a.jpg,x,y\n")) == {"img/a.jpg": ["x", "y"]}
    (sample,) = samples(table("id,label\nimg/a,sea_lake\n", template="a {} tile"))
    assert (sample.captions, sample.label, sample.problem) == (("a sea lake tile",), "sea lake", None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("image,title,description\nimg/a.jpg,x,y\n", r"(?s)'title' or 'description'.*data\.caption_key"),
        ("image,mask,caption\nimg/a.jpg,img/b.jpg,x\n", r"(?s)'image' or 'mask'.*data\.image_key"),
        ("image,label,Satz\nimg/a.jpg,dog,ein Hund am Strand\n", "the label 'label' or 'Satz'"),
        ("image,caption\nlost.jpg,x\n", r"(?s)'lost\.jpg'.*data\.image_root"),
        ("image,caption\n", "no rows"),
        ("", "no rows"),
        ("img/a.jpg\nimg/b.jpg\n", "one column"),
        (b"PK\3\4\0\0", "not a readable workbook"),
        (b"PAR1 and no more", "not a readable Parquet file"),
        ('[{"image": "img/a.jpg", "text": "x"}, {"ima', "not valid JSON"),
        pytest.param(
            "image,caption\nimg/a.jpg," + "x" * MAX_TEXT_BYTES, "line 2, is past the limit", id="long"
        ),
    ],
)
def test_refusals_name_the_cause(table, content, message):
    with pytest.raises(DataError, match=message):
        table(content)


def test_keys_choose_between_readings(table):
    content = "image,mask,Title,text\nimg/a.jpg,img/b.jpg,x,y\n"
    assert captions(table(content, image_key="mask", caption_key=("title",))) == {"img/b.jpg": ["x"]}
    with pytest.raises(DataError, match="Did you mean 'Title'"):
        table(content, image_key="mask", caption_key=("titel",))


def test_an_encoding_is_detected_or_named(table):
    text = "собака бежит по зелёной траве в парке, и рядом играют дети"
    assert captions(table(saved([("img/a.jpg", text)]).encode("cp1251"))) == {"img/a.jpg": [text]}
    assert captions(table("img/a.jpg,я\n".encode("koi8-r"), encoding="koi8-r")) == {"img/a.jpg": ["я"]}


def test_bad_rows_are_skipped_by_name(table):
    found = skips(
        table("image,caption\nimg/a.jpg,fine\nimg/b.jpg,\nimg/lost.jpg,x\n,orphan\nimg/\x01.jpg,x\n")
    )
    assert list(found) == ["img/b.jpg", "img/lost.jpg", "line 5", "img/\x01.jpg"]
    assert "not found" in found["img/lost.jpg"]
    assert skips(table(FORMS["json lines"] + '\n{"file', "t.jsonl")) == {"line 4": "it is not a JSON object"}


def test_images_are_found_from_any_working_directory(tmp_path, table, monkeypatch):
    monkeypatch.chdir(tmp_path / "img")
    assert captions(table(CLEAN)) == captions(table(CLEAN, "annotations/t.csv")) == EXPECTED
    monkeypatch.chdir(tmp_path)
    for start in ("", "C:\\Users\\me\\img\\", f"{tmp_path}/img/"):
        assert len(keys(train(table(CLEAN.replace("img/", start))))) == 3


def test_two_folders_that_fit_are_refused(tmp_path, table):
    write(tmp_path / "masks/a.jpg", picture())
    with pytest.raises(DataError, match=r"(?s)img or .*masks\..*data\.image_root="):
        table("image,caption\na.jpg,x\n")
    assert table("image,caption\na.jpg,x\n", image_root=str(tmp_path / "masks")).size == 1


def test_a_changed_image_changes_the_fingerprint(tmp_path, table, load):
    before = table(CLEAN).fingerprint
    write(tmp_path / "img/b.jpg", picture(99, size=(30, 30)))
    assert load(tmp_path / "t.csv").fingerprint != before


def test_parquet_with_paths_or_with_the_images_inside(table):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

    def parquet_bytes(rows, metadata=None):
        file = io.BytesIO()
        parquet.write_table(arrow.Table.from_pylist(rows, metadata=metadata), file)
        return file.getvalue()

    assert captions(table(parquet_bytes(OBJECTS), "t.parquet")) == EXPECTED
    rows = [{"image": {"bytes": picture(n), "path": f"{n}.jpg"}, "label": n} for n in range(2)]
    features = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["cat", "dog"]}}}})}
    found = samples(table(parquet_bytes(rows, features), "inside.parquet"))
    assert [(s.key, s.label, s.picture.read()) for s in found] == [
        ("0.jpg", "cat", picture(0)),
        ("1.jpg", "dog", picture(1)),
    ]


@quick
@given(
    st.lists(
        st.text("ab é猫,;|\t\n\"'\\#", min_size=1, max_size=20).filter(str.strip), min_size=1, max_size=8
    ),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.booleans(),
)
def test_whatever_a_csv_writer_saves_is_read_back(cells_of, texts, separator, quoting, encoding, image_first):
    step = 1 if image_first else -1
    rows = [[f"{number}.jpg", text][::step] for number, text in enumerate(texts)]
    content = saved(rows, ("image", "caption")[::step], delimiter=separator, quoting=quoting)
    assert [[cell.strip() for cell in row] for row in cells_of(content.encode(encoding))] == [
        [cell.strip() for cell in row] for row in rows
    ]


@quick
@given(st.lists(st.text('ab ,"', min_size=1, max_size=10), min_size=1, max_size=8), st.sampled_from(",\t"))
def test_no_quoting_typed_by_hand_loses_a_row(cells_of, texts, separator):
    rows = [(f"{number}.jpg", text) for number, text in enumerate(texts)]
    for (name, text), cells in zip(rows, cells_of(typed(separator, rows)), strict=True):
        assert cells[0] == name if cells else text.count('"') >= 2  # with no cells, it is skipped by name


@quick
@given(st.sampled_from(sorted(FORMS)), st.integers(0, 150), st.binary(min_size=1, max_size=6))
def test_a_damaged_table_is_read_or_refused(cells_of, form, at, garbage):
    content = FORMS[form] if isinstance(FORMS[form], bytes) else FORMS[form].encode()
    try:
        rows = cells_of(content[:at] + garbage + content[at:])
    except DataError as error:
        assert "t.csv" in str(error)
    else:
        assert 0 < len(rows) <= len(ROWS) + len(garbage) + 10
