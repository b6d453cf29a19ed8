"""Make the loader's batches ready for the step: sorted, pinned, given their negatives, and prepared."""

import contextlib
import itertools
import queue
import threading
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from clipft.checkpoint.format import RunState
from clipft.data.sample import Batch, Position, Sample, Skip, item_hashes
from clipft.data.stream.census import CaptionBank
from clipft.models.encoder import Encoder
from clipft.parallel.group import Group
from clipft.util.devices import MAX_PINNED_BATCH_BYTES, is_gpu, runtime
from clipft.util.hashing import permutation
from clipft.util.preprocessing import Crops, Preprocessing
from clipft.util.transfer import Rows, take

NO_CAPTION = -2  # an id that no caption has
_JOIN_SECONDS = 5.0  # a thread that waits for a stalled download is left behind


def ids_of(tokens: np.ndarray) -> np.ndarray:
    """Captions that the model cannot tell apart get one id. None is negative."""
    return np.array([xxhash.xxh3_64_intdigest(row.tobytes()) >> 1 for row in tokens], np.int64)


class Annotations(NamedTuple):
    """What one rank's samples say besides the captions that were drawn."""

    right: list[set[int]]  # for each sample, the ids of all its captions
    wrong: np.ndarray  # the tokens of the user's wrong captions


@dataclass(frozen=True)
class ExtraTexts:
    ids: np.ndarray  # of all ranks, in rank order
    own_tokens: np.ndarray  # this rank's part, to encode
    also_right: np.ndarray  # as `Pairs` takes it


class Negatives:
    """`count` captions are drawn from the bank for each batch. The draw is the same on every rank."""

    def __init__(self, bank: CaptionBank, count: int, inputs: Preprocessing, seed: int) -> None:
        self.bank, self.count, self.inputs, self.seed = bank, count, inputs, seed
        self.tokens = self._tokenize(bank.captions if count else [])
        self.ids = ids_of(self.tokens)

    def annotate(self, samples: Sequence[Sample], image_ids: np.ndarray) -> Annotations:
        ids = iter(ids_of(self._tokenize([text for sample in samples for text in sample.captions])).tolist())
        right = [{next(ids) for _ in sample.captions} for sample in samples]
        for own, image_id in zip(right, image_ids.tolist(), strict=True) if self.count else ():
            own.update(self.ids[self.bank.of_copies.get(image_id, [])].tolist())
        return Annotations(right, self._tokenize([text for sample in samples for text in sample.negatives]))

    def for_batch(
        self, own: Annotations, caption_ids: np.ndarray, place: tuple[int, int], group: Group
    ) -> ExtraTexts:
        parts = group.gather(own)
        drawn = permutation(len(self.ids), self.seed, "negatives", *place)[: self.count]
        tokens = np.concatenate([self.tokens[drawn], *(part.wrong for part in parts)])
        ids, rows = np.unique(ids_of(tokens), return_index=True)
        is_new = ~np.isin(ids, caption_ids)
        ids, rows = ids[is_new], rows[is_new]

        present = {*ids.tolist(), *caption_ids.tolist()}
        right = (each for part in parts for each in part.right)
        others = [
            sorted((each & present) - {own}) for each, own in zip(right, caption_ids.tolist(), strict=True)
        ]
        also_right = np.full((len(others), max(map(len, others), default=0)), -1, np.int64)
        for row, each in zip(also_right, others, strict=True):
            row[: len(each)] = each
        return ExtraTexts(ids, tokens[np.array_split(rows, group.world)[group.rank]], also_right)

    def _tokenize(self, texts: Sequence[str]) -> np.ndarray:
        return self.inputs.tokenize(texts) if texts else np.zeros((0, self.inputs.context_length), np.int64)


@dataclass(frozen=True)
class LocalBatch:
    """One rank's pairs, sorted so that equal captions fall in one chunk and are encoded once."""

    images: Rows
    crops: Crops | None
    tokens: np.ndarray
    image_ids: np.ndarray
    caption_ids: np.ndarray
    items: np.ndarray  # as `item_hashes` gives them
    caption_targets: int
    keys: list[str]
    skipped: list[Skip]
    epoch: int
    following: Position
    patch_seeds: np.ndarray
    annotations: Annotations | None

    def __len__(self) -> int:
        return len(self.tokens)


