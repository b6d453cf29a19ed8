"""I/O errors on the user's data and on the cache, as refusals that name the file and the fix."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from clipft.errors import DataError

READ_RETRY_SECONDS = (0.05, 0.25, 1.0)

T = TypeVar("T")


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"Cannot read {error.filename or path}: {error.strerror or error}.") from error


@contextlib.contextmanager
def caching(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(
            f"Cannot write to the cache in {folder}: {error.strerror or error}.\n"
            "Set cache.dir to a writable folder with free space."
        ) from error


def with_retries(read: Callable[[], T], path: str) -> T:
    """An I/O error says nothing about the sample, so it is retried and then stops the run."""
    pauses = iter(READ_RETRY_SECONDS)
    while True:
        try:
            return read()
        except OSError as error:
            if (pause := next(pauses, None)) is None:
                raise DataError(
                    f"Cannot read {path}: {error.strerror or error}.\n"
                    "Put the file back as it was, or mend its permissions or its disk, and run again."
                ) from error
            time.sleep(pause)
