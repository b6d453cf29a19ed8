"""Compose the config groups and the user's overrides with Hydra, into the typed schema."""

import copy
import itertools
import os
import re
import typing
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar

from hydra import compose, initialize_config_dir
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from clipft.config.checks import DURATION_KEYS
from clipft.config.convert import from_plain, lookup, to_plain, walk
from clipft.config.recipes import MODE_DEFAULTS, changed_keys
from clipft.config.schema import Config
from clipft.config.suggestions import unknown_key
from clipft.config.yaml_files import TextLoader, leaves, read_yaml
from clipft.errors import ConfigError, did_you_mean

GROUPS = ("model", "data", "precision", "memory", "tune", "optim", "parallel", "experiment")
KEY_TYPES = {name: hint for name, _, hint in walk(Config)}
# An experiment sets keys of any group. Saying so here spares its file the `# @package _global_` line.
_PACKAGED = {"experiment": "experiment@_global_"}
# `conf/` is inside the package once it is installed, and beside it in a clone.
PRESETS = next(path for folder in Path(__file__).parents[1:3] if (path := folder / "conf").is_dir())
_PROMPT_KEYS = ("template", "class_names", "templates")
_NAMES = "data.class_names"  # the one key that takes a mapping
_REFERENCE = re.compile(r"(?<!\\)\$\{([^{}]*)")
_REQUIRED = "<required>"  # stands for `???`, which Hydra would replace by the default
_LEAST_BARE_SECONDS = 300

Item = str | tuple[str, Any] | Config
Choices = tuple[tuple[str, str], ...]  # pairs of a group and its choice
T = TypeVar("T")
_CLOSERS = {"[": "]", "{": "}", "(": ")"}


@dataclass(frozen=True)
class Overrides:
    """What the user asked for: group choices, key values, and a folder of their own YAML."""

    choices: dict[str, str] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    config_dir: str | None = None
    inherited: set[str] = field(default_factory=set)  # keys of `values` that a whole config has set
    defaults: set[str] = field(default_factory=set)  # those of them that it had left to their defaults

    @classmethod
    def parse(cls, items: Sequence[Item], config_dir: str | os.PathLike[str] | None = None) -> "Overrides":
        """Each item is a `key=value` string, a (key, Python value) pair or a config. Later items win."""
        parsed = cls(config_dir=os.fspath(config_dir) if config_dir else None)
        for item in items:
            if isinstance(item, Config):
                parsed._inherit(item)
                continue
            key, value = split_word(item) if isinstance(item, str) else item
            is_typed = not isinstance(item, str) or key not in KEY_TYPES
            parsed._add(key, value if is_typed else parse_value(value, KEY_TYPES[key]))
        return parsed

    def _inherit(self, config: Config) -> None:
        self.values.update({key: lookup(config, key) for key in KEY_TYPES})
        self.inherited.update(KEY_TYPES)
        self.defaults.update(KEY_TYPES.keys() - changed_keys(config))

    def _choose(self, group: str, choice: str) -> None:
        """A choice replaces what an earlier config said about the same things."""
        self.choices[group] = choice
        if self.inherited:
            keys = Overrides({}, self.own_values, self.config_dir)._keys_set_by(group, choice)
            keys |= {key for key in KEY_TYPES if group in ("model", "tune") and key.startswith(f"{group}.")}
            keys |= self.defaults & {*MODE_DEFAULTS, "data.train"}
            for key in keys & self.inherited:
                self.values.pop(key, None)

    @property
    def own_values(self) -> dict[str, Any]:
        """Without what a whole config only filled in."""
        return {key: value for key, value in self.values.items() if key not in self.inherited}

    @property
    def doubts(self) -> list[str]:
        """What is taken as typed, though it may not be what was meant."""
        typed = {key: str(self._plain[key.partition(".")[0]]["max_time"]) for key in DURATION_KEYS}
        return [
            f"{key}={text} means {text} seconds. If you meant minutes or hours, write {text}m or {text}h."
            for key, text in typed.items()
            if key not in self.inherited
            and re.fullmatch(r"[\d.]+", text)
            and float(text) < _LEAST_BARE_SECONDS
        ]

    def _add(self, key: str, value: Any) -> None:
        if key in GROUPS and not isinstance(value, Mapping):
            self._choose(key, str(value))
        elif key in KEY_TYPES:
            self.values[key] = as_pairs(value) if isinstance(value, Mapping) and key == _NAMES else value
            self.inherited.discard(key)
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
        keys = set(self.values) - (self.defaults & self.inherited)
        for group, choice in self.choices.items():
            is_built_in = _find_choice(group, choice, self._folders()).is_relative_to(PRESETS)
            keys |= set() if is_built_in and group in ("model", "data") else self._keys_set_by(group, choice)
        return [key for key in KEY_TYPES if key in keys]

    def compose(self) -> Config:
        return from_plain(Config, self._plain)

    @cached_property
    def _plain(self) -> Any:
        folders, choices = self._folders(), tuple(sorted(self.choices.items()))
        try:
            for group, choice in choices:
                _find_choice(group, choice, folders)
            # The user's files may change between two calls. The presets do not.
            config = _run_hydra(choices, folders[1:]) if self.config_dir else copy.deepcopy(_presets(choices))
            for key, value in self.values.items():
                OmegaConf.update(config, key, _as_yaml_value(value), merge=False)
            plain = OmegaConf.to_container(config, resolve=True)
        except (HydraException, OmegaConfBaseException, ValueError, OSError) as error:
            detail = f"{error}\n{error.__cause__ or ''}".strip()
            raise ConfigError(f"The config could not be composed: {detail}") from None
        if missing := [key for key, value in leaves(plain) if value == _REQUIRED]:
            raise ConfigError(f"The config marks {missing[0]} as required. Add {missing[0]}=….")
        return plain

    def _keys_set_by(self, group: str, choice: str) -> set[str]:
        """The keys that the choice's file names, and any others that it changes from their defaults."""
        chosen = Overrides({group: choice}, self.values, self.config_dir).compose()
        default = Overrides().compose()
        changed = {key for key in KEY_TYPES if lookup(chosen, key) != lookup(default, key)}
        named = read_yaml(_find_choice(group, choice, self._folders()), TextLoader)
        if group not in _PACKAGED:
            return changed | {f"{group}.{name!s}" for name in named}
        is_tuned = any("tune" in str(entry).partition(":")[0] for entry in named.get("defaults", ()))
        return changed | {key for key, _ in leaves(named)} | ({"tune.mode"} if is_tuned else set())

    def _folders(self) -> list[Path]:
        if not self.config_dir:
            return [PRESETS]
        folder = Path(self.config_dir).expanduser().absolute()
        if not folder.is_dir():
            raise ConfigError(f"--config-dir {self.config_dir} is not a folder.")
        return [PRESETS, folder]


