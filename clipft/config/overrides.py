"""Parse `key=value` overrides without Hydra's quoting rules, which refuse most paths and prompts."""

import itertools
import re
import typing
from collections.abc import Iterable, Mapping
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from clipft.errors import ConfigError

_CLOSERS = {"[": "]", "{": "}", "(": ")"}


def split_word(word: str) -> tuple[str, str]:
    key, equals, text = word.partition("=")
    if not equals or not key.lstrip("+"):
        raise ConfigError(f"'{word}' is not an override. Write key=value, like train.batch_size=128.")
    return key.lstrip("+"), text


def parse_value(text: str, hint: Any) -> Any:
    """Text, or a list of texts where the key takes one. The key's type converts it later."""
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
