"""Terminal output. Control characters in captions and file names are escaped before printing."""

import contextlib
import errno
import html
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TextIO

from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Table
from rich.text import Text

from clipft.reporting.in_python import notebook, worded

PLAIN_LINE_SECONDS = 10.0
_REDRAW_SECONDS = 0.5

# Control characters, text-direction overrides, and the surrogates of undecodable file names.
_UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_live: list[Console] = []
_is_quiet = ContextVar("is_quiet", default=False)


def escape(text: object) -> str:
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def escape_html(text: object) -> str:
    return html.escape(escape(text))


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Drops what is said and warned of, for work that will be repeated aloud."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def say(text: str) -> None:
    if is_first_rank() and not _is_quiet.get():
        _print(text, "", stderr=False)


def warn(text: str) -> None:
    if is_first_rank() and not _is_quiet.get():
        _print(f"Warning: {text}", "yellow", stderr=True)


def fail(text: str) -> None:
    _print(text, "red", stderr=True)


@contextlib.contextmanager
def without_logged_warnings() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    grid = Table(
        title=Text(escape(title), "bold"), title_justify="left", box=box.SIMPLE_HEAD, min_width=len(title)
    )
    for name in header:
        grid.add_column(Text(escape(name)), overflow="fold")
    for row in rows:
        grid.add_row(*(Text(escape(cell)) for cell in row))
    if is_first_rank():
        _console(stderr=False).print(grid)


@contextlib.contextmanager
def progress(description: str, total: int | None, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields `advance(n=1, detail="")`. Shows a bar in a terminal or a notebook, and else some lines."""
    if not is_first_rank() or _live:
        yield lambda n=1, detail="": None
    elif sys.stdout.isatty():
        with _bar(escape(description), total, done) as advance:
            yield advance
    elif notebook():
        with contextlib.closing(_NotebookBar(description, total, done)) as bar:
            yield bar
    else:
        yield _PlainLines(description, total, done)


@contextlib.contextmanager
def _bar(description: str, total: int | None, done: int) -> Iterator[Callable[..., None]]:
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(bar_width=None),
        bars.MofNCompleteColumn(),
        bars.TextColumn("{task.fields[detail]}", markup=False),
    )
    _live.append(_console(stderr=False))
    try:
        with bars.Progress(*columns, console=_live[0], refresh_per_second=2) as display:
            task = display.add_task(description, total=total, completed=done, detail="")
            yield lambda n=1, detail="": display.update(task, advance=n, detail=escape(detail))
    finally:
        _live.clear()


class Output:
    """A stream whose failure stops nothing: a run must still save after its terminal or its `tee` is gone."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.error: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        self._attempt(self.stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self.stream.flush)

    def _attempt(self, operation: Callable[..., object], *arguments: str) -> None:
        try:
            operation(*arguments)
        except OSError as error:
            self.error = self.error or error
            if error.errno != errno.ENOSPC:  # a full disk may have room again
                self.give_up()

    def give_up(self) -> None:
        """Python would otherwise try the buffer again as it exits, and end with a traceback."""
        with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), self.stream.fileno())


class _PlainLines:
    def __init__(self, description: str, total: int | None, done: int) -> None:
        self.description, self.total, self.done = description, total, done
        self.last_line: float | None = None

    def __call__(self, n: int = 1, detail: str = "") -> None:
        self.done += n
        now = time.monotonic()
        if self.last_line is None and not detail:
            self.last_line = now  # short jobs with nothing to report stay silent
        due = self.last_line is None or now - self.last_line >= PLAIN_LINE_SECONDS
        if due or (detail and self.done == self.total):
            self.last_line = now
            count = f"{self.done}/{self.total}" if self.total else str(self.done)
            say(f"{self.description} {count}  {detail}".rstrip())


class _NotebookBar:
    """Plain HTML, which needs no widgets. Like the lines, it stays away from short and silent jobs."""

    def __init__(self, description: str, total: int | None, done: int) -> None:
        self.description, self.total, self.done, self.detail = description, total, done, ""
        self.due = time.monotonic() + 2 * _REDRAW_SECONDS
        self.handle: Any = None

    def __call__(self, n: int = 1, detail: str = "") -> None:
        self.done, self.detail = self.done + n, detail or self.detail
        if time.monotonic() >= self.due or (detail and not self.handle):
            self._draw()

    def close(self) -> None:
        if self.handle:
            self._draw()

    def _draw(self) -> None:
        from IPython.display import DisplayHandle

        bar = f'<progress value="{self.done}" max="{self.total}"></progress>' if self.total else ""
        count = f"{self.done:,}/{self.total:,}" if self.total else f"{self.done:,}"
        page = {"text/html": f"{escape_html(self.description)} {bar} {count} {escape_html(self.detail)}"}
        page["text/plain"] = escape(f"{self.description} {count}  {self.detail}")
        show = self.handle.update if self.handle else (handle := DisplayHandle()).display
        show(page, raw=True)
        self.handle, self.due = self.handle or handle, time.monotonic() + _REDRAW_SECONDS


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _console(stderr: bool) -> Console:
    if _live:
        return _live[0]
    stream: Any = Output(sys.stderr if stderr else sys.stdout)
    return Console(file=stream, highlight=False, force_jupyter=False, width=None if stream.isatty() else 120)


def _print(text: str, style: str, stderr: bool) -> None:
    console = _console(stderr)
    printable = escape(worded(text)).encode(console.encoding, "backslashreplace").decode(console.encoding)
    console.print(Text(printable, style), soft_wrap=True)
