"""Imported by the process that the tests' processes fork from. What it has done, they need not repeat."""

import contextlib
import gc
import io
import os
import tempfile

import torch.distributed.fsdp
import torch.distributed.run
import torch.distributed.tensor  # noqa: F401

import simulate_gpu  # noqa: F401
import support

os.fsync = lambda descriptor: None  # as in conftest.py
with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
    support.cli(
        "train", *support.TINY, "train.steps=1", "memory.recompute_text_blocks=1", f"run.dir={folder}"
    )
gc.freeze()  # or each child's first collection copies every page
