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
    weights: tuple[float, ...] = key((), "Each `data.train` entry's share of an epoch.", above=0)
    template: str = key("a photo of a {}.", "Turns a class label into a caption.")
    class_names: tuple[str, ...] = key((), "Names for class numbers: a list, or a file with one a line.")
    image_key: str | None = key(None, "The column or shard member that holds the image; else detected.")
    caption_key: tuple[str, ...] = key(
        (), "The columns, shard members or JSON fields that hold captions; else detected."
    )
    label_key: str | None = key(None, "The column, shard member or JSON field that holds a class label.")
    image_root: str | None = key(
        None, "The folder that a table's image paths start from; else found near the table.", resumable=True
    )
    separator: str | None = key(None, "A table's separator: one character, or `tab`; else detected.")
    encoding: str | None = key(
        None, "The encoding of text that is not Unicode, like `cp1251`; else guessed.", resumable=True
    )
    partial_shards: bool = key(False, "Train on what is whole when local shards are cut short or missing.")
    shuffle_shards: int | None = key(
        None, "Shards shuffled together; else all, or 4 where they are remote or compressed.", at_least=1
    )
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
