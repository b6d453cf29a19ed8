"""The loader: cuts the sample order into batches, and has workers decode them ahead of their turn."""

import contextlib
import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from clipft.data.batch import Batch, EvalBatch, Position, Skip
from clipft.data.dataset import Dataset, Slot, Slots
from clipft.data.decode import Decoded, decode_piece
from clipft.data.order import draw
from clipft.data.pool import WorkerPool
from clipft.data.sample import Sample
from clipft.data.sizing import piece_size
from clipft.errors import ClipftError
from clipft.preprocessing import Preprocessing


@dataclass
class _Job:
    """One rank's part of a batch, from its plan to its pixels."""

    slots: list[Slot] = field(default_factory=list)  # also keep their shards in the cache
    samples: list[Sample] = field(default_factory=list)
    crop_seeds: list[int | None] = field(default_factory=list)
    epoch: int = 0
    following: Position = field(default_factory=Position)
    error: ClipftError | None = None
    pieces: list[Future[list[Decoded | str]]] | None = None

    def drop_pixels(self) -> None:
        for piece in self.pieces or ():
            piece.cancel()
        self.pieces = None


@dataclass(frozen=True)
class _Pictures:
    images: np.ndarray
    image_ids: np.ndarray
    kept: list[tuple[int, Sample]]  # each with its position in the epoch
    skipped: list[Skip]
    epoch: int
    following: Position

    @property
    def keys(self) -> list[str]:
        return [sample.key for _, sample in self.kept]


