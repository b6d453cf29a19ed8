"""Copy a run folder to its bucket while it trains. Nothing that goes wrong here stops the training."""

import contextlib
import io
import json
import os
import socket
import threading
import time
import uuid
from pathlib import Path
from typing import IO, Any, Self

from clipft.checkpoint.bucket import Bucket, checkpoint_files, checkpoint_name, complete_steps
from clipft.checkpoint.format import MANIFEST
from clipft.checkpoint.run_folder import OWN_DATA, SUMMARY, RunFolder
from clipft.errors import ClipftError, ConfigError
from clipft.reporting import console
from clipft.util import files
from clipft.util.hashing import digest_of

RETRY_SECONDS = (1.0, 4.0, 15.0)
_LOOK_SECONDS, _LOG_SECONDS = 0.2, 60.0
_REQUESTS_A_CHECKPOINT = 40  # its files, the logs, the listings, and removing the one before
_NOT_LOOSE = ("checkpoints", "wandb")
LEASE = ".lease"
RENEW_SECONDS, EXPIRY_SECONDS = 5.0, 25.0
SETTLE_SECONDS = 0.5  # of two launches that write at once, both then read the later one's name
_LONG_DEAD_SECONDS = 600  # far more than two machines' clocks differ


class Mirror:
    """Uploads the newest checkpoint and the best, so a slow connection only makes it pass over some."""

    def __init__(self, run: RunFolder, bucket: Bucket, keep: int, is_resumed: bool) -> None:
        self.run, self.bucket, self.keep = run, bucket, keep
        self._is_resumed = is_resumed
        self._sent: dict[str, tuple[int, int]] = {}  # each file's size and time
        self._sending: int | None = None  # a checkpoint's step
        self._unsent_bytes, self._lacks_best = 0, False
        self._lease, self._stop = Lease(bucket), threading.Event()
        self._thread = threading.Thread(target=self._follow, name="clipft-mirror", daemon=True)

    def __enter__(self) -> Self:
        self._lease.acquire()
        console.say(f"Mirror: {self.bucket.url}")
        self._thread.start()
        return self

    def __exit__(self, failed: type[BaseException] | None, *_: object) -> None:
        try:
            self._finish()
        except ClipftError as error:
            message = (
                f"{error}\nThe run is whole in {self.run.path}, but the bucket is behind. "
                f"To upload it: clipft resume ckpt={self.run.path}"
            )
            if not failed:  # a script must not take the run for safe, and let the machine go
                raise ClipftError(message) from None
            console.warn(message)
        finally:
            self.bucket.is_abandoned = True
            self._thread.join()
            self._lease.release()

    def seconds_to_finish(self, checkpoint_bytes: int) -> float:
        """How long the last upload would take, if a checkpoint of this size were saved now."""
        checkpoints = 2 if self._lacks_best else 1
        size, requests = checkpoints * checkpoint_bytes + self._unsent_bytes, _REQUESTS_A_CHECKPOINT
        return size / self.bucket.bytes_per_second + checkpoints * requests * self.bucket.latency

    def _finish(self) -> None:
        from tenacity import Retrying, stop_after_attempt, wait_chain, wait_fixed

        self._stop.set()
        wanted = None, max(self.run.checkpoints(), default=None), self.run.header.get("best_step")
        self.bucket.is_abandoned = self._sending not in wanted  # a later checkpoint needs the time
        self._thread.join()
        self.bucket.is_abandoned = False
        pauses = wait_chain(*map(wait_fixed, RETRY_SECONDS))
        attempts = 1 if self._lease.is_lost else 1 + len(RETRY_SECONDS)
        Retrying(stop=stop_after_attempt(attempts), wait=pauses, reraise=True)(self._upload)

    def _follow(self) -> None:
        with contextlib.suppress(ClipftError), self.bucket.explained("upload to"):
            self.bucket.measure_speed()
        mirrored, due, has_failed = None, 0.0, False
        while not self._stop.wait(RETRY_SECONDS[1] if has_failed else _LOOK_SECONDS):
            state = self.run.is_run, list(self.run.checkpoints())
            if state == mirrored and time.monotonic() < due:
                continue
            try:
                self._upload()
                mirrored, due, has_failed = state, time.monotonic() + _LOG_SECONDS, False
            except ClipftError as error:
                if not (has_failed or self._stop.is_set()):
                    console.warn(f"{error}\nTraining goes on, and the upload is tried again.")
                has_failed = True

    def _upload(self) -> None:
        self._lease.claim()
        with self.bucket.explained("upload to"):
            if (self.run.path / "run.json").exists():
                self._synchronise()

    def _synchronise(self) -> None:
        listing, checkpoints, header = self.bucket.listing(), list(self.run.checkpoints()), self.run.header
        remote = self.bucket.header(listing)
        is_ahead = max(self.bucket.live_steps(listing), default=0) > max(checkpoints, default=0)
        if is_ahead or (complete_steps(listing) and self.bucket.holds_another_run(remote)):
            raise ClipftError(f"{self.bucket.url} holds later work or another run, which is left as it is.")
        local = self._loose_files()  # after the checkpoints, so that the logs reach as far as they do
        self._drop_stale(listing, local)
        results = [name for name in local if name.startswith(("model/", "report.html", SUMMARY))]
        best = header.get("best_step")
        self._lacks_best = best in checkpoints and best not in complete_steps(listing)
        self._send_files(sorted(local.keys() - results), local)
        # The header makes the bucket a run, so it follows the data. It names only a best step that is there.
        self._send_header(header | {"best_step": remote.get("best_step", 0)})
        for step in dict.fromkeys([*checkpoints[-1:], *(step for step in checkpoints if step == best)]):
            self._sending = step
            if not self._send_checkpoint(step, checkpoints):
                return
        self._sending, self._lacks_best = None, False
        if not best or best in checkpoints:
            self._send_header(header)
            self._send_files(sorted(results, key=lambda name: name == SUMMARY), local)
            self._prune(max(checkpoints, default=0), best)

    def _drop_stale(self, listing: dict[str, int], local: dict[str, tuple[int, int]]) -> None:
        """The summary says that the run has ended, so it is the first to go and the last to come."""
        is_same_end = SUMMARY in local and SUMMARY in listing and self._holds(SUMMARY)
        if SUMMARY in listing and not is_same_end:
            self.bucket.remove(SUMMARY)
        for name, size in listing.items():
            is_data = name.startswith(f"{OWN_DATA}/")
            if is_data and name not in local and not self._is_resumed:  # of a start that failed
                self.bucket.remove(name)
            elif self._is_resumed and (is_same_end or is_data) and local.get(name, [None])[0] == size:
                self._sent.setdefault(name, local[name])

    def _send_header(self, header: dict[str, Any]) -> None:
        self.bucket.write("run.json", io.BytesIO(json.dumps(header, indent=2).encode()))

    def _loose_files(self) -> dict[str, tuple[int, int]]:
        found = {}
        for folder, folders, names in os.walk(self.run.path):
            inner = Path(folder).relative_to(self.run.path)
            folders[:] = [name for name in folders if name[0] != "." and str(inner / name) not in _NOT_LOOSE]
            for name in (name for name in names if not name.startswith((".", "memory.", "run.json"))):
                with contextlib.suppress(FileNotFoundError):
                    status = (self.run.path / inner / name).stat()
                    found[str(inner / name)] = status.st_size, status.st_mtime_ns
        return found

    def _send_files(self, names: list[str], local: dict[str, tuple[int, int]]) -> None:
        unsent = [name for name in names if self._sent.get(name) != local[name]]
        self._unsent_bytes = sum(local[name][0] for name in unsent)
        for name in unsent:
            if file := _opened(self.run.path / name):
                with file:
                    self.bucket.write(name, file)
                self._sent[name] = local[name]
            self._unsent_bytes -= local[name][0]

    def _holds(self, name: str) -> bool:
        return self.bucket.read(name) == (self.run.path / name).read_bytes()

    def _send_checkpoint(self, step: int, local_steps: list[int]) -> bool:
        """False if the run has deleted it meanwhile. Once its files are open, that no longer matters."""
        folder, prefix = self.run.checkpoint_path(step), checkpoint_name(step)
        if not (manifest := _opened(folder / MANIFEST)):
            return False
        with contextlib.ExitStack() as stack:
            content = stack.enter_context(manifest).read()
            complete = complete_steps(self.bucket.listing())
            if step in complete and self.bucket.read(f"{prefix}/{MANIFEST}") == content:
                return True
            opened = {name: _opened(folder / name) for name in json.loads(content)["files"]}
            files = {name: stack.enter_context(file) for name, file in opened.items() if file}
            if len(files) < len(opened):
                return False
            if complete == [step]:  # it is about to be overwritten, so another must stand in for it
                others = [other for other in local_steps if other != step]
                if not (others and self._send_checkpoint(others[-1], [])):
                    raise ClipftError(
                        f"{self.bucket.url} holds only another {prefix}, which is left as it is."
                    )
            if step in complete:
                self.bucket.remove(f"{prefix}/{MANIFEST}")
            for name, file in (files | {MANIFEST: io.BytesIO(content)}).items():
                self.bucket.write(f"{prefix}/{name}", file)
        return True

    def _prune(self, newest: int, best: int | None) -> None:
        listing = self.bucket.listing()
        live = self.bucket.live_steps(listing)
        kept = [*live[-self.keep :], best]
        for step, names in checkpoint_files(listing).items() if newest in live else ():
            # A step that was set aside goes only once its copy is up.
            is_later = step > newest and MANIFEST in names
            has_copy = any(name.startswith("set-aside/") and f"/step-{step:08d}/" in name for name in listing)
            if step not in kept and (has_copy or not is_later):
                for name in sorted(names, key=lambda name: name != MANIFEST):
                    self.bucket.remove(f"{checkpoint_name(step)}/{name}")


