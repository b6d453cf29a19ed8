"""What opening one location gives."""

from dataclasses import dataclass, field

from clipft.data.batch import Skip
from clipft.data.storage.part import Part


@dataclass
class Found:
    parts: list[Part] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    skipped: list[Skip] = field(default_factory=list)
