"""What `clipft inspect` shows: what decoding every picture finds, and a contact sheet."""

import base64
import contextlib
import io
import itertools
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import xxhash

from clipft.data.datasets import Datasets
from clipft.data.holdout.apart import TRAINED, Validation
from clipft.data.sample import Sample, Skip, SkipTally
from clipft.data.stream.census import kept_of
from clipft.data.stream.decode import ImageInfo, decode_pictures, describe
from clipft.data.stream.loader import scan_pictures
from clipft.data.stream.order import Collection, Dataset
from clipft.data.stream.transforms import Canvas, HostCrop, as_picture
from clipft.reporting import console
from clipft.reporting.pages import render
from clipft.util.hashing import draw
from clipft.util.preprocessing import Preprocessing

MAX_EXAMPLES = 10
MAX_LISTED_SKIPS = 1000  # of each kind
SHEET_PAIRS = 48


class Inspection:
    """Keeps about 40 bytes a sample, and no pixels or text."""

    def __init__(self, dataset: Dataset, preprocessing: Preprocessing) -> None:
        self.dataset, self._preprocessing = dataset, preprocessing
        self._seen = 0
        self._skipped = SkipTally(MAX_LISTED_SKIPS)
        self._image_ids, self._caption_ids, self._positions = array("q"), array("Q"), array("q")
        self._label_ids = array("Q")
        self._widths, self._heights, self._tokens = Counter[int](), Counter[int](), Counter[int]()
        self._formats, self._labels = Counter[str](), Counter[str]()
        self._small = 0
        self._cut_examples: list[str] = []

    def read(self, title: str, workers: int, limit: int | None) -> None:
        total = min(filter(None, (self.dataset.size, limit)), default=None)
        with contextlib.closing(self.dataset.in_order()) as slots, console.progress(title, total) as advance:
            for _, sample, image in scan_pictures(
                self.dataset, itertools.islice(slots, limit), workers, describe
            ):
                if isinstance(image, str):
                    self._skipped.add(Skip.of(sample, image))
                else:
                    self._add(sample, image)
                self._seen += 1
                advance()

    def report(self) -> dict[str, Any]:
        context = self._preprocessing.context_length
        _, firsts, places = np.unique(self._image_ids, return_index=True, return_inverse=True)
        twins, labels = firsts[places], np.asarray(self._label_ids)
        repeats = np.flatnonzero(twins != np.arange(len(twins)))
        clashes = np.flatnonzero(labels != labels[twins])
        rows = [*repeats[:MAX_EXAMPLES], *clashes[:MAX_EXAMPLES]]
        samples = self._samples_at([*rows, *twins[rows]])

        def pairs(found: np.ndarray) -> list[list[dict[str, Any]]]:
            both = ((samples[row], samples[int(twins[row])]) for row in found[:MAX_EXAMPLES])
            return [[{"image": each.name, "labels": list(each.labels)} for each in pair] for pair in both]

        listed = itertools.chain(self.dataset.skipped, *self._skipped.examples.values())
        return {
            "samples": self._seen,
            "usable": len(self._image_ids),
            "images": {
                "formats": dict(self._formats.most_common()),
                "width": _spread(self._widths),
                "height": _spread(self._heights),
                "smaller_than_input": self._small,
            },
            "captions": {
                "count": len(self._caption_ids),
                "distinct": len(np.unique(self._caption_ids)),
                "tokens": _spread(self._tokens),
                "context_length": context,
                "cut": sum(count for tokens, count in self._tokens.items() if tokens > context),
                "cut_examples": self._cut_examples,
            },
            "labels": dict(self._labels.most_common()),
            "duplicates": {
                "count": len(repeats),
                "examples": [samples[row].key for row in repeats[:MAX_EXAMPLES]],
            },
            "twins": pairs(repeats),
            "clashes": {"count": len(clashes), "examples": pairs(clashes)},
            "bad": {"count": self._skipped.counts.total(), "samples": [asdict(skip) for skip in listed]},
            "notes": self.dataset.notes,
        }

    def _add(self, sample: Sample, image: ImageInfo) -> None:
        self._image_ids.append(image.image_id)
        self._positions.append(self._seen)
        self._label_ids.append(draw(*sorted(sample.labels)))
        self._widths[image.width] += 1
        self._heights[image.height] += 1
        self._formats[image.format] += 1
        spec = self._preprocessing.image
        height, width = (spec.side, spec.side) if spec.patches else spec.size
        self._small += image.width < width or image.height < height
        self._labels.update(filter(None, sample.labels))
        lengths = [self._preprocessing.count_tokens(caption) for caption in sample.captions]
        self._tokens.update(lengths)
        self._caption_ids.extend(xxhash.xxh3_64_intdigest(caption.encode()) for caption in sample.captions)
        if (
            max(lengths, default=0) > self._preprocessing.context_length
            and len(self._cut_examples) < MAX_EXAMPLES
        ):
            self._cut_examples.append(sample.key)

    def _samples_at(self, rows: Sequence[int]) -> dict[int, Sample]:
        """They are read again, because none are kept."""
        wanted = {self._positions[row]: row for row in rows}
        with contextlib.closing(self.dataset.in_order()) as slots:
            early = enumerate(itertools.islice(slots, max(wanted, default=-1) + 1))
            return {wanted[at]: self.dataset.sample(slot) for at, slot in early if at in wanted}


