"""Has workers decode the sample order ahead of time: in batches, or in one pass over a set."""

import contextlib
import functools
import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import numpy as np

from clipft.config.schema import DataConfig
from clipft.data.sample import BadSample, Batch, EvalBatch, Picture, Position, Sample, Skip
from clipft.data.stream.decode import DecodedImage, decode_pictures, task_size
from clipft.data.stream.order import Dataset, Slot, Slots
from clipft.data.stream.pool import MAX_WORKERS, TokenizerWorker, WorkerPool
from clipft.data.stream.transforms import Canvas, HostCrop
from clipft.errors import ClipftError, DataError
from clipft.util.hashing import draw
from clipft.util.host import available_memory, usable_cores
from clipft.util.preprocessing import ImageSpec, LazyImages, Preprocessing
from clipft.util.units import MIB

if TYPE_CHECKING:
    from clipft.data.stream.nvjpeg import JpegDecoder

IsCached = Callable[[int], bool]  # of an image id
Decoded = DecodedImage | str  # the last is why it is skipped
_NO_PIXELS = np.empty(0, np.uint8)
_TASK_SIZE = 8
_WORKER_BYTES = 512 * MIB

R = TypeVar("R")


class _Delivered:
    """What is known of the samples whose pictures the trainer keeps, so that each is read only once."""

    def __init__(self, pictures: dict[int, Decoded]) -> None:
        self.samples: dict[tuple[str, str, int], Sample] = {}
        self.results: dict[int, Decoded] = {}  # by the `id` of one of those samples
        self.pictures = pictures  # by image id, for the picture's other rows and for later runs

    def read(self, dataset: Dataset, slots: list[Slot]) -> tuple[list[Sample], list[int]]:
        """The samples, and the rows of those that are new."""
        samples, new = [], []
        for row, slot in enumerate(slots):
            key = slot.part.source, slot.part.identity, slot.row
            if (sample := self.samples.get(key)) is None:
                sample = self.samples[key] = dataset.sample(slot)
                new.append(row)
            samples.append(sample)
        return samples, new

    def complete(self, samples: list[Sample], fresh: dict[int, Decoded]) -> list[Decoded]:
        for row, result in fresh.items():
            self.results[id(samples[row])] = result
            if not isinstance(result, str):
                self.pictures.setdefault(result.image_id, result)
        return [self.results[id(sample)] for sample in samples]


@dataclass
class _Job:
    """One rank's part of a batch while it is being decoded and tokenized."""

    slots: list[Slot] = field(default_factory=list)  # holding them keeps their shards in the cache
    samples: list[Sample] = field(default_factory=list)
    new: Sequence[int] = ()  # the rows that no earlier job had
    epoch: int = 0
    following: Position = field(default_factory=Position)
    error: ClipftError | None = None
    augment: bool | str = False  # as `data.augment`
    seed: int = 0
    is_training: bool = False
    captions: list[str] = field(default_factory=list)  # one for each sample, in training
    is_cached: IsCached | None = None
    canvas: Canvas | None = None
    decoder: "JpegDecoder | None" = None
    delivered: _Delivered | None = None
    known: dict[int, Decoded] = field(default_factory=dict)  # of the new rows that need no decoding
    to_decode: list[int] = field(default_factory=list)  # the other new rows
    pixels: np.ndarray = field(default_factory=lambda: _NO_PIXELS)  # of those rows, which the tasks fill in
    tasks: list[Future[Any]] | None = None
    tokens: Future[np.ndarray] | None = None

    def cancel(self) -> None:
        for task in self.tasks or ():
            task.cancel()
        self.tasks, self.tokens, self.pixels = None, None, _NO_PIXELS

    def without_decoding(self, sample: Sample) -> Decoded | None:
        if self.is_cached and not sample.problem and self.is_cached(sample.image_id):
            return DecodedImage(sample.image_id)
        return sample.problem or (self.delivered.pictures.get(sample.image_id) if self.delivered else None)


