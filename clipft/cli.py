"""Choose the command, import it lazily, and turn errors into exit codes."""

import argparse
import contextlib
import errno
import importlib
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import MISSING
from types import ModuleType
from typing import Any

from clipft.commands.call import Call
from clipft.config.convert import walk
from clipft.config.schema import Config
from clipft.config.suggestions import unknown_flags
from clipft.errors import AmbiguousData, ClipftError, ConfigError, did_you_mean
from clipft.reporting import console
from clipft.util import allocator
from clipft.util.locations import is_command, redact, redact_text
from clipft.version import __version__

COMMANDS = {
    "fit": "Fine-tune a model, with the settings chosen for you.",
    "train": "Fine-tune a model, with your own settings.",
    "resume": "Continue a run from a checkpoint.",
    "plan": "Forecast a run's memory; train nothing.",
    "pack": "Write shards from a table or a folder.",
    "inspect": "Report what the data holds and what is wrong with it.",
    "audit": "Find wrong labels, copies, leaks and pictures that do not belong.",
    "eval": "Score a checkpoint or a base model.",
    "compare": "Put runs side by side.",
    "export": "Write a model for other tools.",
    "caption": "Caption images with a CoCa model.",
    "embed": "Write image or text embeddings to a file.",
    "classify": "Give each picture a label and a confidence.",
    "search": "Find the pictures that are nearest to a text or a picture.",
    "doctor": "Check the environment.",
}


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # the process is clipft's own
        allocator.collect_seldom()
    words = list(sys.argv[1:] if argv is None else argv)
    output: Any = console.Output(sys.stdout)
    errors: Any = console.Output(sys.stderr)
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        try:
            code = _exit_code(words)
        finally:
            output.flush()
            if is_full := output.error and output.error.errno == errno.ENOSPC:
                output.give_up()
                console.fail(f"Cannot write the output: {output.error.strerror}.")
            if errors.error:
                errors.give_up()
    # The result of a run is its folder, and not what it prints.
    return code or int(bool(is_full) and words[:1] not in (["train"], ["fit"], ["resume"]))


def _exit_code(words: list[str]) -> int:
    try:
        _run(words)
    except ClipftError as error:
        if console.is_first_rank() or not error.on_every_rank:
            typed = ["clipft", *map(_without_credentials, words)]
            console.fail(error.for_command(typed) if isinstance(error, AmbiguousData) else str(error))
        return error.exit_code
    except KeyboardInterrupt:
        console.fail("Interrupted.")
        return 130
    return 0


def _without_credentials(word: str) -> str:
    key, equals, value = word.partition("=")
    return redact_text(key + equals + (redact(value) if is_command(value) else value))


def _run(words: list[str]) -> None:
    name, *words = words or ["help"]
    if name in ("-h", "--help", "help", "--version"):
        print(f"clipft {__version__}" if name == "--version" else _overview())
        return
    if name not in COMMANDS:
        raise ConfigError(f"'{name}' is not a command.{did_you_mean(name, COMMANDS)} See clipft --help.")
    allocator.configure()
    command = importlib.import_module(f"clipft.commands.{name}")
    parser = parser_of(name, command)
    options, unknown = parser.parse_known_intermixed_args(words)
    call = Call(options, getattr(command, "Arguments", None), sys.stdout)
    if unknown:
        keys = [*call.own_keys, *(key for key, _, _ in walk(Config))]
        raise unknown_flags(words, unknown, keys, list(parser._option_string_actions))
    # Libraries print too, and --json promises one value on standard output.
    with contextlib.redirect_stdout(sys.stderr if call.json else sys.stdout):
        command.run(call)


def parser_of(name: str, command: ModuleType) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"clipft {name}",
        description=command.__doc__,
        epilog=_argument_help(command).replace("%", "%%"),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    shape, meaning = getattr(command, "WORDS", ("key=value", "arguments and config overrides"))
    parser.add_argument("words", nargs="*", metavar=shape, help=meaning)
    parser.add_argument("--config-dir", metavar="DIR", help="a folder of your own config groups")
    if getattr(command, "JSON", False):
        parser.add_argument("--json", action="store_true", help="print one JSON value and nothing else")
    if hasattr(command, "add_flags"):
        command.add_flags(parser)
    return parser


def _argument_help(command: ModuleType) -> str:
    lines = []
    for name, field, _ in walk(command.Arguments) if hasattr(command, "Arguments") else ():
        text = f"  {name + '=':<20}  {field.metadata['doc']}"
        if field.default not in (None, ()):
            text += " (required)" if field.default is MISSING else f" (default: {field.default})"
        lines.append(textwrap.fill(text, 100, subsequent_indent=" " * 24))
    return "arguments:\n" + "\n".join(lines) if lines else ""


def _overview() -> str:
    rows = "\n".join(f"  {name:<9} {summary}" for name, summary in COMMANDS.items())
    return (
        "usage: clipft COMMAND [key=value ...]\n\n"
        "Fine-tune CLIP-family models on your own image-caption pairs.\n\n"
        f"commands:\n{rows}\n\n"
        "Try: clipft train model=tiny data=demo\n"
        "Each command has --help."
    )
