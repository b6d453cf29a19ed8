"""The Python API. Each function takes the same `key=value` overrides as its command, or dicts of them."""

import contextlib
import os
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clipft.checkpoint.resolve import new_config
from clipft.commands import eval as eval_command
from clipft.commands import export as export_command
from clipft.commands import resume as resume_command
from clipft.config.compose import Item, Overrides, take_arguments
from clipft.config.schema import Config
from clipft.errors import ClipftError
from clipft.fitting.start import config_for_fit, start_fit
from clipft.reporting.in_python import called_from_python, worded
from clipft.reporting.report import Summary
from clipft.run.request import Request, for_train
from clipft.run.start import start
from clipft.util import allocator

if TYPE_CHECKING:
    from clipft.inference.model import Model

Override = str | Mapping[str, Any] | list[str] | tuple[str, ...] | Config
Location = str | os.PathLike[str]


def load_config(*overrides: Override, config_dir: Location | None = None) -> Config:
    """The checked, frozen config that `train` would use."""
    return new_config(Overrides.parse(_flatten(overrides), config_dir))


def train(
    *overrides: Override, data: Any = None, val: Any = None, config_dir: Location | None = None
) -> dict[str, Any]:
    """Fine-tune, and return what `summary.json` holds. `data` and `val` are locations or pairs."""
    with _as_a_guest():
        started, asked = time.time(), _with_data(_flatten(overrides), data, val, config_dir, for_train)
        return Summary(start(Request(for_train(asked), started=started)))


def fit(
    *overrides: Override, data: Any = None, val: Any = None, config_dir: Location | None = None
) -> dict[str, Any]:
    """As `train`, with a recipe that is chosen within `fit.max_time`."""
    with _as_a_guest():
        started = time.time()
        asked = _with_data(_flatten(overrides), data, val, config_dir, config_for_fit)
        return Summary(start_fit(asked, started))


def resume(
    *overrides: Override, ckpt: Location = "latest", config_dir: Location | None = None
) -> dict[str, Any]:
    """Continue a run, and return what `summary.json` holds."""
    with _as_a_guest():
        arguments, rest = take_arguments(resume_command.Arguments, _flatten(overrides, ckpt=ckpt))
        return Summary(resume_command.resume(arguments.ckpt, Overrides.parse(rest, config_dir)))


def evaluate(
    *overrides: Override, ckpt: Location | None = None, config_dir: Location | None = None
) -> dict[str, Any]:
    """Score a run, a checkpoint or a base model, and return what `clipft eval --json` prints."""
    with _as_a_guest():
        arguments, rest = take_arguments(eval_command.Arguments, _flatten(overrides, ckpt=ckpt))
        return eval_command.evaluate(arguments, Overrides.parse(rest, config_dir))


def audit(
    *overrides: Override,
    ckpt: Location | None = None,
    out: Location | None = None,
    config_dir: Location | None = None,
) -> Any:
    """Look for wrong labels, copies, leaks and outliers, and write them to the folder `out`."""
    with _as_a_guest():
        from clipft.commands import audit as audit_command

        arguments, rest = take_arguments(audit_command.Arguments, _flatten(overrides, ckpt=ckpt, out=out))
        return audit_command.audit(arguments, Overrides.parse(rest, config_dir))


def export(
    *overrides: Override,
    ckpt: Location | None = None,
    format: str | None = None,
    out: Location | None = None,
    alpha: float | None = None,
    push: str | None = None,
    quantize: str | None = None,
    towers: str | None = None,
    config_dir: Location | None = None,
) -> Path:
    """Write a model for other tools, and return its folder."""
    with _as_a_guest():
        items = _flatten(
            overrides,
            ckpt=ckpt,
            format=format,
            out=out,
            alpha=alpha,
            push=push,
            quantize=quantize,
            towers=towers,
        )
        arguments, rest = take_arguments(export_command.Arguments, items)
        return export_command.export(arguments, Overrides.parse(rest, config_dir))


def load(ckpt: Location = "latest", *overrides: Override) -> "Model":
    """A run, a checkpoint or an exported folder, which classifies, searches and embeds."""
    with _as_a_guest():
        from clipft.inference.model import Model
        from clipft.inference.open_model import open_model

        asked = Overrides.parse(_flatten(overrides))
        opened = open_model(os.fspath(ckpt), asked)
        return Model(opened, opened.store(), asked)


def _with_data(
    items: list[Item], data: Any, val: Any, config_dir: Location | None, check: Callable[[Overrides], Config]
) -> Overrides:
    if data is not None or val is not None:
        from clipft.run.own_data import data_items

        items += data_items(data, val, items, config_dir, check)
    return Overrides.parse(items, config_dir)


@contextlib.contextmanager
def _as_a_guest() -> Iterator[None]:
    """The caller's environment is put back. A notebook keeps its last error, which must not hold a model."""
    before = dict(os.environ)
    with called_from_python():
        try:
            allocator.configure()
            yield
        except (ClipftError, KeyboardInterrupt) as error:
            traceback.clear_frames(error.__traceback__)
            error.args = tuple(worded(part) if isinstance(part, str) else part for part in error.args)
            raise
        finally:
            for name in os.environ.keys() - before.keys():
                del os.environ[name]
            os.environ.update(before)
            allocator.release_memory()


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
