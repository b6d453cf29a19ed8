"""A catalogue through `embed`, `search`, `Model.index` and the recipes of docs/search.md."""

import ast
import csv
import datetime
import decimal
import functools
import io
import json
import re
import runpy
from collections import Counter
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import clipft
from clipft.models.encoder import Encoder
from clipft.models.weights import DeferredWeights
from models import zoo
from support import ON_CPU, cli

ROWS = [
    {"photo": "photos/00.png", "sku": "007", "title": "Café, noir"},
    {"photo": "photos/01.png photos/02.png", "sku": "007", "title": ""},
    {"photo": "photos/lost.png", "sku": "008", "title": "Lost"},
    {"photo": "photos/03.png", "sku": "", "title": "No code"},
    {"photo": "", "sku": "009", "title": "No picture"},
    {"photo": "photos/00.png", "sku": "010", "title": "The same again"},
    {"photo": "photos/04.png", "sku": "", "title": "No code either"},
]
KEPT = [
    row | {"image": photo, "photo": photo}
    for row in ROWS
    for photo in row["photo"].split()
    if "lost" not in photo
]


@functools.cache
def model():
    return clipft.load(zoo.trained("vit"), "cache.features=0", *ON_CPU)


def run(command, *words, ckpt=None):
    return cli(command, f"ckpt={ckpt or zoo.trained('vit')}", *words, *ON_CPU)


def write_table(name, rows=ROWS):
    if name.endswith(".csv"):
        with open(name, "w", encoding="utf-16", newline="") as file:
            csv.writer(file, delimiter=";").writerows([rows[0], *(row.values() for row in rows)])
    elif name.endswith(".xlsx"):
        book = openpyxl.Workbook()
        for cells in (rows[0], *(row.values() for row in rows)):
            book.active.append(list(cells))
        book.save(name)
    else:
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def nearest(rows, query, top, distinct=None):
    """By a plain sort."""
    scores = model().encode_images([row["image"] for row in rows]) @ model().encode_texts(query)[0]
    hits = {}
    for number in sorted(range(len(rows)), key=lambda number: -round(scores[number], 5)):
        hit = {"image": rows[number]["image"], "score": pytest.approx(scores[number], abs=1e-5)}
        hits.setdefault(rows[number].get(distinct) or number, hit | {"row": rows[number]})
    return list(hits.values())[:top]


@pytest.fixture(autouse=True)
def photos():
    return zoo.pictures("photos", 5)


@pytest.mark.parametrize("name", ["shop.csv", "shop.xlsx", "shop.jsonl"])
def test_each_picture_of_each_row_is_written_with_its_cells_and_found(name, capsys):
    write_table(name)
    assert run("embed", f"images={name}", "out=shop.parquet", "memory.chunk_size=2") == 0
    said = capsys.readouterr()
    assert "lost.png" in said.err and "cell is empty" in said.err and "left out 2 pictures" in said.out
    written = pq.read_table("shop.parquet")
    assert written.drop_columns("embedding").to_pylist() == KEPT
    expected = model().encode_images([row["image"] for row in KEPT])
    np.testing.assert_allclose(written["embedding"].to_pylist(), expected, atol=1e-5)
    for index in map(model().index, (name, "shop.parquet")):
        assert index.search("a dog", top=9) == nearest(KEPT, "a dog", 9)
        assert index.search("a dog", top=9, distinct="sku") == nearest(KEPT, "a dog", 9, "sku")
        assert index.search(Image.open("photos/03.png"))._repr_html_().count("base64") == 5
    assert run("search", "images=shop.parquet", "query=a dog", "top=3", "distinct=sku", "--json") == 0
    assert json.loads(capsys.readouterr().out) == nearest(KEPT, "a dog", 3, "sku")


