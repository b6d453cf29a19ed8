"""Frozen weights stay out of RAM while nothing needs them, and the results are the same."""

import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file, save

from clipft.errors import ConfigError
from clipft.models import weights
from models import zoo
from support import assert_same_gradients, assert_same_run, built_step, cli, random_batch, step_gradients

HEADS = ("tune=head", "cache.dir=cache")


def held(tower):
    """The bytes of its first block."""
    return sum(weight.untyped_storage().nbytes() for weight in tower.layers.blocks[0].parameters())


@pytest.mark.parametrize("family", ["vit", "siglip"])
def test_frozen_layers_are_read_for_a_new_sample_and_dropped_when_the_cache_answers(family, monkeypatch):
    monkeypatch.setattr(weights, "_IDLE_LOADINGS", 10**6)
    with built_step(*zoo.words(family), "tune=head", "cache.features=0") as (step, source):
        whole, batch = held(step.encoder.image), random_batch(source)
        other = random_batch(
            source, ["a cat", "rain", "two buses", "a hill", "a pear", "ice", "sand", "a cup"]
        )
        expected = [step_gradients(step, each)[1] for each in (batch, other)]
    with built_step(*zoo.words(family), *HEADS) as (step, source):
        towers = step.encoder.towers.values()
        assert max(map(held, towers)) < 100
        assert_same_gradients(step_gradients(step, batch)[1], expected[0])
        assert held(step.encoder.image) == whole
        monkeypatch.setattr(weights, "_IDLE_LOADINGS", 0)
        assert_same_gradients(step_gradients(step, batch)[1], expected[0])
        assert max(map(held, towers)) < 100
        assert_same_gradients(step_gradients(step, other)[1], expected[1])


@pytest.mark.parametrize("is_cut", [False, True])
def test_weights_that_are_overwritten_during_a_run_never_reach_the_cache(is_cut):
    path = Path(shutil.copytree(zoo.folder("siglip"), "model")) / "model.safetensors"
    original, other = (
        path.read_bytes(),
        save({k: v + 1 for k, v in load_file(path).items()}, {"format": "pt"}),
    )
    with built_step(*zoo.words("siglip"), f"model.name={path.parent.absolute()}", *HEADS) as (step, source):
        path.write_bytes(original[:100] if is_cut else other)
        with pytest.raises(ConfigError, match="has changed"):
            step_gradients(step, random_batch(source))
        path.write_bytes(original)
        after = step_gradients(step, random_batch(source))[1]
    with built_step(*zoo.words("siglip"), "tune=head", "cache.features=0") as (step, source):
        assert_same_gradients(after, step_gradients(step, random_batch(source))[1])


def test_a_command_loads_only_the_tower_that_it_runs(monkeypatch):
    zoo.pictures("photos", 3)
    load, loaded = weights.DeferredWeights._load, []
    monkeypatch.setattr(
        weights.DeferredWeights, "_load", lambda self: loaded.extend(self.tensors) or load(self)
    )
    model = "model=transformers", f"model.name={zoo.folder('siglip')}", "images=photos", "cache.dir=cache"

    def towers_for(*words):
        loaded.clear()
        assert cli(*words, *model) == 0
        return {name.partition(".")[0] for name in loaded}

    assert towers_for("embed", "out=photos.npz") == {"vision_model"}
    assert towers_for("search", "query=a dog") == {"text_model"}
    assert np.isfinite(np.load("photos.npz")["embeddings"]).all()


@pytest.mark.parametrize("weights", [(), ("model.pretrained=null",)])
def test_lora_with_its_token_table_on_disk_is_the_same_run_and_resumes(weights):
    words = "train", *zoo.words("clip"), *weights, "data=demo", "tune=lora", "train.steps=2"
    for offload in ("none", "disk"):
        assert cli(*words, f"memory.offload={offload}", f"run.dir={offload}") == 0
        assert cli("resume", f"ckpt={offload}", "train.steps=4") == 0
    assert_same_run("none", "disk")


@pytest.mark.skipif(not psutil.LINUX, reason="it reads the resident pages of one mapping")
def test_a_mapped_table_gives_its_pages_back():
    module, table = torch.nn.Embedding(4096, 256).requires_grad_(False), torch.randn(4096, 256)
    module.weight.data = weights.MappedTable("table", module, Path("tables")).mapped(table)

    def resident():
        return sum(each.rss for each in psutil.Process().memory_maps() if "/tables/" in each.path)

    assert module.weight.equal(table) and resident() == table.nbytes
    assert module(torch.arange(4096)).equal(table) and resident() == 0
