"""Plan the memory of the commands that run a model and do not train it."""

import torch

from clipft.config.schema import Config
from clipft.errors import DoesNotFitError
from clipft.memory.forecast import CUDA_CONTEXT_BYTES, FIRST_STEP_BYTES, cpu_batch, scoring_bytes
from clipft.memory.limits import read_limits
from clipft.memory.measure import profile_of
from clipft.memory.planner import HEADROOM
from clipft.memory.workers import choose_workers
from clipft.models.source import ModelSource
from clipft.util.devices import is_gpu
from clipft.util.host import tree_memory
from clipft.util.units import format_bytes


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
