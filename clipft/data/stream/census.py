"""What is known of the data before it is used: for the memory plan, for checks, and to show the user."""

import bisect
import contextlib
import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from clipft.config.schema import OFF, Config, DataConfig
from clipft.data.images import HEIC_ADVICE, reads_heic
from clipft.data.sample import AUGMENTED_COPY, BadSample, Sample, Skip, SkipTally
from clipft.data.stream.order import Dataset, Window
from clipft.data.stream.pixel_range import describe_range
from clipft.errors import ConfigError, DataError
from clipft.reporting import console
from clipft.util.preprocessing import PixelRange, Preprocessing

SAMPLES_READ = 20_000
_MOST_TOKENIZED, _AT_ONCE, _COUNTED, _FILES_READ = 1_000_000, 512, 256, 16
_SAMPLES_COUNTED, _PAIRS_SHOWN, _LONGEST_SHOWN, _MOST_LINES = 5000, 3, 200, 12
_NOT_USED = " is not used"
_KEYS_BY_NEED = {
    "marks its own splits": ["split", "val_split"],
    "is a table or shards": ["image_key"],
    "has a column, a member or caption files of that name": ["caption_key"],
    "has captions": ["caption_lines", "keep_markup"],
    "has a column, a member or files of that name": ["label_key", "relevance_key", "split_key"],
    "has a column, a member or a field of that name, or pictures in folders for `folder`": ["item_key"],
    "is a table with a column of that name": ["match_key"],
    "has labels in a table, in shards or in files": ["multi_label", "label_separator"],
    "has class labels": ["template", "class_names"],
    "is a table of image paths": ["image_root"],
    "is a CSV or TSV table": ["separator"],
    "is a workbook": ["sheet"],
    "is a folder or a table whose pictures it lists": ["split_file"],
    "is a folder or a table with a path that it matches": ["exclude"],
    "is in shards": ["partial_shards", "shuffle_shards"],
}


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
        most_negatives, of_items = 0, defaultdict[str, list[int]](list)
        for sample in _first_samples(dataset, seed):
            own = [rows.setdefault(caption, len(rows)) for caption in sample.captions]
            most_negatives = max(most_negatives, len(sample.negatives))
            if item := sample.matching.item:  # all of whose captions are right for each of its pictures
                of_copies[sample.image_id] = of_items[item]
            if item or (sample.digest and digests[sample.digest] > 1):
                of_copies[sample.image_id] += own
        rows |= dict.fromkeys(_class_prompts(dataset), 0)
        return cls(list(rows), dict(of_copies), most_negatives)


@dataclass(frozen=True)
class Census:
    train: Dataset
    val: Dataset | None
    general: Dataset | None
    inputs: Preprocessing
    bank: CaptionBank | None  # only where a batch needs more than its own pairs

    @functools.cached_property
    def captions(self) -> Sequence[str]:
        """Typical ones."""
        return self.train.sample_captions(_AT_ONCE)

    @functools.cached_property
    def used_tokens(self) -> np.ndarray | None:
        """None where that would take a download, or too long."""
        train, used = self.train, np.zeros(0, np.int64)
        if train.is_remote or (total := sum(part.count or 0 for part in train.parts)) > _MOST_TOKENIZED:
            return None
        samples = map(train.sample, Window(train.parts).slots(np.arange(total)))  # which unpacks no shard
        with console.progress("Reading the captions", total) as advance:
            while some := list(itertools.islice(samples, _AT_ONCE)):
                texts = {text for sample in some for text in (*sample.captions, *sample.negatives)}
                used = np.union1d(used, self.inputs.tokenize(list(texts)))
                advance(len(some))
        return used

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
    if dataset.is_remote and any(sample.labels for sample in dataset.typical_samples(100)):
        return True  # any shard that is yet to come may have a picture with several
    return any(part.has_several_labels for part in dataset.parts)


def _class_prompts(dataset: Dataset) -> Iterator[str]:
    """Of the classes that may be too rare to be among the first samples."""
    for source in dataset.sources_read if (dataset.size or 0) > SAMPLES_READ else ():
        if not (source.findings.counts["one line"] or source.findings.counts["several lines"]):
            for label in source.classes:
                yield dataset.labeller.template.replace("{}", dataset.labeller.name(label))


def check_items(dataset: Dataset, config: Config) -> None:
    sizes, is_stated = dataset.item_sizes, config.data.has_items
    if dataset.is_remote and (is_stated or any(any(each.matching) for each in dataset.typical_samples(9))):
        raise DataError("An item's pictures may be in any shard, so remote shards must be downloaded first.")
    largest = int(sizes.max(initial=0))
    if (config.data.has_items or len(sizes)) and not 1 < largest < 0.9 * sizes.sum():
        raise DataError(
            f"The training data has {console.counted(len(sizes), 'item')}, and the largest has "
            f"{console.counted(largest, 'picture')}. Matching needs several items, some with two pictures "
            "or more.\nCheck data.item_key or data.match_key."
        )
    if largest and config.train.batch_size < 4:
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
    samples = map(dataset.sample, itertools.islice(dataset.first_epoch(seed), SAMPLES_READ))
    return (sample for sample in samples if not sample.problem)


