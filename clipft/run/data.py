"""Open a run's data with its own split, refuse what cannot work with it, and say how it was read."""

import os
from dataclasses import replace
from pathlib import Path

from clipft.checkpoint.locate import Origin
from clipft.checkpoint.resolve import last_launched
from clipft.config.model_folders import is_checkpoint
from clipft.config.saved import from_saved
from clipft.config.schema import Config
from clipft.data import migration
from clipft.data.datasets import Datasets, open_datasets, open_validation
from clipft.data.holdout.apart import (
    PICTURES,
    History,
    Validation,
    is_only_listed,
    list_training,
    list_unknown,
    survey_training,
)
from clipft.data.holdout.split import Rule
from clipft.data.sources.catalog import Catalog
from clipft.data.stream.census import check_items, check_negatives, refuse_idle_keys, show_reading
from clipft.data.stream.pixel_range import with_pixel_range
from clipft.errors import ClipftError, ConfigError, DataError, first_line
from clipft.inference.open_model import OpenModel
from clipft.models import build
from clipft.models.backends import open_source
from clipft.models.source import TUNED
from clipft.reporting import console
from clipft.reporting.verdict_text import left_out
from clipft.run.launch import Launch
from clipft.util.locations import is_command

_SAMPLES_SEARCHED = 1000


def open_data(launch: Launch) -> Datasets:
    config = launch.config
    with launch.group.together():
        if launch.origin:
            data, pictures = _as_begun(config, launch.origin), _record_of(launch.origin)
        else:
            pictures = earlier_pictures(launch)
            history, catalog = History(pictures, keeps_split=False), Catalog(began=launch.started)
            data = open_datasets(config.data, config.cache, config.seed, history, catalog)
            refuse_idle_keys(config.data, data.train, data.val or data.validation.shared)
            _refuse_idle_scoring(config, data)
        check_items(data.train, config)
        check_negatives(data.train, config.seed, config.data.negative_key)
        inputs = build.stored_model(config, launch.checkpoint).source.preprocessing
        if launch.checkpoint:
            ranged = from_saved(launch.checkpoint.state.config)
        else:
            ranged = with_pixel_range(config, data.train, data.val, inputs.image.pixel_range)
        data = replace(data, pixel_range=ranged.model.pixel_range)
        sets = {"Training data": data.train, "Validation data": data.val}
        reading = show_reading(sets, inputs, data.pixel_range)
        is_listed = config.data.kind != "demo" and migration.lists_its_pictures(data.catalog)
        if is_listed and not data.validation.pictures:
            listed = list_training(data.train.parts, config.data, config.cache, pictures)
            data = replace(data, validation=replace(data.validation, pictures=listed))
    if data.validation.shared:
        console.warn(
            left_out(data.validation.shared_pictures, len(data.validation.clusters) if data.val else 0)
        )
    elif not data.val:
        console.say("Validation data: none. data.val_fraction=0.1 would score the run.")
    return replace(data, reading=reading)


def open_scored(model: OpenModel) -> Validation:
    """The validation data, without the pictures that the model has trained on."""
    config, pictures, catalog = model.config, None, Catalog()
    if model.run or model.checkpoint:
        origin = _with_checkpoint(Origin(model.run, model.checkpoint))
        pictures, catalog = pictures_of(origin, config), _catalog_of(origin, config)
        if config.data.val != last_launched(origin)[0].data.val:  # so no earlier release has read it
            catalog = catalog.for_other_data()
    else:
        pictures = _pictures_of_export(config, model.export)
    if config.data.val_fraction and not pictures and (model.run or model.checkpoint):
        raise DataError("The pictures that this run held out are not known. Name some with data.val=….")
    return open_validation(config.data, config.cache, config.seed, History(pictures), catalog)


def earlier_pictures(launch: Launch) -> Path | None:
    """The record of what a new run's starting weights have trained on."""
    if launch.earlier_run:
        return pictures_of(launch.earlier_run, launch.config)
    return _pictures_of_export(launch.config)


def _pictures_of_export(config: Config, export: Path | None = None) -> Path | None:
    """None for a base model."""
    model = config.model
    folders = str(export or ""), model.pretrained or "", (model.name or "").removeprefix("local-dir:")
    is_tuned = any(migration.has_card_of_export(Path(each)) for each in folders if os.path.isabs(each))
    if model.pretrained and not export:
        is_tuned |= is_checkpoint(Path(model.pretrained)) or TUNED in open_source(model, 0).settings
    if is_tuned and config.data.val:
        return _unknown(config, "An export does not record its training data")
    return list_unknown(config.cache) if is_tuned else None


