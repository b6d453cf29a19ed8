"""Measure what clipft does with labels: the audit, the choice of pictures to label, and the confidences.

    python scripts/bench_labels.py alarms FOLDER ...       # the precision and recall of the audit's list
    python scripts/bench_labels.py ranking FOLDER ...      # its order, beside cleanlab's
    python scripts/bench_labels.py pick SET ...            # the labels that `pick` saves
    python scripts/bench_labels.py calibration RUN ... [--foreign FOLDER ...]

A folder has a subfolder for each class, and a set has the folders train and val. Each picture is encoded
once, into the cache. cleanlab is no dependency of clipft, so install it for `ranking`.
"""

import argparse
import contextlib
import csv
import io
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict

import clipft
from clipft.auditing.labelling import Classified, worth_labelling
from clipft.auditing.suspects import LIKELY_LABEL, wrong_labels
from clipft.checkpoint.classifier import Classifier
from clipft.config.compose import Overrides
from clipft.data.datasets import open_images
from clipft.data.sources.labels import class_of
from clipft.inference.classifying import calibrated
from clipft.inference.open_model import open_model
from clipft.reporting import console
from clipft.run.data import open_scored
from harness import describe_machine, row

DRAWS = 40  # of the wrong labels, for each seed
STRENGTHS = (1, 10, 100)  # the regression's C. The best is reported, which favours cleanlab.
AT_A_TIME, BUDGETS, PROBE_STRENGTH = 20, (100, 200), 30
SPLITS, BINS, FEWEST = 20, 10, 20


