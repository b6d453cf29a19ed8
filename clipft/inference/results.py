"""Results as people see them: pictures in a page or a notebook, and cells in a spreadsheet."""

import base64
import contextlib
import csv
import hashlib
import io
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import xxhash
from PIL import Image

from clipft.config.schema import CacheConfig
from clipft.data.holdout.corrections import as_text
from clipft.data.images import as_viewed, opened
from clipft.data.sample import BadSample
from clipft.data.sources.objects import picture_of
from clipft.errors import ConfigError, DataError
from clipft.reporting.pages import render
from clipft.util import files
from clipft.util.host import cache_root

NO_LABEL = "none of these"
IN_A_NOTEBOOK = 48  # pictures
_COLUMNS = ("image", "label", "confidence")

Record = dict[str, Any]


class Results(list[Record]):
    """What `--json` prints. A notebook shows the first of them as pictures."""

    def __init__(self, records: Iterable[Record] = (), pictures: Sequence[Any] = ()) -> None:
        super().__init__(records)
        self._pictures = list(zip(self, pictures, strict=False))  # those that were given as objects

    def cards(self, count: int | None = None) -> list[Any]:
        objects = {id(record): picture for record, picture in self._pictures}
        return [_card(record, objects.get(id(record))) for record in self[:count]]

    def _repr_html_(self) -> str:
        cards = self.cards(IN_A_NOTEBOOK)
        note = f"The first {len(cards)} of {len(self):,}." if len(self) > len(cards) else ""
        return render("results.html", groups=[("", note, cards)])


class Output:
    """A command's `out=`. The cache marks the digest of what is written, and only such a file is replaced."""

    def __init__(self, name: str, cache: CacheConfig, *suffixes: str) -> None:
        self.path, self._marks = Path(name).expanduser(), cache_root(cache.dir) / "results"
        if self.path.suffix.lower() not in suffixes:
            raise ConfigError(f"out={name} must end in {' or '.join(suffixes)}.")
        with files.writing(self.path):
            self._refuse_if_changed()

    @contextlib.contextmanager
    def opened(self) -> Iterator[TextIO]:
        with files.output_file(self.path, self._refuse_if_changed) as temporary:
            with temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                yield file
            with contextlib.suppress(OSError):  # with no mark, the file is only kept for good
                self._marks.mkdir(parents=True, exist_ok=True)
                self._mark(temporary).touch()

    def _refuse_if_changed(self) -> None:
        if self.path.exists() and self.path.stat().st_size and not self._mark(self.path).exists():
            raise ConfigError(
                f"{self.path} exists, and may hold your own work. Delete it, or name another out=."
            )

    def _mark(self, path: Path) -> Path:
        with path.open("rb") as file:
            return self._marks / hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def into_csv(records: Iterable[Record], out: Output) -> Iterator[Record]:
    """Passes each record on as it writes it. A picture has a row for each of its labels."""
    with out.opened() as file:
        writer = csv.writer(file)
        writer.writerow(_COLUMNS)
        for record in records:
            for given in given_labels(record) or [{"label": "", "confidence": 0}]:
                writer.writerow(
                    [as_text(record["image"]), as_text(given["label"]), f"{given['confidence']:.4f}"]
                )
            yield record


def write_search_page(out: Output, query: str, is_picture: bool, found: Results) -> None:
    asked: list[object] = [("Query", "", [(thumbnail(query), query, [])])] if is_picture else []
    nearest = ("Nearest pictures", "The numbers are cosines.", found.cards())
    _write_page(out, f"Search: {query}", [*asked, nearest])


def _write_page(out: Output, title: str, groups: Sequence[object]) -> None:
    with out.opened() as file:
        file.write(render("results_page.html", title=title, groups=groups))


def given_labels(record: Record) -> list[Record]:
    return record["top"][: len(record["labels"]) if "labels" in record else int(record["label"] is not None)]


def _card(record: Record, picture: Any = None) -> tuple[str | None, str, list[str]]:
    if "score" in record:
        lines = [f"{record['score']:.3f}"]
    else:
        lines = [f"{each['label']} {each['confidence']:.0%}" for each in given_labels(record)]
        lines = lines or [f"no label (nearest: {record['top'][0]['label']})"]
    return thumbnail(record["image"] if picture is None else picture), record["image"] or "", lines


def thumbnail(picture: Any, side: int = 384) -> str | None:
    """The whole picture as a JPEG in base64, from a path, bytes, an image or an array. None if it is bad."""
    try:
        picture = picture.read() if hasattr(picture, "read") else picture  # a sample's
        if not isinstance(picture := picture_of(picture), bytes):
            return _jpeg(as_viewed(picture).copy(), side)
        with opened(picture) as image:
            image.draft(None, (side, side))
            return _jpeg(as_viewed(image), side)
    except (BadSample, DataError, OSError):  # a remote shard may have left the cache
        return None


def _jpeg(image: Image.Image, side: int) -> str:
    image.thumbnail((side, side))
    image.save(file := io.BytesIO(), "JPEG", quality=75)
    return base64.b64encode(file.getvalue()).decode()
