"""Turns bytes into text. Python decodes Unicode, and chardet names any other encoding.

chardet is not asked about Unicode: it is far slower, and misreads short UTF-16 and stray zero bytes.
"""

import codecs
import json
import re
from collections.abc import Callable, Iterable

from packaging.version import Version

from clipft.errors import DataError

# chardet misreads more short captions if it may also choose rarer encodings.
_ENCODINGS = (
    *("utf-8", "utf-16-le", "utf-16-be", "mac_roman", "cp850", "cp866", "cp874", "koi8-r", "iso8859-5"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257"),
    *("cp932", "euc-jp", "gb18030", "big5", "cp949"),
)
NOT_UTF8 = re.compile("[\udc80-\udcff]")  # what "surrogateescape" makes of such bytes
# The first bytes of a letter, where a tool has cut UTF-8 text to a number of bytes.
_CUT_LETTER = re.compile(
    "([\udcc2-\udcdf]|[\udce0-\udcef][\udc80-\udcbf]?|[\udcf0-\udcf4][\udc80-\udcbf]{0,2})(?![^\0-@])"
)


def decode_text(data: bytes, encoding: str | None, notes: list[str]) -> str:
    """`encoding` is for text that is not Unicode. If it is None, a guess is added to `notes`."""
    text = data.decode(unicode := json.detect_encoding(data), errors_for(unicode))
    if not NOT_UTF8.search(text):
        return text
    if not encoding and (whole := without_cut_letter(text)):
        return whole
    try:
        return data.decode(encoding or guess_encoding(data, notes), "replace")
    except LookupError:
        raise DataError(f"data.encoding={encoding} is not an encoding. Try cp1252 or shift_jis.") from None


def name_reader(paths: Iterable[str], encoding: str | None, notes: list[str]) -> Callable[[str], str]:
    """Decodes these paths, whose bytes need not be UTF-8. They share one guess, since each is short."""
    names = {name for path in paths if NOT_UTF8.search(path) for name in path.split("/")}
    raw = {name: name.encode("utf-8", "surrogateescape") for name in sorted(filter(NOT_UTF8.search, names))}
    if not raw:
        return str
    encoding = encoding or guess_encoding(b" ".join(raw.values()), notes)
    meant = {name: decode_text(data, encoding, notes) for name, data in raw.items()}
    return lambda path: "/".join(meant.get(name, name) for name in path.split("/"))


def without_cut_letter(text: str) -> str | None:
    """None unless the rest of the text shows itself to be UTF-8."""
    rest = _CUT_LETTER.sub("", text, count=1)
    may_be_one_letter = rest.isascii() and "\udcc3" not in text and len(text) - len(rest) < 2
    return None if NOT_UTF8.search(rest) or may_be_one_letter else rest


def guess_encoding(data: bytes, notes: list[str], among: tuple[str, ...] = _ENCODINGS) -> str:
    import chardet  # its models take 30 MiB, which Unicode text never needs

    if Version(chardet.__version__) >= Version("7.8"):
        guess = chardet.detect(data, include_encodings=among, compat_names=False)["encoding"] or "cp1252"
    else:  # Colab's, which knows fewer encodings and needs more text
        try:
            data.decode(guess := (chardet.detect(data, should_rename_legacy=True)["encoding"] or "utf-8"))
        except (LookupError, UnicodeError):
            raise DataError(
                f"The encoding of {data[:60]!r} is not known. Name it with data.encoding."
            ) from None
        guess = codecs.lookup(guess).name
    note = f"text that is not UTF-8 is read as {guess}, which is a guess"
    if not any(known.startswith(note) for known in notes):
        example = "".join(re.findall(r".{0,30}[^\0-\x7f].{0,30}", data.decode(guess, "replace"))[:1])
        notes.append(f"{note}: {example!r}. If that is wrong, set data.encoding.")
    return guess


def errors_for(encoding: str) -> str:
    return "surrogateescape" if encoding.startswith("utf-8") else "replace"
