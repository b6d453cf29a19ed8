"""What is known of a run's data before its first step. The memory plan only reads it."""

import contextlib
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from clipft.config.schema import OFF, Config
from clipft.data.sample import BadSample, Sample
from clipft.data.stream.order import Dataset, item_sizes
from clipft.errors import ConfigError, DataError
from clipft.reporting import console
from clipft.util.preprocessing import Preprocessing

SAMPLES_READ = 20_000
_MOST_TOKENIZED, _AT_ONCE, _COUNTED, _FILES_READ = 1_000_000, 512, 256, 16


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
            if sample.digest and digests[sample.digest] > 1:
                of_copies[sample.image_id] += own
        rows |= dict.fromkeys(_class_prompts(dataset), 0)
        return cls(list(rows), dict(of_copies), most_negatives)


@dataclass(frozen=True)
class Census:
    train: Dataset
    val: Dataset | None
    general: Dataset | None
    inputs: Preprocessing
    captions: Sequence[str]  # typical ones
    bank: CaptionBank | None  # only where a batch needs more than its own pairs

    @classmethod
    def of(
        cls,
        config: Config,
        train: Dataset,
        val: Dataset | None,
        general: Dataset | None,
        inputs: Preprocessing,
    ) -> "Census":
        bank = CaptionBank.of(train, config.seed) if needs_bank(config, train) else None
        return cls(train, val, general, inputs, train.sample_captions(_AT_ONCE), bank)

    @functools.cached_property
    def used_tokens(self) -> np.ndarray | None:
        return used_tokens(self.train, self.inputs)

    @functools.cached_property
    def texts_per_sample(self) -> float:
        some = [len(each.captions) + len(each.negatives) for each in self.train.typical_samples(_COUNTED)]
        return sum(some) / max(1, len(some))

    @functools.cached_property
    def file_bytes(self) -> int:
        """Of a typical picture."""
        sizes = []
        for sample in self.train.typical_samples(_FILES_READ):
            with contextlib.suppress(BadSample):
                sizes += [] if sample.problem else [len(sample.picture.read())]
        return sum(sizes) // max(1, len(sizes))


def needs_bank(config: Config, dataset: Dataset) -> bool:
    """Whether a batch has more right or wrong captions than its own pairs."""
    data = config.data
    if config.loss.extra_captions or data.has_wrong_captions or data.multi_label is not None:
        return bool(config.loss.extra_captions or data.has_wrong_captions or data.multi_label)
    is_remote = any(part.remote for part in dataset.parts)
    if is_remote and any(sample.labels for sample in dataset.typical_samples(100)):
        return True  # any shard that is yet to come may have a picture with several
    return any(part.has_several_labels for part in dataset.parts)


def _class_prompts(dataset: Dataset) -> Iterator[str]:
    """Of the classes that may be too rare to be among the first samples."""
    for source in dataset.sources_read if (dataset.size or 0) > SAMPLES_READ else ():
        if not (source.findings.counts["one line"] or source.findings.counts["several lines"]):
            for label in source.classes:
                yield dataset.labeller.template.replace("{}", dataset.labeller.name(label))


def used_tokens(dataset: Dataset, inputs: Preprocessing) -> np.ndarray | None:
    """None where that would take a download, or too long."""
    parts = dataset.parts
    if any(part.remote for part in parts) or sum(part.count or 0 for part in parts) > _MOST_TOKENIZED:
        return None
    samples = (dataset.labeller.apply(part.sample(row)) for part in parts for row in range(part.count or 0))
    used = np.zeros(0, np.int64)
    with console.progress("Reading the captions", sum(part.count or 0 for part in parts)) as advance:
        while some := list(itertools.islice(samples, _AT_ONCE)):
            texts = {text for sample in some for text in (*sample.captions, *sample.negatives)}
            used = np.union1d(used, inputs.tokenize(list(texts)))
            advance(len(some))
    return used


def check_items(dataset: Dataset, config: Config) -> None:
    is_remote, sizes = any(part.remote for part in dataset.parts), item_sizes(dataset)
    if is_remote and (
        config.data.has_items or any(any(each.matching) for each in dataset.typical_samples(9))
    ):
        raise DataError("An item's pictures may be in any shard, so remote shards must be downloaded first.")
    if len(sizes) and (len(sizes) < 2 or sizes.max() < 2) and not dataset.sample_captions(_AT_ONCE):
        raise DataError(
            f"The training data has {console.counted(len(sizes), 'item')}, and the largest has "
            f"{console.counted(sizes.max(), 'picture')}. Matching needs two items, and two pictures of "
            "one.\nCheck data.item_key. Items that share a picture, such as a placeholder, count as one."
        )
    if sizes.max(initial=0) > 1 and config.train.batch_size < 4:
        raise ConfigError("A batch must hold two pictures each of two items. Use train.batch_size=4 or more.")


def check_negatives(dataset: Dataset, seed: int, key: str | None) -> None:
    found = (sample.negatives or sample.matching.wrong for sample in _first_samples(dataset, seed))
    if key not in (None, OFF) and not any(found):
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
