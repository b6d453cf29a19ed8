"""Terminal output. Control characters in captions and file names are escaped before printing."""

import contextlib
import errno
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


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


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
    """Yields `advance(n=1, detail="", of=total)`. In a log, short jobs with no detail stay silent."""
    if not is_first_rank() or _live:
        yield lambda n=1, detail="", of=None: None
        return
    is_terminal = sys.stdout.isatty()
    is_log = not (is_terminal or notebook())
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        *([] if is_log else [bars.BarColumn(bar_width=None)]),
        bars.MofNCompleteColumn(),
        bars.TextColumn("{task.fields[detail]}", markup=False),
    )
    display = bars.Progress(*columns, console=_console(stderr=False), refresh_per_second=2)
    task = display.add_task(escape(description), total=total, completed=done, detail="")
    interval = PLAIN_LINE_SECONDS if is_log else _REDRAW_SECONDS
    due, latest, shown, cell = time.monotonic() + interval, "", None, None

    def show() -> None:
        nonlocal due, shown, cell
        display.update(task, total=total, completed=done, detail=escape(latest))
        due, shown = time.monotonic() + interval, done
        if is_log:
            say(" ".join(str(column(display.tasks[0])).strip() for column in columns).rstrip())
        elif cell:
            cell.update(display.make_tasks_table(display.tasks))
        elif not is_terminal:  # rich's own redrawing in a notebook needs ipywidgets
            from IPython.display import display as new_cell

            cell = new_cell(display.make_tasks_table(display.tasks), display_id=True)

    def advance(n: int = 1, detail: str = "", of: int | None = None) -> None:
        nonlocal done, latest, total
        done, latest, total = done + n, detail or latest, of or total
        if time.monotonic() >= due or (detail and (shown is None or done == total)):
            show()

    with contextlib.ExitStack() as stack:
        if is_terminal:
            _live.append(stack.enter_context(display).console)
            stack.callback(_live.clear)
        yield advance
        if shown != done and (is_terminal or cell):
            show()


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
