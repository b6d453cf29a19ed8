"""Time the real `Trainer` on a few pictures, so that nothing about its speed has to be modelled."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from clipft.config.convert import replaced
from clipft.config.schema import Config
from clipft.data.datasets import Datasets, combine
from clipft.data.holdout.apart import Validation
from clipft.data.holdout.split import Sources, sample_pictures
from clipft.data.io_errors import caching
from clipft.data.stream.order import Dataset
from clipft.fitting.record import Timing
from clipft.memory.forecast import checkpoint_parts
from clipft.models.feature_cache import MOST_AT_ONCE
from clipft.reporting import console
from clipft.run.launch import Launch
from clipft.run.trainer import Trainer, with_trainer
from clipft.util.host import cache_root
from clipft.util.signals import StopSignals

_STEPS = 3
_DISK_BYTES_A_SECOND = 100e6


def measure_timing(launch: Launch, config: Config, sources: Sources, count: int) -> Timing:
    """On `count` pictures, with an empty cache. Every rank gets the first rank's times."""
    root = cache_root(config.cache.dir)
    with launch.group.together(), caching(root):
        pictures = sample_pictures(sources, count + 1, config.seed)
        warm_up, timed = (combine(pictures[span], config.data) for span in (slice(-1, None), slice(count)))
        root.mkdir(parents=True, exist_ok=True)
        empty = tempfile.TemporaryDirectory(dir=root)
    changes = {"cache.dir": empty.name, "train.batch_size": max(2, count), "train.steps": _STEPS}
    own = replace(launch, config=replaced(config, changes), origin=None, deadline=None)
    with empty, console.quiet():
        work = partial(_time, warm_up, time.monotonic())
        return launch.group.gather(with_trainer(own, Datasets(timed, Validation()), work))[0]


def _time(warm_up: Dataset, started: float, trainer: Trainer) -> Timing:
    loading, pictures, encoder = time.monotonic() - started, trainer.data.train, trainer.encoder
    count, cached = pictures.size or 1, trainer.memory.work.cached_towers
    own_captions = pictures.sample_captions(count) or ["a"]
    whole_groups = range(count + -count % MOST_AT_ONCE)  # as the feature cache computes them
    captions = [f"{number} {own_captions[number % len(own_captions)]}" for number in whole_groups]

    def seconds(work: Callable[[], object], among: int) -> float:
        started = time.monotonic()
        work()
        return (time.monotonic() - started) / among

    with trainer.evaluator(1.0, lambda: None, in_fp32=False) as evaluator:
        store = evaluator.store
        store.images(warm_up)
        store.texts(own_captions)
        picture = [seconds(partial(store.images, pictures), count) for _ in range(2)]
        caption = [seconds(partial(store.texts, captions), len(captions)) for _ in range(2)]
    in_fp32 = 1.0
    if encoder.precision.is_mixed:
        with trainer.evaluator(1.0, lambda: None) as evaluator:
            in_fp32 = seconds(partial(evaluator.store.images, pictures), count) / picture[0]

    times: list[float] = []
    stops = replace(trainer.stop_conditions(StopSignals()), on_check=lambda: times.append(time.monotonic()))
    trainer.rehearse(stops)
    step = min(times[-1] - times[-2], time.monotonic() - times[-1]) / min(
        count, trainer.config.train.batch_size
    )
    # Every token's features in fp32 are about four times the bytes of the pixels.
    cached_bytes = 4096 if encoder.image.caches_one_row else 4 * trainer.memory.work.inputs.image.nbytes
    work = trainer.memory.work
    return Timing(
        loading=loading,
        saving=(sum(checkpoint_parts(work).values()) + 4 * work.model.weights) / _DISK_BYTES_A_SECOND,
        picture=(picture[0], picture[1]),
        caption=(caption[0], caption[1]),
        in_fp32=in_fp32,
        step=step,
        cached_bytes=cached_bytes if cached.get("image") else 0,
        has_free_texts="text" in cached and encoder.text.caches_one_row,
    )
