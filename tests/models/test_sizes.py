"""`model.image_size` and `model.context_length`."""

import json
import shutil
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import clipft
from clipft.models.build import stored_model
from clipft.models.encoder import Chunk
from models import zoo
from support import CAPTIONS, ON_CPU, cli, final_weights

SIZES = ("model.image_size=64", "model.context_length=48")


def stored(*words):
    return stored_model(clipft.load_config(*words), None)


def texts(model, captions):
    return model.encoder(torch.device("cpu"))(
        Chunk(tokens=model.source.preprocessing.tokenize(captions))
    ).text


@pytest.mark.parametrize("family", ["vit", "clip", "coca", "metaclip_2", "chinese_clip", "altclip"])
def test_captions_that_fitted_keep_their_embeddings(family):
    before, after = (stored(*zoo.words(family), *more) for more in ([], ["model.context_length=60"]))
    assert after.source.preprocessing.tokenize(["a"]).shape == (1, 60)
    torch.testing.assert_close(texts(after, CAPTIONS), texts(before, CAPTIONS), atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", ["vit", "resnet"])
def test_the_grid_is_resized_as_open_clip_does_it(family):
    theirs = open_clip.create_model(f"local-dir:{zoo.folder(family)}", force_image_size=64).state_dict()
    ours = stored(*zoo.words(family), "model.image_size=64").weights()
    torch.testing.assert_close({name: lazy.read() for name, lazy in ours.items()}, dict(theirs))


@pytest.mark.parametrize(
    ("family", "formats"),
    [
        ("vit", ["open_clip", "transformers"]),
        ("timm", ["open_clip"]),
        ("convnext", ["open_clip"]),
        ("coca", ["open_clip"]),
        ("clip", ["transformers", "open_clip"]),
        ("siglip", ["open_clip", "sentence-transformers"]),
        ("naflex", ["transformers"]),
        ("dual", ["transformers"]),
    ],
)
def test_a_resized_run_resumes_and_its_blend_loads_in_the_libraries(family, formats):
    run = zoo.trained(family, *SIZES, "tune=last")
    shutil.copytree(run / "checkpoints/step-00000001", "first")
    assert cli("resume", "ckpt=first", "run.dir=resumed") == 0
    torch.testing.assert_close(final_weights("resumed"), final_weights(run), rtol=0, atol=0)
    for format in formats:
        clipft.export(ckpt=run, format=format, alpha=0.5, out=format)
    again = stored(f"model.pretrained={formats[0]}").source.preprocessing
    assert (again.image.side, again.context_length) == (64, 48)


def test_the_forecast_follows(capsys):
    def activations(*sizes):
        assert cli("plan", "model=tiny", "data=demo", *ON_CPU, "memory=none", *sizes, "--json") == 0
        return json.loads(capsys.readouterr().out)["host_parts"]["activations"]

    assert activations("model.image_size=128") > 5 * activations()


def test_at_248_tokens_a_model_learns_what_comes_after_token_77():
    zoo.write_open_clip(Path.cwd(), {"vision_cfg": zoo.VIT, "text_cfg": zoo.TEXT | {"context_length": 77}})
    Path("set").mkdir()
    for colour in ("red", "green", "blue", "yellow"):
        Image.new("RGB", (32, 32), colour).save(f"set/{colour}.png")
        Path(f"set/{colour}.txt").write_text("a plain tile " * 40 + colour)
    named = "model=open-clip", "model.name=local-dir:.", *ON_CPU
    training = "data=folder", "data.train=set", "train.steps=120", "optim.lr=5e-3", "run.dir=run"
    assert cli("train", *named, *training, "model.context_length=248") == 0
    pictures = sorted(Path("set").glob("*.png"))
    captions = [picture.with_suffix(".txt").read_text() for picture in pictures]
    assert len(np.unique(stored(*named).source.preprocessing.tokenize(captions), axis=0)) == 1
    model = clipft.load("run")
    assert (model.encode_texts(captions) @ model.encode_images(pictures).T).argmax(1).tolist() == [0, 1, 2, 3]
    assert load_file("run/model/open_clip_model.safetensors")["positional_embedding"].shape[0] == 248


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["model=vit-b-32", "model.image_size=250"], "Use 224 or 256"),
        (["family=clip", "model.image_size=36"], "Use 32 or 40"),
        (["family=custom", "model.context_length=99"], "The factory sets"),
        (["family=remote", "model.image_size=64"], "decides its image size"),
        (["family=bert-text", "model.context_length=600"], "600 tokens"),
    ],
)
def test_a_size_that_cannot_work_is_refused_before_the_weights_are_fetched(words, told, capsys, monkeypatch):
    monkeypatch.setattr(open_clip, "download_pretrained", lambda *_: pytest.fail("It downloads."))
    model = zoo.words(words[0].removeprefix("family=")) if "family" in words[0] else words[:1]
    assert cli("train", *model, words[1], "data=demo") == 2
    assert told in capsys.readouterr().err
