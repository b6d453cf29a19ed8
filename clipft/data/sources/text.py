"""Turns bytes into text. Python decodes Unicode, and chardet detects any other encoding.

chardet is not asked about Unicode: it is far slower, and misreads short UTF-16 and stray zero bytes.
"""

import json
import re
from collections.abc import Iterator

from clipft.data.sample import MAX_TEXT_BYTES
from clipft.errors import DataError

# chardet misreads more short captions if it may also choose rarer encodings.
LEGACY_ENCODINGS = (
    *("utf-8", "utf-16-le", "utf-16-be", "mac_roman", "cp850", "cp866", "cp874", "koi8-r", "iso8859-5"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257"),
    *("cp932", "euc-jp", "gb18030", "big5", "cp949"),
)
_NOT_UTF8 = re.compile("[\udc80-\udcff]")  # what "surrogateescape" makes of such bytes
# The first bytes of a letter, where a tool has cut UTF-8 text to a number of bytes.
_CUT_LETTER = re.compile(
    "([\udcc2-\udcdf]|[\udce0-\udcef][\udc80-\udcbf]?|[\udcf0-\udcf4][\udc80-\udcbf]{0,2})(?![^\0-@])"
)
_SAMPLE_BYTES = 200_000
_CUT = "some UTF-8 text is cut inside a letter, which is dropped. If it is not UTF-8, set data.encoding."
_ZERO_BYTES = "some text holds zero bytes. If it is UTF-16, save it as UTF-8 or with a byte order mark."


def decode_text(data: bytes, legacy: str | None, notes: list[str]) -> str:
    """`legacy` is `data.encoding`, for text that is not Unicode. If None, a guess is added to `notes`."""
    text = data.decode(encoding := unicode_encoding(data), _errors(encoding))
    if _NOT_UTF8.search(text):
        if not legacy and (whole := _without_cut_letter(text, notes)):
            return whole
        return data.decode(_legacy_encoding(data, legacy, notes), "replace")
    if "\0" in text and _ZERO_BYTES not in notes:
        notes.append(_ZERO_BYTES)
    return text


def text_lines(path: str, legacy: str | None, notes: list[str]) -> Iterator[str]:
    """A file's lines, with their ends. Joined files can mix encodings, so UTF-8 is tried line by line."""
    is_chosen = bool(legacy)
    for line in _lines(path):
        if not line.isascii() and _NOT_UTF8.search(line):
            if not is_chosen and (whole := _without_cut_letter(line, notes)):
                yield whole
                continue
            legacy = _legacy_encoding(b"" if legacy else _legacy_lines(path), legacy, notes)
            line = line.encode("utf-8", "surrogateescape").decode(legacy, "replace")
        yield line.lstrip("\ufeff")  # files joined with `cat` keep their byte order marks


def unicode_encoding(start: bytes) -> str:
    """UTF-16 or UTF-32 where the first bytes show it, else UTF-8."""
    return json.detect_encoding(start)


def file_encoding(path: str) -> str:
    with open(path, "rb") as file:
        return unicode_encoding(file.read(4))


def _without_cut_letter(text: str, notes: list[str]) -> str | None:
    """None unless the rest of the text shows itself to be UTF-8."""
    rest = _CUT_LETTER.sub("", text, count=1)
    if _NOT_UTF8.search(rest) or (rest.isascii() and "\udcc3" not in text and len(text) - len(rest) < 2):
        return None
    if _CUT not in notes:
        notes.append(_CUT)
    return rest


def _legacy_encoding(data: bytes, chosen: str | None, notes: list[str]) -> str:
    """The encoding of text that is not Unicode."""
    if chosen:
        try:
            b"a".decode(chosen, "replace")
        except LookupError:
            raise DataError(f"data.encoding={chosen} is not an encoding. Try cp1252 or shift_jis.") from None
        return chosen
    import chardet  # its models take 30 MiB, which Unicode text never needs

    guess = (
        chardet.detect(data, include_encodings=LEGACY_ENCODINGS, compat_names=False)["encoding"] or "cp1252"
    )
    note = f"text that is not UTF-8 is read as {guess}, which is a guess"
    if not any(known.startswith(note) for known in notes):
        example = "".join(re.findall(r".{0,30}[^\0-\x7f].{0,30}", data.decode(guess, "replace"))[:1])
        notes.append(f"{note}: {example!r}. If that is wrong, set data.encoding.")
    return guess


def _errors(encoding: str) -> str:
    return "surrogateescape" if encoding.startswith("utf-8") else "replace"


def _lines(path: str) -> Iterator[str]:
    encoding = file_encoding(path)
    with open(path, encoding=encoding, errors=_errors(encoding)) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_TEXT_BYTES + 1), ""), 1):
            if len(line) > MAX_TEXT_BYTES:
                raise DataError(
                    f"{path}, line {number:,}, is past the limit of {MAX_TEXT_BYTES:,} characters."
                )
            yield line


def _legacy_lines(path: str) -> bytes:
    """Only the lines that are not UTF-8, because they may be too few or too late for chardet to see."""
    sample = bytearray()
    for line in filter(_NOT_UTF8.search, _lines(path)):
        sample += line.encode("utf-8", "surrogateescape")
        if len(sample) > _SAMPLE_BYTES:
            break
    return bytes(sample)