def main() -> None:
    parts = {part.__name__: part for part in (alarms, ranking, pick, calibration)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("places", nargs="+", type=Path)
    parser.add_argument("--model", default="siglip-b-16")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--foreign", nargs="*", default=[])
    options = parser.parse_args()
    describe_machine()
    parts[options.part](options)


def embedded(model_name: str, folder: Path) -> tuple[Any, np.ndarray, np.ndarray]:
    """The samples, their embeddings and the numbers of their classes."""
    model = open_model(None, Overrides.parse([f"model={model_name}"]))
    with console.quiet(), model.features() as store:
        samples, _, images, _ = store.images(open_images(str(folder.absolute()), model.config.cache))
    return (
        samples,
        images,
        np.unique([Path(each.name).parent.name for each in samples], return_inverse=True)[1],
    )


def with_swaps(truth: np.ndarray, count: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    given, swapped, classes = truth.copy(), random.choice(len(truth), count, replace=False), truth.max() + 1
    given[swapped] = (truth[swapped] + random.integers(1, classes, count)) % classes
    return given, swapped


def alarms(options: argparse.Namespace) -> None:
    """Labels are swapped at random: 3 of 100 pictures, or 3% or 10% of the whole folder."""
    row(
        "Data",
        "Pictures",
        "Wrong",
        *(f"{a} {b}" for a in ("All", "Likely") for b in ("listed", "precision", "recall")),
    )
    for folder in options.places:
        _, images, truth = embedded(options.model, folder)
        for size, share in ((100, 0.03), (len(truth), 0.03), (len(truth), 0.1)):
            wrong, counts = round(size * share), []
            for seed in range(options.seeds * (DRAWS if size == 100 else 1)):
                random = np.random.default_rng(seed)
                some = random.choice(len(truth), size, replace=False)
                given, swapped = with_swaps(truth[some], wrong, random)
                found = list(wrong_labels(images[some], given[:, None].tolist(), np.arange(size)))
                lists = ([each[0] for each in found if each[1] > least] for least in (0, LIKELY_LABEL))
                counts.append([(len(rows), np.isin(rows, swapped).sum()) for rows in lists])
            cells = (
                (f"{all_:.1f}", f"{hits / all_:.0%}", f"{hits / wrong:.0%}")
                for all_, hits in np.mean(counts, 0)
            )
            row(folder, size, wrong, *(cell for own in cells for cell in own))


def ranking(options: argparse.Namespace) -> None:
    """A tenth of the labels are swapped. The score is the share of those among as many top suspects."""
    row("Data", "Pictures", "clipft", "cleanlab", "Right suggestion")
    for folder in options.places:
        found = embedded(options.model, folder)
        results = [beside_cleanlab(options.model, *found, seed) for seed in range(options.seeds)]
        ours, suggested, *theirs = np.transpose(results)
        cells = ours, max(theirs, key=np.mean), suggested
        row(folder, len(found[0]), *(f"{c.mean():.3f} ({c.min():.2f} to {c.max():.2f})" for c in cells))


def beside_cleanlab(
    model: str, samples: Any, images: np.ndarray, truth: np.ndarray, seed: int
) -> list[float]:
    """It gets a logistic regression's cross-validated probabilities, as its tutorials advise."""
    from cleanlab.rank import get_label_quality_scores

    paths = np.array([sample.name for sample in samples])
    names = np.unique([Path(path).parent.name for path in paths])
    given, swapped = with_swaps(truth, len(paths) // 10, np.random.default_rng(seed))
    right = dict(zip(paths[swapped], names[truth[swapped]], strict=True))
    with tempfile.TemporaryDirectory() as home, console.quiet(), contextlib.redirect_stdout(io.StringIO()):
        with open(f"{home}/labels.csv", "w", newline="") as file:
            csv.writer(file).writerows([("image", "label"), *zip(paths, names[given], strict=True)])
        issues = clipft.audit(f"model={model}", "data=table", f"data.train={file.name}", out=f"{home}/audit")
    suspects = [issue for issue in issues if issue["kind"] == "label"]
    results = [
        sum(issue["image"] in right for issue in suspects[: len(right)]) / len(right),
        sum(right.get(issue["image"]) == issue["suggestion"] for issue in suspects) / len(right),
    ]
    for strength in STRENGTHS:
        regression = LogisticRegression(C=strength, max_iter=1000)
        probabilities = cross_val_predict(regression, images, given, method="predict_proba")
        worst = np.argsort(get_label_quality_scores(given, probabilities))[: len(swapped)]
        results.append(np.isin(worst, swapped).mean())
    return results


def pick(options: argparse.Namespace) -> None:
    """How many picked labels of `train` reach the accuracy on `val` that a budget of random ones gives."""
    for place in options.places:
        pool, val = (embedded(options.model, place / split) for split in ("train", "val"))
        at_random, picked = (
            np.mean([list(accuracies(pool, val, seed, picks)) for seed in range(options.seeds)], 0)
            for picks in (False, True)
        )
        sizes = AT_A_TIME * np.arange(1, len(picked) + 1)
        row(place, *sizes)
        row("At random", *(f"{each:.3f}" for each in at_random))
        row("Picked", *(f"{each:.3f}" for each in picked))
        for budget in BUDGETS:
            goal = at_random[sizes <= budget].max()
            needed = np.interp(goal, np.maximum.accumulate(picked), sizes, right=np.nan)
            print(
                f"{goal:.3f} takes {budget} or, picked, {needed:.0f} labels: {1 - needed / budget:.0%} fewer."
            )


def accuracies(pool: Any, val: Any, seed: int, picks: bool) -> Iterator[float]:
    """After each round. A logistic regression stands in for `fit`, and the first labels cover the classes."""
    (samples, images, truth), (_, val_images, val_truth) = pool, val
    order, classes = np.random.default_rng(seed).permutation(len(truth)), truth.max() + 1
    known = [
        each for label in range(classes) for each in order[truth[order] == label][: AT_A_TIME // classes]
    ]
    spread = np.sqrt(images.var(0).sum())
    features, val_features = ((each - images.mean(0)) / spread for each in (images, val_images))
    for _ in range(max(BUDGETS) // AT_A_TIME):
        probe = LogisticRegression(C=PROBE_STRENGTH, max_iter=1000).fit(features[known], truth[known])
        yield probe.score(val_features, val_truth)
        rest = order[~np.isin(order, known)]
        tops = [
            [{"confidence": each} for each in sorted(own)[::-1]]
            for own in probe.predict_proba(features[rest])
        ]
        classified = (
            Classified(samples[each], images[each], {"row": each, "label": "", "top": top})
            for each, top in zip(rest, tops, strict=True)
        )
        chosen = [each.record["row"] for each in worth_labelling(classified, AT_A_TIME)] if picks else rest
        known += list(chosen[:AT_A_TIME])


def calibration(options: argparse.Namespace) -> None:
    """Each half of a run's validation pictures is classified with the calibration of the other.

    The columns of the foreign folders give the share that gets a label. For an unseen class of the same
    subject, train a run without that class and name its folder.
    """
    row("Run", "Pictures", "Accuracy", "ECE before", "ECE", "Labelled", *options.foreign)
    for run in map(str, options.places):
        model = open_model(run, Overrides.parse([]), reads_data=True)
        classifier, val = model.classifier(), open_scored(model).scored
        if not (classifier and classifier.calibrated_on >= FEWEST):
            raise SystemExit(f"{run} needs a calibration on {FEWEST} validation pictures or more.")
        with model.features() as store:
            held_out, scale = store.images(val), store.logit_scale
            foreign = [store.images(open_images(each, model.config.cache)) for each in options.foreign]
        rows = {class_of(name): number for number, name in enumerate(classifier.classes)}
        truth = np.array([rows[class_of(sample.label)] for sample in held_out.samples])
        figures = measured(classifier, scale, held_out.embeddings, truth)
        shares = (labelled(classifier, each.embeddings).mean() for each in foreign)
        row(run, len(truth), *(f"{figure:.3f}" for figure in (*figures, *shares)))


def measured(classifier: Classifier, scale: float, images: np.ndarray, truth: np.ndarray) -> list[float]:
    """The accuracy, the calibration error before and after, and the share that is labelled."""
    plain = replace(classifier.for_other_weights(), embeddings=classifier.embeddings, scale=scale)
    before, errors, shares = plain.confidences(images), [], []
    for seed in range(SPLITS):
        halves = np.array_split(np.random.default_rng(seed).permutation(len(truth)), 2)
        confidences = np.empty_like(before)
        for fitted_on, scored in (halves, halves[::-1]):
            fitted = calibrated(plain, images[fitted_on], truth[fitted_on, None], fitted_on)
            confidences[scored] = fitted.confidences(images[scored])
            shares.append(labelled(fitted, images[scored]).mean())
        errors.append(calibration_error(confidences, truth))
    accuracy = (before.argmax(1) == truth).mean()
    return [accuracy, calibration_error(before, truth), np.mean(errors), np.mean(shares)]


def calibration_error(confidences: np.ndarray, truth: np.ndarray) -> float:
    top = confidences.max(1)
    gaps = top - (confidences.argmax(1) == truth)
    return np.abs(np.bincount(np.minimum(BINS * top, BINS - 1).astype(int), gaps)).sum() / len(truth)


def labelled(classifier: Classifier, images: np.ndarray) -> np.ndarray:
    return np.array([record["label"] is not None for record in classifier.records(images)])


if __name__ == "__main__":
    main()
