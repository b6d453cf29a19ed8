"""Atomic writes: a file is either replaced whole or left as it was."""

import contextlib
import io
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from clipft.errors import ClipftError, ConfigError
from clipft.util.units import format_bytes

PARTIAL_SUFFIX = ".partial"


@contextlib.contextmanager
def writing(what: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ClipftError(
            f"Cannot write {what}: {error.strerror or error}.\n"
            "What was saved earlier is intact. Free some space or mend the permissions, then try again."
        ) from None


@contextlib.contextmanager
def atomically(path: Path, *, contested: bool = False) -> Iterator[Path]:
    """Yields a temporary path for a file or a folder, then syncs it and renames it to `path`.

    `contested` makes the temporary name unique. Use it in a cache shared by machines, where a lock may not
    reach the others.
    """
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise OSError("it is not a regular file")  # the rename would replace a device
    own = f".{uuid.uuid4().hex[:8]}" if contested else ""
    temporary = path.with_name(f".{path.name}{own}{PARTIAL_SUFFIX}")
    path.parent.mkdir(parents=True, exist_ok=True)
    _delete(temporary)
    try:
        yield temporary
        for written in (*temporary.rglob("*"), temporary) if temporary.is_dir() else (temporary,):
            _sync(written)
        if path.is_dir():
            remove(path)
        temporary.replace(path)
        _sync(path.parent)
    finally:
        _delete(temporary)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """`atomically`, with an I/O error explained."""
    with writing(path), atomically(path) as temporary:
        yield temporary


def offload_file(folder: Path, size: int, content: str) -> io.BufferedRandom:
    """A file of zeros with no name, which the system removes however the run ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        file.truncate(size)
        if size and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)  # a full disk shows now, not hours in
    except OSError as error:
        raise ConfigError(
            f"{format_bytes(size)} of {content} cannot be kept in {folder}: {error.strerror}.\n"
            "Set memory.offload_dir to a folder on a disk with room."
        ) from None
    return file


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Empty where the file is missing or unreadable."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def remove(path: Path) -> None:
    """Renames first, so that a kill never leaves half a folder under its real name."""
    renamed = path.with_name(f".{path.name}.old{PARTIAL_SUFFIX}")
    _delete(renamed)
    _delete(path.rename(renamed))


def remove_partials(folder: Path) -> None:
    for path in folder.glob(f".*{PARTIAL_SUFFIX}"):
        _delete(path)


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
