"""Decide when a checkpoint is due, and write it, from any number of ranks and if wanted in the background."""

import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from clipft.checkpoint.format import RunState, Stateful, is_file, write_checkpoint
from clipft.checkpoint.run_folder import RunFolder
from clipft.config.schema import CheckpointConfig
from clipft.errors import ClipftError
from clipft.parallel.strategies import Strategy
from clipft.reporting import console
from clipft.util.files import writing
from clipft.util.tensorfile import LazyTensor, in_file_order

_SLOW_DISK_BYTES_A_SECOND = 100e6

Contents = dict[str, Any]


class CheckpointManager:
    """The first rank writes. Where tensors are sharded, the others help to gather each one in its turn."""

    def __init__(
        self,
        config: CheckpointConfig,
        run: RunFolder,
        state: RunState,
        stateful: Mapping[str, Stateful],
        strategy: Strategy,
        *,
        write_base: Callable[[Path], None],
        before_saving: Callable[[], None],
        in_background: bool,
        expected_bytes: int,
    ) -> None:
        self.config, self.run, self.state, self.stateful = config, run, state, stateful
        self.group, self.is_sharded = strategy.group, strategy.is_sharded
        self.before_saving, self.in_background = before_saving, in_background
        self.seconds_to_save = expected_bytes / _SLOW_DISK_BYTES_A_SECOND  # until a save has been timed
        self._base_files = _written_by(write_base)  # their source may be a checkpoint that gets deleted
        self._saved_step, self._saved_at = state.step, time.monotonic()
        self._writer = ThreadPoolExecutor(1, "clipft-save")
        self._pending: Future[None] | None = None

    @property
    def has_unsaved_steps(self) -> bool:
        return self._saved_step != self.state.step

    def is_due(self) -> bool:
        steps, minutes = self.config.every_steps, self.config.every_minutes
        is_late = bool(minutes and time.monotonic() - self._saved_at >= 60 * minutes)
        return bool(steps and self.state.step % steps == 0) or self.group.gather(is_late)[0]

    def mark_folder_used(self) -> None:
        self.group.first(partial(self.run.note, has_trained=True))

    def save(self, best: int | None, *, may_lag: bool) -> None:
        """Returns with this step on disk and `best` marked, or with `may_lag` perhaps on their way."""
        if not self.has_unsaved_steps:
            if not may_lag:
                self._wait()
            self.group.first(partial(self._retain, best))
            return
        self._saved_step, started = self.state.step, time.monotonic()  # a full disk is not tried twice
        self.before_saving()
        contents = asdict(self.state) | {name: part.state_dict() for name, part in self.stateful.items()}
        try:
            self._wait()
        except ClipftError as error:  # the disk may have room again, and this save will tell
            console.warn(str(error).splitlines()[0])
            may_lag = False
        if may_lag and self.in_background:
            self.group.first(partial(self._write_in_background, contents, best))
        else:
            with self.group.together():
                self._write_now(contents, best)
            self.seconds_to_save = time.monotonic() - started
        self._saved_at = time.monotonic()

    def close(self) -> None:
        """Waits for the writer, which must not outlast the folder's lock."""
        self._writer.shutdown()

    def _wait(self) -> None:
        pending, self._pending = self._pending, None
        self.group.first(lambda: pending and pending.result())

    def _retain(self, best: int | None) -> None:
        retain = partial(self.run.retain, self.config.keep, best)
        if saving := self._pending:
            self._pending = self._writer.submit(lambda: saving.result() or retain())
        else:
            retain()

    def _write_in_background(self, contents: Contents, best: int | None) -> None:
        copies = {
            file: {
                name: LazyTensor.of(lazy.read().to("cpu", copy=True).view(lazy.shape))
                for name, lazy in contents[file].items()
            }
            for file in filter(is_file, contents)
        }
        self._pending = self._writer.submit(self._write, contents | copies, best)

    def _write_now(self, contents: Contents, best: int | None) -> None:
        files = {file: contents[file] for file in filter(is_file, contents)}
        unread = {(file, name): lazy for file in files for name, lazy in in_file_order(files[file])}

        def read(file: str, name: str) -> Tensor:
            return unread.pop((file, name)).read()

        tracked = {
            file: {name: replace(lazy, read=partial(read, file, name)) for name, lazy in tensors.items()}
            for file, tensors in files.items()
        }
        try:
            if self.group.is_first:
                self._write(contents | tracked, best)
        finally:
            # Even after a full disk, because the other ranks are waiting in these gathers.
            for lazy in unread.values() if self.is_sharded else ():
                lazy.read()

    def _write(self, contents: Contents, best: int | None) -> None:
        write_checkpoint(self.run.checkpoint_path(contents["step"]), contents, self._write_base)
        self.run.retain(self.config.keep, best)

    def _write_base(self, folder: Path) -> None:
        for name, content in self._base_files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)


def _written_by(write: Callable[[Path], None]) -> dict[Path, bytes]:
    with tempfile.TemporaryDirectory() as name, writing(folder := Path(name)):
        write(folder)
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