class Loader:
    """What it yields depends on the seed, the position and the rank, never on `workers` or `prefetch`."""

    def __init__(
        self, preprocessing: Preprocessing, workers: int, prefetch: int, rank: int = 0, world: int = 1
    ) -> None:
        self.preprocessing = preprocessing
        self.workers, self.prefetch, self.rank, self.world = workers, prefetch, rank, world
        self._pool: WorkerPool | None = None
        self._queues: dict[int, deque[_Job]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def batches(
        self, dataset: Dataset, *, batch_size: int, seed: int, start: Position, augment: bool
    ) -> Generator[Batch, None, None]:
        finish = functools.partial(self._training_batch, seed)
        return self._run(
            dataset, dataset.shuffled(seed, start), batch_size, seed if augment else None, finish
        )

    def eval_batches(self, dataset: Dataset, batch_size: int) -> Generator[EvalBatch, None, None]:
        return self._run(dataset, dataset.in_order(), batch_size, None, _eval_batch)

    def shed(self) -> str | None:
        """Give up some memory. Dropped pixels are decoded again when their turn comes."""
        if self.prefetch:
            before, self.prefetch = self.prefetch, self.prefetch // 2
            self._drop_pixels(keep=self.prefetch)
            return f"data.prefetch from {before} to {self.prefetch}"
        if self.workers:
            before, self.workers = self.workers, self.workers // 2
            self.close()
            return f"data.workers from {before} to {self.workers}"
        return None

    def close(self) -> None:
        self._drop_pixels(keep=0)
        if self._pool:
            self._pool.close()
            self._pool = None

    def _run(
        self,
        dataset: Dataset,
        slots: Slots,
        batch_size: int,
        crop_seed: int | None,
        finish: Callable[[_Pictures], Any],
    ) -> Generator[Any, None, None]:
        from webdataset import DataPipeline  # imports torch, which opening a dataset does not need

        stages = DataPipeline(
            lambda: slots,
            functools.partial(_global_batches, batch_size),
            functools.partial(self._plan, dataset, crop_seed),
            self._decode_ahead,
        )
        with contextlib.closing(slots), contextlib.closing(stages.iterator()) as decoded:
            yield from map(finish, decoded)

    def _plan(
        self, dataset: Dataset, crop_seed: int | None, batches: Iterable[tuple[list[Slot], Position]]
    ) -> Iterator[_Job]:
        try:
            for slots, following in batches:
                each, extra = divmod(len(slots), self.world)
                first = self.rank * each + min(self.rank, extra)
                own = slots[first : first + each + (self.rank < extra)]
                seeds = [None if crop_seed is None else slot.crop_seed(crop_seed) for slot in own]
                yield _Job(own, [dataset.sample(slot) for slot in own], seeds, slots[0].epoch, following)
        except ClipftError as error:
            yield _Job(error=error)  # raised in its turn, after the batches before it

    def _decode_ahead(self, jobs: Iterator[_Job]) -> Iterator[_Pictures]:
        queue: deque[_Job] = deque()
        self._queues[id(queue)] = queue
        try:
            while True:
                wanted = 1 + (self.prefetch if self.workers else 0)
                while len(queue) < wanted and (job := next(jobs, None)):
                    queue.append(job)
                if not queue:
                    return
                for job in itertools.islice(queue, wanted):
                    self._start(job)
                yield self._collect(queue)
        finally:
            for job in self._queues.pop(id(queue)):
                job.drop_pixels()

    def _start(self, job: _Job) -> None:
        if job.pieces is not None:
            return
        self._pool = self._pool or WorkerPool(self.workers)
        spec = self.preprocessing.image
        pairs = zip(job.samples, job.crop_seeds, strict=True)
        pictures = [(sample.picture, seed) for sample, seed in pairs if not sample.problem]
        size = max(1, min(piece_size(spec), math.ceil(len(pictures) / max(1, self.workers))))
        job.pieces = [
            self._pool.submit(decode_piece, pictures[first : first + size], spec)
            for first in range(0, len(pictures), size)
        ]

    def _collect(self, queue: deque[_Job]) -> _Pictures:
        job = queue[0]
        if job.error:
            raise job.error
        images = np.empty((len(job.samples), *self.preprocessing.image.size, 3), np.uint8)
        results, image_ids, skipped = _drain(job.pieces or []), [], []
        kept: list[tuple[int, Sample]] = []
        for slot, sample in zip(job.slots, job.samples, strict=True):
            result = sample.problem or next(results)
            if isinstance(result, str):
                skipped.append(Skip(sample.key, sample.source, result))
                continue
            images[len(kept)] = np.frombuffer(result.pixels, np.uint8).reshape(images.shape[1:])
            image_ids.append(result.image_id)
            kept.append((slot.position, sample))
        queue.popleft()
        ids = np.array(image_ids, np.int64)
        return _Pictures(images[: len(kept)], ids, kept, skipped, job.epoch, job.following)

    def _drop_pixels(self, keep: int) -> None:
        for queue in list(self._queues.values()):
            for job in itertools.islice(queue, keep, None):
                job.drop_pixels()

    def _training_batch(self, seed: int, pictures: _Pictures) -> Batch:
        captions = [
            sample.captions[draw(seed, "caption", pictures.epoch, position) % len(sample.captions)]
            for position, sample in pictures.kept
        ]
        if captions:
            tokens = self.preprocessing.tokenize(captions)
        else:
            tokens = np.zeros((0, self.preprocessing.context_length), np.int64)
        return Batch(
            images=pictures.images,
            tokens=tokens,
            image_ids=pictures.image_ids,
            keys=pictures.keys,
            skipped=pictures.skipped,
            epoch=pictures.epoch,
            following=pictures.following,
        )


def _eval_batch(pictures: _Pictures) -> EvalBatch:
    captions = [list(sample.captions) for _, sample in pictures.kept]
    labels = [sample.label for _, sample in pictures.kept]
    return EvalBatch(pictures.images, pictures.image_ids, pictures.keys, captions, labels, pictures.skipped)


def _global_batches(batch_size: int, slots: Iterable[Slot]) -> Iterator[tuple[list[Slot], Position]]:
    """Each with the position that follows it. No batch spans two epochs."""
    for epoch, of_epoch in itertools.groupby(slots, key=lambda slot: slot.epoch):
        batch: list[Slot] = []
        for slot in of_epoch:
            batch.append(slot)
            if slot.ends_epoch or len(batch) == batch_size:
                yield batch, Position(epoch + 1, 0) if slot.ends_epoch else Position(epoch, slot.position + 1)
                batch = []
        if batch:  # the epoch's last remote shards turned out to be empty
            yield batch, Position(epoch + 1, 0)


def _drain(pieces: list[Future[list[Decoded | str]]]) -> Iterator[Decoded | str]:
    """Lets go of each piece as it is used, so that a batch is never held twice."""
    while pieces:
        yield from pieces.pop(0).result()
