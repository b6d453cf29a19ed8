"""`clipft.load`, `clipft search` and `push=`."""

import json
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image

import clipft
import processes
from clipft.models.encoder import Encoder
from hub_server import TOKEN, HubServer
from models import zoo
from support import CAPTIONS, cli


@pytest.fixture
def photos():
    return zoo.pictures("photos", 5)


def assert_agree(model, photos, images, texts):
    for ours, theirs in ((model.encode_images(photos), images), (model.encode_texts(CAPTIONS), texts)):
        assert ours.dtype == np.float32 and np.allclose(np.linalg.norm(ours, axis=1), 1)
        assert (ours * theirs.detach().numpy()).sum(1).min() > 0.9999


@pytest.mark.parametrize(
    "form", ["run", "checkpoint", "transformers", "open_clip", "sentence-transformers", "peft", "onnx"]
)
def test_every_form_of_a_result_agrees_with_transformers(form, photos):
    run = zoo.trained("clip", "tune=lora")
    places = {"run": run, "checkpoint": run / "checkpoints/step-00000002"}
    model = clipft.load(
        places.get(form) or clipft.export(ckpt=run, format=form, out="out"), "memory.chunk_size=2"
    )
    assert_agree(
        model,
        photos,
        *zoo.through_its_library(run / "model", list(map(Image.open, photos)), CAPTIONS, 40)[1:],
    )


def test_an_open_clip_run_agrees_with_open_clip(photos):
    name = f"local-dir:{zoo.trained('vit') / 'model'}"
    model, _, transform = open_clip.create_model_and_transforms(name)
    pixels = torch.stack([transform(Image.open(path)) for path in photos])
    theirs = zoo.plain_embeddings(model.eval(), pixels, open_clip.get_tokenizer(name)(CAPTIONS))
    assert_agree(clipft.load(zoo.trained("vit")), photos, *theirs)


def test_every_kind_of_input_and_a_bad_one(photos):
    model, path = clipft.load(zoo.trained("vit")), photos[0]
    kinds = [
        path,
        str(path),
        path.read_bytes(),
        Image.open(path),
        Image.open(path).copy(),
        np.array(Image.open(path)),
    ]
    for one in (*kinds, iter(kinds)):
        assert np.allclose(model.encode_images(one), model.encode_images([path]), atol=1e-5)
    assert (model.encode_texts("a dog").shape, model.encode_images([]).shape) == ((1, 16), (0, 16))
    with pytest.raises(clipft.DataError, match=r"Image 1 .* not found at lost\.jpg"):
        model.encode_images([path, "lost.jpg"])


def test_search_ranks_by_cosine_and_embeds_only_what_has_changed(photos, capsys, monkeypatch):
    run, embedded, forward = zoo.trained("vit"), [], Encoder.forward
    model = clipft.load(run, "cache.features=0")
    cosines = model.encode_images(photos) @ model.encode_texts("a dog")[0]

    def counting(self, chunk):
        embedded.extend(chunk.images if chunk.tokens is None else ())
        return forward(self, chunk)

    def search(query, ckpt=run):
        embedded.clear()
        capsys.readouterr()
        assert cli("search", f"ckpt={ckpt}", "images=photos", f"query={query}", "top=3", "--json") == 0
        return json.loads(capsys.readouterr().out), len(embedded)

    monkeypatch.setattr(Encoder, "forward", counting)
    monkeypatch.setenv("CLIPFT_CACHE", "cache")
    Path("photos/bad.jpg").write_bytes(b"?")
    best = [
        {"image": str(photos[n]), "score": pytest.approx(cosines[n], abs=1e-5)}
        for n in np.argsort(-cosines)[:3]
    ]
    assert [search("a dog"), search("a dog")] == [(best, 5), (best, 0)]
    Image.open(photos[0]).rotate(90).save(photos[4])
    found, count = search(photos[4])
    assert (found[0], count) == ({"image": str(photos[4]), "score": pytest.approx(1, abs=1e-5)}, 1)
    assert search("a dog", run / "checkpoints/step-00000001")[1] == 5
    assert cli("search", f"ckpt={run}", "images=photos", "query=lost.jpg") == 2


def test_push_uploads_the_export_in_private_and_never_into_a_public_repository():
    words = "export", f"ckpt={zoo.trained('clip')}"
    with HubServer({"me/open@main": {}}) as hub:
        hub.private["me/open"] = False
        commands = [*words, "out=out", "push=me/shop"], [*words, "out=kept", "push=me/open"]
        done = processes.fresh(*commands, env=hub.environment)
    assert done.stdout.splitlines()[-1] == "[0, 1]", done.stderr
    assert hub.repos["me/shop@main"] == {path.name: path.read_bytes() for path in Path("out").iterdir()}
    assert hub.private["me/shop"] and b"## Scores" in hub.repos["me/shop@main"]["README.md"]
    assert hub.repos["me/open@main"] == {} and "private=false" in done.stderr
    assert Path("kept/README.md").exists() and TOKEN not in done.stdout + done.stderr
