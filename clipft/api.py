"""The Python API. Each function takes the same `key=value` overrides as its command, or dicts of them."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from clipft.commands import eval as eval_command
from clipft.commands import export as export_command
from clipft.commands import resume as resume_command
from clipft.config.compose import Item, Overrides, take_arguments
from clipft.config.schema import Config
from clipft.run.request import config_of, for_fit, for_resume, for_train
from clipft.run.start import start
from clipft.util import allocator

Override = str | Mapping[str, Any] | list[str] | tuple[str, ...] | Config
Location = str | os.PathLike[str]


def load_config(*overrides: Override, config_dir: Location | None = None) -> Config:
    """The checked, frozen config that `train` would use."""
    return config_of(Overrides.parse(_flatten(overrides), config_dir))


def train(*overrides: Override, config_dir: Location | None = None) -> dict[str, Any]:
    """Fine-tune, and return what `summary.json` holds."""
    allocator.configure()
    return start(for_train(Overrides.parse(_flatten(overrides), config_dir)))


def fit(*overrides: Override, config_dir: Location | None = None) -> dict[str, Any]:
    """Choose a recipe within `fit.max_time`, train it, and return what `summary.json` holds."""
    allocator.configure()
    return start(for_fit(Overrides.parse(_flatten(overrides), config_dir)))


def resume(
    *overrides: Override, ckpt: Location = "latest", config_dir: Location | None = None
) -> dict[str, Any]:
    """Continue a run, and return what `summary.json` holds."""
    allocator.configure()
    arguments, rest = take_arguments(resume_command.Arguments, _flatten(overrides, ckpt=ckpt))
    return start(for_resume(arguments.ckpt, Overrides.parse(rest, config_dir)))


def evaluate(
    *overrides: Override, ckpt: Location | None = None, config_dir: Location | None = None
) -> dict[str, Any]:
    """Score a checkpoint or a base model, and return what `clipft eval --json` prints."""
    allocator.configure()
    arguments, rest = take_arguments(eval_command.Arguments, _flatten(overrides, ckpt=ckpt))
    return eval_command.evaluate(arguments, Overrides.parse(rest, config_dir))


def export(
    *overrides: Override,
    ckpt: Location | None = None,
    format: str | None = None,
    out: Location | None = None,
    alpha: float | None = None,
    config_dir: Location | None = None,
) -> Path:
    """Write a model for other tools, and return its folder."""
    allocator.configure()
    items = _flatten(overrides, ckpt=ckpt, format=format, out=out, alpha=alpha)
    arguments, rest = take_arguments(export_command.Arguments, items)
    return export_command.export(arguments, Overrides.parse(rest, config_dir))


def _flatten(overrides: tuple[Override, ...], **keywords: Any) -> list[Item]:
    items: list[Item] = [(name, value) for name, value in keywords.items() if value is not None]
    for override in overrides:
        if isinstance(override, Config):
            items.append(override)
        elif isinstance(override, Mapping):
            items += override.items()
        else:
            items += [override] if isinstance(override, str) else override
    return items
