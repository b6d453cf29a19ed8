"""Record each step: its line in `metrics.jsonl`, the progress display, and the health checks."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from clipft.checkpoint.format import RunState
from clipft.config.schema import LogConfig
from clipft.reporting import console
from clipft.reporting.journal import Journal
from clipft.training.feed import GlobalBatch
from clipft.training.health import Health
from clipft.util.devices import is_gpu, runtime
from clipft.util.units import format_bytes, format_seconds

_STEPS_AVERAGED = 20
_LOGGED = ("loss", "caption_loss", "grad_norm", "temperature")


class PendingMetrics:
    """A step's numbers on their way to the host. Reading them waits for that step, and not for later ones."""

    def __init__(self, metrics: dict[str, Tensor]) -> None:
        device, self._names = metrics["loss"].device, list(metrics)
        values = torch.stack(list(metrics.values()))
        self._values, self._copied = values.to("cpu", non_blocking=is_gpu(device)), None
        if is_gpu(device):
            # A blocking event sleeps, where a plain one would spin on a core that the workers need.
            gpu = runtime(device)
            self._copied = gpu.current_stream(device).record_event(gpu.Event(blocking=True))

    def read(self) -> dict[str, float]:
        if self._copied is not None:
            self._copied.synchronize()
        return dict(zip(self._names, self._values.tolist(), strict=True))


class StepLog:
    """On a GPU a step is read while the next one runs, so that the device never waits for the host."""

    def __init__(
        self,
        config: LogConfig,
        state: RunState,
        journal: Journal,
        health: Health,
        read_ram: Callable[[], int],
        caching_steps: int = 0,
    ) -> None:
        """The first `caching_steps` fill the feature cache, and tell nothing of the later steps' speed."""
        self._caching_steps = caching_steps if caching_steps < state.total_steps else 0
        self.config, self.state, self.journal, self.health = config, state, journal, health
        self.read_ram = read_ram
        self._advance: Callable[..., None] = lambda *_: None
        self._pending: deque[tuple[dict[str, Any], PendingMetrics]] = deque()
        self._times: deque[float] = deque(maxlen=_STEPS_AVERAGED)
        self._speed, self._chunk_size = 0.0, state.plan["chunk_size"]
        self._stepped = time.monotonic()
        self._restart_clock()

    @contextlib.contextmanager
    def showing_progress(self) -> Iterator[None]:
        with console.progress("Training", self.state.total_steps, self.state.step) as self._advance:
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """The time in this block does not count in the speed."""
        self._read_pending()
        yield
        self._times.clear()
        self._stepped = time.monotonic()
        self._restart_clock()

    def add(self, batch: GlobalBatch, lr: float, metrics: dict[str, Tensor]) -> None:
        device = metrics["loss"].device
        line: dict[str, Any] = {"step": self.state.step, "epoch": batch.own.epoch, "lr": lr}
        line |= {"samples": batch.size, "host_bytes": self.read_ram()}
        if is_gpu(device):
            line["device_bytes"] = runtime(device).memory_reserved(device)
        if self.config.keys:
            line["keys"] = batch.keys
        if self.state.plan["chunk_size"] != self._chunk_size:
            line["chunk_size"] = self._chunk_size = self.state.plan["chunk_size"]
        self.health.remember(batch.own)
        self._pending.append((line, PendingMetrics(metrics)))
        self._read_pending(leave=1)
        # Not when it is read: before a save, two steps are read at once.
        self._stepped = time.monotonic()
        self._read_pending(leave=is_gpu(device))

    def flush(self) -> None:
        self._read_pending()
        self.journal.flush()

    def _read_pending(self, leave: int = 0) -> None:
        while len(self._pending) > leave:
            line, pending = self._pending.popleft()
            self._record(line, pending.read())

    def _restart_clock(self) -> None:
        self._since, self._samples, self._host_bytes = self._stepped, 0, 0

    def _record(self, line: dict[str, Any], metrics: dict[str, float]) -> None:
        now, step = self._stepped, line["step"]
        self._samples += line["samples"]
        self._host_bytes = max(self._host_bytes, line["host_bytes"])
        self._speed = self._samples / max(now - self._since, 1e-9)
        if step == self._caching_steps:
            self._times.clear()
        self._times.append(now)
        if step % self.config.every_steps == 0 or step == self.state.total_steps or "chunk_size" in line:
            shown: dict[str, float] = {name: metrics[name] for name in _LOGGED if name in metrics}
            shown |= {"samples_per_second": self._speed, "host_bytes": self._host_bytes}
            self.journal.metrics(line | shown | ({"update_skipped": True} if metrics["skipped"] else {}))
            self._restart_clock()
        self._advance(1, self._detail(line, metrics["loss"]), self.state.total_steps)
        self.health.observe(step, line["samples"], metrics)

    def _detail(self, line: dict[str, Any], loss: float) -> str:
        words = [f"loss {loss:.3f}", f"{self._speed:.1f} samples/s"]
        if len(self._times) > 1:
            each = (self._times[-1] - self._times[0]) / (len(self._times) - 1)
            if (caching := self._caching_steps - line["step"]) > 0:
                words.append(f"{format_seconds(each * caching)} left of the first epoch; the rest are cached")
            else:
                words.append(f"{format_seconds(each * (self.state.total_steps - line['step']))} left")
        words.append(f"RAM {format_bytes(line['host_bytes'])}")
        if "device_bytes" in line:
            words.append(f"GPU {format_bytes(line['device_bytes'])}")
        return "  ".join(words)
