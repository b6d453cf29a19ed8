"""Every family, held to its own library: one step's gradient, a whole run, and LoRA."""

import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from open_clip.loss import ClipLoss, SigLipLoss
from torch.utils._python_dispatch import TorchDispatchMode

from clipft.models import lora
from clipft.models.encoder import Chunk
from clipft.util.tensorfile import LazyTensor
from models import zoo
from support import (
    CAPTIONS,
    assert_same_gradients,
    built_step,
    cli,
    final_weights,
    losses,
    normalised,
    random_batch,
    step_gradients,
)

RECOMPUTED = ("memory.chunk_size=3", "memory.recompute_image_blocks=all", "memory.recompute_text_blocks=all")
CHUNKINGS = pytest.mark.parametrize("memory", [(), RECOMPUTED], ids=["whole", "chunks"])


def library_loss(model, pixels, tokens, sizes=(None,)):
    image, text = zoo.plain_embeddings(model, pixels, tokens)
    bias, total = getattr(model, "logit_bias", None), 0
    for size in sizes:
        short = F.normalize(image[:, :size]), F.normalize(text[:, :size]), model.logit_scale.exp()
        total += ClipLoss()(*short) if bias is None else SigLipLoss()(*short, bias)
    return total / len(sizes)


def library_caption_loss(model, pixels, tokens):
    tokens = torch.from_numpy(tokens)
    logits = model(pixels, tokens)["logits"][:, :-1]
    return F.cross_entropy(logits.transpose(1, 2), tokens[:, 1:], ignore_index=model.pad_id)


def assert_step_is(expected, model, step, batch):
    """Weights that the loss does not reach may have no gradient or a zero one."""
    loss, ours = step_gradients(step, batch)
    expected.backward()
    theirs = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients({name: grad for name, grad in ours.items() if name in theirs or grad.any()}, theirs)


@pytest.mark.parametrize(
    ("family", "memory"),
    [("vit", ()), ("siglip", ()), *((family, RECOMPUTED) for family in zoo.FAMILIES if family != "coca")],
)
def test_a_step_gives_the_librarys_gradient(family, memory):
    with built_step(*zoo.words(family), *memory) as (step, source):
        model, batch = zoo.plain(family), random_batch(source)
        assert_step_is(library_loss(model, normalised(source, batch), batch.tokens), model, step, batch)


@CHUNKINGS
@pytest.mark.parametrize(("contrastive", "caption"), [(0.5, 2), (0, 1), (1, 0)])
def test_coca_gives_the_dense_gradient_of_both_losses(contrastive, caption, memory):
    weights = f"loss.contrastive_weight={contrastive}", f"loss.caption_weight={caption}"
    with built_step(*zoo.words("coca"), *weights, *memory) as (step, source):
        model, batch = zoo.plain("coca"), random_batch(source)
        terms = (contrastive, library_loss), (caption, library_caption_loss)
        expected = sum(w * loss(model, normalised(source, batch), batch.tokens) for w, loss in terms if w)
        assert_step_is(expected, model, step, batch)


def test_coca_never_holds_a_whole_batch_of_logits(monkeypatch, tmp_path):
    monkeypatch.setattr("clipft.models.encoder.LOGIT_ROWS", 4)
    zoo.write_open_clip(tmp_path, zoo.COCA | {"text_cfg": zoo.COCA_TEXT | {"vocab_size": 101}})
    rows, kept = [], []

    def count_rows(tensor, into):
        if isinstance(tensor, torch.Tensor) and tensor.shape[-1:] == (101,) and tensor.shape != (16, 101):
            into.append(tensor.numel() // 101)
        return tensor

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            return count_rows(operator(*args, **kwargs or {}), rows)

    with built_step(*zoo.words("coca"), "model.name=local-dir:.") as (step, source):
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: count_rows(t, kept), lambda t: t)
        with Watch(), hooks:
            step_gradients(step, random_batch(source))
    assert max(rows) == 4
    assert not kept


def test_matryoshka_trains_each_size():
    with built_step(*zoo.words("remote"), "loss.matryoshka=[4,8]", *RECOMPUTED) as (step, source):
        model, batch = zoo.plain("remote"), random_batch(source)
        expected = library_loss(model, normalised(source, batch), batch.tokens, (None, 4, 8))
        assert_step_is(expected, model, step, batch)


@pytest.mark.parametrize("family", [each for each in zoo.FAMILIES if each not in ("scaled-vit", "convnext")])
def test_a_run_resumes_exactly_and_its_model_loads_in_the_library(family, tmp_path):
    whole = zoo.trained(family)
    first = shutil.copytree(whole / "checkpoints" / "step-00000001", tmp_path / "first")
    trust = [word for word in zoo.words(family) if "trust" in word]
    assert cli("resume", f"ckpt={first}", "run.dir=resumed", *trust) == 0
    assert losses("resumed")[-1] == losses(whole)[-1]
    torch.testing.assert_close(final_weights("resumed"), final_weights(whole), rtol=0, atol=0)

    base, tuned = zoo.plain(family).state_dict(), zoo.plain(family, whole / "model").state_dict()
    for name, weight in final_weights(whole).items():
        assert torch.equal(tuned[name], weight), name
    assert sum(not torch.equal(base[name], tuned[name]) for name in base) > len(base) / 3


@pytest.mark.parametrize("family", [family for family in zoo.FAMILIES if family != "custom"])
def test_every_adapter_learns_and_merges_into_the_librarys_model(family, tmp_path):
    with built_step(*zoo.words(family), "tune=lora", "tune.rank=2", *RECOMPUTED) as (step, source):
        encoder, batch = step.encoder, random_batch(source)
        adapters = {name for name in encoder.weights.slots if name.endswith((lora.DOWN, lora.UP))}
        assert adapters & set(encoder.text.layers.depths)
        assert bool(adapters & set(encoder.image.layers.depths)) == (family != "resnet")
        for name in adapters:
            encoder.weights[name].data.normal_(std=0.1)
        gradients = step_gradients(step, batch)[1]
        assert all(gradients[name].any() for name in adapters)

        tensors = {name: LazyTensor.of(tensor) for name, tensor in encoder.weights.items()}
        source.write_model(tmp_path / "merged", encoder.weights.with_aliases(lora.merged(tensors, 2.0)))
        with encoder.scoring():
            ours = encoder(Chunk(batch.images, batch.tokens))
            theirs = zoo.plain_embeddings(
                zoo.plain(family, "merged"), normalised(source, batch), batch.tokens
            )
        torch.testing.assert_close([ours.image, ours.text], theirs, atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_a_captions_embedding_does_not_depend_on_its_batch(family):
    with built_step(*zoo.words(family)) as (step, source), step.encoder.scoring():
        tokenize, encoder = source.preprocessing.tokenize, step.encoder
        alone, together = (encoder(Chunk(tokens=tokenize(CAPTIONS[:count]))).text[0] for count in (1, 7))
    np.testing.assert_allclose(alone, together, atol=1e-6)
