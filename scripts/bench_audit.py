"""Measure how many swapped labels `clipft audit` finds, beside cleanlab on the same embeddings.

    python scripts/bench_audit.py [--model siglip-b-16] [--seeds 0 1 2 3 4] FOLDER ...

Each folder has a subfolder for each class. A tenth of its labels are swapped at random, in a table. The score
is the share of those that are among as many top suspects. Each picture is encoded once, into the cache.
cleanlab is no dependency of clipft, so install it first. It gets a logistic regression's cross-validated
probabilities, as its tutorials advise.
"""

import argparse
import contextlib
import csv
import io
import tempfile
from pathlib import Path

import numpy as np
from cleanlab.rank import get_label_quality_scores
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict

import clipft
from clipft.config.compose import Overrides
from clipft.data.datasets import open_images
from clipft.inference.open_model import open_model
from clipft.reporting import console
from harness import describe_machine, row

STRENGTHS = (1, 10, 100)  # the regression's C. The best is reported, which favours cleanlab.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--model", default="siglip-b-16")
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    options = parser.parse_args()
    describe_machine()
    row("Data", "Pictures", "clipft", "cleanlab", "Right suggestion", "Right labels listed")
    for folder in options.folders:
        model = open_model(None, Overrides.parse([f"model={options.model}"]))
        with console.quiet(), model.features() as store:
            found = store.images(open_images(str(folder.absolute()), model.config.cache))
        del store
        paths = np.array([sample.name for sample in found.samples])
        results = [compare(options.model, paths, found.embeddings, seed) for seed in options.seeds]
        ours, suggested, listed, *theirs = np.transpose(results)
        cells = ours, max(theirs, key=np.mean), suggested, listed
        row(folder, len(paths), *(f"{c.mean():.3f} ({c.min():.2f} to {c.max():.2f})" for c in cells))


def compare(model: str, paths: np.ndarray, embeddings: np.ndarray, seed: int) -> list[float]:
    names, truth = np.unique([Path(path).parent.name for path in paths], return_inverse=True)
    random, given = np.random.default_rng(seed), truth.copy()
    swapped = random.choice(len(paths), len(paths) // 10, replace=False)
    given[swapped] = (truth[swapped] + random.integers(1, len(names), len(swapped))) % len(names)
    right = dict(zip(paths[swapped], names[truth[swapped]], strict=True))

    with tempfile.TemporaryDirectory() as home, console.quiet(), contextlib.redirect_stdout(io.StringIO()):
        with open(f"{home}/labels.csv", "w", newline="") as file:
            csv.writer(file).writerows([("image", "label"), *zip(paths, names[given], strict=True)])
        issues = clipft.audit(f"model={model}", "data=table", f"data.train={file.name}", out=f"{home}/audit")
    suspects = [issue for issue in issues if issue["kind"] == "label"]
    results = [
        sum(issue["image"] in right for issue in suspects[: len(right)]) / len(right),
        sum(right.get(issue["image"]) == issue["suggestion"] for issue in suspects) / len(right),
        sum(issue["image"] not in right for issue in suspects) / (len(paths) - len(right)),
    ]
    for strength in STRENGTHS:
        regression = LogisticRegression(C=strength, max_iter=1000)
        probabilities = cross_val_predict(regression, embeddings, given, method="predict_proba")
        worst = np.argsort(get_label_quality_scores(given, probabilities))[: len(swapped)]
        results.append(np.isin(worst, swapped).mean())
    return results


if __name__ == "__main__":
    main()
