"""Label new pictures: choose those that are most worth it, and show them beside the labelled ones."""

import contextlib
import heapq
import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from clipft.auditing.review_page import MOST_CARDS, Card, fit_command, review_page
from clipft.checkpoint.classifier import Classifier
from clipft.config.schema import Config
from clipft.data.datasets import combine, open_sources, sampled
from clipft.data.sample import Sample
from clipft.data.sources.catalog import Catalog
from clipft.data.sources.storage.index import Part
from clipft.errors import ClipftError, DataError
from clipft.inference.features import FeatureStore
from clipft.inference.results import NO_LABEL, Output, given_labels
from clipft.inference.review import nearest
from clipft.reporting import console
from clipft.util.locations import is_remote

_DROPPED = {"answer": "ignore"}  # as Prodigy marks a row, which tables already pass over
_KINDS = {"labelled": "With a label", "declined": "With no label"}
_FEWEST_COMPARED = 100  # labelled pictures. Beyond that, the page at most doubles the work
_SHORTLIST = 3  # times as many as are picked


class Classified(NamedTuple):
    sample: Sample
    embedding: np.ndarray
    record: dict[str, Any]

    @property
    def margin(self) -> float:
        """Between the last class that it is given, or nearly given, and the next."""
        confidences = [each["confidence"] for each in self.record["top"]] + [0]
        last = max(1, len(given_labels(self.record))) - 1
        return float(confidences[last] - confidences[last + 1])


class Labelling:
    """It knows the data that the model was trained on, as far as that can be read with no download."""

    def __init__(self, config: Config, classifier: Classifier, store: FeatureStore) -> None:
        self.config, self.classifier, self.store, data = config, classifier, store, config.data
        self.image_key = data.image_key or "image"
        self.sources, self.digests, self.dropped = list[list[Part]](), set[int](), set[str]()
        try:
            if any(map(is_remote, data.train + data.val)):
                raise DataError("they are not on this machine.")
            if data.train:
                with console.quiet():
                    train, val = open_sources(data, config.cache, Catalog())
                for part in (part for source in train + val for part in source.parts):
                    self.digests.update(part.picture_digests().tolist())
                self.sources = [source.parts for source in train]
        except ClipftError as error:
            console.warn(f"The labelled pictures are not at hand: {str(error).splitlines()[0]}")
        for path in (place for place in data.train if place.endswith(".jsonl")):
            with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
                rows = (json.loads(line) for line in file if b'"ignore"' in line)
                self.dropped |= {row.get(self.image_key) for row in rows if _DROPPED.items() <= row.items()}

    def is_settled(self, sample: Sample) -> bool:
        return sample.digest in self.digests or sample.name in self.dropped

    def picked(self, classified: Iterable[Classified], count: int) -> list[Classified]:
        new = (each for each in classified if not self.is_settled(each.sample))
        if picked := worth_labelling(new, count):
            return picked
        raise DataError("All these pictures are labelled or dropped already, so there is none to pick.")

    def into_page(
        self, classified: Iterable[Classified], out: Output, is_picked: bool
    ) -> Iterator[Classified]:
        """Passes them on, and then writes the least certain of each label."""
        kept, total = list[Classified](), 0
        for total, each in enumerate(classified, 1):  # noqa: B007
            kept.append(each)
            kept = _least_certain(kept) if len(kept) > 2 * MOST_CARDS else kept
            yield each
        kept, note = _least_certain(kept), "The least certain come first."
        if len(kept) < total:
            note = f"These are the {len(kept):,} least certain, with an equal share for each label."
        title = f"{console.counted(total, 'picture')} {'worth labelling' if is_picked else 'to review'}"
        neighbours, nearest_title = self._neighbours(kept, max(total, _FEWEST_COMPARED))
        cards = list(map(self._card, kept, neighbours))
        with out.opened() as file:
            file.write(review_page(cards, self._saving(), _KINDS, title, note, nearest_title))

    def _neighbours(self, shown: Sequence[Classified], most: int) -> tuple[list[list[Sample]], str]:
        if not self.sources:
            return [[] for _ in shown], ""
        every, some = (
            combine(each, self.config.data) for each in (self.sources, sampled(self.sources, most, (), 0))
        )
        samples, _, images, _ = self.store.images(some, "Comparing")
        among = "" if some.size == every.size else f" of {some.size:,} of the {every.size:,}"
        found = [[samples[row] for row in nearest(each.embedding, images)] for each in shown]
        return found, f"Nearest{among} labelled pictures"

    def _card(self, classified: Classified, neighbours: list[Sample]) -> Card:
        sample, given, top = classified.sample, given_labels(classified.record), classified.record["top"]
        said = [f"{each['label']} {each['confidence']:.0%}" for each in top]
        notes = [f"{'or' if given else 'nearest:'} {rival}" for rival in said[len(given) :][:1]]
        return Card(
            sample,
            picture=sample.name,
            advice=", ".join(said[: len(given)]) or NO_LABEL,
            suggested=[each["label"] for each in given],
            nearest=neighbours,
            likeliest=[each["label"] for each in top],
            kinds=["labelled" if given else "declined"],
            notes=notes + ["You have labelled or dropped this one before."] * self.is_settled(sample),
        )

    def _saving(self) -> dict[str, Any]:
        """One set of keys reads all the data, so the new table has the columns that they name."""
        config, data = self.config, self.config.data
        if not data.train:
            config = replace(config, data=replace(data, kind="table"))
        return {
            "classes": self.classifier.classes,
            "multi_label": self.classifier.multi_label,
            "image_key": self.image_key,
            "label_keys": data.label_key or ["label"],
            "dropped": _DROPPED,
            "command": fit_command(config, "data.train", "data.weights"),
            "key": "data.train",
            "places": data.train,
        }


def worth_labelling(classified: Iterable[Classified], count: int) -> list[Classified]:
    """Of the most doubtful pictures, each next one is the least like those that are picked already."""
    doubtful = heapq.nsmallest(_SHORTLIST * count, classified, key=lambda each: each.margin)
    images, likeness = np.array([each.embedding for each in doubtful]), np.full(len(doubtful), -np.inf)
    picked = []
    for _ in range(min(count, len(doubtful))):
        picked.append(doubtful[row := likeness.argmin()])
        likeness = np.maximum(likeness, images @ images[row])
        likeness[row] = np.inf
    return picked


def _least_certain(classified: list[Classified]) -> list[Classified]:
    """As many as fit on a page, the least certain first. Each label has an equal share."""
    ordered = sorted(classified, key=lambda each: each.record["confidence"])
    counters = defaultdict[str, Iterator[int]](itertools.count)
    ranks = [next(counters[each.record["label"]]) for each in ordered]
    return [ordered[row] for row in sorted(np.argsort(ranks, kind="stable")[:MOST_CARDS])]