class _Collected(NamedTuple):
    images: Any
    numbers: np.ndarray  # a row for each number of a result, from the image id on
    kept: list[int]  # the readable pictures' rows in the job
    skipped: list[Skip]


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
        self._kept: dict[int, Decoded] = {}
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
        canvas: Canvas | None = None,
        decoder: "JpegDecoder | None" = None,
        is_kept: bool = False,
    ) -> Generator[Batch, None, None]:
        """A picture is not decoded if it `is_cached`, or a second time if the set `is_kept`.

        Its pixels are then read only if they are asked for after all.
        """
        like = _Job(augment=augment, seed=seed, is_training=True, is_cached=is_cached, canvas=canvas)
        like.decoder, like.delivered = decoder, _Delivered(self._kept) if is_kept else None
        return self._run(dataset, dataset.shuffled(seed, start), batch_size, like)

    def eval_batches(
        self, dataset: Dataset, batch_size: int, is_cached: IsCached | None = None
    ) -> Generator[EvalBatch, None, None]:
        return self._run(dataset, dataset.in_order(), batch_size, _Job(is_cached=is_cached))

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

    def _run(self, dataset: Dataset, slots: Slots, batch_size: int, like: _Job) -> Generator[Any, None, None]:
        """`like` has what all the jobs share."""
        from webdataset import DataPipeline  # imports torch, which opening a dataset does not need

        stages = DataPipeline(
            lambda: slots,
            functools.partial(_global_batches, batch_size),
            functools.partial(self._own_jobs, dataset, like),
            functools.partial(
                self._decode_ahead, self._training_batch if like.is_training else self._eval_batch
            ),
        )
        with contextlib.closing(slots), contextlib.closing(stages.iterator()) as batches:
            yield from batches

    def _own_jobs(
        self, dataset: Dataset, like: _Job, batches: Iterable[tuple[list[Slot], Position]]
    ) -> Iterator[_Job]:
        try:
            for slots, following in batches:
                each, extra = divmod(len(slots), self.world)
                first = self.rank * each + min(self.rank, extra)
                own = slots[first : first + each + (self.rank < extra)]
                samples, new = (like.delivered.read if like.delivered else _read)(dataset, own)
                job = replace(
                    like, slots=own, samples=samples, new=new, epoch=slots[0].epoch, following=following
                )
                if job.is_training:
                    job.captions = [
                        _caption(sample, job.seed, slot) for slot, sample in zip(own, samples, strict=True)
                    ]
                yield job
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
        job.known = {row: known for row in job.new if (known := job.without_decoding(job.samples[row]))}
        job.to_decode = [row for row in job.new if row not in job.known]
        pictures, canvas = (
            [job.samples[row].picture for row in job.to_decode],
            job.canvas or Canvas(spec, False),
        )
        cropped = job.to_decode if job.augment and not job.canvas else ()
        crops = [HostCrop(job.augment, job.slots[row].crop_seed(job.seed)) for row in cropped]
        size = max(1, min(task_size(spec), math.ceil(len(pictures) / max(1, self.workers))))
        job.pixels, out = self._pool.array((len(pictures), *canvas.size, 3))
        job.tasks = [
            self._pool.submit(decode_pictures, pictures[span], canvas, out[span], crops[span])
            for span in (slice(first, first + size) for first in range(0, len(pictures), size))
        ]
        job.tokens = self._tokenizer.submit(job.captions) if self._tokenizer and job.captions else None

    def _training_batch(self, job: _Job) -> Batch:
        images, numbers, kept, skipped = _collect(job, self.preprocessing.image)
        samples, captions = [job.samples[row] for row in kept], [job.captions[row] for row in kept]
        if job.tokens:
            tokens = job.tokens.result()[kept]
        elif kept:
            tokens = self.preprocessing.tokenize(captions)
        else:
            tokens = np.zeros((0, self.preprocessing.context_length), np.int64)
        keys, crops = [sample.key for sample in samples], None
        if job.canvas and job.augment and kept:
            positions = [job.slots[row].position for row in kept]
            crops = job.canvas.crops(numbers[2:].T, positions, job.seed, job.epoch)
        (ids, seeds), place = numbers[:2], (job.epoch, job.following)
        return Batch(images, tokens, ids, keys, skipped, *place, seeds, samples, crops)

    def _eval_batch(self, job: _Job) -> EvalBatch:
        images, numbers, kept, skipped = _collect(job, self.preprocessing.image)
        return EvalBatch(images, numbers[0], [job.samples[row] for row in kept], skipped)


def _read(dataset: Dataset, slots: list[Slot]) -> tuple[list[Sample], range]:
    return list(map(dataset.sample, slots)), range(len(slots))


def _caption(sample: Sample, seed: int, slot: Slot) -> str:
    if len(sample.captions) < 2:
        return "".join(sample.captions)
    return sample.captions[draw(seed, "caption", slot.epoch, slot.position) % len(sample.captions)]


def _collect(job: _Job, spec: ImageSpec) -> _Collected:
    if job.error:
        raise job.error
    decoded = list(itertools.chain.from_iterable(task.result() for task in job.tasks or ()))
    on_device = None
    if job.decoder:
        on_device, decoded = job.decoder(
            decoded, job.pixels, [job.samples[row].picture for row in job.to_decode]
        )
    fresh = job.known | dict(zip(job.to_decode, decoded, strict=True))
    results = job.delivered.complete(job.samples, fresh) if job.delivered else [fresh[row] for row in job.new]
    kept = [row for row, result in enumerate(results) if isinstance(result, tuple)]
    skipped = [Skip.of(job.samples[row], why) for row, why in enumerate(results) if isinstance(why, str)]
    columns = zip(*(results[row] for row in kept), strict=False) if kept else [(), ()]
    numbers = np.array([*itertools.islice(columns, 4 if job.canvas and job.augment else 2)], np.int64)
    pixels, places = job.pixels, {row: place for place, row in enumerate(job.to_decode)}
    if on_device is not None:
        return _Collected(on_device, numbers, kept, skipped)
    if not (job.is_cached or job.delivered):
        images = pixels if len(kept) == len(pixels) else pixels[[places[row] for row in kept]]
        return _Collected(images, numbers, kept, skipped)
    samples, canvas = job.samples, job.canvas or Canvas(spec, augment=False)

    def read(place: int) -> np.ndarray:
        if (row := kept[place]) in places:
            return pixels[places[row]]
        return _decode_now(samples[row], numbers[0, place], canvas)

    return _Collected(LazyImages(numbers[0], np.arange(len(kept)), read), numbers, kept, skipped)


def _decode_now(sample: Sample, image_id: int, canvas: Canvas) -> np.ndarray:
    pixels = np.empty((1, *canvas.size, 3), np.uint8)
    (result,) = decode_pictures([sample.picture], canvas, pixels)
    if isinstance(result, str) or result.image_id != image_id:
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
