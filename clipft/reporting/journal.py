"""`metrics.jsonl` and `skipped.jsonl`."""

import contextlib
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from clipft.reporting import console
from clipft.reporting.trackers import Trackers
from clipft.util.files import replacing

METRICS, SKIPPED = "metrics.jsonl", "skipped.jsonl"


def logged_evaluations(folder: Path) -> list[dict[str, Any]]:
    return [line for line in read_lines(folder / METRICS) if "eval" in line]


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """A line that a kill cut short is passed over."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):
                if isinstance(value := json.loads(line), dict):
                    yield value


def carry_over(source: Path, target: Path, step: int | None, *, outdates_scores: bool = False) -> None:
    """Start `target`'s logs with what `source`'s held at `step`; with None, empty."""
    for name in (METRICS, SKIPPED):
        with replacing(target / name) as temporary, temporary.open("w") as file:
            for line in read_lines(source / name) if step is not None else ():
                if outdates_scores and "eval" in line:
                    line["earlier_eval"] = line.pop("eval")
                if line.get("step", 0) <= step:
                    file.write(json.dumps(line) + "\n")


def _identity(skip: Mapping[str, Any]) -> int:
    return hash((skip.get("key"), skip.get("source"), skip.get("reason")))


class Journal:
    """Writes nothing without a folder, as on every rank but the first."""

    def __init__(
        self, folder: Path | None, trackers: Trackers | None = None, in_background: bool = False
    ) -> None:
        self.folder, self.trackers = folder, trackers
        # A mounted drive or a tracker can take longer over one line than a GPU takes over a step.
        self._writer = ThreadPoolExecutor(1, "clipft-log") if in_background else None
        self._named = set(map(_identity, read_lines(folder / SKIPPED))) if folder else set()
        self._has_failed = False

    def metrics(self, line: Mapping[str, Any]) -> None:
        finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()}
        self._write(self._append, METRICS, finite)
        if self.trackers:
            self._write(self.trackers.log, finite)

    def skips(self, skips: Iterable[Any]) -> None:
        """Each sample is named once, however many epochs meet it."""
        for skip in skips:
            line = {"key": skip.key, "source": skip.source, "reason": skip.reason, "name": skip.name}
            if (identity := _identity(line)) not in self._named:
                self._named.add(identity)
                self._write(self._append, SKIPPED, line)

    def flush(self) -> None:
        if self._writer:
            self._writer.submit(int).result()

    def close(self) -> None:
        if self._writer:
            self._writer.shutdown()

    def _write(self, write: Callable[..., None], *arguments: object) -> None:
        if self._writer:
            self._writer.submit(write, *arguments)
        else:
            write(*arguments)

    def _append(self, name: str, line: Mapping[str, Any]) -> None:
        if self.folder is None:
            return
        path = self.folder / name
        size = None
        try:
            with path.open("ab") as file:
                size = file.tell()
                file.write(json.dumps(line).encode() + b"\n")
        except OSError as error:
            if size is not None:
                with contextlib.suppress(OSError):
                    os.truncate(path, size)
            if not self._has_failed:
                console.warn(
                    f"Cannot write {path} ({error.strerror}). Training goes on, with gaps in that log."
                )
            self._has_failed = True
