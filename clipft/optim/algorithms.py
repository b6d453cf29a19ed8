"""The optimizers, as rules over flat runs of weights. Where their state lies is not their concern."""

import abc
import contextlib
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from clipft.config.schema import OptimConfig
from clipft.errors import require
from clipft.reporting.console import without_logged_warnings

QUANTISED_BLOCK = 256
_SMALLEST_QUANTISED = 4096


class Slot(NamedTuple):
    """One kind of state, which starts at zero. Each of its entries serves `covers` weights."""

    dtype: torch.dtype = torch.float32
    covers: int = 1

    def entries(self, weights: int) -> int:
        return math.ceil(weights / self.covers)

    def within(self, weights: slice) -> slice:
        return slice(self.entries(weights.start), self.entries(weights.stop))

    def nbytes(self, weights: int) -> int:
        return self.entries(weights) * self.dtype.itemsize


class Run(NamedTuple):
    weight: Tensor
    grad: Tensor
    state: dict[str, Tensor]


@dataclass
class Control:
    """Scalars on the device: updates made so far, what to divide gradients by, and 1.0 to skip."""

    updates: Tensor
    divisor: Tensor
    skip: Tensor

    @cached_property
    def on_host(self) -> list[float]:
        """`updates` and `skip`, for kernels that take host scalars. This costs one sync a step."""
        return torch.stack([self.updates, self.skip]).tolist()


class Rule(abc.ABC):
    temporaries = 0  # fp32 copies of a run that an update makes on a CPU

    def __init__(self, config: OptimConfig) -> None:
        self.config = config

    def load_library(self) -> None:  # noqa: B027
        """Apart from the constructor, so that a rule's size can be asked without its package."""

    @abc.abstractmethod
    def slots(self, weights: int) -> dict[str, Slot]: ...

    @abc.abstractmethod
    def update(self, runs: list[Run], lr: float, weight_decay: float, control: Control) -> None: ...

    def state_bytes(self, weights: int) -> int:
        return sum(slot.nbytes(weights) for slot in self.slots(weights).values())


class AdamW(Rule):
    def slots(self, weights: int) -> dict[str, Slot]:
        return {"exp_avg": Slot(), "exp_avg_sq": Slot()}

    def update(self, runs: list[Run], lr: float, weight_decay: float, control: Control) -> None:
        if guards := _guards(runs, control):
            adamw(
                [run.weight for run in runs],
                [run.grad for run in runs],
                [run.state["exp_avg"] for run in runs],
                [run.state["exp_avg_sq"] for run in runs],
                [],
                list(control.updates.repeat(len(runs)).unbind()),
                fused=True,
                grad_scale=guards[0],
                found_inf=guards[1],
                amsgrad=False,
                beta1=self.config.beta1,
                beta2=self.config.beta2,
                lr=lr,
                weight_decay=weight_decay,
                eps=self.config.eps,
                maximize=False,
            )


class AdamW8bit(AdamW):
    """bitsandbytes' blockwise state. Gains and biases keep fp32 state, as they do in that library."""

    temporaries = 10

    def load_library(self) -> None:
        with _hidden("kernels"):  # or the import asks the hub for a 4-bit kernel that is of no use here
            self.library = require("bitsandbytes.functional", "8bit", "optim=adamw-8bit")
        self.maps = [self.library.create_dynamic_map(signed=signed) for signed in (True, False)]

    def slots(self, weights: int) -> dict[str, Slot]:
        if weights < _SMALLEST_QUANTISED:
            return super().slots(weights)
        codes, ranges = Slot(torch.uint8), Slot(covers=QUANTISED_BLOCK)
        return {"state1": codes, "state2": codes, "absmax1": ranges, "absmax2": ranges}

    def update(self, runs: list[Run], lr: float, weight_decay: float, control: Control) -> None:
        super().update([run for run in runs if "exp_avg" in run.state], lr, weight_decay, control)
        quantised = [run for run in runs if "state1" in run.state]
        if not quantised or control.on_host[1]:
            return
        self.maps = [values.to(control.skip.device) for values in self.maps]
        torch._foreach_div_([run.grad for run in quantised], control.divisor)
        for run in quantised:
            self.library.optimizer_update_8bit_blockwise(
                optimizer_name="adam",
                g=run.grad,
                p=run.weight,
                beta1=self.config.beta1,
                beta2=self.config.beta2,
                beta3=0.0,
                alpha=0.0,
                eps=self.config.eps,
                step=int(control.on_host[0]) + 1,
                lr=lr,
                qmap1=self.maps[0],
                qmap2=self.maps[1],
                weight_decay=weight_decay,
                **run.state,
            )


class Sgd(Rule):
    def slots(self, weights: int) -> dict[str, Slot]:
        return {"momentum": Slot()} if self.config.beta1 else {}

    def update(self, runs: list[Run], lr: float, weight_decay: float, control: Control) -> None:
        if guards := _guards(runs, control):
            sgd(
                [run.weight for run in runs],
                [run.grad for run in runs],
                [run.state.get("momentum") for run in runs],
                fused=True,
                grad_scale=guards[0],
                found_inf=guards[1],
                weight_decay=weight_decay,
                momentum=self.config.beta1,
                lr=lr,
                dampening=0.0,
                nesterov=False,
                maximize=False,
            )


def choose_rule(config: OptimConfig) -> Rule:
    return {"adamw": AdamW, "adamw-8bit": AdamW8bit, "sgd": Sgd}[config.name](config)


@contextlib.contextmanager
def _hidden(module: str) -> Iterator[None]:
    imported = sys.modules.pop(module, None)
    sys.modules[module] = None  # type: ignore[assignment]
    try:
        with without_logged_warnings():
            yield
    finally:
        del sys.modules[module]
        sys.modules.update({module: imported} if imported else {})


def _guards(runs: list[Run], control: Control) -> tuple[Tensor | None, Tensor | None] | None:
    """What a fused kernel needs to unscale and to skip by itself, or None if there is nothing to do."""
    if not runs:
        return None
    if control.skip.device.type != "mps":
        return control.divisor, control.skip
    # Apple's kernels take neither.
    for run in runs:
        run.grad.div_(control.divisor)
    return None if control.on_host[1] else (None, None)