def take_arguments(schema: type[T], items: Sequence[Item]) -> tuple[T, list[Item]]:
    """Split the items into the command's own arguments and the remaining config overrides."""
    types = {name: hint for name, _, hint in walk(schema)}
    values: dict[str, Any] = {}
    rest: list[Item] = []
    for item in items:
        if isinstance(item, Config):
            rest.append(item)
            continue
        key, value = split_word(item) if isinstance(item, str) else item
        if key in types:
            values[key] = parse_value(value, types[key]) if isinstance(item, str) else value
        elif key in KEY_TYPES or key in GROUPS or isinstance(value, Mapping):
            rest.append(item)
        else:
            raise unknown_key(key, [*types, *KEY_TYPES, *GROUPS])
    return from_plain(schema, values), rest


class _UserFiles(FileConfigSource):
    """Gives Hydra the user's YAML with each value as it was typed."""

    @staticmethod
    def scheme() -> str:
        return "clipft"

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        config = OmegaConf.create(_with_text_escaped(read_yaml(path, TextLoader)))
        header = self._get_header_dict(path.read_text("utf-8-sig"))
        return ConfigResult(self.provider, self.full_path(), config, header)


@cache
def _presets(choices: Choices) -> DictConfig:
    """Cached, because Hydra is slow and one command composes the same choices several times."""
    return _run_hydra(choices, [])


def _run_hydra(choices: Choices, user_folders: list[Path]) -> DictConfig:
    overrides = [f"{_PACKAGED.get(group, group)}={_quoted(choice)}" for group, choice in choices]
    overrides += [f"hydra.searchpath=[{_quoted(f'clipft://{folder}')}]" for folder in user_folders]
    Plugins.instance().register(_UserFiles)
    # The program that calls us may be using Hydra itself, so its instance is put back afterwards.
    callers_hydra = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with warnings.catch_warnings(action="ignore"):  # Hydra 1.4 deprecates what 1.3 needs
            ConfigStore.instance().store(name="clipft_schema", node=to_plain(Config()))
            with initialize_config_dir(str(PRESETS), version_base="1.3"):
                return compose("config", overrides)
    finally:
        GlobalHydra.instance().hydra = callers_hydra


