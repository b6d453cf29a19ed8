"""Imported by the process that the tests' processes fork from. What it has done, they need not repeat."""

# ruff: noqa: E402
import contextlib
import gc
import io
import os
import shutil
import tempfile

gc.disable()  # until the libraries are loaded

import pytest  # noqa: F401
import torch.distributed.fsdp
import torch.distributed.run
import torch.distributed.tensor  # noqa: F401

import simulate_gpu  # noqa: F401
import support

os.fsync = lambda descriptor: None  # as in conftest.py
if not shutil.which("nvidia-smi"):  # beside a GPU, a backward pass starts threads that forbid a fork
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        words = ("train.steps=1", "memory.recompute_text_blocks=1", f"run.dir={folder}")
        support.cli("train", *support.TINY, *words)
gc.freeze()  # or each child's first collection copies every page
gc.enable()
