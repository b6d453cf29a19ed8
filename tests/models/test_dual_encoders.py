"""transformers' dual encoders, held to the library from the picture and the text on."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
import transformers
from open_clip.loss import ClipLoss, SigLipLoss

import clipft
import processes
from clipft.data.stream.transforms import as_picture, evaluation_view, training_view
from clipft.models.build import stored_model
from clipft.models.encoder import Chunk
from clipft.models.transformer_towers import TextTower
from clipft.util.preprocessing import ImageSpec
from data.kit import noise
from models import zoo
from support import CAPTIONS, ON_CPU, assert_same_gradients, built_step, cli, random_batch, step_gradients

SHAPES = [(40, 40), (90, 30), (30, 60), (200, 12), (64, 32), (36, 72), (48, 48)]
PICTURES = [noise(number, size) for number, size in enumerate(SHAPES)]


def source_of(*words):
    return stored_model(clipft.load_config(*words), None).source


@pytest.mark.parametrize("family", zoo.DUAL_ENCODERS)
def test_a_step_in_chunks_gives_the_librarys_gradient(family):
    with built_step(*zoo.words(family), "memory.chunk_size=3", "memory.recompute_image_blocks=all") as built:
        step, source = built
        inputs = source.preprocessing
        images = np.stack([np.asarray(evaluation_view(picture, inputs.image)) for picture in PICTURES])
        loss, ours = step_gradients(step, replace(random_batch(source), images=images))
        is_tuned = isinstance(step.encoder.text, TextTower)
    model, image, text = zoo.through_its_library(
        zoo.folder(family), PICTURES, CAPTIONS, inputs.context_length
    )
    if family == "align":
        model.logit_scale = torch.nn.Parameter(-model.temperature.detach().log())
    scale, bias = model.logit_scale.exp(), getattr(model, "logit_bias", None)
    expected = ClipLoss()(image, text, scale) if bias is None else SigLipLoss()(image, text, scale, bias)
    expected.backward()
    theirs = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients({name: grad for name, grad in ours.items() if name in theirs or grad.any()}, theirs)
    assert is_tuned == (family in ("siglip2", "naflex", "metaclip_2"))


@pytest.mark.parametrize(
    ("family", "format"),
    [
        *((family, "transformers") for family in ("naflex", "altclip", "dual", "align", "owlvit")),
        *((family, "peft") for family in ("naflex", "dual")),
        ("naflex", "sentence-transformers"),
    ],
)
def test_a_run_exports_and_the_library_agrees(family, format):
    run = zoo.trained(family, "tune=lora")
    assert cli("export", f"ckpt={run}", f"format={format}", "out=out") == 0
    assert "its embeddings match" in Path("out/README.md").read_text()


@pytest.mark.parametrize("format", [None, "transformers", "open_clip", "sentence-transformers", "peft"])
def test_siglip_2_ignores_letter_case_in_every_result(format):
    run, texts = zoo.trained("siglip2", "tune=lora"), ["A Red Bus", "a red bus", "a red cab"]
    folder = clipft.export(ckpt=run, format=format, out="out") if format else run / "model"
    published, ours = (transformers.AutoTokenizer.from_pretrained(p) for p in (zoo.folder("siglip2"), folder))
    assert published(texts[0]) != published(texts[1])
    assert ours(texts[0])["input_ids"] == published(texts[1])["input_ids"] != ours(texts[2])["input_ids"]
    tokens = source_of(*zoo.words("siglip2")).preprocessing.tokenize(texts)
    assert (tokens[0] == tokens[1]).all()


def test_naflex_in_open_clip_keeps_each_pictures_shape():
    vision = {"image_size": 64, "timm_model_name": "naflexvit_base_patch16_siglip", "timm_pool": "map"}
    vision |= {"timm_proj": "none", "timm_model_kwargs": {"embed_dim": 16, "depth": 2, "num_heads": 2}}
    zoo.write_open_clip(Path.cwd(), {"custom_text": True, "vision_cfg": vision, "text_cfg": zoo.WORD_TEXT})
    words = "model=open-clip", "model.name=local-dir:.", *ON_CPU
    assert source_of(*words).preprocessing.image.patches == 16
    assert cli("train", *words, *zoo.SHORT_RUN, "train.steps=1", "run.dir=run") == 0
    assert cli("export", "ckpt=run", "out=out") == 0  # its check uses timm's own cutting, on three shapes
    assert cli("export", "ckpt=run", "out=graphs", "format=onnx") == 2


def test_naflex_crops_keep_the_shape_and_the_contact_sheet_shows_the_picture():
    spec, picture = ImageSpec.of_patches(16, 8, (0.5,) * 3, (0.5,) * 3, "bilinear"), noise(0, (64, 16))
    assert as_picture(evaluation_view(picture, spec).tobytes(), spec).tobytes() == picture.tobytes()
    crops = [as_picture(training_view(picture, spec, seed).tobytes(), spec) for seed in range(2)]
    assert {crop.size for crop in crops} == {(64, 16)} and crops[0].tobytes() != crops[1].tobytes()


def test_the_end_token_is_pooled_though_tokens_were_added():
    model, tokenizer = zoo.plain("clip"), transformers.AutoTokenizer.from_pretrained(zoo.folder("clip"))
    tokenizer.add_tokens(["<sks>"])
    model.text_model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.config.text_config.eos_token_id, model.config.text_config.vocab_size = 2, len(tokenizer)
    shutil.copytree(zoo.folder("clip"), "added")
    for part in (model, tokenizer):
        part.save_pretrained("added")
    texts = ["a <sks> dog", "a <sks> cat"]
    stored = stored_model(clipft.load_config("model=transformers", "model.name=added"), None)
    ours = stored.encoder(torch.device("cpu"))(Chunk(tokens=stored.source.preprocessing.tokenize(texts))).text
    assert not torch.allclose(ours[0], ours[1], atol=1e-3)
    clipft.export("model=transformers", "model.name=added", out="out")
    torch.testing.assert_close(ours, zoo.through_its_library("out", PICTURES[:1], texts, 40)[2])


def test_remote_code_for_an_older_transformers_names_the_version(capsys):
    code = Path(shutil.copytree(zoo.folder("remote"), "older")) / "remote_code.py"
    code.write_text("from transformers.models.clip.modeling_clip import clip_loss\n" + code.read_text())
    assert (
        cli("export", "model=transformers", "model.name=older", "model.trust_remote_code=true", "out=o") == 2
    )
    assert 'pip install "transformers>=4.56,<5"' in capsys.readouterr().err


def test_what_is_no_dual_encoder_is_refused_by_its_config_alone(capsys):
    Path("bert").mkdir()
    Path("bert/config.json").write_text(json.dumps({"model_type": "bert"}))
    assert cli("export", "model=transformers", "model.name=bert", "out=out") == 2
    assert "no dual encoder" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("CLAP-HTSAT-tiny", "sound"),
        ("naflexgenlip_test", "only writes"),
        ("mammut2_ViT-B-32", "one text tower"),
    ],
)
def test_open_clips_other_kinds_are_refused_with_the_reason(name, reason, capsys):
    assert cli("export", "model=open-clip", f"model.name={name}", "model.pretrained=null", "out=out") == 2
    assert reason in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("MobileCLIP-S1", {"layers": [1, 1, 1, 1], "embed_dims": [32, 32, 32, 32]}),
        ("MobileCLIP-B", {"depth": 1}),
        ("swin_base_patch4_window7_224", {"embed_dim": 8, "depths": [2, 1], "num_heads": [1, 1]}),
    ],
)
def test_timm_towers_with_odd_constructors_and_kernels_train(name, sizes):
    vision = open_clip.get_model_config(name)["vision_cfg"] | {"timm_model_kwargs": sizes}
    zoo.write_open_clip(Path.cwd(), {"custom_text": True, "vision_cfg": vision, "text_cfg": zoo.WORD_TEXT})
    words = "model=open-clip", "model.name=local-dir:.", *ON_CPU, "data=demo", "train.batch_size=2"
    process = processes.command("train", *words, "train.steps=2", "data.val_fraction=0.001", "run.dir=run")
    assert process.wait() == 0, process.output


@pytest.mark.parametrize("size", [32, [32, 32]])
def test_an_older_processor_file_is_read_as_the_library_reads_it(size):
    folder = Path(shutil.copytree(zoo.folder("dual"), "older"))
    settings = {"image_processor_type": "ViTImageProcessor", "size": size}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    spec = source_of("model=transformers", "model.name=older", "model.image_size=48").preprocessing.image
    assert (spec.size, spec.resize_mode, spec.interpolation) == ((48, 48), "squash", "bilinear")


def test_a_processor_that_does_more_is_refused(capsys):
    shutil.copytree(zoo.folder("dual"), "cropped")
    transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.7).save_pretrained("cropped")
    assert cli("export", "model=transformers", "model.name=cropped", "out=out") == 2
    assert "cannot resize and crop" in capsys.readouterr().err
