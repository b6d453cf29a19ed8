"""One pass over samples, with work done on each picture in worker processes."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from clipft.config.schema import DataConfig
from clipft.data.sample import BadSample, Picture, Sample
from clipft.data.stream.order import Dataset, Slot
from clipft.data.stream.pool import MAX_WORKERS, WorkerPool
from clipft.util.host import available_memory, usable_cores
from clipft.util.units import MIB

_TASK_SIZE = 8
_WORKER_BYTES = 512 * MIB

R = TypeVar("R")


def scan_pictures(
    dataset: Dataset, slots: Iterable[Slot], workers: int, work: Callable[..., R], *arguments: Any
) -> Generator[tuple[Slot, Sample, R | str], None, None]:
    """`work` takes an image file's bytes. A string in place of its result is the reason for a skip."""
    planned = ((slot, dataset.sample(slot)) for slot in slots)
    pending: deque[tuple[list[tuple[Slot, Sample]], Future[list[R | str]]]] = deque()
    with WorkerPool(workers) as pool:
        while True:
            while len(pending) <= 2 * workers and (task := list(itertools.islice(planned, _TASK_SIZE))):
                pictures = [sample.problem or sample.picture for _, sample in task]
                pending.append((task, pool.submit(_work_on, pictures, work, arguments)))
            if not pending:
                return
            task, results = pending.popleft()
            yield from ((*pair, result) for pair, result in zip(task, results.result(), strict=True))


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


def scan_workers(data: DataConfig) -> int:
    """Workers for a pass that has the machine to itself, and decodes photographs at full size."""
    if data.workers is not None:
        return data.workers
    fitting = min(usable_cores(), MAX_WORKERS, available_memory() // _WORKER_BYTES)
    return fitting if fitting > 1 else 0
