"""Resize position tables for `model.image_size` and `model.context_length`."""

import math
import re
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from clipft.config.schema import ModelConfig
from clipft.errors import ConfigError
from clipft.models.weights import WeightTable
from clipft.util.tensorfile import LazyTensor, Tensors

_MOST_EXTRA_TOKENS = 8  # class and register tokens, which come before the grid
# Few training captions are long, so the rows up to here are the well-trained ones that set a caption's start.
_START_SHARE = 0.25


def is_position_table(name: str) -> bool:
    return bool(re.search(r"pos(ition|itional)?_embed", name))


def resized(tensors: Tensors, table: WeightTable, config: ModelConfig, pools_last: bool) -> Tensors:
    """`tensors`, with the position tables that the config resizes in the shapes of `table`."""
    changed = {}
    for name, slot in table.items():
        stored, shape = tensors.get(name), tuple(slot.shape)
        if not stored or stored.shape == shape or not _can_resize(name, stored.shape, shape):
            continue
        if config.image_size if _is_for_images(name) else config.context_length:
            resize = (
                _resized_grid if _is_for_images(name) else partial(_resized_sequence, pools_last=pools_last)
            )
            changed[name] = LazyTensor(shape, torch.float32, partial(_read, stored, shape, resize))
    return {**tensors, **changed}


def refuse_other_changes(before: WeightTable, after: WeightTable, config: ModelConfig) -> None:
    for name, slot in after.items():
        old, new = tuple(before[name].shape) if name in before.slots else None, tuple(slot.shape)
        if old != new and not (old and _can_resize(name, old, new)):
            key = "image_size" if _is_for_images(name) else "context_length"
            raise ConfigError(
                f"model.{key}={getattr(config, key)} changes the shape of {name}, and there is no way to "
                "resize those weights. Leave it out."
            )


def check_patches(side: int, patch: int) -> None:
    if side % patch:
        lower = max(patch, side - side % patch)
        raise ConfigError(
            f"model.image_size={side} is not a whole number of {patch}-pixel patches. "
            f"Use {lower} or {lower + patch}."
        )


def _is_for_images(name: str) -> bool:
    return name.startswith(("visual.", "vision"))


def _can_resize(name: str, old: tuple[int, ...], new: tuple[int, ...]) -> bool:
    are_rows = len(old) == len(new) >= 2 and old[-1] == new[-1] and set(old[:-2] + new[:-2]) <= {1}
    if not (is_position_table(name) and are_rows):
        return False
    return not _is_for_images(name) or _extra_tokens(old[-2], new[-2]) is not None


def _extra_tokens(*counts: int) -> int | None:
    extras = range(min(_MOST_EXTRA_TOKENS + 1, *counts))
    return next((extra for extra in extras if all(math.sqrt(n - extra).is_integer() for n in counts)), None)


def _read(stored: LazyTensor, shape: tuple[int, ...], resize: Callable[..., Tensor]) -> Tensor:
    return resize(stored.read().reshape(-1, shape[-1]).float(), shape[-2]).reshape(shape).contiguous()


def _resized_grid(rows: Tensor, count: int) -> Tensor:
    extra = _extra_tokens(len(rows), count) or 0
    grid = rows[extra:].T.reshape(1, rows.shape[1], math.isqrt(len(rows) - extra), -1)
    grid = F.interpolate(grid, math.isqrt(count - extra), mode="bicubic", antialias=True)
    return torch.cat([rows[:extra], grid.flatten(2)[0].T])


def _resized_sequence(rows: Tensor, count: int, pools_last: bool) -> Tensor:
    """The old rows keep their places, so a causal or masked tower embeds a caption that fitted as before.

    A tower that pools its last position keeps that row last.
    """
    if pools_last:
        return torch.cat([_resized_sequence(rows[:-1], count - 1, False), rows[-1:]])
    if count <= len(rows):
        return rows[:count]
    later = rows[int(_START_SHARE * len(rows)) :].T[None]
    return torch.cat([rows, F.interpolate(later, count - len(rows), mode="linear")[0].T])
