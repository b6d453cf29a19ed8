"""One checkpoint: a folder of safetensors and JSON, with a manifest of sizes and checksums."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import xxhash

from clipft.errors import ConfigError
from clipft.util.files import read_json, replacing
from clipft.version import __version__

if TYPE_CHECKING:
    from clipft.util.tensorfile import Tensors

FORMAT = 1
MANIFEST, STATE, BASE = "manifest.json", "state.json", "base"
WEIGHTS, OPTIMIZER, AVERAGE = "weights.safetensors", "optimizer.safetensors", "average.safetensors"
TOKEN_ROWS = "token_rows.safetensors"


class Stateful(Protocol):
    """A run keeps all of these in one mapping by name, which saving and restoring walk.

    A name that ends in `.safetensors` is a file of lazy tensors. Any other is a value in `state.json`.
    """

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any) -> None: ...


@dataclass
class RunState:
    config: dict[str, Any]  # plain values, with credentials taken out
    withheld: list[str]  # the keys that lost credentials
    data_fingerprint: str
    precision: str
    warmup_steps: int
    total_steps: int
    validation_fingerprint: str = ""
    catalog: dict[str, Any] = field(default_factory=dict)  # how the data was read
    step: int = 0
    epoch: int = 0
    sample: int = 0  # with `epoch`, the whole state of the data stream
    seen: int = 0
    skipped: int = 0
    seconds: float = 0.0
    initial_log_scale: float = 0.0
    base_digest: str = ""  # of all the starting weights, unless they were random
    frozen_digest: str = ""  # what earlier releases stored in its place
    leaves_out_frozen: bool = False  # they are then read from the base model, and checked against the digest
    plan: dict[str, Any] = field(default_factory=dict)
    planned_for: str = ""  # the device and the process count
    # How training pictures are made: wholly on the `host`, or cropped on the device from a `canvas` that the
    # host has decoded, or `nvjpeg` has.
    pixels: str = "host"
    is_compiled: bool = False
    replayed_steps: int = 0
    evaluations: list[dict[str, Any]] = field(default_factory=list)  # as in `metrics.jsonl`
    host_peak_bytes: int = 0  # of the launch that saved, which a kill leaves without a summary
    device_peak_bytes: int | None = None

    @property
    def is_complete(self) -> bool:
        return self.step >= self.total_steps


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @cached_property
    def state(self) -> RunState:
        values = read_json(self.path / STATE)
        try:
            return RunState(**{f.name: values[f.name] for f in fields(RunState) if f.name in values})
        except TypeError:
            raise ConfigError(f"{self.path / STATE} is not the state of a clipft run.") from None

    @property
    def base(self) -> Path:
        """The base model's config, preprocessing and tokenizer."""
        return self.path / BASE

    def tensors(self, name: str) -> "Tensors":
        from clipft.util.tensorfile import open_tensors  # the process that only starts ranks needs no torch

        return open_tensors(self.path / name)

    def restore(self, stateful: Mapping[str, Stateful]) -> None:
        values = read_json(self.path / STATE)
        for name, part in stateful.items():
            part.load_state_dict(self.tensors(name) if is_file(name) else values.get(name))

    def damage(self, *, with_optimizer: bool = True) -> str | None:
        """Why it cannot be used, if it cannot. A checkpoint from a newer clipft is refused outright."""
        manifest = read_json(self.path / MANIFEST)
        refuse_newer(self.path, manifest, FORMAT)
        files = manifest.get("files")
        if (
            manifest.get("format") != FORMAT
            or not isinstance(files, dict)
            or not {STATE, WEIGHTS} <= set(files)
        ):
            return f"{MANIFEST} is missing or unreadable"
        present = {path.relative_to(self.path).as_posix() for path in self.path.rglob("*") if path.is_file()}
        for name, described in files.items():
            if name == OPTIMIZER and not with_optimizer:
                continue
            try:
                if name not in present:
                    return f"{name} is missing"
                if _describe(self.path / name) != described:
                    return f"{name} does not match its size and checksum"
            except OSError as error:
                return f"{name} cannot be read ({error.strerror})"
        return None


def is_file(name: str) -> bool:
    return name.endswith(".safetensors")


def write_checkpoint(path: Path, contents: Mapping[str, Any], write_base: Callable[[Path], None]) -> None:
    """`contents` holds the fields of a `RunState`, and the state of each `Stateful` under its name."""
    from clipft.util.tensorfile import write_tensors

    with replacing(path) as folder:
        folder.mkdir()
        for name in filter(is_file, contents):
            write_tensors(folder / name, contents[name])
        values = {name: value for name, value in contents.items() if not is_file(name)}
        (folder / STATE).write_text(json.dumps(values, indent=2))
        write_base(folder / BASE)
        written = sorted(file for file in folder.rglob("*") if file.is_file())
        described = {file.relative_to(folder).as_posix(): _describe(file) for file in written}
        manifest = {"format": FORMAT, "written_by": __version__, "files": described}
        (folder / MANIFEST).write_text(json.dumps(manifest, indent=2))


def refuse_newer(path: Path, header: Mapping[str, object], known: int) -> None:
    version = header.get("format")
    if isinstance(version, int) and version > known:
        raise ConfigError(
            f"{path} has format {version}, from a newer clipft; this one ({__version__}) reads up to "
            f"{known}.\nUpgrade clipft to open it."
        )


def _describe(path: Path) -> dict[str, object]:
    with path.open("rb") as file:
        return {
            "bytes": path.stat().st_size,
            "xxh3_128": hashlib.file_digest(file, xxhash.xxh3_128).hexdigest(),
        }
