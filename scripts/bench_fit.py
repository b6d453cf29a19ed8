"""Score `clipft fit` on the real SigLIP B/16, beside a linear probe and sentence-transformers.

    python scripts/bench_fit.py --general coco/captions.csv FOLDER [FOLDER ...]

Each folder holds `train/` and `val/` with class folders, or `train.csv` and `val.csv`. The score is top-1 for
classes, and otherwise the mean of the two R@1. `shuffled` is `fit` with the captions dealt out at random.
`fit` starts with an empty cache. `shuffled` reuses its features, and gets a third of the time.
"""

import argparse
import csv
import functools
import json
import os
import random
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import harness
from clipft.config.schema import DataConfig
from harness import clipft, clipft_json, measure, row

MODEL = "google/siglip-base-patch16-224"
PROBE_STEPS = 5


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--methods", default=",".join(METHODS))
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--general", type=Path, required=True, help="pairs that show what a model forgets")
    parser.add_argument("--template", default=DataConfig.template, help="the prompt for class folders")
    parser.add_argument("--keep", type=Path, help="a folder to move the runs of `fit` to")
    parser.add_argument("--peer-python", type=Path, help="else the peer is installed in .venv-peer")
    parser.add_argument("folders", nargs="+", type=Path)
    options = parser.parse_args()
    harness.describe_machine()
    with harness.scratch_folder() as scratch:
        bench = Bench(options, scratch)
        row("data", "method", "seconds", "base", "score", "general set", "remarks")
        for folder in options.folders:
            for method in options.methods.split(","):
                if cells := METHODS[method](bench, folder.absolute()):
                    row(folder.name, method, *(f"{c:.3f}" if isinstance(c, float) else c for c in cells))
        print(f"\nThe base model scores {bench.general('model=siglip-b-16'):.3f} on the general set.")


class Bench:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch = options, scratch
        self.template = f"data.template={options.template}"

    def fit(self, folder: Path, shuffled: bool = False) -> list[object]:
        train = self._table(folder, shuffled=True) if shuffled else part(folder, "train")
        run, minutes = self.scratch / f"{folder.name}{'-shuffled' * shuffled}", self.options.minutes
        if not shuffled:
            shutil.rmtree(os.environ["CLIPFT_CACHE"], ignore_errors=True)
        limit = f"fit.max_time={minutes / 3 if shuffled else minutes}m"
        words = *overrides(train, folder), self.template, limit, f"run.dir={run}"
        took = measure(clipft("fit", *words), every=1)
        result = json.loads((run / "summary.json").read_text())
        general = "" if shuffled else self.general(f"ckpt={run}", "base=false")
        if self.options.keep:
            (run / "output.txt").write_text(took.output)
            shutil.move(run, self.options.keep / run.name)
        remarks = f"{result['verdict']}, {harness.gib(took.host_peak)} GiB: {' '.join(result['chosen'])}"
        return [round(took.seconds), score(result["before"]), score(result["after"]), general, remarks]

    def probe(self, folder: Path) -> list[object]:
        """Logistic regression on frozen embeddings, with its penalty chosen by cross-validation."""
        from sklearn.linear_model import LogisticRegression
        from sklearn.model_selection import GridSearchCV

        if not part(folder, "train").is_dir():
            return []
        sets = list(labelled_embeddings(folder))
        search = GridSearchCV(LogisticRegression(max_iter=2000), {"C": np.logspace(0, 4, 5)}, cv=4)
        return ["", "", float(search.fit(*sets[0]).score(*sets[1])), "", f"C={search.best_params_['C']:g}"]

    def peer(self, folder: Path) -> list[object]:
        """As many steps as fit in the time, going by a few that are timed first."""
        if not (python := harness.peer_python(self.options.peer_python)):
            return []
        step, overhead = self._peer_speed
        steps, out = int((60 * self.options.minutes - overhead) / step), self.scratch / "peer"
        took = measure(peer_command(python, self._table(folder), steps, out), every=1)
        model = "model=transformers", f"model.name={out}"
        scores = clipft_json("eval", *model, self.template, f"data.val={part(folder, 'val')}")
        cells = [round(took.seconds), "", score(scores), self.general(*model), f"{steps} steps of 16"]
        shutil.rmtree(out)
        return cells

    def general(self, *model: str) -> float:
        return score(clipft_json("eval", *model, f"data.val={self.options.general.absolute()}"))

    @functools.cached_property
    def _peer_speed(self) -> tuple[float, float]:
        python, out = harness.peer_python(self.options.peer_python), self.scratch / "timing"
        took = measure(peer_command(python, self._table(self.options.folders[0]), PROBE_STEPS, out), every=1)
        shutil.rmtree(out)
        step = float(took.output.split()[-1])
        return step, took.seconds - PROBE_STEPS * step

    def _table(self, folder: Path, shuffled: bool = False) -> Path:
        samples = list(harness.usable_samples(part(folder, "train"), template=self.options.template))
        captions = [sample.captions[0] for sample in samples]
        if shuffled:
            random.Random(0).shuffle(captions)
        with (path := self.scratch / "pairs.csv").open("w", newline="", encoding="utf-8") as file:
            pairs = zip((sample.picture.path for sample in samples), captions, strict=True)
            csv.writer(file).writerows([("image", "caption"), *pairs])
        return path


def overrides(train: Path, folder: Path) -> list[str]:
    kind = "folder" if train.is_dir() else "table"
    return ["model=siglip-b-16", f"data={kind}", f"data.train={train}", f"data.val={part(folder, 'val')}"]


def labelled_embeddings(folder: Path) -> Iterator[tuple[np.ndarray, list[str]]]:
    """The base model's, of the training and the validation set."""
    from clipft.config.compose import Overrides
    from clipft.data.datasets import open_datasets
    from clipft.inference.open_model import open_model

    model = open_model(None, Overrides.parse(overrides(folder / "train", folder)))
    datasets = open_datasets(model.config.data, model.config.cache, model.config.seed)
    with model.features() as store:
        for found in map(store.images, (datasets.train, datasets.val)):
            yield found.embeddings, [sample.label for sample in found.samples]


def peer_command(python: Path | None, table: Path, steps: int, out: Path) -> list[object]:
    return [python or sys.executable, Path(__file__).with_name("peer_finetune.py"), MODEL, table, steps, out]


def part(folder: Path, name: str) -> Path:
    return folder / name if (folder / name).is_dir() else folder / f"{name}.csv"


def score(scores: Mapping[str, Any]) -> float:
    return scores.get("zero_shot_top1", (scores["image_to_text_r1"] + scores["text_to_image_r1"]) / 2)


METHODS = {
    "fit": Bench.fit,
    "probe": Bench.probe,
    "shuffled": functools.partial(Bench.fit, shuffled=True),
    "peer": Bench.peer,
}

if __name__ == "__main__":
    main()
