"""Score `clipft fit` on the real SigLIP B/16, beside a linear probe and other libraries' fine-tunes.

    python scripts/bench_fit.py --general coco/captions.csv FOLDER [FOLDER ...]
    python scripts/bench_fit.py --methods fit,metric-learning --key data.item_key=folder FOLDER

Each folder holds `train/` and `val/` with class folders, or `train.csv` and `val.csv`. The score is top-1 for
classes, R@1 for items, and otherwise the mean of the two R@1. `fit` starts with an empty cache. `shuffled` is
`fit` with the captions dealt out at random, which reuses its features and gets a third of the time. The other
methods are those of `peer_finetune.py`. Each row is printed as it ends.
"""

import argparse
import csv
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
from clipft.config.checks import default_metric
from clipft.config.schema import DataConfig
from harness import clipft, clipft_json, measure, row

MODEL = "google/siglip-base-patch16-224"
PROBE_STEPS = 5
PEERS = Path(__file__).with_name("peer_finetune.py")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--methods", default="fit,probe,shuffled,sentence-transformers,plain")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seeds", default="0,1", help="for `fit`")
    parser.add_argument("--shots", type=int, help="train on only this many pictures of each class")
    parser.add_argument("--general", type=Path, help="pairs that show what a model forgets")
    parser.add_argument("--template", default=DataConfig.template, help="the prompt for class folders")
    parser.add_argument("--key", action="append", default=[], help="a `data` key, like data.item_key=folder")
    parser.add_argument("--keep", type=Path, help="a folder to move the runs of `fit` to")
    parser.add_argument("--peer-python", type=Path, help="else the peer is installed in .venv-peer")
    parser.add_argument("folders", nargs="+", type=Path)
    options = parser.parse_args()
    harness.describe_machine()
    with harness.scratch_folder() as scratch:
        bench = Bench(options, scratch)
        row("data", "method", "seconds", "base", "score", "general set", "remarks")
        for folder in options.folders:
            folder = with_shots(folder, options.shots, scratch) if options.shots else folder.absolute()
            for method in options.methods.split(","):
                for cells in METHODS[method](bench, folder):
                    row(folder.name, method, *(f"{c:.3f}" if isinstance(c, float) else c for c in cells))
        if options.general:
            print(f"\nThe base model scores {bench.general('model=siglip-b-16'):.3f} on the general set.")


class Bench:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch = options, scratch
        self.keys = f"data.template={options.template}", *options.key

    def fit(self, folder: Path) -> Iterator[list[object]]:
        return (self._fit(folder, seed) for seed in self.options.seeds.split(","))

    def shuffled(self, folder: Path) -> Iterator[list[object]]:
        yield self._fit(folder, "0", shuffled=True)

    def _fit(self, folder: Path, seed: str, shuffled: bool = False) -> list[object]:
        train = self._table(folder, shuffled=True) if shuffled else part(folder, "train")
        run, minutes = (
            self.scratch / f"{folder.name}-{'shuffled' if shuffled else seed}",
            self.options.minutes,
        )
        if not shuffled:
            shutil.rmtree(os.environ["CLIPFT_CACHE"], ignore_errors=True)
        limit = f"fit.max_time={minutes / 3 if shuffled else minutes}m"
        words = *overrides(train, folder), *self.keys, limit, f"seed={seed}", f"run.dir={run}"
        took = measure(clipft("fit", *words), every=1)
        result = json.loads((run / "summary.json").read_text())
        general = "" if shuffled else self.general(f"ckpt={run}", "base=false")
        if self.options.keep:
            (run / "output.txt").write_text(took.output)
            shutil.move(run, self.options.keep / run.name)
        remarks = f"{result['verdict']}, {harness.gib(took.host_peak)} GiB: {' '.join(result['chosen'])}"
        return [round(took.seconds), score(result["before"]), score(result["after"]), general, remarks]

    def probe(self, folder: Path) -> Iterator[list[object]]:
        """Logistic regression on frozen embeddings, with its penalty chosen by cross-validation."""
        from sklearn.linear_model import LogisticRegression
        from sklearn.model_selection import GridSearchCV

        if not part(folder, "train").is_dir():
            return
        sets = list(labelled_embeddings(folder))
        search = GridSearchCV(LogisticRegression(max_iter=2000), {"C": np.logspace(0, 4, 5)}, cv=4)
        yield ["", "", float(search.fit(*sets[0]).score(*sets[1])), "", f"C={search.best_params_['C']:g}"]

    def sentence_transformers(self, folder: Path) -> Iterator[list[object]]:
        """As many steps as fit in the time, going by a few that are timed first."""
        if python := harness.peer_python(self.options.peer_python):
            command = [python, PEERS, "sentence-transformers", MODEL, self._table(folder)]
            took = measure([*command, PROBE_STEPS, self.scratch / "other"], every=1)
            shutil.rmtree(self.scratch / "other")
            step = float(took.output.split()[-1])
            steps = int((60 * self.options.minutes - (took.seconds - PROBE_STEPS * step)) / step)
            yield self._scored(folder, [*command, steps])

    def plain(self, folder: Path, peer: str = "plain") -> Iterator[list[object]]:
        python = sys.executable if peer == "plain" else harness.peer_python(self.options.peer_python)
        if python and part(folder, "train").is_dir():
            yield self._scored(
                folder, [python, PEERS, peer, MODEL, folder / "train", 60 * self.options.minutes]
            )

    def _scored(self, folder: Path, command: list[object]) -> list[object]:
        """The scoring is not counted in the time."""
        took = measure([*command, out := self.scratch / "other"], every=1)
        model = "model=transformers", f"model.name={out}"
        scores = clipft_json("eval", *model, *self.keys, f"data.val={part(folder, 'val')}")
        cells = [round(took.seconds), "", score(scores), self.general(*model), took.output.splitlines()[-2]]
        shutil.rmtree(out)
        return cells

    def general(self, *model: str) -> float | str:
        if not self.options.general:
            return ""
        return score(clipft_json("eval", *model, f"data.val={self.options.general.absolute()}"))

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


def with_shots(folder: Path, shots: int, scratch: Path) -> Path:
    """A copy with a seeded choice of each class's training pictures."""
    copy = scratch / f"{folder.name}-{shots}-shots"
    shutil.copytree(folder / "val", copy / "val")
    for label in sorted((folder / "train").iterdir()):
        (copy / "train" / label.name).mkdir(parents=True)
        for path in random.Random(0).sample(sorted(label.iterdir()), shots):
            shutil.copy(path, copy / "train" / label.name)
    return copy


def part(folder: Path, name: str) -> Path:
    return folder / name if (folder / name).is_dir() else folder / f"{name}.csv"


def score(scores: Mapping[str, Any]) -> float:
    return scores[default_metric(scores)]


METHODS = {
    "fit": Bench.fit,
    "probe": Bench.probe,
    "shuffled": Bench.shuffled,
    "sentence-transformers": Bench.sentence_transformers,
    "plain": Bench.plain,
    "metric-learning": lambda bench, folder: bench.plain(folder, "metric-learning"),
}

if __name__ == "__main__":
    main()
