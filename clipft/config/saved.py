"""Apply overrides to a saved config, for a resume or for inference.

A saved config may come from someone else, so it cannot by itself run code or a shell command.
"""

import os
from collections.abc import Mapping
from typing import Any

from clipft.config.checks import LOCATION_KEYS, finalize
from clipft.config.compose import Overrides
from clipft.config.convert import from_plain, lookup, replaced, to_plain, walk
from clipft.config.schema import Config
from clipft.errors import ConfigError
from clipft.util.locations import is_command, redact

RESUMABLE = frozenset(name for name, field, _ in walk(Config) if field.metadata["resumable"])
_RESOLVED_KEYS = ("optim.lr", "optim.warmup", "optim.min_warmup_steps", "data.augment", "model.pixel_range")
# With `data.allow_changes`, the data may be read in another way too.
_READING_KEYS = frozenset(name for name, _, _ in walk(Config) if name.startswith("data.")) - {"data.augment"}


def from_saved(plain: Any) -> Config:
    """`data.reader_version` is no longer a key. `catalog_of` takes it from the stored config."""
    if isinstance(plain, dict) and isinstance(data := plain.get("data"), dict):
        plain = plain | {"data": {name: value for name, value in data.items() if name != "reader_version"}}
    if isinstance(plain, dict) and isinstance(model := plain.get("model"), dict):
        plain = plain | {"model": {"pixel_range": "full"} | model}  # the only rule before there was this key
    return from_plain(Config, plain)


def for_resume(saved: Config, withheld: list[str], overrides: Overrides) -> Config:
    changes = dict(overrides.touched)
    if "train.epochs" in changes:
        changes.setdefault("train.steps", None)
    # None means "choose the default" for these keys, and the run has already chosen.
    changes = {key: value for key, value in changes.items() if value is not None or key not in _RESOLVED_KEYS}
    config = _apply(saved, changes)
    refused = [
        f"  {key}: {lookup(saved, key)!r} in the run, {lookup(config, key)!r} now"
        for key in changes
        if _alters_training(key, saved, config) and not (config.data.allow_changes and key in _READING_KEYS)
    ]
    if refused:
        raise ConfigError(
            "A resume continues the same training, and these changes would make it another one:\n"
            + "\n".join(refused)
            + "\nLeave them out. To train differently from these weights, start a new run with "
            "model.pretrained=THIS_RUN. To read the data in another way, add data.allow_changes=true."
        )
    _refuse_stored_locations(saved, withheld, changes, LOCATION_KEYS)
    return config


def for_inference(saved: Config, withheld: list[str], overrides: Overrides, *, reads_data: bool) -> Config:
    """Overrides may change the data, the device and the scoring, but not the checkpoint's model."""
    changes = dict(overrides.touched)
    if changes.get("data.val"):
        changes.setdefault("data.val_fraction", 0.0)
        changes.setdefault("data.multi_label", saved.data.multi_label or None)  # false was once the default
    if changes.get("data.val_fraction"):
        changes.setdefault("data.val", ())
    config = _apply(saved, {"eval.every_steps": None, "eval.patience": None} | changes)
    of_model = [key for key in changes if key.startswith(("model.", "tune.")) and key != "model.pixel_range"]
    if any(_alters_training(key, saved, config) for key in of_model):
        raise ConfigError("ckpt= already names the model. Leave out ckpt=, or the model and tune overrides.")
    if (saved.train.blend, saved.train.ema) != (config.train.blend, config.train.ema):
        raise ConfigError("train.blend and train.ema are part of the run's model. To blend it, use alpha=….")
    if reads_data:
        used = LOCATION_KEYS if config.data.val_fraction else ("data.val", "eval.general")
        _refuse_stored_locations(saved, withheld, changes, used)
    return config


def is_same_training(saved: Config, config: Config) -> bool:
    if saved.optim.min_warmup_steps is None:  # saved before this key existed; its state holds its warm-up
        saved = replaced(saved, {"optim.min_warmup_steps": config.optim.min_warmup_steps})
    if config.model.pixel_range is None:  # the run has measured it
        saved = replaced(saved, {"model.pixel_range": None})
    for key in ("data.multi_label", "data.val_fraction"):  # their defaults were false and 0
        if not lookup(saved, key) and lookup(config, key) is None:
            saved = replaced(saved, {key: None})
    return not any(_alters_training(key, saved, config) for key, _, _ in walk(Config))


def to_saved(config: Config) -> tuple[dict[str, Any], list[str]]:
    """The config as plain values with credentials removed, and the keys that they were removed from."""
    safe = {key: tuple(map(redact, lookup(config, key))) for key in LOCATION_KEYS}
    return to_plain(replaced(config, safe)), [key for key in safe if safe[key] != lookup(config, key)]


def _alters_training(key: str, saved: Config, config: Config) -> bool:
    # The file may have moved. Its digest is compared later, when the weights are loaded.
    if key == "model.pretrained" and saved.model.pretrained and os.path.exists(config.model.pretrained or ""):
        return False
    if key == "data.class_names" and len(names := saved.data.class_names) == 1:  # once saved as typed
        return config.data.class_names not in (names, (os.path.abspath(os.path.expanduser(names[0])),))
    return key not in RESUMABLE and lookup(saved, key) != lookup(config, key)


def _apply(saved: Config, changes: Mapping[str, Any]) -> Config:
    if saved.model.runs_own_code and not changes.get("model.trust_remote_code"):
        raise ConfigError(
            f"This run's model, {saved.model.name}, runs its own code, "
            "and a saved config cannot allow that.\n"
            "If you trust the run and that code, add model.trust_remote_code=true."
        )
    # These are chosen again at each launch.
    return finalize(replaced(saved, {"parallel.procs": 1, "data.allow_changes": False, **changes}))


def _refuse_stored_locations(
    saved: Config, withheld: list[str], changes: Mapping[str, Any], keys: tuple[str, ...]
) -> None:
    for key in (key for key in keys if key not in changes):
        if any(map(is_command, lookup(saved, key))):
            raise ConfigError(
                f"This run's {key} is a shell command, and a saved config cannot start one.\n"
                f"If you trust it, type it again: {key}=…"
            )
        if key in withheld:
            raise ConfigError(
                f"This run's {key} held credentials, which are never saved. Give {key}=… again."
            )
