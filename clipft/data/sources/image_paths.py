"""Finds the files that a table's image cells name."""

import contextlib
import errno
import os
import re
import stat
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from clipft.data.images import is_image_name
from clipft.data.io_errors import reading
from clipft.data.sample import probe_digest, size_problem
from clipft.data.sources.columns import is_url, without_caption_number
from clipft.errors import DataError
from clipft.util.hashing import draw
from clipft.util.locations import local_path, redact

_OMITTED_EXTENSIONS = (".jpg", ".png", ".jpeg", ".webp", ".JPG", ".JPEG")
_MAX_SUBFOLDERS = 100


class ImageRoot(NamedTuple):
    folder: str
    tail: int = 0  # keep only this many components of a path from another machine; 0 keeps all

    def path(self, cell: str) -> str:
        written = without_caption_number(cell)
        written = local_path(written) if written.startswith(("file://", "~/")) else written.replace("\\", "/")
        return os.path.normpath(
            os.path.join(self.folder, *written.split("/")[-self.tail :])
            if self.tail
            else os.path.join(self.folder, written)
        )

    def find(self, cell: str) -> str | None:
        return next(filter(os.path.isfile, _spellings(self.path(cell))), None)


def find_root(table: str, cells: Sequence[str], chosen: str | None) -> ImageRoot:
    """The folder nearest the table in which most of these paths exist."""
    cells = list(dict.fromkeys(filter(None, cells)))
    best, most = None, 0
    for tier in _candidates(table, chosen, any(re.match(r"[/\\]|[A-Za-z]:", cell) for cell in cells)):
        hits = {root: sum(root.find(cell) is not None for cell in cells) for root in tier}
        if (top := max(hits.values(), default=0)) > most:
            best, most = [root for root in hits if hits[root] == top], top
        if 2 * most > len(cells):
            break
    if best and len({os.path.realpath(root.folder) for root in best}) > 1:
        folders = " or ".join(root.folder for root in best[:4])
        raise DataError(f"The images of {table} could be in {folders}. Choose with data.image_root=FOLDER.")
    if best:
        return best[0]
    if cells and is_url(cells[0]):
        raise DataError(
            f"{table} names its images by address, like {redact(cells[0])}.\n"
            "Download them to shards with img2dataset, and use data=shards."
        )
    example = f", like '{cells[0][:200]}'," if cells else ""
    raise DataError(
        f"The images that {table} names{example} are not found from {chosen or os.path.dirname(table)}.\n"
        "Name their folder with data.image_root, or their column with data.image_key."
    )


def probe_image_file(path: str) -> tuple[int, str | None]:
    """An image file's digest, and the reason if it cannot be used."""
    with reading(path):
        try:
            status = os.stat(path)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ELOOP):
                raise
            return draw(ascii(os.path.basename(path))), "the image is a link to a file that does not exist"
        if not stat.S_ISREG(status.st_mode):
            return 0, "the image is not a regular file"
        with open(path, "rb", buffering=0) as file:
            return probe_digest(file, 0, status.st_size), size_problem(status.st_size)


def _spellings(path: str) -> Iterator[str]:
    yield path
    if not path.isascii():  # macOS stores accents apart from their letters
        yield from (unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
    if not is_image_name(path):
        yield from (path + extension for extension in _OMITTED_EXTENSIONS)


def _candidates(table: str, chosen: str | None, absolute: bool) -> Iterator[list[ImageRoot]]:
    home = local_path(chosen) if chosen else os.path.dirname(table)
    parent = os.path.dirname(home)
    for tail in (0, 3, 2, 1) if absolute else (0,):
        yield [ImageRoot(home, tail)]
        if not chosen:
            yield from (
                [ImageRoot(folder, tail)] for folder in (parent, os.path.dirname(parent), os.getcwd())
            )
        for folder in (home,) if chosen else (home, parent):
            near = _subfolders(folder)
            # COCO keeps annotations/captions_val2017.json beside val2017/.
            alike = [path for path in near if os.path.basename(path) in os.path.basename(table)]
            yield from ([ImageRoot(path, tail) for path in paths] for paths in (alike, near))


def _subfolders(folder: str) -> list[str]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return sorted(entry.path for entry in entries if entry.is_dir())[:_MAX_SUBFOLDERS]
    return []
