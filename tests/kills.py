"""Kill a run at random moments, resume it each time, and compare it bit for bit with an unbroken run.

    python tests/kills.py --kills 100

Each trial is a new run that gets one SIGKILL. The last line counts the kills that fell in a save.
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import processes

RUN = [
    "model=tiny",
    "data=demo",
    "device=cpu",
    "precision=fp32",
    "train.batch_size=8",
    "train.steps=12",
    "memory.chunk_size=3",
    "model.patch_dropout=0.5",
    "checkpoint.every_steps=2",
    "eval.every_steps=6",
    "data.workers=0",
]


def start_run(run):
    """Returns once there is a run to resume."""
    started = processes.command("train", *RUN, f"run.dir={run}")
    started.wait_until((run / "config.yaml").exists)
    return started.process


def result(run):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    logged = [(line["step"], line.get("loss"), line.get("eval")) for line in lines]
    return (run / "model" / "open_clip_model.safetensors").read_bytes(), logged


def kill_and_resume(run, delay, workers):
    """Where the kill fell; None if the run was over by then."""
    process = start_run(run)
    process.join(delay)
    process.kill()
    process.join()
    if process.exitcode != -signal.SIGKILL or (run / "summary.json").exists():
        return None
    moment = "in_a_save" if any(run.glob("checkpoints/.*")) or any(run.glob(".model*")) else "between_saves"
    resumed = processes.command("resume", f"ckpt={run}", f"data.workers={workers}")
    assert resumed.wait() == 0, resumed.output
    return moment


def run_trials(kills, seed):
    rng, counts = random.Random(seed), Counter(kills=0, identical=0)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        unbroken, run = Path(folder, "unbroken"), Path(folder, "killed")
        process, began = start_run(unbroken), time.time()
        process.join()
        duration, expected = (unbroken / "summary.json").stat().st_mtime - began, result(unbroken)
        while counts["kills"] < kills:
            if moment := kill_and_resume(run, rng.uniform(0, duration), workers=rng.randrange(3)):
                counts.update({"kills": 1, moment: 1, "identical": result(run) == expected})
            shutil.rmtree(run)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    counts = run_trials(options.kills, options.seed)
    print(json.dumps(counts))
    sys.exit(counts["identical"] != counts["kills"])


if __name__ == "__main__":
    main()
