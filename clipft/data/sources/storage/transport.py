"""Reading URLs and commands, with time-outs and retries, and with errors that hold no credentials."""

import contextlib
import functools
import os
import re
import select
import signal
import tempfile
from collections.abc import Callable, Iterator
from subprocess import DEVNULL, PIPE, Popen
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from clipft.data.sample import retry
from clipft.data.sources.storage.shard_cache import CacheWriter, Cancelled, NoRoom
from clipft.errors import ClipftError, DataError, first_line, require
from clipft.util.locations import is_command, redact, redact_text
from clipft.util.units import MIB

RETRY_SECONDS = (1.0, 2.0, 4.0, 8.0, 15.0, 30.0)
TIMEOUT_SECONDS = 60.0  # the longest wait for the next byte
MAX_SMALL_FILE_BYTES = 64 * MIB
_REFUSALS = (400, 401, 403, 404, 405, 410)
_OUR_ERRORS = (ClipftError, Cancelled, NoRoom, MemoryError)
_VERSION_FIELDS = ("ETag", "Last-Modified", "LastModified", "blob_id", "mtime", "updated")

T = TypeVar("T")


class Unavailable(DataError):
    """The server answered that there is no such file for us."""


def is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def split_url(url: str) -> tuple[str, str, str]:
    """The folder, the file's name, and the query, which may hold a token for the whole folder."""
    path, mark, query = url.partition("?") if is_http(url) else (url, "", "")
    folder, _, name = path.rpartition("/")
    return folder, unquote(name) if is_http(url) else name, mark + query


def join_url(folder: str, name: str, query: str) -> str:
    return f"{folder}/{quote(name) if is_http(folder) else name}{query}"


def status_of(url: str) -> tuple[int | None, str]:
    """Its size, and a text that changes when the file does, as far as the server tells."""
    info = _retried(lambda: _file_system(url).info(url), url)
    return info.get("size"), " ".join(str(info.get(field)) for field in ("size", *_VERSION_FIELDS))


def download(url: str, size: int | None, writer: CacheWriter) -> None:
    def attempt() -> None:
        writer.restart()
        for block in _blocks(url, size):
            writer.write(block)
        if size is not None and writer.written != size:
            raise ConnectionError(f"{writer.written:,} bytes arrived, not {size:,}")

    writer.expect(size or 0)
    _retried(attempt, url)


def read_if_present(url: str) -> bytes | None:
    def attempt() -> bytes | None:
        content = bytearray()
        for block in _blocks(url, None):
            content += block
            if len(content) > MAX_SMALL_FILE_BYTES:
                return None
        return bytes(content)

    with contextlib.suppress(Unavailable):
        return _retried(attempt, url)
    return None


def matching(pattern: str) -> list[str]:
    """The URLs that a glob matches, in a store that can list its files."""
    scheme = pattern.partition("://")[0]
    return [f"{scheme}://{path}" for path in _retried(lambda: _file_system(pattern).glob(pattern), pattern)]


def _retried(attempt: Callable[[], T], url: str) -> T:
    def is_transient(error: BaseException) -> bool:
        is_foreign = isinstance(error, Exception) and not isinstance(error, _OUR_ERRORS)
        return is_foreign and not _explain(error, url)[1]

    try:
        return retry(attempt, RETRY_SECONDS, is_transient)
    except _OUR_ERRORS:
        raise
    except Exception as error:  # each store has errors of its own
        reason, permanent = _explain(error, url)
    # Raised outside `except`, because the store's error may hold credentials.
    if permanent:
        raise Unavailable(f"Cannot fetch {redact(url)}: {reason}.\nCheck the address and your credentials.")
    raise DataError(
        f"Cannot fetch {redact(url)}: {reason}, after {len(RETRY_SECONDS) + 1} tries.\n"
        "Check the server and the network, and run again."
    )


