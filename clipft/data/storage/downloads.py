"""Pictures that the data names by URL. Each is fetched once, and so is each failure remembered.

A run must find the same samples when it resumes, with or without a network.
"""

import hashlib
import itertools
import json
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import IO

from clipft.config.schema import CacheConfig, DataConfig
from clipft.data.images import opened
from clipft.data.io_errors import caching
from clipft.data.sample import BadSample
from clipft.errors import DataError
from clipft.reporting import console
from clipft.util.host import cache_root
from clipft.util.locations import redact

STORE_VERSION = 1
THREADS = 16
_ENOUGH_TO_JUDGE = 100  # addresses, to see that the network is down


class PictureStore:
    def __init__(self, data: DataConfig, cache: CacheConfig) -> None:
        self._data = data
        # What came from a private address must not serve a run that allows none.
        reach = "private" if data.private_urls else "public"
        self.folder = cache_root(cache.dir).absolute() / "downloads" / f"v{STORE_VERSION}" / reach
        self._seen = self._unreached = 0

    def look_up(self, url: str) -> tuple[str, str | None]:
        """The picture's file. If it has none, the file that says why, and that reason."""
        picture, failure = self._paths(url)
        with caching(self.folder):
            return (str(picture), None) if picture.exists() else (str(failure), failure.read_text("utf-8"))

    def advice(self) -> str:
        return f"Downloads that failed are not tried again until you delete {self.folder / 'failed'}."

    def fetch(self, urls: Iterable[str]) -> None:
        """The missing addresses wait on disk, so that they can be counted in flat RAM."""
        with caching(self.folder):
            (self.folder / "failed").mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile("w+", dir=self.folder) as missing:
                total = 0
                for url, _ in itertools.groupby(urls):
                    if self._is_known(url):
                        self._seen += 1
                    else:
                        total += 1
                        print(json.dumps(url), file=missing)
                if total:
                    self._fetch_missing(map(json.loads, _spread_first(missing, total)), total)

    def _fetch_missing(self, urls: Iterator[str], total: int) -> None:
        from clipft.data.storage.web import Client, Unreached

        unreached: dict[str, str] = {}  # remembered only if the network turns out to work
        running: dict[Future[None], tuple[str, Path]] = {}
        is_judged = False
        with (
            tempfile.TemporaryDirectory(dir=self.folder) as scratch,
            ThreadPoolExecutor(THREADS) as pool,
            Client(self._data.private_urls, THREADS) as client,  # closed first, which ends the threads
            console.progress("Downloading pictures", total) as advance,
        ):
            while True:
                while len(running) < THREADS and (url := next(urls, None)):
                    if self._is_known(url) or url in unreached or url in dict(running.values()):
                        advance()
                    else:
                        file = Path(scratch, uuid.uuid4().hex)
                        running[pool.submit(client.download, url, file)] = url, file
                if not running:
                    break
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    url, file = running.pop(future)
                    try:
                        future.result()
                        self._keep(url, file)
                    except Unreached as reason:
                        unreached[url] = str(reason)
                        self._unreached += 1
                    except BadSample as reason:
                        self._remember(url, str(reason), file)
                    self._seen += 1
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

    def _keep(self, url: str, file: Path) -> None:
        """Not in a thread, since `opened` changes Pillow's globals."""
        with opened(file.read_bytes()):
            (picture := self._paths(url)[0]).parent.mkdir(exist_ok=True)
        if not self._is_known(url):  # another process may have been quicker, and be reading its own
            file.replace(picture)

    def _remember(self, url: str, reason: str, temporary: Path) -> None:
        temporary.write_text(reason, "utf-8")
        temporary.replace(self._paths(url)[1])

    def _is_known(self, url: str) -> bool:
        return any(map(Path.exists, self._paths(url)))

    def _paths(self, url: str) -> tuple[Path, Path]:
        name = hashlib.sha256(url.encode("utf-8", "surrogatepass")).hexdigest()[:32]
        return self.folder / name[:2] / name, self.folder / "failed" / name


def _spread_first(lines: IO[str], total: int) -> Iterator[str]:
    """The first ones judge the network, so they must not all be those of one dead server."""
    step = max(1, total // _ENOUGH_TO_JUDGE)
    for is_early in (True, False):
        lines.seek(0)
        yield from (line for number, line in enumerate(lines) if (number % step == 0) == is_early)
