"""The loader: cuts the sample order into batches, and has workers decode them ahead of time."""

import contextlib
import functools
import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from clipft.data.batch import Batch, EvalBatch, Position, Skip
from clipft.data.loading.decode import DecodedImage, decode_pictures, task_size
from clipft.data.loading.pool import TokenizerWorker, WorkerPool
from clipft.data.order.dataset import Dataset, Slot, Slots
from clipft.data.sample import Sample
from clipft.errors import ClipftError, DataError
from clipft.util.hashing import draw
from clipft.util.preprocessing import ImageSpec, LazyImages, Preprocessing

IsCached = Callable[[int], bool]  # of an image id
_NO_PIXELS = np.empty(0, np.uint8)


@dataclass
class _Job:
    """One rank's part of a batch while it is being decoded and tokenized."""

    slots: list[Slot] = field(default_factory=list)  # holding them keeps their shards in the cache
    samples: list[Sample] = field(default_factory=list)
    epoch: int = 0
    following: Position = field(default_factory=Position)
    error: ClipftError | None = None
    augment: bool | str = False  # as `data.augment`
    seed: int = 0
    captions: list[str] = field(default_factory=list)  # one for each sample, in training
    is_cached: IsCached | None = None
    to_decode: list[int] = field(default_factory=list)  # rows
    pixels: np.ndarray = field(default_factory=lambda: _NO_PIXELS)  # of those rows, which the tasks fill in
    tasks: list[Future[list[DecodedImage | str]]] | None = None
    tokens: Future[np.ndarray] | None = None

    def cancel(self) -> None:
        for task in self.tasks or ():
            task.cancel()
        self.tasks, self.tokens, self.pixels = None, None, _NO_PIXELS


class Loader:
    """What it yields depends on the seed, the position and the rank, never on `workers` or `prefetch`."""

    def __init__(
        self,
        preprocessing: Preprocessing,
        workers: int,
        prefetch: int,
        rank: int = 0,
        world: int = 1,
        *,
        tokenizer_worker: bool = False,
    ) -> None:
        self.preprocessing = preprocessing
        self.workers, self.prefetch, self.rank, self.world = workers, prefetch, rank, world
        self._pool = WorkerPool(workers)
        self._tokenizer = TokenizerWorker(preprocessing.tokenize) if tokenizer_worker else None
        self._queues: dict[int, deque[_Job]] = {}
        self._lock = threading.Lock()  # `shed` may be called while another thread draws batches

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_workers()

    def batches(
        self,
        dataset: Dataset,
        *,
        batch_size: int,
        seed: int,
        start: Position,
        augment: bool | str,
        is_cached: IsCached | None = None,
    ) -> Generator[Batch, None, None]:
        """A picture that `is_cached` is read only if its pixels are asked for after all."""

        def for_training(job: _Job) -> _Job:
            job.augment, job.seed, job.is_cached = augment, seed, is_cached
            job.captions = [
                _caption(sample, seed, slot) for slot, sample in zip(job.slots, job.samples, strict=True)
            ]
            return job

        return self._run(
            dataset, dataset.shuffled(seed, start), batch_size, for_training, self._training_batch
        )

    def eval_batches(
        self, dataset: Dataset, batch_size: int, is_cached: IsCached | None = None
    ) -> Generator[EvalBatch, None, None]:
        with_cache = functools.partial(replace, is_cached=is_cached)
        return self._run(dataset, dataset.in_order(), batch_size, with_cache, self._eval_batch)

    def shed(self) -> str | None:
        """Halve the prefetch, or else the workers, to free memory. Dropped batches are decoded again."""
        with self._lock:
            if self.prefetch:
                before, self.prefetch = self.prefetch, self.prefetch // 2
                self._cancel(keep=self.prefetch)
                return f"data.prefetch from {before} to {self.prefetch}"
            if self.workers:
                before, self.workers = self.workers, self.workers // 2
                self._cancel(keep=0)
                self._stop_workers()
                self._pool, self._tokenizer = WorkerPool(self.workers), None
                return f"data.workers from {before} to {self.workers}"
        return None

    def _stop_workers(self) -> None:
        self._pool.close()
        if self._tokenizer:
            self._tokenizer.close()

    def _cancel(self, keep: int) -> None:
        for queue in list(self._queues.values()):
            for job in list(queue)[keep:]:  # a copy, since the feeding thread may be adding to it
                job.cancel()

    def _run(
        self,
        dataset: Dataset,
        slots: Slots,
        batch_size: int,
        prepare: Callable[[_Job], _Job],
        finish: Callable[[_Job], Any],
    ) -> Generator[Any, None, None]:
        from webdataset import DataPipeline  # imports torch, which opening a dataset does not need

        stages = DataPipeline(
            lambda: slots,
            functools.partial(_global_batches, batch_size),
            functools.partial(self._own_jobs, dataset),
            functools.partial(map, prepare),
            functools.partial(self._decode_ahead, finish),
        )
        with contextlib.closing(slots), contextlib.closing(stages.iterator()) as batches:
            yield from batches

    def _own_jobs(self, dataset: Dataset, batches: Iterable[tuple[list[Slot], Position]]) -> Iterator[_Job]:
        try:
            for slots, following in batches:
                each, extra = divmod(len(slots), self.world)
                first = self.rank * each + min(self.rank, extra)
                own = slots[first : first + each + (self.rank < extra)]
                yield _Job(own, [dataset.sample(slot) for slot in own], slots[0].epoch, following)
        except ClipftError as error:
            yield _Job(error=error)  # raised only after the batches before it are delivered

    def _decode_ahead(self, finish: Callable[[_Job], Any], jobs: Iterator[_Job]) -> Iterator[Any]:
        queue: deque[_Job] = deque()
        self._queues[id(queue)] = queue

        def next_batch() -> Any:
            wanted = 1 + (self.prefetch if self.workers else 0)
            queue.extend(itertools.islice(jobs, max(0, wanted - len(queue))))
            with self._lock:
                for job in itertools.islice(queue, wanted):
                    self._start(job)
                return finish(queue.popleft()) if queue else None

        try:
            yield from iter(next_batch, None)
        finally:
            for job in self._queues.pop(id(queue)):
                job.cancel()

    def _start(self, job: _Job) -> None:
        if job.tasks is not None:
            return
        spec = self.preprocessing.image
        job.to_decode = [
            row
            for row, sample in enumerate(job.samples)
            if not (sample.problem or (job.is_cached and job.is_cached(sample.image_id)))
        ]
        pictures = [
            (job.samples[row].picture, job.slots[row].crop_seed(job.seed) if job.augment else None)
            for row in job.to_decode
        ]
        size = max(1, min(task_size(spec), math.ceil(len(pictures) / max(1, self.workers))))
        job.pixels, out = self._pool.array((len(pictures), *spec.size, 3))
        job.tasks = [
            self._pool.submit(decode_pictures, pictures[span], spec, job.augment, out[span])
            for span in (slice(first, first + size) for first in range(0, len(pictures), size))
        ]
        job.tokens = self._tokenizer.submit(job.captions) if self._tokenizer and job.captions else None

    def _training_batch(self, job: _Job) -> Batch:
        images, image_ids, seeds, kept, skipped = _collect(job, self.preprocessing.image)
        samples, captions = [job.samples[row] for row in kept], [job.captions[row] for row in kept]
        if job.tokens:
            tokens = job.tokens.result()[kept]
        elif kept:
            tokens = self.preprocessing.tokenize(captions)
        else:
            tokens = np.zeros((0, self.preprocessing.context_length), np.int64)
        keys = [sample.key for sample in samples]
        return Batch(
            images, tokens, image_ids, keys, skipped, job.epoch, job.following, seeds, samples, captions
        )

    def _eval_batch(self, job: _Job) -> EvalBatch:
        images, image_ids, _, kept, skipped = _collect(job, self.preprocessing.image)
        return EvalBatch(images, image_ids, [job.samples[row] for row in kept], skipped)


