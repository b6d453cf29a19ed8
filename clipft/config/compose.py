"""Compose the config groups and the user's overrides with Hydra, into the typed schema."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from clipft.config.convert import from_plain, lookup, to_plain, unknown_key, walk
from clipft.config.overrides import hydra_literal, parse_value, split_word
from clipft.config.schema import Config
from clipft.errors import ConfigError, did_you_mean

GROUPS = ("model", "data", "precision", "memory", "tune", "optim", "parallel", "experiment")
_PACKAGED = {"experiment": "experiment@_global_"}  # so that such a file needs no package header
# Inside the package once it is installed, and beside it in a clone.
_PRESETS = next(path for folder in Path(__file__).parents[1:3] if (path := folder / "conf").is_dir())
KEY_TYPES = {name: hint for name, _, hint in walk(Config)}

Item = str | tuple[str, Any]
T = TypeVar("T")


@dataclass(frozen=True)
class Overrides:
    """What the user asked for: group choices, key values, and a folder of their own YAML."""

    choices: dict[str, str] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    config_dir: str | None = None

    @classmethod
    def parse(cls, items: Sequence[Item], config_dir: str | os.PathLike[str] | None = None) -> "Overrides":
        """Each item is a `key=value` word, or a key with a value that is already typed. Later ones win."""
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
        config = self.compose() if self.choices or self.values else Config()
        keys = set(self.values)
        for group, choice in self.choices.items():
            keys |= _keys_set_by(group, choice, self._folders())
        return {key: lookup(config, key) for key in KEY_TYPES if key in keys}

    def compose(self) -> Config:
        folders = self._folders()
        for group, choice in self.choices.items():
            options = sorted({path.stem for folder in folders for path in (folder / group).glob("*.yaml")})
            if choice not in options:
                raise ConfigError(
                    f"{group}={choice} is not a choice.{did_you_mean(choice, options)}\n"
                    f"The choices are: {', '.join(options)}."
                )
        words = [
            f"{_PACKAGED.get(group, group)}={hydra_literal(choice)}" for group, choice in self.choices.items()
        ]
        words += [f"{key}={hydra_literal(value)}" for key, value in self.values.items()]
        words.append(f"hydra.searchpath={hydra_literal([f'file://{folder}' for folder in folders[1:]])}")
        ConfigStore.instance().store(name="clipft_schema", node=to_plain(Config()))
        try:
            with _own_hydra(), initialize_config_dir(str(folders[0]), version_base="1.3"):
                plain = OmegaConf.to_container(compose("config", words), resolve=True)
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
            detail = f"{error}\n{error.__cause__ or ''}".strip()
            raise ConfigError(f"The config could not be composed: {detail}") from None
        return from_plain(Config, plain)

    def _folders(self) -> list[Path]:
        folders = [_PRESETS]
        if self.config_dir:
            folders.append(Path(self.config_dir).expanduser().absolute())
            if not folders[-1].is_dir():
                raise ConfigError(f"--config-dir {self.config_dir} is not a folder.")
        return folders


def take_arguments(schema: type[T], items: Sequence[Item]) -> tuple[T, list[Item]]:
    """A command's own arguments, and the overrides that remain."""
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


def _keys_set_by(group: str, choice: str, folders: list[Path]) -> set[str]:
    """A preset speaks for the keys that it names, and for those that it moves off their defaults."""
    with_choice = Overrides({group: choice}, config_dir=str(folders[-1])).compose()
    default = Overrides().compose()
    moved = {key for key in KEY_TYPES if lookup(with_choice, key) != lookup(default, key)}
    path = next(path for folder in folders if (path := folder / group / f"{choice}.yaml").exists())
    return moved | {f"{group}.{name!s}" for name in OmegaConf.load(path)}


@contextlib.contextmanager
def _own_hydra() -> Iterator[None]:
    """Leave alone the Hydra of a program that calls us."""
    shared = GlobalHydra.instance()
    theirs = shared.hydra
    shared.clear()
    try:
        yield
    finally:
        GlobalHydra.instance().hydra = theirs