@dataclass(frozen=True)
class GlobalBatch:
    """`own` is this rank's part; the other fields cover the global batch."""

    own: LocalBatch
    image_ids: np.ndarray
    caption_ids: np.ndarray
    items: np.ndarray
    caption_targets: int
    keys: list[str]
    skipped: list[Skip]
    extra: ExtraTexts | None
    prepared: Any = None  # what the step's `Preparer` made of it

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
    captions[[row for row, sample in enumerate(batch.samples) if not sample.captions]] = NO_CAPTION
    order = np.argsort(captions, kind="stable")
    image_ids = batch.image_ids[order]
    pixels, images = batch.images, Rows(partial(take, batch.images), order)
    if is_gpu(encoder.device) and isinstance(pixels, np.ndarray) and pixels.nbytes <= MAX_PINNED_BATCH_BYTES:
        # It stays a tensor, so that torch knows to keep the pinned block until its copies have ended.
        pinned = torch.empty(pixels.shape, dtype=torch.uint8, pin_memory=True)
        np.take(pixels, order, axis=0, out=pinned.numpy(), mode="clip")  # the default mode copies twice
        images = Rows.of(pinned)
    return LocalBatch(
        images=images,
        crops=batch.crops and batch.crops.of(order),
        tokens=batch.tokens[order],
        image_ids=image_ids,
        caption_ids=captions[order],
        items=item_hashes(batch.samples)[order] if batch.samples else np.zeros(len(order), np.uint64),
        caption_targets=encoder.caption_targets(batch.tokens),
        keys=batch.keys,
        skipped=batch.skipped,
        epoch=batch.epoch,
        following=batch.following,
        patch_seeds=batch.patch_seeds[order],
        annotations=negatives.annotate([batch.samples[i] for i in order], image_ids) if negatives else None,
    )


def share(own: LocalBatch, group: Group, negatives: Negatives | None = None) -> GlobalBatch:
    told = own.image_ids, own.caption_ids, own.items, own.caption_targets, own.keys, own.skipped
    image_ids, caption_ids, items, targets, keys, skipped = zip(*group.gather(told), strict=True)
    extra, place = None, (own.following.epoch, own.following.sample)
    if negatives and own.annotations:
        extra = negatives.for_batch(own.annotations, np.concatenate(caption_ids), place, group)
    return GlobalBatch(
        own=own,
        image_ids=np.concatenate(image_ids),
        caption_ids=np.concatenate(caption_ids),
        items=np.concatenate(items),
        caption_targets=sum(targets),
        keys=[key for part in keys for key in part],
        skipped=[skip for part in skipped for skip in part],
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
    prepare: Callable[[GlobalBatch, int], Any] = lambda batch, number: None,
    first_step: int = 1,
) -> Generator[GlobalBatch, None, None]:
    """With `ahead`, a thread has the next batch ready. What one rank's loader raises, all ranks raise."""
    numbers, is_alone = itertools.count(first_step), group.world == 1

    def finish(own: LocalBatch) -> GlobalBatch:
        batch, number = share(own, group, negatives), next(numbers)
        return replace(batch, prepared=prepare(batch, number)) if batch.size else batch

    def arranged() -> Generator[Any, None, None]:
        if is_gpu(encoder.device):  # or pinning from a new thread would open a context on the first GPU
            runtime(encoder.device).set_device(encoder.device)
        with contextlib.closing(batches):
            local = map(partial(arrange, encoder=encoder, negatives=negatives), batches)
            # Several ranks talk to each other while they finish a batch, which only one thread may do.
            yield from map(finish, local) if is_alone else local

    with contextlib.closing(_one_ahead(arranged()) if ahead else arranged()) as ready:
        while True:
            with group.together():
                batch = next(ready)
            batch = batch if is_alone else finish(batch)
            if batch.skipped:  # those of data that has since been mended are no reason to stop
                with group.together():
                    on_skips(batch)
            yield batch


def _one_ahead(batches: Generator[Any, None, None]) -> Generator[Any, None, None]:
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
