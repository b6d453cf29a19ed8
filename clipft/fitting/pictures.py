"""The data that `fit` is given: its size, what is refused, and the pictures that its trials can use."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from clipft.checkpoint.run_folder import OWN_DATA
from clipft.config.convert import replaced
from clipft.config.schema import Config
from clipft.data.datasets import Datasets, combine, open_datasets, sampled
from clipft.data.holdout.apart import History, has_unknown, without_copies
from clipft.data.holdout.split import Sources, sample_pictures
from clipft.data.stream.order import Dataset
from clipft.errors import DataError
from clipft.fitting.driver import Driver
from clipft.fitting.folds import FEWEST_JUDGED, MOST_JUDGED
from clipft.fitting.recipes import Size
from clipft.memory.measure import scored_samples
from clipft.optim.schedule import total_steps
from clipft.reporting import console
from clipft.run.data import earlier_pictures, open_data
from clipft.run.launch import Launch
from clipft.util import files
from clipft.util.devices import is_gpu

_FEWEST_PICTURES, _FEWEST_ITEMS, _SAMPLES_READ = 10, 10, 2000
_LARGEST_SHARE = 0.25
_JUDGED_A_SECOND = 0.3  # of fit.max_time, on a CPU; a base-size model then scores in a tenth of that time
_EARLIER_PICTURES = f"{OWN_DATA}/earlier-pictures.npz"


def size_of(*datasets: Dataset | None) -> Size:
    pictures = captions = 0.0
    for dataset in filter(None, datasets):
        some = list(dataset.typical_samples(_SAMPLES_READ))
        distinct = {caption for sample in some for caption in sample.captions}
        pictures += scored_samples(dataset)
        captions += (
            scored_samples(dataset) * len(distinct) / max(1, sum(bool(each.captions) for each in some))
        )
    return Size(pictures, captions)


def open_for_fit(fit: Driver) -> Datasets:
    """It settles the share that is held out for the verdict, which the launch's config then has."""
    config, record = fit.config, fit.record
    if config.data.val_fraction and "data.val_fraction" not in record.fixed and not fit.launch.origin:
        with fit.group.together(), console.quiet():
            everything = replace(config.data, val_fraction=None, max_pictures=None)
            size = scored_samples(open_datasets(everything, config.cache, config.seed).train)
        share = _validation_share(config, size, is_gpu(fit.launch.device))
        record.typed.append(f"data.val_fraction={share}")
        config = replaced(config, {"data.val_fraction": share})
    data = open_data(replace(fit.launch, config=config))
    fit.launch = replace(fit.launch, config=data.applied_to(config))
    with fit.group.together():
        if "train.epochs" in record.fixed:
            total_steps(config.train, data.train.size)  # refuses data of unknown size before any work
        _refuse_unfit(config, data)
    if record.data_fingerprint not in ("", data.train.fingerprint):
        console.warn("The training data has changed, so the trials start again.")
        record.forget_trials()
    record.data_fingerprint = data.train.fingerprint
    return data


def is_remote(data: Datasets) -> bool:
    return any(part.remote for part in data.train.parts)


def at_most(count: int, data: Datasets, config: Config) -> Sources:
    """The pictures that `data.max_pictures` would take."""
    if not is_remote(data) and len(sample_pictures(data.sources, count, config.seed)) <= count:
        return data.sources
    return sampled(data.sources, count, config.data.weights, config.seed)


def unseen_pictures(launch: Launch, sources: Sources) -> Collection[int] | None:
    """Those that the starting weights surely have not trained on. None for a base model."""
    config, kept = launch.config, launch.folder.path / _EARLIER_PICTURES
    if not launch.origin and (record := earlier_pictures(launch)):
        with files.replacing(kept) as temporary:
            temporary.write_bytes(record.read_bytes())
    if not kept.exists():
        return None
    if has_unknown(kept):
        return ()
    pictures = combine(sources, config.data)
    return set(without_copies(pictures, [], config.data, config.cache, History(kept)).clusters)


def _validation_share(config: Config, pictures: float, on_gpu: bool) -> float:
    """Enough pictures for a verdict. It follows no clock, so that a command always gives the same split."""
    most = MOST_JUDGED if on_gpu else min(MOST_JUDGED, _JUDGED_A_SECOND * config.fit.max_time)
    share = min(config.data.val_fraction or 0.0, most / pictures)
    return float(f"{min(max(share, FEWEST_JUDGED / pictures), _LARGEST_SHARE):.2g}")


def _refuse_unfit(config: Config, data: Datasets) -> None:
    # A rare class may be in no sample of a large set, but its source lists it.
    captions = {text for sample in data.train.typical_samples(_SAMPLES_READ) for text in sample.captions}
    classes = {name for source in data.train.sources_read for name in source.classes}
    if 0 < (items := np.count_nonzero(data.train.item_sizes > 1)) < _FEWEST_ITEMS:
        raise DataError(
            f"`clipft fit` needs {_FEWEST_ITEMS} training items with two pictures or more, to set some "
            f"aside, and {items} are left after any hold-out. Add items, or train them as classes with "
            "data.label_key."
        )
    if data.train.size != 1 and len(captions) == 1 and len(classes) < 2 and not items:
        raise DataError("Every picture has the same caption or label, so there is nothing to tell apart.")
    count = len(sample_pictures(data.sources, _FEWEST_PICTURES, config.seed))
    if (count := count + (0 if config.data.val else len(data.validation.clusters))) < _FEWEST_PICTURES:
        raise DataError(
            f"`clipft fit` needs {_FEWEST_PICTURES} different pictures or more, to set some aside, and "
            f"there are {count}. Add pictures, or use `clipft train`."
        )
