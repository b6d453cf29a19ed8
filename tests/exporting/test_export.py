"""What holds for every format: blends, the card, refusals, and the check before success."""

import os
import re
import weakref
from pathlib import Path

import pytest
import torch
import yaml

import clipft
from clipft.exporting import transformers_format
from clipft.exporting.exported_model import lowest_cosine
from clipft.memory.footprint import Profile
from clipft.models.stored import StoredModel
from clipft.util.host import tree_memory
from clipft.util.units import GIB
from models import zoo
from support import cli, summary


def test_alpha_blends_every_weight_with_the_base():
    run = zoo.trained("clip")
    out = clipft.export(ckpt=run, alpha=0.25, out="blend")
    base, tuned, blend = (zoo.plain("clip", path).state_dict() for path in (None, run / "model", out))
    torch.testing.assert_close(blend, {name: 0.75 * base[name] + 0.25 * tuned[name] for name in base})
    assert "the blend itself was not scored" in (out / "README.md").read_text()


def test_the_card_gives_the_base_the_settings_and_the_scores_but_no_path():
    run = zoo.trained("clip")
    card = (clipft.export(ckpt=run, out="out") / "README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["library_name"] == "transformers"
    assert "Base model: `clip`" in card
    assert "| optim.lr | 0.01 |" in card
    recalls = (summary(run)[when]["mean_recall"] for when in ("before", "after"))
    assert "| mean recall | {:.3f} | {:.3f} |".format(*recalls) in card
    assert str(zoo.folder("clip").parent) not in card


@pytest.mark.parametrize(
    ("family", "format", "reason"),
    [
        ("resnet", "transformers", "ModifiedResNet"),
        ("convnext", "sentence-transformers", "ConvNeXt"),
        ("bert-text", "transformers", "BertModel"),
        ("scaled-vit", "transformers", "pools images by avg"),
        ("coca", "transformers", "only ViT CLIP and SigLIP"),
        ("remote", "open_clip", "only ViT CLIP and SigLIP"),
        ("remote", "sentence-transformers", "its own code"),
        ("custom", "open_clip", "only ViT CLIP and SigLIP"),
        ("clip", "peft", "tune=lora"),
    ],
)
def test_a_pair_that_cannot_be_converted_is_refused_by_name(family, format, reason, capsys):
    assert cli("export", *zoo.words(family), f"format={format}", "out=out") == 2
    error = capsys.readouterr().err
    assert f"cannot be written as {format}" in error
    assert reason in error
    assert not os.listdir()


def test_a_weight_with_no_counterpart_is_refused_and_not_dropped(capsys):
    zoo.write_open_clip(
        Path.cwd(), {"vision_cfg": zoo.VIT | {"ls_init_value": 0.5}, "text_cfg": zoo.WORD_TEXT}
    )
    assert cli("export", "model=open-clip", "model.name=local-dir:.", "format=transformers", "out=out") == 2
    assert "ls_1.gamma" in capsys.readouterr().err


def test_an_export_that_computes_something_else_is_not_kept(monkeypatch, capsys):
    monkeypatch.setitem(transformers_format._ACTIVATIONS, "GELU", "tanh")
    assert cli("export", *zoo.words("timm"), "format=transformers", "out=out") == 1
    assert "another model" in capsys.readouterr().err
    assert not os.listdir()


def test_only_an_empty_folder_is_written_into(capsys):
    Path("out").mkdir()
    assert cli("export", *zoo.words("clip"), "out=out") == 0
    Path("out/README.md").write_text("mine")
    for out in ("out", "out/README.md"):
        assert cli("export", *zoo.words("clip"), f"out={out}") == 2
        assert "overwrites nothing" in capsys.readouterr().err
    assert Path("out/README.md").read_text() == "mine"


@pytest.mark.parametrize("word", ["alpha=0.5", "alpha=2", "format=gguf"])
def test_bad_arguments_are_refused(word, capsys):
    assert cli("export", *zoo.words("clip"), word, "out=out") == 2
    assert word.partition("=")[0] in capsys.readouterr().err


def test_our_copy_of_the_weights_is_gone_before_the_library_loads_its_own(monkeypatch):
    loaded, alive, load = [], [], StoredModel.encoder

    def encoder(*arguments):
        made = load(*arguments)
        loaded.extend(weakref.ref(weight) for weight in made.parameters())
        return made

    def reload(exported, folder, original=transformers_format.reload):
        alive.extend(weight for weight in loaded if weight() is not None)
        return original(exported, folder)

    monkeypatch.setattr(StoredModel, "encoder", encoder)
    monkeypatch.setattr(transformers_format, "reload", reload)
    assert cli("export", *zoo.words("clip"), "out=out") == 0
    assert loaded
    assert not alive


def budget_with_room(room):
    return f"memory.host_budget={sum(tree_memory()) + room}"


@pytest.fixture
def heavy_check(monkeypatch):
    """A tiny model's check costs too little to tell from its writing."""
    monkeypatch.setattr(Profile, "forward_bytes", GIB)


def test_with_no_room_to_check_the_own_format_is_written_and_says_so(heavy_check, monkeypatch, capsys):
    run = zoo.trained("clip")
    monkeypatch.setattr(StoredModel, "encoder", None)
    assert cli("export", f"ckpt={run}", budget_with_room(GIB), "out=out") == 0
    assert "not reloaded" in capsys.readouterr().err
    assert "not reloaded" in Path("out/README.md").read_text()
    written, trained = (zoo.plain("clip", path).state_dict() for path in (Path("out"), run / "model"))
    torch.testing.assert_close(written, trained, rtol=0, atol=0)


def test_a_conversion_with_no_room_exits_3_and_names_a_budget_that_fits(heavy_check, capsys):
    words = ("export", *zoo.words("clip"), "format=open_clip", "out=out")
    assert cli(*words, budget_with_room(GIB)) == 3
    assert not os.listdir()
    (raised,) = re.findall(r"memory.host_budget=\S+", capsys.readouterr().err)
    assert cli(*words, raised) == 0
    assert "cosine" in capsys.readouterr().out


def test_embeddings_of_another_shape_never_match():
    assert lowest_cosine(torch.ones(3, 4), torch.ones(1, 4)) == 0
