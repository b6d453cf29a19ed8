"""Write a table, a folder or other shards as shuffled webdataset shards.

    clipft pack src=captions.csv out=shards max_side=512

The `data` keys that say how a source is read apply here too, like data.caption_key and data.image_root.
"""

from dataclasses import dataclass
from pathlib import Path

from clipft.commands.call import Call
from clipft.config.schema import REQUIRED, key
from clipft.errors import ConfigError
from clipft.reporting import console
from clipft.util.units import MIB, Bytes, format_bytes


@dataclass(frozen=True)
class Arguments:
    src: tuple[str, ...] = key(REQUIRED, "A table, a folder of images or shards, or a list of them.")
    out: str = key(REQUIRED, "The folder for the shards.")
    max_side: int | None = key(None, "Shrink images whose longer side has more pixels.", at_least=1)
    shard_size: int = key(1000, "Samples in a shard.", at_least=1)
    shard_bytes: Bytes = key(512 * MIB, "End a shard early at this size.", above=0)
    overwrite: bool = key(False, "Replace the shards of an earlier pack in `out`.")


def run(call: Call) -> None:
    from clipft.data.datasets import open_dataset
    from clipft.data.pack import SKIPPED, PackOptions, pack
    from clipft.data.sources.layout import Role
    from clipft.data.stream.census import check_negatives, refuse_idle_keys, show_reading
    from clipft.data.stream.pixel_range import with_pixel_range
    from clipft.util.locations import absolute_locations, is_remote, local_path

    arguments, config = call.arguments(Arguments), call.config()
    data, out = config.data, Path(local_path(arguments.out))
    sources = absolute_locations(arguments.src)
    if data.val or data.val_fraction or data.weights or data.max_pictures:
        raise ConfigError(
            "`clipft pack` writes all of src= once. Give data.val, data.val_fraction, data.weights and "
            "data.max_pictures to `clipft train`."
        )
    if not sources or str(out) in sources or is_remote(arguments.out):
        raise ConfigError("Name the data with src=, and another local folder with out=.")
    dataset = open_dataset(sources, data, config.cache, Role("src", is_training=True))
    refuse_idle_keys(data, dataset)
    check_negatives(dataset, config.seed, data.negative_key)
    config = with_pixel_range(config, dataset, None, None)
    show_reading({"Data": dataset}, None, config.model.pixel_range)
    options = PackOptions(
        arguments.shard_size, arguments.shard_bytes, arguments.max_side, arguments.overwrite
    )
    summary = pack(dataset, out, options, config)
    size = format_bytes(sum(shard.size or 0 for shard in summary.shards.values()))
    shards = f"{len(summary.shards):,} shards" if len(summary.shards) > 1 else "1 shard"
    console.say(f"Kept {summary.samples:,} samples, in {shards} of {size} in all, in {out}.")
    if summary.shrunk or summary.converted:
        console.say(
            f"Shrank {summary.shrunk:,} images, and converted {summary.converted:,} more to upright RGB."
        )
    if data.has_wrong_captions:
        console.say("To use their wrong captions, train with data.negative_key=negatives.")
    if left_out := summary.skipped.counts.total():
        console.say(f"Left out {left_out:,}, each named in {out / SKIPPED}:\n{summary.skipped.describe()}")
    else:
        console.say("Left out none.")
