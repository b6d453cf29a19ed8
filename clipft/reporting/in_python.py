"""Messages are written for a shell. For a caller in Python, the commands in them become calls."""

import contextlib
import re
import shlex
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

_FUNCTIONS = {"eval": "evaluate"} | {name: name for name in ("fit", "train", "resume", "audit", "export")}
# In backticks, or after a colon up to the end of the line or to a remark in brackets.
_COMMAND = re.compile(r"`clipft (\w+)([^`\n]*)`|(?<=: )clipft (\w+)( .*?)?(?=$|   \()", re.MULTILINE)
_is_called = ContextVar("is_called", default=False)


@contextlib.contextmanager
def called_from_python() -> Iterator[None]:
    token = _is_called.set(True)
    try:
        yield
    finally:
        _is_called.reset(token)


def notebook() -> Any:
    """IPython's shell, if this is the kernel of Jupyter, Colab or the like."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return shell if hasattr(shell, "kernel") else None


def worded(text: str) -> str:
    return _COMMAND.sub(_as_call, text) if _is_called.get() else text


def _as_call(match: re.Match[str]) -> str:
    name, rest = match[1] or match[3], match[2] or match[4] or ""
    quote, shell = "`" if match[1] else "", "!" if notebook() else ""
    if name not in _FUNCTIONS:
        return f"{quote}{shell}clipft {name}{rest}{quote}"
    try:
        words = shlex.split(rest)
    except ValueError:
        words = rest.split()
    pairs = [word.removeprefix("--").partition("=") for word in words]
    keywords = {
        key.replace("-", "_"): value for key, _, value in pairs if key in ("ckpt", "out", "config-dir")
    }
    overrides = [repr("".join(pair)) for pair in pairs if pair[0].replace("-", "_") not in keywords]
    arguments = ", ".join([*overrides, *(f"{key}={value!r}" for key, value in keywords.items())])
    return f"{quote}clipft.{_FUNCTIONS[name]}({arguments}){quote}"
