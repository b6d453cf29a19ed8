"""Retries failed reads, and turns I/O errors into messages that name the file and the fix."""

import contextlib
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from clipft.errors import DataError

READ_RETRY_SECONDS = (0.05, 0.25, 1.0)
DAMAGED_ZIP = (zipfile.BadZipFile, zlib.error, EOFError)

T = TypeVar("T")


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"Cannot read {error.filename or path}: {error.strerror or error}.") from error
    except DAMAGED_ZIP as error:
        raise DataError(f"Cannot read {path}: its archive is damaged. Fetch or write it again.") from error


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
    """An I/O error does not mean that the sample is bad, so it is retried and then stops the run."""
    try:
        return read()  # nearly every read succeeds, and need not pay for tenacity
    except OSError:
        pass
    try:
        return retry(read, READ_RETRY_SECONDS, lambda error: isinstance(error, OSError))
    except OSError as error:
        raise DataError(
            f"Cannot read {path}: {error.strerror or error}.\n"
            "Put the file back as it was, or mend its permissions or its disk, and run again. To go on "
            "without it, resume with data.allow_changes=true."
        ) from error


def retry(
    attempt: Callable[[], T],
    pauses: Sequence[float],
    is_transient: Callable[[BaseException], bool],
    sleep: Callable[[float], Any] | None = None,
) -> T:
    """Try again after each pause while the error is transient, and then raise the last error."""
    import tenacity  # here, so that data workers start without it

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_transient),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, (*pauses, 0))),
        sleep=sleep or time.sleep,
        stop=tenacity.stop_after_attempt(len(pauses) + 1),
        reraise=True,
    )(attempt)
