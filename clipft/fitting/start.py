"""What `clipft fit` asks of a launch, and how `resume` continues it. Imports no torch."""

import time
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from clipft.checkpoint.resolve import new_config
from clipft.config.checks import LEARNING_RATES, refuse_idle
from clipft.config.compose import Overrides
from clipft.config.convert import replaced
from clipft.config.recipes import as_overrides
from clipft.config.schema import Config, FitConfig
from clipft.fitting.record import FitRecord
from clipft.run.request import Request
from clipft.run.start import start
from clipft.util.hashing import digest_of

if TYPE_CHECKING:
    from clipft.run.launch import Launch

VALIDATION_SHARE = 0.15  # at first; the size of the data and the time then adjust it
_NOT_FOR_TRAIN = ("fit.max_time", "fit.keep_general", "run.dir")
_LENGTH_KEYS = ("train.epochs", "train.steps")


def config_for_fit(overrides: Overrides) -> Config:
    data = overrides.compose().data
    if data.val_fraction is None and not data.val and data.kind != "demo":
        overrides = replace(overrides, values=overrides.values | {"data.val_fraction": VALIDATION_SHARE})
    config = new_config(overrides)
    # The trials always have pictures to score.
    refuse_idle([replaced(config, {"fit": FitConfig(), "data.val_fraction": VALIDATION_SHARE})])
    return config


def start_fit(overrides: Overrides, started: float | None = None) -> dict[str, Any]:
    started, config, stated = started or time.time(), config_for_fit(overrides), overrides.stated
    if overrides.compose().data.val_fraction is None:
        stated = [key for key in stated if key != "data.val_fraction"]
    own = {key: value for key, value in overrides.values.items() if key in stated}
    typed = as_overrides(overrides.choices | {key: own[key] for key in own if key not in _NOT_FOR_TRAIN})
    if overrides.config_dir:
        typed.append(f"--config-dir={overrides.config_dir}")
    request = Request(config, started=started, name=digest_of("fit", typed, config.fit.keep_general))
    return start(request, partial(_on_one_rank, FitRecord(typed, stated), {}))


def resume(request: Request, overrides: Overrides) -> dict[str, Any]:
    """Any run. One that `fit` began stays under its clock, and more time lets it go on after its end."""
    if not (request.origin and request.origin.run and (record := FitRecord.read(request.origin.run.path))):
        return start(request)
    lengths = {key: overrides.touched[key] for key in _LENGTH_KEYS if key in overrides.touched}
    if record.has_abandoned and record.max_time and "fit.max_time" not in overrides.touched:
        # The config is still that of the abandoned run's checkpoint.
        request = replace(request, config=replaced(request.config, {"fit.max_time": record.max_time}))
    if request.has_ended and record.outlook and request.config.fit.max_time > record.max_time:
        request = replace(request, has_ended=False)
    return start(request, partial(_on_one_rank, record, lengths))


def _on_one_rank(record: FitRecord, lengths: dict[str, Any], launch: "Launch") -> dict[str, Any]:
    from clipft.fitting.phases import fit

    if launch.origin and (run := launch.origin.run):  # a restart repeats the first command, but must go on
        record = launch.group.first(partial(FitRecord.read, run.path)) or record
    if lengths:  # these are no longer for `fit` to choose
        typed = [word for word in record.typed if word.partition("=")[0] not in _LENGTH_KEYS]
        record.fixed, record.typed = [*record.fixed, *lengths], [*typed, *as_overrides(lengths)]
        record.most_steps, record.outlook = 0, ""
        for settings in filter(None, (record.chosen, record.fallback)):
            settings.pop("train.steps", None)
    config = launch.config
    if not (record.chosen or record.has_abandoned) and config.optim.lr != LEARNING_RATES[config.tune.mode]:
        record.fixed = [*{*record.fixed, "optim.lr"}]  # a preset's, as `tiny` has for its random weights
    return fit(launch, record)
