"""Worker processes that decode images and tokenize captions.

Each is a fresh interpreter on a pair of pipes of its own. The standard pools and loky share one result
pipe, which hangs when a worker is killed in mid-write, and need helper processes and /dev/shm. Pixels come
back without a copy, in a file with no name. On Linux that lies in RAM and outside /dev/shm.
"""

import contextlib
import errno
import fcntl
import math
import mmap
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from clipft.errors import ClipftError
from clipft.util.preprocessing import Tokenize
from clipft.util.signals import STOP_SIGNALS
from clipft.util.units import MIB

_KEPT_FREE = 2  # regions that keep their pages while they wait; using one again costs no page faults
MAX_WORKERS = 16

R = TypeVar("R")

_worker_tokenizer: list[Tokenize] = []  # set once, in the tokenizer's process


@dataclass(frozen=True)
class SharedRows:
    """Rows of a shared array, as a worker fills them. The file's descriptor has the same number there."""

    file: int
    offset: int
    array: np.ndarray | None = None  # in the trainer, it keeps the region taken while a worker may write

    def __getitem__(self, span: slice) -> "SharedRows":
        assert self.array is not None
        return SharedRows(self.file, self.offset + span.start * self.array.strides[0], self.array[span])

    def __setitem__(self, row: int, values: np.ndarray) -> None:
        with _sharing():
            if os.pwrite(self.file, values.data, self.offset + row * values.nbytes) < values.nbytes:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedRows, (self.file, self.offset)


class _Region(NamedTuple):
    offset: int
    memory: mmap.mmap


class SharedMemory:
    def __init__(self) -> None:
        if hasattr(os, "memfd_create"):
            self.file = open(os.memfd_create("clipft-pixels"), "r+b", buffering=0)  # noqa: SIM115
        else:
            self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._size = 0
        self._free: list[_Region] = []

    def array(self, shape: tuple[int, ...]) -> tuple[np.ndarray, SharedRows]:
        """Of bytes. Its region is used again once nothing refers to the array, or to a view of it."""
        count = math.prod(shape)
        region = next((each for each in self._free[::-1] if len(each.memory) >= count), None)
        if region:
            self._free.remove(region)
        else:
            region = self._new_region(count)
        array = np.frombuffer(region.memory, np.uint8, count)
        weakref.finalize(array, self._release, region).atexit = False
        return (array := array.reshape(shape)), SharedRows(self.file.fileno(), region.offset, array)

    def _new_region(self, count: int) -> _Region:
        # Pages that are never written cost nothing, and sizes that are rounded up fit more often.
        offset, size = self._size, max(mmap.ALLOCATIONGRANULARITY, 1 << count.bit_length())
        with _sharing():
            self.file.truncate(offset + size)
            memory = mmap.mmap(self.file.fileno(), size, offset=offset)
        self._size += size
        return _Region(offset, memory)

    def _release(self, region: _Region) -> None:
        if len(self._free) < _KEPT_FREE:
            self._free.append(region)
            return
        with contextlib.suppress(AttributeError, OSError):  # not every system can take the pages back
            region.memory.madvise(mmap.MADV_REMOVE)
        self._free.insert(0, region)


@contextlib.contextmanager
def _sharing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ClipftError(
            f"Cannot share memory with the data workers: {error.strerror}. Use data.workers=0."
        ) from None


