"""Paths, globs, brace ranges and URLs, as users type them."""

import glob
import itertools
import os
import re
from collections.abc import Iterable
from urllib.parse import unquote

from braceexpand import braceexpand

from clipft.errors import DataError

DEMO = "demo"
DEFAULT_SHARDS = "shards"
HUB_DATA = "hf://datasets/"
MAX_EXPANSION = 1_000_000

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://\S*")
# A password may hold `/` and `@`. Only in http is a name alone a secret: Azure writes `container@account`.
_PASSWORD = re.compile(r"\A[^/:]*:[^@]*@([^/]*@)?")
_HTTP_LOGIN = re.compile(r"\A[^/?]*@|\A[^/:?\[]*:(?!\d+[/?])[^@]*@([^/?]*@)?")


def is_command(location: str) -> bool:
    return location.startswith("pipe:")


def is_remote(location: str) -> bool:
    return is_command(location) or (bool(_URL.match(location)) and not location.startswith("file://"))


def is_hub_name(location: str) -> bool:
    """Like `owner/name`, where there is no such path, and no folder `owner` in which it could be a slip."""
    is_name = re.fullmatch(r"[\w-][\w.-]*/[\w.-]+(@[^/]+)?(/[\w./=-]*)?", location, re.ASCII)
    return bool(is_name) and not os.path.exists(location.partition("/")[0])


def redact(location: str) -> str:
    """The location with no credentials: URLs lose user, password and query, and commands their arguments."""
    if is_command(location):
        words = location.removeprefix("pipe:").split()
        shards = [word.strip("'\"") for word in words[1:] if re.search(r"\.(tar|tgz)\b", word)]
        shown = [redact_text(word) if "://" in word else _without_secrets(word, "") for word in shards]
        program = [word for word in words[:1] if "=" not in word]
        return "pipe:" + " ".join(program + shown)
    if not is_remote(location):
        return location
    scheme, rest = location.split("://", 1)
    return f"{scheme}://{_without_secrets(rest, scheme.lower())}"


def _without_secrets(address: str, scheme: str) -> str:
    if scheme in ("http", "https", ""):
        return re.split("[?#]", _HTTP_LOGIN.sub("", address))[0]
    return re.sub(r"\?[^/?]*=.*", "", _PASSWORD.sub("", address))  # a `?` alone belongs to a glob


def redact_text(text: str) -> str:
    """A library's message, with the credentials taken out of every URL in it."""
    return _URL.sub(lambda url: redact(url[0]), text)


def absolute_locations(locations: Iterable[str]) -> tuple[str, ...]:
    return tuple(
        location if location == DEMO or is_remote(location) else local_path(location)
        for location in locations
    )


def local_path(location: str) -> str:
    if location.startswith("file://"):
        location = unquote(location.removeprefix("file://"))
    return os.path.abspath(os.path.expanduser(location))


def expand(location: str) -> list[str]:
    """Resolve brace ranges and local globs. What a range names is kept even if it is missing."""
    if is_remote(location):
        return _expand_braces(location)
    path = local_path(location)
    if os.path.exists(path):
        return [path]
    # Brackets and braces in the name of a folder that exists are not a pattern.
    folder = path
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    paths = []
    for pattern in _expand_braces(os.path.relpath(path, folder)):
        literal = os.path.join(folder, pattern)
        is_glob = not os.path.exists(literal) and re.search(r"[*?\[]", pattern)
        matches = glob.glob(pattern, root_dir=folder, recursive=True) if is_glob else []
        paths += [os.path.join(folder, match) for match in sorted(matches, key=natural_order)] or [literal]
    return paths


def natural_order(name: str) -> tuple[list[str | int], str]:
    """Sorts 2.tar before 10.tar, so that a folder, a glob and a brace range give one order."""
    runs = re.split(r"([0-9]{1,18})", name)
    return [int(run) if number % 2 else run for number, run in enumerate(runs)], name


def _expand_braces(pattern: str) -> list[str]:
    for first, last in re.findall(r"\{(\d+)\.\.(\d+)", pattern):
        if abs(int(last) - int(first)) > MAX_EXPANSION:
            raise _too_many(pattern)
    try:
        names = list(itertools.islice(braceexpand(pattern, escape=False), MAX_EXPANSION + 1))
    except ValueError:  # the braces are not balanced
        return [pattern]
    if len(names) > MAX_EXPANSION:
        raise _too_many(pattern)
    return names


def _too_many(pattern: str) -> DataError:
    return DataError(f"{redact(pattern)} names more than {MAX_EXPANSION:,} files. Check its brace range.")
