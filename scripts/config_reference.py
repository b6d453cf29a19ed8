"""Write the generated parts of docs/config.md and docs/commands.md. A test fails while they are stale."""

import importlib
import itertools
import typing
from collections.abc import Iterator
from dataclasses import MISSING
from pathlib import Path

from clipft.cli import COMMANDS, parser_of
from clipft.commands.call import CKPT_HELP
from clipft.config.convert import walk
from clipft.config.schema import Config
from clipft.util.units import GIB, MIB, Bytes

DOCS = Path(__file__).resolve().parents[1] / "docs"


def shown(default: object, hint: object) -> str:
    if hint is Bytes and isinstance(default, int):
        return f"{default // MIB}MiB" if default % GIB else f"{default // GIB}GiB"
    if default is None or isinstance(default, bool):
        return {None: "null", True: "true", False: "false"}[default]
    return "[]" if default == () else str(default)


def choices(hint: object) -> list[str]:
    options = typing.get_args(hint)
    if typing.get_origin(hint) is typing.Literal:
        return list(options)
    return [choice for option in options for choice in choices(option)]


def key_lists() -> Iterator[str]:
    yield (
        "A key is shown with its default. One that has none is off, or is found from the model, the data or "
        "the machine.\nA column can also be a shard's member or a JSON field. "
        "A ✓ marks a key that a resume may change."
    )
    for group, keys in itertools.groupby(walk(Config), lambda key: key[0].rpartition(".")[0]):
        yield f"\n### {group or 'top level'}\n"
        for name, field, hint in keys:
            meaning, mark = field.metadata["doc"], " ✓" if field.metadata["resumable"] else ""
            listed = [f"`{choice}`" for choice in choices(hint)]
            if not all(choice in meaning for choice in listed):
                others = {int: ["a number"], bool: ["`true`", "`false`"]}
                *first, last = [
                    word for kind in typing.get_args(hint) for word in others.get(kind, ())
                ] + listed
                meaning += f" Takes {', '.join(first)} or {last}."
            default = "" if field.default in (None, ()) else f"={shown(field.default, hint)}"
            yield f"- `{name}{default}`{mark}: {meaning}"


def command_sections() -> Iterator[str]:
    yield "An argument that has a default is shown with it."
    for name, summary in COMMANDS.items():
        yield f"\n### {name}\n\n{summary}"
        if arguments := list(arguments_of(name)):
            yield "\n" + "\n".join(f"- {argument}" for argument in arguments)


def arguments_of(name: str) -> Iterator[str]:
    command = importlib.import_module(f"clipft.commands.{name}")
    if hasattr(command, "WORDS"):
        yield "`{} …`: The {}.".format(*command.WORDS)
    for argument, field, hint in walk(command.Arguments) if hasattr(command, "Arguments") else ():
        meaning = field.metadata["doc"]
        if meaning == CKPT_HELP:
            yield f"`{argument}`: [The model](#which-model-a-command-uses)."
        elif field.default is MISSING:
            yield f"`{argument}` (required): {meaning}"
        elif field.default in (None, ()):
            yield f"`{argument}`: {meaning}"
        else:
            yield f"`{argument}={shown(field.default, hint)}`: {meaning}"
    for flag in parser_of(name, command)._actions:
        if flag.dest == "json":
            yield "`--json`"
        elif flag.dest not in ("help", "words", "config_dir"):
            typed = " ".join([flag.option_strings[0], *(flag.choices or ())])
            yield f"`{typed}`: {str(flag.help).capitalize()}."


def pages() -> dict[Path, str]:
    """Each page keeps what stands above its heading."""
    generated = {
        DOCS / "config.md": ("## Keys\n", key_lists()),
        DOCS / "commands.md": ("## Arguments\n", command_sections()),
    }
    return {
        path: "\n".join([path.read_text("utf-8").partition(heading)[0] + heading, *lines]) + "\n"
        for path, (heading, lines) in generated.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
