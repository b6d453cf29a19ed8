import gc
import os
import tempfile

# Before torch and the trackers are imported: nothing here may reach past this machine.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", AWS_EC2_METADATA_DISABLED="true")
os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME=os.environ.get("GLOO_SOCKET_IFNAME", "lo"))
_cache = tempfile.TemporaryDirectory(prefix="clipft-tests-")
os.environ["CLIPFT_CACHE"] = _cache.name
os.environ.setdefault("CLIPFT_TESTS_SHARED", _cache.name)  # by all the processes of a session
os.fsync = lambda descriptor: None  # it guards against a power cut, which no test can make

gc.disable()  # until the libraries are loaded

import pytest  # noqa: E402

import support  # noqa: E402, F401 (sets the size of `model=tiny` for every test)


def pytest_collection_finish():
    gc.freeze()  # every run ends with a collection, which need not walk the libraries again
    gc.enable()


def pytest_runtest_logfinish():
    gc.collect()
    gc.freeze()  # nor those that a test has loaded since


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def own_directory(tmp_path, monkeypatch):
    """Commands write to ./runs."""
    monkeypatch.chdir(tmp_path)
