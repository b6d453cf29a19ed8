"""What `clipft inspect` shows: what decoding every picture finds, and a contact sheet."""

import base64
import io
import itertools
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from clipft.data.datasets import Datasets
from clipft.data.holdout.apart import TRAINED, Validation
from clipft.data.sample import Sample, Skip, SkipTally
from clipft.data.stream.census import kept_of
from clipft.data.stream.decode import decode_pictures, describe
from clipft.data.stream.loader import scan_pictures
from clipft.data.stream.order import Dataset
from clipft.data.stream.transforms import Canvas, as_picture
from clipft.reporting import console
from clipft.reporting.pages import relative, render
from clipft.util.hashing import draw
from clipft.util.preprocessing import Preprocessing

MAX_EXAMPLES = 10
MAX_LISTED_SKIPS = 1000  # of each kind
SHEET_PAIRS = 48


def inspect(
    dataset: Dataset, inputs: Preprocessing, title: str, workers: int, limit: int | None
) -> dict[str, Any]:
    """Keeps about 40 bytes a sample, and no pixels or text."""
    image_ids, label_ids, caption_ids, positions = (array("Q") for _ in range(4))
    sizes, tokens, formats, labels = (
        Counter[tuple[int, int]](),
        Counter[int](),
        Counter[str](),
        Counter[str](),
    )
    skipped, cut, spec = SkipTally(MAX_LISTED_SKIPS), list[str](), inputs.image
    slots = itertools.islice(dataset.in_order(), limit)
    with console.progress(title, min(filter(None, (dataset.size, limit)), default=None)) as advance:
        for slot, sample, image in scan_pictures(dataset, slots, workers, describe):
            advance()
            if isinstance(image, str):
                skipped.add(Skip.of(sample, image))
                continue
            image_ids.append(image.image_id)
            label_ids.append(draw(*sorted(sample.labels)))
            caption_ids.extend(map(draw, sample.captions))
            positions.append(slot.position)
            sizes[image.width, image.height] += 1
            formats[image.format] += 1
            labels.update(filter(None, sample.labels))
            tokens.update(lengths := list(map(inputs.count_tokens, sample.captions)))
            if max(lengths, default=0) > inputs.context_length and len(cut) < MAX_EXAMPLES:
                cut.append(sample.key)
    height, width = (spec.side, spec.side) if spec.patches else spec.size
    listed = itertools.chain(dataset.skipped, *skipped.examples.values())
    return {
        "samples": len(image_ids) + skipped.counts.total(),
        "usable": len(image_ids),
        "images": {
            "formats": dict(formats.most_common()),
            "width": _spread((size[0], count) for size, count in sizes.items()),
            "height": _spread((size[1], count) for size, count in sizes.items()),
            "smaller_than_input": sum(sizes[size] for size in sizes if size[0] < width or size[1] < height),
        },
        "captions": {
            "count": len(caption_ids),
            "distinct": len(np.unique(caption_ids)),
            "tokens": _spread(tokens.items()),
            "context_length": inputs.context_length,
            "cut": sum(count for length, count in tokens.items() if length > inputs.context_length),
            "cut_examples": cut,
        },
        "labels": dict(labels.most_common()),
        **_repeats(dataset, *map(np.asarray, (image_ids, label_ids, positions))),
        "bad": {"count": skipped.counts.total(), "samples": [asdict(skip) for skip in listed]},
        "notes": dataset.notes,
    }


