"""What every detector is given."""

from collections.abc import Sequence
from dataclasses import dataclass

from clipft.config.schema import DataConfig
from clipft.data.choice import Reading, Role, choose


@dataclass(frozen=True)
class Context:
    data: DataConfig
    role: Role
    asks: bool = True  # false where an earlier release began the run, and took each doubt's first reading
    is_first_release: bool = False  # see `migration.py`

    def ask(self, what: str, readings: Sequence[Reading], where: str) -> None:
        """Stop if the first reading has rivals."""
        if self.asks:
            choose(what, readings, where)
