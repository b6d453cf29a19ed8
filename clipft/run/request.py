"""What a command asks for: a config, and the run or checkpoint that it starts from. Imports no torch."""

import contextlib
import time
from dataclasses import dataclass, field, replace

from clipft.checkpoint.fit_record import FitRecord
from clipft.checkpoint.format import Checkpoint
from clipft.checkpoint.locate import Origin, locate
from clipft.config import saved
from clipft.config.checks import finalize
from clipft.config.compose import Overrides
from clipft.config.convert import from_plain, replaced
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


def for_fit(overrides: Overrides) -> Request:
    started, config = time.time(), finalize(overrides.compose())
    own = {key: value for key, value in overrides.values.items() if key not in ("fit.max_time", "run.dir")}
    typed = as_overrides(overrides.choices | own)
    typed += [f"--config-dir={overrides.config_dir}"] if overrides.config_dir else []
    return Request(config, started=started, fit=FitRecord(typed, overrides.stated))


def for_resume(ckpt: str, overrides: Overrides) -> Request:
    started, run_dir = time.time(), overrides.touched.get("run.dir")
    origin = locate(ckpt, run_dir, with_optimizer=True)
    before, withheld = _last_launched(origin)
    config = saved.for_resume(before, withheld, overrides)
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
    touched = overrides.touched
    if ckpt is None and any(key in touched for key in ("model.name", "model.backend")):
        return Request(finalize(overrides.compose()))
    origin = locate(ckpt or "latest", touched.get("run.dir"), with_optimizer=False)
    if origin.checkpoint is None:
        raise ConfigError(
            f"{origin.run and origin.run.path} has no checkpoint yet. Continue it with `clipft resume`."
        )
    plain, withheld = origin.saved_config()
    # The run's budgets still hold; its device and its memory settings say nothing about this job.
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
    try:
        origin = locate("latest", request.config.run.dir, with_optimizer=True)
        config, fit = request.config, FitRecord.read(origin.run.path) if origin.run and request.fit else None
        if fit and fit.chosen and origin.checkpoint and not request.checkpoint:
            config = with_recipe(config, fit.fixed, fit.chosen)
        is_ours = saved.is_same_training(from_plain(Config, origin.saved_config()[0]), config)
        is_ours = is_ours or bool(
            fit and request.fit and fit.typed == request.fit.typed and not origin.checkpoint
        )
    except ConfigError:
        return request
    if not (is_ours and origin.run):
        return request
    return replace(request, config=config, origin=origin, fit=fit or request.fit).in_folder(
        str(origin.run.path)
    )
