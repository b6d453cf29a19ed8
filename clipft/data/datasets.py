"""Opens the training and validation sets that the `data` keys describe."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from clipft.config.convert import replaced
from clipft.config.schema import CacheConfig, Config, DataConfig
from clipft.data.holdout.apart import History, Validation, hold_out, without_copies
from clipft.data.holdout.corrections import apply_corrections
from clipft.data.holdout.split import Sources, sample_pictures
from clipft.data.migration import for_general
from clipft.data.sources.catalog import Catalog
from clipft.data.sources.cells import is_class_number
from clipft.data.sources.demo import DemoPart
from clipft.data.sources.files import DESCRIPTIONS, form_of
from clipft.data.sources.folders.read import open_pictures
from clipft.data.sources.labels import Labeller
from clipft.data.sources.layout import TRAINING, VALIDATION, Role
from clipft.data.sources.storage import archives
from clipft.data.sources.storage.index import Part, Source
from clipft.data.stream.census import CaptionBank, Census, needs_bank
from clipft.data.stream.order import Dataset, Mixture, Pairing
from clipft.errors import AmbiguousData, DataError
from clipft.util.locations import DEFAULT_SHARDS, DEMO, HUB_DATA, local_path, redact
from clipft.util.preprocessing import PixelRange, Preprocessing

MAX_NOTES, _SAMPLES_READ = 12, 2000


@dataclass(frozen=True)
class Datasets:
    train: Dataset
    validation: Validation
    sources: Sources = field(default_factory=list)  # what `train` is made of
    reading: Sequence[str] = ()  # the lines that told the user how they were read
    catalog: Catalog = field(default_factory=Catalog)
    pixel_range: PixelRange = None  # that the model is to read them by

    @property
    def val(self) -> Dataset | None:
        return self.validation.scored

    def census(self, config: Config, inputs: Preprocessing) -> Census:
        bank = CaptionBank.of(self.train, config.seed) if needs_bank(config, self.train) else None
        return Census(self.train, self.val, open_general(config, self.catalog), inputs, bank)

    def applied_to(self, config: Config) -> Config:
        """Neither a decoder nor the text tower is to learn from captions that are missing."""
        changes: dict[str, object] = {"model.pixel_range": self.pixel_range}
        if any(part.has_matching for part in self.train.parts):
            some = [each.captions for each in self.train.typical_samples(_SAMPLES_READ) if not each.problem]
            changes |= {} if all(some) else {"loss.caption_weight": 0.0}
            changes |= {} if any(some) else {"tune.text_blocks": 0, "loss.kind": "softmax"}
        return replaced(config, changes)


def open_datasets(
    data: DataConfig,
    cache: CacheConfig,
    seed: int,
    history: History | None = None,
    catalog: Catalog | None = None,
) -> Datasets:
    catalog = catalog or Catalog()
    history = replace(history or History(), near_copies=catalog.near_copies)
    sources, val_sources = open_sources(data, cache, catalog)
    parts_by_source = [source.parts for source in sources]
    if _holds_out_images(data):
        parts_by_source, validation = hold_out(parts_by_source, data, cache, seed, history)
    if data.max_pictures:
        parts_by_source = sampled(parts_by_source, data.max_pictures, data.weights, seed)
    if data.reserve:
        train = without_reserve(parts_by_source, data, cache, seed, catalog.near_copies)[0]
    else:
        train = combine(parts_by_source, data, data.weights)
    train = _with_notes(train, sources)
    if not _holds_out_images(data):
        val = joined(val_sources, data) if val_sources else None
        validation = without_copies(val, train.parts, data, cache, history)
    if most := data.max_pictures:
        train.notes.append(f"With data.max_pictures, at most {most:,} pictures are trained on.")
    return Datasets(train, validation, parts_by_source, catalog=catalog)


def open_sources(data: DataConfig, cache: CacheConfig, catalog: Catalog) -> tuple[list[Source], list[Source]]:
    """Those of `data.train` and of `data.val`, corrected, with nothing held out or left out."""
    train, val = _open_training(data, cache, catalog), _open_val(data, cache, catalog)
    apply_corrections([*train, *val], data)
    return train, val


def joined(sources: Sequence[Source], data: DataConfig) -> Dataset:
    return _with_notes(_collect([part for source in sources for part in source.parts], data), sources)


def combine(sources: Sources, data: DataConfig, weights: Sequence[float] = ()) -> Dataset:
    """To train on."""

    def collect(parts: Sequence[Part]) -> Dataset:
        found = _collect(parts, data)
        is_paired = any(part.has_matching for part in parts) and not found.is_remote
        return Pairing(found.parts, found.labeller) if is_paired else found

    if weights:
        return Mixture(list(map(collect, sources)), weights)
    return collect([part for parts in sources for part in parts])


def without_reserve(
    sources: Sources, data: DataConfig, cache: CacheConfig, seed: int, near_copies: bool = True
) -> tuple[Dataset, Validation]:
    history = History(near_copies=near_copies)
    rest, reserve = hold_out(sources, replace(data, val_fraction=data.reserve), cache, seed, history)
    return combine_filled(rest, data), reserve


def combine_filled(sources: Sources, data: DataConfig) -> Dataset:
    """With their weights, and without those that a split has left empty."""
    filled = [number for number, parts in enumerate(sources) if any(part.count for part in parts)]
    weights = [data.weights[number] for number in filled] if data.weights else []
    return combine([sources[number] for number in filled], data, weights)


def open_validation(
    data: DataConfig, cache: CacheConfig, seed: int, history: History | None, catalog: Catalog
) -> Validation:
    """To score a stored model, which has trained on the pictures of `history`."""
    if _holds_out_images(data):
        return open_datasets(data, cache, seed, history, catalog).validation
    sources = _open_val(data, cache, catalog)
    apply_corrections(sources, data, is_whole=False)
    return without_copies(joined(sources, data) if sources else None, [], data, cache, history)


def _open_val(data: DataConfig, cache: CacheConfig, catalog: Catalog) -> list[Source]:
    locations = data.val or ((DEMO,) if data.kind == "demo" and not _holds_out_images(data) else ())
    return catalog.open(locations, data, cache, VALIDATION) if locations else []


def open_dataset(
    locations: tuple[str, ...],
    data: DataConfig,
    cache: CacheConfig,
    role: Role = TRAINING,
    catalog: Catalog | None = None,
) -> Dataset:
    """One dataset from all the locations, each of which may be shards, a table or a folder."""
    sources = (catalog or Catalog()).open(locations, data, cache, role)
    apply_corrections(sources, data, is_whole=False)
    return joined(sources, data)


def open_images(location: str, cache: CacheConfig) -> Dataset:
    """An image file, or the images under a folder. No captions are needed, and the keys are the paths."""
    if not archives.exists(local_path(location)):
        raise DataError(f"{redact(location)} does not exist. Name an image file or a folder of images.")
    return Dataset([open_pictures(location, cache)], Labeller("{}"))


def sampled(sources: Sources, count: int, weights: Sequence[float], seed: int) -> Sources:
    """With weights, each source keeps its share of the pictures, or a small one could be left with none."""
    if not weights:
        return sample_pictures(sources, count, seed)[:count]
    shares = (max(1, int(count * weight / sum(weights))) for weight in weights)
    return [sampled([parts], share, (), seed)[0] for parts, share in zip(sources, shares, strict=True)]


def _holds_out_images(data: DataConfig) -> bool:
    return bool(data.val_fraction) and not data.val


def _open_training(data: DataConfig, cache: CacheConfig, catalog: Catalog) -> list[Source]:
    if data.kind == "demo":
        if data.train:
            kind = form_of(data.train[0], data.kind)
            raise DataError(f"data=demo makes its own pictures. To train on data.train, use data={kind}.")
        return [Source([DemoPart(held_out=False)], description="generated pictures")]
    if not (locations := data.train):
        raise DataError(f"data={data.kind} needs data.train=PATH, naming {DESCRIPTIONS[data.kind]}.")
    if locations == (local_path(DEFAULT_SHARDS),) and not os.path.exists(locations[0]):
        raise DataError(
            f"There is no ./{DEFAULT_SHARDS}/ folder here. Name the data with data.train=…, write shards "
            f"with `clipft pack src=… out={DEFAULT_SHARDS}`, or try data=demo."
        )
    if data.weights and len(data.weights) != len(locations):
        raise DataError(
            f"data.weights has {len(data.weights)} entries and data.train has {len(locations)}. "
            "Give one weight for each."
        )
    forms = [form_of(location, data.kind) for location in locations]
    # A folder that holds tables can be called either.
    is_either = archives.is_dir(locations[0]) and {data.kind, forms[0]} == {"table", "folder"}
    is_either |= data.kind == "folder" and bool(archives.split(locations[0]))  # and so can some tar files
    if data.kind not in forms and not is_either and not locations[0].startswith(HUB_DATA):
        raise DataError(
            f"{redact(locations[0])} is {DESCRIPTIONS[forms[0]]}, which data={data.kind} does not "
            f"read. Use data={forms[0]}."
        )
    return catalog.open(locations, data, cache, TRAINING)


def _collect(parts: Sequence[Part], data: DataConfig) -> Dataset:
    collection = Dataset(parts, Labeller.from_config(data), data.shuffle_shards)
    if not collection.parts:
        where = parts[0].source if parts else "the data"
        raise DataError(
            f"No samples are left in {where}. Check the path, and data.val_fraction if it is set."
        )
    return collection


def _with_notes(dataset: Dataset, sources: Sequence[Source]) -> Dataset:
    parts = [part for source in sources for part in source.parts]
    skipped = [skip for source in sources for skip in source.skipped]
    notes = [f"{skip.source}: {skip.reason}; only what is whole is used." for skip in skipped]
    notes += [note for source in sources for note in source.findings.notes]
    if len(notes) > MAX_NOTES:
        notes[MAX_NOTES:] = [f"There are {len(notes) - MAX_NOTES:,} more notes like these."]
    first = next((part.sample(0) for part in parts if part.count and not part.remote), None)
    is_numbered = first and not first.captions and is_class_number(first.label or "")
    if first and is_numbered and not dataset.labeller.name_lines:
        caption = dataset.labeller.apply(first).captions[0]
        notes.append(f"The labels are numbers, as in '{caption}'. Name them with data.class_names.")
    dataset.notes, dataset.skipped, dataset.sources_read = dataset.notes + notes, skipped, sources
    return dataset


def open_general(config: Config, run: Catalog | None = None) -> Dataset | None:
    """`eval.general`. The `data` keys describe the user's own data, so its layout is detected."""
    if not (locations := config.eval.general):
        return None
    role, catalog = Role("eval.general", False), for_general(run or Catalog())
    try:
        return open_dataset(locations, DataConfig(), config.cache, role, catalog)
    except AmbiguousData as error:
        choices = " or ".join(" ".join(words) for _, words in error.readings)
        raise DataError(
            f"{error.question}\nThe data keys do not apply to eval.general. Write it as shards with "
            f"`clipft pack` and {choices}."
        ) from None
