"""TensorBoard and Weights & Biases. One that fails is dropped with a warning, and training goes on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from clipft.errors import ClipftError, first_line, require
from clipft.reporting import console


class TensorBoard:
    def __init__(self, folder: Path, run_id: str, step: int, config: Mapping[str, Any]) -> None:
        library = require("torch.utils.tensorboard", "tensorboard", "log.trackers=[tensorboard]")
        # Hides what a killed launch logged after its last checkpoint.
        self.writer = library.SummaryWriter(folder / "tensorboard", purge_step=step + bool(step))

    def log(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.writer.add_scalar(name, value, step)

    def close(self) -> None:
        self.writer.close()


class WeightsAndBiases:
    def __init__(self, folder: Path, run_id: str, step: int, config: Mapping[str, Any]) -> None:
        library = require("wandb", "wandb", "log.trackers=[wandb]")
        self.run = library.init(id=run_id, resume="allow", name=folder.name, dir=folder, config=dict(config))
        # Use our step as the x axis. wandb's own cannot go back, as it must after a resume.
        self.run.define_metric("*", step_metric="step")

    def log(self, step: int, values: dict[str, float]) -> None:
        self.run.log({"step": step, **values})

    def close(self) -> None:
        self.run.finish()


_TRACKERS = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}


class Trackers:
    def __init__(
        self, names: Sequence[str], folder: Path, run_id: str, step: int, config: Mapping[str, Any]
    ) -> None:
        self.open: dict[str, Any] = {}
        for name in names:
            if tracker := self._guarded(name, partial(_TRACKERS[name], folder, run_id, step, config)):
                self.open[name] = tracker

    def log(self, line: Mapping[str, Any]) -> None:
        values = {name: value for name, value in _numbers(line) if name != "step"}
        for name, tracker in list(self.open.items()):
            self._guarded(name, partial(tracker.log, line["step"], values))

    def close(self) -> None:
        for name, tracker in list(self.open.items()):
            self._guarded(name, tracker.close)

    def _guarded(self, name: str, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except Exception as error:
            self.open.pop(name, None)
            detail = error if isinstance(error, ClipftError) else first_line(error)
            console.warn(f"The {name} tracker failed, and training goes on without it: {detail}")
            return None


def _numbers(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{name}/")
        elif isinstance(value, int | float):
            yield prefix + name, value
