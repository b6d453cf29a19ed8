"""A model and a cached embedding are known by their content, whatever has become of the files' names."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save

import clipft
from clipft.config.compose import Overrides
from clipft.data.datasets import open_images
from clipft.errors import ConfigError
from clipft.inference.open_model import open_model
from clipft.models.weights import digest_of_weights
from clipft.run.state import with_plan
from models import zoo
from support import ON_CPU, class_folders, cli, final_weights, summary


def trained(*words):
    shutil.copytree(zoo.folder("clip"), "my-clip")
    model = "model=transformers", "model.name=my-clip"
    assert cli("train", *model, *ON_CPU, *zoo.SHORT_RUN, *words, "run.dir=run") == 0


def overwrite(path, chosen=""):
    """In place, and with the size and the time that the file had."""
    before, weights = os.stat(path), load_file(path)
    changed = {name: -value if chosen in name else value.clone() for name, value in weights.items()}
    Path(path).write_bytes(save(changed, {"format": "pt"}))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def as_released(state, launch, stored, encoder, plan):
    """A run then knew its base only by the frozen weights."""
    frozen = digest_of_weights(stored.base(), encoder.weights.frozen())
    return replace(with_plan(state, launch, stored, encoder, plan), base_digest="", frozen_digest=frozen)


@pytest.mark.parametrize(("tune", "is_released"), [("full", False), ("head", True)])
def test_a_finished_run_needs_no_base_and_accepts_no_other(tune, is_released, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        if is_released:
            patch.setattr("clipft.run.trainer.with_plan", as_released)
        trained(f"tune={tune}", "train.blend=0.6")
    assert "base" in clipft.evaluate(ckpt="run")
    shutil.copytree("my-clip", "moved")
    overwrite("my-clip/model.safetensors", "visual_projection")  # which trains, so no frozen weight differs
    assert cli("export", "ckpt=run", "alpha=0.5", "out=blend") == 2
    assert is_released or cli("resume", "ckpt=run", "train.steps=3") == 2
    assert "no longer the ones" in capsys.readouterr().err
    for out in ("swapped", "gone"):
        exported = load_file(clipft.export(ckpt="run", out=out) / "model.safetensors")
        torch.testing.assert_close(exported, final_weights("run"), rtol=0, atol=0)
        scores = clipft.evaluate(ckpt="run")
        assert "base" not in scores and scores.items() >= summary("run")["after"].items()
        shutil.rmtree("my-clip", ignore_errors=True)
    blend = load_file(
        clipft.export("model.pretrained=moved", ckpt="run", alpha=0.5, out="blend") / "model.safetensors"
    )
    base, tuned = load_file("moved/model.safetensors"), final_weights("run")
    torch.testing.assert_close(blend, {name: (base[name] + tuned[name]) / 2 for name in tuned})


def test_an_adapter_goes_only_on_its_own_base():
    trained("tune=lora")
    clipft.export(ckpt="run", format="peft", out="adapter")
    overwrite("my-clip/model.safetensors", "layers.0.mlp")
    with pytest.raises(ConfigError, match="no longer the ones"):
        clipft.load("adapter")


def test_a_run_shares_no_file_with_the_cache():
    class_folders("photos", 3)
    words = "data=folder", "data.train=photos", "data.val_fraction=0.3", "cache.dir=cache", "train.steps=1"
    assert cli("train", *zoo.words("clip"), *words, "run.dir=run") == 0
    for path in Path("cache").rglob("*.npz"):
        path.write_bytes(b"damaged")
    assert cli("resume", "ckpt=run", "train.steps=2") == 0


def write_onnx(folder):
    """A linear picture tower, since tracing a real one takes seconds."""
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        tower (float[N, 3, 8, 8] pixel_values) => (float[N, 4] embeddings) {
            flat = Flatten(pixel_values)
            embeddings = MatMul(flat, weight)
        }""")
    weight = np.random.default_rng(0).random((192, 4), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "weight"))
    Path(folder).mkdir()
    onnx.save(model, f"{folder}/image.onnx", save_as_external_data=True, location="image.onnx.data")
    image, text = {"size": [8, 8], "mean": [0] * 3, "std": [1] * 3}, {"context_length": 8, "pad_id": 0}
    Path(folder, "inputs.json").write_text(json.dumps({"image": image, "text": text, "logit_scale": 100}))


def embeddings(ckpt, *words):
    Path("out.npz").unlink(missing_ok=True)
    assert cli("embed", f"ckpt={ckpt}", "images=photos", "out=out.npz", *words) == 0
    with np.load("out.npz") as stored:
        return stored["embeddings"]


def test_cached_onnx_embeddings_follow_the_pixel_range():
    write_onnx("onnx")
    Path("photos").mkdir()
    Image.fromarray(np.random.default_rng(0).integers(0, 4096, (32, 32), np.uint16)).save("photos/deep.png")
    ranges = ("model.pixel_range=[0,1000]", "model.pixel_range=[0,4095]")
    fresh = [embeddings("onnx", each, "cache.features=0") for each in ranges]
    assert not np.allclose(*fresh, atol=1e-3)
    np.testing.assert_array_equal([embeddings("onnx", each) for each in ranges], fresh)


@pytest.mark.parametrize("name", ["model.safetensors", "image.onnx.data"])
def test_weights_that_are_overwritten_during_a_command_never_reach_the_cache(name):
    write_onnx("model") if "onnx" in name else shutil.copytree(zoo.folder("clip"), "model")
    path = Path("model", name)
    zoo.pictures("photos", 2)
    original, model = path.read_bytes(), open_model("model", Overrides.parse(["cache.dir=cache", *ON_CPU]))
    with model.features() as store:
        path.write_bytes(original[::-1]) if "onnx" in name else overwrite(path)
        with pytest.raises(ConfigError, match="has changed"):
            store.images(open_images("photos", model.config.cache))
    path.write_bytes(original)
    np.testing.assert_array_equal(
        embeddings("model", "cache.dir=cache"), embeddings("model", "cache.features=0")
    )


def test_cached_embeddings_follow_a_models_own_code():
    code = Path(shutil.copytree(zoo.folder("remote"), "model"), "remote_code.py")
    zoo.pictures("photos", 1)
    words = "model.trust_remote_code=true", "cache.dir=cache"
    embeddings("model", *words)
    code.write_text(code.read_text() + "\n# edited\n")
    embeddings("model", *words)
    assert len(list(Path("cache/features").glob("*.sqlite"))) == 2
