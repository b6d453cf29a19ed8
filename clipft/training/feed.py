"""Make the loader's batches ready for the step: sorted, in pinned memory, and described to every rank."""

import contextlib
import queue
import threading
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from clipft.checkpoint.state import RunState
from clipft.data.batch import Batch, Position, Skip
from clipft.models.encoder import Chunk, Encoder
from clipft.models.towers import Images
from clipft.parallel.group import Group
from clipft.training.negatives import Annotations, ExtraTexts, Negatives, ids_of
from clipft.util.devices import MAX_PINNED_BATCH_BYTES, is_gpu, runtime

_JOIN_SECONDS = 5.0  # a thread that waits for a stalled download is left behind


@dataclass(frozen=True)
class LocalBatch:
    """One rank's pairs, sorted so that equal captions fall in one chunk and are encoded once."""

    images: Images
    image_rows: np.ndarray | None  # where `images` are still in the loader's order
    tokens: np.ndarray
    image_ids: np.ndarray
    caption_ids: np.ndarray
    caption_targets: int
    keys: list[str]
    skipped: list[Skip]
    epoch: int
    following: Position
    patch_seeds: np.ndarray
    pairs: list[tuple[str, str]]  # each row's key and caption
    annotations: Annotations | None

    def __len__(self) -> int:
        return len(self.tokens)

    def chunk(self, rows: slice, seeds: np.ndarray | None = None) -> Chunk:
        images = self.images[rows if self.image_rows is None else self.image_rows[rows]]
        return Chunk(images, self.tokens[rows], None if seeds is None else seeds[rows])


@dataclass(frozen=True)
class GlobalBatch:
    """`own` is this rank's part; the other fields cover the global batch."""

    own: LocalBatch
    image_ids: np.ndarray
    caption_ids: np.ndarray
    caption_targets: int
    keys: list[str]
    skipped: list[Skip]
    pairs: list[tuple[str, str]]
    extra: ExtraTexts | None

    @property
    def size(self) -> int:
        return len(self.keys)

    def count_in(self, state: RunState) -> None:
        """Move the run past this batch."""
        state.step += 1
        state.epoch, state.sample = self.own.following.epoch, self.own.following.sample
        state.seen += self.size + len(self.skipped)
        state.skipped += len(self.skipped)


def arrange(batch: Batch, encoder: Encoder, negatives: Negatives | None = None) -> LocalBatch:
    captions = ids_of(batch.tokens)
    order = np.argsort(captions, kind="stable")
    image_ids = batch.image_ids[order]
    images: Images = batch.images
    if is_gpu(encoder.device) and isinstance(images, np.ndarray) and images.nbytes <= MAX_PINNED_BATCH_BYTES:
        # It stays a tensor, so that torch knows to keep the pinned block until its copies have ended.
        pinned = torch.empty(images.shape, dtype=torch.uint8, pin_memory=True)
        np.take(images, order, axis=0, out=pinned.numpy(), mode="clip")  # the default mode copies twice
        images = pinned
    return LocalBatch(
        images=images,
        image_rows=order if images is batch.images else None,
        tokens=batch.tokens[order],
        image_ids=image_ids,
        caption_ids=captions[order],
        caption_targets=encoder.caption_targets(batch.tokens),
        keys=batch.keys,
        skipped=batch.skipped,
        epoch=batch.epoch,
        following=batch.following,
        patch_seeds=batch.patch_seeds[order],
        pairs=[(batch.keys[row], batch.captions[row]) for row in order] if batch.captions else [],
        annotations=negatives.annotate([batch.samples[i] for i in order], image_ids) if negatives else None,
    )


def share(own: LocalBatch, group: Group, negatives: Negatives | None = None) -> GlobalBatch:
    told = own.image_ids, own.caption_ids, own.caption_targets, own.keys, own.skipped, own.pairs
    image_ids, caption_ids, targets, keys, skipped, pairs = zip(*group.gather(told), strict=True)
    extra, place = None, (own.following.epoch, own.following.sample)
    if negatives and own.annotations:
        extra = negatives.for_batch(own.annotations, np.concatenate(caption_ids), place, group)
    return GlobalBatch(
        own=own,
        image_ids=np.concatenate(image_ids),
        caption_ids=np.concatenate(caption_ids),
        caption_targets=sum(targets),
        keys=[key for part in keys for key in part],
        skipped=[skip for part in skipped for skip in part],
        pairs=[pair for part in pairs for pair in part],
        extra=extra,
    )


def feed(
    batches: Generator[Batch, None, None],
    encoder: Encoder,
    group: Group,
    on_skips: Callable[[GlobalBatch], None],
    *,
    ahead: bool,
    negatives: Negatives | None = None,
) -> Generator[GlobalBatch, None, None]:
    """With `ahead`, a thread has the next batch ready. What one rank's loader raises, all ranks raise."""

    def arranged() -> Generator[LocalBatch, None, None]:
        if is_gpu(encoder.device):  # or pinning from a new thread would open a context on the first GPU
            runtime(encoder.device).set_device(encoder.device)
        with contextlib.closing(batches):
            yield from map(partial(arrange, encoder=encoder, negatives=negatives), batches)

    with contextlib.closing(_one_ahead(arranged()) if ahead else arranged()) as local:
        while True:
            with group.together():
                own = next(local)
            batch = share(own, group, negatives)
            if batch.skipped:  # those of data that has since been mended are no reason to stop
                with group.together():
                    on_skips(batch)
            yield batch


def _one_ahead(batches: Generator[LocalBatch, None, None]) -> Generator[LocalBatch, None, None]:
    wanted, ready = queue.SimpleQueue[bool](), queue.SimpleQueue[Any]()

    def serve() -> None:
        with contextlib.closing(batches):
            try:
                ready.put(next(batches))
                while wanted.get():
                    ready.put(next(batches))
            except BaseException as error:
                ready.put(error)

    thread = threading.Thread(target=serve, name="clipft-feed", daemon=True)
    thread.start()
    try:
        while not isinstance(batch := ready.get(), BaseException):
            wanted.put(True)
            yield batch
        raise batch
    finally:
        wanted.put(False)
        thread.join(_JOIN_SECONDS)