def _quoted(text: str) -> str:
    return QuotedString(text=text, quote=Quote.single).with_quotes()


def _as_yaml_value(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_as_yaml_value(item) for item in value]
    # Anything else, such as a path or a numpy number, becomes text that the key's type then parses.
    if value is None or type(value) in (bool, int, float):
        return value
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", str(value))  # escaped, so that it is not interpolated


def _with_text_escaped(tree: Any, key: str = "") -> Any:
    """In a file, `${` is text in a prompt, and wherever it refers to nothing known."""
    if isinstance(tree, dict) and _NAMES.endswith(f".{key}"):
        tree = as_pairs(tree)
    if isinstance(tree, dict):
        return {
            name: value
            if name == "defaults"
            else _with_text_escaped(value, key if key in _PROMPT_KEYS else name)
            for name, value in tree.items()
        }
    if isinstance(tree, list):
        return [_with_text_escaped(item, key) for item in tree]
    if tree == "???":
        return _REQUIRED
    is_text = any(
        key in _PROMPT_KEYS
        or not (
            name.strip() in KEY_TYPES or name[:1] == "." or OmegaConf.has_resolver(name.partition(":")[0])
        )
        for name in _REFERENCE.findall(str(tree))
    )
    return _as_yaml_value(tree) if is_text else tree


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


def split_word(word: str) -> tuple[str, str]:
    key, equals, text = word.partition("=")
    if not equals or not key.lstrip("+"):
        raise ConfigError(f"'{word}' is not an override. Write key=value, like train.batch_size=128.")
    return key.lstrip("+"), text


def parse_value(text: str, hint: Any) -> Any:
    """Text, or a list of texts where the key takes one. The key's type converts it later.

    Hydra's own quoting rules would refuse most paths and prompts.
    """
    takes_list = any(typing.get_origin(option) is tuple for option in (hint, *typing.get_args(hint)))
    if takes_list and text.startswith("[") and text.endswith("]"):
        return [_unquoted(item.strip()) for item in _split_commas(text[1:-1]) if item.strip()]
    if takes_list and re.fullmatch(r"\{[^{}]*:[^{}]*\}", text):
        pairs = (item.partition(":") for item in _split_commas(text[1:-1]) if item.strip())
        return as_pairs({_unquoted(key.strip()): _unquoted(value.strip()) for key, _, value in pairs})
    return None if text == "null" else _unquoted(text)


def as_pairs(mapping: Mapping[Any, Any]) -> list[str]:
    """A mapping as a key that takes a list holds it."""
    return [f"{key}={value}" for key, value in mapping.items()]


def sweep(words: Iterable[str]) -> list[list[str]]:
    """Every combination of `key=a,b`, `key=range(…)` and `key=choice(…)`."""
    axes = []
    for key, text in map(split_word, words):
        if text.startswith(("range(", "choice(")):
            try:
                values = list(OverridesParser.create().parse_override(f"x={text}").sweep_string_iterator())
            except HydraException as error:
                raise ConfigError(f"{key}={text} is not a sweep that Hydra reads: {error}") from None
        else:
            values = _split_commas(text)
        axes.append([f"{key}={value}" for value in values])
    return [list(combination) for combination in itertools.product(*axes)]


def _unquoted(text: str) -> str:
    quoted = len(text) >= 2 and text[0] == text[-1] and text[0] in "'\""
    return text[1:-1] if quoted else text


def _split_commas(text: str) -> list[str]:
    """Split at commas that stand outside brackets and quotes."""
    parts = [""]
    awaited: list[str] = []
    for character in text:
        in_quotes = bool(awaited) and awaited[-1] in "'\""
        if awaited and character == awaited[-1]:
            awaited.pop()
        elif not in_quotes and character in _CLOSERS:
            awaited.append(_CLOSERS[character])
        elif not in_quotes and character in "'\"" and parts[-1].strip()[-1:] in ("", "[", ",", ":"):
            awaited.append(character)
        elif character == "," and not awaited:
            parts.append("")
            continue
        parts[-1] += character
    return parts
