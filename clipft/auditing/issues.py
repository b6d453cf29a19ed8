"""Find a data set's issues, and write them as a page to review them on, and as a CSV."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from clipft.auditing.review_page import MOST_CARDS, Card, review_page
from clipft.auditing.suspects import LIKELY_LABEL, outliers, wrong_captions, wrong_labels
from clipft.config.schema import Config
from clipft.data.holdout.copies import connected
from clipft.data.holdout.corrections import COLUMNS, NEW_CLASS, identify, write_rows
from clipft.data.holdout.survey import kinship, survey
from clipft.data.sample import Sample
from clipft.data.sources.labels import class_of
from clipft.data.stream.order import Dataset
from clipft.errors import DivergedError
from clipft.inference.features import FeatureStore, readable
from clipft.inference.review import nearest
from clipft.reporting.console import counted, escape
from clipft.reporting.pages import relative
from clipft.util import files

KINDS = {
    "label": "Likely wrong labels or captions",
    "copy": "Copies",
    "leak": "Leaks between training and validation",
    "outlier": "Pictures that may not belong",
}


class Issue(NamedTuple):
    sample: Sample
    kind: str
    score: float
    label: str
    suggestion: str = ""
    other: Sample | None = None
    digest: str = ""

    @property
    def is_likely(self) -> bool:
        return not (self.kind == "label" and self.sample.labels) or self.score > LIKELY_LABEL

    @property
    def card(self) -> tuple[str, str, str]:
        return self.sample.name, self.digest, self.label

    @property
    def note(self) -> str:
        if not self.other:
            return "It is unlike all the others."
        label = ", ".join(self.other.labels or self.other.captions[:1])
        lead = "Its copy or group mate is trained on:" if self.kind == "leak" else "It repeats"
        return f"{lead} {relative(self.other.name, self.other.source)} ({label})."

    def row(self) -> dict[str, Any]:
        score, other = round(float(self.score), 4), self.other.name if self.other else ""
        cells = self.sample.name, self.kind, score, self.label, self.suggestion, other, "", self.digest
        return dict(zip(COLUMNS, cells, strict=True))


class Audit:
    """The readable samples of the training data and then of any validation data, with their embeddings."""

    def __init__(self, config: Config, store: FeatureStore, datasets: Sequence[Dataset]) -> None:
        self.config, self.store = config, store
        sets = [list(readable(store.image_batches(dataset))) for dataset in datasets]
        self.samples = [sample for batches in sets for batch in batches for sample in batch.samples]
        self.images = np.concatenate([batch.embeddings for batches in sets for batch in batches])
        if not np.isfinite(self.images).all():
            raise DivergedError("The model's embeddings are not finite. Audit with another model.")
        self.in_training = sum(len(batch.samples) for batch in sets[0])
        names = [name for dataset in datasets for source in dataset.sources_read for name in source.classes]
        self.spellings = {class_of(name): name for name in reversed(names)}
        self.originals, self.relatives = self._firsts(datasets)

    def issues(self) -> list[Issue]:
        """By kind, the likeliest first. A picture that does not belong has no right label to suggest."""
        distinct = np.unique(self.originals)
        strangers = {distinct[row]: score for row, score in outliers(self.images[distinct]).items()}
        found = [*self._repeats()]
        found += [issue for row, issue in self._mislabelled() if self.originals[row] not in strangers]
        found += [
            Issue(self.samples[row], "outlier", strangers[original], self._label(row))
            for row, original in enumerate(self.originals)
            if original in strangers
        ]
        digests = {issue.sample.digest for issue in found}
        cells = identify(sample for sample in self.samples if sample.digest in digests)
        found = [
            each._replace(digest=cells.get((each.sample.digest, each.sample.name), "")) for each in found
        ]
        return sorted(found, key=lambda issue: (list(KINDS).index(issue.kind), -issue.score))

    def _firsts(self, datasets: Sequence[Dataset]) -> tuple[np.ndarray, np.ndarray]:
        """For each sample, the first of its copies, and the first of its copies and its group together."""
        parts = [part for dataset in datasets for part in dataset.parts]
        rows = survey(parts, self.config.data, self.config.cache)[0]
        copies = dict(zip(rows["digest"].tolist(), kinship(rows).duplicates.tolist(), strict=True))
        originals = _first_equal([copies[each.digest] if each.digest else each.key for each in self.samples])
        fellows = _first_equal(
            [each.group or each.matching.item or row for row, each in enumerate(self.samples)]
        )
        return originals, connected(len(originals), np.array([*enumerate(originals), *enumerate(fellows)]))

    def _repeats(self) -> Iterator[Issue]:
        for row, original in enumerate(self.originals):
            is_leak = self.relatives[row] < self.in_training <= row
            other = self.relatives[row] if is_leak and original >= self.in_training else original
            if other != row:
                cosine, kind = self.images[row] @ self.images[other], "leak" if is_leak else "copy"
                yield Issue(self.samples[row], kind, cosine, self._label(row), "", self.samples[other])

    def _mislabelled(self) -> Iterator[tuple[int, Issue]]:
        labelled = np.flatnonzero([bool(sample.labels) for sample in self.samples])
        labels = [list(map(self._spelt, self.samples[row].labels)) for row in labelled]
        classes = sorted({label for own in labels for label in own})
        if len(classes) > 1:
            numbers = {name: number for number, name in enumerate(classes)}
            numbered = [[numbers[label] for label in own] for own in labels]
            originals = _first_equal(self.originals[labelled])
            for place, score, own, better in wrong_labels(self.images[labelled], numbered, originals):
                row = labelled[place]
                yield row, Issue(self.samples[row], "label", score, classes[own], classes[better])
        captions = [
            (row, text) for row, each in enumerate(self.samples) if not each.labels for text in each.captions
        ]
        if captions:
            pictures, written = zip(*captions, strict=True)
            texts, rows = self.store.texts(written)
            wordings = dict(zip(rows, written, strict=True))
            for pair, score, better in wrong_captions(self.images, texts, np.column_stack([pictures, rows])):
                row = pictures[pair]
                yield row, Issue(self.samples[row], "label", score, written[pair], wordings[better])

    def _label(self, row: int) -> str:
        sample = self.samples[row]
        return self._spelt(sample.labels[0]) if sample.labels else "".join(sample.captions[:1])

    def _spelt(self, label: str) -> str:
        return self.spellings.get(class_of(label), label)

    def write(
        self, issues: Sequence[Issue], out: Path, applied: Sequence[Mapping[str, str]], fit: list[str]
    ) -> None:
        """The corrections that were `applied` end the new CSV, or using it in their place would undo them."""
        rows = [{k: escape(v) if isinstance(v, str) else v for k, v in each.row().items()} for each in issues]
        # A picture with one label has one card, whatever is wrong with it.
        by_card, counts = dict[tuple[str, str, str], list[Issue]](), Counter[tuple[str, bool]]()
        for issue in issues:
            counts[heading := (issue.kind, issue.is_likely)] += 1
            if counts[heading] <= MOST_CARDS // len(KINDS) or issue.card in by_card:
                by_card.setdefault(issue.card, []).append(issue)
        numbers = {card: number for number, card in enumerate(by_card)}
        saving = {
            "classes": sorted({self._spelt(label) for sample in self.samples for label in sample.labels}),
            "columns": COLUMNS,
            "rows": [
                *(row | {"card": numbers.get(each.card)} for row, each in zip(rows, issues, strict=True)),
                *applied,
            ],
            "new_class": NEW_CLASS,
            "command": fit,
            "key": "data.corrections",
            "places": [],
        }
        places = {id(sample): row for row, sample in enumerate(self.samples)}
        cards = [self._card(own, places[id(own[0].sample)]) for own in by_card.values()]
        note = "The likeliest of each kind come first."
        if (shown := sum(map(len, by_card.values()))) < len(issues):
            note += f" The page has {shown:,} of the {len(issues):,} rows of issues.csv."
        page = review_page(cards, saving, KINDS, f"Audit of {counted(len(self.samples), 'picture')}", note)
        with files.output_folder(out) as folder:
            write_rows(folder / "issues.csv", [*rows, *applied])
            (folder / "index.html").write_text(page, encoding="utf-8")

    def _card(self, issues: list[Issue], row: int) -> Card:
        first = next((issue for issue in issues if issue.is_likely), issues[0])
        sample, copies = (
            first.sample,
            np.flatnonzero(self.originals[: self.in_training] == self.originals[row]),
        )
        found = nearest(self.images[row], self.images[: self.in_training], copies)
        return Card(
            sample,
            picture=first.digest or sample.name,
            advice=first.suggestion or "drop it",
            suggested=[first.suggestion] if first.suggestion else [],
            nearest=[self.samples[each] for each in found],
            label=first.label,
            is_unwanted=not first.suggestion,
            likeliest=[first.suggestion, first.label],
            takes="class" if sample.labels else "" if sample.has_no_class else "caption",
            kinds=[issue.kind for issue in issues],
            notes=[issue.note for issue in issues if issue.kind != "label"],
            other=next((issue.other for issue in issues if issue.other), None),
            is_folded=not first.is_likely,
        )


def _first_equal(values: Sequence[object] | np.ndarray) -> np.ndarray:
    """For each value, where it first occurs."""
    firsts: dict[object, int] = {}
    return np.array([firsts.setdefault(value, row) for row, value in enumerate(values)])
