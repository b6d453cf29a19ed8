"""Between plain values and the typed dataclasses. pydantic converts and checks, and is imported on use."""

import dataclasses
import functools
import operator
import os
import re
import types
import typing
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypeVar

from clipft.config.schema import Bounds
from clipft.config.suggestions import unknown_key
from clipft.errors import ConfigError, did_you_mean
from clipft.util.units import Bytes, Seconds, parse_bytes, parse_seconds

T = TypeVar("T")


def from_plain(schema: type[T], values: Any) -> T:
    from pydantic import ValidationError

    try:
        return _adapter(schema).validate_python(values)  # type: ignore[arg-type]
    except ValidationError as error:
        raise _explained(schema, error.errors()) from None


def to_plain(config: Any) -> Any:
    def with_lists(items: list[tuple[str, Any]]) -> dict[str, Any]:
        return {name: list(value) if isinstance(value, tuple) else value for name, value in items}

    return dataclasses.asdict(config, dict_factory=with_lists)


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


def _explained(schema: Any, problems: list[Any]) -> ConfigError:
    """A value that fits no member of a union has a problem for each."""
    fields = {name: field for name, field, _ in walk(schema)}
    place, kind, value = (problems[0][name] for name in ("loc", "type", "input"))
    path = ".".join(map(str, place))
    key = next((name for name in fields if f"{path}.".startswith(f"{name}.")), path)
    if kind == "extra_forbidden" and "." in place[-1]:
        return ConfigError(f"Unknown key '{path}'. In YAML, nest keys instead of using dots.")
    if kind == "extra_forbidden":
        return unknown_key(path, list(fields))
    if kind == "missing":
        return ConfigError(f"'{key}=' is required. {fields[key].metadata['doc']}")
    if kind == "model_type":
        return ConfigError(
            f"'{key}' must be a mapping of keys, not {value!r}. "
            f"A choice goes under `defaults:`, as in `- override /{key}: {value}`."
        )
    own = [each["msg"] for each in problems if ".".join(map(str, each["loc"])).startswith(key)]
    wanted = ", or ".join(
        dict.fromkeys(re.sub("^(Input should be|Value error,) |, unable.*", "", m) for m in own)
    )
    hint = did_you_mean(str(value), re.findall(r"'(.+?)'", wanted))
    return ConfigError(f"{key}={value!r} is not valid: it should be {wanted}.{hint}")


@functools.cache
def _adapter(schema: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(_annotated(schema))


def _annotated(hint: Any, bounds: Bounds = ()) -> Any:
    """The type, with its bounds and the ways in which people write it."""
    from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, create_model

    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if dataclasses.is_dataclass(hint):
        hints, settings = typing.get_type_hints(hint), ConfigDict(extra="forbid", allow_inf_nan=False)
        fields: Any = {
            field.name: (_annotated(hints[field.name], field.metadata.get("bounds", ())), _default(field))
            for field in dataclasses.fields(hint)
        }
        model = create_model("Keys", __config__=settings, **fields)
        return Annotated[model, AfterValidator(lambda checked: hint(**vars(checked)))]  # type: ignore[operator]
    if origin is tuple:
        return Annotated[origin[_annotated(options[0], bounds), ...], BeforeValidator(_as_list)]
    if origin in (typing.Union, types.UnionType):
        union = functools.reduce(operator.or_, (_annotated(option, bounds) for option in options))
        takes_auto = types.NoneType in options and str not in options
        return Annotated[union, BeforeValidator(_default_if_auto)] if takes_auto else union
    if parse := {int: _as_number, float: _as_number, Bytes: parse_bytes, Seconds: parse_seconds}.get(hint):
        return Annotated[hint, Field(**dict(bounds)), BeforeValidator(parse)]  # type: ignore[call-overload]
    return Annotated[str, BeforeValidator(_as_text)] if hint is str else hint


def _default(field: Any) -> Any:
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    return ... if default is dataclasses.MISSING else default


def _default_if_auto(value: Any) -> Any:
    """The default need not be off, as `null` is."""
    from pydantic_core import PydanticUseDefault

    if value == "auto":
        raise PydanticUseDefault
    return None if value in ("Null", "NULL") else value


def _as_number(value: Any) -> Any:
    """pydantic would take `true` for 1, and refuse `1e3` and the wide digits of East Asian keyboards."""
    text = unicodedata.normalize("NFKC", str(value))
    return float(text) if re.fullmatch(r"\d+(\.\d*)?[eE]\+?\d+", text) else text


def _as_text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) or isinstance(value, os.PathLike) else value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [] if value is None else [value]
