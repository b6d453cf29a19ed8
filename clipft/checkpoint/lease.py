"""One launch at a time for a run in a bucket.

A bucket has no lock, so the holder rewrites a small file every few seconds. A file that stays the same is
that of a killed launch, and is taken over.
"""

import contextlib
import io
import socket
import threading
import time
import uuid

from clipft.checkpoint.bucket import Bucket
from clipft.errors import ClipftError, ConfigError
from clipft.reporting import console
from clipft.util import files
from clipft.util.hashing import digest_of

LEASE = ".lease"
RENEW_SECONDS, EXPIRY_SECONDS = 5.0, 25.0
SETTLE_SECONDS = 0.5  # of two launches that write at once, both then read the later one's name
_LONG_DEAD_SECONDS = 600  # far more than two machines' clocks differ


class Lease:
    """The caller holds the local copy's lock, so an earlier launch from that copy must have ended."""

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
