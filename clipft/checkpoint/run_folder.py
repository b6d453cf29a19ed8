"""A run folder: who may write to it, and the checkpoints that it keeps."""

import contextlib
import itertools
import os
import re
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from clipft.checkpoint.format import Checkpoint, refuse_newer
from clipft.config.yaml_files import read_yaml
from clipft.errors import ConfigError
from clipft.reporting import console
from clipft.util import files

FORMAT = 1
RUNS = Path("runs")
SUMMARY, CORRECTIONS = "summary.json", "applied-corrections.csv"
OWN_DATA = "own-data"  # what came as Python objects, and starting weights that came from another run
OWN_WEIGHTS = f"{OWN_DATA}/weights"
RECORDS = (
    "config.yaml",
    "metrics.jsonl",
    "skipped.jsonl",
    SUMMARY,
    "report.html",
    "examples.json",
    "ranks.json",
    "classifier.npz",
    "classifier.json",
    "fit.json",
    "pictures.npz",
    CORRECTIONS,
)
_OWN_NAMES = (
    *("run.json", *RECORDS, "memory.json", "memory.ran-out"),
    *("model", "checkpoints", "set-aside", "tensorboard", "wandb"),
)


def is_header(header: object) -> bool:
    """Whether this is what clipft writes to `run.json`, a name that other tools use too."""
    return isinstance(header, dict) and isinstance(header.get("format"), int) and "withheld" in header


def slurm_job() -> str | None:
    """A requeued job keeps its id."""
    return os.environ.get("SLURM_JOB_ID")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def named_after(cls, model: str) -> "RunFolder":
        """A new folder under `runs`. Making it here keeps two launches in one second apart."""
        stem = time.strftime("%Y%m%d-%H%M%S-") + re.sub(r"[^a-z0-9.]+", "-", Path(model).name.lower())
        for number in itertools.count(1):
            path = RUNS.absolute() / (stem if number == 1 else f"{stem}-{number}")
            with _writable(path), contextlib.suppress(FileExistsError):
                path.mkdir(parents=True)
                return cls(path)
        raise AssertionError

    @property
    def header(self) -> dict[str, Any]:
        header = files.read_json(self.path / "run.json")
        refuse_newer(self.path, header, FORMAT)
        return header

    @property
    def is_run(self) -> bool:
        return is_header(files.read_json(self.path / "run.json")) or bool(self.checkpoints())

    @property
    def summary(self) -> dict[str, Any]:
        return files.read_json(self.path / SUMMARY)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system releases the lock however the process ends. A folder left empty is removed."""
        lock = FileLock(self.path / ".lock")
        with _writable(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(timeout=0)
            except Timeout:
                raise ConfigError(
                    f"{self.path} is in use by a run that is still going. Wait for it, "
                    "or choose another run.dir."
                ) from None
        try:
            for folder in (self.path, self.path / "checkpoints") if self.is_run else ():
                files.remove_partials(folder)
            yield
        finally:
            with contextlib.suppress(OSError):
                if [path.name for path in self.path.iterdir()] == [".lock"]:
                    (self.path / ".lock").unlink()
                    if not self.path.samefile("."):
                        self.path.rmdir()
            lock.release()

    def refuse_if_used(self) -> None:
        """A run that never finished a step has not used its folder up."""
        if not self.is_run and (foreign := self._foreign_names()):
            raise ConfigError(
                f"{self.path} holds a {foreign[0]} that is not clipft's. Choose another run.dir."
            )
        if self.checkpoints() or (self.path / "model").exists() or self.header.get("has_trained"):
            raise ConfigError(
                f"{self.path} already holds a run, and is left as it is.\n"
                f"Continue it with `clipft resume ckpt={self.path}`, or choose another run.dir."
            )

    def _foreign_names(self) -> list[str]:
        """Of a folder that is no run yet. Only Python objects and starting weights come before `run.json`."""
        stored = {path.name for path in self.path.glob(f"{OWN_DATA}/[!.]*")}
        names = [name for name in _OWN_NAMES if os.path.lexists(self.path / name)]
        return names + [f"{OWN_DATA}/{name}" for name in sorted(stored - {"train", "val", "weights"})]

    def write_config(self, config: dict[str, Any], withheld: list[str]) -> None:
        self.note(withheld=withheld, job=slurm_job())
        with files.replacing(self.path / "config.yaml") as temporary:
            temporary.write_text(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), "utf-8")

    def read_config(self) -> tuple[Any, list[str]]:
        if not (self.path / "config.yaml").is_file():
            raise ConfigError(f"{self.path} has no checkpoint and no config.yaml.")
        return read_yaml(self.path / "config.yaml"), self.header.get("withheld", [])

    def note(self, **facts: Any) -> None:
        files.write_json(self.path / "run.json", {"format": FORMAT, "withheld": []} | self.header | facts)

    def checkpoint_path(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:08d}"

    def checkpoints(self) -> dict[int, Checkpoint]:
        """By step, the oldest first."""
        paths = (self.path / "checkpoints").glob("step-*")
        steps = sorted(int(path.name[5:]) for path in paths if re.fullmatch(r"step-[0-9]{8,}", path.name))
        return {step: Checkpoint(self.checkpoint_path(step)) for step in steps}

    def retain(self, keep: int, best: int | None) -> None:
        checkpoints = self.checkpoints()
        if best in checkpoints and best != self.header.get("best_step"):
            self.note(best_step=best)
        for step in list(checkpoints)[:-keep]:
            if step != self.header.get("best_step"):
                files.remove(checkpoints[step].path)

    def set_aside_after(self, step: int) -> None:
        """A resume from an earlier checkpoint writes these steps anew, and must not destroy them."""
        later = [checkpoint for number, checkpoint in self.checkpoints().items() if number > step]
        if not later:
            return
        shelves = (self.path / "set-aside" / str(number) for number in itertools.count(1))
        shelf = next(shelf for shelf in shelves if not shelf.exists())
        with files.writing(shelf):
            shelf.mkdir(parents=True)
            for path in (*(checkpoint.path for checkpoint in later), *self.path.glob("model")):
                path.rename(shelf / path.name)
            for path in (self.path / name for name in RECORDS if (self.path / name).exists()):
                shutil.copyfile(path, shelf / path.name)
        if self.header.get("best_step", 0) > step:
            self.note(best_step=0)
        console.warn(f"What the run held from after step {step} is kept in {shelf}.")


@contextlib.contextmanager
def _writable(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"Cannot write to {path}: {error.strerror}.\nChoose a folder that can be written: run.dir=…."
        ) from None
