"""A launch: the ranks, the device and the folder that one command trains with, and its final config."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

from clipft.checkpoint.format import Checkpoint
from clipft.checkpoint.locate import Origin
from clipft.checkpoint.run_folder import RunFolder
from clipft.config.convert import replaced
from clipft.config.schema import Config
from clipft.errors import ConfigError
from clipft.memory.limits import device_budget
from clipft.memory.watchdog import Watchdog
from clipft.models.precision import cuda_arithmetic
from clipft.parallel.group import Group, joined
from clipft.parallel.job import Job
from clipft.run.folder import claim, earlier_run, open_mirror
from clipft.run.request import Request, after_restart
from clipft.training.loop import Deadline
from clipft.util.devices import choose_device, forked_generators, is_gpu


@dataclass(frozen=True)
class Launch:
    config: Config
    origin: Origin | None  # None starts from the base model
    folder: RunFolder
    group: Group
    device: torch.device
    watchdog: Watchdog
    started: float  # on `time.time()`
    deadline: Deadline | None = None  # by which it must have saved
    seconds_to_upload: Callable[[int], float] = lambda size: 0.0  # a checkpoint of so many bytes
    name: str | None = None  # of the request
    earlier_run: Origin | None = None  # that `model.pretrained` comes from
    seconds_paused: Callable[[], float] = lambda: 0.0  # since `started`, where a clock tells them apart

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self.origin.checkpoint if self.origin else None


@contextlib.contextmanager
def launched(request: Request) -> Iterator[Launch]:
    job, memory = Job.from_environment(), request.config.memory
    device = choose_device(request.config.device, job.local_rank)
    with contextlib.ExitStack() as stack:
        group = stack.enter_context(joined(job, device, request.config.parallel.timeout))
        # The first rank chooses the checkpoint and the folder for all, since machines can disagree on them.
        was_restarted = any(group.gather(job.restarts))
        first = group.first(lambda: after_restart(request) if was_restarted else request)
        with group.together():
            if first.origin and (checkpoint := first.origin.checkpoint) and not checkpoint.path.is_dir():
                raise ConfigError(
                    f"Rank {group.rank} cannot see {checkpoint.path}. Put run.dir on a shared disk."
                )
        folder, changes = group.first(partial(claim, first, stack))
        config = replaced(first.config if was_restarted else request.config, changes)
        with group.together():
            mirror = open_mirror(first, folder, stack) if group.is_first else None

        # All of these are global, so a program that calls us gets them back as it left them.
        stack.enter_context(device_budget(memory.budget, device))
        stack.enter_context(forked_generators(device))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(cuda_arithmetic(tf32=config.precision.tf32))
        ram_budget = memory.host_budget or (None if is_gpu(device) else memory.budget)
        watchdog = stack.enter_context(Watchdog(ram_budget, device, shares_machine=job.local_world > 1))
        limit = config.train.max_time
        yield Launch(
            config,
            first.origin,
            folder,
            group,
            device,
            watchdog,
            request.started,
            Deadline(request.started + limit, "train.max_time") if limit else None,
            mirror.seconds_to_finish if mirror else lambda size: 0.0,
            request.name,
            earlier_run(request.config),
        )
