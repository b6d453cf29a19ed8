"""How a config key is declared: default, meaning, range, and whether a resume may change it."""

from dataclasses import MISSING, field
from typing import Any

REQUIRED: Any = MISSING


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
    bounds = {"at least": at_least, "above": above, "at most": at_most, "below": below}
    return field(
        default=default,
        metadata={
            "doc": doc,
            "resumable": resumable,
            "bounds": {name: bound for name, bound in bounds.items() if bound is not None},
        },
    )
