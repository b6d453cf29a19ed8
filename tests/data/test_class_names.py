"""Names land on the right labels however they are given, or the run stops."""

import json
from pathlib import Path

import pytest

import clipft
from clipft.config.schema import DataConfig
from clipft.data.datasets import open_dataset
from clipft.data.migration import catalog_of
from clipft.data.sources.catalog import Catalog
from clipft.data.sources.layout import VALIDATION
from clipft.errors import AmbiguousData, DataError
from data.kit import picture, samples
from data.layouts import as_csv, put

NAMES = ["red finch", "tit", "grey heron"]
SYNSETS = ["n00000011", "n00000022", "n00000033"]
FILES = {  # the labels that it fits, and its content
    "list.txt": ([0, 1, 2], "red finch\r\ntit\r\ngrey heron\r\n\r\n"),
    "from one.txt": ([1, 2, 3], "red finch\ntit\ngrey heron"),
    "numbered.txt": ([1, 2, 3], "1 001.red_finch\n2 002.tit\n3 003.grey_heron\n"),
    "colons.txt": ([5, 7, 9], "9: grey heron\n5: red finch\n7: tit\n"),
    "number last.txt": ([1, 2, 0], "grey heron 0\nred finch 1\ntit 2\n"),
    "printed.txt": ([0, 1, 2], "{0: 'red finch',\n 1: 'tit',\n 2: 'grey heron'}"),
    "words.txt": (SYNSETS, "n00000011\tred finch, small finch\nn00000022\ttit\nn00000033\tgrey heron, crane"),
    "synsets.txt": (SYNSETS, "n00000011 red finch, finch\nn00000022 tit, Parus\nn00000033 grey heron, crane"),
    "header.csv": (["001", "002", "010"], 'ClassId,SignName\n1,"red finch"\n2,tit\n10,grey heron\n'),
    "titled.csv": (["1.0", "2.0", "3.0"], "Birds,\n,\nid,name\n1,red finch\n,\n2,tit\n3,grey heron\n"),
    "name first.csv": ([0, 1, 2], "name;id\nred finch;0\ntit;1\ngrey heron;2\n"),
    "codes.csv": (["RF", "T", "GH"], "rf,red finch\nt,tit\ngh,grey heron\n"),
    "dots.txt": ([1, 2, 3], "3. grey heron\n1. red finch\n2. tit\n"),
    "dashes.txt": ([0, 1, 2], "0 - red finch\n1 - tit\n2 - grey heron\n"),
    "bars.txt": ([1, 2, 3], "3|grey heron\n1|red finch\n2|tit\n"),
    "background.txt": ([1, 2, 3], "__background__\nred finch\ntit\ngrey heron\n"),
    "coded.csv": ([0, 1, 2], "id,code,name\n0,RF,red finch\n1,T,tit\n2,GH,grey heron\n"),
    "families.csv": ([0, 1, 2], "0,small,red finch\n1,small,tit\n2,wader,grey heron\n"),
    "indexed.csv": ([1, 2, 3], ",id,name\n0,1,red finch\n1,2,tit\n2,3,grey heron\n3,4,owl\n"),
    "lines.jsonl": ([0, 1, 2], "\n".join(json.dumps({"id": n, "name": NAMES[n]}) for n in (2, 0, 1))),
    "list.yaml": ([0, 1, 2], "- red finch\n- tit\n- grey heron\n"),
    "list.json": ([0, 1, 2], json.dumps(NAMES, indent=1)),
    "by number.json": ([3, 1, 2], json.dumps({"3": NAMES[0], "1": NAMES[1], "2": NAMES[2]}, indent=1)),
    "by name.json": ([0, 1, 2], json.dumps({name: n for n, name in enumerate(NAMES)})),
    "names already.json": (NAMES, json.dumps({name: n for n, name in enumerate(NAMES)})),
    "index.json": (SYNSETS, json.dumps(dict(enumerate(zip(SYNSETS, NAMES, strict=True))))),
    "config.json": ([0, 1, 2], json.dumps({"width": 3, "id2label": dict(enumerate(NAMES))})),
    "coco.json": ([1, 2, 3], json.dumps({"categories": [{"id": n + 1, "name": NAMES[n]} for n in range(3)]})),
    "yolo.yaml": ([0, 1, 2], "path: ../set\nnames:\n  0: red finch\n  1: tit\n  2: grey heron\n"),
}


