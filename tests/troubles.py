"""Faults to plant in a child process before it runs. Each takes effect at a step."""

import itertools
import os
import resource
import signal
import threading
import time

from clipft.errors import DataError
from clipft.training.step import TrainStep

_leaked = []


def before_each_step(hook, patch=setattr):
    """`hook` gets the step, its batch and its number."""
    train = TrainStep.__call__

    def hooked(step, batch, number, *rest, **options):
        hook(step, batch, number)
        return train(step, batch, number, *rest, **options)

    patch(TrainStep, "__call__", hooked)


def at_step(first, trouble, *arguments):
    before_each_step(lambda step, batch, number: number >= first and trouble(*arguments))


def send_self(number):
    os.kill(os.getpid(), number)


def leak(size):
    _leaked.append(b"x" * size)


def cap_file_size(size):
    """The kernel then refuses a longer file part-way through, as a full disk does."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def lose_data():
    from clipft.data.sources.demo import DemoPicture

    def read(self):
        raise DataError("Cannot read the picture: its disk is gone.")

    DemoPicture.read = read


def poison_pixels():
    from clipft.models.towers import Pixels

    convert = Pixels.__call__
    Pixels.__call__ = lambda *arguments: convert(*arguments) * float("nan")


def interrupt_pipeline():
    """Ctrl-C on `clipft train | tee`."""
    from clipft.reporting import console

    console.PLAIN_LINE_SECONDS = 0
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 1)
    send_self(signal.SIGINT)


def exhaust_device():
    import torch

    from clipft.models.encoder import Encoder

    def forward(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    Encoder.forward = forward


def slow_machine(seconds=1.0, patch=setattr, slowdown=lambda: 1):
    """Time passes only while the picture tower works: so many `seconds` for a forward pass of a picture."""
    from clipft.models.transformer_towers import VisionTower

    clock, run = [time.time()], VisionTower._run_blocks

    def slowly(tower, x, layout, start, stop):
        out = run(tower, x, layout, start, stop)
        if share := (stop - start) / len(tower.layers.blocks):
            clock[0] += seconds * slowdown() * layout.samples * share * (3 if out.requires_grad else 1)
        return out

    def stepping(step, batch, _):
        clock[0] += 0.015 * seconds * batch.size * bool(step.encoder.is_cached)

    patch(VisionTower, "_run_blocks", slowly)
    before_each_step(stepping, patch)
    calls = itertools.count()
    for name in ("time", "monotonic", "process_time"):
        patch(time, name, lambda: clock[0] + next(calls) * 1e-6)


def stop_fit(stop, number, seconds=None):
    """Send a signal in the `stop`-th trial, or at that step of the deep run if it is negative."""
    from clipft.fitting.trials import Trials

    if seconds:
        slow_machine(seconds)
    run, count = Trials.run, itertools.count(1)

    def trying(*arguments):
        if next(count) == stop:
            send_self(number)
        return run(*arguments)

    def stepping(step, _, own):
        if own == -stop and not step.encoder.is_cached:
            send_self(number)

    Trials.run = trying
    before_each_step(stepping)


def close_terminal():
    """The output then fails with EIO, as it does when a window is closed or ssh drops."""
    from clipft.reporting import console

    console.PLAIN_LINE_SECONDS = 0
    window, terminal = os.openpty()
    os.dup2(terminal, 1)
    os.dup2(terminal, 2)
    os.close(window)
    send_self(signal.SIGHUP)


def fill_output():
    os.dup2(os.open("/dev/full", os.O_WRONLY), 1)


def die_in_upload_of_step_4():
    """Training waits for step 2 to be in the bucket, and later for the kill."""
    from clipft.checkpoint.bucket import Bucket

    write, is_uploaded = Bucket.write, threading.Event()

    def dying(self, name, file):
        write(self, name, file)
        if name.endswith("step-00000002/manifest.json"):
            is_uploaded.set()
        if name.endswith("step-00000004/optimizer.safetensors"):
            send_self(signal.SIGKILL)

    Bucket.write = dying
    at_step(3, is_uploaded.wait, 60)
    at_step(5, threading.Event().wait, 60)
