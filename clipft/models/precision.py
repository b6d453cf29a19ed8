"""The dtype of the towers' arithmetic. Trainable weights and the loss are always fp32."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from clipft.config.schema import PrecisionConfig
from clipft.util.devices import is_gpu, is_present, runtime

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
    fast = fast_dtypes(device)
    name = fast[0] if config.dtype == "auto" else config.dtype
    return Precision(name, name in fast)


@contextlib.contextmanager
def cuda_arithmetic(*, tf32: bool) -> Iterator[None]:
    """Sets TF32, and keeps the partial sums of 16-bit products in fp32.

    The switches are global, so a notebook's own code gets them back as it left them. torch has an old and a
    new set for TF32, and refuses to read the old while the two disagree. Its compiler reads the old.
    """
    backends: Any = torch.backends
    matmul, cudnn = backends.cuda.matmul, backends.cudnn
    wanted: dict[tuple[Any, str], object] = {
        (owner, "fp32_precision"): "tf32" if tf32 else "ieee" for owner in (matmul, cudnn.conv, cudnn.rnn)
    }
    wanted[backends.mkldnn.matmul, "fp32_precision"] = "ieee"  # the old switch for matmul sets the CPU's too
    wanted |= {(matmul, f"allow_{name}_reduced_precision_reduction"): False for name in ("fp16", "bf16")}
    before = {switch: getattr(*switch) for switch in wanted}
    # Where an old switch cannot be read, the program has set only the new one, and left this at its default.
    old_matmul, old_cudnn = "highest", True
    with contextlib.suppress(RuntimeError):
        old_matmul = torch.get_float32_matmul_precision()
    with contextlib.suppress(RuntimeError):
        old_cudnn = cudnn.allow_tf32
    _set_switches("high" if tf32 else "highest", tf32, wanted)
    try:
        yield
    finally:
        _set_switches(old_matmul, old_cudnn, before)


def _set_switches(old_matmul: str, old_cudnn: bool, new: dict[tuple[Any, str], object]) -> None:
    """The old ones first, because setting them overwrites the new."""
    torch.set_float32_matmul_precision(old_matmul)
    torch.backends.cudnn.allow_tf32 = old_cudnn
    for (owner, name), value in new.items():
        setattr(owner, name, value)


def fast_dtypes(device: torch.device) -> list[str]:
    """What the hardware runs at full speed, the best first."""
    if is_gpu(device):
        generation = runtime(device).get_device_capability(device)[0] if is_present(device) else 8
        return (
            ["bf16", "fp16", "fp32"] if generation >= 8 else ["fp16", "fp32"] if generation == 7 else ["fp32"]
        )
    if device.type == "mps":
        return ["fp32", "fp16", "bf16"]
    # Without instructions for it, a CPU runs bf16 many times slower than fp32.
    has_bf16 = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
    return ["bf16", "fp32"] if has_bf16 and torch.backends.mkldnn.is_available() else ["fp32"]
