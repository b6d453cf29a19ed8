"""What a command asks for: a config, and the run or checkpoint that it starts from. Imports no torch."""

import contextlib
import time
from dataclasses import dataclass, field, replace

from clipft.checkpoint.locate import Origin, locate, run_named, runs_to_restart
from clipft.checkpoint.resolve import last_launched, new_config, with_own_data
from clipft.checkpoint.run_folder import CORRECTIONS, OWN_WEIGHTS
from clipft.config import saved
from clipft.config.checks import LOCATION_KEYS, refuse_idle
from clipft.config.compose import Overrides
from clipft.config.convert import lookup, replaced
from clipft.config.model_folders import result_of
from clipft.config.schema import Config
from clipft.errors import ConfigError
from clipft.reporting import console


@dataclass(frozen=True)
class Request:
    config: Config
    origin: Origin | None = None  # None starts from the base model
    started: float = field(default_factory=time.time)
    has_ended: bool = False  # a resume of a run with nothing left to do
    name: str | None = None  # lets a restart know its run, if the run's config is not the one asked for


def for_train(overrides: Overrides) -> Config:
    config = new_config(overrides)
    refuse_idle([config])
    return config


def for_resume(ckpt: str, overrides: Overrides) -> Request:
    started, run_dir = time.time(), overrides.touched.get("run.dir")
    origin = locate(ckpt, run_dir)
    before, withheld = last_launched(origin)
    config = saved.for_resume(before, withheld, overrides)
    if config.data.corrections:  # another file takes the place of the user's own, and not of a run's
        passed_on = [path for path in before.data.corrections if path.endswith(CORRECTIONS)]
        config = replaced(
            config, {"data.corrections": tuple(dict.fromkeys([*passed_on, *config.data.corrections]))}
        )
    for doubt in overrides.doubts:
        console.warn(doubt)
    config = replaced(config, {"run.dir": run_dir or (origin.run and str(origin.run.path))})
    return Request(config, origin, started, _has_ended(origin, before, config))


def _has_ended(origin: Origin, before: Config, config: Config) -> bool:
    if not (origin.run and origin.checkpoint and result_of(origin.run.path)):
        return False
    lengths = {(each.train.epochs, each.train.steps, each.eval.patience) for each in (before, config)}
    return len(lengths) == 1 and origin.checkpoint.state.step == origin.run.summary["steps"]


def after_restart(request: Request) -> Request:
    """torchrun and Slurm repeat the command as it was typed, which must now mean: go on."""
    named = request.config.run.dir
    for folder in [named] if named else [str(run.path) for run in runs_to_restart()]:
        with contextlib.suppress(ConfigError):
            if continued := _continuing(request, folder):
                return continued
    return request


def _continuing(request: Request, folder: str) -> Request | None:
    """None if that folder holds another training."""
    run, config = run_named(folder), request.config
    begun = saved.from_saved(run.read_config()[0])
    # Jobs that differ only in their data are common, and the location is no part of the comparison.
    is_same_data = config.run.dir or saved.to_saved(config)[0]["data"]["train"] == list(begun.data.train)
    if request.name and request.name == run.header.get("request"):
        config = replaced(begun, {key: lookup(config, key) for key in LOCATION_KEYS})  # with credentials
    elif not (is_same_data and saved.is_same_training(begun, config)):
        return None
    origin, changes = locate("latest", str(run.path)), {"run.dir": str(run.path)}
    if (pretrained := with_own_data(begun, origin).model.pretrained or "").endswith(OWN_WEIGHTS):
        changes["model.pretrained"] = pretrained
    return replace(request, config=replaced(config, changes), origin=origin)
