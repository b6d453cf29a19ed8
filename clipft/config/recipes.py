"""Apply the settings that `clipft fit` tries, and write settings out as a user would type them."""

from collections.abc import Collection, Mapping
from typing import Any

from clipft.config.checks import DURATION_KEYS, LOCATION_KEYS, finalize
from clipft.config.convert import lookup, replaced, walk
from clipft.config.schema import Config
from clipft.util.locations import DEFAULT_SHARDS, absolute_locations, redact

# `finalize` fills these in by the tune mode, so another mode needs them unset again.
MODE_DEFAULTS = (
    "optim.lr",
    "optim.warmup",
    "optim.min_warmup_steps",
    "train.min_steps",
    "data.augment",
    "tune.image_blocks",
    "tune.text_blocks",
)
HEAD_BATCH_SIZE = 32


def with_recipe(config: Config, fixed: Collection[str], recipe: Mapping[str, Any]) -> Config:
    return finalize(replaced(config, {key: None for key in MODE_DEFAULTS if key not in fixed} | dict(recipe)))


def heads_alone(config: Config) -> Config:
    """What a run with `tune.head_steps` trains first. No picture changes, so each is encoded only once."""
    tune = config.tune
    recipe = {
        "tune.mode": "head",
        "tune.head_steps": 0,
        "tune.image_blocks": 0 if tune.image_blocks == 0 else None,
        "tune.text_blocks": 0 if tune.text_blocks == 0 else None,
        "optim.lr": config.optim.head_lr,
        "optim.head_lr": None,
        "optim.schedule": "cosine",
        "loss.temperature": None,
        "model.patch_dropout": 0.0,
        "train.steps": tune.head_steps,
        "train.batch_size": max(HEAD_BATCH_SIZE, config.train.batch_size),
        "train.ema": None,
    }
    return with_recipe(config, (), recipe)


def changed_keys(config: Config) -> dict[str, Any]:
    """The settings that turn the default config into this one."""
    usual = with_recipe(config, (), {})
    defaults = replaced(Config(), {key: lookup(usual, key) for key in MODE_DEFAULTS})
    defaults = replaced(defaults, {"data.train": absolute_locations([DEFAULT_SHARDS])})
    return {
        key: value
        for key, _, _ in walk(Config)
        if (value := lookup(config, key)) != lookup(defaults, key) or key.startswith("model.")
    }


def as_overrides(settings: Mapping[str, Any]) -> list[str]:
    """Credentials in an address are left out."""
    return [f"{key.removesuffix('.mode')}={as_typed(key, value)}" for key, value in settings.items()]


def as_typed(key: str, value: Any) -> str:
    if isinstance(value, list | tuple):
        items = [as_typed(key, item) for item in value]
        quoted = (_quoted(item) if set(item) & set(",[]'\"") else item for item in items)
        return items[0] if len(items) == 1 else f"[{','.join(quoted)}]"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if key in DURATION_KEYS and isinstance(value, float):  # a bare number would get a warning
        return f"{value:.12g}s" if value % 60 else f"{value / 60:.0f}m"
    return redact(str(value)) if key in LOCATION_KEYS else str(value)


def _quoted(text: str) -> str:
    return f'"{text}"' if "'" in text else f"'{text}'"
