"""Atomic writes: a file is either replaced whole or left as it was."""

import contextlib
import io
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from clipft.errors import ClipftError, ConfigError
from clipft.util.units import format_bytes

PARTIAL_SUFFIX = ".partial"
_STAGING = f".output{PARTIAL_SUFFIX}"
_FILE_SUFFIXES = (".csv", ".html", ".onnx", ".pt", ".pth", ".bin", ".safetensors", ".zip", ".tar", ".gz")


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
def atomically(
    path: Path, *, contested: bool = False, check: Callable[[], None] = lambda: None
) -> Iterator[Path]:
    """Yields a temporary path for a file or a folder, then syncs it and renames it to `path`.

    `contested` makes the temporary name unique. Use it wherever no lock keeps other writers away. `check` may
    still refuse, just before the rename.
    """
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise OSError("it is not a regular file")  # the rename would replace a device
    own = f".{uuid.uuid4().hex[:8]}" if contested else ""
    temporary = path.with_name(f".{path.name}{own}{PARTIAL_SUFFIX}")
    path.parent.mkdir(parents=True, exist_ok=True)
    _delete(temporary)
    try:
        yield temporary
        _sync_all(temporary)
        check()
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


@contextlib.contextmanager
def output_file(out: Path, refuse: Callable[[], None]) -> Iterator[Path]:
    """For a command's `out=`, to which the user or another command may have written in the meantime."""
    with writing(out), atomically(out, contested=True, check=refuse) as temporary:
        yield temporary


@contextlib.contextmanager
def output_folder(out: Path) -> Iterator[Path]:
    """`out` is filled and never replaced, since it may be a mount point or the working directory."""
    from filelock import FileLock, Timeout  # `doctor` runs without it

    is_new = not out.exists()
    with writing(out), contextlib.ExitStack() as stack:
        (staging := out / _STAGING).mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(FileLock(staging / "lock", timeout=0))
        except Timeout:
            raise ConfigError(f"Another command is writing to {out}. Name another out=.") from None
        try:
            _delete(temporary := staging / "files")  # of a command that was killed
            temporary.mkdir()
            yield temporary
            _sync_all(temporary)
            refuse_unless_empty(out)
            for path in sorted(temporary.iterdir()):
                path.rename(out / path.name)
            _sync(out)
        finally:
            stack.close()  # NFS cannot delete a file that is open
            _delete(staging)
            if is_new and not any(out.iterdir()):
                out.rmdir()


def refuse_unless_empty(out: Path) -> None:
    if out.suffix.lower() in _FILE_SUFFIXES and not out.is_dir():
        raise ConfigError(f"This command writes a folder, and {out.name} names a file. Name another out=.")
    if out.exists() and (not out.is_dir() or set(os.listdir(out)) - {_STAGING}):
        raise ConfigError(f"{out} is not empty, and this command overwrites nothing. Name another out=.")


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


def _sync_all(path: Path) -> None:
    for written in (*path.rglob("*"), path) if path.is_dir() else (path,):
        _sync(written)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
