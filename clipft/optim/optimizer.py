"""Turn the gradients on the weights into one update: unscale, clip, skip if not finite, and step."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from clipft.config.schema import OptimConfig
from clipft.models import tuning
from clipft.models.encoder import MAX_LOG_SCALE, Encoder
from clipft.optim.algorithms import Rate, Segment, StepScalars, choose_algorithm
from clipft.optim.offload import Store
from clipft.parallel.strategies import Strategy
from clipft.util.tensorfile import LazyTensor, Tensors

INITIAL_SCALE = 2.0**12
GROWTH_INTERVAL = 2000
WITNESS = 1024  # a trial updates only the first so many numbers of each weight, which are then put back
_ALIGNMENT = 64  # bytes, which vectorised kernels need


class LossScaler:
    """For fp16, by the rule of `torch.amp.GradScaler`, which needs a `torch.optim.Optimizer`.

    It stays on the device, so an overflow never makes the host wait.
    """

    def __init__(self, enabled: bool, device: torch.device) -> None:
        self.enabled = enabled
        self.scale = torch.full((), INITIAL_SCALE if enabled else 1.0, device=device)
        self.clean_steps = torch.zeros((), device=device)

    def update(self, overflowed: Tensor) -> None:
        if self.enabled:
            clean = torch.where(overflowed, 0, self.clean_steps + 1)
            grows = clean >= GROWTH_INTERVAL
            factor = torch.where(overflowed, 0.5, torch.where(grows, 2.0, 1.0))
            self.scale.mul_(factor).clamp_(min=1)  # in place, since a graph holds their addresses
            self.clean_steps.copy_(torch.where(grows, 0, clean))

    def state_dict(self) -> dict[str, float]:
        return {"scale": self.scale.item(), "clean_steps": self.clean_steps.item()} if self.enabled else {}

    def load_state_dict(self, state: dict[str, float]) -> None:
        if self.enabled and state:
            self.scale.fill_(state["scale"])
            self.clean_steps.fill_(state["clean_steps"])


class _Placement(NamedTuple):
    """A segment of one flattened weight, and where its state lies in the store."""

    name: str
    weights: slice
    block: int
    state: dict[str, slice]  # in bytes, by spec


class UpdateCount:
    """The steps that were not skipped. It stays on the device, where the decision to skip is made."""

    def __init__(self, device: torch.device) -> None:
        self.value = torch.zeros((), device=device)

    def state_dict(self) -> int:
        return int(self.value)

    def load_state_dict(self, state: int) -> None:
        self.value.fill_(state)


class Optimizer:
    """`segment_size` bounds the weights in one kernel call, and `block_bytes` the state in one copy.

    With `has_trials`, a step can be tried at the cost of a few megabytes, and not of a copy of every weight.
    """

    def __init__(
        self,
        config: OptimConfig,
        encoder: Encoder,
        strategy: Strategy,
        open_store: Callable[[Sequence[int]], Store],
        segment_size: int | None,
        block_bytes: int | None,
        has_trials: bool = False,
    ) -> None:
        self.encoder, self.strategy, self.clip_norm = encoder, strategy, config.clip_norm
        self.algorithm = choose_algorithm(config)
        self.algorithm.load_library()
        self.scaler = LossScaler(encoder.precision.name == "fp16", strategy.device)
        self.updates = UpdateCount(strategy.device)
        self.weights = encoder.weights.trainable()
        self.spans = {name: strategy.span(weight) for name, weight in self.weights.items()}
        self.specs = {name: self.algorithm.state_specs(span.total) for name, span in self.spans.items()}
        self.segments, sizes = self._lay_out(segment_size, block_bytes, has_trials)
        self.store = open_store(sizes)
        # Each block's segments, by their factor on the rate, their decay, and whether trials skip them.
        self.groups: list[dict[tuple[float, float, bool], list[_Placement]]] = [
            defaultdict(list) for _ in sizes
        ]
        for name, factor in tuning.learning_rate_factors(encoder, config.layer_decay).items():
            decay = config.weight_decay if tuning.decays(encoder, name) else 0.0
            for segment in self.segments[name]:
                self.groups[segment.block][factor, decay, has_trials and segment.weights.start > 0].append(
                    segment
                )

    def backward(self, loss: Tensor) -> None:
        (loss * self.scaler.scale if self.scaler.enabled else loss).backward()

    @torch.no_grad()
    def step(self, lr: Rate, loss: Tensor, is_trial: Tensor | bool = False) -> dict[str, Tensor]:
        grads = {name: self.strategy.local(w.grad) for name, w in self.weights.items() if w.grad is not None}
        scale = self.scaler.scale.clone()
        norm = self._norm(grads) / scale
        skip = ~(norm.isfinite() & loss.isfinite())
        excess = (norm / self.clip_norm).clamp(min=1) if self.clip_norm else torch.ones_like(norm)
        scalars = StepScalars(self.updates.value, (scale * excess).float(), skip.float())
        held = scalars if is_trial is False else replace(scalars, skip=(skip | is_trial).float())
        for block, groups in enumerate(self.groups):
            with self.store.on_device(block) as data:
                for (factor, weight_decay, is_held), segments in groups.items():
                    views = [
                        self._view(each, data, grads[each.name]) for each in segments if each.name in grads
                    ]
                    self.algorithm.update(views, lr * factor, weight_decay, held if is_held else scalars)
        self.updates.value += ~skip
        self.scaler.update(skip)
        self.encoder.logit_scale.clamp_(0, max(MAX_LOG_SCALE, self.encoder.initial_log_scale))
        self.encoder.zero_grad()
        return {"grad_norm": norm, "skipped": scalars.skip, "loss_scale": scale}

    def reset(self) -> None:
        for block in range(len(self.groups)):
            with self.store.on_device(block) as data:
                data.zero_()
        self.updates.load_state_dict(0)
        self.scaler.load_state_dict({"scale": INITIAL_SCALE, "clean_steps": 0})
        self.encoder.zero_grad()

    def witnesses(self) -> dict[str, list[Tensor]]:
        """All that a trial changes, by kind."""
        found = defaultdict(list, counters=[self.updates.value, self.scaler.scale, self.scaler.clean_steps])
        for name, (first, *_) in self.segments.items():
            with self.store.on_device(first.block) as data:
                segment = self._view(first, data, self.strategy.local(self.weights[name]))
            for kind, tensor in {"weights": segment.weight, **segment.state}.items():
                found[kind].append(tensor)
        return found

    def state_dict(self) -> Tensors:
        """Flat and whole, so that any number of ranks can read it back."""
        return {
            f"{name}/{kind}": LazyTensor(
                (spec.entries(self.spans[name].total),), spec.dtype, partial(self._read_whole, name, kind)
            )
            for name, specs in self.specs.items()
            for kind, spec in specs.items()
        }

    def load_state_dict(self, state: Tensors) -> None:
        """Read each tensor on the host, then copy this rank's part of it to where the state lives."""
        for name, specs in self.specs.items():
            for kind, spec in specs.items():
                own = state[f"{name}/{kind}"].read()[self.spans[name].start :]
                for segment in self.segments[name]:
                    values = own[spec.within(segment.weights)]
                    self.store.write(segment.block, segment.state[kind].start, values.view(torch.uint8))

    def _lay_out(
        self, segment_size: int | None, block_bytes: int | None, has_trials: bool
    ) -> tuple[dict[str, list[_Placement]], list[int]]:
        """Each weight's segments, and each block's size."""
        segments: dict[str, list[_Placement]] = {name: [] for name in self.weights}
        sizes = [0]
        for name, span in self.spans.items():
            count = span.stop - span.start
            edges = {*range(0, count, segment_size or count or 1), min(count, WITNESS * has_trials), count}
            for start, stop in itertools.pairwise(sorted(edges)):
                needs = {kind: spec.nbytes(stop - start) for kind, spec in self.specs[name].items()}
                if block_bytes and sizes[-1] and sizes[-1] + sum(map(_aligned, needs.values())) > block_bytes:
                    sizes.append(0)
                state = {}
                for kind, need in needs.items():
                    state[kind] = slice(sizes[-1], sizes[-1] + need)
                    sizes[-1] += _aligned(need)
                segments[name].append(_Placement(name, slice(start, stop), len(sizes) - 1, state))
        return segments, sizes

    def _view(self, segment: _Placement, data: Tensor, grad: Tensor) -> Segment:
        specs, weight = self.specs[segment.name], self.strategy.local(self.weights[segment.name])
        state = {kind: data[place].view(specs[kind].dtype) for kind, place in segment.state.items()}
        return Segment(weight[segment.weights], grad[segment.weights], state)

    def _read_whole(self, name: str, kind: str) -> Tensor:
        spec, span = self.specs[name][kind], self.spans[name]

        def read(segment: _Placement) -> Tensor:
            place = segment.state[kind]
            return self.store.read(segment.block, place.start, place.stop).view(spec.dtype)

        if len(self.segments[name]) == 1:
            return self.strategy.whole(read(self.segments[name][0]), span)
        own = torch.empty(spec.entries(span.stop - span.start), dtype=spec.dtype)
        for segment in self.segments[name]:
            own[spec.within(segment.weights)] = read(segment)
        return self.strategy.whole(own, span)

    def _norm(self, grads: dict[str, Tensor]) -> Tensor:
        def squared(sharded: bool) -> Tensor:
            chosen = [grad for name, grad in grads.items() if bool(self.spans[name].counts) == sharded]
            return (
                torch.nn.utils.get_total_norm(chosen).square() if chosen else self.scaler.scale.new_zeros(())
            )

        shards = self.strategy.group.sum(squared(sharded=True)) if self.strategy.is_sharded else 0
        return (squared(sharded=False) + shards).sqrt()


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
