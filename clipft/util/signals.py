"""The signals that stop a run only set a flag, which the loop reads between steps."""

import signal
import threading
import time
from typing import Any, Self

# Ctrl-C, `kill`, a closed terminal, and the warnings that schedulers send before a time limit.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# `timeout` and torchrun deliver one signal twice; a person who insists comes later.
_INSISTENT_AFTER_SECONDS = 2.0


class StopSignals:
    def __init__(self) -> None:
        self.received: int | None = None
        self._first_at = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # `nohup`
                    self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _handle(self, number: int, _frame: object) -> None:
        if self.received is None:
            self.received, self._first_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._first_at > _INSISTENT_AFTER_SECONDS:
            raise KeyboardInterrupt
