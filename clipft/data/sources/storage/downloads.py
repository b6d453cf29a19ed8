"""Pictures that the data names by URL. A new run asks for each again, and nothing is ever replaced.

A run must find the same samples when it resumes, with or without a network. So an address keeps its first
outcome, a later picture is stored under its time, and a run stores a `Snapshot`.
"""

import contextlib
import hashlib
import itertools
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clipft.config.schema import CacheConfig, DataConfig
from clipft.data.images import opened, to_rgb
from clipft.data.sample import BadSample, caching
from clipft.data.sources.storage.index import cache_folder, database
from clipft.errors import DataError
from clipft.reporting import console
from clipft.util.locations import redact

STORE_VERSION = 1
_ENOUGH_TO_JUDGE = 100  # addresses, to see that the network is down


@dataclass(frozen=True)
class Snapshot:
    """The downloads as a run found them."""

    as_of: int = 0  # the time of its newest picture that is not a first outcome
    failed: tuple[str, ...] = ()  # by `_name`, so that they stay out even if the cache is lost


class PictureStore:
    def __init__(self, data: DataConfig, cache: CacheConfig, snapshot: Snapshot | None = None) -> None:
        """With no snapshot, it gives each address's first outcome."""
        # What came from a private address must not serve a run that allows none.
        reach = "private" if data.private_urls else "public"
        self.folder = cache_folder(cache, f"downloads/v{STORE_VERSION}/{reach}")
        self._data, self._seen, self._unreached = data, 0, 0
        self._snapshot, self._failed = snapshot, frozenset(snapshot.failed if snapshot else ())

    def look_up(self, url: str) -> tuple[str, str | None]:
        """The picture's file. If it has none, the file that says why, and that reason."""
        with caching(self.folder):
            if picture := self._picture(url):
                return picture, None
            failure = self._failure(url)
            reason = (
                failure.read_text("utf-8") if failure.exists() else "its download failed as the run began"
            )
        if self._snapshot and _name(url) not in self._failed:
            raise DataError(
                f"The run has used {redact(url)}, which cannot be downloaded now: {reason}.\n"
                "Try again, or go on without it with data.allow_changes=true."
            )
        return str(failure), reason

    def fetch(self, urls: Iterable[str]) -> None:
        """Those that `look_up` has no answer for."""

        def is_missing(url: str) -> bool:
            has_failed = _name(url) in self._failed if self._snapshot else self._failure(url).exists()
            self._seen += (is_known := has_failed or bool(self._picture(url)))
            return not is_known

        self._ask_for(urls, is_missing, is_needed=True)

    def refresh(self, urls: Callable[[], Iterable[str]], since: float) -> Snapshot:
        """Asks again for those that were last asked for before then. With no network, nothing changes."""
        self._ask_for(urls(), lambda url: self._asked(url)[0] < since, is_needed=False)
        as_of, failed = 0, set()
        for url in urls():
            if versions := self._versions(url):
                as_of = max(as_of, *versions)
            else:
                failed.add(_name(url))
        return Snapshot(as_of, tuple(sorted(failed)))

    def _ask_for(self, urls: Iterable[str], is_wanted: Callable[[str], bool], is_needed: bool) -> None:
        """They wait on disk, for flat RAM. Their order mixes the servers, so the first show the network."""
        rows = ((_name(url), json.dumps(url)) for url, _ in itertools.groupby(urls) if is_wanted(url))
        with database(self.folder) as queue, caching(self.folder):
            queue.execute("CREATE TABLE wanted (name PRIMARY KEY, url)")
            if (total := queue.executemany("INSERT OR IGNORE INTO wanted VALUES (?, ?)", rows).rowcount) > 0:
                mixed = queue.execute("SELECT url FROM wanted ORDER BY name")
                self._download((json.loads(url) for (url,) in mixed), total, is_needed)

    def _download(self, urls: Iterator[str], total: int, is_needed: bool) -> None:
        from clipft.data.sources.storage.web import THREADS, Client, Unreached

        unreached: dict[str, str] = {}  # remembered only if the network turns out to work
        running: dict[Future[Any], tuple[str, Path]] = {}
        with (
            tempfile.TemporaryDirectory(dir=self.folder) as scratch,
            ThreadPoolExecutor(THREADS) as pool,
            contextlib.closing(Client(self._data, is_needed)) as client,  # first, which ends the threads
            console.progress("Downloading pictures" if is_needed else "Checking downloads", total) as advance,
        ):
            worth_asking = itertools.filterfalse(client.has_given_up, urls)
            while True:
                for url in itertools.islice(worth_asking, THREADS - len(running)):
                    file = Path(scratch, _name(url))
                    conditions = self._asked(url)[1] if self._versions(url) else {}
                    running[pool.submit(client.download, url, file, conditions)] = url, file
                if is_needed and (self._seen >= _ENOUGH_TO_JUDGE or not running):
                    self._refuse_if_mostly(unreached, len(running))
                if not running:
                    break
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    url, file = running.pop(future)
                    try:
                        self._keep(url, file, future.result())
                    except BadSample as reason:
                        self._note(url, file, problem=str(reason))
                    except Unreached as reason:
                        unreached[url], self._unreached = str(reason), self._unreached + is_needed
                    self._seen += is_needed
                    advance()
            for url, why in unreached.items():
                self._note(url, Path(scratch, "note"), problem=why)

    def _refuse_if_mostly(self, unreached: dict[str, str], running: int) -> None:
        """Failures end sooner than downloads, so those that are `running` count as good."""
        if unreached and self._unreached > max(0.5, self._data.max_skipped) * (self._seen + running):
            url, reason = next(iter(unreached.items()))
            raise DataError(
                f"{self._unreached:,} of {self._seen:,} pictures could not be downloaded, like "
                f"{redact(url)}: {reason}.\nMend that and run again; what has arrived is kept."
            )

    def _keep(self, url: str, file: Path, answer: Any) -> None:
        """Not in a thread, since `opened` changes Pillow's globals."""
        if answer:
            with opened(data := file.read_bytes()) as image:
                if answer.may_be_cut:
                    image.draft(None, (1, 1))
                    to_rgb(image)
            versions = self._versions(url)
            later = f".later/{time.time_ns()}" if versions or self._failure(url).exists() else ""
            if not versions or Path(versions[max(versions)]).read_bytes() != data:
                _move(file, Path(self._file(url) + later))
        self._note(url, file, answer and answer.conditions)

    def _note(self, url: str, temporary: Path, conditions: Any = None, problem: str = "") -> None:
        """That it was asked for. A picture that is here stays in use, though its link has died or expired."""
        if problem and not (self._versions(url) or self._failure(url).exists()):
            temporary.write_text(problem, "utf-8")
            _move(temporary, self._failure(url))
        conditions = self._asked(url)[1] if conditions is None else conditions
        temporary.write_text(json.dumps([time.time(), conditions]))
        _move(temporary, Path(f"{self._file(url)}.asked"))

    def _asked(self, url: str) -> tuple[float, dict[str, str]]:
        """When that last was, and how to ask whether the picture has changed."""
        try:
            with open(f"{self._file(url)}.asked", "rb") as file:
                return tuple(json.load(file))
        except (FileNotFoundError, ValueError):
            return 0.0, {}

    def _picture(self, url: str) -> str | None:
        if not self._snapshot:
            return first if os.path.exists(first := self._file(url)) else None
        if _name(url) in self._failed or not (versions := self._versions(url)):
            return None
        early = [when for when in versions if when <= self._snapshot.as_of]
        return versions[max(early, default=min(versions))]

    def _versions(self, url: str) -> dict[int, str]:
        """The address's pictures, by their times."""
        later = f"{(first := self._file(url))}.later"
        names = os.listdir(later) if os.path.exists(later) else []
        versions = {int(name): f"{later}/{name}" for name in names}
        return versions | ({0: first} if os.path.exists(first) else {})

    def _failure(self, url: str) -> Path:
        return self.folder / "failed" / _name(url)

    def _file(self, url: str) -> str:
        """Of its first picture. It is no `Path`, since a new run makes several for every address."""
        return f"{self.folder}/{(name := _name(url))[:2]}/{name}"


def _move(file: Path, to: Path) -> None:
    to.parent.mkdir(parents=True, exist_ok=True)
    file.replace(to)


def _name(url: str) -> str:
    return hashlib.sha256(url.encode("utf-8", "surrogatepass")).hexdigest()[:32]
