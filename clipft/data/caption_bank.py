"""The training captions that `loss.extra_captions` draws from."""

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from clipft.data.loading.decode import image_id
from clipft.data.order.dataset import Dataset
from clipft.data.sample import BadSample, Sample
from clipft.errors import DataError

SAMPLES_READ = 20_000


@dataclass(frozen=True)
class CaptionBank:
    """From the first samples of the first epoch, so that no shard is downloaded for it alone."""

    captions: list[str]  # each one once
    of_copies: dict[int, list[int]]  # by image id, the captions of a picture that several samples hold
    most_negatives: int  # of one sample

    @classmethod
    def of(cls, dataset: Dataset, seed: int) -> "CaptionBank":
        digests = Counter(sample.digest for sample in _first_samples(dataset, seed))
        rows: dict[str, int] = {}
        of_copies: dict[int, list[int]] = defaultdict(list)
        most_negatives = 0
        for sample in _first_samples(dataset, seed):
            own = [rows.setdefault(caption, len(rows)) for caption in sample.captions]
            most_negatives = max(most_negatives, len(sample.negatives))
            if (
                sample.digest and digests[sample.digest] > 1
            ):  # in version 1, it covers only a part of the file
                with contextlib.suppress(BadSample):
                    of_copies[image_id(sample.picture.read())] += own
        return cls(list(rows), dict(of_copies), most_negatives)


def check_negatives(dataset: Dataset, seed: int, key: str | None) -> None:
    if key and not any(sample.negatives for sample in _first_samples(dataset, seed)):
        read = "the data" if dataset.size and dataset.size <= SAMPLES_READ else f"{SAMPLES_READ:,} samples"
        raise DataError(
            f"data.negative_key={key} finds no wrong caption in {read}.\n"
            "Name a column of a table, or a member or JSON field of shards, that holds them."
        )


def _first_samples(dataset: Dataset, seed: int) -> Iterator[Sample]:
    with contextlib.closing(dataset.first_epoch(seed)) as slots:
        for slot in itertools.islice(slots, SAMPLES_READ):
            if not (sample := dataset.sample(slot)).problem:
                yield sample
