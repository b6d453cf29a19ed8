"""From `train` or `resume` to a launch on every rank. The process that only starts ranks imports no torch."""

import contextlib
import time
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from clipft.checkpoint.format import Checkpoint
from clipft.checkpoint.locate import Origin, locate
from clipft.checkpoint.run_folder import RunFolder
from clipft.config import saved
from clipft.config.checks import finalize
from clipft.config.compose import Overrides
from clipft.config.convert import from_plain, replaced
from clipft.config.schema import Config, MemoryConfig
from clipft.errors import ConfigError
from clipft.parallel.job import Job
from clipft.parallel.local import run_ranks
from clipft.reporting import console

ENDED = ("finished", "stopped_early")


@dataclass(frozen=True)
class Request:
    config: Config
    origin: Origin | None = None  # None starts from the base model
    started: float = field(default_factory=time.time)

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self.origin.checkpoint if self.origin else None


def train(config: Config) -> dict[str, Any]:
    return _launch(Request(config))


def resume(ckpt: str, overrides: Overrides) -> dict[str, Any]:
    started, run_dir = time.time(), overrides.touched.get("run.dir")
    origin = locate(ckpt, run_dir, with_optimizer=True)
    before, withheld = _last_launched(origin)
    config = saved.for_resume(before, withheld, overrides)
    config = replaced(config, {"run.dir": run_dir or (origin.run and str(origin.run.path))})
    if origin.run and _has_ended(origin, before, config):
        _say_how_to_extend(origin.run)
        return origin.run.summary
    return _launch(Request(config, origin, started))


def for_inference(ckpt: str | None, overrides: Overrides, *, reads_data: bool) -> Request:
    """A checkpoint's model, or with no `ckpt` the model that the overrides name."""
    touched = overrides.touched
    if ckpt is None and any(key in touched for key in ("model.name", "model.backend")):
        return Request(finalize(overrides.compose()))
    origin = locate(ckpt or "latest", touched.get("run.dir"), with_optimizer=False)
    if origin.checkpoint is None:
        raise ConfigError(
            f"{origin.run and origin.run.path} has no checkpoint yet. Continue it with `clipft resume`."
        )
    plain, withheld = origin.saved_config()
    # The run's budgets still hold; its device and its levers say nothing about this job.
    fresh, trained = Config(), from_plain(Config, plain)
    budgets = MemoryConfig(budget=trained.memory.budget, host_budget=trained.memory.host_budget)
    before = replace(trained, device=fresh.device, precision=fresh.precision, memory=budgets)
    return Request(saved.for_inference(before, withheld, overrides, reads_data=reads_data), origin)


def _last_launched(origin: Origin) -> tuple[Config, list[str]]:
    """A launch that was killed before it saved may have changed the run's length, or the data's place."""
    plain, withheld = origin.saved_config()
    in_checkpoint = from_plain(Config, plain)
    if origin.run and origin.checkpoint:
        with contextlib.suppress(ConfigError):
            plain, also_withheld = origin.run.read_config()
            if saved.is_same_training(in_checkpoint, latest := from_plain(Config, plain)):
                return latest, also_withheld
        console.warn(f"{origin.run.path / 'config.yaml'} describes another training; using the checkpoint's.")
    return in_checkpoint, withheld


def _has_ended(origin: Origin, before: Config, config: Config) -> bool:
    assert origin.run
    summary = origin.run.summary
    lengths = [(c.train.epochs, c.train.steps, c.eval.patience) for c in (before, config)]
    is_last = origin.checkpoint is not None and origin.checkpoint.state.step == summary.get("steps")
    return (
        summary.get("status") in ENDED
        and is_last
        and lengths[0] == lengths[1]
        and (origin.run.path / "model").is_dir()
    )


def _say_how_to_extend(run: RunFolder) -> None:
    steps, is_early = run.summary["steps"], run.summary["status"] == "stopped_early"
    longer = "eval.patience=null" if is_early else f"train.steps={2 * steps}"
    console.say(
        f"This run has already finished, at step {steps}; its model is in {run.path / 'model'}.\n"
        f"To extend it: clipft resume ckpt={run.path} {longer}   (or a higher train.epochs)"
    )


def _launch(request: Request) -> dict[str, Any]:
    procs = request.config.parallel.procs
    if procs > 1 and Job.from_environment().world == 1:
        return run_ranks(procs, partial(_on_this_rank, request))
    return _on_this_rank(request)


def _on_this_rank(request: Request) -> dict[str, Any]:
    from clipft.run.launch import launch

    return launch(request, Job.from_environment())


def after_restart(request: Request) -> Request:
    """torchrun and Slurm repeat the command as it was typed, which must now mean: go on."""
    try:
        origin = locate("latest", request.config.run.dir, with_optimizer=True)
        is_ours = saved.is_same_training(from_plain(Config, origin.saved_config()[0]), request.config)
    except ConfigError:
        return request
    if not (is_ours and origin.run):
        return request
    return replace(request, config=replaced(request.config, {"run.dir": str(origin.run.path)}), origin=origin)
