"""Measure the model, the data and the machine once, and make planners for a run and its variants."""

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import psutil
import torch

from clipft.config.schema import Config
from clipft.data.stream.census import SAMPLES_READ, Census
from clipft.data.stream.order import Dataset
from clipft.data.stream.transforms import Canvas
from clipft.errors import ConfigError
from clipft.memory.footprint import Profile, footprint, profile
from clipft.memory.limits import read_limits
from clipft.memory.planner import Planner
from clipft.memory.workload import Keepable, Limits, Workload
from clipft.models import build
from clipft.models.encoder import Encoder
from clipft.models.source import ModelSource
from clipft.models.transformer_towers import TransformerTower
from clipft.optim.algorithms import choose_algorithm
from clipft.parallel.job import Job
from clipft.training.chunks import Padding
from clipft.util import allocator
from clipft.util.devices import MAX_PINNED_BATCH_BYTES, is_gpu
from clipft.util.preprocessing import ImageSpec

_UNSTATED_SIZE = 10_000
_last_profile: dict[object, Profile] = {}


@dataclass(frozen=True)
class Measurements:
    """With no `census`, every caption is taken to be of full length."""

    source: ModelSource
    census: Census | None
    device: torch.device
    job: Job
    profile: Profile
    runtime_bytes: int
    limits: Limits
    pixels: str | None = None  # as a run that is resumed has stored them

    @property
    def captions(self) -> Sequence[str]:
        return self.census.captions if self.census else ()

    def used_tokens(self) -> np.ndarray | None:
        return self.census.used_tokens if self.census else None

    def planner(self, config: Config, encoder: Encoder | None = None) -> Planner:
        if encoder is None:
            encoder = build.tuned_skeleton(config, self.source, self.device)
            build.keep_to_used_rows(config, encoder, self.used_tokens, None)
        algorithm, precision = choose_algorithm(config.optim), encoder.precision
        is_sharded = config.parallel.strategy == "fsdp" and self.job.world > 1
        size, bank = (self.census.train.size, self.census.bank) if self.census else (None, None)
        parent = psutil.Process().parent()
        batch_size = min(config.train.batch_size, size or config.train.batch_size)
        work = Workload(
            model=footprint(encoder, self.profile),
            inputs=self.source.preprocessing,
            batch_size=batch_size,
            text_load=self._text_load(encoder),
            state_bytes=functools.cache(algorithm.state_bytes),
            update_temporaries=0 if is_gpu(self.device) else algorithm.temporaries,
            precision=precision.name,
            can_freeze_in_bf16=precision.name == "bf16" and precision.is_fast and not is_sharded,
            can_chunk=config.model.freeze_batch_norm or not encoder.batch_norms(),
            # Under FSDP, a rank that found its features cached would miss a collective.
            cached_towers={} if is_sharded else build.cached_towers(config, encoder, size),
            has_stored_base=self.source.has_stored_base,
            validation_size=scored_samples(self.census.val, self.census.general) if self.census else 0,
            runtime_bytes=self.runtime_bytes,
            launcher_bytes=parent.memory_info().rss if parent and self.job.local_world > 1 else 0,
            device="cuda" if is_gpu(self.device) else self.device.type,
            world=self.job.world,
            local_world=self.job.local_world,
            is_sharded=is_sharded,
            extra_texts=self.extra_captions(config) + batch_size * (bank.most_negatives if bank else 0),
            has_average=bool(config.train.ema),
            is_blended=config.train.blend != 1,
            needs_graph=config.train.graph is True,
            canvas=_canvas(config, self.source.preprocessing.image, self.pixels, is_gpu(self.device)),
        )
        work = self._on_gpu(config, encoder, work) if work.on_gpu else work
        _refuse_impossible(config, work, is_new=self.pixels is None)
        return Planner(work, config.memory, config.data, self.limits)

    def _on_gpu(self, config: Config, encoder: Encoder, work: Workload) -> Workload:
        inputs, is_pinned = work.inputs, work.pixel_bytes <= MAX_PINNED_BATCH_BYTES
        decode = ("device" if self.pixels == "nvjpeg" else "host") if self.pixels else config.data.decode
        # The cache and the scores share their features, so those are never of nvJPEG's pixels.
        cached = {side: True for side in work.cached_towers if (side, decode) != ("image", "device")}
        has_features = not (work.is_sharded or encoder.trains_captions)
        suits_nvjpeg = bool(work.canvas) and Canvas.suits(inputs.image) and is_pinned
        suits_nvjpeg &= decode != "host" and "image" not in cached
        sizes = {
            side: feature_bytes(encoder, self.profile, side) * has_features for side in ("image", "text")
        }
        may_keep = work.canvas and decode != "device"
        work = replace(
            work,
            cached_towers=cached,
            cached_bytes={side: sizes[side] for side in cached if has_features},
            is_eager_because=_why_eager(config, encoder, self.profile, work),
            suits_nvjpeg=suits_nvjpeg,
            file_bytes=self.census.file_bytes if self.census and suits_nvjpeg else 0,
            keepable=_keepable(config, encoder, self.census, work, sizes) if self.census and may_keep else {},
        )
        if work.is_eager_because:
            return work
        sample = inputs.tokenize(self.captions or ["word " * inputs.context_length])
        padding = Padding.of(
            sample, encoder.text, work.batch_size, self.extra_captions(config), work.extra_texts
        )
        return replace(
            work, padding=padding, text_load=lambda count: padding.text(count).load(inputs.context_length)
        )

    def extra_captions(self, config: Config) -> int:
        bank = self.census and self.census.bank
        available, wanted = len(bank.captions) if bank else SAMPLES_READ, config.loss.extra_captions
        return available if isinstance(wanted, str) else min(wanted, available)

    def _text_load(self, encoder: Encoder) -> Callable[[int], float]:
        if not self.captions:
            return float
        tokens = self.source.preprocessing.tokenize(self.captions)
        is_repetitive = len(set(self.captions)) < len(tokens) / 2
        load = encoder.train().text.activation_cost

        @functools.cache
        def heaviest(count: int) -> float:
            if count >= len(tokens):
                return load(tokens) * (1 if is_repetitive else count / len(tokens))
            starts = np.unique(np.linspace(0, len(tokens) - count, 8).astype(int))
            return max(load(tokens[start : start + count]) for start in starts)

        return heaviest


