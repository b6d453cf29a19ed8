"""Turn the gradients on the weights into one update: unscale, clip, skip if not finite, and step."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from clipft.models import tuning
from clipft.models.encoder import MAX_LOG_SCALE, Encoder
from clipft.parallel.strategies import Strategy
from clipft.schema import OptimConfig
from clipft.tensorfile import LazyTensor, Tensors
from clipft.training.rules import Control, Rule, Run
from clipft.training.scaler import LossScaler
from clipft.training.stores import Key, Layout, Store


@dataclass(frozen=True)
class _Cut:
    name: str
    start: int
    stop: int


class Updater:
    """`window` bounds the weights updated at once, and so the state in transit; None is all of them."""

    def __init__(
        self,
        encoder: Encoder,
        config: OptimConfig,
        rule: Rule,
        open_store: Callable[[Layout], Store],
        window: int | None,
        scaler: LossScaler,
        strategy: Strategy,
    ) -> None:
        self.encoder, self.rule, self.scaler, self.strategy = encoder, rule, scaler, strategy
        self.clip_norm, self.window = config.clip_norm, window
        self.weights = encoder.weights.trainable()
        self.spans = {name: strategy.span(weight) for name, weight in self.weights.items()}
        self.slots = {name: rule.slots(span.total) for name, span in self.spans.items()}
        self.layout: Layout = {
            (name, kind): (slot.entries(span.stop - span.start), slot.dtype)
            for name, span in self.spans.items()
            for kind, slot in self.slots[name].items()
        }
        self.store = open_store(self.layout)
        self.updates = torch.zeros((), device=strategy.device)
        self.groups: dict[tuple[float, float], list[str]] = defaultdict(list)
        for name, factor in tuning.learning_rate_factors(encoder, config.layer_decay).items():
            self.groups[factor, config.weight_decay * tuning.decays(encoder, name)].append(name)

    @torch.no_grad()
    def apply(self, lr: float, loss: Tensor) -> dict[str, Tensor]:
        grads = {name: self.strategy.local(w.grad) for name, w in self.weights.items() if w.grad is not None}
        scale = self.scaler.scale
        norm = self._norm(grads) / scale
        skip = ~(norm.isfinite() & loss.isfinite())
        excess = (norm / self.clip_norm).clamp(min=1) if self.clip_norm else torch.ones_like(norm)
        control = Control(self.updates, (scale * excess).float(), skip.float())
        for (factor, weight_decay), names in self.groups.items():
            for cuts in self._windows({name: len(grads[name]) for name in names if name in grads}):
                runs = [self._fetch(cut, grads[cut.name]) for cut in cuts]
                self.rule.update(runs, lr * factor, weight_decay, control)
                for cut, run in zip(cuts, runs, strict=True):
                    self._put_back(cut, run)
        self.updates += ~skip
        self.scaler.update(skip)
        self.encoder.logit_scale.clamp_(0, max(MAX_LOG_SCALE, self.encoder.initial_log_scale))
        self.encoder.zero_grad()
        return {"grad_norm": norm, "skipped": control.skip, "loss_scale": scale}

    def state(self) -> Tensors:
        """Flat and whole, so that any number of ranks can read it back."""
        return {
            "/".join(key): LazyTensor((self._slot_entries(key),), dtype, partial(self._read_whole, key))
            for key, (_, dtype) in self.layout.items()
        }

    def restore(self, state: Tensors, updates: int) -> None:
        """Read each tensor on the host, then move this rank's part of it to where the state lives."""
        for key, (entries, _) in self.layout.items():
            start = self.spans[key[0]].start
            self.store.write(key, 0, state["/".join(key)].read()[start : start + entries])
        self.updates.fill_(updates)

    def _slot_entries(self, key: Key) -> int:
        return self.slots[key[0]][key[1]].entries(self.spans[key[0]].total)

    def _read_whole(self, key: Key) -> Tensor:
        return self.strategy.whole(self.store.read(key, 0, self.layout[key][0]), self.spans[key[0]])

    def _norm(self, grads: dict[str, Tensor]) -> Tensor:
        def squared(sharded: bool) -> Tensor:
            chosen = [grad for name, grad in grads.items() if bool(self.spans[name].counts) == sharded]
            return torch.nn.utils.get_total_norm(chosen).square() if chosen else self.updates.new_zeros(())

        shards = self.strategy.group.sum(squared(sharded=True)) if self.strategy.is_sharded else 0
        return (squared(sharded=False) + shards).sqrt()

    def _windows(self, sizes: dict[str, int]) -> Iterator[list[_Cut]]:
        if not (window := self.window):
            yield [_Cut(name, 0, size) for name, size in sizes.items() if size]
            return
        for name, size in sizes.items():
            yield from ([_Cut(name, at, min(at + window, size))] for at in range(0, size, window))

    def _fetch(self, cut: _Cut, grad: Tensor) -> Run:
        state = {}
        for kind, slot in self.slots[cut.name].items():
            start, stop = slot.entries(cut.start), slot.entries(cut.stop)
            state[kind] = self.store.read((cut.name, kind), start, stop).to(grad.device)
        weight = self.strategy.local(self.weights[cut.name])
        return Run(weight[cut.start : cut.stop], grad[cut.start : cut.stop], state)

    def _put_back(self, cut: _Cut, run: Run) -> None:
        for kind, slot in self.slots[cut.name].items():
            self.store.write((cut.name, kind), slot.entries(cut.start), run.state[kind])
