"""Imported by the process that the tests' processes fork from."""

import gc

import torch.distributed.fsdp  # noqa: F401
import webdataset  # noqa: F401

import support  # noqa: F401

gc.freeze()  # or each child's first collection copies every page