def whole_sets(datasets: Datasets) -> dict[str, Dataset]:
    """The validation pictures that are not scored are still part of the data."""
    val = datasets.val
    if shared := datasets.validation.shared:
        val = Collection([*(val.parts if val else ()), *shared.parts], shared.labeller)
        val.notes, val.skipped = (datasets.val or shared).notes, (datasets.val or shared).skipped
    return {"train": datasets.train} | ({"val": val} if val else {})


def leaks(validation: Validation, train: Dataset) -> list[tuple[Sample, str]]:
    """Some validation pictures that are left out, each with the name of its copy or group mate in `train`."""
    assert validation.shared and validation.pictures
    with contextlib.closing(validation.shared.in_order()) as slots:
        leaked = list(map(validation.shared.sample, itertools.islice(slots, MAX_EXAMPLES)))
    with np.load(validation.pictures) as record:
        digests, clusters, is_trained = record["digests"], record["clusters"], record["sides"] == TRAINED
    twins = []
    for sample in leaked:
        mates = digests[is_trained & np.isin(clusters, clusters[digests == sample.digest])].tolist()
        twins.append(sample.digest if sample.digest in mates else mates[0])
    with contextlib.closing(train.in_order()) as slots:
        names = {each.digest: each.name for each in map(train.sample, slots) if each.digest in twins}
    return [
        (sample, names.get(twin, "a training picture")) for sample, twin in zip(leaked, twins, strict=True)
    ]


def _spread(counts: Counter[int]) -> dict[str, int] | None:
    if not counts:
        return None
    values = sorted(counts)
    middle = np.searchsorted(np.cumsum([counts[value] for value in values]), counts.total() / 2)
    return {"min": values[0], "median": values[middle], "max": values[-1]}


def contact_sheet(
    datasets: Mapping[str, tuple[Dataset, bool]], preprocessing: Preprocessing, seed: int
) -> str:
    """An HTML page of pairs as the model sees them. Each dataset's flag turns on random crops."""
    sets = {title: _pairs(*shown, preprocessing, seed) for title, shown in datasets.items()}
    return render("contact_sheet.html", sets=sets)


def _pairs(dataset: Dataset, augment: bool, preprocessing: Preprocessing, seed: int) -> Iterator[object]:
    """The first pairs of the run, with the crops that they will get."""
    canvas = Canvas(spec := preprocessing.image, augment=False)
    pixels = np.empty((1, *spec.size, 3), np.uint8)
    with contextlib.closing(dataset.first_epoch(seed)) as slots:
        for slot in itertools.islice(slots, SHEET_PAIRS):
            sample = dataset.sample(slot)
            crops = [HostCrop(augment, slot.crop_seed(seed))] if augment else []
            if sample.problem or isinstance(decode_pictures([sample.picture], canvas, pixels, crops)[0], str):
                continue
            file = io.BytesIO()
            as_picture(pixels.tobytes(), spec).save(file, "PNG")
            captions = [(caption, kept_of(caption, preprocessing)) for caption in sample.captions[:5]]
            yield sample.name, base64.b64encode(file.getvalue()).decode(), captions
