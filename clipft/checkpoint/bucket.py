"""A run folder in a bucket, and its local copy. A checkpoint there is complete once it has its manifest."""

import contextlib
import io
import itertools
import json
import os
import re
import time
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from clipft.checkpoint.format import MANIFEST, Checkpoint
from clipft.checkpoint.run_folder import OWN_DATA, RUNS, SUMMARY, RunFolder, is_header
from clipft.errors import ClipftError, ConfigError, first_line, require
from clipft.reporting import console
from clipft.util import files
from clipft.util.hashing import digest_of
from clipft.util.locations import redact, redact_text
from clipft.util.units import MIB

_ADDRESS = ".bucket"  # in the local copy
_BLOCK_BYTES = 16 * MIB
_PROBE_BYTES = 2 * MIB  # the least that says more of the connection's speed than of its latency
_IN_A_CHECKPOINT = re.compile(r"checkpoints/step-(\d{8,})/(.+)")


def is_bucket(location: str) -> bool:
    return "://" in location


def checkpoint_files(listing: dict[str, int]) -> dict[int, list[str]]:
    by_step: dict[int, list[str]] = {}
    for match in filter(None, map(_IN_A_CHECKPOINT.fullmatch, listing)):
        by_step.setdefault(int(match[1]), []).append(match[2])
    return dict(sorted(by_step.items()))


def complete_steps(listing: dict[str, int]) -> list[int]:
    return [step for step, names in checkpoint_files(listing).items() if MANIFEST in names]


def checkpoint_name(step: int) -> str:
    return f"checkpoints/step-{step:08d}"


