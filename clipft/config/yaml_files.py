"""Checks the user's own YAML for what Hydra would silently read as something else, or would choke on."""

from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import GrammarParseError

from clipft.config.convert import takes_text, walk
from clipft.config.schema import Config
from clipft.errors import ConfigError
from clipft.util.units import MIB

GROUPS = ("model", "data", "precision", "memory", "tune", "optim", "parallel", "experiment")
KEY_TYPES = {name: hint for name, _, hint in walk(Config)}
_MOST_BYTES, _DEEPEST, _MOST_VALUES = MIB, 20, 100_000


def check_limits(path: Path) -> None:
    """An alias counts as what it stands for, since a few lines of aliases can stand for billions."""
    if path.stat().st_size > _MOST_BYTES:
        raise ConfigError(f"{path} is past the limit of {_MOST_BYTES:,} bytes.")
    sizes: dict[str | None, tuple[int, int]] = {}  # by anchor: its values, and its depth
    around: list[list[Any]] = []  # for each open collection: its anchor, the count before it, and its depth
    count = 0
    for event in yaml.parse(path.read_bytes(), yaml.BaseLoader):
        values, depth = 1, 0
        if isinstance(event, yaml.CollectionStartEvent):
            around.append([event.anchor, count, 0])
            sizes.pop(event.anchor, None)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, depth = around.pop()
            values, depth = 0, depth + 1
            sizes[anchor] = count - before, depth
        elif isinstance(event, yaml.AliasEvent):
            is_circular = any(event.anchor == anchor for anchor, _, _ in around)
            values, depth = (1, _DEEPEST) if is_circular else sizes.get(event.anchor, (1, 0))
        if around:
            around[-1][2] = max(around[-1][2], depth)
        if len(around) + depth > _DEEPEST:
            raise ConfigError(f"{path} is nested deeper than the limit of {_DEEPEST} levels.")
        if (count := count + values) > _MOST_VALUES:
            raise ConfigError(f"{path} is past the limit of {_MOST_VALUES:,} values.")


def check_user_yaml(path: Path, root: Path, overridden: Container[str], seen: set[Path]) -> None:
    """`root` is the user's config folder. The files that this one includes from it are checked too."""
    seen.add(path)
    try:
        path.read_bytes().decode()
        check_limits(path)
        parsed: Any = OmegaConf.to_container(OmegaConf.load(path))
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except GrammarParseError as error:
        raise ConfigError(
            f"In {path}, `${{` in {error.full_key} starts a reference. Write `\\${{`."
        ) from None
    as_text = yaml.load(path.read_bytes(), yaml.BaseLoader)
    if not isinstance(as_text, dict):
        raise ConfigError(f"{path} holds no settings. Write each as `key: value`, with the space.")
    group = path.parent.name
    is_global = group not in GROUPS or group == "experiment" or "@package _global_" in path.read_text("utf-8")
    for key, value, text in leaves(parsed, as_text, "" if is_global else group):
        _check_value(path, key, value, text, overridden)
    for included in _included(as_text.get("defaults") or [], path.parent, root):
        if included.is_file() and included not in seen:
            check_user_yaml(included, root, overridden, seen)


def _check_value(path: Path, key: str, value: Any, text: str, overridden: Container[str]) -> None:
    if value == "???" and key not in overridden:
        raise ConfigError(f"{path} marks {key} as required. Add {key}=….")
    if key in GROUPS and isinstance(value, str):
        raise ConfigError(f"In {path}, choose it with `- override /{key}: {value}` under `defaults:`.")
    if isinstance(value, bool) and takes_text(KEY_TYPES.get(key)):
        raise ConfigError(f"In {path}, YAML reads `{key}: {text}` as {str(value).lower()}. Put it in quotes.")
    if type(value) in (int, float) and (fix := _misread_number_fix(key, value, text)):
        raise ConfigError(f"In {path}, YAML reads `{key}: {text}` as the number {value}. {fix}")


def _included(defaults: Any, here: Path, root: Path) -> Iterator[Path]:
    for entry in defaults:
        group, choice = next(iter(entry.items()), ("", "")) if isinstance(entry, dict) else ("", entry)
        name = "/".join(
            filter(None, (str(word).split(" ")[-1].partition("@")[0] for word in (group, choice)))
        )
        yield (root if name.startswith("/") else here) / f"{name.lstrip('/').removesuffix('.yaml')}.yaml"


def _misread_number_fix(key: str, value: float, text: str) -> str | None:
    if takes_text(KEY_TYPES.get(key)):
        return None if str(value) == text else "Put it in quotes."
    if text.count(":") == 1:  # YAML takes 11:30 for minutes and seconds
        return "Give a duration with its units, like 11h30m."
    if text.isdecimal() and int(text) != value:  # and 010 for an octal number
        return "Remove the leading zero."
    return None


def leaves(parsed: Any, as_text: Any, key: str) -> Iterator[tuple[str, Any, str]]:
    """Each value in a YAML tree, with its dotted key and the text that it was read from."""
    if isinstance(parsed, dict):
        for name, value in parsed.items():
            if name in as_text:  # a key that `<<` merged in is not
                yield from leaves(value, as_text[name], f"{key}.{name}".lstrip("."))
    elif isinstance(parsed, list):
        for item, text in zip(parsed, as_text, strict=True):
            yield from leaves(item, text, key)
    else:
        yield key, parsed, as_text
