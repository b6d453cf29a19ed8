"""A classifier shipped as int8 ONNX: its check, its card's code, and the commands that read it."""

import contextlib
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from PIL import Image

import clipft
from clipft.checkpoint.classifier import Classifier
from clipft.exporting import onnx_format, quantization
from clipft.run import shipping
from clipft.util.preprocessing import ImageSpec
from support import ON_CPU, class_folders, cli, summary


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("int8")
    for name, each in (("train", 12), ("val", 8), ("new", 3)):
        class_folders(home / name, each)
    data = ("data=folder", f"data.train={home}/train", f"data.val={home}/val", f"run.dir={home}/run")
    assert (
        cli("train", "model=tiny", "train.batch_size=12", "optim.lr=1e-3", "train.steps=20", *data, *ON_CPU)
        == 0
    )
    quantize = onnx_format.quantize

    def keep_fp32(exported, folder):
        shutil.copytree(folder, home / "fp32")
        quantize(exported, folder)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnx_format, "quantize", keep_fp32)
        patch.setattr(shipping, "score_blends", None)  # the run has kept its fp32 outcomes
        clipft.export(ckpt=home / "run", format="onnx", quantize="int8", out=home / "int8")
    return home


@pytest.fixture
def traced(home, monkeypatch):
    """Tracing takes seconds, so further exports copy the graphs."""
    monkeypatch.setattr(
        onnx_format, "write", lambda _, out: shutil.copytree(home / "fp32", out, dirs_exist_ok=True)
    )
    return "export", f"ckpt={home}/run", "format=onnx", "quantize=int8", "out=out"


def test_it_is_the_same_folder_with_integer_products_and_says_what_eval_says(home):
    assert {path.name for path in (home / "int8").iterdir()} == {
        "README.md",
        *(p.name for p in (home / "fp32").iterdir()),
    }
    assert len({path.stat().st_mode for path in (home / "int8").glob("*.onnx*")}) == 1
    before, after = (onnx.load(home / name / "image.onnx").graph for name in ("fp32", "int8"))
    assert (before.input, before.output) == (after.input, after.output)
    assert "MatMulInteger" in {node.op_type for node in after.node}
    score = clipft.evaluate(f"data.val={home}/val", *ON_CPU, ckpt=home / "int8")["zero_shot_top1"]
    fp32 = summary(home / "run")["after"]["zero_shot_top1"]
    assert score == fp32 == 1
    said = "accuracy is 1.000 on 24 validation pictures, against 1.000 in fp32"
    assert said in (card := (home / "int8/README.md").read_text())
    # A picture of one colour is like neither of the others.
    assert "declines 24 of 24 pictures whose class it is not given, against 24 in fp32" in card


def run_card(folder):
    with contextlib.chdir(folder):
        exec(re.search(r"```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL)[1], card := {})
    return card


def assert_card_agrees(card, folder, paths):
    records = clipft.load(folder).classify(paths)
    found = [card["classify"](path) for path in paths]
    assert found == [(each["label"], pytest.approx(each["confidence"], abs=1e-5)) for each in records]
    return [label for label, _ in found]


def test_the_card_and_classify_agree_and_the_card_loads_each_tower_once(home, monkeypatch):
    Image.new("RGB", (32, 32), "yellow").save("foreign.png")
    paths = [*sorted((home / "new").glob("*/*")), "foreign.png"]
    card = run_card(home / "int8")
    assert assert_card_agrees(card, home / "int8", paths) == [path.parent.name for path in paths[:-1]] + [
        None
    ]
    monkeypatch.setattr(onnxruntime, "InferenceSession", None)
    assert {path.parent.name for path in card["search"]("a photo of a green.", paths[:-1])[:3]} == {"green"}


@pytest.mark.parametrize("words", [["quantize=int8"], ["alpha=0.9"]])
def test_a_classifier_ships_without_its_text_side(words, home, capsys):
    """The blend has no class embeddings yet, and int8 is scored, so both need text on the way."""
    assert cli("export", f"ckpt={home}/run", "format=onnx", "towers=image", "out=out", *words) == 0
    assert {path.name.partition(".")[0] for path in Path("out").iterdir()} == {
        "README",
        "classifier",
        "image",
        "inputs",
    }
    paths = sorted((home / "new").glob("*/*"))
    expected, model = [path.parent.name for path in paths], clipft.load("out")
    assert assert_card_agrees(run_card("out"), "out", paths) == expected
    np.testing.assert_array_equal(model.encode_images(paths)[0], model.encode_images(paths[0])[0])
    opened = "ckpt=out", f"images={home}/new"
    capsys.readouterr()
    assert cli("classify", *opened, "--json") == 0
    assert [record["label"] for record in json.loads(capsys.readouterr().out)] == expected
    assert cli("search", *opened, f"query={paths[0]}", "top=1", "--json") == 0
    assert json.loads(capsys.readouterr().out)[0]["image"] == str(paths[0])
    assert cli("embed", *opened, "out=new.npz") == 0
    for command in (("search", *opened, "query=green"), ("classify", *opened, "classes=[cat,dog]")):
        assert cli(*command) == 2
        assert "has no text tower" in capsys.readouterr().err


def card_for(folder, **changes):
    """The card's functions, as if the model prepared its pictures in another way."""
    described = json.loads((folder / "inputs.json").read_text())
    described["image"] |= changes
    (folder / "inputs.json").write_text(json.dumps(described))
    inputs = SimpleNamespace(image=ImageSpec(**described["image"]))
    code = onnx_format.usage(
        SimpleNamespace(source=SimpleNamespace(preprocessing=inputs), towers=["image"]), folder
    )
    with contextlib.chdir(folder):
        exec(code, card := {})
    return card


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"crop_offset": "floor"},
        {"resize_mode": "squash"},
        {"resize_mode": "longest", "fill": 99},
        {"resize_to": 48},
        {"pixel_range": [1000, 3000]},
        {"pixel_range": "each"},
    ],
)
def test_the_card_prepares_a_picture_as_clipft_does(changes, home):
    card = card_for(folder := shutil.copytree(home / "int8", Path("out")), **changes)
    noise = np.random.default_rng(0).integers(0, 256, (3, 6, 4), np.uint8)
    deep = np.uint16(Image.fromarray(noise[..., 0]).resize((96, 48))) * 16
    Image.fromarray(deep).save("deep.png")
    Image.fromarray(noise).resize((101, 47)).save("clear.png")
    name = "deep.png" if "pixel_range" in changes else "clear.png"
    theirs, ours = card["embed"](name), clipft.load(folder).encode_images(name)[0]
    assert theirs @ ours > 0.9999
    if name == "clear.png":
        np.testing.assert_allclose(theirs, ours, atol=1e-6)


