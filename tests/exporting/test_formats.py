"""Each format, loaded as its users load it and compared with the run's own `model/` in its own library."""

import json
import re
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from safetensors.torch import load_file
from tokenizers import Tokenizer

import clipft
from clipft.config.compose import Overrides
from clipft.exporting.tokenizer_files import write_standalone_tokenizer
from clipft.inference.open_model import open_model
from clipft.models.build import stored_model
from models import zoo
from support import ON_CPU, cli, losses

TEXTS = ["A red_square, on WHITE.", "fog", "two cats asleep on a very old red sofa"]


@pytest.fixture
def images():
    return [Image.open(file) for file in zoo.pictures("pictures", 3, (64, 32))]


def export(family, *words, out="out"):
    return cli("export", *zoo.words(family), f"out={out}", *words)


@torch.no_grad()
def through_open_clip(folder, images):
    model, _, preprocess = open_clip.create_model_and_transforms(f"local-dir:{folder}")
    tokens = open_clip.get_tokenizer(f"local-dir:{folder}")(TEXTS)
    return zoo.plain_embeddings(model.eval(), torch.stack([preprocess(image) for image in images]), tokens)


@torch.no_grad()
def through_transformers(folder, images, model=None):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    inputs = processor(images=images, text=TEXTS, padding="max_length", truncation=True, return_tensors="pt")
    out = (model or zoo.plain("clip", folder))(**inputs)
    return out.image_embeds, out.text_embeds


def through_own_library(family, images, folder=None):
    return (through_open_clip if family in zoo.OPEN_CLIP else through_transformers)(
        folder or zoo.folder(family), images
    )


