"""Measure a run's calibration, and which pictures it declines.

    python scripts/bench_classify.py RUN [RUN ...] [--foreign FOLDER ...]

The run's validation pictures are split into random halves. Each half is classified with the calibration
and the thresholds of the other, and each figure is the mean of 20 such splits. Foreign pictures are
classified as `clipft classify` does it. The columns of those folders give the share that gets a label.
For an unseen class of the same subject, train a run without that class and name its folder.
"""

import argparse
from dataclasses import replace

import numpy as np

from clipft.checkpoint.classifier import Classifier
from clipft.config.compose import Overrides
from clipft.data.datasets import open_images
from clipft.data.sources.labels import class_of
from clipft.inference.classifying import calibrated
from clipft.inference.open_model import open_model
from clipft.run.data import open_scored
from harness import row

SPLITS, BINS, FEWEST = 20, 10, 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--foreign", nargs="*", default=[])
    options = parser.parse_args()
    row("Run", "Pictures", "Accuracy", "ECE before", "ECE", "Labelled", *options.foreign)
    for run in options.runs:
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
