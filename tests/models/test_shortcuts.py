"""Each shortcut does less work, and stands aside where it would not be exact.

`test_families.py` holds the same paths to the libraries' gradients.
"""

import contextlib
import json
import os
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pytest
import torch

from clipft.config.schema import CacheConfig
from clipft.models.encoder import Chunk
from clipft.models.feature_cache import FeatureCache
from clipft.models.transformer_towers import TransformerTower
from models import zoo
from support import (
    CAPTIONS,
    assert_same_gradients,
    built_step,
    normalised,
    random_batch,
    step_gradients,
)

CPU = torch.device("cpu")
REPEATED = ("fog", "a dog", "fog", "fog", "a boat", "a dog")


def rows_into(module):
    """Grows by the number of rows each time that the module runs."""
    seen = []
    module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[:-1].numel()))
    return seen


def second_norm(block):
    return block.ln_2 if hasattr(block, "ln_2") else block.layer_norm2


@pytest.mark.parametrize("family", ["vit", "clip", "siglip"])
def test_padding_is_skipped_only_if_causal_and_the_last_block_runs_only_what_is_pooled(family):
    with built_step(*zoo.words(family)) as (step, source):
        encoder, inputs = step.encoder, source.preprocessing
        text, image = (
            [rows_into(second_norm(block)) for block in tower.layers.blocks]
            for tower in (encoder.text, encoder.image)
        )
        step_gradients(step, random_batch(source))
    unpadded = sum(min(inputs.count_tokens(caption), inputs.context_length) for caption in CAPTIONS)
    if family == "siglip":
        assert (text, image) == ([[7 * inputs.context_length], [7]], [[7 * 16], [7 * 16]])
    else:
        assert (text, image) == ([[unpadded], [7]], [[7 * 17], [7]])


@pytest.mark.parametrize("family", ["scaled-vit", "coca", "remote", "custom"])
def test_other_structures_run_the_librarys_own_forward(family):
    with built_step(*zoo.words(family)) as (step, _):
        assert not any(isinstance(tower, TransformerTower) for tower in step.encoder.towers.values())


@pytest.mark.parametrize("family", ["vit", "siglip"])
def test_a_repeated_caption_is_encoded_once_and_gets_every_copys_gradient(family):
    with built_step(*zoo.words(family)) as (step, source):
        encoder, batch, model = step.encoder, random_batch(source, REPEATED), zoo.plain(family)
        pooled = rows_into(second_norm(encoder.text.layers.blocks[-1]))
        ours = encoder(Chunk(tokens=batch.tokens)).text
        theirs = zoo.plain_embeddings(model, normalised(source, batch), batch.tokens)[1]
        pull = torch.randn_like(ours)
        (ours * pull + theirs * pull).sum().backward()
    assert pooled == [3]
    assert_same_gradients(
        *(
            {name: p.grad for name, p in m.named_parameters() if p.grad is not None}
            for m in (encoder.model, model)
        )
    )


def test_under_dropout_each_copy_of_a_caption_draws_its_own():
    config = Path(shutil.copytree(zoo.folder("clip"), "dropout")) / "config.json"
    settings = json.loads(config.read_text())
    settings["text_config"]["attention_dropout"] = 0.5
    config.write_text(json.dumps(settings))
    with built_step(*zoo.words("clip"), "model.name=dropout") as (step, source):
        encoder, chunk = step.encoder, Chunk(tokens=source.preprocessing.tokenize(REPEATED))
        training = encoder(chunk).text
        with encoder.scoring():
            scoring = encoder(chunk).text
    assert not torch.allclose(training[0], training[2])
    assert torch.equal(scoring[0], scoring[2])


def test_patch_dropout_equals_the_library_on_the_kept_patches():
    with built_step(*zoo.words("vit"), "model.patch_dropout=0.5") as (step, source):
        encoder, batch, model = step.encoder, random_batch(source), zoo.plain("vit")
        seeds = np.arange(7, dtype=np.uint64)
        kept = torch.from_numpy(np.stack([encoder.image.kept_tokens(seed, 9) for seed in seeds]))
        model.visual.patch_dropout.forward = lambda x: x[torch.arange(7)[:, None], kept]
        theirs = zoo.plain_embeddings(model, normalised(source, batch), batch.tokens)[0]
        torch.testing.assert_close(encoder(Chunk(batch.images, seeds=seeds)).image, theirs)