def _explain(error: BaseException, url: str) -> tuple[str, bool]:
    """The reason without credentials, and whether the failure is permanent."""
    refused = isinstance(error, FileNotFoundError | PermissionError)
    if is_http(url) and error.__cause__ and refused:  # fsspec calls every HTTP failure a missing file
        error, refused = error.__cause__, False
    status = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(status, int):
        return f"the server answered {status}", status in _REFUSALS
    if isinstance(error, FileNotFoundError):
        return "it does not exist", True
    if isinstance(error, TimeoutError):
        return f"nothing arrived for {TIMEOUT_SECONDS:g} seconds", False
    reason = redact_text(str(error))
    shown = redact(url)
    for word in sorted(re.split(r"""[\s'"?&=:@]+""", url), key=len, reverse=True):
        if len(word) > 3 and word not in shown:
            reason = re.sub(rf"(?<!\w)({re.escape(word)}|{re.escape(unquote(word))})(?!\w)", "…", reason)
    return " ".join(reason.split())[:300].rstrip(".") or type(error).__name__, refused


def _blocks(url: str, size: int | None) -> Iterator[bytes]:
    if is_command(url):
        yield from _output_of(url.removeprefix("pipe:"))
        return
    if is_http(url):  # one request, read as a stream; fsspec asks for the size unless it is given one
        file, step = _file_system(url).open(url, "rb", block_size=0, size=size or 1), MIB
    else:
        file, step = _file_system(url).open(url, "rb", cache_type="none"), 16 * MIB
    with file:
        yield from iter(lambda: file.read(step), b"")


def _output_of(command: str) -> Iterator[bytes]:
    """The command comes from the user's own `pipe:` location, never from a file."""
    with (
        tempfile.TemporaryFile() as messages,
        Popen(command, shell=True, stdin=DEVNULL, stdout=PIPE, stderr=messages, process_group=0) as process,
    ):
        assert process.stdout
        try:
            while select.select([process.stdout], [], [], TIMEOUT_SECONDS)[0]:
                if not (block := os.read(process.stdout.fileno(), MIB)):
                    break
                yield block
            else:
                raise TimeoutError
            status = process.wait(TIMEOUT_SECONDS)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
        if status:
            messages.seek(max(0, messages.seek(0, os.SEEK_END) - 300))
            last_line = " ".join(messages.read().decode(errors="replace").splitlines()[-1:])
            failure = PermissionError if status in (126, 127) else ConnectionError  # the shell cannot run it
            raise failure(f"the command exited with code {status}{f' ({last_line})' if last_line else ''}")


def _file_system(url: str) -> Any:
    import fsspec

    scheme = url.partition("://")[0].lower()
    if is_http(url):
        aiohttp = require("aiohttp", "remote", "Reading shards over HTTP")
        timeout = aiohttp.ClientTimeout(total=None, connect=TIMEOUT_SECONDS, sock_read=TIMEOUT_SECONDS)
        options = {"timeout": timeout, "trust_env": True, "headers": {"Accept-Encoding": "identity"}}
        # A signature covers the URL exactly as it was encoded.
        return fsspec.filesystem("http", client_kwargs=options, encoded="%" in url)
    if scheme in ("s3", "s3a"):
        require("s3fs", "remote", "Reading shards from S3")
        settings = tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))
        return _s3_file_system(settings, TIMEOUT_SECONDS)
    try:
        return fsspec.filesystem(scheme)
    except (ImportError, ValueError) as error:
        raise DataError(f"Cannot read {redact(url)}: {first_line(error)}") from None


@functools.cache
def _s3_file_system(settings: tuple[tuple[str, str], ...], timeout: float) -> Any:
    """Cached by the `AWS_*` settings. Without credentials, public buckets are still read."""
    import botocore.session
    import s3fs

    config = {"connect_timeout": timeout, "read_timeout": timeout, "retries": {"total_max_attempts": 1}}
    system = s3fs.S3FileSystem(
        anon=botocore.session.get_session().get_credentials() is None,
        config_kwargs=config,
        use_listings_cache=False,
        skip_instance_cache=True,
    )
    system.retries = 1  # `_retried` does the retrying
    return system
