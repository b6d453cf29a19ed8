"""Embed a validation set, and rank it on each task that its data allows."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from clipft.checkpoint.classifier import Classifier, prompts_for
from clipft.config.convert import replaced
from clipft.config.schema import Config, DataConfig
from clipft.data.holdout.apart import Validation
from clipft.data.holdout.copies import connected
from clipft.data.sample import Sample, Skip, check_skipped, item_hashes
from clipft.data.sources.labels import class_of
from clipft.data.stream.order import Dataset
from clipft.errors import DataError, DivergedError
from clipft.inference.classifying import calibrated, templates_of
from clipft.inference.embedded_set import EmbeddedSet
from clipft.inference.features import FeatureStore
from clipft.inference.review import by_class, review
from clipft.inference.scores import CUTS, MATCHES, Matches, Outcomes, Scores, Task, rank, rank_matches
from clipft.models.precision import cuda_arithmetic
from clipft.util.hashing import digest_of


@dataclass(frozen=True)
class Evaluator:
    config: Config
    store: FeatureStore
    validation: Validation  # a picture that it has no cluster for stands alone
    on_skips: Callable[[list[Skip]], None] = lambda skipped: None
    classes: Classifier | None = None  # of the training data

    def score(self, dataset: Dataset, general: Dataset | None = None) -> Scores:
        embedded = self.embed(dataset)
        scores = self._rank(embedded)
        scores.shared_pictures = self.validation.shared_pictures
        scores.classifier = self.classes and self._calibrated(self.classes.for_other_weights(), embedded)
        if embedded.classes and (earlier := Classifier.read(Path(self.config.model.pretrained or "none"))):
            scores.review["among_earlier"] = by_class(embedded, earlier)
        if general:  # `data.template` describes the user's own data
            scores.general = self._rank(replace(self, classes=None).embed(general, DataConfig().template))
        return scores

    def embed(self, dataset: Dataset, template: str | None = None) -> EmbeddedSet:
        samples, ids, embeddings, skipped = self.store.images(dataset, "Scoring")
        self.on_skips(dataset.skipped + skipped)
        seen = len(samples) + len(skipped)
        check_skipped(len(skipped), seen, seen, self.config.data.max_skipped, skipped)
        if not samples:
            raise DataError("The validation data holds no usable sample. `clipft inspect` says why.")
        rows: dict[int, int] = {}
        pictures = [rows.setdefault(image_id, len(rows)) for image_id in ids]
        firsts = np.unique(pictures, return_index=True)[1]
        images = embeddings if len(firsts) == len(embeddings) else embeddings[firsts]

        items = connected(len(ids), None, item_hashes(samples), np.array(pictures) + 1)
        # A picture with no caption has those of its item.
        lent = {
            item: each.captions for item, each in zip(items.tolist(), samples, strict=True) if each.captions
        }
        captions = [
            (row, text)
            for row, item, sample in zip(pictures, items.tolist(), samples, strict=True)
            for text in sample.captions or lent.get(item, ())
        ]
        texts, text_rows = self.store.texts([text for _, text in captions])
        wordings = dict(zip(reversed(text_rows), (text for _, text in reversed(captions)), strict=True))
        labels = [
            (row, label) for row, sample in zip(pictures, samples, strict=True) for label in sample.labels
        ]
        own = [each.captions != dataset.labeller.prompts(each) for each in samples if each.labels]
        config = replaced(self.config, {"data.template": template}) if template else self.config
        names = self._names({label for _, label in labels})
        classes, numbers, prompts = self._classes(names, templates_of(config, self.classes))
        if not all(np.isfinite(each).all() for each in (images, texts, prompts)):
            with self.store.group.together():  # every rank has all the embeddings
                raise DivergedError("The model's embeddings are not finite, so it has no score.")
        embedded = EmbeddedSet(
            keys=[samples[first].key for first in firsts],
            image_ids=list(rows),
            clusters=np.array(
                [self.validation.clusters.get(samples[first].digest, first - len(ids)) for first in firsts]
            ),
            images=torch.from_numpy(images).to(self.store.device),
            captions=[wordings[text] for text in range(len(texts))],
            texts=torch.from_numpy(texts).to(self.store.device),
            pairs=np.array([(row, text) for (row, _), text in zip(captions, text_rows, strict=True)]),
            classes=classes,
            prompts=torch.from_numpy(prompts).to(self.store.device),
            labelled=np.array([(row, numbers[class_of(label)]) for row, label in labels]),
            class_rows=numbers,
            has_own_captions=2 * sum(own) > len(own),
        )
        if any(each.matching.item for each in samples):
            copies = [self.validation.duplicates.get(samples[first].digest, ~first) for first in firsts]
            own_items, duplicates = items[firsts], np.unique(copies, return_inverse=True)[1]
            embedded = replace(embedded, matches=_matches(embedded, samples, pictures, own_items, duplicates))
        if not (captions or embedded.matches):
            raise DataError(
                "No validation picture has another of its item to find, other than its own copies.\n"
                "Check data.item_key, or bring more pictures of each item."
            )
        return embedded

    def _names(self, labels: set[str]) -> list[str]:
        """The model chooses among all that it has learnt, unless the data is about other classes."""
        names = {class_of(label): label for label in sorted(labels)}
        trained = {class_of(name): name for name in (self.classes.classes if self.classes else ())}
        is_same_subject = 2 * len(names.keys() & trained.keys()) >= min(len(names), len(trained))
        return sorted((names | trained if names and is_same_subject else names).values())

    def _calibrated(self, plain: Classifier, embedded: EmbeddedSet) -> Classifier:
        if None in (rows := [embedded.class_rows.get(class_of(name)) for name in plain.classes]):
            return plain
        own = defaultdict(list)
        for number, row in enumerate(rows):
            own[row].append(number)
        labels = [[number for row in each for number in own[row]] for each in embedded.labels()]
        embeddings = embedded.tasks()["zero_shot"].candidates.cpu().numpy()[np.array(rows)]
        plain = replace(plain, templates=templates_of(self.config, plain), embeddings=embeddings)
        return calibrated(plain, embedded.images.cpu().numpy(), labels, embedded.clusters)

    def _classes(
        self, labels: list[str], templates: list[str]
    ) -> tuple[list[str], dict[str, int], np.ndarray]:
        """The names, each label's class, and the prompts. Labels that the model cannot tell apart are one."""
        if not labels:
            return [], {}, np.zeros((0, 0, 0), np.float32)
        embeddings, places = self.store.texts(
            [text for label in labels for text in prompts_for(label, templates)]
        )
        own_rows = np.reshape(places, (len(labels), len(templates)))
        rows, firsts, numbers = np.unique(own_rows, axis=0, return_index=True, return_inverse=True)
        by_label = dict(zip(map(class_of, labels), numbers.ravel().tolist(), strict=True))
        return [labels[first] for first in firsts], by_label, embeddings[rows]

    def _rank(self, embedded: EmbeddedSet) -> Scores:
        def outcomes(size: int | None) -> dict[str, Outcomes]:
            found = {name: self._outcomes(task, CUTS[name]) for name, task in embedded.tasks(size).items()}
            if matches := embedded.cut_matches(size):
                ranks, precisions = self._shared(partial(rank_matches, matches), len(matches.queries))
                by_chance = np.zeros((len(ranks), len(CUTS[MATCHES])))  # no item has been trained on
                found[MATCHES] = Outcomes(ranks, by_chance, matches.clusters, np.zeros(0), precisions)
            return found

        with cuda_arithmetic(tf32=False):
            full = outcomes(None)
            return Scores(
                full,
                pictures_digest=digest_of(embedded.image_ids, len(embedded.pairs)),
                classes=len(embedded.classes),
                items=len(np.unique(found.items[found.queries])) if (found := embedded.matches) else 0,
                by_size={size: Scores(outcomes(size)) for size in self.config.loss.matryoshka},
                review=review(embedded, full),
                has_own_captions=embedded.has_own_captions,
            )

    def _outcomes(self, task: Task, cuts: tuple[int, ...]) -> Outcomes:
        ranks, by_chance = self._shared(partial(rank, task, cuts), len(task.queries))
        return Outcomes(ranks, by_chance, task.clusters, task.balancing_weights)

    def _shared(self, work: Callable[[range], tuple[np.ndarray, ...]], count: int) -> list[np.ndarray]:
        """Each rank takes a part of the queries."""
        group = self.store.group
        own = range(count * group.rank // group.world, count * (group.rank + 1) // group.world)
        return list(map(np.concatenate, zip(*group.gather(work(own)), strict=True)))


def _matches(
    embedded: EmbeddedSet,
    samples: list[Sample],
    pictures: list[int],
    items: np.ndarray,
    duplicates: np.ndarray,
) -> Matches | None:
    """Of pairs, the first pictures look among the second and the wrong ones. Otherwise all look among all."""
    flags = np.array([(own.is_query, own.is_match, bool(own.alias)) for own in (s.matching for s in samples)])
    asks, is_match, is_wrong = (np.bincount(pictures, column) > 0 for column in flags.T)
    is_found = is_match | is_wrong
    if not is_match.any():
        asks = is_found = np.ones(len(items), bool)
    alike = np.unique(items * len(items) + duplicates, return_inverse=True)[1]
    queries = np.flatnonzero(
        asks & (np.bincount(items, is_found)[items] > np.bincount(alike, is_found)[alike])
    )
    found = items, duplicates, queries, np.flatnonzero(is_found), embedded.clusters[queries]
    return Matches(embedded.images, *found) if len(queries) else None
