"""Python objects are stored in the run's folder, so that the run can resume without them."""

import os
from collections.abc import Callable
from typing import Any

from clipft.checkpoint.run_folder import OWN_DATA
from clipft.config.compose import Item, Overrides
from clipft.config.schema import Config
from clipft.data.sources.files import form_of
from clipft.data.sources.layout import TRAINING, VALIDATION
from clipft.data.sources.shards.local import MANIFEST
from clipft.data.spool import spool
from clipft.errors import ConfigError
from clipft.parallel.job import Job
from clipft.reporting import console
from clipft.run.folder import folder_for, refuse_if_used
from clipft.util.locations import HUB_DATA, is_hub_name

_ROLES = {"train": TRAINING, "val": VALIDATION}


def data_items(
    data: Any, val: Any, typed: list[Item], config_dir: Any, check: Callable[[Overrides], Config]
) -> list[Item]:
    """The overrides that name this data, to follow those that were `typed`."""
    stated = Overrides.parse(typed, config_dir).own_values
    given = {name: value for name, value in (("train", data), ("val", val)) if value is not None}
    if twice := [name for name in given if f"data.{name}" in stated]:
        raise ConfigError(f"The data is given twice. Leave out the override data.{twice[0]}.")
    places = {name: _location(value) for name, value in given.items() if isinstance(value, str | os.PathLike)}
    objects = {name: value for name, value in given.items() if name not in places}
    items: list[Item] = [(f"data.{name}", places.get(name, f"{OWN_DATA}/{name}")) for name in given]
    if "train" in given:
        form = form_of(places["train"], "folder") if "train" in places else "shards"
        items.append(("data.kind", form))
    if not objects:
        return items
    with console.quiet():  # so that a mistake in the overrides does not cost a generator
        config = check(Overrides.parse([*typed, *items], config_dir))
    return items + _stored(objects, config, is_all=len(objects) == (2 if config.data.val else 1))


def _location(value: str | os.PathLike[str]) -> str:
    return HUB_DATA + value if isinstance(value, str) and is_hub_name(value) else os.fspath(value)


def _stored(objects: dict[str, Any], config: Config, is_all: bool) -> list[Item]:
    job, run = Job.from_environment(), folder_for(config)
    if job.world > 1:
        raise ConfigError("Each rank would store the objects anew. Use parallel.procs, or data in files.")
    items: list[Item] = [("run.dir", config.run.dir or str(run.path))]
    if is_all:
        items.append(("data.image_root", None))
    with run.locked():
        for name, value in objects.items():
            out, role = run.path / OWN_DATA / name, _ROLES[name]
            items.append((role.key, str(out)))
            if out.exists() and not (out / MANIFEST).exists():
                raise ConfigError(f"{out} is not clipft's. Choose another run.dir.")
            if not (job.restarts and out.exists()):
                refuse_if_used(run, config.run.dir)
                findings = spool(value, out, config.data, role, config.cache)
                console.say("\n  ".join([f"Stored in {out}", *findings.facts]))
                for note in findings.notes:
                    console.warn(note)
                if role.split_key in findings.used_keys:
                    items.append((role.split_key, ()))
    return items
