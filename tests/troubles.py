"""Faults to plant in a child process before it runs. Each takes effect at a step."""

import itertools
import os
import resource
import signal
import threading

from clipft.errors import DataError
from clipft.training.step import TrainStep

_leaked = []


def at_step(step, trouble, *arguments):
    train = TrainStep.__call__

    def troubled(self, batch, number, lr):
        if number >= step:
            trouble(*arguments)
        return train(self, batch, number, lr)

    TrainStep.__call__ = troubled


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


def shorten_fit(patch=setattr):
    """Few and short trials, at a rate at which the tiny model learns."""
    from clipft.fitting import costs, deep, recipes, search

    patch(recipes, "RATES", {"head": 1e-2, "last": 2e-4, "full": 2e-4, "lora": 2e-3})
    patch(recipes, "FEWEST_HEAD_STEPS", 12)
    patch(recipes, "HEAD_EPOCHS", 2)
    patch(recipes.Recipes, "neighbours", lambda *_: iter(()))
    patch(search, "_ENOUGH_FOR_A_CURVE", 1)
    patch(deep, "DEEP_EPOCHS", 0.25)
    patch(deep, "_FEWEST_AFTER_HEADS", 16)
    patch(costs, "BLENDS", (0.5, 1.0))


def fit_in_one_deep_run(patch=setattr, is_kept=True):
    """As if there were no time for deep trials. Colours leave depth no real gain for which to keep it."""
    from clipft.fitting import deep, steering

    shorten_fit(patch)
    patch(deep, "_ROOM_FOR_TRIALS", 1e9)
    if is_kept:
        patch(steering, "is_no_worse", lambda deep, heads: True)


def stop_deep_run(step, number):
    fit_in_one_deep_run()
    train = TrainStep.__call__

    def stopping(self, batch, own, lr):
        if own == step and not self.encoder.is_cached and len(batch.own) > 4:  # the timing has fewer
            send_self(number)
        return train(self, batch, own, lr)

    TrainStep.__call__ = stopping


def stop_fit_in_trial(trial, number):
    from clipft.fitting.trials import TrialRunner

    shorten_fit()
    run, count = TrialRunner.run, itertools.count(1)

    def stopping(*arguments):
        if next(count) == trial:
            os.kill(os.getpid(), number)
        return run(*arguments)

    TrialRunner.run = stopping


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
