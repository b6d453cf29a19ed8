"""Bytes to text, in whatever encoding it was saved."""

import codecs
import re
from collections.abc import Iterator

from clipft.data.limits import MAX_TEXT_BYTES
from clipft.errors import DataError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# What Windows, old Macs and DOS save Western text in. They differ only outside ASCII.
_WESTERN = ("cp1252", "mac_roman", "cp850")
_USUAL_LETTERS = "àáâãäåæçèéêëìíîïñòóôõöøùúûüßœ"
_USUAL = re.compile(
    rf"[{_USUAL_LETTERS}]|(?<![a-z])[{_USUAL_LETTERS[:-2].upper()}]|\u2019"
    r"|(?<![^\W\d])[\u2018“„«¿¡£€©]|[”»…°®™²³½×€](?![^\W\d])|[–—\xa0]"
)
_UNDECODED = re.compile("[\udc80-\udcff]")
_SAMPLE_BYTES = 200_000


def decode_text(data: bytes, legacy: str | None = None) -> str:
    encoding = unicode_encoding(data)
    if encoding:
        return data.decode(encoding, "replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode(legacy_encoding(data, legacy), "replace")


def text_lines(path: str, legacy: str | None) -> Iterator[str]:
    """A file's lines, with their ends. A file may mix UTF-8 lines with those of one older encoding."""
    with open(path, "rb") as file:
        wide = unicode_encoding(file.read(4096))
    encoding = None
    for line in _lines(path, wide):
        if not line.isascii() and _UNDECODED.search(line):
            encoding = encoding or legacy_encoding(_undecoded_sample(path), legacy)
            line = line.encode("utf-8", "surrogateescape").decode(encoding, "replace")
        yield line.lstrip("\ufeff")


def unicode_encoding(start: bytes) -> str | None:
    """UTF-16 or UTF-32, known by a byte order mark or by the zero bytes in Latin text."""
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    even, odd = start[0:4096:2], start[1:4096:2]
    if odd.count(0) > len(odd) / 3 > even.count(0):
        return "utf-16-le"
    if even.count(0) > len(even) / 3 > odd.count(0):
        return "utf-16-be"
    return None


def legacy_encoding(data: bytes, chosen: str | None) -> str:
    """The encoding of text that is not Unicode."""
    if chosen:
        try:
            b"a".decode(chosen, "replace")
        except LookupError:
            raise DataError(f"data.encoding={chosen} is not an encoding. Try cp1252 or shift_jis.") from None
        return chosen
    # Statistical detectors misread short Western text, which has only a few scattered bytes outside ASCII.
    high = sum(map(len, re.findall(rb"[\x80-\xff]+", data)))
    in_runs = sum(map(len, re.findall(rb"[\x80-\xff]{3,}", data)))
    usual = {name: len(_USUAL.findall(data.decode(name, "replace"))) for name in _WESTERN}
    western = max(usual, key=lambda name: usual[name])
    if in_runs <= high / 4 and (usual[western] >= 0.8 * high or high < 16):
        return western
    from charset_normalizer import from_bytes

    best = from_bytes(data).best()
    return best.encoding if best else western


def _lines(path: str, wide: str | None) -> Iterator[str]:
    with open(path, encoding=wide or "utf-8-sig", errors="replace" if wide else "surrogateescape") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_TEXT_BYTES + 1), ""), 1):
            if len(line) > MAX_TEXT_BYTES:
                raise DataError(
                    f"{path}, line {number:,}, is past the limit of {MAX_TEXT_BYTES:,} characters."
                )
            yield line


def _undecoded_sample(path: str) -> bytes:
    sample = bytearray()
    for line in filter(_UNDECODED.search, _lines(path, None)):
        sample += line.encode("utf-8", "surrogateescape")
        if len(sample) > _SAMPLE_BYTES:
            break
    return bytes(sample)
