"""Several labels and wrong captions, however they are written, and `data.max_pictures`."""

import json

import pytest

from clipft.config.schema import DataConfig
from clipft.data.datasets import open_dataset, open_datasets
from data.kit import keys, pairs, picture, samples, tar_bytes, train, write, write_files, write_shards
from support import cli

EXPECTED = [(["cat", "red sofa"], ["a dog", "a bus, parked"]), (["boat"], [])]
DOCUMENTS = [{"label": labels, "Wrong": wrong} for labels, wrong in EXPECTED]
TABLES = {
    "rows.csv": 'image,label,wrong\n0.jpg,cat,a dog\n1.jpg,boat,\n0.jpg,red_sofa,"a bus, parked"\n',
    "pandas.csv": """image,label,wrong
0.jpg,"['cat', 'red sofa']","['a dog', 'a bus, parked']"
1.jpg,['boat'],[]""",
    "bars.tsv": 'image\tlabel\twrong\n0.jpg\tcat | red sofa\t["a dog", "a bus, parked"]\n1.jpg\tboat;\t',
    "lists.jsonl": "\n".join(json.dumps({"image": f"{n}.jpg"} | row) for n, row in enumerate(DOCUMENTS)),
}
PICTURES = [(f"{number}.jpg", picture(number)) for number in range(2)]
SHARDS = {
    "json.tar": [(f"{number}.json", json.dumps(row)) for number, row in enumerate(DOCUMENTS)],
    "members.tar": [
        ("0.cls", "cat\nred sofa\n"),
        ("0.wrong.txt", "a dog\r\na bus, parked"),
        ("1.cls", "boat"),
    ],
}


def annotations(path, cache, **keys):
    found = sorted(
        samples(open_dataset((str(path),), DataConfig(**keys), cache)), key=lambda s: -len(s.labels)
    )
    return [(list(sample.labels), list(sample.negatives)) for sample in found]


@pytest.mark.parametrize("name", [*TABLES, *SHARDS])
def test_every_spelling_gives_the_same_annotations_and_survives_a_pack(tmp_path, cache, name):
    write_files(tmp_path, PICTURES)
    path = write(tmp_path / name, TABLES.get(name) or tar_bytes(PICTURES + SHARDS[name]))
    key = "wrong.txt" if name == "members.tar" else "wrong"
    assert annotations(path, cache, multi_label=True, negative_key=key) == EXPECTED
    words = "data.multi_label=true", f"data.negative_key={key}", "data.workers=0"
    assert cli("pack", f"src={path}", "out=packed", *words) == 0
    assert annotations(tmp_path / "packed", cache, negative_key="negatives") == EXPECTED


@pytest.mark.parametrize("name", ["rows.csv", "pandas.csv", "lists.jsonl", "json.tar"])
def test_all_labels_count_by_default_and_only_the_first_if_asked(tmp_path, cache, name):
    write_files(tmp_path, PICTURES)
    path = write(tmp_path / name, TABLES.get(name) or tar_bytes(PICTURES + SHARDS[name]))
    assert annotations(path, cache) == [(["cat", "red sofa"], []), (["boat"], [])]
    assert annotations(path, cache, multi_label=False) == [(["cat"], []), (["boat"], [])]


def test_max_pictures_keeps_copies_together_and_a_higher_limit_only_adds(tmp_path, cache):
    copies = [(f"copy-{name}", content) for name, content in pairs(range(20))]
    path = str(write(tmp_path / "0.tar", tar_bytes(pairs(range(20)) + copies)))
    few, more = (
        set(keys(train(open_datasets(DataConfig(train=(path,), max_pictures=n), cache, 0).train)))
        for n in (5, 9)
    )
    assert (len(few), len(more)) == (10, 18) and few < more
    assert len({key.removeprefix("copy-") for key in more}) == 9


def test_max_pictures_downloads_only_the_shards_that_it_needs(tmp_path, cache):
    write_shards(tmp_path / "shards", [4] * 6)
    ranged = "pipe:echo >> log; cat shards/{000..005}.tar"
    dataset = open_datasets(DataConfig(train=(ranged,), max_pictures=6), cache, 0).train
    assert len(set(keys(train(dataset)))) == dataset.size == 6
    assert (tmp_path / "log").read_text() == "\n\n\n"  # the first, for its labels, and two more


def test_max_pictures_leaves_each_weighted_source_its_share(tmp_path, cache):
    paths = [
        str(write(tmp_path / f"{n}.tar", tar_bytes(pairs(span)))) for n, span in enumerate([range(60), [99]])
    ]
    dataset = open_datasets(DataConfig(train=tuple(paths), weights=(1, 1), max_pictures=4), cache, 0).train
    assert dataset.size == 3 and "99" in keys(train(dataset))
