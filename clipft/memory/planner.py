"""Choose the fastest settings that fit. What would change the result is never chosen here."""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from clipft.config.schema import DataConfig, MemoryConfig
from clipft.data.stream.pool import MAX_WORKERS
from clipft.memory.forecast import forecast, loader_bytes
from clipft.memory.workload import Limits, Plan, Workload
from clipft.util.host import usable_cores
from clipft.util.preprocessing import ImageSpec

HEADROOM = 0.93  # of the limit; the rest is for what the forecast misses
_TEXT_MARGIN = 1.25

# Rough prices that rank plans: the token rows that a chunk's fixed costs are worth, and the
# multiply-adds that the time to move one byte of optimizer state is worth.
_CHUNK_ROWS = {"cpu": 100, "mps": 500, "cuda": 1000, "graph": 300}
_BYTE_PRICE = {("cpu", "disk"): 60, ("mps", "disk"): 1500, ("cuda", "host"): 2000, ("cuda", "disk"): 15000}

T = TypeVar("T")


@dataclass(frozen=True)
class Planner:
    work: Workload
    memory: MemoryConfig
    data: DataConfig
    limits: Limits

    def choose(self) -> Plan:
        """The fastest plan that fits; if none does, the leanest."""
        for loader in self._loaders:
            widened = (self._widest(replace(plan, **loader)) for plan in self._candidates())
            if fitting := [plan for plan in widened if plan]:
                return self._with_extras(min(fitting, key=self.cost))
        return self.leanest()

    def leanest(self) -> Plan:
        plans = (replace(plan, **self._loaders[-1]) for plan in self._candidates())
        return min(plans, key=lambda plan: (round(self.share(plan), 3), self.cost(plan)))

    def fits(self, plan: Plan) -> bool:
        return self.share(plan) <= (HEADROOM if self.memory.auto else 1)

    def share(self, plan: Plan) -> float:
        return forecast(self.work, plan).share_of(self.limits)

    def loader_for(self, plan: Plan) -> dict[str, Any]:
        """The largest loader that fits beside the rest of `plan`."""
        loaders = self._loaders
        loader = next((loader for loader in loaders if self.fits(replace(plan, **loader))), loaders[-1])
        return loader | {"tokenizer_worker": self._wants_tokenizer_worker(replace(plan, **loader))}

    def _wants_tokenizer_worker(self, plan: Plan) -> bool:
        is_possible = self.work.on_gpu and self.work.inputs.tokenize_pickles and plan.workers > 0
        is_needed = not self.work.tables(plan)  # a resident set's captions are tokenized once
        return is_possible and is_needed and self.fits(replace(plan, tokenizer_worker=True))

    def cost(self, plan: Plan) -> float:
        """Multiply-adds a step, or their equal in time."""
        work, batch = self.work, self.work.own_batch
        chunk = min(plan.chunk_size, batch)
        recomputed = {"image": plan.recompute_image_blocks, "text": plan.recompute_text_blocks}
        fixed = _CHUNK_ROWS["graph" if work.is_replayed(plan) else work.device]
        text_share, total = work.text_load(chunk) / chunk, 0.0
        for stage in (stage for stage in work.model.stages if stage.is_block):
            side = "image" if stage.side == "image" else "text"
            again = min(1, recomputed[side] / max(1, work.model.blocks_with_graph(stage.side)))
            passes = 2 - chunk / batch + (2 + again if stage.keeps_graph else 0)
            rows = stage.activations.rows * (text_share if stage.side == "text" else 1)
            total += stage.weights * passes * (batch * rows + -(-batch // chunk) * fixed)
        state = 2 * sum(map(work.state_bytes, work.model.trained)) / work.shards
        return total + state * _BYTE_PRICE.get((work.device, plan.offload), 0)

    def _candidates(self) -> Iterator[Plan]:
        """Every allowed combination, each with the smallest chunk that is allowed."""
        work, memory = self.work, self.memory
        image, text = (work.model.blocks_with_graph(side) for side in ("image", "text"))
        text = max(text, work.model.blocks_with_graph("decoder"))
        if not work.can_chunk:  # a second pass would count twice in BatchNorm's statistics
            image = text = 0
        offloads = (
            ["none"] if work.needs_graph else ["none", "host", "disk"] if work.on_gpu else ["none", "disk"]
        )
        chunk = memory.chunk_size or (1 if memory.auto and work.can_chunk else work.own_batch)
        tile = memory.loss_tile or (work.batch_size if not memory.auto else 2048 if work.on_gpu else 1024)
        for images, texts, offload, narrow in itertools.product(
            self._options(
                _count(memory.recompute_image_blocks, image), [-(-image * n // 4) for n in range(5)]
            ),
            self._options(_count(memory.recompute_text_blocks, text), [0, text]),
            self._options(memory.offload, offloads),
            self._options(memory.frozen_bf16, [False, work.can_freeze_in_bf16]),
        ):
            offload = "none" if offload == "host" and not work.on_gpu else offload
            plan = Plan(
                min(chunk, work.own_batch), images, texts, tile, offload, narrow and work.can_freeze_in_bf16
            )
            yield next(self._resident(plan, [memory.resident or "none"]), plan)

    def _resident(self, plan: Plan, homes: list[str]) -> Iterator[Plan]:
        """The ways to keep the set, the best first. Features save more time than pixels."""
        work = self.work
        if image := work.keepable.get("image"):
            kinds = (
                [True] if "image" in work.cached_bytes else [True, False] if image.feature_bytes else [False]
            )
            for features, home in itertools.product(kinds, (home for home in homes if home != "none")):
                yield replace(plan, resident=home, resident_features=features)

    def _options(self, stated: T | None, options: list[T]) -> list[T]:
        return (
            [stated]
            if stated is not None
            else list(dict.fromkeys(options if self.memory.auto else options[:1]))
        )

    @cached_property
    def _loaders(self) -> list[dict[str, Any]]:
        """The loader that the cores call for, and then ones for less and less room."""
        work = self.work
        choices = (
            choose_workers(
                self.data,
                work.decoded,
                batch_size=work.own_batch,
                room=int(self.limits.host * share / work.local_world),
                on_accelerator=work.device != "cpu",
                local_ranks=work.local_world,
            )
            for share in (0.25, 0.1, 0)
        )
        return [
            {"workers": workers, "prefetch": prefetch, "tokenizer_worker": False}
            for workers, prefetch in dict.fromkeys(choices)
        ]

    def _widest(self, plan: Plan) -> Plan | None:
        batch = self.work.own_batch
        # One chunk is tried apart: with no gradients held from an earlier one, it can fit where two do not.
        if not self.memory.chunk_size and self.fits(whole := replace(plan, chunk_size=batch)):
            return whole
        if not self.fits(plan):
            return None
        if self.memory.chunk_size:
            return plan

        def is_too_large(size: int) -> bool:
            return not self.fits(replace(plan, chunk_size=size))

        # Past half the batch the second chunk shrinks, so a larger size can fit where a smaller does not.
        past_half = range(batch - 1, batch // 2, -max(1, batch // 32))
        fitting = next(itertools.filterfalse(is_too_large, past_half), 1)
        more = bisect.bisect_left(range(fitting + 1, batch), True, key=is_too_large)
        return replace(plan, chunk_size=fitting + more)

    def _with_extras(self, plan: Plan) -> Plan:
        work, stated = self.work, self.memory.background_save
        if self.memory.auto and not self.memory.resident:
            plan = next(filter(self.fits, self._resident(plan, ["device", "host"])), plan)
        plan = replace(plan, tokenizer_worker=self._wants_tokenizer_worker(plan))
        # On a CPU the writer would only take the cores that training is using.
        wanted = stated if stated is not None else self.memory.auto and work.on_gpu
        if wanted and not work.is_sharded and (stated or self.fits(replace(plan, background_save=True))):
            plan = replace(plan, background_save=True)
        longest = replace(self, work=replace(work, text_load=float))
        if self.memory.auto and work.can_chunk and not longest.fits(plan):
            plan = replace(plan, text_limit=_TEXT_MARGIN * work.text_load(plan.chunk_size))
        return plan


def _count(stated: int | str | None, blocks: int) -> int | None:
    return None if stated is None else blocks if isinstance(stated, str) else min(stated, blocks)


def choose_workers(
    data: DataConfig,
    spec: ImageSpec,
    *,
    batch_size: int,
    room: int,
    on_accelerator: bool,
    local_ranks: int = 1,
) -> tuple[int, int]:
    """Workers and prefetched batches for one rank. Explicit values stand, whatever the room."""
    cores = max(1, usable_cores() // local_ranks)
    # On a CPU the model is far slower than decoding, and needs the cores itself.
    # Beside a GPU the trainer mostly waits, so on two cores both decode.
    wanted = max(min(2, cores), cores - 1) if on_accelerator else (cores + 14) // 16
    workers = min(wanted, MAX_WORKERS) if data.workers is None else data.workers
    prefetch = (2 if on_accelerator else 1) if data.prefetch is None else data.prefetch
    while loader_bytes(spec, batch_size=batch_size, workers=workers, prefetch=prefetch) > room:
        if data.prefetch is None and prefetch > 1:
            prefetch -= 1
        elif data.workers is None and workers:
            workers -= 1
        elif data.prefetch is None and prefetch:
            prefetch = 0
        else:
            break
    return workers, prefetch if workers or data.prefetch is not None else 0
