"""A script that tries torch out. It prints each check before running it, so a crash can be traced."""

import importlib
import json
from collections.abc import Callable
from functools import partial
from typing import Any

MARK = "clipft-check "
_TOLERANCES = {"float32": 0.01, "bfloat16": 0.1, "float16": 0.05}


def main() -> None:
    if not _attempt("import torch", _describe_torch):
        return
    _attempt("import torchvision", _use_torchvision)
    _attempt("import open_clip", lambda: importlib.import_module("open_clip").__version__)
    import torch

    gpus = [f"cuda:{index}" for index in range(len(_describe_torch()["gpus"]))]
    for device in ["cpu", "mps"] if torch.backends.mps.is_available() else ["cpu", *gpus]:
        for dtype in _TOLERANCES:
            _attempt(f"attention on {device} in {dtype}", partial(_check_attention, device, dtype))


def _attempt(check: str, run: Callable[[], Any]) -> bool:
    print(MARK + json.dumps({"check": check}), flush=True)
    try:
        outcome = {"result": run()}
    except Exception as error:
        outcome = {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"}
    print(MARK + json.dumps({"check": check, **outcome}), flush=True)
    return "result" in outcome


def _describe_torch() -> dict[str, Any]:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return {
        "version": str(torch.__version__),
        "cuda": torch.version.cuda,
        "architectures": torch.cuda.get_arch_list(),
        "gpus": [(torch.cuda.get_device_name(n), torch.cuda.get_device_capability(n)) for n in range(count)],
    }


def _use_torchvision() -> str:
    """Calls a compiled operator, since those are what break when torchvision does not match torch."""
    import torch
    import torchvision

    torchvision.ops.nms(torch.tensor([[0.0, 0, 1, 1]]), torch.ones(1), 0.5)
    return torchvision.__version__


def _check_attention(device: str, dtype: str) -> str:
    """Run attention forward and backward, and compare the gradient with the CPU's in float64."""
    import torch

    def gradient(device: str, weights: torch.dtype, arithmetic: torch.dtype | None) -> torch.Tensor:
        torch.manual_seed(0)
        layer = torch.nn.MultiheadAttention(32, 2).to(device, weights)
        x = torch.randn(8, 2, 32).to(device, weights)
        with torch.autocast(torch.device(device).type, arithmetic, enabled=arithmetic is not None):
            out = layer(x, x, x, need_weights=False)[0]
        out.to(weights).square().sum().backward()
        assert layer.in_proj_weight.grad is not None
        return layer.in_proj_weight.grad.cpu().double()

    found = gradient(device, torch.float32, None if dtype == "float32" else getattr(torch, dtype))
    expected = gradient("cpu", torch.float64, None)
    error = ((found - expected).norm() / expected.norm()).item()
    if not error < _TOLERANCES[dtype]:
        raise ArithmeticError(f"the gradient is off by {error:.0%}")
    return f"forward and backward; the gradient is within {error:.0e}"


if __name__ == "__main__":
    main()