def _opened(path: Path) -> IO[bytes] | None:
    with contextlib.suppress(FileNotFoundError):
        return path.open("rb")
    return None


class Lease:
    """One launch at a time for a run in a bucket.

    A bucket has no lock, so the holder rewrites a small file every few seconds. A file that stays the same is
    that of a killed launch, and is taken over. The caller holds the local copy's lock, so an earlier launch
    from that copy must have ended.
    """

    def __init__(self, bucket: Bucket) -> None:
        self.bucket, self.is_lost = bucket, False
        if not (saved := files.read_json(path := bucket.local.path / LEASE)):
            files.write_json(path, saved := {"id": uuid.uuid4().hex})
        self._name = digest_of(socket.gethostname(), str(path), saved)
        self._lock, self._released = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._keep, name="clipft-lease", daemon=True)

    def acquire(self) -> None:
        """A bucket that cannot be reached stops nothing, since each upload claims first."""
        with contextlib.suppress(ClipftError):
            self.claim()
        if self.is_lost:
            raise self._in_use()
        self._thread.start()

    def claim(self) -> None:
        with self._lock, self.bucket.explained("write to"):
            self.is_lost = self.is_lost or not self._take()
        if self.is_lost:
            self.bucket.is_abandoned = True
            raise self._in_use()

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        with contextlib.suppress(ClipftError), self.bucket.explained("write to"):
            if self._is_own(self._read()):
                self.bucket.remove(LEASE)

    def _keep(self) -> None:
        while not (self._released.wait(RENEW_SECONDS) or self.is_lost):
            with contextlib.suppress(ClipftError):  # the mirror reports it
                self.claim()

    def _take(self) -> bool:
        is_own = self._is_own(found := self._read())
        if found and not is_own and self._is_alive(found):
            return False
        self.bucket.write(LEASE, io.BytesIO(f"{self._name} {time.time()}".encode()))
        if is_own:
            return True
        time.sleep(SETTLE_SECONDS)
        return self._is_own(self._read())

    def _is_alive(self, found: str) -> bool:
        if time.time() - float(found.split()[1]) > _LONG_DEAD_SECONDS:
            return False
        console.say(
            f"Waiting up to {EXPIRY_SECONDS:g} seconds to see whether the last launch is still going."
        )
        deadline = time.monotonic() + EXPIRY_SECONDS
        while (is_same := self._read() == found) and time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 5)
        return not is_same

    def _read(self) -> str:
        try:
            return self.bucket.read(LEASE).decode()
        except FileNotFoundError:
            return ""

    def _is_own(self, lease: str) -> bool:
        return lease.startswith(self._name)

    def _in_use(self) -> ConfigError:
        return ConfigError(
            f"{self.bucket.url} is in use by another launch. Wait for it, or choose another run.dir."
        )