def test_typed_columns_stay_typed_and_clashing_names_are_kept(photos):
    cells = {
        "photo": [{"bytes": path.read_bytes(), "path": path.name} for path in photos[:2]],
        "stock": pa.array([3, None], pa.int16()),
        "price": [decimal.Decimal("1.50"), None],
        "since": [datetime.date(2020, 1, 2)] * 2,
        "weight": [float("nan"), 0.5],
        "embedding": ["gold", "silver"],
    }
    pq.write_table(given := pa.table(cells), "shop.parquet")
    assert run("embed", "images=shop.parquet", "out=out.parquet") == 0
    written = pq.read_table("out.parquet")
    assert written.select(["stock", "price", "since"]) == given.select(["stock", "price", "since"])
    row = {"image": "00.png", "stock": 3, "price": "1.50", "since": "2020-01-02", "weight": None}
    for name in ("shop.parquet", "out.parquet"):
        assert model().index(name).search(photos[0])[0]["row"] == row | {"table_embedding": "gold"}

    write_table("mixed.jsonl", [{"image": "photos/00.png", "id": "07"}, {"image": "photos/01.png", "id": 8}])
    assert run("embed", "images=mixed.jsonl", "out=mixed.parquet") == 0
    assert pq.read_table("mixed.parquet")["id"].to_pylist() == ["07", "8"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("image\nphotos/00.png\nphotos/01.png\n", ()),
        ("photos/00.png\nphotos/01.png\n", ()),
        ("a,b\nphotos/02.png,photos/00.png\nphotos/03.png,photos/01.png\n", ("data.image_key=b",)),
        ("image, split\nphotos/00.png, train\nphotos/01.png, val\n", ()),
    ],
)
def test_a_table_needs_only_pictures(text, words):
    Path("shop.csv").write_text(text)
    hits = model().index("shop.csv", *words).search("a dog")
    assert {hit["row"].get("split") for hit in hits} <= {None, "train", "val"}
    assert sorted(hit["image"] for hit in hits) == ["photos/00.png", "photos/01.png"]


def test_short_embeddings_have_unit_length_and_are_searched_by_short_queries(photos):
    whole, text = model().encode_images(photos)[:, :4], model().encode_texts("a dog")[0, :4]
    short = whole / np.linalg.norm(whole, axis=1, keepdims=True)
    for out in ("out.npz", "out.parquet"):
        assert run("embed", "images=photos", f"out={out}", "dim=4") == 0
    stored = np.load("out.npz")["embeddings"], pq.read_table("out.parquet")["embedding"].to_pylist()
    for each in (*stored, model().encode_images(photos, dim=4)):
        np.testing.assert_allclose(each, short, atol=1e-5)
    best = pytest.approx((cosines := short @ text / np.linalg.norm(text)).max(), abs=1e-5)
    assert model().index("out.parquet").search("a dog")[0]["score"] == best
    (hit,) = model().index(map(Image.open, photos), dim=4).search("a dog", top=1)
    assert (hit["score"], hit["row"]["position"]) == (best, cosines.argmax())


def test_a_file_belongs_to_its_model_in_any_format(capsys):
    trained = zoo.trained("clip", "tune=lora")
    assert run("embed", "images=photos", "out=out.parquet", ckpt=trained) == 0
    export = clipft.export(ckpt=trained, format="open_clip", out="export")
    for same in ((trained / "model",), (export,), (trained, "precision=bf16")):
        assert len(clipft.load(*same).index("out.parquet")) == 5
    for other in (trained / "checkpoints/step-00000001", zoo.trained("vit")):
        assert run("search", "images=out.parquet", "query=a dog", ckpt=other) == 2
        assert f"another model, {trained}" in capsys.readouterr().err


def test_a_file_that_moved_with_its_pictures_still_shows_them():
    Path("old").mkdir()
    Path("photos").rename("old/photos")
    Path("old/shop.csv").write_text("image\nphotos/00.png\nphotos/01.png\n")
    assert run("embed", "images=old/shop.csv", "out=old/shop.parquet") == 0
    Path("old").rename("new")
    assert model().index("new/shop.parquet").search("a dog")._repr_html_().count("base64") == 2


