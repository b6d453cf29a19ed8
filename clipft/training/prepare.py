"""All of a step's work on the host: from a batch to the arrays that the step takes."""

import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from clipft.data.holdout.copies import connected
from clipft.losses.contrastive import Pairs
from clipft.models.encoder import Chunk, Encoded, Encoder, Inputs
from clipft.models.towers import TextShape
from clipft.training.chunks import Chunker, Cut, Padding
from clipft.training.feed import NO_CAPTION, GlobalBatch, ids_of
from clipft.util.devices import is_gpu, to_device
from clipft.util.hashing import scramble
from clipft.util.transfer import Packed, Rows, take

FEATURES_AT_ONCE = 128


class Table:
    """A resident set's pixels or features, by a picture's or a caption's id. When full, it starts again."""

    def __init__(self, capacity: int, home: torch.device) -> None:
        self.capacity, self.home = capacity, home
        self._slots: dict[int, int] = {}
        self._rows: Tensor | None = None

    def rows(self, ids: list[int], make: Callable[[np.ndarray], Any]) -> Tensor:
        """`make` gets the places in `ids` of those that are not here yet."""
        if len(self._slots) + len(set(ids).difference(self._slots)) > self.capacity:
            self._slots.clear()
        if new := {each: place for place, each in enumerate(ids) if each not in self._slots}:
            made, start = to_device(make(np.array([*new.values()])), self.home), len(self._slots)
            if self._rows is None:
                self._rows = made.new_empty(self.capacity, *made.shape[1:])
            self._rows[start : start + len(made)] = made
            self._slots.update(zip(new, itertools.count(start)))
        assert self._rows is not None
        slots = np.array([self._slots[each] for each in ids])
        if not self._rows.is_cpu:
            return take(self._rows, slots)
        pinned = torch.empty(len(ids), *self._rows.shape[1:], dtype=self._rows.dtype, pin_memory=True)
        np.take(
            self._rows.numpy(), slots, axis=0, out=pinned.numpy(), mode="clip"
        )  # torch's would wake its threads
        return pinned


class MicroBatch(NamedTuple):
    inputs: Inputs
    is_filler: bool  # made up, so that this rank makes as many passes as the others
    is_extra: bool  # holds extra texts, and no pairs

    def embeddings(self, out: Encoded) -> dict[str, Tensor]:
        """The rows that count, under the names that the loss knows them by."""
        return {
            "extra" if self.is_extra else name: rows[:0] if self.is_filler else rows
            for name, rows in out.embeddings.items()
        }


class StepInputs(NamedTuple):
    chunks: tuple[MicroBatch, ...]  # the extra texts, then the pairs
    pairs: Pairs
    matches: Pairs | None  # of the pictures with each other
    caption_targets: int
    seeds: tuple[int, ...] = ()  # for each chunk's dropout


class Buffer:
    """A batch's pixels or features, at an address that a graph can hold. Padding keeps what it had."""

    def __init__(self, count: int, device: torch.device) -> None:
        self.count, self.device = count, device
        self._rows: Tensor | None = None

    def fill(self, source: Rows) -> None:
        rows = to_device(source.fetch(), self.device)
        if self._rows is None:
            self._rows = rows.new_zeros(self.count, *rows.shape[1:])
        self._rows[: len(rows)] = rows

    def read(self, index: range) -> Tensor:
        return take(self._rows, index)


@dataclass(frozen=True)
class Prepared:
    inputs: Any  # `StepInputs`, which for a GPU are `Packed`
    seeds: tuple[int, ...]  # apart, since they are no part of a shape
    chunk_size: int
    buffers: Collection[tuple[Buffer, Rows]] = ()  # to fill before the step

    def on(self, device: torch.device, data: Tensor | None = None) -> StepInputs:
        """Its arrays are views of `data`, or else of a new copy."""
        inputs = self.inputs
        if isinstance(inputs, Packed):
            inputs = inputs.viewing(to_device(inputs.data, device) if data is None else data)
        return inputs._replace(seeds=self.seeds)


