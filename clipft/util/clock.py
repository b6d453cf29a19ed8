"""A clock for the time that a process has been running."""

import threading
import time
from typing import Self

_TICK, _LONGEST_WAIT = 0.25, 2.0  # seconds


class Clock:
    """It stands still while the process does, as after Ctrl-Z or under a closed lid."""

    def __init__(self, began: float) -> None:
        self._began, self._paused = began, 0.0
        self._last = time.time(), time.process_time()
        self._lock, self._is_over = threading.Lock(), threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._tick, name="clipft-clock", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()

    def spent(self) -> float:
        paused = self.paused()
        return self._last[0] - self._began - paused

    def paused(self) -> float:
        """A tick is also late while a library holds the GIL, but the process then uses the CPU."""
        with self._lock:
            before, self._last = self._last, (time.time(), time.process_time())
            if (idle := self._last[0] - before[0] - (self._last[1] - before[1])) > _LONGEST_WAIT:
                self._paused += idle
            return self._paused

    def _tick(self) -> None:
        while not self._is_over.wait(_TICK):
            self.paused()
