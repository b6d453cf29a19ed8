"""Find the undamaged checkpoint that `ckpt=` names."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clipft.checkpoint.bucket import Bucket, is_bucket
from clipft.checkpoint.format import MANIFEST, STATE, Checkpoint
from clipft.checkpoint.run_folder import RUNS, RunFolder, slurm_job
from clipft.errors import ConfigError
from clipft.reporting import console
from clipft.util import files


@dataclass(frozen=True)
class Origin:
    """A run that was killed before its first save has no checkpoint; a copied checkpoint has no run."""

    run: RunFolder | None
    checkpoint: Checkpoint | None

    def saved_config(self) -> tuple[Any, list[str]]:
        if self.checkpoint:
            return self.checkpoint.state.config, self.checkpoint.state.withheld
        assert self.run
        return self.run.read_config()


def locate(ckpt: str, run_dir: str | None) -> Origin:
    """Where `resume` goes on from. For a run, that is its last checkpoint that is whole."""
    origin = find(ckpt, run_dir, to_resume=True)
    if origin.run and not origin.checkpoint:
        return Origin(origin.run, _latest(origin.run, with_optimizer=True))
    return origin


def find(ckpt: str, run_dir: str | None, *, to_resume: bool = False) -> Origin:
    """It has a checkpoint only if `ckpt` names one."""
    is_remote, checkpoint = is_bucket(ckpt), None
    if ckpt in ("latest", "best"):
        run, is_remote = run_named(run_dir) if run_dir else _newest_run(), is_bucket(run_dir or "")
    else:
        path = _fetched(ckpt) if is_remote else Path(ckpt).expanduser().absolute()
        if (path / MANIFEST).exists() or (path / STATE).exists():
            run, checkpoint = RunFolder(path.parent.parent), Checkpoint(path)
        else:
            run = run_at(path)
    if to_resume and not is_remote and (bucket := Bucket.of(run)):  # another machine may have continued it
        bucket.fetch(checkpoint.state.step if checkpoint else None, keeps_local=True)
    if ckpt == "best" and not (checkpoint := _best(run)):
        raise ConfigError(
            f"No checkpoint of {run.path} has been scored, so none is the best. Use ckpt=latest.\n"
            "A run with data.val and eval.every_steps keeps its best one."
        )
    if not checkpoint:
        return Origin(run, None)
    if damage := checkpoint.damage(with_optimizer=to_resume):
        raise ConfigError(
            f"{checkpoint.path} is damaged: {damage}.\nName its run folder to use an earlier one."
        )
    return Origin(run if checkpoint.path.parent.name == "checkpoints" and run.header else None, checkpoint)


def best_checkpoint(run: RunFolder) -> Checkpoint | None:
    """The one that scored best, or else the last."""
    if best := _best(run):
        if not (damage := best.damage(with_optimizer=False)):
            return best
        console.warn(f"{best.path} scored best, but is damaged: {damage}.")
    return _latest(run, with_optimizer=False)


def _fetched(url: str) -> Path:
    url, _, step = url.rstrip("/").partition("/checkpoints/step-")
    run = Bucket(url).fetch(int(step) if step.isdecimal() else None)
    return run.path / f"checkpoints/step-{step}" if step else run.path


def run_named(location: str) -> RunFolder:
    return run_at(Bucket(location).fetch().path if is_bucket(location) else Path(location))


def run_at(path: Path) -> RunFolder:
    run = RunFolder(path.expanduser().absolute())
    if not run.is_run:
        raise ConfigError(
            f"{path} is neither a run folder nor a checkpoint.\n"
            "ckpt= takes latest, best, a run folder or a checkpoint folder."
        )
    run.header  # noqa: B018 (refuses a newer format)
    return run


def runs_to_restart() -> list[RunFolder]:
    """The newest first. Another Slurm job's run is never ours, even with the same settings."""
    runs = _runs()
    jobs = [files.read_json(run.path / "run.json").get("job") for run in runs]
    own = [run for run, job in zip(runs, jobs, strict=True) if job == slurm_job()]
    return own or [run for run, job in zip(runs, jobs, strict=True) if job is None]


def _runs() -> list[RunFolder]:
    folders = (path for pattern in ("*", "*/*") for path in RUNS.absolute().glob(pattern))
    runs = [run for run in map(RunFolder, folders) if run.is_run]
    return sorted(runs, key=lambda run: -max(path.stat().st_mtime for path in run.path.glob("[!.]*")))


def _newest_run() -> RunFolder:
    if not (runs := (int(os.environ.get("SLURM_RESTART_COUNT", 0)) and runs_to_restart()) or _runs()):
        raise ConfigError(f"There is no run under ./{RUNS}. Name one with ckpt=FOLDER.")
    # A start that failed before its first step must not hide the run before it.
    return next((run for run in runs if run.checkpoints() or run.summary.get("status") != "failed"), runs[0])


def _latest(run: RunFolder, with_optimizer: bool) -> Checkpoint | None:
    damaged: list[str] = []
    for checkpoint in reversed(run.checkpoints().values()):
        if not (damage := checkpoint.damage(with_optimizer=with_optimizer)):
            for problem in damaged:
                console.warn(f"{problem}. Falling back to {checkpoint.path.name}.")
            return checkpoint
        damaged.append(f"{checkpoint.path} is damaged: {damage}")
    if damaged:
        raise ConfigError(
            "\n".join([*damaged, "No checkpoint of this run is whole. Copy it again from its source."])
        )
    return None


def _best(run: RunFolder) -> Checkpoint | None:
    return run.checkpoints().get(run.header.get("best_step") or -1)
