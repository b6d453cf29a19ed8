"""The texts that a batch is contrasted with beyond its own captions, and which of all the texts are right."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash

from clipft.data.sample import Sample
from clipft.data.stream.census import CaptionBank
from clipft.parallel.group import Group
from clipft.util.hashing import permutation
from clipft.util.preprocessing import Preprocessing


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
