"""How many workers and prefetched batches a machine has room for, and what they will take."""

from clipft.config.schema import DataConfig
from clipft.data.stream.pool import MAX_WORKERS
from clipft.util.host import usable_cores
from clipft.util.preprocessing import ImageSpec
from clipft.util.units import MIB

WORKER_BYTES = 42 * MIB
DECODE_BYTES = 16 * MIB  # a photograph of about three megapixels, and its resized copies
TOKENIZER_WORKER_BYTES = 900 * MIB  # it imports the model's library, and with that torch


def loader_bytes(spec: ImageSpec, *, batch_size: int, workers: int, prefetch: int) -> int:
    """Resident bytes of the loader, beside the batch being trained on. Nothing goes through /dev/shm."""
    if not workers:
        return DECODE_BYTES
    return workers * (WORKER_BYTES + DECODE_BYTES) + prefetch * batch_size * spec.nbytes


def choose_workers(
    data: DataConfig,
    spec: ImageSpec,
    *,
    batch_size: int,
    room: int,
    on_accelerator: bool,
    local_ranks: int = 1,
) -> tuple[int, int]:
    """Workers and prefetched batches for one rank. Explicit values stand, whatever the room."""
    cores = max(1, usable_cores() // local_ranks)
    # On a CPU the model is far slower than decoding, and needs the cores itself.
    # Beside a GPU the trainer mostly waits, so on two cores both decode.
    wanted = max(min(2, cores), cores - 1) if on_accelerator else (cores + 14) // 16
    workers = min(wanted, MAX_WORKERS) if data.workers is None else data.workers
    prefetch = (2 if on_accelerator else 1) if data.prefetch is None else data.prefetch
    while loader_bytes(spec, batch_size=batch_size, workers=workers, prefetch=prefetch) > room:
        if data.prefetch is None and prefetch > 1:
            prefetch -= 1
        elif data.workers is None and workers:
            workers -= 1
        elif data.prefetch is None and prefetch:
            prefetch = 0
        else:
            break
    return workers, prefetch if workers or data.prefetch is not None else 0
