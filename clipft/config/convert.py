"""Converts plain YAML or JSON values to the typed dataclasses and back. pydantic checks each value."""

import dataclasses
import functools
import operator
import os
import types
import typing
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, TypeVar

from clipft.config.schema import Bounds
from clipft.errors import ConfigError, did_you_mean
from clipft.util.units import Bytes, Seconds, parse_bytes, parse_seconds

T = TypeVar("T")

_LIMITS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
_CHUNKS = "Set train.batch_size to the whole batch, and clipft splits it as the memory requires."
_SIZES = "The samples are counted. For remote shards with no sizes.json, give train.steps."
# What open_clip's trainer and transformers call a setting: its key here, or a sentence of advice.
OTHER_NAMES = {
    **dict.fromkeys(("lr", "learning_rate"), "optim.lr"),
    **dict.fromkeys(("warmup", "warmup_steps", "warmup_ratio"), "optim.warmup"),
    **dict.fromkeys(("grad_clip_norm", "max_grad_norm"), "optim.clip_norm"),
    **dict.fromkeys(("lr_scheduler", "lr_scheduler_type"), "optim.schedule"),
    **dict.fromkeys(("accum_freq", "gradient_accumulation_steps"), _CHUNKS),
    **dict.fromkeys(("train_num_samples", "val_num_samples"), _SIZES),
    **dict.fromkeys(("logs", "name", "output_dir"), "run.dir"),
    **dict.fromkeys(("local_loss", "gather_with_grad"), "The loss is always exact over all processes."),
    **dict.fromkeys(("val_frequency", "zeroshot_frequency", "eval_steps"), "eval.every_steps=STEPS"),
    **dict.fromkeys(("save_frequency", "save_steps"), "checkpoint.every_steps=STEPS"),
    "wd": "optim.weight_decay",
    "opt": "optim",
    "per_device_train_batch_size": "train.batch_size",
    "num_train_epochs": "train.epochs",
    "max_steps": "train.steps",
    "train_data": "data.train",
    "val_data": "data.val",
    "imagenet_val": "data.val",
    "train_data_upsampling_factors": "data.weights",
    "dataset_type": "Write data=table, data=folder or data=shards.",
    "csv_img_key": "data.image_key",
    "csv_caption_key": "data.caption_key",
    "csv_separator": "data.separator",
    "model": "Write model=open-clip model.name=NAME, or choose a preset like model=vit-b-32.",
    "precision": "Write precision=bf16, precision=fp16 or precision=fp32.",
    "force_image_size": "model.image_size",
    "force_context_length": "model.context_length",
    "force_patch_dropout": "model.patch_dropout",
    "lock_image": "Write tune=last tune.image_blocks=0.",
    "lock_text": "Write tune=last tune.text_blocks=0.",
    "lock_image_unlocked_groups": "tune.image_blocks",
    "lock_text_unlocked_layers": "tune.text_blocks",
    "lock_image_freeze_bn_stats": "model.freeze_batch_norm=true",
    "grad_checkpointing": "memory.recompute_image_blocks=all",
    "siglip": "loss.kind=sigmoid",
    "coca_caption_loss_weight": "loss.caption_weight",
    "coca_contrastive_loss_weight": "loss.contrastive_weight",
    "torchcompile": "train.compile=true",
    "report_to": "log.trackers",
    "log_every_n_steps": "log.every_steps",
    "resume": "Use the command `clipft resume ckpt=FOLDER`.",
}
_TRUTH = {"yes": True, "on": True, "no": False, "off": False}  # as YAML reads them


def from_plain(schema: type[T], values: Any, prefix: str = "") -> T:
    if not isinstance(values, Mapping):
        raise ConfigError(f"'{prefix.rstrip('.')}' must be a mapping of keys, not {values!r}.")
    fields = {field.name: field for field in dataclasses.fields(schema)}  # type: ignore[arg-type]
    hints = typing.get_type_hints(schema)
    typed = {}
    for name, value in values.items():
        if name not in fields:
            if "." in str(name):
                raise ConfigError(f"Unknown key '{prefix}{name}'. In YAML, nest keys instead of using dots.")
            raise unknown_key(f"{prefix}{name}", [prefix + known for known in fields])
        if dataclasses.is_dataclass(hints[name]):
            typed[name] = from_plain(hints[name], value, f"{prefix}{name}.")
        elif value != "auto" or not _takes_auto(hints[name]):
            typed[name] = _checked(prefix + name, value, hints[name], fields[name].metadata.get("bounds", ()))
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


