"""Compose the config groups and the user's overrides with Hydra, into the typed schema."""

import copy
import os
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from clipft.config.convert import from_plain, lookup, takes_text, to_plain, unknown_key, walk
from clipft.config.overrides import parse_value, split_word
from clipft.config.schema import Config
from clipft.errors import ConfigError, did_you_mean

GROUPS = ("model", "data", "precision", "memory", "tune", "optim", "parallel", "experiment")
# An experiment sets keys of any group. Saying so here spares its file the `# @package _global_` line.
_PACKAGED = {"experiment": "experiment@_global_"}
# `conf/` is inside the package once it is installed, and beside it in a clone.
_PRESETS = next(path for folder in Path(__file__).parents[1:3] if (path := folder / "conf").is_dir())
KEY_TYPES = {name: hint for name, _, hint in walk(Config)}

Item = str | tuple[str, Any]
Choices = tuple[tuple[str, str], ...]  # pairs of a group and its choice
T = TypeVar("T")


@dataclass(frozen=True)
class Overrides:
    """What the user asked for: group choices, key values, and a folder of their own YAML."""

    choices: dict[str, str] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    config_dir: str | None = None

    @classmethod
    def parse(cls, items: Sequence[Item], config_dir: str | os.PathLike[str] | None = None) -> "Overrides":
        """Each item is a `key=value` string, or a (key, Python value) pair. Later items win."""
        parsed = cls(config_dir=os.fspath(config_dir) if config_dir else None)
        for item in items:
            key, value = split_word(item) if isinstance(item, str) else item
            is_typed = not isinstance(item, str) or key not in KEY_TYPES
            parsed._add(key, value if is_typed else parse_value(value, KEY_TYPES[key]))
        return parsed

    def _add(self, key: str, value: Any) -> None:
        if key in GROUPS and not isinstance(value, Mapping):
            self.choices[key] = str(value)
        elif key in KEY_TYPES:
            self.values[key] = value
        elif isinstance(value, Mapping):
            for inner, item in value.items():
                self._add(f"{key}.{inner}", item)
        else:
            raise unknown_key(key, [*KEY_TYPES, *GROUPS])

    @cached_property
    def touched(self) -> dict[str, Any]:
        """The typed value of every key that these overrides set, directly or through a group."""
        config, keys = self.compose(), set(self.values)
        for group, choice in self.choices.items():
            keys |= self._keys_set_by(group, choice)
        return {key: lookup(config, key) for key in KEY_TYPES if key in keys}

    @property
    def stated(self) -> list[str]:
        """The keys that the user chose. What a built-in model or data preset sets is only a default."""
        keys = set(self.values)
        for group, choice in self.choices.items():
            is_built_in = _find_choice(group, choice, self._folders()).is_relative_to(_PRESETS)
            keys |= set() if is_built_in and group in ("model", "data") else self._keys_set_by(group, choice)
        return [key for key in KEY_TYPES if key in keys]

    def compose(self) -> Config:
        folders, choices = self._folders(), tuple(sorted(self.choices.items()))
        try:
            for group, choice in choices:
                if not (path := _find_choice(group, choice, folders)).is_relative_to(_PRESETS):
                    _check_user_yaml(path, group, self.values)
            # The user's files may change between two calls. The presets do not.
            config = _run_hydra(choices, folders[1:]) if self.config_dir else copy.deepcopy(_presets(choices))
            for key, value in self.values.items():
                OmegaConf.update(config, key, _as_yaml_value(value))
            plain = OmegaConf.to_container(config, resolve=True)
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
            detail = f"{error}\n{error.__cause__ or ''}".strip()
            raise ConfigError(f"The config could not be composed: {detail}") from None
        return from_plain(Config, plain)

    def _keys_set_by(self, group: str, choice: str) -> set[str]:
        """The keys that the choice's file names, and any others that it changes from their defaults."""
        chosen = Overrides({group: choice}, self.values, self.config_dir).compose()
        default = Overrides().compose()
        changed = {key for key in KEY_TYPES if lookup(chosen, key) != lookup(default, key)}
        named = OmegaConf.load(_find_choice(group, choice, self._folders()))
        if group not in _PACKAGED:
            return changed | {f"{group}.{name!s}" for name in named}
        plain: Any = OmegaConf.to_container(named)
        is_tuned = any("tune" in str(entry).partition(":")[0] for entry in plain.get("defaults", ()))
        return (
            changed
            | {key for key, _, _ in _leaves(plain, plain, "")}
            | ({"tune.mode"} if is_tuned else set())
        )

    def _folders(self) -> list[Path]:
        if not self.config_dir:
            return [_PRESETS]
        folder = Path(self.config_dir).expanduser().absolute()
        if not folder.is_dir():
            raise ConfigError(f"--config-dir {self.config_dir} is not a folder.")
        return [_PRESETS, folder]


