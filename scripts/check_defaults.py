"""Train the real SigLIP B/16 with every default, and fail if a run ends worse than the base model.

    python scripts/check_defaults.py --modes head,lora FOLDER [FOLDER ...]

Each folder holds `train/` and `val/` with class folders, or `train.csv` and `val.csv`.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path

import harness
from harness import clipft, measure, row


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--modes", default="head,last,lora,full")
    parser.add_argument("folders", nargs="+", type=Path)
    options, verdicts = parser.parse_args(), []
    harness.describe_machine()
    row("data", "`tune=`", "steps", "score", "base", "after", "95% interval of the change", "verdict")
    with harness.scratch_folder() as scratch:
        for folder in options.folders:
            kind, suffix = ("folder", "") if (folder / "train").is_dir() else ("table", ".csv")
            data = [f"data={kind}", *(f"data.{part}={folder / part}{suffix}" for part in ("train", "val"))]
            for mode in options.modes.split(","):
                run = scratch / "run"
                measure(
                    clipft("train", "model=siglip-b-16", f"tune={mode}", *data, f"run.dir={run}"), every=1
                )
                result = json.loads((run / "summary.json").read_text())
                shutil.rmtree(run)
                scores = (f"{result[when][result['metric']]:.3f}" for when in ("before", "after"))
                interval = "{:+.3f} to {:+.3f}".format(*result["change"]["interval"])
                row(
                    folder.name, mode, result["steps"], result["metric"], *scores, interval, result["verdict"]
                )
                verdicts.append(result["verdict"])
    sys.exit("worse" in verdicts)


if __name__ == "__main__":
    main()