def _takes_auto(hint: Any) -> bool:
    """For a key that can be unset, `auto` leaves it at its default, which need not be off."""
    return types.NoneType in typing.get_args(hint) and str not in typing.get_args(hint)


def unknown_key(name: str, valid: list[str]) -> ConfigError:
    if other := OTHER_NAMES.get(name.rpartition(".")[2].replace("-", "_")):
        is_key = " " not in other
        if other.partition("=")[0] in valid or not is_key:
            return ConfigError(f"Unknown key '{name}'. " + (f"Did you mean '{other}'?" if is_key else other))
    same_leaf = [known for known in valid if known.rpartition(".")[2] == name.rpartition(".")[2]]
    hint = did_you_mean(name, same_leaf) or (f" Did you mean '{same_leaf[0]}'?" if same_leaf else "")
    return ConfigError(f"Unknown key '{name}'.{hint or did_you_mean(name, valid)}")


def _checked(name: str, value: Any, hint: Any, bounds: Bounds) -> Any:
    from pydantic import ValidationError  # here, so that `--help` and `doctor` start without it

    try:
        return _adapter(hint, bounds).validate_python(value)
    except ValidationError as error:
        problems = error.errors()
    for limit, bound in bounds:
        if any(limit in problem.get("ctx", ()) for problem in problems):
            raise ConfigError(f"{name}={value!r} is not valid: it must be {_LIMITS[limit]} {bound}.")
    units = problems[0].get("ctx", {}).get("error")  # the parsers of sizes and durations give examples
    expected = f"{units}." if units else _expected(hint, problems[0]["input"])
    raise ConfigError(f"{name}={value!r} is not valid: expected {expected}")


def _expected(hint: Any, value: Any) -> str:
    options = typing.get_args(hint)
    if typing.get_origin(hint) is Literal:
        return f"one of {', '.join(options)}.{did_you_mean(str(value), options)}"
    if options:
        kinds = [_expected(option, value) for option in options if option not in (types.NoneType, ...)]
        return ", or ".join([kind.rstrip(".") for kind in kinds[:-1]] + kinds[-1:])
    return {bool: "true or false.", int: "a whole number.", float: "a number.", str: "text."}[hint]


@functools.cache
def _adapter(hint: Any, bounds: Bounds) -> Any:
    from pydantic import BeforeValidator, Field, StrictBool, StrictStr, TypeAdapter

    in_range = Field(**dict(bounds))  # type: ignore[call-overload]
    scalars = {
        bool: Annotated[StrictBool, BeforeValidator(lambda value: _TRUTH.get(str(value).lower(), value))],
        int: Annotated[int, in_range, BeforeValidator(_as_number)],
        float: Annotated[float, in_range, Field(allow_inf_nan=False), BeforeValidator(_as_number)],
        str: Annotated[StrictStr, BeforeValidator(_as_text)],
        Bytes: Annotated[int, in_range, BeforeValidator(parse_bytes)],
        Seconds: Annotated[float, in_range, BeforeValidator(parse_seconds)],
    }

    def annotated(hint: Any) -> Any:
        origin, options = typing.get_origin(hint), typing.get_args(hint)
        if origin is tuple:
            return Annotated[
                types.GenericAlias(tuple, (annotated(options[0]), ...)), BeforeValidator(_as_list)
            ]
        if origin in (typing.Union, types.UnionType):
            return functools.reduce(operator.or_, map(annotated, options))
        return scalars.get(hint, hint)

    return TypeAdapter(annotated(hint))


def _as_number(value: Any) -> Any:
    """pydantic would take `true` for 1, and would refuse the full-width digits of East Asian keyboards."""
    if isinstance(value, str):
        return unicodedata.normalize("NFKC", value)
    return None if isinstance(value, bool) else value


def _as_text(value: Any) -> Any:
    return (
        str(value) if isinstance(value, int | float | os.PathLike) and not isinstance(value, bool) else value
    )


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [] if value is None else [value]
