"""How a config key is declared: default, meaning, range, and whether a resume may change it."""

from dataclasses import MISSING, field
from typing import Any

REQUIRED: Any = MISSING

Bounds = tuple[tuple[str, float], ...]  # under pydantic's names, like ("ge", 1)


def key(
    default: Any,
    doc: str,
    *,
    resumable: bool = False,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
) -> Any:
    limits = {"ge": at_least, "gt": above, "le": at_most, "lt": below}
    bounds = tuple((name, bound) for name, bound in limits.items() if bound is not None)
    return field(default=default, metadata={"doc": doc, "resumable": resumable, "bounds": bounds})