def _repeats(
    dataset: Dataset, images: np.ndarray, labels: np.ndarray, positions: np.ndarray
) -> dict[str, Any]:
    """The samples that repeat an earlier file. The examples are read again, because none are kept."""
    _, firsts, places = np.unique(images, return_index=True, return_inverse=True)
    twins = firsts[places]
    repeats, clashes = np.flatnonzero(twins != np.arange(len(twins))), np.flatnonzero(labels != labels[twins])
    rows = np.append(repeats[:MAX_EXAMPLES], clashes[:MAX_EXAMPLES])
    wanted = {int(positions[row]): row for row in (*rows, *twins[rows])}
    early = itertools.islice(dataset.in_order(), max(wanted, default=-1) + 1)
    samples = {wanted[slot.position]: dataset.sample(slot) for slot in early if slot.position in wanted}

    def pairs(found: np.ndarray) -> list[list[dict[str, Any]]]:
        both = ((samples[row], samples[twins[row]]) for row in found[:MAX_EXAMPLES])
        return [[{"image": each.name, "labels": list(each.labels)} for each in pair] for pair in both]

    return {
        "duplicates": {
            "count": len(repeats),
            "examples": [samples[row].key for row in repeats[:MAX_EXAMPLES]],
        },
        "twins": pairs(repeats),
        "clashes": {"count": len(clashes), "examples": pairs(clashes)},
    }


def whole_sets(datasets: Datasets) -> dict[str, Dataset]:
    """The validation pictures that are not scored are still part of the data."""
    val = datasets.val
    if shared := datasets.validation.shared:
        val = Dataset([*(val.parts if val else ()), *shared.parts], shared.labeller)
        val.notes, val.skipped = (datasets.val or shared).notes, (datasets.val or shared).skipped
    return {"train": datasets.train} | ({"val": val} if val else {})


def leaks(validation: Validation, train: Dataset) -> list[tuple[Sample, str]]:
    """Some validation pictures that are left out, each with the name of its copy or group mate in `train`."""
    assert validation.shared and validation.pictures
    leaked = list(itertools.islice(validation.shared.samples(), MAX_EXAMPLES))
    with np.load(validation.pictures) as record:
        digests, clusters, is_trained = record["digests"], record["clusters"], record["sides"] == TRAINED
    twins = []
    for sample in leaked:
        mates = digests[is_trained & np.isin(clusters, clusters[digests == sample.digest])].tolist()
        twins.append(sample.digest if sample.digest in mates else mates[0])
    names = {each.digest: each.name for each in train.samples() if each.digest in twins}
    return [(each, names.get(twin, "a training picture")) for each, twin in zip(leaked, twins, strict=True)]


def _spread(counted: Iterable[tuple[int, int]]) -> dict[str, int] | None:
    if not (pairs := sorted(counted)):
        return None
    values, counts = zip(*pairs, strict=True)
    middle = np.searchsorted(np.cumsum(counts), sum(counts) / 2)
    return {"min": values[0], "median": values[middle], "max": values[-1]}


def contact_sheet(
    datasets: Mapping[str, tuple[Dataset, bool | str]], inputs: Preprocessing, seed: int
) -> str:
    """An HTML page of pairs as the model sees them. Each dataset comes with its `data.augment`."""
    sets = {title: _pairs(*shown, inputs, seed) for title, shown in datasets.items()}
    return render("contact_sheet.html", sets=sets)


def _pairs(dataset: Dataset, augment: bool | str, inputs: Preprocessing, seed: int) -> Iterator[object]:
    """The first pairs of the run, with the crops that they will get."""
    canvas = Canvas(spec := inputs.image, augment=False)
    pixels = np.empty((1, *spec.size, 3), np.uint8)
    for slot in itertools.islice(dataset.first_epoch(seed), SHEET_PAIRS):
        sample = dataset.sample(slot)
        crops = [(slot.crop_seed(seed), augment)] if augment else []
        if sample.problem or isinstance(decode_pictures([sample.picture], canvas, pixels, crops)[0], str):
            continue
        file = io.BytesIO()
        as_picture(pixels.tobytes(), spec).save(file, "PNG")
        captions = [(caption, kept_of(caption, inputs)) for caption in sample.captions[:5]]
        yield relative(sample.name, sample.source), base64.b64encode(file.getvalue()).decode(), captions
