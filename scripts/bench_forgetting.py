"""Show whether `fit`'s drift follows real forgetting, on the real SigLIP B/16.

    python scripts/bench_forgetting.py FOLDER GENERAL [GENERAL ...]

The heads are trained on `FOLDER/train` at several rates, some of them too high. Each blend is then scored on
every general set, which is a table of captions or a folder of classes. Pictures are encoded once.
"""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from scipy.stats import spearmanr

import harness
from bench_fit import score
from clipft.config.compose import Overrides
from clipft.config.convert import replaced
from clipft.config.schema import DataConfig
from clipft.data.datasets import open_dataset
from clipft.fitting.criterion import may_have_forgotten
from clipft.fitting.record import Trial
from clipft.fitting.trials import TrialRunner
from clipft.reporting import console
from clipft.run.data import open_data
from clipft.run.launch import Launch
from clipft.run.request import Request, for_train
from clipft.run.start import start
from clipft.run.trainer import Trainer, with_trainer
from clipft.util.signals import StopSignals
from harness import row

RECIPE = "tune=head loss.kind=softmax loss.extra_captions=all loss.smoothing=0.1 train.batch_size=32"
RATES, BLENDS = (3e-4, 1e-3, 3e-3), (0.4, 0.7, 1.0)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cache", type=Path, help="a cache that may already hold the pictures' features")
    parser.add_argument("folder", type=Path)
    parser.add_argument("general", nargs="+", type=Path)
    options = parser.parse_args()
    with harness.scratch_folder() as scratch:
        data = "data=folder", f"data.train={options.folder}/train", "data.val_fraction=0.1", "data.workers=0"
        words = "model=siglip-b-16", *data, *RECIPE.split(), "train.steps=100", f"run.dir={scratch}/run"
        config = for_train(Overrides.parse([*words, f"cache.dir={options.cache or scratch}"]))
        start(Request(config), partial(compare, options.general))


def compare(general: list[Path], launch: Launch) -> dict[str, Any]:
    with console.quiet():
        data, results = open_data(launch), []
    row("text head", "rate", "blend", "drift", *(f"lost on {path.parent.name}" for path in general))
    for text_blocks in (0, None):
        for rate in RATES:
            config = replaced(launch.config, {"optim.lr": rate, "tune.text_blocks": text_blocks})
            with console.quiet():
                found = with_trainer(replace(launch, config=config), data, partial(train_and_score, general))
            for blend, figures in zip(BLENDS, found, strict=True):
                row("frozen" if text_blocks == 0 else "trained", rate, blend, *(f"{x:.3f}" for x in figures))
            results += found
    drifts, *losses = zip(*results, strict=True)
    for path, lost in zip(general, losses, strict=True):
        passed = [
            each for drift, each in zip(drifts, lost, strict=True) if not may_have_forgotten(drift, "head")
        ]
        print(
            f"{path}: rank correlation {spearmanr(drifts, lost).statistic:.2f}. The {len(passed)} models "
            f"with no warning lose at most {max(passed):.3f}"
        )
    return {}


def train_and_score(general: list[Path], trainer: Trainer) -> list[list[float]]:
    """For each blend, its drift and what it has lost on each general set."""
    stops, runner, trial = (
        trainer.stop_conditions(StopSignals()),
        TrialRunner(minds_drift=True),
        Trial({}),
    )
    trainer.rehearse(stops)
    runner.fill_in(trial, [runner.assess(trainer, trainer.data.validation, BLENDS, stops.check)], "head")
    sets = [open_dataset((str(path.absolute()),), DataConfig(), trainer.config.cache) for path in general]

    def scores(blend: float) -> list[float]:
        with trainer.evaluator(blend, stops.check) as evaluator:
            return [score(replace(evaluator, classes=None).score(each).plain()) for each in sets]

    base = scores(0.0)
    return [
        [each.drift, *(before - now for before, now in zip(base, scores(each.blend), strict=True))]
        for each in trial.candidates
    ]


if __name__ == "__main__":
    main()
