"""Time the base model on a few real pictures and captions, before anything is planned."""

import contextlib
import itertools
import time
from dataclasses import dataclass
from functools import partial

import numpy as np

from clipft.config.schema import Config
from clipft.data.datasets import Datasets, open_general
from clipft.data.loading.decode import decode_pictures
from clipft.data.order.dataset import Dataset
from clipft.data.sample import Sample
from clipft.inference.session import Inference, open_inference, templates_of
from clipft.memory.measure import scored_samples
from clipft.models.encoder import Chunk, Encoder
from clipft.models.precision import Precision, choose_precision
from clipft.models.transformer_towers import TransformerTower
from clipft.util import allocator
from clipft.util.devices import is_gpu

_SAMPLES_COUNTED, _REPEATS = 2000, 4
_DISK_BYTES_A_SECOND = 100e6
_SMALL_MODEL_SECONDS = 0.05


@dataclass(frozen=True)
class Speed:
    """Times are in seconds. Only `scoring` knows of the validation data, and only how much there is."""

    picture: float  # one forward pass, in the precision of training
    caption: float
    in_batches: float  # the factor on those two, where the samples do not go one at a time
    captions_per_picture: float  # distinct ones, so near 0 for class labels
    scoring: float  # the validation data and the general set, once
    loading: float
    saving: float  # one copy of the weights
    caches_blocks: float  # 1 if the cache can hold the output of frozen blocks, and not only of a whole tower
    cached_bytes: float  # what the feature cache keeps for a picture

    @property
    def pair(self) -> float:
        return self.picture + self.captions_per_picture * self.caption


def measure_speed(config: Config, datasets: Datasets) -> Speed:
    samples, started = _first_samples(datasets.train, config.seed), time.monotonic()
    with open_inference(config, None) as inference:
        encoder, loading = inference.encoder(), time.monotonic() - started
        precision = choose_precision(config.precision, inference.device)
        # On a CPU the feature cache takes one sample at a time, which only a small model is much slower at.
        count, timed = (
            inference.batch_size if is_gpu(inference.device) else 1,
            partial(_time_forward, inference, encoder, samples),
        )
        picture, caption = timed(precision, count)
        is_small = count == 1 and picture < _SMALL_MODEL_SECONDS
        in_batches = sum(timed(precision, inference.batch_size)) / (picture + caption) if is_small else 1.0
        wide = timed(Precision(), count) if precision.is_mixed else None
        saving = sum(weight.nbytes for weight in encoder.parameters()) / _DISK_BYTES_A_SECOND
        # Every token's features in fp32 are about four times the bytes of the pixels.
        pixels = inference.loader.preprocessing.image.nbytes
        cached_bytes = 4096 if encoder.image.caches_one_row else 4 * pixels
        caches_blocks = all(isinstance(tower, TransformerTower) for tower in encoder.towers.values())
        del encoder, timed
    scoring, (wide_picture, wide_caption) = 0.0, wide or (picture, caption)
    for dataset in filter(None, (datasets.val, open_general(config))):
        some = _first_samples(dataset, config.seed)
        prompts = len({label for sample in some for label in sample.labels}) * len(templates_of(config))
        each = wide_picture + _captions_per_picture(some) * wide_caption
        scoring += scored_samples(dataset) * each + prompts * wide_caption
    return Speed(
        picture,
        caption,
        in_batches,
        _captions_per_picture(samples),
        scoring,
        loading,
        saving,
        caches_blocks,
        cached_bytes,
    )


def _first_samples(dataset: Dataset, seed: int) -> list[Sample]:
    with contextlib.closing(dataset.first_epoch(seed)) as slots:
        samples = map(dataset.sample, itertools.islice(slots, _SAMPLES_COUNTED))
        return [sample for sample in samples if not sample.problem]


def _captions_per_picture(samples: list[Sample]) -> float:
    return len({caption for sample in samples for caption in sample.captions}) / max(1, len(samples))


def _time_forward(
    inference: Inference, encoder: Encoder, samples: list[Sample], precision: Precision, count: int
) -> tuple[float, float]:
    """For a picture with its decoding, and for a caption."""
    inputs, on_gpu = inference.loader.preprocessing, is_gpu(inference.device)
    some = samples[:_REPEATS]
    started = time.monotonic()
    decode_pictures([(sample.picture, None) for sample in some], inputs.image)
    decoding = (time.monotonic() - started) / max(1, len(some)) / max(1, inference.loader.workers * on_gpu)
    captions = [f"{number} {some[number % len(some)].captions[0] if some else ''}" for number in range(count)]
    encoder.run_on(inference.device, precision)

    def seconds_each(chunk: Chunk) -> float:
        times = []
        for _ in range(1 + _REPEATS):
            started = time.monotonic()
            next(iter(encoder(chunk).embeddings.values())).cpu()
            times.append(time.monotonic() - started)
        return float(np.median(times[1:])) / count

    with allocator.keeping_freed_blocks():
        picture = seconds_each(Chunk(np.zeros((count, *inputs.image.size, 3), np.uint8)))
        return picture + decoding, seconds_each(Chunk(tokens=inputs.tokenize(captions)))
