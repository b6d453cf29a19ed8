"""The failures that clipft explains itself. Each message names the cause and the fix."""

import contextlib
import difflib
import importlib
import shlex
import signal
import sys
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType


class ClipftError(Exception):
    """A failure with a known cause; the command prints it without a traceback."""

    exit_code = 1
    on_every_rank = False  # whether all ranks are raising it together, and so can still save


class ConfigError(ClipftError):
    """The config, the model or the checkpoint was refused."""

    exit_code = 2


class DataError(ClipftError):
    """The data was refused."""

    exit_code = 2


class AmbiguousData(DataError):
    """The data has several sensible readings. Each is its meaning, and the overrides that choose it."""

    def __init__(self, question: str, readings: Sequence[tuple[str, Sequence[str]]]) -> None:
        super().__init__(question, readings)
        self.question, self.readings = question, readings

    def __str__(self) -> str:
        return self.for_command([])

    def for_command(self, typed: Sequence[str]) -> str:
        lines = [f"{self.question} Choose one:"]
        for meaning, overrides in self.readings:
            replaced = {word.partition("=")[0] for word in overrides}
            kept = [word for word in typed if word.partition("=")[0] not in replaced]
            lines.append(f"For {meaning}:\n  {shlex.join([*kept, *overrides])}")
        return "\n".join(lines)


class DoesNotFitError(ClipftError):
    """The run does not fit in memory."""

    exit_code = 3


class DivergedError(ClipftError):
    """The loss or the gradient stayed non-finite."""

    exit_code = 4


class Interrupted(ClipftError):
    """A signal stopped the run, after a checkpoint."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.exit_code = 128 + signal_number

    def __str__(self) -> str:
        return f"Stopped by {signal.Signals(self.args[0]).name}."


def did_you_mean(word: str, valid: Iterable[str], cutoff: float = 0.5) -> str:
    """A sentence naming the nearest valid word, with a leading space; empty if none is near."""
    by_folded = {name.casefold(): name for name in valid}
    nearest = difflib.get_close_matches(word.casefold(), by_folded, n=1, cutoff=cutoff)
    return f" Did you mean '{by_folded[nearest[0]]}'?" if nearest else ""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or give the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"{purpose} needs the package '{error.name or module}', which is not installed.\n"
            f'Install it with: pip install "clipft[{extra}]"   (in a clone: pip install ".[{extra}]")'
        ) from error


@contextlib.contextmanager
def hidden(module: str) -> Iterator[None]:
    """In this block, imports find the module missing."""
    imported = sys.modules.pop(module, None)
    sys.modules[module] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[module]
        sys.modules.update({module: imported} if imported else {})
