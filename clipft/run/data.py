"""Open a launch's data, refuse what cannot work with it, and say how it was read."""

import contextlib
from dataclasses import replace

from clipft.config.convert import replaced
from clipft.data.caption_bank import check_negatives
from clipft.data.datasets import Datasets, open_datasets
from clipft.data.reading import refuse_idle_keys, show_reading
from clipft.data.sources.text import LEGACY_ENCODINGS
from clipft.errors import ConfigError, DataError
from clipft.models import build
from clipft.reporting import console
from clipft.run.request import Request

_SAMPLES_SEARCHED = 1000


def open_data(request: Request) -> tuple[Request, Datasets]:
    config = request.config
    datasets = open_datasets(config.data, config.cache, config.seed)
    if request.origin and config.data.is_version_1:
        console.warn(
            "This run began with an earlier clipft, and its data is read as it was then "
            "(data.reader_version=1). A new run may read it differently."
        )
        request, datasets = _in_its_first_encoding(request, datasets)
    if not request.origin:
        refuse_idle_keys(config.data, datasets.train, datasets.val)
        _refuse_idle_scoring(request, datasets)
    check_negatives(datasets.train, config.seed, config.data.negative_key)
    inputs = build.stored_model(config, request.checkpoint).source.preprocessing
    reading = show_reading({"Training data": datasets.train, "Validation data": datasets.val}, inputs)
    if datasets.shared_pictures:
        console.warn(f"{datasets.shared_pictures:,} of the validation pictures are in the training data too.")
    if (size := datasets.train.size) and size < config.train.batch_size and not request.fit:
        console.warn(f"There are only {size} samples, fewer than train.batch_size: each step takes them all.")
    if not datasets.val:
        console.say("Validation data: none. data.val_fraction=0.1 would score the run.")
    return request, replace(datasets, reading=reading)


def _refuse_idle_scoring(request: Request, datasets: Datasets) -> None:
    scoring, val = request.config.eval, datasets.val
    needs_labels = (scoring.metric or "").startswith("zero_shot") or (
        scoring.templates and not scoring.general
    )
    if val and needs_labels and not any(sample.labels for sample in val.typical_samples(_SAMPLES_SEARCHED)):
        setting = "eval.templates" if scoring.templates else f"eval.metric={scoring.metric}"
        raise ConfigError(f"{setting} needs validation data with class labels. Leave it out.")


def _in_its_first_encoding(request: Request, datasets: Datasets) -> tuple[Request, Datasets]:
    """An earlier release may have guessed another encoding. The run's fingerprints tell which."""
    state = request.checkpoint.state if request.checkpoint else None

    def is_as_begun(data: Datasets) -> bool:
        if state and data.val and state.validation_fingerprint not in ("", data.val.fingerprint):
            return False
        return not state or state.data_fingerprint == data.train.fingerprint

    notes = [*datasets.train.notes, *(datasets.val.notes if datasets.val else ())]
    if is_as_begun(datasets) or not any("data.encoding" in note for note in notes):
        return request, datasets
    for encoding in ("cp1252", *LEGACY_ENCODINGS[3:]):
        config = replaced(request.config, {"data.encoding": encoding})
        with contextlib.suppress(DataError):
            if is_as_begun(other := open_datasets(config.data, config.cache, config.seed)):
                return replace(request, config=config), other
    return request, datasets