class Bucket:
    def __init__(self, url: str, runs: Path = RUNS) -> None:
        if redact(url) != url or "?" in url:
            raise ConfigError(f"{redact_text(url)} is given with credentials. Put them in the environment.")
        self.url = url.rstrip("/")
        self.is_abandoned = False  # ends an upload at its next block
        self.bytes_per_second, self.latency = 5e6, 0.2  # a slow connection's, until they are measured
        name = re.sub(r"[^\w.-]+", "-", self.url.rpartition("/")[2]).lstrip(".")
        self.local = RunFolder(runs.absolute() / f"{name}-{digest_of(self.url)[:8]}")

    @classmethod
    def of(cls, run: RunFolder) -> "Bucket | None":
        """A copy of the local folder under another name is a run of its own."""
        url = files.read_json(run.path / _ADDRESS).get("url")
        return bucket if url and (bucket := cls(url, run.path.parent)).local == run else None

    def mark(self) -> None:
        files.write_json(self.local.path / _ADDRESS, {"url": self.url})

    @cached_property
    def _system(self) -> tuple[Any, str]:
        import fsspec

        options: dict[str, Any] = {"skip_instance_cache": True}
        if is_s3 := self.url.startswith(("s3://", "s3a://")):
            require("s3fs", "remote", "A run in S3")
            options |= {"config_kwargs": {"retries": {"total_max_attempts": 2}}, "max_concurrency": 1}
        system, root = fsspec.url_to_fs(self.url, **options)
        if is_s3:
            system.retries = 1  # the mirror does the retrying
        return system, root.rstrip("/")

    @contextlib.contextmanager
    def explained(self, doing: str) -> Iterator[None]:
        try:
            yield
        except ClipftError:
            raise
        except Exception as error:  # each file system has errors of its own
            raise ConfigError(f"Cannot {doing} {self.url}: {redact_text(first_line(error))}") from None

    def listing(self) -> dict[str, int]:
        system, root = self._system
        system.invalidate_cache()
        sizes = {
            path.removeprefix(root): info["size"] for path, info in system.find(root, detail=True).items()
        }
        # A name must not lead out of the local folder.
        return {name[1:]: size for name, size in sizes.items() if re.fullmatch(r"(/[^/.][^/]*)+", name)}

    def read(self, name: str) -> bytes:
        system, root = self._system
        return system.cat_file(f"{root}/{name}")

    def write(self, name: str, file: IO[bytes]) -> None:
        """The file arrives whole, or not at all."""
        started, block, size = time.monotonic(), file.read(_BLOCK_BYTES), 0
        with self._uploading(name, is_large=len(block) == _BLOCK_BYTES) as target:
            while block:
                if self.is_abandoned and name[0] != ".":
                    raise InterruptedError("the upload was interrupted")
                target.write(block)
                size, block = size + len(block), file.read(_BLOCK_BYTES)
        seconds = time.monotonic() - started
        if size >= _PROBE_BYTES:
            self.bytes_per_second = size / seconds
        elif size < MIB / 16:
            self.latency += (seconds - self.latency) / 4

    @contextlib.contextmanager
    def _uploading(self, name: str, is_large: bool) -> Iterator[IO[bytes]]:
        system, root = self._system
        path = f"{root}/{name}"
        if getattr(system, "local_file", False):  # fsspec would stage it in /tmp, and copy it from there
            with files.atomically(Path(path), contested=name[0] == ".") as part, part.open("wb") as target:
                yield target
            return
        if "s3" not in system.protocol:  # there it would create a mistyped bucket
            system.makedirs(path.rpartition("/")[0], exist_ok=True)
        if not is_large:
            yield (buffer := io.BytesIO())
            system.pipe_file(path, buffer.getvalue())
            return
        staged = system.open(path, "wb", block_size=_BLOCK_BYTES, autocommit=False)
        try:
            with staged:
                yield staged
        except BaseException:
            staged.discard()
            raise
        staged.commit()

    def measure_speed(self) -> None:
        self.write(".probe", io.BytesIO(os.urandom(_PROBE_BYTES)))
        self.remove(".probe")

    def remove(self, name: str) -> None:
        system, root = self._system
        with contextlib.suppress(FileNotFoundError):
            system.rm_file(f"{root}/{name}")

    def refuse_if_used(self) -> None:
        """It also writes, so that a run which could never be mirrored does not start."""
        with self.explained("write to"):
            listing = self.listing()
            if complete_steps(listing) or self.header(listing).get("has_trained"):
                raise ConfigError(
                    f"{self.url} already holds a run, and is left as it is.\n"
                    f"Continue it with `clipft resume ckpt={self.url}`, or choose another run.dir."
                )
            if not self.header(listing) and not all(name.startswith(OWN_DATA) for name in listing):
                raise ConfigError(f"{self.url} holds files that are not clipft's. Choose another run.dir.")
            self.write(".probe", io.BytesIO())
            self.remove(".probe")

    def fetch(self, step: int | None = None, *, keeps_local: bool = False) -> RunFolder:
        """Brings the local copy up to date: the newest whole checkpoint, the best, and all from `step` on.

        `keeps_local` says that the local copy was asked for, and not the bucket.
        """
        run = self.local
        try:
            with self.explained("read"):
                self._fetch(step, keeps_local)
        except ConfigError as error:
            if not run.is_run:
                raise
            if not keeps_local:
                raise ConfigError(
                    f"{error}\nThis machine has a copy, which may be older. To use that, name {run.path}."
                ) from None
            console.warn(f"{error}\nGoing by the local copy in {run.path}.")
        return run

    def header(self, listing: dict[str, int]) -> dict[str, Any]:
        """Empty unless it is clipft's."""
        try:
            header = json.loads(self.read("run.json")) if "run.json" in listing else {}
        except ValueError:
            return {}
        return header if is_header(header) else {}

    def holds_another_run(self, header: dict[str, Any]) -> bool:
        return len({header.get("id"), self.local.header.get("id")} - {None}) > 1

    def live_steps(self, listing: dict[str, int]) -> list[int]:
        """The complete steps, without those that a resume from an earlier one has set aside here."""

        def is_set_aside(step: int) -> bool:
            copies = self.local.path.glob(f"set-aside/*/step-{step:08d}/{MANIFEST}")
            return any(
                copy.read_bytes() == self.read(f"{checkpoint_name(step)}/{MANIFEST}") for copy in copies
            )

        return list(itertools.filterfalse(is_set_aside, complete_steps(listing)))

    def _fetch(self, step: int | None, keeps_local: bool) -> None:
        run, listing = self.local, self.listing()
        if not (header := self.header(listing)):
            raise ConfigError(f"{self.url} holds no run. Check the address and the credentials.")
        if self.holds_another_run(header):
            if keeps_local:
                (run.path / _ADDRESS).unlink()
                console.warn(f"{self.url} now holds another run, so this one is no longer mirrored.")
                return
            with run.locked():
                earlier = run.path.rename(run.path.with_name(f"{run.path.name}-{run.header['id']}"))
            console.warn(f"{self.url} now holds another run. The earlier local copy is kept in {earlier}.")
        steps, best = self.live_steps(listing), header.get("best_step")
        is_behind = not run.is_run or max(steps, default=0) > max(run.checkpoints(), default=0)
        wanted = [number for number in steps if (is_behind and number == best) or (step and number >= step)]
        wanted = [number for number in wanted if number not in run.checkpoints()]
        if not (is_behind or wanted):
            return
        with run.locked():
            self.mark()
            if is_behind:  # it would say that the run has ended, with an older model
                (run.path / SUMMARY).unlink(missing_ok=True)
            # The logs first and the header last, so that a download that is cut off is made again.
            others = [
                name for name in listing if not name.startswith(("checkpoints/", "set-aside/", "run.json"))
            ]
            with console.progress(f"Downloading {self.url}", None) as advance:
                for name in others if is_behind else ():
                    if not (name.startswith(OWN_DATA) and (run.path / name).exists()):
                        with files.replacing(run.path / name) as temporary:
                            self._download(name, temporary)
                    advance()
                for number in wanted:
                    self._fetch_checkpoint(number, listing)
                if is_behind:
                    any(self._fetch_checkpoint(number, listing) for number in reversed(steps))
                    files.write_json(run.path / "run.json", header)

    def _fetch_checkpoint(self, step: int, listing: dict[str, int]) -> bool:
        """Whether it is whole."""
        if not (path := self.local.checkpoint_path(step)).exists():
            with files.replacing(path) as folder:
                for name in checkpoint_files(listing)[step]:
                    self._download(f"{checkpoint_name(step)}/{name}", folder / name)
        return not Checkpoint(path).damage()

    def _download(self, name: str, path: Path) -> None:
        system, root = self._system
        path.parent.mkdir(parents=True, exist_ok=True)
        with self.explained("read"):
            system.get_file(f"{root}/{name}", str(path))