@pytest.mark.parametrize(("logits", "count"), [([1, -1, 3], 2), ([-2, -3, -1], 1), (None, 3)])
def test_the_card_gives_several_labels(logits, count, home):
    folder, picture = shutil.copytree(home / "int8", Path("out")), home / "new/green/0.png"
    classifier, (row,) = Classifier.read(folder), clipft.load(folder).encode_images(picture)
    biases = logits and np.float32(logits) - classifier.scale * classifier.embeddings @ row
    replace(classifier, multi_label=True, biases=biases, scale=classifier.scale if logits else 0.5).write(
        folder
    )
    (record,) = clipft.load(folder).classify(picture)
    found = card_for(folder)["classify"](picture)
    assert list(found) == record["labels"] and len(found) == count
    assert found == pytest.approx(
        {each["label"]: each["confidence"] for each in record["top"][:count]}, abs=1e-5
    )


def test_other_validation_data_is_scored_in_fp32_too(home, traced, capsys):
    shutil.copytree(home / "new", "other")
    shutil.move("other/green/0.png", "other/blue/really-green.png")
    assert cli(*traced, "data.val=other") == 0
    assert "0.889 on 9 validation pictures, against 0.889 in fp32" in capsys.readouterr().out


@pytest.mark.parametrize(("least_cosine", "reason"), [(0.9, "cosine of only"), (-1, "against 1.000 in fp32")])
def test_a_tower_that_is_much_worse_is_refused(least_cosine, reason, traced, monkeypatch, capsys):
    def spoil(graph, peaks):
        for weight in graph.initializer:
            if len(weight.dims) == 2 and weight.data_type == onnx.TensorProto.FLOAT:
                weight.raw_data = numpy_helper.to_array(weight)[::-1].tobytes()

    monkeypatch.setattr(quantization, "_tame_outliers", spoil)
    monkeypatch.setattr(shipping, "_LEAST_COSINE", least_cosine)
    assert cli(*traced) == 1
    assert reason in capsys.readouterr().err
    assert not list(Path().iterdir())


def test_a_tower_that_declines_far_fewer_strangers_is_refused(traced, monkeypatch, capsys):
    monkeypatch.setattr("clipft.inference.classifying._bounds", lambda cosines: (1.0, -1.0))
    assert cli(*traced) == 1
    assert "declines 0 of 24 pictures whose class it is not given, against 24" in capsys.readouterr().err


@pytest.mark.parametrize("word", ["quantize=int8", "towers=image"])
def test_these_need_onnx(word, home, capsys):
    assert cli("export", f"ckpt={home}/run", word, "out=out") == 2
    assert f"{word} needs format=onnx" in capsys.readouterr().err


def test_a_model_with_no_classes_cannot_lose_its_text_tower(capsys):
    assert cli("export", "model=tiny", "format=onnx", "towers=image", "out=out") == 2
    assert "no classes" in capsys.readouterr().err


@pytest.mark.parametrize("outlier", [None, "channel", "token"])
def test_a_product_survives_sums_that_would_overflow_and_a_huge_channel_or_token(outlier):
    """Large weights of one sign overflow without VNNI. A huge input would round the others to zero."""
    random = np.random.default_rng(0)
    weights, rows = np.float32(random.uniform(0.8, 1, (256, 256))), np.float32(random.random((4, 256)))
    if outlier == "channel":
        rows[:, 0], weights[0] = 1000, 0
    rows[0] *= 1000 if outlier == "token" else 1
    ends = [helper.make_tensor_value_info(name, 1, [None, 256]) for name in ("pixel_values", "embeddings")]
    product = helper.make_node("MatMul", ["pixel_values", "weights"], ["embeddings"])
    graph = helper.make_graph(
        [product], "tower", ends[:1], ends[1:], [numpy_helper.from_array(weights, "weights")]
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])
    onnx.save(
        model, path := Path("image.onnx").absolute(), save_as_external_data=True, location="image.onnx.data"
    )
    quantization.quantize(path, rows)
    (found,) = onnxruntime.InferenceSession(path).run(None, {"pixel_values": rows})
    np.testing.assert_allclose(found, rows @ weights, rtol=0.02)
    assert Path("image.onnx.data").stat().st_size < 0.3 * weights.nbytes
