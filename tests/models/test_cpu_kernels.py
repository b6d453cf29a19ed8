import pytest
import torch
import torch.nn.functional as F

from clipft.models.linear import gelu_tanh, product


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("rows", [1, 37])
@pytest.mark.parametrize("has_bias", [False, True])
def test_onednn_gives_the_products_and_gradients_of_torchs_linear(monkeypatch, rows, has_bias):
    monkeypatch.setattr("clipft.models.linear.USE_ONEDNN", True)
    generator = torch.Generator().manual_seed(0)
    x, weight, bias, grad = (
        torch.randn(shape, generator=generator) for shape in ((rows, 24), (60, 24), (60,), (rows, 40))
    )
    leaves = [tensor.requires_grad_() for tensor in (x, weight, bias)[: 2 + has_bias]]
    outs = [linear(x, weight[20:], bias[20:] if has_bias else None) for linear in (product, F.linear)]
    assert "OneDnn" in outs[0].grad_fn.name()
    torch.testing.assert_close(*([out, *torch.autograd.grad(out, leaves, grad)] for out in outs))


def test_gelu_as_a_sigmoid_is_as_close_to_the_exact_value_as_torchs():
    x = torch.cat([torch.linspace(-12, 12, 10_001), torch.tensor([-1e30, -1e4, -0.0, 1e-30, 1e4, 1e30])])
    exact, before = F.gelu(x.double(), approximate="tanh"), x.clone()
    torch.testing.assert_close(gelu_tanh(x).double(), exact, rtol=3e-7, atol=1e-7)
    assert x.equal(before)