def _as_begun(config: Config, origin: Origin) -> Datasets:
    """A lone checkpoint has no record, so its fingerprint tells the split."""
    catalog, state = _catalog_of(origin, config), origin.checkpoint.state if origin.checkpoint else None

    def opened(rule: Rule | None = None) -> Datasets:
        history = History(_record_of(origin), rule=rule)
        return open_datasets(config.data, config.cache, config.seed, history, catalog)

    if _record_of(origin) or not config.data.val_fraction:
        return opened()
    data, is_same = migration.unrecorded_split(opened, state.data_fingerprint if state else None)
    if state and state.catalog and not (is_same or config.data.allow_changes):
        raise DataError(
            f"The pictures that this run held out cannot be told without its {PICTURES}, or its data has "
            "changed.\nResume from its run folder, or go on with no verdict with data.allow_changes=true."
        )
    return data if is_same else replace(data, validation=Validation())  # any may have been trained on


def _catalog_of(origin: Origin, config: Config) -> Catalog:
    stored = origin.checkpoint.state.catalog if origin.checkpoint else {}
    catalog = migration.catalog_of(stored, origin.saved_config()[0])
    catalog.near_copies |= not origin.checkpoint
    return replace(catalog, layouts={}, packed={}) if config.data.allow_changes else catalog


def _with_checkpoint(origin: Origin) -> Origin:
    if origin.run and not origin.checkpoint:
        return Origin(origin.run, next(reversed(origin.run.checkpoints().values()), None))
    return origin


def _record_of(origin: Origin) -> Path | None:
    return origin.run.path / PICTURES if origin.run and (origin.run.path / PICTURES).is_file() else None


def pictures_of(origin: Origin, config: Config) -> Path | None:
    """The record of what that run trained on. If it never looked for copies, its data is read again."""
    record = _record_of(origin)
    if (record and not is_only_listed(record)) or not (config.data.val or config.data.val_fraction):
        return record
    origin = _with_checkpoint(origin)
    try:
        begun, withheld = last_launched(origin)
        if begun.data.kind == "demo" and not begun.data.val_fraction:
            return record
        if "data.train" in withheld or any(map(is_command, begun.data.train)):
            raise DataError("its location is a command, or needs credentials")
        own = replace(begun.data, val=(), find_copies=config.data.find_copies)
        with console.quiet():
            data = _as_begun(replace(begun, data=own, cache=config.cache), origin)
        if data.validation.pictures:
            return data.validation.pictures
        if own.val_fraction:
            data = open_datasets(
                replace(own, val_fraction=None), config.cache, begun.seed, catalog=data.catalog
            )
        surveyed, is_whole = survey_training(data.train.parts, own, config.cache, record)
        if not record and origin.checkpoint:
            is_whole = origin.checkpoint.state.data_fingerprint == data.train.fingerprint
        return surveyed if is_whole else _unknown(config, "The earlier training data has changed", surveyed)
    except ClipftError as error:
        return _unknown(config, f"The earlier training data cannot be read ({first_line(error)})", record)


def _unknown(config: Config, why: str, record: Path | None = None) -> Path:
    """A record that stops any hold-out, since a picture's copy may have been trained on."""
    console.warn(f"{why}, so only pictures that you know to be new can score this model.")
    return list_unknown(config.cache, record)


def _refuse_idle_scoring(config: Config, data: Datasets) -> None:
    scoring, val = config.eval, data.val
    metric = scoring.metric or ""
    if not (val and (metric or (scoring.templates and not scoring.general))):
        return
    some = list(val.typical_samples(_SAMPLES_SEARCHED))
    if ("top" in metric or (scoring.templates and not scoring.general)) and not any(s.labels for s in some):
        setting = "eval.templates" if scoring.templates else f"eval.metric={metric}"
        raise ConfigError(f"{setting} needs validation data with class labels. Leave it out.")
    need = "items" if metric.startswith("image_to_image") else "captions"
    if not any(each.matching.item if need == "items" else each.captions for each in some):
        raise ConfigError(f"eval.metric={metric} needs validation data with {need}. Leave it out.")
