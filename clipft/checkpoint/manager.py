"""Save checkpoints from any number of ranks, in place or behind the training."""

import copy
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor

from clipft.checkpoint.format import write_checkpoint
from clipft.checkpoint.run_folder import RunFolder
from clipft.checkpoint.state import RunState
from clipft.errors import ClipftError
from clipft.parallel.group import Group
from clipft.reporting import console
from clipft.util.tensorfile import LazyTensor, Tensors, in_file_order

Files = Mapping[str, Tensors]


class Saver:
    """The first rank writes. Where tensors are sharded, the others help to read each one in its turn."""

    def __init__(
        self, run: RunFolder, keep: int, write_base: Callable[[Path], None], group: Group, is_sharded: bool
    ) -> None:
        self.run, self.keep, self.write_base = run, keep, write_base
        self.group, self.is_sharded = group, is_sharded
        self._writer = ThreadPoolExecutor(1, "clipft-save")
        self._pending: Future[None] | None = None

    def save(self, state: RunState, files: Files, best: int | None, *, background: bool = False) -> None:
        try:
            self._wait()
        except ClipftError as error:  # the disk may be well again, and this save will tell
            console.warn(str(error).splitlines()[0])
            background = False
        if background:
            self.group.first(partial(self._start, copy.deepcopy(state), files, best))
        else:
            self.group.each(partial(self._write_together, state, files, best))

    def settle(self, best: int | None, *, may_lag: bool = False) -> None:
        """Mark the best checkpoint, once a background save has finished."""
        if not may_lag:
            self._wait()
        self.group.first(partial(self._retain, best))

    def _retain(self, best: int | None) -> None:
        if saving := self._pending:
            self._pending = self._writer.submit(lambda: saving.result() or self.run.retain(self.keep, best))
        else:
            self.run.retain(self.keep, best)

    def close(self) -> None:
        """The folder's lock must outlast the writer."""
        self._writer.shutdown()

    def _wait(self) -> None:
        pending, self._pending = self._pending, None
        self.group.first(lambda: pending and pending.result())

    def _start(self, state: RunState, files: Files, best: int | None) -> None:
        copies = {
            file: {
                name: LazyTensor.of(lazy.read().to("cpu", copy=True).view(lazy.shape))
                for name, lazy in tensors.items()
            }
            for file, tensors in files.items()
        }
        self._pending = self._writer.submit(self._write, state, copies, best)

    def _write_together(self, state: RunState, files: Files, best: int | None) -> None:
        unread = {
            (file, name): lazy for file, tensors in files.items() for name, lazy in in_file_order(tensors)
        }

        def read(file: str, name: str) -> Tensor:
            return unread.pop((file, name)).read()

        tracked = {
            file: {name: replace(lazy, read=partial(read, file, name)) for name, lazy in tensors.items()}
            for file, tensors in files.items()
        }
        try:
            if self.group.is_first:
                self._write(state, tracked, best)
        finally:
            # After a full disk too: the other ranks are waiting in these reads.
            for lazy in unread.values() if self.is_sharded else ():
                lazy.read()

    def _write(self, state: RunState, files: Files, best: int | None) -> None:
        write_checkpoint(self.run.checkpoint_path(state.step), state, files, self.write_base)
        self.run.retain(self.keep, best)