@dataclass
class Preparer:
    """It touches neither the device nor the weights, so a thread can run it during the step before."""

    encoder: Encoder
    chunker: Chunker
    filler: Chunk
    padding: Padding | None = None
    tables: Mapping[str, Table] = field(default_factory=dict)  # by tower
    features: Collection[str] = ()  # the towers whose frozen layers run apart from the step
    _buffers: dict[tuple[str, int], Buffer] = field(default_factory=dict)

    def __call__(self, batch: GlobalBatch, number: int) -> Prepared:
        own, size, buffers = batch.own, self.chunker.size, list[tuple[Buffer, Rows]]()
        # Padding is copies of a real pair, whose captions then cost no tokens.
        rows = np.minimum(np.arange(self.rows(batch)), len(own) - 1)
        tokens, extra = own.tokens[rows], self._extra_texts(batch)

        def source(name: str, inputs: Any, count: int) -> Any:
            side = "image" if name == "image" else "text"
            if side == "text" and side not in self.features:
                return inputs
            found = self._kept(side, Rows.of(inputs), own.image_ids if side == "image" else ids_of(inputs))
            if not self.padding:
                return found
            buffer = self._buffers.setdefault((name, count), Buffer(count, self.encoder.device))
            buffers.append((buffer, found))
            return Rows(buffer.read, range(count), found.is_features)

        # A picture's dropped patches depend on neither its chunk nor its rank.
        seeds = scramble(own.patch_seeds.astype(np.uint64), self.chunker.seed, "patches", number)[rows]
        images, crops = source("image", own.images, len(rows)), own.crops and own.crops.of(rows)
        pairs = Chunk(images, source("text", tokens, len(rows)), seeds, crops)
        extras = Chunk(tokens=None if extra is None else source("extra", extra, len(extra)))
        cuts, shapes = self._cut(tokens, extra, size, number)
        chunks = tuple(
            self._micro_batch(extras if cut.is_extra else pairs, cut, shape)
            for cut, shape in zip(cuts, shapes, strict=True)
        )
        inputs = StepInputs(
            chunks, *self._pairs(batch, 0 if extra is None else len(extra)), batch.caption_targets
        )
        packed = Packed.of(inputs) if is_gpu(self.encoder.device) else inputs
        return Prepared(packed, tuple(cut.seed for cut in cuts), size, buffers)

    def rows(self, batch: GlobalBatch) -> int:
        return max(len(batch.own), self.padding.pairs if self.padding else 0)

    def _extra_texts(self, batch: GlobalBatch) -> np.ndarray | None:
        """This rank's, if the step has any."""
        if not (batch.extra and self.padding):
            return batch.extra.own_tokens if batch.extra and len(batch.extra.ids) else None
        tokens = batch.extra.own_tokens
        count = self.padding.extra_texts(len(tokens))
        return np.r_[tokens, batch.own.tokens[:1].repeat(count - len(tokens), axis=0)] if count else None

    def _cut(
        self, tokens: np.ndarray, extra: np.ndarray | None, size: int, number: int
    ) -> tuple[list[Cut], list[TextShape | None]]:
        """The chunks, and the shape that each one's captions are padded to."""
        padding, tower = self.padding, self.encoder.text
        parts = [
            (cut, texts[cut.span])
            for texts, is_extra in ((extra, True), (tokens, False))
            if texts is not None
            for cut in self.chunker.cut(texts, size, number, is_extra=is_extra, evenly=bool(padding))
        ]
        cuts = [cut for cut, _ in parts]
        if not padding or "text" in self.features:
            return cuts, [None] * len(cuts)
        own = [tower.shape_of(tower.distinct(texts, training=True, always=True)[0]) for _, texts in parts]
        shapes = padding.texts([(len(texts), cut.is_extra) for cut, texts in parts], own)
        limit = self.chunker.text_limit
        if size > 1 and limit and shapes[-1].load(padding.context_length) > limit:
            return self._cut(tokens, extra, size * 2 // 3, number)
        return cuts, [*shapes]

    def _micro_batch(self, whole: Chunk, cut: Cut, shape: TextShape | None) -> MicroBatch:
        filler = replace(self.filler, images=None) if cut.is_extra else self.filler
        chunk = filler if cut.is_filler else whole[cut.span]
        return MicroBatch(self.encoder.prepare(chunk, True, shape), cut.is_filler, cut.is_extra)

    def _kept(self, side: str, inputs: Rows, ids: np.ndarray) -> Rows:
        """The same samples, as their table or the frozen layers give them."""
        table, is_features = self.tables.get(side), side in self.features

        def make(places: Any) -> Any:
            index = np.asarray(inputs.index)[places]
            return self._features(side, inputs, index) if is_features else inputs.read(index)

        def look_up(places: range) -> Tensor:
            assert table
            return table.rows(take(ids, places).tolist(), lambda new: make(places.start + new))

        if not (table or is_features):
            return inputs
        return Rows(look_up if table else make, range(len(inputs)), is_features)

    @torch.no_grad()
    def _features(self, side: str, inputs: Rows, index: np.ndarray) -> Tensor:
        """[n, rows, width]. Groups are filled up to one size, because rounding follows a batch's shape."""
        encoder, size = self.encoder, min(FEATURES_AT_ONCE, self.chunker.size)
        features, parts = encoder.towers[side].features, []
        for group in np.split(index, range(size, len(index), size)):
            with encoder.precision.autocast(encoder.device):
                rows = features(inputs.read(np.resize(group, size)))
            parts.append(rows.unflatten(0, (size, -1))[: len(group)])
        return torch.cat(parts)

    def _pairs(self, batch: GlobalBatch, extra_rows: int) -> tuple[Pairs, Pairs | None]:
        extra = batch.extra.ids if batch.extra else batch.caption_ids[:0]
        count, extra_rows = (self.rows(batch), extra_rows) if self.padding else (batch.size, len(extra))
        ids, pictures = (
            np.r_[_padded(batch.caption_ids, count), _padded(extra, extra_rows)],
            _padded(batch.image_ids, count),
        )
        also_right = batch.extra.also_right if batch.extra else None
        if also_right is not None and self.padding:
            also_right = _padded(also_right, count, max(4, 1 << (also_right.shape[1] - 1).bit_length()))
        elif also_right is not None and not also_right.size:
            also_right = None
        is_real = np.arange(count) < batch.size
        masks = (ids != NO_CAPTION, is_real) if self.padding or NO_CAPTION in ids else ()
        if not batch.items.any():
            return Pairs(pictures, ids, also_right, *masks), None
        # A caption is right for every picture of its item.
        items = _padded(connected(batch.size, None, batch.items, batch.image_ids), count)
        return Pairs(items, ids, also_right, *masks), Pairs(items, items, None, is_real, is_real, pictures)


def _padded(ids: np.ndarray, *shape: int) -> np.ndarray:
    padded = np.full(shape, NO_CAPTION)
    padded[tuple(map(slice, ids.shape))] = ids
    return padded
