"""The lines of a text file, in whatever encoding."""

import io
import itertools
import json
from collections.abc import Iterator

from clipft.data.sample import MAX_TEXT_BYTES
from clipft.data.sources.encoding import NOT_UTF8, decode_text, errors_for, guess_encoding, without_cut_letter
from clipft.data.sources.storage import archives
from clipft.errors import DataError

_SAMPLE_LINES = 2000


def text_lines(path: str, encoding: str | None, notes: list[str]) -> Iterator[str]:
    """A file's lines, with their ends. Joined files can mix encodings, and keep their byte order marks."""
    for line in _lines(path):
        if not line.isascii() and NOT_UTF8.search(line):
            encoding = encoding or (None if without_cut_letter(line) else encoding_of(path, notes))
            line = decode_text(line.encode("utf-8", "surrogateescape"), encoding, notes)
        yield line.lstrip("\ufeff")


def encoding_of(path: str, notes: list[str]) -> str | None:
    """Of the lines that are not UTF-8, which may be too few or too late for chardet to find."""
    lines = (line for line in _lines(path) if NOT_UTF8.search(line) and not without_cut_letter(line))
    sample = "".join(line[:1000] for line in itertools.islice(lines, _SAMPLE_LINES))
    return guess_encoding(sample.encode("utf-8", "surrogateescape"), notes) if sample else None


def _lines(path: str) -> Iterator[str]:
    with archives.open_file(path) as start:
        encoding = json.detect_encoding(start.read(4))
    with io.TextIOWrapper(archives.open_file(path), encoding, errors_for(encoding)) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_TEXT_BYTES + 1), ""), 1):
            if len(line) > MAX_TEXT_BYTES:
                raise DataError(
                    f"{path}, line {number:,}, is past the limit of {MAX_TEXT_BYTES:,} characters."
                )
            yield line
