import pytest
import torch
import torch.nn.functional as F
from open_clip.loss import ClipLoss, SigLipLoss

from clipft.losses.contrastive import Pairs
from clipft.losses.objective import Objective

COUNT = 11
NAMES = ("image", "text", "scale", "bias", "negatives")


@pytest.fixture
def leaves():
    generator = torch.Generator().manual_seed(0)
    rows = [F.normalize(torch.randn(COUNT, 16, generator=generator, dtype=torch.float64)) for _ in range(2)]
    scalars = [torch.tensor(value, dtype=torch.float64) for value in (12.0, -3.0)]
    return [tensor.requires_grad_() for tensor in (*rows, *scalars)]


def assert_matches(objective, leaves, pairs, expected):
    loss, gradients = objective(dict(zip(NAMES, leaves, strict=False)), pairs)
    torch.testing.assert_close(loss, expected, check_dtype=False)  # open_clip sums its sigmoid loss in fp32
    torch.testing.assert_close(
        list(gradients.values()), list(torch.autograd.grad(expected, leaves, materialize_grads=True))
    )


@pytest.mark.parametrize("tile", [1, 4, COUNT])
@pytest.mark.parametrize("kind", ["softmax", "sigmoid"])
def test_tiles_match_open_clips_dense_loss(leaves, kind, tile):
    image, text, scale, bias = leaves
    expected = ClipLoss()(image, text, scale) if kind == "softmax" else SigLipLoss()(image, text, scale, bias)
    assert_matches(Objective(kind, tile), leaves, Pairs(torch.arange(COUNT), torch.arange(COUNT)), expected)


@pytest.mark.parametrize("kind", ["softmax", "sigmoid"])
def test_shared_pictures_and_captions_are_positives(leaves, kind):
    image, text, scale, bias = leaves
    pictures, captions = torch.arange(COUNT) // 2, torch.arange(COUNT) % 4
    positive = ((pictures[:, None] == pictures) | (captions[:, None] == captions)).double()
    logits, target = scale * image @ text.T, positive / positive.sum(1, keepdim=True)
    if kind == "softmax":
        expected = (F.cross_entropy(logits, target) + F.cross_entropy(logits.T, target)) / 2
    else:
        expected = F.binary_cross_entropy_with_logits(logits + bias, positive, reduction="sum") / COUNT
    assert_matches(Objective(kind, 3), leaves, Pairs(pictures, captions), expected)


@pytest.mark.parametrize("tile", [3, 100])
@pytest.mark.parametrize("kind", ["softmax", "sigmoid"])
def test_further_texts_compete_for_the_pictures(leaves, kind, tile):
    image, text, scale, bias = leaves
    more = F.normalize(image[:5].detach() + text[3:8].detach()).requires_grad_()
    captions = torch.cat([torch.arange(COUNT), torch.tensor([-1, -1, 4, -1, -1])])  # one repeats a caption
    logits, positive = (
        scale * image @ torch.cat([text, more]).T,
        (captions[:COUNT, None] == captions).double(),
    )
    if kind == "softmax":
        to_text = F.cross_entropy(logits, positive / positive.sum(1, keepdim=True))
        expected = (to_text + F.cross_entropy(logits.T[:COUNT], torch.arange(COUNT))) / 2
    else:
        expected = F.binary_cross_entropy_with_logits(logits + bias, positive, reduction="sum") / COUNT
    assert_matches(Objective(kind, tile), [*leaves, more], Pairs(torch.arange(COUNT), captions), expected)


@pytest.mark.parametrize("tile", [3, 100])
@pytest.mark.parametrize(("kind", "smoothing"), [("softmax", 0.0), ("softmax", 0.1), ("sigmoid", 0.0)])
def test_padding_changes_no_loss_and_gets_no_gradient(leaves, kind, smoothing, tile):
    objective, (image, text, scale, bias) = Objective(kind, tile, smoothing=smoothing), leaves
    inputs = {"image": image, "text": text, "scale": scale, "bias": bias, "extra": -text[:5]}
    pictures, captions = torch.arange(COUNT) // 2, torch.arange(COUNT + 5) % 13
    is_real = torch.tensor([True] * 7 + [False] * 4 + [True] * 3 + [False] * 2)
    counts = {"image": 7, "text": 7, "extra": 3}
    real = {name: rows[: counts[name]] if name in counts else rows for name, rows in inputs.items()}
    loss, gradients = objective(real, Pairs(pictures[:7], captions[is_real]))
    for name, count in counts.items():
        gradients[name] = F.pad(gradients[name], (0, 0, 0, len(inputs[name]) - count))
    torch.testing.assert_close(
        objective(inputs, Pairs(pictures, captions, None, is_real, is_real[:COUNT])), (loss, gradients)
    )


def test_matryoshka_is_the_mean_over_sizes(leaves):
    image, text, scale, _ = leaves
    short = ClipLoss()(F.normalize(image[:, :4]), F.normalize(text[:, :4]), scale)
    pairs = Pairs(torch.arange(COUNT), torch.arange(COUNT))
    assert_matches(
        Objective("softmax", 5, short_sizes=(4,)), leaves, pairs, (ClipLoss()(image, text, scale) + short) / 2
    )


@pytest.mark.parametrize("kind", ["softmax", "sigmoid"])
def test_no_tensor_grows_with_the_square_of_the_batch(kind):
    class Largest(torch.overrides.TorchFunctionMode):
        size = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    rows, ids = F.normalize(torch.randn(512, 8)), torch.arange(512)
    with Largest() as largest:
        Objective(kind, 64)(
            {"image": rows, "text": rows, "scale": torch.tensor(10.0), "bias": torch.tensor(0.0)},
            Pairs(ids, ids),
        )
    assert largest.size == 64 * 64


@pytest.mark.parametrize("tile", [3, 100])
def test_label_smoothing_is_torchs(leaves, tile):
    image, text, scale, _ = leaves
    more = F.normalize(image[:5].detach() + text[3:8].detach()).requires_grad_()
    logits, own = scale * image @ torch.cat([text, more]).T, torch.arange(COUNT)
    expected = sum(F.cross_entropy(each, own, label_smoothing=0.1) for each in (logits, logits.T[:COUNT])) / 2
    objective, pairs = Objective("softmax", tile, smoothing=0.1), Pairs(own, torch.arange(COUNT + 5))
    assert_matches(objective, [*leaves, more], pairs, expected)


def test_a_fixed_temperature_replaces_the_models_own(leaves):
    objective, pairs = (
        Objective("softmax", 4, temperature=0.05),
        Pairs(torch.arange(COUNT), torch.arange(COUNT)),
    )
    loss, gradients = objective(dict(zip(NAMES, leaves, strict=False)), pairs)
    torch.testing.assert_close(loss, expected := ClipLoss()(*leaves[:2], 20.0))
    torch.testing.assert_close(
        [gradients["image"], gradients["text"]], list(torch.autograd.grad(expected, leaves[:2]))
    )
    assert gradients["scale"] == 0
