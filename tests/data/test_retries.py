import subprocess
import sys
import time
from unittest.mock import Mock

import pytest

from clipft.data import sample
from clipft.errors import DataError


def test_a_failed_read_is_tried_again_after_each_pause(monkeypatch):
    monkeypatch.setattr(sample, "READ_RETRY_SECONDS", (1, 5))
    monkeypatch.setattr(time, "sleep", (pauses := []).append)
    failure = OSError(5, "Input/output error")
    assert sample.with_retries(Mock(side_effect=[failure] * 3 + [b"read"]), "a.jpg") == b"read"
    assert pauses == [1, 5]
    with pytest.raises(DataError, match=r"Cannot read a\.jpg: Input/output error"):
        sample.with_retries(Mock(side_effect=[failure] * 4 + [b"read"]), "a.jpg")


def test_only_io_errors_are_retried():
    with pytest.raises(ValueError):
        sample.with_retries(Mock(side_effect=[OSError(), ValueError(), b"read"]), "a.jpg")


def test_a_worker_reads_a_file_without_heavy_libraries():
    script = f"""
import sys
import clipft.data.stream.decode, clipft.data.stream.pool
clipft.data.sample.ImageFile({__file__!r}).read()
assert not {{"torch", "pydantic", "chardet", "tenacity"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
