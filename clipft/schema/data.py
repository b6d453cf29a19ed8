"""The `data` and `cache` keys."""

from dataclasses import dataclass
from typing import Literal

from clipft.schema.fields import key
from clipft.units import GIB, Bytes


@dataclass(frozen=True)
class DataConfig:
    kind: Literal["shards", "table", "folder", "demo"] = key("shards", "The source's form; set by `data=`.")
    train: tuple[str, ...] = key((), "Training data: a path, glob, brace range, URL or list.", resumable=True)
    val: tuple[str, ...] = key((), "Validation data, in any form.", resumable=True)
    val_fraction: float = key(0.0, "Hold out this share of the training images.", at_least=0, below=1)
    template: str = key("a photo of a {}.", "Turns a class label into a caption.")
    augment: bool | None = key(
        None, "Random crops; `false` is the model's evaluation transform. Off for `tune=head` and `last`."
    )
    max_skipped: float = key(
        0.05, "Stop when more than this share of samples is left out.", resumable=True, at_least=0, at_most=1
    )
    workers: int | None = key(None, "Decoding processes; 0 decodes in place.", resumable=True, at_least=0)
    prefetch: int | None = key(None, "Batches decoded ahead.", resumable=True, at_least=0)


@dataclass(frozen=True)
class CacheConfig:
    dir: str | None = key(
        None, "Indexes, shards and features; else `$CLIPFT_CACHE`, else `~/.cache/clipft`.", resumable=True
    )
    shards: Bytes = key(20 * GIB, "Disk for remote and compressed shards.", resumable=True, above=0)
    features: Bytes = key(10 * GIB, "Disk for the outputs of frozen layers; 0 is off.", resumable=True)