def table(labels, name="t.csv"):
    rows = [(put(f"{n}.jpg", picture(n)), label) for n, label in enumerate(labels)]
    return str(Path(put(name, as_csv(("image", "label"), rows))).absolute())


def labels(dataset):
    return [sample.label for sample in samples(dataset)]


@pytest.mark.parametrize("name", FILES)
def test_a_file_names_the_labels_of_a_table_and_of_folders(name, tmp_path, load):
    own, content = FILES[name]
    names = (put(f"names/{name}", content),)
    assert labels(load(table(own), class_names=names)) == NAMES
    for number, label in enumerate(own):
        put(f"a/b/set/{label}/{number}.jpg", picture(number))
    found = samples(load(tmp_path / "a/b/set", class_names=names))
    assert {each.key[-1]: each.label for each in found} == dict(zip("012", NAMES, strict=True))


@pytest.mark.parametrize(
    "words",
    [
        ["data.class_names=[NG=a fault,2=tit]"],
        ["data.class_names={NG: a fault, 2: 'tit'}"],
        [{"data": {"class_names": {"NG": "a fault", 2: "tit"}}}],
        ["experiment=named"],
    ],
)
def test_a_mapping_can_be_typed_and_words_keep_their_own_names(words, load):
    put("conf/experiment/named.yaml", "data:\n  class_names:\n    NG: a fault\n    2: tit\n")
    names = clipft.load_config(*words, config_dir="conf").data.class_names
    assert labels(load(table(["ng", "2", "OK"]), class_names=names)) == ["a fault", "tit", "OK"]


def test_names_that_hold_numbers_or_commas_are_a_plain_list(load):
    for names in (
        ("1 euro", "2 euro"),
        ("tench, Tinca tinca", "cat, Felis"),
        ("2", "1"),
        ("type 2", "type 1"),
    ):
        assert labels(load(table([1, 2]), class_names=names)) == list(names)


@pytest.mark.parametrize(
    ("own", "names"),
    [
        ([0, 1, 2], ("name", *NAMES)),
        ([0, 1, 2, 3], NAMES),
        ([1, 2], NAMES),
        ([-1, 1], NAMES[:2]),
        ([1, 2, 4], (*NAMES, "owl", "jay")),
        ([10, 20, 30], NAMES),
        ([0, 1, 2], ("0=a", "1=b")),
        (SYNSETS, ("n00000011=a", "n00000099=b")),
    ],
)
def test_names_that_do_not_fit_stop_the_run(own, names, load):
    with pytest.raises(DataError, match=r"data\.class_names"):
        load(table(own), class_names=tuple(names))


def test_a_list_for_words_stops_with_the_mapping(load):
    with pytest.raises(AmbiguousData, match=r"data\.class_names=\[blue=red fox,red=blue tit\]"):
        load(table(["red", "blue"]), class_names=("red fox", "blue tit"))


def test_a_list_beside_the_data_counts_from_where_the_labels_do(load):
    put("classnames.txt", "\n".join(NAMES))
    assert labels(load(table([1, 2, 3]))) == NAMES


def test_later_data_with_fewer_classes_counts_from_where_the_training_data_did(cache):
    data, catalog = DataConfig(class_names=tuple(NAMES)), Catalog()
    open_dataset((table([1, 2, 3]),), data, cache, catalog=catalog)
    later = catalog_of(json.loads(json.dumps(catalog.stored())), {}).for_other_data()
    assert labels(open_dataset((table([1, 2], "v.csv"),), data, cache, VALIDATION, later)) == NAMES[:2]
