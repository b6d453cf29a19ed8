"""What trains under each `tune`, at what rate, and what its checkpoints hold."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import clipft
from clipft.models import build
from clipft.models.tuning import decays, learning_rate_factors
from models import zoo
from support import cli, final_weights


def tuned(family, *words):
    config = clipft.load_config(*zoo.words(family), *words)
    return build.tuned_skeleton(config, build.stored_model(config, None).source, torch.device("cpu"))


def assert_trains(encoder, pattern):
    names = [name for name, _ in encoder.model.named_parameters()]
    assert set(encoder.weights.trainable()) == {name for name in names if re.match(f"logit_|{pattern}", name)}


@pytest.mark.parametrize(
    ("family", "heads"),
    [
        ("vit", r"visual\.proj|text_projection"),
        ("resnet", r"visual\.attnpool|text_projection"),
        ("convnext", r"visual\.(trunk\.)?head|text_projection"),
        ("timm", r"visual\.trunk\.attn_pool|text\.text_projection"),
        ("bert-text", r"visual\.proj|text\.proj"),
        ("coca", r"visual\.(attn_pool|proj)|text(_decoder)?\.text_projection"),
        ("clip", r"visual_projection|text_projection"),
        ("siglip", r"(vision|text)_model\.head"),
        ("remote", r"vision_model\.head"),
        ("custom", r"pictures\.3|words\.1"),
    ],
)
def test_head_trains_exactly_the_pooling_heads_and_projections(family, heads):
    assert_trains(tuned(family, "tune=head"), heads)


@pytest.mark.parametrize(
    ("family", "last"),
    [
        ("vit", r"visual\.(transformer\.resblocks\.1|ln_post|proj)"),
        ("resnet", r"visual\.(layer4\.1|attnpool)"),
        ("convnext", r"visual\.(trunk\.stages\.3|trunk\.head|head)"),
        ("timm", r"visual\.trunk\.(blocks\.1|norm|attn_pool)"),
        ("siglip", r"vision_model\.(encoder\.layers\.1|post_layernorm|head)"),
    ],
)
def test_last_trains_the_final_blocks_and_zero_freezes_a_tower(family, last):
    assert_trains(tuned(family, "tune=last", "tune.image_blocks=1", "tune.text_blocks=0"), last)


def test_lora_adapts_a_custom_models_blocks_or_says_that_it_has_none(capsys):
    assert cli("plan", *zoo.words("custom"), "data=demo", "tune=lora") == 2
    assert "no blocks" in capsys.readouterr().err
    Path("deep.py").write_text(
        (zoo.folder("custom") / "towers.py")
        .read_text()
        .replace(
            "nn.Linear(16, 16))",
            "nn.Sequential(*(nn.TransformerEncoderLayer(16, 2, 16) for _ in range(2))), nn.Linear(16, 16))",
        )
    )
    deep = *zoo.words("custom"), "model.name=deep.py:make", "model.pretrained=default", "tune=lora"
    assert cli("train", *deep, *zoo.SHORT_RUN, "train.steps=2", "run.dir=run") == 0
    saved = load_file("run/checkpoints/step-00000002/weights.safetensors")
    ups = [tensor for name, tensor in saved.items() if name.endswith("lora_up")]
    assert len(ups) == 8
    assert all(up.any() for up in ups)


def test_layer_decay_slows_each_block_below_the_head():
    factors = learning_rate_factors(tuned("vit"), 0.5)
    names = "conv1.weight", "transformer.resblocks.0.ln_1.bias", "transformer.resblocks.1.ln_1.bias", "proj"
    assert [factors[f"visual.{name}"] for name in names] == [0.125, 0.25, 0.5, 1]
    assert (factors["token_embedding.weight"], factors["ln_final.bias"], factors["logit_scale"]) == (
        0.125,
        1,
        1,
    )


@pytest.mark.parametrize("family", ["vit", "timm", "coca", "clip", "siglip"])
def test_only_the_matrices_of_layers_decay(family):
    encoder = tuned(family)
    exempt = (
        r"bias|logit_|ln_|norm|(token|class|position(al)?)_embedding|pos_embed|cls_emb|probe|latent|query"
    )
    for name in encoder.weights.trainable():
        assert decays(encoder, name) != bool(re.search(exempt, name)), name


def test_a_lora_checkpoint_holds_only_what_trains_and_knows_its_base(capsys):
    base = Path(shutil.copytree(zoo.folder("clip"), "base")) / "model.safetensors"
    lora = *zoo.words("clip"), "model.name=base", "tune=lora", "checkpoint.every_steps=1"
    assert cli("train", *lora, *zoo.SHORT_RUN, "train.steps=2", "run.dir=run") == 0
    saved = load_file("run/checkpoints/step-00000002/weights.safetensors")
    assert set(saved) == set(tuned("clip", "tune=lora").weights.trainable())
    name = "text_model.encoder.layers.0.mlp.fc1.weight"
    update = 2 * saved[f"{name}.lora_up"] @ saved[f"{name}.lora_down"]
    torch.testing.assert_close(final_weights("run")[name], load_file(base)[name] + update)

    original = base.rename("original.safetensors")
    save_file(load_file(original) | {name: load_file(original)[name] + 1e-3}, base)
    first = "ckpt=run/checkpoints/step-00000001"
    assert cli("export", first, "out=out") == 2
    assert "no longer the ones" in capsys.readouterr().err
    assert cli("resume", first, "run.dir=resumed", f"model.pretrained={original}") == 0
    torch.testing.assert_close(final_weights("resumed"), final_weights("run"), rtol=0, atol=0)