def _caption(sample: Sample, seed: int, slot: Slot) -> str:
    if len(sample.captions) < 2:
        return "".join(sample.captions)
    return sample.captions[draw(seed, "caption", slot.epoch, slot.position) % len(sample.captions)]


def _collect(job: _Job, spec: ImageSpec) -> tuple[Any, np.ndarray, np.ndarray, list[int], list[Skip]]:
    """The readable pictures, their ids, their patch seeds, their rows in the job, and the skipped samples."""
    if job.error:
        raise job.error
    results = itertools.chain.from_iterable(task.result() for task in job.tasks or ())
    decoded = dict(zip(job.to_decode, enumerate(results), strict=True))
    kept, places, numbers, skipped = [], [], [], []
    for row, sample in enumerate(job.samples):
        place, result = decoded.get(row) or (-1, sample.problem or DecodedImage(sample.image_id, 0))
        if isinstance(result, str):
            skipped.append(Skip.of(sample, result))
        else:
            kept.append(row)
            places.append(place)
            numbers.append(result)
    ids, seeds = np.array(numbers, np.int64).reshape(-1, 2).T.copy()
    pixels = job.pixels
    if not job.is_cached:
        return pixels if len(places) == len(pixels) else pixels[places], ids, seeds, kept, skipped
    readers = [
        functools.partial(_decode_now, job.samples[row], spec)
        if place < 0
        else functools.partial(pixels.__getitem__, place)
        for row, place in zip(kept, places, strict=True)
    ]
    return LazyImages(ids, readers), ids, seeds, kept, skipped


def _decode_now(sample: Sample, spec: ImageSpec) -> np.ndarray:
    pixels = np.empty((1, *spec.size, 3), np.uint8)
    (result,) = decode_pictures([(sample.picture, None)], spec, False, pixels)
    if isinstance(result, str) or result.image_id != sample.image_id:
        raise DataError(f"{sample.name} changed while it was being read. Start again.")
    return pixels[0]


def _global_batches(batch_size: int, slots: Iterable[Slot]) -> Iterator[tuple[list[Slot], Position]]:
    """Each global batch, with the position after it. No batch spans two epochs."""
    for epoch, of_epoch in itertools.groupby(slots, key=lambda slot: slot.epoch):
        batch: list[Slot] = []
        for slot in of_epoch:
            batch.append(slot)
            if slot.ends_epoch or len(batch) == batch_size:
                yield batch, Position(epoch + 1, 0) if slot.ends_epoch else Position(epoch, slot.position + 1)
                batch = []
        if batch:  # the epoch's last remote shards turned out to be empty
            yield batch, Position(epoch + 1, 0)
