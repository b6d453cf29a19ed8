"""What a command asks for: a config, and the run or checkpoint that it starts from. Imports no torch."""

import contextlib
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from clipft.checkpoint.fit_record import FitRecord
from clipft.checkpoint.format import Checkpoint
from clipft.checkpoint.locate import Origin, locate, run_named, runs_to_restart
from clipft.checkpoint.run_folder import OWN_DATA, OWN_WEIGHTS
from clipft.config import saved
from clipft.config.checks import finalize, idle_settings
from clipft.config.compose import Overrides
from clipft.config.convert import replaced
from clipft.config.model_folders import backend_of, model_in, weights_folder
from clipft.config.recipes import as_overrides, with_recipe
from clipft.config.schema import Config, MemoryConfig
from clipft.errors import ConfigError
from clipft.reporting import console

ENDED = ("finished", "stopped_early")
LENGTH_KEYS = ("train.epochs", "train.steps")


@dataclass(frozen=True)
class Request:
    config: Config
    origin: Origin | None = None  # None starts from the base model
    started: float = field(default_factory=time.time)
    has_ended: bool = False  # a resume of a run with nothing left to do
    fit: FitRecord | None = None  # where `clipft fit` has a recipe to choose, or has chosen this one
    fit_deadline: float | None = None

    @property
    def deadline(self) -> float | None:
        """When this launch must have saved, on `time.time()`."""
        limit = self.config.train.max_time
        return min(filter(None, (limit and self.started + limit, self.fit_deadline)), default=None)

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self.origin.checkpoint if self.origin else None

    def in_folder(self, run_dir: str | None) -> "Request":
        return replace(self, config=replaced(self.config, {"run.dir": run_dir}))


def config_of(overrides: Overrides) -> Config:
    for doubt in overrides.doubts:
        console.warn(doubt)
    config = overrides.compose()
    if config.model.pretrained and (folder := weights_folder(Path(config.model.pretrained).expanduser())):
        config = _with_model_in(folder.absolute(), config, is_named="model.name" in overrides.touched)
    return finalize(config)


def _with_model_in(folder: Path, config: Config, is_named: bool) -> Config:
    """Earlier weights bring their model with them."""
    (backend, name), model = model_in(folder), config.model
    if is_named and model.name:
        are_public = not any(os.path.isabs(each.removeprefix("local-dir:")) for each in (name, model.name))
        if backend == model.backend == "custom":
            return config
        if backend != model.backend or (are_public and name != model.name and not os.path.exists(model.name)):
            raise ConfigError(f"{folder} holds {name}, and not {model.name}. Leave out model=.")
    if backend == "custom" and not model.trust_remote_code:
        raise ConfigError(
            f"{folder} needs the code of {name}. If you trust it, add model.trust_remote_code=true."
        )
    return replaced(config, {"model.backend": backend, "model.name": name})


def refuse_idle(configs: Sequence[Config], *, is_fit: bool = False) -> None:
    """In a sweep, a setting must have an effect on one of the runs."""
    idle = [idle_settings(config, is_fit=is_fit) for config in configs]
    if messages := [message for key, message in idle[0].items() if all(key in each for each in idle)]:
        raise ConfigError("\n".join([*messages, "Add what it needs, or leave it out."]))


def for_train(overrides: Overrides) -> Request:
    request = Request(config_of(overrides))
    refuse_idle([request.config])
    return request


def for_fit(overrides: Overrides) -> Request:
    started, config, stated = time.time(), config_of(overrides), overrides.stated
    refuse_idle([config], is_fit=True)
    own = {key: value for key, value in overrides.values.items() if key in stated}
    own = {key: value for key, value in own.items() if key not in ("fit.max_time", "run.dir")}
    typed = as_overrides(overrides.choices | own)
    typed += [f"--config-dir={overrides.config_dir}"] if overrides.config_dir else []
    return Request(config, started=started, fit=FitRecord(typed, stated))


def for_resume(ckpt: str, overrides: Overrides) -> Request:
    started, run_dir = time.time(), overrides.touched.get("run.dir")
    origin = locate(ckpt, run_dir, with_optimizer=True)
    before, withheld = _last_launched(origin)
    config = saved.for_resume(_with_own_data(before, origin), withheld, overrides)
    for doubt in overrides.doubts:
        console.warn(doubt)
    config = replaced(config, {"run.dir": run_dir or (origin.run and str(origin.run.path))})
    fit = FitRecord.read(origin.run.path) if origin.run else None
    if fit:  # a length that is given now is no longer for `fit` to choose
        lengths = {key: overrides.touched[key] for key in LENGTH_KEYS if key in overrides.touched}
        typed = [word for word in fit.typed if not (lengths and word.partition("=")[0] in LENGTH_KEYS)]
        fit.fixed, fit.typed = [*fit.fixed, *lengths], [*typed, *as_overrides(lengths)]
        if lengths and fit.chosen:
            fit.chosen.pop("train.steps", None)
    return Request(config, origin, started, _has_ended(origin, before, config), fit)


