"""Where weights, configs and code come from, and what is refused."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import open_clip
import pytest
import torch
from safetensors.torch import load_file, save_file

import clipft
from clipft.models.backends.transformers.source import _warn_of_licence
from clipft.models.build import stored_model
from clipft.util.hub import snapshot
from models import zoo
from support import ON_CPU, built_step, cli, random_batch, shared

VIT_FILE = "open_clip_model.safetensors"


def stored(*words):
    return stored_model(clipft.load_config(*words), None)


def refusal(capsys, *words):
    assert cli("export", *words, "out=out") == 2
    return capsys.readouterr().err


@pytest.fixture
def no_network(monkeypatch):
    def fail(*_, **__):
        raise OSError("no route")

    snapshot.cache_clear()
    monkeypatch.setattr(open_clip, "download_pretrained", fail)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    monkeypatch.setattr(huggingface_hub, "model_info", fail)


@pytest.mark.parametrize(("tag", "is_quick"), [("openai", True), ("laion2b_s34b_b79k", False)])
def test_a_tags_activation_and_statistics_are_written_with_the_model(tag, is_quick):
    source = stored("model=vit-b-32", f"model.pretrained={tag}").source
    source.write_config(Path("saved"))
    reloaded = stored("model=open-clip", "model.name=local-dir:saved").source
    activation = reloaded.skeleton().transformer.resblocks[0].mlp.gelu
    assert isinstance(activation, open_clip.transformer.QuickGELU) == is_quick
    assert reloaded.preprocessing.image.mean == open_clip.OPENAI_DATASET_MEAN


@pytest.mark.parametrize("prefix", ["", "module.", "module._orig_mod."])
def test_a_checkpoint_of_open_clips_trainer_gives_the_starting_weights(prefix):
    weights = {name: tensor + 1 for name, tensor in load_file(zoo.folder("vit") / VIT_FILE).items()}
    state = {prefix + name: tensor for name, tensor in weights.items()}
    torch.save(
        {"epoch": 3, "name": "run", "state_dict": state, "optimizer": {"state": {0: torch.ones(9)}}},
        "epoch_3.pt",
    )
    loaded = stored(*zoo.words("vit"), "model.pretrained=epoch_3.pt").weights()
    torch.testing.assert_close({name: lazy.read() for name, lazy in loaded.items()}, weights, rtol=0, atol=0)


def test_weights_of_another_resolution_train_with_no_second_model_beside_them(monkeypatch):
    zoo.write_open_clip(Path.cwd(), {"vision_cfg": zoo.VIT | {"image_size": 48}, "text_cfg": zoo.WORD_TEXT})
    settings = json.loads(Path("open_clip_config.json").read_text())
    settings["model_cfg"]["vision_cfg"]["image_size"] = 32
    Path("open_clip_config.json").write_text(json.dumps(settings))
    expected, was_empty = open_clip.create_model("local-dir:.").state_dict(), []

    def load_checkpoint(model, path, original=open_clip.load_checkpoint):
        was_empty.extend(weight.is_meta for weight in model.parameters())
        original(model, path)

    monkeypatch.setattr(open_clip, "load_checkpoint", load_checkpoint)
    with built_step("model=open-clip", "model.name=local-dir:.", *ON_CPU) as (step, source):
        torch.testing.assert_close(step.encoder.weights.trainable(), dict(expected), rtol=0, atol=0)
        assert step(shared(step, random_batch(source)), 1, 1e-3)["grad_norm"] > 0
    assert was_empty and all(was_empty)


def test_the_tokenizer_forgets_old_words_but_not_its_special_tokens(monkeypatch):
    source = stored("model=tiny").source
    before = source.preprocessing.tokenize(["<end_of_text> a dog"])
    source.preprocessing.tokenize(["many other words"])
    monkeypatch.setattr("clipft.models.backends.open_clip.source._BPE_CACHE_WORDS", 2)
    assert (source.preprocessing.tokenize(["<end_of_text> a dog"]) == before).all()
    assert "many" not in source.tokenizer.cache


def test_a_pickle_of_more_than_weights_is_not_run(capsys):
    class Touch:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    torch.save({"state_dict": {}, "extra": Touch()}, "odd.pt")
    assert "plain weights" in refusal(capsys, *zoo.words("vit"), "model.pretrained=odd.pt")
    assert not Path("ran").exists()


@pytest.mark.parametrize(("family", "dtype"), [("vit", torch.float16), ("siglip", torch.bfloat16)])
def test_narrow_base_weights_become_fp32(family, dtype):
    (file,) = zoo.folder(family).glob("*.safetensors")
    narrow = {name: tensor.to(dtype) for name, tensor in load_file(file).items()}
    save_file(narrow, "narrow.safetensors")
    with built_step(*zoo.words(family), "model.pretrained=narrow.safetensors") as (step, _):
        widened = {name: tensor.float() for name, tensor in narrow.items()}
        torch.testing.assert_close(step.encoder.weights.trainable(), widened, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["model=vit-b-32"], "openai"),
        (["model=vit-b-32", "model.pretrained=opnai"], "Did you mean 'openai'"),
        (["model=siglip-b-16"], "model.name=DIR"),
    ],
)
def test_weights_that_cannot_be_had_are_refused_with_the_alternatives(words, told, no_network, capsys):
    error = refusal(capsys, *words)
    assert told in error
    assert "model.pretrained=null" in error


@pytest.mark.parametrize(("family", "other"), [("vit", "resnet"), ("clip", "siglip"), ("custom", "clip")])
def test_another_models_weights_are_refused(family, other, capsys):
    (file,) = zoo.folder(other).glob("*.safetensors")
    assert "do not fit" in refusal(capsys, *zoo.words(family), f"model.pretrained={file}")


def test_weights_in_several_files_are_read():
    folder = Path(
        shutil.copytree(zoo.folder("clip"), "sharded", ignore=shutil.ignore_patterns("*.safetensors"))
    )
    model = zoo.plain("clip")
    model.save_pretrained(folder, max_shard_size="40KB")
    loaded = stored("model=transformers", "model.name=sharded").weights()
    assert len(list(folder.glob("*.safetensors"))) > 1
    torch.testing.assert_close({name: lazy.read() for name, lazy in loaded.items()}, model.state_dict())


def test_remote_code_does_not_run_untrusted(capsys):
    code = Path(shutil.copytree(zoo.folder("remote"), "remote")) / "remote_code.py"
    code.write_text("open('ran', 'w').close()\n")
    assert "model.trust_remote_code=true" in refusal(capsys, "model=transformers", "model.name=remote")
    assert not Path("ran").exists()


def test_an_open_clip_config_cannot_ask_for_remote_code(capsys):
    text = zoo.WORD_TEXT | {"tokenizer_kwargs": {"trust_remote_code": True}}
    Path("open_clip_config.json").write_text(
        json.dumps({"model_cfg": {"vision_cfg": zoo.VIT, "text_cfg": text}})
    )
    assert "model.trust_remote_code=true" in refusal(capsys, "model=open-clip", "model.name=local-dir:.")


@pytest.mark.parametrize("family", ["remote", "custom"])
def test_a_saved_config_cannot_allow_code(family, capsys):
    run = zoo.trained(family)
    assert "a saved config cannot allow that" in refusal(capsys, f"ckpt={run}")
    assert cli("resume", f"ckpt={run}", "run.dir=elsewhere") == 2


def test_jinas_licence_is_told_before_the_download(no_network, capsys):
    _warn_of_licence.cache_clear()
    assert "CC-BY-NC-4.0: no commercial use" in refusal(capsys, "model=jina-clip-v2")


@pytest.mark.parametrize(
    ("code", "told"),
    [
        ("", "cannot be imported"),
        ("def make(:", "cannot be imported"),
        ("def make(): return {}", "must return a dict with: model"),
        ("def make(): return 1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_bad_factory_is_explained(code, told, capsys):
    Path("mine.py").write_text(code)
    assert told in refusal(capsys, "model=custom", "model.name=mine.py:make")
