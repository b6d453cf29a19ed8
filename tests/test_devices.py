"""The choice of precision, and the global switches that a run sets."""

import os
import sys
from functools import partial

import pytest
import torch

import clipft
from clipft.config.schema import PrecisionConfig
from clipft.models.encoder import Encoder
from clipft.models.precision import choose_precision, cuda_arithmetic
from clipft.util import allocator
from support import TINY, cli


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


def test_tf32_is_set_and_put_back_beside_a_program_that_uses_the_new_switches(request):
    matmul, convolution = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"  # after this, torch refuses to read `allow_tf32`
    with cuda_arithmetic(tf32=False):
        assert (matmul.fp32_precision, convolution.fp32_precision) == ("ieee", "ieee")
        assert not matmul.allow_fp16_reduced_precision_reduction
    assert matmul.fp32_precision == "tf32" and matmul.allow_fp16_reduced_precision_reduction


@pytest.mark.parametrize(("load", "policy"), [(0.0, None), (100.0, "PASSIVE")])
def test_threads_stop_spinning_on_a_busy_machine(monkeypatch, load, policy):
    monkeypatch.setattr("psutil.cpu_percent", lambda interval: load)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.delitem(sys.modules, "torch")  # OpenMP reads the setting as torch is imported
    allocator.configure()
    assert os.environ.get("OMP_WAIT_POLICY") == policy
