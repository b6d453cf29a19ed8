"""Turns bytes into text. Python decodes Unicode, and chardet names any other encoding.

chardet is not asked about Unicode: it is far slower, and misreads short UTF-16 and stray zero bytes.
"""

import io
import itertools
import json
import re
from collections.abc import Iterator

from clipft.data.sample import MAX_TEXT_BYTES
from clipft.data.storage import archives
from clipft.errors import DataError

# chardet misreads more short captions if it may also choose rarer encodings.
_ENCODINGS = (
    *("utf-8", "utf-16-le", "utf-16-be", "mac_roman", "cp850", "cp866", "cp874", "koi8-r", "iso8859-5"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257"),
    *("cp932", "euc-jp", "gb18030", "big5", "cp949"),
)
_NOT_UTF8 = re.compile("[\udc80-\udcff]")  # what "surrogateescape" makes of such bytes
# The first bytes of a letter, where a tool has cut UTF-8 text to a number of bytes.
_CUT_LETTER = re.compile(
    "([\udcc2-\udcdf]|[\udce0-\udcef][\udc80-\udcbf]?|[\udcf0-\udcf4][\udc80-\udcbf]{0,2})(?![^\0-@])"
)
_SAMPLE_LINES = 2000


def decode_text(data: bytes, encoding: str | None, notes: list[str]) -> str:
    """`encoding` is for text that is not Unicode. If it is None, a guess is added to `notes`."""
    text = data.decode(unicode := json.detect_encoding(data), _errors(unicode))
    if not _NOT_UTF8.search(text):
        return text
    if not encoding and (whole := _without_cut_letter(text)):
        return whole
    try:
        return data.decode(encoding or _guess(data, notes), "replace")
    except LookupError:
        raise DataError(f"data.encoding={encoding} is not an encoding. Try cp1252 or shift_jis.") from None


def text_lines(path: str, encoding: str | None, notes: list[str]) -> Iterator[str]:
    """A file's lines, with their ends. Joined files can mix encodings, and keep their byte order marks."""
    for line in _lines(path):
        if not line.isascii() and _NOT_UTF8.search(line):
            encoding = encoding or (None if _without_cut_letter(line) else encoding_of(path, notes))
            line = decode_text(line.encode("utf-8", "surrogateescape"), encoding, notes)
        yield line.lstrip("\ufeff")


def encoding_of(path: str, notes: list[str]) -> str | None:
    """Of the lines that are not UTF-8, which may be too few or too late for chardet to find."""
    lines = (line for line in _lines(path) if _NOT_UTF8.search(line) and not _without_cut_letter(line))
    sample = "".join(line[:1000] for line in itertools.islice(lines, _SAMPLE_LINES))
    return _guess(sample.encode("utf-8", "surrogateescape"), notes) if sample else None


def _without_cut_letter(text: str) -> str | None:
    """None unless the rest of the text shows itself to be UTF-8."""
    rest = _CUT_LETTER.sub("", text, count=1)
    may_be_one_letter = rest.isascii() and "\udcc3" not in text and len(text) - len(rest) < 2
    return None if _NOT_UTF8.search(rest) or may_be_one_letter else rest


def _guess(data: bytes, notes: list[str]) -> str:
    import chardet  # its models take 30 MiB, which Unicode text never needs

    guess = chardet.detect(data, include_encodings=_ENCODINGS, compat_names=False)["encoding"] or "cp1252"
    note = f"text that is not UTF-8 is read as {guess}, which is a guess"
    if not any(known.startswith(note) for known in notes):
        example = "".join(re.findall(r".{0,30}[^\0-\x7f].{0,30}", data.decode(guess, "replace"))[:1])
        notes.append(f"{note}: {example!r}. If that is wrong, set data.encoding.")
    return guess


def _errors(encoding: str) -> str:
    return "surrogateescape" if encoding.startswith("utf-8") else "replace"


def _lines(path: str) -> Iterator[str]:
    with archives.open_file(path) as start:
        encoding = json.detect_encoding(start.read(4))
    with io.TextIOWrapper(archives.open_file(path), encoding, _errors(encoding)) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_TEXT_BYTES + 1), ""), 1):
            if len(line) > MAX_TEXT_BYTES:
                raise DataError(
                    f"{path}, line {number:,}, is past the limit of {MAX_TEXT_BYTES:,} characters."
                )
            yield line
