"""Weights from a file, from an earlier run or from the Hub keep their meaning."""

import argparse
import contextlib
import re
import shutil
import warnings
from pathlib import Path

import huggingface_hub
import numpy as np
import open_clip
import pytest
import torch
from huggingface_hub import constants, hf_api
from safetensors.torch import load_file, save_file

import clipft
from clipft.models.build import stored_model
from clipft.util.hub import snapshot
from clipft.util.tensorfile import open_tensors
from hub_server import HubServer
from models import zoo
from support import ON_CPU, TINY, cli, final_weights, summary

CHECKPOINT = "checkpoints/step-00000002"


def source_of(*words):
    return stored_model(clipft.load_config(*words), None).source


def read(path):
    return {name: lazy.read() for name, lazy in open_tensors(Path(path)).items()}


def scripted(path):
    with warnings.catch_warnings(action="ignore"):
        model = torch.nn.Sequential(
            torch.nn.Linear(3, 4), torch.nn.Sequential(torch.nn.BatchNorm1d(4))
        ).half()
        model[0].weight = torch.nn.Parameter(torch.randn(3, 4).half().T)
        torch.jit.script(model).save(path)
    return model.state_dict()


def test_a_name_with_one_kind_of_weights_settles_a_files_preprocessing(capsys):
    Path("mine.pt").touch()
    named = "model=open-clip", "model.name=PE-Core-T-16-384"
    image = source_of(*named, "model.pretrained=mine.pt").preprocessing.image
    assert image == source_of(*named, "model.pretrained=meta").preprocessing.image
    assert (image.mean, image.resize_mode, capsys.readouterr().err) == ((0.5,) * 3, "squash", "")


@pytest.mark.parametrize(
    ("file", "words", "tag"),
    [
        ("epoch_3.pt", ["model.pretrained_tag=laion2b_s32b_b82k"], "laion2b_s32b_b82k"),
        ("CLIP-ViT-L-14-laion2B-s32B-b82K.bin", [], "laion2b_s32b_b82k"),
        ("ViT-L-14.pt", [], "openai"),
    ],
)
def test_a_key_or_the_file_itself_settles_it(file, words, tag, capsys):
    scripted(file) if tag == "openai" else Path(file).touch()
    ours = source_of("model=vit-l-14", f"model.pretrained={file}", *words).settings
    assert ours == source_of("model=vit-l-14", f"model.pretrained={tag}").settings
    assert not capsys.readouterr().err


def test_otherwise_it_stops_and_lists_the_tags(capsys):
    Path("epoch_3.pt").touch()
    assert cli("train", "model=vit-l-14", "model.pretrained=epoch_3.pt", "data=demo", *ON_CPU) == 2
    told = capsys.readouterr().err
    assert "model.pretrained_tag" in told and re.search(r"GELU, mean 0.50.*: laion2b_s32b_b82k\n", told)
    assert re.search(r"QuickGELU.*: openai", told)


def test_a_run_that_began_from_such_a_file_still_resumes(monkeypatch):
    """Its tags agreed when it began. The file is of another size, so open_clip's converter reads it."""
    tags = {"one": {}}
    monkeypatch.setattr(open_clip, "list_pretrained_tags_by_model", lambda name: list(tags))
    monkeypatch.setattr(open_clip, "get_pretrained_cfg", lambda name, tag: tags[tag])
    save_file(source_of("model=tiny", "model.image_size=16").build().state_dict(), "mine.safetensors")
    words = (*TINY, "model.pretrained=mine.safetensors", "model.context_length=30", "tune=head")
    assert cli("train", *words, "train.steps=1") == 0
    tags["other"] = {"quick_gelu": True}
    assert cli("train", *words, "train.steps=1", "run.dir=new") == 2
    assert cli("resume", "train.steps=2") == 0