def take_arguments(schema: type[T], items: Sequence[Item]) -> tuple[T, list[Item]]:
    """Split the items into the command's own arguments and the remaining config overrides."""
    types = {name: hint for name, _, hint in walk(schema)}
    values, rest = {}, []
    for item in items:
        key, value = split_word(item) if isinstance(item, str) else item
        if key in types:
            values[key] = parse_value(value, types[key]) if isinstance(item, str) else value
        elif key in KEY_TYPES or key in GROUPS or isinstance(value, Mapping):
            rest.append(item)
        else:
            raise unknown_key(key, [*types, *KEY_TYPES, *GROUPS])
    return from_plain(schema, values), rest


@cache
def _presets(choices: Choices) -> DictConfig:
    """Cached, because Hydra is slow and one command composes the same choices several times."""
    return _run_hydra(choices, [])


def _run_hydra(choices: Choices, user_folders: list[Path]) -> DictConfig:
    overrides = [f"{_PACKAGED.get(group, group)}={_quoted(choice)}" for group, choice in choices]
    overrides += [f"hydra.searchpath=[{_quoted(f'file://{folder}')}]" for folder in user_folders]
    ConfigStore.instance().store(name="clipft_schema", node=to_plain(Config()))
    # The program that calls us may be using Hydra itself, so its instance is put back afterwards.
    callers_hydra = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with initialize_config_dir(str(_PRESETS), version_base="1.3"):
            return compose("config", overrides)
    finally:
        GlobalHydra.instance().hydra = callers_hydra


def _quoted(text: str) -> str:
    return QuotedString(text=text, quote=Quote.single).with_quotes()


def _as_yaml_value(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_as_yaml_value(item) for item in value]
    # Anything else, such as a path or a numpy number, becomes text that the key's type then parses.
    return value if value is None or type(value) in (bool, int, float) else str(value)


def _find_choice(group: str, choice: str, folders: list[Path]) -> Path:
    files = [path for folder in folders for path in (folder / group).glob("*.yaml")]
    if found := [path for path in files if path.stem == choice]:
        if found[0].read_bytes() != found[-1].read_bytes():
            raise ConfigError(f"{found[-1]} is hidden by the built-in {group}={choice}. Rename the file.")
        return found[0]
    if (misnamed := folders[-1] / group / f"{choice}.yml").is_file():
        raise ConfigError(f"Hydra reads only files that end in .yaml. Rename {misnamed}.")
    options = sorted({path.stem for path in files})
    raise ConfigError(
        f"{group}={choice} is not a choice.{did_you_mean(choice, options)}\n"
        f"The choices are: {', '.join(options)}."
    )


def _check_user_yaml(path: Path, group: str, overridden: Container[str]) -> None:
    """Refuse what Hydra would silently read as something other than what the user meant."""
    try:
        parsed = OmegaConf.to_container(OmegaConf.load(path))
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    as_text = yaml.load(path.read_bytes(), yaml.BaseLoader)
    if not isinstance(as_text, dict):
        raise ConfigError(f"{path} holds no settings. Write each as `key: value`, with the space.")
    for key, value, text in _leaves(parsed, as_text, "" if group in _PACKAGED else group):
        if value == "???" and key not in overridden:
            raise ConfigError(f"{path} marks {key} as required. Add {key}=….")
        if key in GROUPS and isinstance(value, str):
            raise ConfigError(f"In {path}, choose it with `- override /{key}: {value}` under `defaults:`.")
        if type(value) in (int, float) and (fix := _misread_number_fix(key, value, text)):
            raise ConfigError(f"In {path}, YAML reads `{key}: {text}` as the number {value}. {fix}")


def _misread_number_fix(key: str, value: float, text: str) -> str | None:
    if takes_text(KEY_TYPES.get(key)):
        return None if str(value) == text else "Put it in quotes."
    if text.count(":") == 1:  # YAML takes 11:30 for minutes and seconds
        return "Give a duration with its units, like 11h30m."
    if text.isdecimal() and int(text) != value:  # and 010 for an octal number
        return "Remove the leading zero."
    return None


def _leaves(parsed: Any, as_text: Any, key: str) -> Iterator[tuple[str, Any, str]]:
    """Each value in a YAML tree, with its dotted key and the text that it was read from."""
    if isinstance(parsed, dict):
        for name, value in parsed.items():
            if name in as_text:  # a key that `<<` merged in is not
                yield from _leaves(value, as_text[name], f"{key}.{name}".lstrip("."))
    elif isinstance(parsed, list):
        for item, text in zip(parsed, as_text, strict=True):
            yield from _leaves(item, text, key)
    else:
        yield key, parsed, as_text
