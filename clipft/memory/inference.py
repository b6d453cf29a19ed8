"""Plan the memory of the commands that run a model and do not train it."""

import math
from dataclasses import replace

import torch

from clipft.config.schema import Config
from clipft.errors import DoesNotFitError
from clipft.exporting.exported_model import CAPTIONS, ExportedModel
from clipft.memory.forecast import CUDA_CONTEXT_BYTES, FIRST_STEP_BYTES, cpu_batch, scoring_bytes
from clipft.memory.limits import read_limits
from clipft.memory.measure import profile_of
from clipft.memory.planner import HEADROOM, choose_workers
from clipft.models.source import ModelSource
from clipft.reporting import console
from clipft.util.devices import is_gpu
from clipft.util.host import tree_memory
from clipft.util.units import GIB, MIB, format_bytes

# What the target's libraries take once they are imported and have run, as measured on a tiny model.
_LIBRARY_BYTES, _ONNX_LIBRARY_BYTES = 144 * MIB, 224 * MIB
_QUANTIZER_COPIES = 3  # of all the weights. It holds five of the picture tower, which is up to 3/4 of them.


def plan_inference(
    config: Config, source: ModelSource, device: torch.device, scored: int
) -> tuple[int, int, int]:
    """The batch size, the workers and the prefetch that the limits have room for."""
    inputs, measured = source.preprocessing, profile_of(config, source)
    weights = sum(tensor.nbytes for _, tensor in source.table.items())
    limits, on_gpu = read_limits(config.memory, device, shares_machine=False), is_gpu(device)
    host_room = HEADROOM * limits.host - sum(tree_memory()) - FIRST_STEP_BYTES
    room = HEADROOM * limits.device - CUDA_CONTEXT_BYTES if limits.device else host_room
    room -= weights + scoring_bytes(scored, measured.embedding_size, measured.forward_bytes)
    if room < 0:
        raise DoesNotFitError(
            f"Running this model, whose weights take {format_bytes(weights)}, needs {format_bytes(-room)} "
            "more than the limit allows.\n"
            f"Raise memory.{'budget, or use device=cpu' if on_gpu else 'host_budget'}."
        )
    most = 256 if on_gpu else cpu_batch(measured.forward_bytes)
    size = config.memory.chunk_size or min(most, 1 + int(room / 2 / measured.forward_bytes))
    spare = int(host_room if on_gpu else room / 4)
    workers, prefetch = choose_workers(
        config.data, inputs.image, batch_size=size, room=spare, on_accelerator=on_gpu
    )
    return size, workers, prefetch


def has_room_to_check(config: Config, exported: ExportedModel, format: str, is_quantized: bool) -> bool:
    """Without room, a conversion is refused, and the model's own format goes unchecked."""
    writing, checking = _needs(config, exported, format, is_quantized)
    # An export runs on the CPU, and beside a GPU `memory.budget` is that card's.
    on_host = replace(config.memory, budget=None) if torch.cuda.is_available() else config.memory
    limit = read_limits(on_host, torch.device("cpu"), shares_machine=False).host
    if checking <= limit:
        return True
    is_own = format == exported.backend
    needed = writing if is_own and writing > limit else checking
    shortage = f"needs {format_bytes(needed)} of RAM, and the limit is {format_bytes(limit)}"
    advice = f"Use memory.host_budget={math.ceil(10 * needed / GIB + 0.2) / 10:g}GiB on a machine that has it"
    if is_own and writing <= limit:
        console.warn(f"The export is not reloaded to check it: that {shortage}.\n{advice}.")
        return False
    if writing <= limit:
        advice += f", or leave out format= to write it as {exported.backend}"
    raise DoesNotFitError(f"This export {shortage}.\n{advice}.")


def _needs(config: Config, exported: ExportedModel, format: str, is_quantized: bool) -> tuple[int, int]:
    """The peaks of writing and of checking."""
    source, is_blend = exported.source, exported.alpha * exported.stored.blend != 1
    sizes = [tensor.nbytes for _, tensor in exported.stored.table.items()]
    forward = len(CAPTIONS) * profile_of(config, source).forward_bytes
    held = sum(tree_memory()) + (_ONNX_LIBRARY_BYTES if format == "onnx" else _LIBRARY_BYTES)
    held += max(sizes) * (3 if is_blend else 1)
    # Random weights lie in no file, and are made all at once.
    made = 0 if source.has_stored_base or (exported.stored.tuned and not is_blend) else sum(sizes)
    held += _QUANTIZER_COPIES * sum(sizes) if is_quantized else 0
    return held + made, held + sum(sizes) + forward + (made if is_blend else 0)
