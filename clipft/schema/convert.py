"""Between plain YAML or JSON values and the typed dataclasses, with errors that name the key."""

import dataclasses
import math
import operator
import os
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeVar

from clipft.errors import ConfigError, did_you_mean
from clipft.units import Bytes, Seconds, parse_bytes, parse_seconds

T = TypeVar("T")

_BOUNDS = {"at least": operator.ge, "above": operator.gt, "at most": operator.le, "below": operator.lt}


def from_plain(schema: type[T], values: Any, prefix: str = "") -> T:
    if not isinstance(values, Mapping):
        raise ConfigError(f"'{prefix.rstrip('.')}' must be a mapping of keys, not {values!r}.")
    fields = {field.name: field for field in dataclasses.fields(schema)}  # type: ignore[arg-type]
    hints = typing.get_type_hints(schema)
    typed = {}
    for name, value in values.items():
        if name not in fields:
            raise unknown_key(f"{prefix}{name}", [prefix + known for known in fields])
        if dataclasses.is_dataclass(hints[name]):
            typed[name] = from_plain(hints[name], value, f"{prefix}{name}.")
        else:
            typed[name] = _checked(prefix + name, value, hints[name], fields[name].metadata.get("bounds", {}))
    for name, field in fields.items():
        if name not in typed and field.default is field.default_factory is dataclasses.MISSING:
            raise ConfigError(f"'{prefix}{name}=' is required. {field.metadata.get('doc', '')}")
    return schema(**typed)


def to_plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: to_plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return [to_plain(item) for item in value] if isinstance(value, tuple) else value


def walk(schema: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field[Any], Any]]:
    """Every leaf key: its dotted name, its field and its type."""
    hints = typing.get_type_hints(schema)
    for field in dataclasses.fields(schema):
        if dataclasses.is_dataclass(hints[field.name]):
            yield from walk(hints[field.name], f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field, hints[field.name]


def lookup(config: Any, dotted: str) -> Any:
    return operator.attrgetter(dotted)(config)


def replaced(config: T, changes: Mapping[str, Any]) -> T:
    """A copy with the dotted keys set."""
    result: Any = config
    for dotted, value in changes.items():
        head, _, rest = dotted.partition(".")
        inner = replaced(getattr(result, head), {rest: value}) if rest else value
        result = dataclasses.replace(result, **{head: inner})
    return result


def takes_text(hint: Any) -> bool:
    return hint is str or any(takes_text(option) for option in typing.get_args(hint))


def takes_list(hint: Any) -> bool:
    return tuple in (typing.get_origin(option) for option in (hint, *typing.get_args(hint)))


def unknown_key(name: str, valid: list[str]) -> ConfigError:
    same_leaf = [known for known in valid if known.rpartition(".")[2] == name.rpartition(".")[2]]
    hint = did_you_mean(name, same_leaf) or (f" Did you mean '{same_leaf[0]}'?" if same_leaf else "")
    return ConfigError(f"Unknown key '{name}'.{hint or did_you_mean(name, valid)}")


def _checked(name: str, value: Any, hint: Any, bounds: Mapping[str, float]) -> Any:
    try:
        typed = _convert(value, hint)
    except ValueError as expected:
        end = "" if str(expected).endswith((".", "?")) else "."
        raise ConfigError(f"{name}={value!r} is not valid: expected {expected}{end}") from None
    for item in typed if isinstance(typed, tuple) else (typed,):
        for words, bound in bounds.items():
            if isinstance(item, int | float) and not _BOUNDS[words](item, bound):
                raise ConfigError(f"{name}={value!r} is not valid: it must be {words} {bound}.")
    return typed


def _convert(value: Any, hint: Any) -> Any:
    """Raises ValueError with a description of what was expected."""
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return _first_that_fits(value, options)
    if origin is tuple:
        items = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return tuple(_convert(item, options[0]) for item in items)
    if origin is Literal:
        if value in options:
            return value
        raise ValueError(f"one of {', '.join(options)}.{did_you_mean(str(value), options)}")
    return _SCALARS[hint](value)


def _first_that_fits(value: Any, options: tuple[Any, ...]) -> Any:
    if types.NoneType in options and (value is None or (value == "auto" and str not in options)):
        return None
    expectations = []
    for option in options:
        if option is not types.NoneType:
            try:
                return _convert(value, option)
            except ValueError as expected:
                expectations.append(str(expected))
    raise ValueError(", or ".join(expectations))


def _number(value: Any) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError("a number")
    return number


def _whole_number(value: Any) -> int:
    if isinstance(value, str) and value.strip().isdecimal():
        return int(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or value % 1 != 0:
        raise ValueError("a whole number")
    return int(value)


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def _text(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float | os.PathLike):
        raise ValueError("text")
    return str(value)


_SCALARS: dict[Any, Any] = {
    bool: _flag,
    int: _whole_number,
    float: _number,
    str: _text,
    Bytes: parse_bytes,
    Seconds: parse_seconds,
}