def test_torchscript_gives_its_weights_without_being_loaded(monkeypatch):
    expected = scripted("model.pt")
    monkeypatch.delattr(torch.jit, "load")
    torch.testing.assert_close(read("model.pt"), dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize("is_zip", [True, False])
def test_what_older_trainers_saved_beside_the_weights_is_passed_over(is_zip):
    extras = {"lr": np.float64(0.1), "losses": np.ones(3), "args": argparse.Namespace(epochs=3)}
    torch.save(
        {"state_dict": {"a": torch.ones(2)}, **extras}, "old.pt", _use_new_zipfile_serialization=is_zip
    )
    torch.testing.assert_close(read("old.pt"), {"a": torch.ones(2)})


@pytest.mark.parametrize(
    ("family", "inner"),
    [("timm", ""), ("timm", CHECKPOINT), ("siglip", "model"), ("siglip", CHECKPOINT), ("custom", CHECKPOINT)],
)
def test_an_earlier_run_gives_its_model_and_its_weights(family, inner):
    run = zoo.trained(family, "tune=lora" if family != "custom" else "tune=head")
    earlier = shutil.copytree(run, "earlier")
    words = [f"model.pretrained={earlier}/{inner}", *["model.trust_remote_code=true"] * (family == "custom")]
    assert cli("train", *words, *ON_CPU, *zoo.SHORT_RUN, "train.steps=1", "optim.lr=0", "run.dir=next") == 0
    torch.testing.assert_close(final_weights("next"), final_weights(run), rtol=0, atol=0)
    assert summary("next")["before"] == summary(run)["after"]
    shutil.rmtree(earlier)
    Path("next").rename("moved")
    assert cli("export", "ckpt=moved", "alpha=0.5", "out=blend", *words[1:]) == 0
    assert cli("resume", "ckpt=moved", "train.steps=2", *words[1:]) == 0


@pytest.mark.parametrize(
    ("family", "words", "told"),
    [
        ("custom", [], "trust_remote_code"),
        ("remote", [], "trust_remote_code"),
        ("clip", ["model=tiny"], "model="),
    ],
)
def test_an_earlier_run_brings_no_code_and_fits_no_other_library(family, words, told, capsys):
    assert cli("export", *words, f"model.pretrained={zoo.trained(family)}", "out=out") == 2
    assert told in capsys.readouterr().err


@contextlib.contextmanager
def served(repos, **options):
    """The client has read its environment already, and a new interpreter would take many seconds."""
    with HubServer(repos, **options) as hub, pytest.MonkeyPatch.context() as patch:
        for name, value in hub.environment.items():
            patch.setenv(name, value)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        settings = {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        settings |= {"HF_HUB_CACHE": str(Path("hub").absolute()), "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in settings.items():
            patch.setattr(constants, name, value)
        patch.setattr(hf_api.api, "endpoint", hub.url)
        snapshot.cache_clear()
        yield hub


@pytest.mark.parametrize("family", ["clip", "vit"])
def test_the_hub_gives_one_weights_file_of_the_pinned_revision(family):
    files = {path.name: path.read_bytes() for path in zoo.folder(family).iterdir()}
    (own,) = (name for name in files if name.endswith(".safetensors"))
    others = ["model.fp16.safetensors", "pytorch_model.bin", "open_clip_pytorch_model.bin", "onnx/model.onnx"]
    others += ["open_clip_model.safetensors", "model.safetensors"]
    files = dict.fromkeys(others, b"another") | files
    words = (
        ["model=transformers", "model.name=a/b"]
        if family == "clip"
        else ["model=open-clip", "model.name=hf-hub:a/b"]
    )
    with served({"a/b@v1": files, "a/b@main": dict.fromkeys(files, b"newer")}) as hub:
        assert cli("export", *words, "model.revision=v1", "out=out") == 0
    assert [name for name in hub.downloaded if name in others] == [own]
    torch.testing.assert_close(load_file(f"out/{own}"), load_file(zoo.folder(family) / own))


def test_a_cached_file_is_fetched_again_only_when_the_repository_has_moved_on(monkeypatch):
    def fetched():
        snapshot.cache_clear()
        asked.clear()
        return (snapshot("a/b", ("*.json",), None) / "config.json").read_bytes(), len(asked)

    download, asked = huggingface_hub.hf_hub_download, []
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda *a, **k: asked.append(a) or download(*a, **k)
    )
    with served({"a/b@main": {"config.json": b"1"}}) as hub:
        assert [fetched(), fetched()] == [(b"1", 1), (b"1", 0)]
        monkeypatch.setattr(hub, "find", lambda *_: ("f" * 40, {"config.json": b"2"}))
        assert [fetched(), fetched()] == [(b"2", 1), (b"2", 0)]


def test_a_model_comes_from_a_mirror_that_lists_no_trees_and_then_from_the_cache():
    files = {path.name: path.read_bytes() for path in zoo.folder("clip").iterdir()}
    words = "export", "model=transformers", "model.name=a/b"
    with served({"a/b@main": files}, lists_trees=False) as hub:
        assert cli(*words, "out=online") == 0
        hub.repos.clear()
        snapshot.cache_clear()
        constants.HF_HUB_OFFLINE = True
        assert cli(*words, "out=offline") == 0
    expected = load_file(zoo.folder("clip") / "model.safetensors")
    for out in ("online", "offline"):
        torch.testing.assert_close(load_file(f"{out}/model.safetensors"), expected)
