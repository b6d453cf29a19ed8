from pathlib import Path

import pytest

from clipft import cli
from clipft.config.schema import CacheConfig, DataConfig
from clipft.data import sample
from clipft.data.datasets import open_dataset

REAL_DATA = Path(__file__).resolve().parents[3] / "shared" / "data"


@pytest.fixture
def cache(tmp_path_factory):
    return CacheConfig(dir=str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def load(cache):
    """Opens locations as one dataset, under these `data` keys."""
    return lambda *locations, **keys: open_dataset(tuple(map(str, locations)), DataConfig(**keys), cache)


@pytest.fixture
def real_data():
    if not REAL_DATA.is_dir():
        pytest.skip("the real data is not at ../shared/data")
    return REAL_DATA


@pytest.fixture(autouse=True)
def quick_read_retries(monkeypatch):
    monkeypatch.setattr(sample, "READ_RETRY_SECONDS", (0, 0))


@pytest.fixture
def command(cache, monkeypatch):
    """Runs a command on the test's cache."""
    monkeypatch.setenv("CLIPFT_CACHE", cache.dir)
    return lambda *words: cli.main(list(words))