def test_bad_requests_name_their_cause():
    write_table("shop.csv")
    assert run("embed", "images=shop.csv", "out=shop.parquet") == 0
    table, data = pq.read_table("shop.parquet"), bytearray(Path("shop.parquet").read_bytes())
    pq.write_table(table.replace_schema_metadata({"clipft": '{"format": 2}'}), "newer.parquet")
    data[data.index(np.float32(table["embedding"][1][0].as_py()).tobytes())] ^= 1
    Path("damaged.parquet").write_bytes(data)
    for told, call in {
        "Did you mean 'sku'": lambda: model().search("shop.parquet", "a dog", distinct="skus"),
        "from 1 to .*16": lambda: model().encode_images("photos", dim=17),
        "newer clipft": lambda: model().index("newer.parquet"),
        "not a readable": lambda: model().index("damaged.parquet"),
        "does not record its model": lambda: model().index("shop.npz"),
        "data.split has no effect": lambda: model().index("shop.csv", "data.split=train"),
        "16 finite numbers": lambda: model().index("shop.parquet").search(np.ones(3)),
        "query is blank": lambda: model().index("shop.parquet").search(" "),
        "is a NoneType, and not a path": lambda: model().index("shop.parquet").search(None),
        "is a BytesIO, and not a path": lambda: model().index("shop.parquet").search(io.BytesIO(b"a\nb")),
    }.items():
        with pytest.raises(clipft.ClipftError, match=told):
            call()


def test_no_picture_is_encoded_twice_and_no_tower_is_loaded_twice(photos, monkeypatch):
    counts, forward, load = Counter(), Encoder.forward, DeferredWeights._load

    def counted(call, *arguments):
        counts.clear()
        result = call(*arguments)
        assert not isinstance(result, int) or result == 0
        return counts["pictures"], counts["towers"]

    def counting_forward(self, chunk):
        counts["pictures"] += 0 if chunk.images is None else len(chunk.images)
        return forward(self, chunk)

    write_table("shop.csv")
    words = "cache.dir=cache", "memory.chunk_size=2"
    loaded, uncached = clipft.load(zoo.trained("vit"), *words), model()
    monkeypatch.setattr(Encoder, "forward", counting_forward)
    monkeypatch.setattr(DeferredWeights, "_load", lambda self: counts.update(["towers"]) or load(self))
    assert counted(uncached.encode_images, [*photos, *photos] * 40) == (5, 0)
    assert counted(run, "embed", "images=shop.csv", "out=a.npz", "cache.features=0", words[1]) == (5, 1)
    assert counted(run, "embed", "images=shop.csv", "out=shop.parquet", *words) == (6, 1)  # the fingerprint
    assert counted(run, "search", "images=shop.parquet", "query=a dog", *words) == (0, 1)
    assert counted(run, "search", "images=shop.csv", f"query={photos[0]}", *words) == (0, 0)
    Image.open(photos[0]).rotate(90).save("photos/new.png")
    assert [counted(loaded.search, "photos", "a dog") for _ in range(2)] == [(1, 0), (0, 0)]
    assert counted(loaded.classify, "photos", ["a", "b"]) == counted(loaded.index, "photos") == (0, 0)


def test_the_endpoint_and_qdrant_of_the_manual_find_what_the_index_finds(capsys):
    page = (Path(__file__).parents[1] / "docs/search.md").read_text()
    for code, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", page, re.DOTALL):
        Path(name).write_text(code.replace("runs/shop", str(zoo.trained("vit"))))
    rows = [{"image": f"photos/0{number}.png", "sku": f"00{number // 2}"} for number in range(5)]
    write_table("catalogue.csv", rows)
    assert run("embed", "images=catalogue.csv", "out=catalogue.parquet") == 0

    web = runpy.run_path("app.py")["app"].test_client()
    for text in ("oat milk", "photos/00.png"):
        assert web.get("/search", query_string={"q": text}).json == nearest(rows, text, 10, "sku")
    assert web.get("/search?q=+").json == []
    good, bad = ({"photo": (io.BytesIO(data), "a")} for data in (Path(rows[3]["image"]).read_bytes(), b"?"))
    assert web.post("/search", data=good).json[0]["row"] == rows[3]
    assert web.post("/search", data=bad).status_code == 400

    runpy.run_path("to_qdrant.py")
    found = ast.literal_eval(capsys.readouterr().out.splitlines()[-1])
    assert found == [(hit["row"]["sku"], hit["score"]) for hit in nearest(rows, "oat milk", 5, "sku")]