def for_inference(ckpt: str | None, overrides: Overrides, *, reads_data: bool) -> Request:
    """A checkpoint's model, or with no `ckpt` the model that the overrides name."""
    if ckpt and backend_of(Path(ckpt).expanduser()):
        ckpt, overrides = None, replace(overrides, values=overrides.values | {"model.pretrained": ckpt})
    touched = overrides.touched
    is_folder = Path(touched.get("model.pretrained") or "none").expanduser().is_dir()
    if ckpt is None and (is_folder or any(key in touched for key in ("model.name", "model.backend"))):
        return Request(config_of(overrides))
    origin = locate(ckpt or "latest", touched.get("run.dir"), with_optimizer=False)
    if origin.checkpoint is None:
        raise ConfigError(
            f"{origin.run and origin.run.path} has no checkpoint yet. Continue it with `clipft resume`."
        )
    plain, withheld = origin.saved_config()
    # The run's budgets still hold; its device and its memory settings say nothing about this job.
    fresh, trained = Config(), _with_own_data(saved.from_saved(plain), origin)
    budgets = MemoryConfig(budget=trained.memory.budget, host_budget=trained.memory.host_budget)
    before = replace(trained, device=fresh.device, precision=fresh.precision, memory=budgets)
    return Request(saved.for_inference(before, withheld, overrides, reads_data=reads_data), origin)


def _with_own_data(config: Config, origin: Origin) -> Config:
    """What belongs to a run has moved with it."""
    is_own = (config.model.pretrained or "").endswith(f"/{OWN_WEIGHTS}")
    if is_own and origin.run and (weights := origin.run.path / OWN_WEIGHTS).is_dir():
        config = replaced(config, {"model.pretrained": str(weights)})
    for name in ("train", "val") if origin.run else ():
        places, own = getattr(config.data, name), origin.run and origin.run.path / OWN_DATA / name
        if len(places) == 1 and places[0].endswith(f"/{OWN_DATA}/{name}") and own and own.is_dir():
            config = replaced(config, {f"data.{name}": (str(own),)})
    return config


def _last_launched(origin: Origin) -> tuple[Config, list[str]]:
    """A launch that was killed before it saved may have changed the run's length, or the data's place."""
    plain, withheld = origin.saved_config()
    in_checkpoint = saved.from_saved(plain)
    if origin.run and origin.checkpoint:
        with contextlib.suppress(ConfigError):
            plain, also_withheld = origin.run.read_config()
            if saved.is_same_training(in_checkpoint, latest := saved.from_saved(plain)):
                return replaced(
                    latest, {"data.reader_version": in_checkpoint.data.reader_version}
                ), also_withheld
        console.warn(f"{origin.run.path / 'config.yaml'} describes another training; using the checkpoint's.")
    return in_checkpoint, withheld


def _has_ended(origin: Origin, before: Config, config: Config) -> bool:
    if not origin.run:
        return False
    summary = origin.run.summary
    lengths = [(c.train.epochs, c.train.steps, c.eval.patience) for c in (before, config)]
    is_last = origin.checkpoint is not None and origin.checkpoint.state.step == summary.get("steps")
    return (
        summary.get("status") in ENDED
        and is_last
        and lengths[0] == lengths[1]
        and (origin.run.path / "model").is_dir()
    )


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
    run = run_named(folder)
    config, fit = request.config, FitRecord.read(run.path) if request.fit else None
    begun = saved.from_saved(run.read_config()[0])
    if fit and fit.chosen and not request.checkpoint:
        config = with_recipe(config, fit.fixed, fit.chosen)
    is_same_fit = bool(fit and request.fit and fit.typed == request.fit.typed)
    # Jobs that differ only in their data are common, and the location is no part of the comparison.
    is_same_data = request.config.run.dir or saved.to_saved(config)[0]["data"]["train"] == list(
        begun.data.train
    )
    if not (is_same_fit or (is_same_data and saved.is_same_training(begun, config))):
        return None
    origin = locate("latest", str(run.path), with_optimizer=True)
    config = config if origin.checkpoint else request.config
    changes = {"run.dir": str(run.path), "data.reader_version": begun.data.reader_version}
    if (pretrained := _with_own_data(begun, origin).model.pretrained or "").endswith(OWN_WEIGHTS):
        changes["model.pretrained"] = pretrained
    return replace(request, config=replaced(config, changes), origin=origin, fit=fit or request.fit)
