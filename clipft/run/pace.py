"""The two choices that depend on how fast this card is: where JPEGs are decoded, and whether to compile.

Both change the rounding, so a run stores them.
"""

import functools
import itertools
import os
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from clipft.checkpoint.format import RunState
from clipft.config.schema import Config
from clipft.data.stream.decode import DecodedImage, decode_pictures
from clipft.data.stream.nvjpeg import JpegDecoder
from clipft.data.stream.order import Dataset
from clipft.data.stream.transforms import Canvas
from clipft.memory.launch_plan import MemoryPlan
from clipft.memory.workload import Plan
from clipft.models.precision import Precision
from clipft.run.launch import Launch
from clipft.util.devices import release_cached_memory, runtime
from clipft.util.host import cache_root, usable_cores

_STEP_SHARE = 0.25  # of a card's rate of large products, which a replayed step reached on an H100
_REPAYS_COMPILING = 300  # seconds of steps; compiling takes up to a minute, and saves about a fifth
_PICTURES_TIMED = 32
_CLEARLY = 1.2


def with_pace(state: RunState, launch: Launch, memory: MemoryPlan, plan: Plan, train: Dataset) -> RunState:
    config, device = launch.config, launch.device
    pixels = state.pixels if launch.checkpoint else _pixels(config, memory, plan, train, device)
    return replace(state, pixels=pixels, is_compiled=_compiles(config, memory, plan, state, device))


def _pixels(config: Config, memory: MemoryPlan, plan: Plan, train: Dataset, device: torch.device) -> str:
    work = memory.work
    if not (work.canvas and work.may_decode(plan)):
        return "canvas" if work.canvas else "host"
    if config.data.decode == "device":
        return "nvjpeg"
    host, header, card = _decoding_seconds(work.canvas, train, device)
    cores = max(1, min(plan.workers, usable_cores() // work.local_world))
    step = _step_seconds(memory, plan, device) / work.own_batch
    return "nvjpeg" if host / cores > _CLEARLY * max(step, header / cores, card) else "canvas"


def _compiles(config: Config, memory: MemoryPlan, plan: Plan, state: RunState, device: torch.device) -> bool:
    work = memory.work
    if config.train.compile != "auto":
        return bool(config.train.compile)
    has_blocks = any(map(work.model.blocks_with_graph, ("image", "text")))
    # Triton needs Ampere. Without a graph, compiled blocks only give Python more to do.
    if not (has_blocks and work.is_replayed(plan) and runtime(device).get_device_capability(device)[0] >= 8):
        return False
    left = (state.total_steps - state.step) * _step_seconds(memory, plan, device)
    return state.is_compiled or min(left, config.train.max_time or left) > _REPAYS_COMPILING


def keep_compiled_code(config: Config) -> None:
    """torch's own folder is a temporary one, and torch writes it into the variable."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_root(config.cache.dir).absolute() / "compiled")


def _step_seconds(memory: MemoryPlan, plan: Plan, device: torch.device) -> float:
    return memory.planner.cost(plan) / (_STEP_SHARE * _product_rate(device, memory.work.precision))


@functools.cache
def _product_rate(device: torch.device, precision: str) -> float:
    """Multiply-adds a second."""
    matrix = torch.full((4096, 4096), 0.01, dtype=Precision(precision).dtype, device=device)

    def multiply() -> None:
        for _ in range(4):
            torch.mm(matrix, matrix)
        runtime(device).synchronize(device)

    return 4 * len(matrix) ** 3 / _seconds(multiply)


def _decoding_seconds(canvas: Canvas, train: Dataset, device: torch.device) -> tuple[float, float, float]:
    """For a picture: a worker's if it decodes it, a worker's if it leaves it, and then the device's."""
    samples = [sample for sample in train.typical_samples(_PICTURES_TIMED) if not sample.problem]
    pictures = [sample.picture for sample in itertools.islice(itertools.cycle(samples), _PICTURES_TIMED)]
    pixels, leaving = np.empty((len(pictures), *canvas.size, 3), np.uint8), replace(canvas, leaves_jpegs=True)
    results = decode_pictures(pictures, leaving, pixels)
    if not any(isinstance(result, DecodedImage) and result.jpeg for result in results):
        return 0, 0, 0
    host, header, card = (
        _seconds(work) / len(pictures)
        for work in (
            functools.partial(decode_pictures, pictures, canvas, pixels),
            functools.partial(decode_pictures, pictures, leaving, pixels),
            functools.partial(JpegDecoder(leaving, device), results, pixels, pictures),
        )
    )
    release_cached_memory(device)
    return host, header, card


def _seconds(work: Callable[[], object]) -> float:
    """The better of two, since a first call sets libraries up."""
    times = [time.perf_counter()]
    for _ in range(2):
        work()
        times.append(time.perf_counter())
    return float(np.diff(times).min())
