"""AdamW, 8-bit AdamW and SGD. Each updates flat segments of weights, and is handed the state for them."""

import abc
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from clipft.config.schema import OptimConfig
from clipft.errors import hidden, require
from clipft.reporting.console import without_logged_warnings

Rate = float | Tensor  # a graph would freeze a float

QUANTISED_BLOCK = 256
_SMALLEST_QUANTISED = 4096


class StateSpec(NamedTuple):
    """One kind of state, such as a moment. It starts at zero, and has one entry for `block_size` weights."""

    dtype: torch.dtype = torch.float32
    block_size: int = 1

    def entries(self, weights: int) -> int:
        return math.ceil(weights / self.block_size)

    def within(self, weights: slice) -> slice:
        return slice(self.entries(weights.start), self.entries(weights.stop))

    def nbytes(self, weights: int) -> int:
        return self.entries(weights) * self.dtype.itemsize


class Segment(NamedTuple):
    weight: Tensor
    grad: Tensor
    state: dict[str, Tensor]


@dataclass
class StepScalars:
    """They stay on the device: the updates so far, what to divide the gradients by, and 1.0 to skip."""

    updates: Tensor
    divisor: Tensor
    skip: Tensor

    @cached_property
    def on_host(self) -> list[float]:
        """`updates` and `skip`, for kernels that take host scalars. This costs one sync a step."""
        return torch.stack([self.updates, self.skip]).tolist()


class Algorithm(abc.ABC):
    temporaries = 0  # fp32 copies of a segment that an update makes on a CPU

    def __init__(self, config: OptimConfig) -> None:
        self.config = config

    def load_library(self) -> None:  # noqa: B027
        """Apart from the constructor, so that the state's size can be forecast without its package."""

    @abc.abstractmethod
    def state_specs(self, weights: int) -> dict[str, StateSpec]: ...

    @abc.abstractmethod
    def update(
        self, segments: list[Segment], lr: Rate, weight_decay: float, scalars: StepScalars
    ) -> None: ...

    def state_bytes(self, weights: int) -> int:
        return sum(spec.nbytes(weights) for spec in self.state_specs(weights).values())


class AdamW(Algorithm):
    def state_specs(self, weights: int) -> dict[str, StateSpec]:
        return {"exp_avg": StateSpec(), "exp_avg_sq": StateSpec()}

    def update(self, segments: list[Segment], lr: Rate, weight_decay: float, scalars: StepScalars) -> None:
        if fused := _fused_options(segments, scalars):
            adamw(
                [segment.weight for segment in segments],
                [segment.grad for segment in segments],
                [segment.state["exp_avg"] for segment in segments],
                [segment.state["exp_avg_sq"] for segment in segments],
                [],
                list(scalars.updates.repeat(len(segments)).unbind()),
                amsgrad=False,
                beta1=self.config.beta1,
                beta2=self.config.beta2,
                lr=lr,
                weight_decay=weight_decay,
                eps=self.config.eps,
                maximize=False,
                **fused,
            )


class AdamW8bit(AdamW):
    """bitsandbytes' blockwise state. Gains and biases keep fp32 state, as they do in that library."""

    temporaries = 10

    def load_library(self) -> None:
        # Or the import asks the hub for a 4-bit kernel that is of no use here.
        with hidden("kernels"), without_logged_warnings():
            self.library = require("bitsandbytes.functional", "8bit", "optim=adamw-8bit")
        self.maps = [self.library.create_dynamic_map(signed=signed) for signed in (True, False)]

    def state_specs(self, weights: int) -> dict[str, StateSpec]:
        if weights < _SMALLEST_QUANTISED:
            return super().state_specs(weights)
        codes, ranges = StateSpec(torch.uint8), StateSpec(block_size=QUANTISED_BLOCK)
        return {"state1": codes, "state2": codes, "absmax1": ranges, "absmax2": ranges}

    def update(self, segments: list[Segment], lr: Rate, weight_decay: float, scalars: StepScalars) -> None:
        super().update(
            [segment for segment in segments if "exp_avg" in segment.state], lr, weight_decay, scalars
        )
        quantised = [segment for segment in segments if "state1" in segment.state]
        if not quantised or scalars.on_host[1]:
            return
        self.maps = [values.to(scalars.skip.device) for values in self.maps]
        torch._foreach_div_([segment.grad for segment in quantised], scalars.divisor)
        for segment in quantised:
            self.library.optimizer_update_8bit_blockwise(
                optimizer_name="adam",
                g=segment.grad,
                p=segment.weight,
                beta1=self.config.beta1,
                beta2=self.config.beta2,
                beta3=0.0,
                alpha=0.0,
                eps=self.config.eps,
                step=int(scalars.on_host[0]) + 1,
                lr=lr,
                qmap1=self.maps[0],
                qmap2=self.maps[1],
                weight_decay=weight_decay,
                **segment.state,
            )


class Sgd(Algorithm):
    def state_specs(self, weights: int) -> dict[str, StateSpec]:
        return {"momentum": StateSpec()} if self.config.beta1 else {}

    def update(self, segments: list[Segment], lr: Rate, weight_decay: float, scalars: StepScalars) -> None:
        if fused := _fused_options(segments, scalars):
            sgd(
                [segment.weight for segment in segments],
                [segment.grad for segment in segments],
                [segment.state.get("momentum") for segment in segments],
                weight_decay=weight_decay,
                momentum=self.config.beta1,
                lr=lr,
                dampening=0.0,
                nesterov=False,
                maximize=False,
                **fused,
            )


def choose_algorithm(config: OptimConfig) -> Algorithm:
    return {"adamw": AdamW, "adamw-8bit": AdamW8bit, "sgd": Sgd}[config.name](config)


def _fused_options(segments: list[Segment], scalars: StepScalars) -> dict[str, Any] | None:
    """What a fused kernel needs to unscale and to skip by itself, or None if there is nothing to do."""
    if not segments:
        return None
    if scalars.skip.device.type != "mps":
        return {"fused": True, "grad_scale": scalars.divisor, "found_inf": scalars.skip}
    # Apple's kernels take neither.
    for segment in segments:
        segment.grad.div_(scalars.divisor)
    return None if scalars.on_host[1] else {"fused": True}
