"""Pictures that the data names by URL. A new run asks for each again, and nothing is ever replaced.

A run must find the same samples when it resumes, with or without a network. So an address keeps its first
outcome, a later picture is stored under its time, and a run stores a `Snapshot`.
"""

import hashlib
import itertools
import json
import os
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from clipft.config.schema import CacheConfig, DataConfig
from clipft.data.images import opened, to_rgb
from clipft.data.sample import BadSample, caching
from clipft.errors import DataError
from clipft.reporting import console
from clipft.util.host import cache_root
from clipft.util.locations import redact

STORE_VERSION = 1
THREADS = 16
_ENOUGH_TO_JUDGE = 100  # addresses, to see that the network is down


@dataclass(frozen=True)
class Snapshot:
    """The downloads as a run found them."""

    as_of: int = 0  # the time of its newest picture that is not a first outcome
    failed: tuple[str, ...] = ()  # by `_name`, so that they stay out even if the cache is lost


class PictureStore:
    def __init__(self, data: DataConfig, cache: CacheConfig, snapshot: Snapshot | None = None) -> None:
        """With no snapshot, it gives each address's first outcome."""
        self._data = data
        # What came from a private address must not serve a run that allows none.
        reach = "private" if data.private_urls else "public"
        self.folder = cache_root(cache.dir).absolute() / "downloads" / f"v{STORE_VERSION}" / reach
        self._seen = self._unreached = 0
        self._snapshot, self._failed = snapshot, frozenset(snapshot.failed if snapshot else ())

    def look_up(self, url: str) -> tuple[str, str | None]:
        """The picture's file. If it has none, the file that says why, and that reason."""
        picture, failure = self._paths(url)
        with caching(self.folder):
            if not self._snapshot and picture.exists():
                return str(picture), None
            if self._snapshot and _name(url) not in self._failed and (versions := self._versions(url)):
                early = [when for when in versions if when <= self._snapshot.as_of]
                return versions[max(early, default=min(versions))], None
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
            if self._snapshot:
                return not (_name(url) in self._failed or self._versions(url)) and self._asked(url)[0] < began
            return not any(map(Path.exists, self._paths(url)))

        began = time.time()
        self._fetch(urls, is_missing, is_needed=True)

    def refresh(self, urls: Callable[[], Iterable[str]], since: float) -> Snapshot:
        """Asks again for those that were last asked for before then. With no network, nothing changes."""
        self._fetch(urls(), lambda url: self._asked(url)[0] < since, is_needed=False)
        as_of, failed = 0, set()
        for url in urls():
            if versions := self._versions(url):
                as_of = max(as_of, *versions)
            else:
                failed.add(_name(url))
        return Snapshot(as_of, tuple(sorted(failed)))

    def _fetch(self, urls: Iterable[str], is_wanted: Callable[[str], bool], is_needed: bool) -> None:
        """The wanted addresses wait on disk, so that they can be counted in flat RAM."""
        with caching(self.folder):
            (self.folder / "failed").mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile("w+", dir=self.folder) as missing:
                total = 0
                for url, _ in itertools.groupby(urls):
                    if is_wanted(url):
                        total += 1
                        print(json.dumps(url), file=missing)
                    else:
                        self._seen += is_needed
                if total:
                    self._download(
                        map(json.loads, _spread_first(missing, total)), total, is_wanted, is_needed
                    )

    def _download(
        self, urls: Iterator[str], total: int, is_wanted: Callable[[str], bool], is_needed: bool
    ) -> None:
        from clipft.data.sources.storage.web import Client, Unreached

        unreached: dict[str, str] = {}  # remembered only if the network turns out to work
        running: dict[Future[Any], tuple[str, Path]] = {}
        is_judged = not is_needed
        with (
            tempfile.TemporaryDirectory(dir=self.folder) as scratch,
            ThreadPoolExecutor(THREADS) as pool,
            # It is closed first, which ends the threads.
            Client(self._data.private_urls, self._data.user_agent, THREADS, is_needed) as client,
            console.progress("Downloading pictures" if is_needed else "Checking downloads", total) as advance,
        ):
            while True:
                while len(running) < THREADS and (url := next(urls, None)):
                    is_done = client.has_given_up(url) or not is_wanted(url)
                    if is_done or url in unreached or url in dict(running.values()):
                        advance()
                    else:
                        file = Path(scratch, uuid.uuid4().hex)
                        conditions = self._asked(url)[1] if self._versions(url) else {}
                        running[pool.submit(client.download, url, file, conditions)] = url, file
                if not running:
                    break
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    url, file = running.pop(future)
                    try:
                        self._keep(url, file, future.result())
                    except (Unreached, BadSample) as reason:
                        if is_needed and isinstance(reason, Unreached):
                            unreached[url] = str(reason)
                            self._unreached += 1
                        else:
                            self._remember(url, str(reason), file)
                    self._seen += is_needed
                    advance()
                # Only once, since the addresses after the first ones come server by server.
                if self._seen >= _ENOUGH_TO_JUDGE and not is_judged:
                    self._refuse_if_mostly(unreached, len(running))
                    is_judged = True
            self._refuse_if_mostly(unreached)
            for url, why in unreached.items():
                self._remember(url, why, Path(scratch, "reason"))

    def _refuse_if_mostly(self, unreached: dict[str, str], running: int = 0) -> None:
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
            (picture, failure), versions = self._paths(url), self._versions(url)
            if versions or failure.exists():
                picture = picture.with_suffix(".later") / str(time.time_ns())
            if not versions or Path(versions[max(versions)]).read_bytes() != data:
                picture.parent.mkdir(parents=True, exist_ok=True)
                file.replace(picture)
        self._note_asked(url, file, answer.conditions if answer else self._asked(url)[1])

    def _remember(self, url: str, reason: str, temporary: Path) -> None:
        """A picture that is here stays in use, though its link has died or expired."""
        if not self._versions(url) and not (failure := self._paths(url)[1]).exists():
            temporary.write_text(reason, "utf-8")
            temporary.replace(failure)
        self._note_asked(url, temporary, self._asked(url)[1])

    def _note_asked(self, url: str, temporary: Path, conditions: dict[str, str]) -> None:
        (note := Path(f"{self._file(url)}.asked")).parent.mkdir(exist_ok=True)
        temporary.write_text(json.dumps([time.time(), conditions]))
        temporary.replace(note)

    def _asked(self, url: str) -> tuple[float, dict[str, str]]:
        """When that last was, and how to ask whether the picture has changed."""
        try:
            with open(f"{self._file(url)}.asked", "rb") as file:
                return tuple(json.load(file))
        except (FileNotFoundError, ValueError):
            return 0.0, {}

    def _versions(self, url: str) -> dict[int, str]:
        """The address's pictures, by their times."""
        later = f"{(first := self._file(url))}.later"
        versions = (
            {int(name): f"{later}/{name}" for name in os.listdir(later)} if os.path.exists(later) else {}
        )
        return versions | ({0: first} if os.path.exists(first) else {})

    def _paths(self, url: str) -> tuple[Path, Path]:
        return Path(self._file(url)), self.folder / "failed" / _name(url)

    def _file(self, url: str) -> str:
        """Of its first picture. It is no `Path`, since a new run makes several for every address."""
        return f"{self.folder}/{(name := _name(url))[:2]}/{name}"


def _name(url: str) -> str:
    return hashlib.sha256(url.encode("utf-8", "surrogatepass")).hexdigest()[:32]


def _spread_first(lines: IO[str], total: int) -> Iterator[str]:
    """The first ones judge the network, so they must not all be those of one dead server."""
    step = max(1, total // _ENOUGH_TO_JUDGE)
    for is_early in (True, False):
        lines.seek(0)
        yield from (line for number, line in enumerate(lines) if (number % step == 0) == is_early)