def measure(
    config: Config,
    source: ModelSource,
    census: Census | None,
    device: torch.device,
    job: Job,
    is_for_here: bool = True,
) -> Measurements:
    # What a run imports later is part of its runtime, so it is imported before that is measured.
    choose_algorithm(config.optim).load_library()
    importlib.import_module("webdataset")
    activations = profile_of(config, source)
    if too_long := [size for size in config.loss.matryoshka if size >= activations.embedding_size]:
        raise ConfigError(
            f"loss.matryoshka lists shorter sizes, and {too_long[0]} is not below this model's "
            f"{activations.embedding_size}. The full size always trains too."
        )
    source.preprocessing.tokenize(census.captions if census else [])
    allocator.trim()
    limits = read_limits(config.memory, device, job.local_world > 1, is_for_here)
    runtime_bytes = psutil.Process().memory_info().rss
    return Measurements(source, census, device, job, activations, runtime_bytes, limits)


def profile_of(config: Config, source: ModelSource) -> Profile:
    """It takes a forward pass, and `fit` and `eval` load one model many times over."""
    key = config.model, config.loss.caption_weight > 0, source.identity()
    if key not in _last_profile:
        _last_profile.clear()
        _last_profile[key] = profile(build.skeleton(config, source), source.preprocessing)
    return _last_profile[key]


def scored_samples(*datasets: Dataset | None) -> int:
    """The most that are scored at once."""
    return max((dataset.size or _UNSTATED_SIZE for dataset in datasets if dataset), default=0)


def _refuse_impossible(config: Config, work: Workload, is_new: bool) -> None:
    memory = config.memory
    recomputes = memory.recompute_image_blocks or memory.recompute_text_blocks
    if not work.can_chunk and (
        work.world > 1
        or recomputes
        or work.extra_texts
        or (memory.chunk_size or work.own_batch) < work.own_batch
    ):
        raise ConfigError(
            "BatchNorm statistics that train have no exact form under chunks, checkpointing, extra captions "
            "or several processes.\nUse model.freeze_batch_norm=true."
        )
    if config.data.decode == "device" and is_new and not work.suits_nvjpeg:
        raise ConfigError(
            "data.decode=device needs a CUDA GPU, a batch of at most 256 MiB of pixels, and a model that "
            "neither pads its pictures nor cuts them into patches.\nUse data.decode=auto."
        )
    if memory.frozen_bf16 and not work.can_freeze_in_bf16:
        raise ConfigError(
            "memory.frozen_bf16 needs precision=bf16 on hardware that runs it fast, and no FSDP."
        )


def _why_eager(config: Config, encoder: Encoder, profile: Profile, work: Workload) -> str | None:
    """Why no plan of this run can replay its step."""
    reasons = {
        "train.graph is false": not config.train.graph,
        "several processes wait for each other in it": work.world > 1,
        "the 8-bit optimizer takes its rate from the host": config.optim.name == "adamw-8bit",
        "the caption loss has another size in every batch": encoder.trains_captions,
        "each picture has its own grid of patches": work.inputs.image.patches,
        "BatchNorm would count the padding": not work.can_chunk,
        "the model draws random numbers, such as for dropout": profile.is_random,
        "a graph would freeze any Python value in the model's own code": (
            config.model.runs_own_code and config.train.graph == "auto"
        ),
        "the batch's pixels go to the GPU a chunk at a time": work.pixel_bytes > MAX_PINNED_BATCH_BYTES,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _canvas(config: Config, spec: ImageSpec, pixels: str | None, on_gpu: bool) -> Canvas | None:
    """None where the host cuts the crops. A stored run has its `pixels` already."""
    augment = config.data.augment or False
    crops_on_device = pixels != "host" if pixels else on_gpu and Canvas.suits(spec)
    return Canvas(spec, augment) if crops_on_device or (on_gpu and not augment) else None


def _keepable(
    config: Config, encoder: Encoder, census: Census, work: Workload, sizes: dict[str, int]
) -> dict[str, Keepable]:
    """By tower, if the run meets its pictures again."""
    counts = [part.count for part in census.train.parts]
    if None in counts or not config.train.repeats(census.train.size):
        return {}
    count = sum(filter(None, counts))
    captions = math.ceil(1.25 * count * census.texts_per_sample) + work.batch_size + work.extra_texts
    return {
        "image": Keepable(
            max(count, config.train.batch_size), sizes["image"] * build.has_fixed_pictures(config)
        ),
        # Captions are packed, so only a caption's last state has one size.
        "text": Keepable(captions, sizes["text"] * encoder.text.caches_one_row),
    }


def feature_bytes(encoder: Encoder, profile: Profile, side: str) -> int:
    """Of what one sample's frozen layers give, in fp32."""
    tower = encoder.towers[side]
    if not (tower.has_cacheable_part and isinstance(tower, TransformerTower)):
        return 4 * profile.embedding_size * tower.has_cacheable_part
    block = profile.places[side, 1]
    return block.entering // block.rows if tower.caches_one_row else block.entering