class WorkerPool:
    """Runs module-level functions in `size` processes, started on first use. Size 0 runs them here."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._threads = ThreadPoolExecutor(max(1, size), "clipft-data", _block_stop_signals)
        self._own = threading.local()
        self._workers: list[_Worker] = []
        self._lock = threading.Lock()
        self._closed = False
        self._shared: SharedMemory | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def array(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray | SharedRows]:
        """New bytes, and the argument through which a function fills them. Call it before any `submit`."""
        if not self.size:
            return (array := np.empty(shape, np.uint8)), array
        self._shared = self._shared or SharedMemory()
        return self._shared.array(shape)

    def submit(self, function: Callable[..., R], *arguments: Any) -> Future[R]:
        if self.size:
            return self._threads.submit(self._call, function, arguments)
        done: Future[R] = Future()
        done.set_result(function(*arguments))
        return done

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.process.kill()
        self._threads.shutdown()
        while self._workers:
            self._workers.pop().release()
        if self._shared:
            self._shared.file.close()
            self._shared = None

    def _call(self, function: Callable[..., R], arguments: tuple[Any, ...]) -> R:
        with self._lock:
            if self._closed:
                raise ClipftError("The data workers were closed.")
            if not hasattr(self._own, "worker"):
                self._own.worker = _Worker([self._shared.file.fileno()] if self._shared else [])
                self._workers.append(self._own.worker)
        return self._own.worker.call(function, arguments)


class TokenizerWorker:
    """Tokenizes in a process of its own, so that it does not hold the trainer's GIL.

    The decoding workers do not tokenize, because each would have to import the tokenizer's library.
    """

    def __init__(self, tokenize: Tokenize) -> None:
        self._pool = WorkerPool(1)
        self._started = self._pool.submit(_set_tokenizer, tokenize)

    def submit(self, captions: Sequence[str]) -> Future[np.ndarray] | None:
        """None while it imports that library, which takes longer than a short run."""
        return self._pool.submit(_tokenize, captions) if self._started.done() else None

    def close(self) -> None:
        self._pool.close()


def _set_tokenizer(tokenize: Tokenize) -> None:
    _worker_tokenizer.append(tokenize)


def _tokenize(captions: Sequence[str]) -> np.ndarray:
    return _worker_tokenizer[0](captions)


class _Worker:
    def __init__(self, files: Sequence[int]) -> None:
        search_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        single_threaded = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"}
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as worker; worker.serve()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=files,
                env=os.environ | single_threaded | {"PYTHONPATH": search_path},
            )
        except OSError as error:
            raise ClipftError(f"Cannot start a data worker: {error}. Lower data.workers.") from error
        assert self.process.stdin and self.process.stdout
        self._calls, self._replies = self.process.stdin, self.process.stdout
        if sys.platform == "linux":
            # With room for a whole reply, the worker need not wait for a trainer that holds the GIL.
            with contextlib.suppress(OSError):
                fcntl.fcntl(self._replies, fcntl.F_SETPIPE_SZ, MIB)

    def call(self, function: Callable[..., R], arguments: tuple[Any, ...]) -> R:
        try:
            pickle.dump((function, arguments), self._calls, pickle.HIGHEST_PROTOCOL)
            self._calls.flush()
            result, error = pickle.load(self._replies)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise ClipftError(_cause_of_death(self._exit_status())) from None
        if error is not None:
            raise error
        return result

    def release(self) -> None:
        self.process.wait()
        for pipe in (self._calls, self._replies):
            with contextlib.suppress(OSError):
                pipe.close()

    def _exit_status(self) -> int:
        try:
            return self.process.wait(timeout=5)
        except subprocess.TimeoutExpired:
            self.process.kill()
            return 1


def serve() -> None:
    """A worker's program: pickled calls in, pickled results out, until its pipe closes."""
    # These signals reach the whole process group; the trainer saves first, and then closes the pipe.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a decoder that prints must not write into a reply
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)
            reply: tuple[object, Exception | None]
            try:
                reply = function(*arguments), None
            except (ClipftError, MemoryError) as error:
                reply = None, error
            except Exception:
                reply = None, RuntimeError(f"A data worker failed:\n{traceback.format_exc()}")
            pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()
            del reply, arguments
    os._exit(0)  # a normal exit would try the broken pipe again


def _block_stop_signals() -> None:
    """A worker inherits this mask, which protects it until it has started and ignores these signals."""
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


def _cause_of_death(status: int) -> str:
    if status >= 0:
        return (
            f"A data worker exited with code {status}; its own message, if any, is above.\n"
            "data.workers=0 decodes without workers."
        )
    name = signal.Signals(-status).name
    if name == "SIGKILL":
        return (
            "A data worker was killed (SIGKILL), most likely by the system for lack of memory.\n"
            "Lower data.workers or data.prefetch, or shrink large images with `clipft pack max_side=…`."
        )
    return (
        f"A data worker crashed ({name}), most likely in an image decoder on a damaged file.\n"
        "Upgrade Pillow, or look for damaged files with `clipft inspect`."
    )
