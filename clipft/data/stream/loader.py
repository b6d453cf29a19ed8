"""Has workers decode the sample order ahead of time: in batches, or in one pass over a set."""

import contextlib
import functools
import itertools
import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import numpy as np

from clipft.data.sample import Batch, Position, Sample, Skip
from clipft.data.stream.decode import DecodedImage, decode_pictures, work_on
from clipft.data.stream.order import Dataset, Slot, Slots
from clipft.data.stream.pool import MAX_WORKERS, TokenizerWorker, WorkerPool
from clipft.data.stream.transforms import Canvas
from clipft.errors import ClipftError, DataError
from clipft.util.hashing import draw
from clipft.util.host import available_memory, usable_cores
from clipft.util.preprocessing import LazyImages, Preprocessing
from clipft.util.units import MIB

IsCached = Callable[[int], bool]  # of an image id
Decoder = Callable[..., tuple[Any, list[Any]]]  # a `JpegDecoder`
R = TypeVar("R")
_MOST_DECODED, _MOST_DECODED_BYTES, _MOST_SCANNED = 64, 10 * MIB, 8  # for one reply of a worker
_WORKER_BYTES = 512 * MIB


@dataclass(slots=True)
class _Row:
    sample: Sample
    result: DecodedImage | str | None = None  # a string is why it is skipped


@dataclass(frozen=True)
class _Stream:
    """What all the batches of one call share."""

    dataset: Dataset
    canvas: Canvas
    is_cached: IsCached | None
    seed: int | None = None  # None in evaluation, which draws no caption
    host_augment: bool | str = False
    decoder: Decoder | None = None
    kept: dict[object, _Row] | None = None  # where the trainer keeps the pictures, so that each is read once