def show_reading(
    sets: Mapping[str, Dataset | None], inputs: Preprocessing | None, pixel_range: PixelRange = None
) -> list[str]:
    """Prints the reading of each set under its title, and returns the lines. `inputs` is the model's."""
    shown, sources = [], [source for each in sets.values() if each for source in each.sources_read]
    told = [line for source in sources for line in (source.description, *source.findings.facts)]
    used = "\n".join(line for line in told if _NOT_USED not in line)
    for title, dataset in sets.items():
        if dataset:
            samples = list(dataset.typical_samples(_SAMPLES_COUNTED))
            lines = list(_description(title, dataset, samples, inputs, used))
            console.say("\n".join(lines))
            for warning in (warnings := [*dataset.notes, *_warnings(dataset, samples, inputs)]):
                console.warn(warning)
            shown += lines + [f"Warning: {warning}" for warning in warnings]
    if pixel_range not in (None, "full"):
        shown.append(describe_range(pixel_range))
        console.say(shown[-1])
    return shown


def refuse_idle_keys(data: DataConfig, *datasets: Dataset | None) -> None:
    """One set of keys serves all the sources, so a key must have an effect on one of them."""
    sources = [source for dataset in datasets if dataset for source in dataset.sources_read]
    used = {key for source in sources for key in source.findings.used_keys}
    for name, need in ((name, need) for need, names in _KEYS_BY_NEED.items() for name in names):
        if getattr(data, name) != getattr(DataConfig(), name) and f"data.{name}" not in used:
            notes = "".join(f"\n{note}" for source in sources for note in source.findings.notes)
            raise DataError(f"data.{name} has no effect: it needs data that {need}. Leave it out.{notes}")


def kept_of(caption: str, inputs: Preprocessing) -> int:
    """How many of its characters the model gets."""

    def is_cut(length: int) -> bool:
        return inputs.count_tokens(caption[:length]) > inputs.context_length

    if not is_cut(len(caption)):
        return len(caption)
    return bisect.bisect_left(range(1, len(caption)), True, key=is_cut)


def _description(
    title: str, dataset: Dataset, samples: Sequence[Sample], inputs: Preprocessing | None, used: str
) -> Iterator[str]:
    size = console.counted(dataset.size, "sample") if dataset.size else "an unstated number of samples"
    if len(sizes := dataset.item_sizes):
        size = f"{sizes.sum():,} pictures of {console.counted(len(sizes), 'item')}"
        size += f" (at most {sizes.max():,} each)"
    places = "; ".join(source.description for source in dataset.sources_read[:_MOST_LINES])
    yield f"{title}: {size} from {places or 'the training data (data.val_fraction)'}"
    findings = [source.findings for source in dataset.sources_read]
    facts = list(dict.fromkeys(fact for each in findings for fact in each.facts))
    # A table that one folder passes over may be what another source is read from.
    facts = [fact for fact in facts if not (_NOT_USED in fact and fact.partition(_NOT_USED)[0] in used)]
    yield from (f"  {fact}" for fact in facts[:_MOST_LINES])
    if len(facts) > _MOST_LINES:
        yield f"  and {len(facts) - _MOST_LINES:,} more lines like these"
    if any(AUGMENTED_COPY.search(sample.key) for sample in samples):
        yield "  groups: the pictures whose names agree before `.rf.` (data.group_key)"
    if passed := [_counted(count, what) for each in findings for what, count in each.passed_over.items()]:
        more = ", and more" if len(passed) > _MOST_LINES else ""
        yield f"  passed over: {', '.join(passed[:_MOST_LINES])}{more}"
    firsts: dict[str, Sample] = {}
    for sample in samples:
        if sample.captions and not sample.problem:
            firsts.setdefault(sample.captions[0], sample)
    for sample in list(firsts.values())[:_PAIRS_SHOWN]:
        yield f"  {sample.name}: {_as_seen(sample, inputs)}"


def _counted(count: int, things: str) -> str:
    """For a plural like `rows that were rejected`."""
    one = re.sub(r"\b(file|row|image|sample|picture|label)s\b", r"\1", things, count=1).replace("were", "was")
    return console.counted(count, one, things)


def _as_seen(sample: Sample, inputs: Preprocessing | None) -> str:
    caption, more = sample.captions[0], len(sample.captions) - 1
    seen = caption[: kept_of(caption, inputs)] if inputs else caption
    half = _LONGEST_SHOWN // 2
    text = seen if len(seen) <= _LONGEST_SHOWN else f"{seen[:half]} … {seen[-half:]}"
    return f'"{text}"' + (" (cut here)" if seen != caption else "") + (f" and {more} more" if more else "")


def _warnings(dataset: Dataset, samples: Sequence[Sample], inputs: Preprocessing | None) -> Iterator[str]:
    among = "" if len(samples) == dataset.size else f"in a sample of {len(samples):,}, "
    bad = SkipTally()
    for sample in samples:
        if sample.problem:
            bad.add(Skip.of(sample, sample.problem))
    if total := bad.counts.total():
        yield _sentence(f"{among}{total:,} of the samples will be skipped:\n{bad.describe()}")
    captions = [caption for sample in samples for caption in sample.captions]
    if inputs:
        # A token holds a byte at least, so a short caption need not be tokenized.
        long = Counter(caption for caption in captions if len(caption.encode()) + 3 > inputs.context_length)
        if cut := sum(
            long[caption] for caption in long if inputs.count_tokens(caption) > inputs.context_length
        ):
            yield _sentence(
                f"{among}{cut:,} of {len(captions):,} captions are longer than the model's "
                f"{inputs.context_length} tokens, and will be cut. model.context_length makes room for them."
            )
    if len(captions) > 1 == len(set(captions)):
        yield f'Every caption is "{captions[0][:_LONGEST_SHOWN]}", so there is nothing to tell apart.'
    if (heic := sum(each.name.lower().endswith((".heic", ".heif")) for each in samples)) and not reads_heic():
        yield _sentence(f"{among}{console.counted(heic, 'picture')} will be skipped: {HEIC_ADVICE}")


def _sentence(text: str) -> str:
    return text[0].upper() + text[1:]
