"""Resolve a command's config, from its overrides alone or on top of a stored run's. Imports no torch."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path

from clipft.checkpoint.locate import Origin
from clipft.checkpoint.run_folder import CORRECTIONS, OWN_DATA, OWN_WEIGHTS, RunFolder
from clipft.config import saved
from clipft.config.checks import finalize
from clipft.config.compose import Overrides
from clipft.config.convert import replaced
from clipft.config.model_folders import model_in, run_around, weights_folder
from clipft.config.schema import Config, MemoryConfig, ModelConfig
from clipft.errors import ConfigError
from clipft.reporting import console


def new_config(overrides: Overrides) -> Config:
    for doubt in overrides.doubts:
        console.warn(doubt)
    config = overrides.compose()
    if config.tune.mode == "head" and "train.epochs" in overrides.stated:
        config = replaced(config, {"train.min_steps": config.train.min_steps or 0})
    if config.model.pretrained and (folder := weights_folder(Path(config.model.pretrained).expanduser())):
        model = _with_weights(config.model, folder.absolute(), is_named="model.name" in overrides.touched)
        config = replace(config, model=model)
        if run := run_around(folder.absolute()):
            return _with_corrections_of(RunFolder(run), finalize(config), overrides)
    return finalize(config)


def last_launched(origin: Origin) -> tuple[Config, list[str]]:
    """A launch that was killed before it saved may have changed the run's length, or the data's place."""
    plain, withheld = origin.saved_config()
    in_checkpoint = saved.from_saved(plain)
    if origin.run and origin.checkpoint:
        with contextlib.suppress(ConfigError):
            plain, also_withheld = origin.run.read_config()
            if saved.is_same_training(in_checkpoint, latest := saved.from_saved(plain)):
                return with_own_data(latest, origin), also_withheld
        console.warn(f"{origin.run.path / 'config.yaml'} describes another training; using the checkpoint's.")
    return with_own_data(in_checkpoint, origin), withheld


def inference_config(
    origin: Origin, overrides: Overrides, result: Path | None, *, reads_data: bool
) -> Config:
    """The run's budgets still hold. With `result`, the model is the one in that folder."""
    plain, withheld = origin.saved_config()
    fresh, trained = Config(), with_own_data(saved.from_saved(plain), origin)
    budgets = MemoryConfig(budget=trained.memory.budget, host_budget=trained.memory.host_budget)
    before = replace(trained, device=fresh.device, precision=fresh.precision, memory=budgets)
    if result and trained.model.backend != "custom":  # loading the folder asks for trust if it needs any
        before = replaced(before, {"model.trust_remote_code": False})
    config = saved.for_inference(before, withheld, overrides, reads_data=reads_data)
    if origin.run and (origin.run.path / CORRECTIONS).is_file():
        own = (
            config if "data.corrections" in overrides.touched else replaced(config, {"data.corrections": ()})
        )
        config = _with_corrections_of(origin.run, own, overrides)
    if result:
        trust, pixel_range = config.model.trust_remote_code, config.model.pixel_range
        model = ModelConfig(pretrained=str(result), pixel_range=pixel_range, trust_remote_code=trust)
        return replace(config, model=_with_weights(model, result, is_named=False))
    return config


def with_own_data(config: Config, origin: Origin) -> Config:
    """What belongs to a run has moved with it."""
    if not origin.run:
        return config
    changes: dict[str, object] = {}
    weights = origin.run.path / OWN_WEIGHTS
    if (config.model.pretrained or "").endswith(f"/{OWN_WEIGHTS}") and weights.is_dir():
        changes["model.pretrained"] = str(weights)
    for name in ("train", "val"):
        places, own = getattr(config.data, name), origin.run.path / OWN_DATA / name
        if len(places) == 1 and places[0].endswith(f"/{OWN_DATA}/{name}") and own.is_dir():
            changes[f"data.{name}"] = (str(own),)
    kept, applied = tuple(filter(os.path.isfile, config.data.corrections)), origin.run.path / CORRECTIONS
    if kept != config.data.corrections and applied.is_file():
        changes["data.corrections"] = (str(applied), *kept)
    return replaced(config, changes)


def _with_corrections_of(run: RunFolder, config: Config, overrides: Overrides) -> Config:
    """They go before the config's own, unless it asks for none. An earlier release kept only their path."""
    own, earlier = config.data.corrections, [str(run.path / CORRECTIONS)]
    if not own and "data.corrections" in overrides.stated:
        return config
    if not os.path.isfile(earlier[0]):
        named = (
            saved.from_saved(run.read_config()[0]).data.corrections
            if (run.path / "config.yaml").exists()
            else ()
        )
        earlier = [path for path in named if os.path.isfile(path) or not own]
    return replaced(config, {"data.corrections": tuple(dict.fromkeys([*earlier, *own]))})


def _with_weights(model: ModelConfig, folder: Path, is_named: bool) -> ModelConfig:
    """Earlier weights bring their model with them."""
    backend, name = model_in(folder)
    if is_named and model.name:
        are_public = not any(os.path.isabs(each.removeprefix("local-dir:")) for each in (name, model.name))
        if backend == model.backend == "custom":
            return model
        if backend != model.backend or (are_public and name != model.name and not os.path.exists(model.name)):
            raise ConfigError(f"{folder} holds {name}, and not {model.name}. Leave out model=.")
    if backend == "custom" and not model.trust_remote_code:
        raise ConfigError(
            f"{folder} needs the code of {name}. If you trust it, add model.trust_remote_code=true."
        )
    return replaced(model, {"backend": backend, "name": name})
