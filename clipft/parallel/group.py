"""The processes of one job, and the collectives that they use."""

import contextlib
import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from clipft.errors import ClipftError, first_line
from clipft.parallel.job import RENDEZVOUS_FILE, Job, first_slurm_node

T = TypeVar("T")


class Group:
    """With one process, every method is the identity."""

    def __init__(self, job: Job | None = None, side: Any = None) -> None:
        self.job = job or Job()
        self.rank, self.world = self.job.rank, self.job.world
        self.is_first = self.rank == 0
        self._side = side  # gloo, so that host values never wait for the device

    def gather(self, value: T) -> list[T]:
        if self.world == 1:
            return [value]
        values: list[Any] = [None] * self.world
        dist.all_gather_object(values, value, group=self._side)
        return values

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises a ClipftError on one rank, it does so on all. It must hold no collective."""
        own = None
        try:
            yield
        except ClipftError as error:
            own = error
        others = self.gather(own)
        if raised := own or next(filter(None, others), None):
            raised.on_every_rank = True
            raise raised

    def first(self, work: Callable[[], T]) -> T:
        """Run on the first rank only, and give every rank its result or its error."""
        with self.together():
            result: Any = work() if self.is_first else None
        return self.gather(result)[0]

    def all_rows(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        """Every rank's rows in rank order; `counts` says how many each has."""
        if self.world == 1:
            return rows
        padded = rows.new_zeros(max(counts), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in counts]
        dist.all_gather(parts, padded)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    def sum(self, tensor: Tensor) -> Tensor:
        if self.world > 1:
            dist.all_reduce(tensor)
        return tensor


@contextlib.contextmanager
def joined(job: Job, device: torch.device, timeout: float) -> Iterator[Group]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if job.world == 1:
        yield Group(job)
        return
    os.environ["RANK"] = str(job.rank)  # the console speaks for the first rank only
    wait, is_together = timedelta(seconds=timeout), False
    try:
        # With `device_id`, NCCL connects and takes its buffers now, before the free memory is read.
        backend, bound = ("nccl", device) if device.type == "cuda" else ("gloo", None)
        dist.init_process_group(
            backend,
            store=_store(job, wait),
            rank=job.rank,
            world_size=job.world,
            timeout=wait,
            device_id=bound,
        )
        yield Group(job, dist.new_group(backend="gloo", timeout=wait))
        is_together = True
    except ClipftError as error:
        is_together = error.on_every_rank
        raise
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
            raise
        raise ClipftError(
            f"Rank {job.rank} lost touch with another rank, which has died or hangs: {first_line(error)}\n"
            "`clipft resume` continues from the last checkpoint."
        ) from None
    finally:
        if dist.is_initialized() and device.type == "cuda" and not is_together:
            dist.distributed_c10d._abort_process_group()  # a graceful end would wait for ranks that are stuck
        elif dist.is_initialized():
            dist.destroy_process_group()


def _store(job: Job, wait: timedelta) -> dist.Store:
    if path := os.environ.get(RENDEZVOUS_FILE):
        return dist.FileStore(path, job.world)
    if "MASTER_ADDR" not in os.environ:
        os.environ["MASTER_ADDR"] = first_slurm_node()
    os.environ.setdefault("MASTER_PORT", str(20000 + int(os.environ.get("SLURM_JOB_ID", 9500)) % 10000))
    store, _, _ = next(dist.rendezvous("env://", job.rank, job.world, timeout=wait))
    # torchrun's store outlives a restart, and still holds the addresses of the dead ranks.
    return dist.PrefixStore(f"clipft/{launch_id(store, job, wait)}", store)


def launch_id(store: dist.Store, job: Job, wait: timedelta) -> str:
    """A name that all the ranks of this launch share, and no earlier launch had.

    The restart count will not do, since only the machine whose worker failed raises it. Each rank posts a
    random word, and the first rank answers whatever stands there until every rank has confirmed.
    """
    word, deadline = uuid.uuid4().hex, time.monotonic() + wait.total_seconds()
    if job.rank:
        store.set(f"clipft/hello/{job.rank}", word)
        answer = store.get(f"clipft/answer/{word}").decode()
        store.add(f"clipft/confirmed/{answer}", 1)
        return answer
    while store.add(f"clipft/confirmed/{word}", 0) < job.world - 1:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"not every rank joined within parallel.timeout, {wait}")
        for rank in range(1, job.world):
            store.set(f"clipft/answer/{store.get(f'clipft/hello/{rank}').decode()}", word)
        time.sleep(0.05)
    return word
