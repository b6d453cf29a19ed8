"""One step's gradient, against open_clip's own forward pass and dense loss."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from open_clip.loss import ClipLoss

from clipft.models.encoder import Chunk
from clipft.models.precision import Precision
from clipft.util.devices import seed_generators
from support import (
    CAPTIONS,
    TINY,
    assert_same_gradients,
    built_step,
    compile_with,
    dense_gradients,
    inputs_of,
    random_batch,
    step_gradients,
)


def test_every_combination_of_levers_gives_the_dense_gradient():
    """Offload acts only on the update, and `test_updater.py` holds it to the same bits."""
    expected_loss, expected = dense_gradients()
    with built_step(*TINY) as (step, source):
        for chunk, image_blocks, text_blocks, tile, text_limit in itertools.product(
            (7, 3, 1), (0, 1, 2), (0, 2), (2, 1024), (None, 0.6)
        ):
            step.chunker.size, step.chunker.text_limit = chunk, text_limit
            step.encoder.recompute(image_blocks, text_blocks)
            tiled = replace(step, objective=replace(step.objective, tile=tile))
            loss, gradients = step_gradients(tiled, random_batch(source))
            assert loss == pytest.approx(expected_loss, rel=1e-5)
            assert_same_gradients(gradients, expected)


@pytest.mark.parametrize("mode", ["full", "lora", "last", "head"])
def test_the_low_memory_preset_changes_no_gradient_under_patch_dropout(mode):
    results = []
    for memory in ("none", "low"):
        with built_step(*TINY, f"tune={mode}", f"memory={memory}", "model.patch_dropout=0.5") as (
            step,
            source,
        ):
            results.append(step_gradients(step, random_batch(source))[1])
    assert_same_gradients(*results)


def test_patch_dropout_is_really_on():
    with built_step(*TINY, "model.patch_dropout=0.5") as (step, source):
        assert step_gradients(step, random_batch(source))[0] != pytest.approx(dense_gradients()[0], rel=1e-3)


def test_a_chunk_is_replayed_with_the_dropout_that_it_was_recorded_with():
    with built_step(*TINY, "memory.chunk_size=3") as (step, source):
        batch = random_batch(source)
        head = step.encoder.image.head
        step.encoder.image.head = lambda x: head(torch.nn.functional.dropout(x, 0.3))
        gradients = step_gradients(step, batch)[1]

        inputs, outs = inputs_of(step, batch), []
        for chunk, seed in zip(inputs.chunks, inputs.seeds, strict=True):
            seed_generators(seed, step.strategy.device)
            outs.append(step.encoder(chunk.inputs))
        ClipLoss()(
            torch.cat([out.image for out in outs]), torch.cat([out.text for out in outs]), outs[0].scale
        ).backward()
        assert_same_gradients(
            gradients, {name: weight.grad for name, weight in step.optimizer.weights.items()}
        )


def test_chunks_cover_the_batch_and_the_last_is_full():
    with built_step(*TINY, "memory.chunk_size=3") as (step, source):
        chunks = [chunk.inputs for chunk in inputs_of(step, random_batch(source)).chunks]
    assert [chunk.text.layout.samples for chunk in chunks] == [1, 3, 3]
    assert len({row.tobytes() for chunk in chunks for row in chunk.image.data.fetch()}) == len(CAPTIONS)


def test_frozen_weights_in_bf16_change_no_gradient(monkeypatch):
    monkeypatch.setattr("clipft.models.precision.fast_dtypes", lambda device: ["bf16"])
    results = []
    for narrow in (False, True):
        with built_step(*TINY, "tune=lora", "precision=bf16", f"memory.frozen_bf16={narrow}") as (
            step,
            source,
        ):
            dtypes = {weight.dtype for weight in step.encoder.weights.frozen().values()}
            assert (torch.bfloat16 in dtypes) == narrow
            results.append(step_gradients(step, random_batch(source))[1])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_keeps_fp32_weights_and_follows_the_dense_gradient(precision):
    with built_step(*TINY, f"precision={precision}", "memory.chunk_size=4") as (step, source):
        assert {weight.dtype for weight in step.optimizer.weights.values()} == {torch.float32}
        assert_same_gradients(
            step_gradients(step, random_batch(source))[1], dense_gradients()[1], tolerance=0.1
        )


def test_compiled_blocks_need_a_bounded_number_of_graphs(monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    compile_with(backend, monkeypatch)
    with built_step(*TINY, "train.compile=true") as (step, source):
        assert_same_gradients(step_gradients(step, random_batch(source))[1], dense_gradients()[1])
        step_gradients(step, random_batch(source, CAPTIONS[:5]))
        settled = len(graphs)
        for count in (3, 4, 6):
            step_gradients(
                step, random_batch(source, [caption + " again" * count for caption in CAPTIONS[:count]])
            )
    assert 0 < settled == len(graphs)


def test_a_block_that_reaches_the_limit_on_graphs_says_so_and_goes_on(monkeypatch, capsys):
    torch._dynamo.reset()
    monkeypatch.setattr("clipft.models.towers._MAX_GRAPHS", 1)
    compile_with("eager", monkeypatch)
    with built_step(*TINY, "train.compile=true") as (step, source):
        assert_same_gradients(step_gradients(step, random_batch(source))[1], dense_gradients()[1])
    assert "goes on uncompiled" in capsys.readouterr().err


def test_800_copies_of_a_caption_give_as_exact_a_gradient_as_one():
    with built_step(*TINY) as (step, source):
        encoder, weights = step.encoder, list(step.optimizer.weights.values())

        def gradient(copies, precision):
            encoder.precision = Precision(precision)
            text = encoder(Chunk(tokens=source.preprocessing.tokenize(["a dog"] * copies))).text
            grads = torch.autograd.grad(text[:, ::2].sum(), weights, allow_unused=True)
            return torch.cat([grad.flatten() for grad in grads if grad is not None])

        errors = []
        for copies in (1, 800):
            exact = gradient(copies, "fp32")
            errors.append((gradient(copies, "bf16") - exact).norm() / exact.norm())
    assert errors[1] < 1.5 * errors[0] < 0.03


def test_shared_pictures_and_captions_are_positives_in_a_step():
    captions, pictures = ["b", "a", "c", "a", "d", "e"], np.array([0, 1, 2, 3, 4, 0])
    with built_step(*TINY, "memory.chunk_size=4") as (step, source):
        batch = replace(random_batch(source, captions), image_ids=pictures)
        metrics = step.backward(inputs_of(step, batch))
        # Softmax cannot tell equal captions apart, so only sigmoid shows that they are positives.
        sigmoid = replace(step, objective=replace(step.objective, kind="sigmoid"))
        metrics["sigmoid"] = sigmoid.backward(inputs_of(step, batch))["loss"]
        out = step.encoder(Chunk(batch.images, batch.tokens))
    positive = torch.eye(6)
    positive[[1, 3, 0, 5], [3, 1, 5, 0]] = 1
    logits, target = out.scale * out.image @ out.text.T, positive / positive.sum(1, keepdim=True)
    expected = {
        "loss": (F.cross_entropy(logits, target) + F.cross_entropy(logits.T, target)) / 2,
        "sigmoid": F.binary_cross_entropy_with_logits(logits, positive, reduction="sum") / 6,
        "temperature": torch.tensor(0.07),
        "similarity": (out.image @ out.image.T).mean(),
    }
    torch.testing.assert_close(metrics, expected, rtol=1e-5, atol=1e-6)


def test_each_step_and_each_chunk_draws_its_own_random_numbers():
    with built_step(*TINY, "memory.chunk_size=3", "model.patch_dropout=0.5") as (step, source):
        steps = [inputs_of(step, random_batch(source), number) for number in (1, 2)]
    assert len({seed for inputs in steps for seed in inputs.seeds}) == 6
    images = [chunk.inputs.image for inputs in steps for chunk in inputs.chunks]
    kept = [rows - rows[0] for image in images for rows in image.places.reshape(len(image.data), -1)]
    assert len({rows.tobytes() for rows in kept}) == 2 * len(CAPTIONS)