def assert_same_embeddings(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        assert F.cosine_similarity(torch.as_tensor(one), other).min() >= 0.9999


@pytest.mark.parametrize("family", ["vit", "timm", "clip", "siglip"])
def test_a_conversion_keeps_the_embeddings_and_the_way_back_restores_every_bit(family, images):
    if family in zoo.OPEN_CLIP:
        assert export(family, "format=transformers") == 0
        converted, back = (
            through_transformers("out", images),
            ["model=transformers", "model.name=out", "format=open_clip"],
        )
    else:
        assert export(family, "format=open_clip") == 0
        converted = through_open_clip("out", images)
        back = ["model=open-clip", "model.name=local-dir:out", "format=transformers"]
    assert_same_embeddings(converted, through_own_library(family, images))
    assert cli("export", *back, "out=back") == 0
    (before,), (after,) = (Path(folder).glob("*.safetensors") for folder in (zoo.folder(family), "back"))
    torch.testing.assert_close(load_file(after), load_file(before), rtol=0, atol=0)
    assert_same_embeddings(through_own_library(family, images, "back"), converted)


def test_the_cleaning_that_open_clip_does_in_python_goes_into_the_tokenizer(images):
    settings = zoo.OPEN_CLIP["timm"]
    text = settings["text_cfg"] | {"tokenizer_kwargs": {"clean": "canonicalize"}}
    zoo.write_open_clip(Path.cwd(), settings | {"text_cfg": text})
    assert export("timm", "model.name=local-dir:.", "format=transformers") == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    assert tokenizer.decode(tokenizer(TEXTS[0])["input_ids"]) == "<s> a red square on white </s>"
    assert_same_embeddings(through_transformers("out", images), through_open_clip(".", images))


@pytest.mark.parametrize("family", ["vit", "siglip"])
def test_sentence_transformers_loads_it(family, images):
    from sentence_transformers import SentenceTransformer

    assert export(family, "format=sentence-transformers") == 0
    model = SentenceTransformer("out", device="cpu", model_kwargs={"use_kernels": False})
    assert_same_embeddings((model.encode(images), model.encode(TEXTS)), through_own_library(family, images))


def test_a_run_from_an_old_sentence_transformers_folder_still_loads_there(images):
    from sentence_transformers import SentenceTransformer

    folder = zoo.trained("sentence-transformers") / "model"
    model = SentenceTransformer(str(folder), device="cpu", model_kwargs={"use_kernels": False})
    assert_same_embeddings((model.encode(images), model.encode(TEXTS)), through_transformers(folder, images))


@pytest.mark.parametrize(("family", "words"), [("vit", ["model.context_length=20"]), ("siglip", [])])
def test_onnx_runs_from_the_folder_alone_at_any_batch_size(family, words, images, monkeypatch):
    assert export(family, "format=onnx", *words) == 0
    spec = json.loads(Path("out/inputs.json").read_text())["image"]
    crops = spec["resize_mode"] == "shortest"
    views = np.stack([image.crop((16, 0, 48, 32)) if crops else image.resize((32, 32)) for image in images])
    pixels = ((views / 255 - spec["mean"]) / spec["std"]).transpose(0, 3, 1, 2).astype(np.float32)
    expected = through_own_library(family, images)
    assert_same_embeddings([clipft.load("out").encode_texts(TEXTS)], expected[1:])
    monkeypatch.chdir("out")
    exec(re.search(r"```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL)[1], card := {})
    paths = sorted(Path("../pictures").iterdir())
    found = np.stack([*map(card["embed"], paths)]), np.stack([*map(card["embed_text"], TEXTS)])
    assert_same_embeddings(found, expected)
    assert_same_embeddings(card["tower"].run(None, {"pixel_values": pixels}), expected[:1])
    (record,) = clipft.load(".").classify(paths[0], names := ["fog", "red_square"])
    assert card["classify"](paths[0], names) == (
        record["label"],
        pytest.approx(record["confidence"], abs=1e-4),
    )
    assert str(Path(torch.__file__).parent).encode() not in Path("image.onnx").read_bytes()


@pytest.mark.parametrize("family", ["siglip", "siglip2", "clip", "timm"])
def test_tokenizer_json_alone_gives_the_tokens_that_trained(family):
    source = stored_model(clipft.load_config(*zoo.words(family)), None).source
    texts = [*TEXTS, "", " ...", "  Two\tDOGS,\n(asleep) ", "ﬁve Cafés — 42", "a dog " * 50]
    expected = source.preprocessing.tokenize(texts)
    write_standalone_tokenizer(source.tokenizer, Path(), expected.shape[1], int(expected[3, -1]))
    found = Tokenizer.from_file("tokenizer.json").encode_batch(texts)
    assert [each.ids for each in found] == expected.tolist()


@pytest.mark.parametrize(("family", "alpha"), [("clip", 1), ("siglip", 0.5)])
def test_a_peft_adapter_on_the_base_equals_the_merged_model(family, alpha, images):
    from peft import PeftModel

    words = ["train.blend=0.8", "model.pixel_range=[0,4095]"] if alpha != 1 else []
    run = zoo.trained(family, "tune=lora", "tune.rank=2", *words)
    clipft.export(ckpt=run, format="peft", alpha=alpha, out="adapter")
    clipft.export(ckpt=run, alpha=alpha, out="merged")
    adapted = PeftModel.from_pretrained(zoo.plain(family), "adapter").eval()
    merged = through_transformers("merged", images)
    assert_same_embeddings(through_transformers("adapter", images, adapted), merged)
    for folder in ("adapter", "merged"):
        assert open_model(folder, Overrides.parse([])).stored.source.pixel_range == (
            (0, 4095) if words else None
        )
    assert adapted.logit_scale == zoo.plain(family, "merged").logit_scale
    assert F.cosine_similarity(through_own_library(family, images)[0], merged[0]).min() < 0.999


@pytest.mark.parametrize("family", ["resnet", "bert-text", "coca", "remote", "custom"])
def test_the_default_format_is_the_models_own(family):
    run, trust = zoo.trained(family), [word for word in zoo.words(family) if "trust" in word]
    assert cli("export", f"ckpt={run}", "out=out", *trust) == 0
    torch.testing.assert_close(*(zoo.plain(family, path).state_dict() for path in ("out", run / "model")))


def test_a_converted_model_trains_through_its_new_back_end():
    assert export("siglip", "format=open_clip") == 0
    named = "model=open-clip", "model.name=local-dir:out"
    assert cli("train", *named, *zoo.SHORT_RUN, *ON_CPU, "train.steps=2", "run.dir=run") == 0
    np.testing.assert_allclose(losses("run"), losses(zoo.trained("siglip")), rtol=1e-4)
