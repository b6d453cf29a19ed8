"""One pass over samples, with work done on each picture in worker processes."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from clipft.data.dataset import Dataset, Slot
from clipft.data.pool import WorkerPool
from clipft.data.sample import BadSample, Picture, Sample

_PIECE_SIZE = 8

R = TypeVar("R")


def scan_pictures(
    dataset: Dataset, slots: Iterable[Slot], workers: int, work: Callable[..., R], *arguments: Any
) -> Generator[tuple[Slot, Sample, R | str], None, None]:
    """`work` takes an image file's bytes. A string in place of its result is the reason for a skip."""
    planned = ((slot, dataset.sample(slot)) for slot in slots)
    pending: deque[tuple[list[tuple[Slot, Sample]], Future[list[R | str]]]] = deque()
    with WorkerPool(workers) as pool:
        while True:
            while len(pending) <= 2 * workers and (piece := list(itertools.islice(planned, _PIECE_SIZE))):
                pictures = [sample.problem or sample.picture for _, sample in piece]
                pending.append((piece, pool.submit(_work_on, pictures, work, arguments)))
            if not pending:
                return
            piece, results = pending.popleft()
            yield from ((*pair, result) for pair, result in zip(piece, results.result(), strict=True))


def _work_on(
    pictures: Sequence[Picture | str], work: Callable[..., R], arguments: tuple[Any, ...]
) -> list[R | str]:
    results: list[R | str] = []
    for picture in pictures:
        try:
            results.append(picture if isinstance(picture, str) else work(picture.read(), *arguments))
        except BadSample as reason:
            results.append(str(reason))
    return results
