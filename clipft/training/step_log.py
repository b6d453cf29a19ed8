"""Record each step: its line in `metrics.jsonl`, the progress display, and the health checks."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from clipft.config.schema import LogConfig
from clipft.reporting.journal import Journal
from clipft.training.feed import SharedBatch
from clipft.training.health import Health
from clipft.training.learner import Outcome
from clipft.util.devices import is_gpu, runtime
from clipft.util.units import format_bytes, format_seconds

_STEPS_AVERAGED = 20


@dataclass
class StepLog:
    """On CUDA a step is read while the next one runs, so that the device never waits for the host."""

    config: LogConfig
    total_steps: int
    journal: Journal
    health: Health
    device: torch.device
    advance: Callable[..., None] = lambda n=1, detail="": None
    notes: dict[str, Any] = field(default_factory=dict)  # for the next line, which they force

    def __post_init__(self) -> None:
        self._pending: deque[tuple[dict[str, Any], Outcome]] = deque()
        self._times: deque[float] = deque(maxlen=_STEPS_AVERAGED)
        self._speed = 0.0
        self.restart_clock()

    def restart_clock(self) -> None:
        self._since, self._samples, self._host_bytes = time.monotonic(), 0, 0

    def add(self, step: int, lr: float, batch: SharedBatch, outcome: Outcome, host_bytes: int) -> None:
        line: dict[str, Any] = {
            "step": step,
            "epoch": batch.own.epoch,
            "lr": lr,
            "samples": batch.size,
            "host_bytes": host_bytes,
        }
        if is_gpu(self.device):
            line["device_bytes"] = runtime(self.device).memory_reserved(self.device)
        if self.config.keys:
            line["keys"] = batch.keys
        self._pending.append((line | {"notes": self.notes}, outcome))
        self.notes = {}
        self.flush(leave=outcome.is_queued)

    def flush(self, leave: int = 0) -> None:
        while len(self._pending) > leave:
            line, outcome = self._pending.popleft()
            self._record(line, outcome.read())

    def _record(self, line: dict[str, Any], metrics: dict[str, float]) -> None:
        now, step, notes = time.monotonic(), line["step"], line.pop("notes")
        self._samples += line["samples"]
        self._host_bytes = max(self._host_bytes, line["host_bytes"])
        self._speed = self._samples / max(now - self._since, 1e-9)
        self._times.append(now)
        if step % self.config.every_steps == 0 or step == self.total_steps or notes:
            shown: dict[str, float] = {
                name: metrics[name]
                for name in ("loss", "caption_loss", "grad_norm", "temperature")
                if name in metrics
            }
            shown |= {"samples_per_second": self._speed, "host_bytes": self._host_bytes}
            self.journal.metrics(
                line | shown | notes | ({"update_skipped": True} if metrics["skipped"] else {})
            )
            self.restart_clock()
        self.advance(1, self._detail(line, metrics["loss"]))
        self.health.observe(step, line["samples"], metrics)

    def _detail(self, line: dict[str, Any], loss: float) -> str:
        words = [f"loss {loss:.3f}", f"{self._speed:.1f} samples/s"]
        if len(self._times) > 1:
            each = (self._times[-1] - self._times[0]) / (len(self._times) - 1)
            words.append(f"{format_seconds(each * (self.total_steps - line['step']))} left")
        words.append(f"RAM {format_bytes(line['host_bytes'])}")
        if "device_bytes" in line:
            words.append(f"GPU {format_bytes(line['device_bytes'])}")
        return "  ".join(words)
