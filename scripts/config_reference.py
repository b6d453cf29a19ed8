"""Write the key tables of docs/config.md from the schema. A test fails while the two differ."""

import itertools
import typing
from pathlib import Path

from clipft.config.convert import walk
from clipft.config.schema import Config
from clipft.util.units import GIB, Bytes

PAGE = Path(__file__).resolve().parents[1] / "docs" / "config.md"
HEADING = "## Keys\n"


def shown(default: object, hint: object) -> str:
    if hint is Bytes and isinstance(default, int):
        return f"{default // GIB}GiB"
    if default is None or isinstance(default, bool):
        return {None: "null", True: "true", False: "false"}[default]
    return "[]" if default == () else str(default)


def choices(hint: object) -> list[str]:
    options = typing.get_args(hint)
    return (
        list(options)
        if typing.get_origin(hint) is typing.Literal
        else [c for o in options for c in choices(o)]
    )


def page() -> str:
    lines = [PAGE.read_text("utf-8").partition(HEADING)[0] + HEADING]
    lines.append("A ✓ marks a key that a resume may change.")
    for group, keys in itertools.groupby(walk(Config), lambda key: key[0].rpartition(".")[0]):
        lines += [
            f"\n### {group or 'top level'}\n",
            "| key | default | resume | meaning |",
            "| --- | --- | --- | --- |",
        ]
        for name, field, hint in keys:
            listed = ", ".join(f"`{choice}`" for choice in choices(hint))
            meaning = field.metadata["doc"] + (
                f" Takes {'a number, or ' * (int in typing.get_args(hint))}{listed}." if listed else ""
            )
            lines.append(
                f"| `{name}` | `{shown(field.default, hint)}` | "
                f"{'✓' * field.metadata['resumable']} | {meaning} |"
            )
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