@dataclass(eq=False)
class _Job:
    """One rank's part of a batch while it is being decoded and tokenized."""

    slots: list[Slot]  # holding them keeps their shards in the cache
    epoch: int
    following: Position
    rows: list[_Row] = field(default_factory=list)
    new: list[int] = field(default_factory=list)  # the rows that no earlier job had
    captions: list[str] = field(default_factory=list)
    to_decode: list[int] = field(default_factory=list)
    pixels: Any = None  # of those rows, which the tasks fill in; None until the job starts
    tasks: list[Future[Any]] = field(default_factory=list)
    tokens: Future[np.ndarray] | None = None

    def cancel(self) -> None:
        for task in self.tasks:
            task.cancel()
        self.tasks, self.tokens, self.pixels = [], None, None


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
        self._kept: dict[int, DecodedImage] = {}  # by image id, for a picture's other rows and for later runs
        self._started = weakref.WeakSet[_Job]()
        self._lock = threading.Lock()  # `shed` may be called while another thread draws batches

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.close()
        if self._tokenizer:
            self._tokenizer.close()

    def batches(
        self,
        dataset: Dataset,
        *,
        batch_size: int,
        seed: int,
        start: Position,
        augment: bool | str,
        is_cached: IsCached | None = None,
        canvas: Canvas | None = None,
        decoder: Decoder | None = None,
        is_kept: bool = False,
    ) -> Generator[Batch, None, None]:
        """A picture is not decoded if it `is_cached`, or a second time if the set `is_kept`.

        Its pixels are then read only if they are asked for after all.
        """
        augment, canvas = not canvas and augment, canvas or Canvas(self.preprocessing.image, False)
        stream = _Stream(dataset, canvas, is_cached, seed, augment, decoder, {} if is_kept else None)
        return self._run(stream, dataset.shuffled(seed, start), batch_size)

    def eval_batches(
        self, dataset: Dataset, batch_size: int, is_cached: IsCached | None = None
    ) -> Generator[Batch, None, None]:
        """In stored order, under the model's evaluation transform, and with no tokens."""
        stream = _Stream(dataset, Canvas(self.preprocessing.image, False), is_cached)
        return self._run(stream, dataset.in_order(), batch_size)

    def shed(self) -> str | None:
        """Halve the prefetch, or else the workers, to free memory. The waiting batches are decoded again."""
        with self._lock:
            for job in self._started:
                job.cancel()
            if before := self.prefetch:
                self.prefetch //= 2
                return f"data.prefetch from {before} to {self.prefetch}"
            if before := self.workers:
                self.__exit__()
                self.workers, self._pool, self._tokenizer = before // 2, WorkerPool(before // 2), None
                return f"data.workers from {before} to {self.workers}"
        return None

    def _run(self, stream: _Stream, slots: Slots, batch_size: int) -> Generator[Batch, None, None]:
        from webdataset import DataPipeline  # imports torch, which opening a dataset does not need

        stages = DataPipeline(
            lambda: _global_batches(slots, batch_size),
            functools.partial(self._own_jobs, stream),
            functools.partial(self._decode_ahead, stream),
        )
        with contextlib.closing(slots), contextlib.closing(stages.iterator()) as batches:
            yield from batches

    def _own_jobs(self, stream: _Stream, batches: Iterable[tuple[list[Slot], Position]]) -> Iterator[_Job]:
        known = {} if stream.kept is None else stream.kept
        for slots, following in batches:
            each, extra = divmod(len(slots), self.world)
            first = self.rank * each + min(self.rank, extra)
            job = _Job(slots[first : first + each + (self.rank < extra)], slots[0].epoch, following)
            for number, slot in enumerate(job.slots):
                if not (row := known.get(key := (slot.part.source, slot.part.identity, slot.row))):
                    row = _Row(stream.dataset.sample(slot))
                    job.new.append(number)
                    if known is stream.kept:
                        known[key] = row
                job.rows.append(row)
                if stream.seed is not None:
                    job.captions.append(_caption(row.sample, stream.seed, slot))
            yield job

    def _decode_ahead(self, stream: _Stream, jobs: Iterator[_Job]) -> Iterator[Batch]:
        queue, errors = deque[_Job](), []

        def next_batch() -> Batch | None:
            wanted = 1 + (self.prefetch if self.workers else 0)
            try:
                queue.extend(itertools.islice(jobs, max(0, wanted - len(queue))))
            except ClipftError as error:
                errors.append(error)  # raised only after the batches before it are delivered
            with self._lock:
                for job in itertools.islice(queue, wanted):
                    if job.pixels is None:
                        self._start(stream, job)
                return self._finish(stream, queue.popleft()) if queue else None

        try:
            yield from iter(next_batch, None)
        finally:
            for job in queue:
                job.cancel()
        if errors:
            raise errors[0]

    def _start(self, stream: _Stream, job: _Job) -> None:
        for row in (job.rows[number] for number in job.new):
            image_id, row.result = row.sample.image_id, row.sample.problem
            if not row.result and stream.is_cached and stream.is_cached(image_id):
                row.result = DecodedImage(image_id)
            elif not row.result and stream.kept is not None:
                row.result = self._kept.get(image_id)
        job.to_decode = [number for number in job.new if not job.rows[number].result]
        pictures = [job.rows[number].sample.picture for number in job.to_decode]
        cropped = (job.slots[number] for number in job.to_decode if stream.host_augment)
        crops = [(slot.crop_seed(stream.seed or 0), stream.host_augment) for slot in cropped]
        share = math.ceil(len(pictures) / max(1, self.workers))
        size = max(1, min(share, _MOST_DECODED, _MOST_DECODED_BYTES // stream.canvas.spec.nbytes))
        job.pixels, out = self._pool.array((len(pictures), *stream.canvas.size, 3))
        job.tasks = [
            self._pool.submit(decode_pictures, pictures[span], stream.canvas, out[span], crops[span])
            for span in (slice(first, first + size) for first in range(0, len(pictures), size))
        ]
        job.tokens = self._tokenizer.submit(job.captions) if self._tokenizer and job.captions else None
        self._started.add(job)

    def _finish(self, stream: _Stream, job: _Job) -> Batch:
        decoded, images = [result for task in job.tasks for result in task.result()], None
        fresh = [job.rows[number] for number in job.to_decode]
        if stream.decoder:
            images, decoded = stream.decoder(decoded, job.pixels, [row.sample.picture for row in fresh])
        for row, result in zip(fresh, decoded, strict=True):
            row.result = result
            if stream.kept is not None and not isinstance(result, str):
                self._kept.setdefault(result.image_id, result)
        usable = [number for number, row in enumerate(job.rows) if isinstance(row.result, tuple)]
        skipped = [Skip.of(row.sample, row.result) for row in job.rows if isinstance(row.result, str)]
        samples = [job.rows[number].sample for number in usable]
        columns = itertools.islice(zip(*(job.rows[number].result for number in usable), strict=True), 4)
        ids, seeds, *sizes = np.array([*columns], np.int64).reshape(4, len(usable))
        if images is None:
            images = _images(stream, job, usable, ids)
        tokens, crops = np.zeros((0, self.preprocessing.context_length), np.int64), None
        if job.tokens:
            tokens = job.tokens.result()[usable]
        elif usable and job.captions:
            tokens = self.preprocessing.tokenize([job.captions[number] for number in usable])
        if usable and stream.canvas.augment:
            positions = [job.slots[number].position for number in usable]
            crops = stream.canvas.crops(np.transpose(sizes), positions, stream.seed or 0, job.epoch)
        keys = [sample.key for sample in samples]
        return Batch(images, tokens, ids, keys, skipped, job.epoch, job.following, seeds, samples, crops)


def _caption(sample: Sample, seed: int, slot: Slot) -> str:
    if len(sample.captions) < 2:
        return "".join(sample.captions)
    return sample.captions[draw(seed, "caption", slot.epoch, slot.position) % len(sample.captions)]


def _images(stream: _Stream, job: _Job, usable: list[int], ids: np.ndarray) -> np.ndarray | LazyImages:
    pixels, rows, places = job.pixels, job.rows, {number: place for place, number in enumerate(job.to_decode)}
    if not stream.is_cached and stream.kept is None:
        return pixels if len(usable) == len(pixels) else pixels[[places[number] for number in usable]]

    def read(place: int) -> np.ndarray:
        if (number := usable[place]) in places:
            return pixels[places[number]]
        sample, own = rows[number].sample, np.empty((1, *stream.canvas.size, 3), np.uint8)
        (result,) = decode_pictures([sample.picture], stream.canvas, own)
        if isinstance(result, str) or result.image_id != ids[place]:
            raise DataError(f"{sample.name} changed while it was being read. Start again.")
        return own[0]

    return LazyImages(ids, np.arange(len(usable)), read)


def _global_batches(slots: Iterable[Slot], batch_size: int) -> Iterator[tuple[list[Slot], Position]]:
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


def scan_pictures(
    dataset: Dataset, slots: Iterable[Slot], workers: int, work: Callable[[bytes], R]
) -> Iterator[tuple[Slot, Sample, R | str]]:
    """`work` takes an image file's bytes. A string in place of its result is the reason for a skip."""
    planned = ((slot, dataset.sample(slot)) for slot in slots)
    pending: deque[tuple[list[tuple[Slot, Sample]], Future[list[R | str]]]] = deque()
    with WorkerPool(workers) as pool:
        while True:
            while len(pending) <= 2 * workers and (task := list(itertools.islice(planned, _MOST_SCANNED))):
                pictures = [sample.problem or sample.picture for _, sample in task]
                pending.append((task, pool.submit(work_on, pictures, work)))
            if not pending:
                return
            task, results = pending.popleft()
            yield from ((*pair, result) for pair, result in zip(task, results.result(), strict=True))


def scan_workers(stated: int | None) -> int:
    """Workers for a pass that has the machine to itself, and decodes photographs at full size."""
    fitting = min(usable_cores(), MAX_WORKERS, available_memory() // _WORKER_BYTES)
    return (fitting if fitting > 1 else 0) if stated is None else stated