def cached_step(family, *words):
    """A step's gradient, and whether the image stem ran."""
    with built_step(*zoo.words(family), "cache.dir=cache", *words) as (step, source):
        stem = next(module for module in step.encoder.modules() if isinstance(module, torch.nn.Conv2d))
        ran = rows_into(stem)
        return step_gradients(step, random_batch(source))[1], bool(ran)


@pytest.mark.parametrize(
    ("family", "tune"),
    [
        ("vit", ("tune=last", "tune.image_blocks=1", "tune.text_blocks=1")),
        ("siglip", ("tune=head",)),
        ("resnet", ("tune=last", "tune.image_blocks=0")),
    ],
)
def test_frozen_layers_run_once_and_the_gradient_is_the_full_models(family, tune):
    whole = cached_step(family)[0]
    (cold, ran_cold), (warm, ran_warm) = cached_step(family, *tune), cached_step(family, *tune)
    assert (ran_cold, ran_warm) == (True, False)
    torch.testing.assert_close(warm, cold, rtol=0, atol=0)
    assert_same_gradients(warm, {name: whole[name] for name in warm})


@pytest.mark.parametrize(
    "change", ["model.pretrained=null", "tune=last", "data.augment=true", "model.patch_dropout=0.5"]
)
def test_features_are_not_reused_once_they_could_differ(change):
    cached_step("clip", "tune=head")
    words = (change, "tune.image_blocks=1") if change == "tune=last" else ("tune=head", change)
    assert cached_step("clip", *words)[1]


class Doubler:
    """Stands for frozen layers: 256 KiB a sample."""

    def __init__(self, folder, identity="weights", limit=2**30):
        self.cache, self.computed = FeatureCache(CacheConfig(dir=str(folder), features=limit), identity), 0

    def check(self, samples):
        for sample in samples:
            rows = self.cache.rows(np.array([[sample]]), self.compute, CPU)
            assert rows.shape == (64, 1024)
            assert (rows == 2 * sample).all()
        self.cache.close()
        return self.computed

    def compute(self, inputs):
        self.computed += len(inputs)
        return [torch.full((64, 1024), 2.0 * value) for (value,) in inputs]


def test_a_full_cache_keeps_to_its_bound_and_gives_way_to_newer_weights():
    limit = 2 * 2**20
    assert Doubler("cache", limit=limit).check(range(20)) == 20
    assert 12 <= Doubler("cache", limit=limit).check(range(20)) < 20
    assert Doubler("cache", "newer", limit).check([0, 1, 2, 0, 1, 2]) == 3
    assert sum(path.stat().st_size for path in Path("cache/features").iterdir()) <= limit


def test_a_damaged_or_unwritable_cache_only_costs_time():
    doubler = Doubler("cache")
    doubler.check([1, 2])
    database = sqlite3.connect(doubler.cache.path)
    with database:
        database.execute("UPDATE features SET data = zeroblob(length(data))")
    database.close()
    assert Doubler("cache").check([1, 2]) == 2
    doubler.cache.path.write_bytes(b"not a database" * 100)
    assert Doubler("cache").check([1, 2]) == 2
    assert Doubler(doubler.cache.path / "below-a-file").check([1, 1]) == 2


def test_a_cache_that_is_cut_short_while_it_is_open_only_costs_time():
    Doubler("cache").check([1, 2])
    doubler = Doubler("cache")
    doubler.cache.rows(np.array([[3]]), doubler.compute, CPU)
    for path in Path("cache/features").iterdir():
        os.truncate(path, 0)
    assert doubler.check([1, 2, 3]) == 4


@pytest.mark.parametrize("follows_place", [False, True])
def test_a_samples_features_do_not_depend_on_which_others_were_missing(follows_place):
    shapes = []

    def compute(inputs):
        """Its rounding follows the size of the batch, and perhaps the place in it."""
        shapes.append(len(inputs))
        places = torch.arange(len(inputs))[:, None] * follows_place
        return (torch.from_numpy(inputs) + len(inputs) / 64 + places / 1024).split(1)

    def features(folder, *batches):
        with contextlib.closing(FeatureCache(CacheConfig(dir=folder), str(follows_place))) as cache:
            return [cache.rows(np.array(batch)[:, None], compute, CPU, 4) for batch in batches][-1]

    at_once = features("one", range(10))
    assert shapes == ([4] + [1] * 10 if follows_place else [4] * 4)
    assert at_once.equal(features("other", [7], [3, 1], [9, 8, 7, 6, 5, 4], range(10)))
    assert at_once.floor().flatten().tolist() == list(range(10))
