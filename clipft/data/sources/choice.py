"""The one rule for ambiguous data: one sensible reading is taken and shown, and several are refused."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from clipft.config.recipes import as_typed
from clipft.config.schema import DataConfig
from clipft.data.sources.layout import Fields
from clipft.errors import AmbiguousData, DataError

_MOST_OFFERED = 8


class Role(NamedTuple):
    """What a location is for, by the key that names it."""

    key: str
    is_training: bool

    @property
    def split_key(self) -> str:
        return "data.split" if self.is_training else "data.val_split"

    def naming(self, location: str, kind: str) -> dict[str, Any]:
        return ({"data": kind} if self.key == "data.train" else {}) | {self.key: location}


TRAINING, VALIDATION = Role("data.train", True), Role("data.val", False)


class Reading(NamedTuple):
    value: Any
    meaning: str
    overrides: dict[str, Any]  # that choose it


@dataclass(frozen=True)
class Context:
    """What every detector is given."""

    data: DataConfig
    role: Role

    @property
    def splits(self) -> tuple[str, ...]:
        return self.data.split if self.role.is_training else self.data.val_split

    def stated(self, of_members: bool = False) -> Fields:
        return Fields.stated(self.data, of_members)

    def ask(self, what: str, readings: Sequence[Reading], where: str) -> None:
        """Stop if the first reading has rivals."""
        if len(readings) > 1:
            self.doubt(ambiguity(what, readings, where))

    def doubt(self, error: DataError) -> None:
        """Stop, though there is a reading to go on with. `migration.py` goes on, for a run that has begun."""
        raise error


def choose(what: str, readings: Sequence[Reading], where: str) -> Any:
    """The value of the only reading."""
    if len(readings) > 1:
        raise ambiguity(what, readings, where)
    return readings[0].value


def ambiguity(what: str, readings: Sequence[Reading], where: str) -> AmbiguousData:
    offered = [
        (each.meaning, [f"{key}={as_typed(key, value)}" for key, value in each.overrides.items()])
        for each in readings[:_MOST_OFFERED]
    ]
    meanings = " or ".join(meaning for meaning, _ in offered)
    if len(readings) > len(offered):
        meanings += f", or one of {len(readings) - len(offered):,} more"
    return AmbiguousData(f"In {where}, the {what} could be {meanings}.", offered)
