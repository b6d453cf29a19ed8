"""The choice of precision, and the global switches that a run sets."""

import os
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import clipft
from clipft.config.schema import PrecisionConfig
from clipft.models.encoder import Encoder
from clipft.models.precision import choose_precision, cuda_arithmetic
from clipft.parallel import group
from clipft.parallel.job import Job
from clipft.util import allocator, devices
from support import TINY, built_step, cli, random_batch, step_gradients


@pytest.mark.parametrize(("generation", "expected"), [(6, "fp32"), (7, "fp16"), (8, "bf16")])
def test_auto_precision_follows_the_gpus_generation(monkeypatch, generation, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (generation, 0))
    assert choose_precision(PrecisionConfig(tf32=False), torch.device("cuda:0")).name == expected


@pytest.mark.parametrize(("has_bf16", "expected"), [(False, "fp32"), (True, "bf16")])
def test_auto_precision_follows_the_cpus_instructions(monkeypatch, has_bf16, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    assert choose_precision(PrecisionConfig(), torch.device("cpu")).name == expected


def test_a_missing_device_is_refused(capsys):
    assert cli("train", *TINY, "device=cuda:63") == 2
    assert "device=cpu" in capsys.readouterr().err


@pytest.mark.parametrize(("precision", "expected"), [("auto", "fp32"), ("bf16", "bf16")])
def test_eval_scores_in_the_precision_that_is_asked_for(monkeypatch, precision, expected):
    encode, used = Encoder._encode, set()

    def recording(self, chunk):
        if not torch.is_grad_enabled():
            used.add("bf16" if torch.is_autocast_enabled("cpu") else "fp32")
        return encode(self, chunk)

    monkeypatch.setattr(Encoder, "_encode", recording)
    clipft.evaluate(*TINY, f"precision={precision}")
    assert used == {expected}


def switches():
    def read(switch):
        try:
            return switch()
        except RuntimeError:
            return "refused"

    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    old = (lambda: matmul.allow_tf32, lambda: cudnn.allow_tf32, torch.get_float32_matmul_precision)
    new = [each.fp32_precision for each in (matmul, cudnn.conv, torch.backends.mkldnn.matmul)]
    return [*map(read, old), *new, matmul.allow_fp16_reduced_precision_reduction]


@pytest.mark.parametrize(
    "program",
    [
        lambda: None,
        partial(setattr, torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        partial(setattr, torch.backends.cudnn.conv, "fp32_precision", "ieee"),
        partial(setattr, torch.backends.cuda.matmul, "allow_tf32", True),
        partial(setattr, torch.backends.cudnn, "allow_tf32", False),
        partial(torch.set_float32_matmul_precision, "medium"),
    ],
)
def test_both_sets_of_tf32_switches_agree_and_are_put_back(program):
    with cuda_arithmetic(tf32=False):  # undoes the program, for the other tests
        torch.backends.cudnn.allow_tf32 = True
        program()
        before = switches()
        with cuda_arithmetic(tf32=True):
            assert switches() == [True, True, "high", "tf32", "tf32", "ieee", False]
            with cuda_arithmetic(tf32=False):
                assert switches() == [False, False, "highest", "ieee", "ieee", "ieee", False]
            assert switches()[:3] == [True, True, "high"]
        assert switches() == before


@pytest.mark.parametrize(
    ("message", "is_memory"),
    [
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("GET was unable to find an engine to execute this computation", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("cuDNN error: CUDNN_STATUS_BAD_PARAM", False),
    ],
)
def test_the_libraries_ways_of_running_out_of_memory_are_known(message, is_memory):
    assert devices.is_out_of_memory(RuntimeError(message)) == is_memory


def test_only_attention_for_one_query_is_kept_from_cudnn(monkeypatch):
    attend, seen = F.scaled_dot_product_attention, set()

    def recording(query, *others, **options):
        seen.add((query.shape[2] == 1, torch.backends.cuda.cudnn_sdp_enabled()))
        return attend(query, *others, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", recording)
    with built_step(*TINY) as (step, source):
        step_gradients(step, random_batch(source))
    assert seen == {(True, False), (False, True)}


def test_nccl_is_told_its_device_so_that_it_connects_at_once(monkeypatch):
    given = {}
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(group, "_store", lambda *_: None)
    monkeypatch.setattr(
        group.dist, "init_process_group", lambda name, **options: given.update({name: options})
    )
    monkeypatch.setattr(group.dist, "new_group", lambda **_: None)
    for device in ("cuda:1", "cpu"):
        with group.joined(Job(rank=1, world=2), torch.device(device), 10):
            pass
    assert (given["nccl"]["device_id"], given["gloo"]["device_id"]) == (torch.device("cuda:1"), None)


@pytest.mark.parametrize(("load", "policy"), [(0.0, None), (100.0, "PASSIVE")])
def test_threads_stop_spinning_on_a_busy_machine(monkeypatch, load, policy):
    monkeypatch.setattr("psutil.cpu_percent", lambda interval: load)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.delitem(sys.modules, "torch")  # OpenMP reads the setting as torch is imported
    allocator.configure()
    assert os.environ.get("OMP_WAIT_POLICY") == policy
