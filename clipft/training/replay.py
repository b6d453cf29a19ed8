"""The step as one CUDA graph for each shape. No graph is trusted before it has matched the eager step."""

import contextlib
import gc
import math
import warnings
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from clipft.errors import ConfigError, first_line
from clipft.reporting import console
from clipft.training.prepare import Prepared
from clipft.training.step import Metrics, Rates, TrainStep
from clipft.util.devices import CAPTURE_LOCK, is_out_of_memory, own_stream, runtime, to_device

MOST_SHAPES = 12
_TRIAL = Rates(lr=1e-3, average_share=0.37, is_trial=True)  # a capture has zeros, and so do its inputs
# Of a gradient's size. Atomic sums differ in their order, and compiled kernels round less often.
_REPLAYED_WITHIN, _COMPILED_WITHIN = 0.05, 0.3


class _Graph:
    """Its metrics last until any graph of its pool is replayed."""

    def __init__(self, step: TrainStep, example: Prepared, pool: Any) -> None:
        self.device = device = step.strategy.device
        self.data = torch.zeros(len(example.inputs.data), dtype=torch.uint8, device=device)
        self.rates = _as_tensors(Rates(0.0, 0.0, False), device)
        gpu, inputs = runtime(device), example.on(device, self.data)
        self.graph, stream = gpu.CUDAGraph(), gpu.current_stream(device)
        try:
            # The feed thread goes on pinning memory, which the default mode forbids.
            with gpu.graph(self.graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                self.metrics = step.update(inputs, self.rates)
        except BaseException:
            # After a capture that CUDA has broken off, torch 2.11 keeps its pool and frees no copied input.
            with contextlib.suppress(AttributeError, RuntimeError, TypeError):
                torch._C._cuda_endAllocateToPool(device.index, pool)
                torch._C._cuda_releasePool(device.index, pool)
            raise

    def __call__(self, prepared: Prepared, rates: Rates) -> Metrics:
        self.data.copy_(to_device(prepared.inputs.data, self.device))
        for buffer, value in zip(self.rates, rates, strict=True):
            buffer.fill_(value)
        self.graph.replay()
        return self.metrics


@dataclass
class ReplayedStep(TrainStep):
    """The graphs share a pool of memory that is closed to all other work, and as large as a step.

    So that the peak does not double, they are given up before anything else runs, and then captured again.
    """

    is_required: bool = False
    compiles: bool = False
    _is_eager: bool = False
    _examples: dict[Hashable, Prepared] = field(default_factory=dict)  # a batch of each shape so far
    _graphs: dict[Hashable, _Graph] = field(default_factory=dict)

    def release(self) -> None:
        with CAPTURE_LOCK:
            self._gpu.synchronize(self.strategy.device)
            self._graphs.clear()
            self._gpu.empty_cache()

    def _run(self, prepared: Prepared, rates: Rates) -> Metrics:
        if not self._is_eager and prepared.inputs.shape not in self._graphs:
            self.release()
            if problem := _problem_of(partial(self._capture, prepared)):
                self._give_up(problem)
        if not (graph := self._graphs.get(prepared.inputs.shape)):
            return super()._run(prepared, rates)
        self.replays += 1
        return graph(prepared, rates)

    def _give_up(self, problem: str) -> None:
        self._is_eager = True
        self.release()
        with self.strategy.group.together():  # which lets the loop save first
            if self.is_required:
                raise ConfigError(f"train.graph=true, but {problem}.\nResume with train.graph=auto.")
        console.warn(f"The step goes on without a CUDA graph, and so more slowly: {problem}.")

    def _capture(self, current: Prepared) -> str | None:
        """Capture and check the graph of every shape so far. It changes no weight. Returns any problem."""
        shape = current.inputs.shape
        others = {key: each for key, each in self._examples.items() if each.chunk_size == current.chunk_size}
        others.pop(shape, None)
        if len(others) >= MOST_SHAPES:
            return f"its batches have more than {MOST_SHAPES} shapes"
        gc.collect()  # autograd's leftovers from another stream would draw that stream into the capture
        with self._on_own_stream(), contextlib.ExitStack() as stack:
            stack.callback(self.encoder.compile_blocks, None)
            expected = {} if shape in self._examples else {shape: self._warm_up(current)}
            if not all(map(_has_updated, expected.values())):
                return None
            self._examples = {shape: replace(current, buffers=()), **others}
            self.encoder.compile_blocks("static" if self.compiles else None)
            for key, example in self._examples.items():
                expected[key] = expected.get(key) or self._try(self._eagerly, example)
            usable = [key for key, changes in expected.items() if _has_updated(changes)]
            usable.sort(key=lambda key: -len(self._examples[key].inputs.data))  # the largest sizes the pool
            pool = self._gpu.graph_pool_handle()
            for key in usable if shape in usable else ():
                self._graphs[key] = graph = _Graph(self, self._examples[key], pool)
                if kind := _mismatch(self._try(graph, self._examples[key]), expected[key], _REPLAYED_WITHIN):
                    return f"a replay differed from the eager step in its {kind}"
        return None

    def _warm_up(self, example: Prepared) -> Metrics:
        """Libraries plan and compile when they first meet a shape, which they cannot do in a capture.

        Returns the eager step's trial.
        """
        trials = [self._try(self._eagerly, example)]
        if not _has_updated(trials[0]):
            return trials[0]

        def compile_blocks() -> str | None:
            self.encoder.compile_blocks("static")
            trials.append(self._try(self._eagerly, example))
            kind = _mismatch(trials[1], trials[0], _COMPILED_WITHIN)
            return kind and f"they differed from the model's own in the step's {kind}"

        if self.compiles and (problem := _problem_of(compile_blocks)):
            self.compiles = False
            self.encoder.compile_blocks(None)
            console.warn(f"The blocks go on uncompiled: {problem}.")
        self._try(self._without_waiting, example)
        return trials[self.compiles]

    def _try(self, step: Callable[[Prepared, Rates], Metrics], example: Prepared) -> Metrics:
        """What a step reports, and how it changes the witnesses, which are then put back."""
        before = {kind: torch.cat(parts) for kind, parts in self._witnesses.items()}
        try:
            metrics = step(example, _TRIAL)
            changes = {kind: torch.cat(parts) - before[kind] for kind, parts in self._witnesses.items()}
            return {name: metrics[name].clone() for name in ("skipped", "loss", "grad_norm")} | changes
        finally:
            self.encoder.zero_grad()
            for kind, parts in self._witnesses.items():
                torch._foreach_copy_(parts, before[kind].split([len(part) for part in parts]))

    def _eagerly(self, example: Prepared, rates: Rates) -> Metrics:
        return self.update(example.on(self.strategy.device), _as_tensors(rates, self.strategy.device))

    def _without_waiting(self, example: Prepared, rates: Rates) -> Metrics:
        """Code that waits for the device is stopped here, because a capture that fails can leak its pool.

        Libraries are told of a capture, since transformers reads its masks on the host only outside one.
        """
        gpu = self._gpu
        before = gpu.get_sync_debug_mode(), gpu.is_current_stream_capturing
        with warnings.catch_warnings(action="ignore"):
            gpu.set_sync_debug_mode("error")
        gpu.is_current_stream_capturing = lambda: True
        try:
            return self._eagerly(example, rates)
        finally:
            gpu.is_current_stream_capturing = before[1]
            gpu.set_sync_debug_mode(before[0])

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """The default stream cannot be captured."""
        with CAPTURE_LOCK, self._gpu.stream(own_stream(self.strategy.device, "capturing")):
            try:
                yield
            finally:
                self._gpu.synchronize(self.strategy.device)

    @cached_property
    def _gpu(self) -> Any:
        return runtime(self.strategy.device)

    @cached_property
    def _witnesses(self) -> dict[str, list[Tensor]]:
        found = self.optimizer.witnesses() | {"average": self.average.witnesses() if self.average else []}
        return {kind: [part.view(-1) for part in parts] for kind, parts in found.items() if parts}


def _as_tensors(rates: Rates, device: torch.device) -> Rates:
    return Rates(*(torch.full((), value, device=device) for value in rates))


def _has_updated(trial: Metrics) -> bool:
    """A step that overflows makes no update, and so can vouch for none. It runs eagerly, and is skipped."""
    return not trial["skipped"].item()


def _problem_of(work: Callable[[], str | None]) -> str | None:
    """Any error is one, except a lack of memory, which a smaller chunk mends."""
    try:
        return work()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"it failed with {type(error).__name__}: {first_line(error).rstrip('.')}"


def _mismatch(found: Metrics, expected: Metrics, tolerance: float) -> str | None:
    for kind, wanted in expected.items():
        own, size, gap = torch.stack([x.norm() for x in (found[kind], wanted, found[kind] - wanted)]).tolist()
        # Adam moves a weight as far for a tiny gradient as for a large one, and noise can flip its sign.
        widest = 2 * math.sqrt(tolerance) if kind in ("weights", "average") else tolerance
        if not (abs(own - size) <= tolerance * size and gap <= widest * size):
            return kind
    return None
