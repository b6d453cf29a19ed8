"""`data.group_key`, from every kind of source."""

import json
from pathlib import Path

import pytest

import clipft
from clipft.config.schema import DataConfig
from clipft.data.datasets import open_dataset, open_datasets
from clipft.data.sources.layout import VALIDATION
from clipft.errors import DataError
from data.kit import picture, samples, tar_bytes, write_files
from data.layouts import as_csv, as_lines, as_parquet, put
from support import ON_CPU

# The picture's path, its caption and its patient.
SCANS = [(f"p{n // 3}_{n}.jpg", f"scan {n}", f"p{n // 3}") for n in range(12)]
GROUPS = {caption: patient for _, caption, patient in SCANS}
PICTURES = [(name, picture(name)) for name, _, _ in SCANS]


def beside(extension, content):
    return [(name.replace("jpg", extension), content(text, patient)) for name, text, patient in SCANS]


CAPTIONS = beside("txt", lambda text, _: text)
TABLE = as_csv(("file_name", "text", "Patient"), [(*SCANS[0][:2], "P0"), *SCANS[1:]])
DOCUMENTS = beside("json", lambda _, patient: json.dumps({"meta": {"patient": patient}}))
ROWS = [{"image": name, "text": text, "meta": {"patient": patient}} for name, text, patient in SCANS]
EMBEDDED = as_parquet([row | {"image": {"bytes": picture(row["image"])}} for row in ROWS])
SOURCES = {
    "column": ("t.csv", "patient", [*PICTURES, ("t.csv", TABLE)]),
    "nested field": ("t.jsonl", "meta.patient", [*PICTURES, ("t.jsonl", as_lines(ROWS))]),
    "parquet": ("t.parquet", "meta.patient", [("t.parquet", EMBEDDED)]),
    "paths of a table": ("t.csv", r"(p\d)_", [*PICTURES, ("t.csv", TABLE)]),
    "paths of a folder": ("", r"^(p\d)_\d+\.jpg", PICTURES + CAPTIONS),
    "metadata": ("", "patient", [*PICTURES, ("metadata.csv", TABLE)]),
    "json beside": ("", "meta.patient", PICTURES + CAPTIONS + DOCUMENTS),
    "json member": ("0.tar", "meta.patient", [("0.tar", tar_bytes(PICTURES + CAPTIONS + DOCUMENTS))]),
    "member": ("0.tar", "who", [("0.tar", tar_bytes(PICTURES + CAPTIONS + beside("who", lambda _, p: p)))]),
}


def groups(dataset):
    return {sample.captions[0]: sample.group for sample in samples(dataset)}


@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_gives_the_groups_and_a_pack_keeps_them(kind, tmp_path, load, command):
    name, key, files = SOURCES[kind]
    location = write_files(tmp_path / "set", files) / name
    assert groups(load(location, group_key=key)) == GROUPS
    assert command("pack", f"src={location}", "out=packed", f"data.group_key={key}", "data.workers=0") == 0
    assert groups(load(tmp_path / "packed")) == groups(load(tmp_path / "packed", group_key=key)) == GROUPS


def test_python_objects_keep_their_groups(load):
    rows = [{"image": picture(name), "text": text, "patient": patient} for name, text, patient in SCANS]
    words = "model=tiny", *ON_CPU, "train.steps=1", "data.group_key=patient", "run.dir=run"
    clipft.train(*words, data=rows, val=[(picture(n), f"other {n}") for n in range(2)])
    assert groups(load(Path("run/own-data/train").absolute())) == GROUPS


def test_no_group_is_on_both_sides(tmp_path, cache):
    table = write_files(tmp_path, SOURCES["column"][2]) / "t.csv"
    sets = open_datasets(DataConfig("table", (str(table),), val_fraction=0.25, group_key="patient"), cache, 0)
    trained, scored = ({GROUPS[caption] for caption in groups(side)} for side in (sets.train, sets.val))
    assert (len(trained), len(scored), trained & scored) == (3, 1, set())


@pytest.mark.parametrize(
    ("kind", "key", "message"),
    [
        ("column", "patent", "not a column of .*Did you mean 'Patient'"),
        ("paths of a folder", "(p", "not a regular expression"),
        ("paths of a folder", r"(q\d)", "no group for any picture, like p0_0"),
        ("paths of a folder", r"p\d", "(?s)no group for any picture.*in parentheses"),
        ("paths of a folder", r"(p[0-2])", "no group for 3 of the pictures, like p3_10"),
        ("json member", "patient", "no group for any picture"),
    ],
)
def test_a_picture_without_a_group_stops_the_run(kind, key, message, tmp_path, load):
    name, _, files = SOURCES[kind]
    with pytest.raises(DataError, match=message):
        load(write_files(tmp_path / "set", files) / name, group_key=key)


def test_empty_and_clashing_cells(tmp_path, load):
    write_files(tmp_path, PICTURES)
    rows = "image,text,patient\np0_0.jpg,x,\np0_0.jpg,y,7.0\np0_1.jpg,z,7\np0_2.jpg,x,1\np0_2.jpg,y,2\n"
    dataset = load(tmp_path / put("t.csv", rows), group_key="patient")
    assert [sample.group for sample in samples(dataset)] == ["7", "7", "1"]
    with pytest.raises(DataError, match=r"2 of the pictures, like p1_3\.jpg"):
        load(tmp_path / put("t.csv", rows + "p1_3.jpg,x,\np1_4.jpg,x,NaN\n"), group_key="patient")


def test_validation_data_has_groups_where_it_has_the_column(tmp_path, cache):
    write_files(tmp_path, SOURCES["column"][2])
    put("v.csv", as_csv(("image", "text"), [scan[:2] for scan in SCANS]))
    data = DataConfig(group_key="patient")
    assert groups(open_dataset((str(tmp_path / "t.csv"),), data, cache, VALIDATION)) == GROUPS
    assert groups(open_dataset((str(tmp_path / "v.csv"),), data, cache, VALIDATION)) == dict.fromkeys(GROUPS)
    with pytest.raises(DataError, match=r"data\.group_key=patient"):
        open_dataset((str(tmp_path / "v.csv"),), data, cache)
