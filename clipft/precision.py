"""The dtype of the towers' arithmetic. Trainable weights and the loss are always fp32."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from clipft.devices import is_present
from clipft.errors import ConfigError
from clipft.schema import PrecisionConfig

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Precision:
    name: str = "fp32"
    is_fast: bool = True

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.name]

    @property
    def is_mixed(self) -> bool:
        return self.name != "fp32"

    def autocast(self, device: torch.device) -> torch.autocast:
        # The cache of cast weights would hand a recording pass's graphless casts to a later backward.
        kind = device.type if device.type != "meta" else "cpu"
        dtype = self.dtype if self.is_mixed else None
        return torch.autocast(kind, dtype, enabled=self.is_mixed, cache_enabled=False)


def choose_precision(config: PrecisionConfig, device: torch.device) -> Precision:
    fast = _fast_dtypes(device)
    name = fast[0] if config.dtype == "auto" else config.dtype
    if name == "bf16" and device.type == "cuda" and is_present(device) and not torch.cuda.is_bf16_supported():
        raise ConfigError(f"{torch.cuda.get_device_name(device)} has no bf16. Use precision=fp16.")
    return Precision(name, name in fast)


@contextlib.contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """The switches are global, and a notebook's own code must find them as it left them."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before


def _fast_dtypes(device: torch.device) -> list[str]:
    """What the hardware runs at full speed, the best first."""
    if device.type == "cuda":
        generation = torch.cuda.get_device_capability(device)[0] if is_present(device) else 8
        return (
            ["bf16", "fp16", "fp32"] if generation >= 8 else ["fp16", "fp32"] if generation == 7 else ["fp32"]
        )
    if device.type == "mps":
        return ["fp32", "fp16", "bf16"]
    # Without instructions for it, a CPU runs bf16 many times slower than fp32.
    has_bf16 = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
    return ["bf16", "fp32"] if has_bf16 and torch.backends.mkldnn.is_available() else ["fp32"]
