"""Worker processes that decode images and tokenize captions.

Each is a fresh interpreter on a pair of pipes of its own. The standard pools and loky share one result
pipe, which hangs when a worker is killed in mid-write, and need helper processes and /dev/shm.
"""

import contextlib
import fcntl
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

import numpy as np

from clipft.data.stream.shared import SharedMemory, SharedRows
from clipft.errors import ClipftError
from clipft.util.preprocessing import Tokenize
from clipft.util.signals import STOP_SIGNALS
from clipft.util.units import MIB

MAX_WORKERS = 16

R = TypeVar("R")

_worker_tokenizer: list[Tokenize] = []  # set once, in the tokenizer's process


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
