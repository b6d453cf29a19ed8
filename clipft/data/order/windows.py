"""A few parts that are shuffled together, and fetching the next few while these are read."""

import threading
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from clipft.data.storage.part import Demand, Part


@dataclass(frozen=True)
class Window:
    parts: Sequence[Part]
    epoch: int
    number: int
    ends_epoch: bool

    def recall_count(self) -> int | None:
        total = 0
        for part in self.parts:
            if (count := part.recall_count()) is None:
                return None
            total += count
        return total


def opened_ahead(windows: Iterable[Window]) -> Generator[tuple[Window, list[Part]], None, None]:
    """Each window with its parts opened. A failed fetch is raised when its window's turn comes."""
    cancelled = threading.Event()
    openings = (_Opening(window, Demand(cancelled=cancelled)) for window in windows)
    try:
        opening = next(openings, None)
        while opening:
            window, parts = opening.window, opening.wait()
            opening = next(openings, None)
            yield window, parts
            del parts  # lets the cache evict them
    finally:
        cancelled.set()


class _Opening:
    def __init__(self, window: Window, demand: Demand) -> None:
        self.window, self.demand = window, demand
        self.fetches = {number: self._start(part) for number, part in enumerate(window.parts) if part.staged}

    def wait(self) -> list[Part]:
        self.demand.needed.set()
        parts = list(self.window.parts)
        for number, fetch in self.fetches.items():
            parts[number] = fetch.result()
        return parts

    def _start(self, part: Part) -> Future[Part]:
        future: Future[Part] = Future()

        def fetch() -> None:
            try:
                future.set_result(part.open(self.demand))
            except Exception as error:
                future.set_exception(error)

        # A daemon, so that a stalled download never holds up the exit.
        threading.Thread(target=fetch, name="clipft-fetch", daemon=True).start()
        return future
