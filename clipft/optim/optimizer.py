"""Turn the gradients on the weights into one update: unscale, clip, skip if not finite, and step."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from clipft.config.schema import OptimConfig
from clipft.models import tuning
from clipft.models.encoder import MAX_LOG_SCALE, Encoder
from clipft.optim.algorithms import Segment, StepScalars, choose_algorithm
from clipft.optim.offload import Store
from clipft.optim.scaler import LossScaler
from clipft.parallel.strategies import Strategy
from clipft.util.tensorfile import LazyTensor, Tensors

_ALIGNMENT = 64  # bytes, which vectorised kernels need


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
    """`segment_size` bounds the weights in one kernel call, and `block_bytes` the state in one copy."""

    def __init__(
        self,
        config: OptimConfig,
        encoder: Encoder,
        strategy: Strategy,
        open_store: Callable[[Sequence[int]], Store],
        segment_size: int | None,
        block_bytes: int | None,
    ) -> None:
        self.encoder, self.strategy, self.clip_norm = encoder, strategy, config.clip_norm
        self.algorithm = choose_algorithm(config)
        self.algorithm.load_library()
        self.scaler = LossScaler(encoder.precision.name == "fp16", strategy.device)
        self.updates = UpdateCount(strategy.device)
        self.weights = encoder.weights.trainable()
        self.spans = {name: strategy.span(weight) for name, weight in self.weights.items()}
        self.specs = {name: self.algorithm.state_specs(span.total) for name, span in self.spans.items()}
        self.segments, sizes = self._lay_out(segment_size, block_bytes)
        self.store = open_store(sizes)
        # For each block, its segments by their factor on the rate and their weight decay.
        self.groups: list[dict[tuple[float, float], list[_Placement]]] = [defaultdict(list) for _ in sizes]
        for name, factor in tuning.learning_rate_factors(encoder, config.layer_decay).items():
            decay = config.weight_decay if tuning.decays(encoder, name) else 0.0
            for segment in self.segments[name]:
                self.groups[segment.block][factor, decay].append(segment)

    def backward(self, loss: Tensor) -> None:
        self.scaler.scaled(loss).backward()

    @torch.no_grad()
    def step(self, lr: float, loss: Tensor) -> dict[str, Tensor]:
        grads = {name: self.strategy.local(w.grad) for name, w in self.weights.items() if w.grad is not None}
        scale = self.scaler.scale
        norm = self._norm(grads) / scale
        skip = ~(norm.isfinite() & loss.isfinite())
        excess = (norm / self.clip_norm).clamp(min=1) if self.clip_norm else torch.ones_like(norm)
        scalars = StepScalars(self.updates.value, (scale * excess).float(), skip.float())
        for block in range(len(self.groups)):
            self._update_block(block, grads, lr, scalars)
        self.updates.value += ~skip
        self.scaler.update(skip)
        self.encoder.logit_scale.clamp_(0, max(MAX_LOG_SCALE, self.encoder.initial_log_scale))
        self.encoder.zero_grad()
        return {"grad_norm": norm, "skipped": scalars.skip, "loss_scale": scale}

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
        self, segment_size: int | None, block_bytes: int | None
    ) -> tuple[dict[str, list[_Placement]], list[int]]:
        """Each weight's segments, and each block's size."""
        segments: dict[str, list[_Placement]] = {name: [] for name in self.weights}
        sizes = [0]
        for name, span in self.spans.items():
            count = span.stop - span.start
            for start in range(0, count, segment_size or count or 1):
                stop = min(count, start + (segment_size or count))
                needs = {kind: spec.nbytes(stop - start) for kind, spec in self.specs[name].items()}
                if block_bytes and sizes[-1] and sizes[-1] + sum(map(_aligned, needs.values())) > block_bytes:
                    sizes.append(0)
                state = {}
                for kind, need in needs.items():
                    state[kind] = slice(sizes[-1], sizes[-1] + need)
                    sizes[-1] += _aligned(need)
                segments[name].append(_Placement(name, slice(start, stop), len(sizes) - 1, state))
        return segments, sizes

    def _update_block(self, block: int, grads: dict[str, Tensor], lr: float, scalars: StepScalars) -> None:
        with self.store.on_device(block) as data:

            def view(segment: _Placement) -> Segment:
                name, specs = segment.name, self.specs[segment.name]
                state = {kind: data[place].view(specs[kind].dtype) for kind, place in segment.state.items()}
                weight = self.strategy.local(self.weights[name])
                return Segment(weight[segment.weights], grads[name][segment.weights], state)

            for (factor, weight_decay), segments in self.groups[block].items():
                views = [view(segment) for segment in segments if segment.name in grads]
                self.algorithm.update(views, lr * factor, weight_decay, scalars)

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
