"""Score `clipft train` on the real SigLIP B/16, and fail if a run ends worse than the base model.

    python scripts/bench_train.py --modes head,lora FOLDER [FOLDER ...] [key=value ...]

Each folder holds `train/` and `val/` with class folders, or `train.csv` and `val.csv`. Whatever is not set
has its default.
"""

import argparse
import sys
from pathlib import Path

import harness
from harness import row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--modes", default="head,last,lora,full")
    parser.add_argument("words", nargs="+", metavar="FOLDER|key=value")
    options, verdicts = parser.parse_args(), []
    overrides = [word for word in options.words if "=" in word]
    harness.describe_machine()
    row(
        "data",
        "`tune=`",
        "steps",
        "seconds",
        "score",
        "base",
        "after",
        "95% interval of the change",
        "verdict",
    )
    with harness.scratch_folder() as scratch:
        for folder in (Path(word) for word in options.words if word not in overrides):
            kind, suffix = ("folder", "") if (folder / "train").is_dir() else ("table", ".csv")
            data = [f"data={kind}", *(f"data.{part}={folder / part}{suffix}" for part in ("train", "val"))]
            for mode in options.modes.split(","):
                run = harness.train(scratch / "run", "model=siglip-b-16", f"tune={mode}", *data, *overrides)
                result = run.summary
                scores = (f"{result[when][result['metric']]:.3f}" for when in ("before", "after"))
                interval = "{:+.3f} to {:+.3f}".format(*result["change"]["interval"])
                length = result["steps"], round(run.cost.seconds)
                row(folder.name, mode, *length, result["metric"], *scores, interval, result["verdict"])
                verdicts.append(result["verdict"])
    sys.exit("worse" in verdicts)


if __name__ == "__main__":
    main()
