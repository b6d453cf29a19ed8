"""The model that is being exported."""

from dataclasses import dataclass

from clipft.checkpoint.state import RunState
from clipft.models.source import ModelSource
from clipft.models.stored import StoredModel
from clipft.util.tensorfile import Tensors


class Unconvertible(Exception):
    """Says what about the model a format cannot express."""


@dataclass(frozen=True)
class Subject:
    stored: StoredModel
    alpha: float
    state: RunState | None  # None for a base model

    @property
    def source(self) -> ModelSource:
        return self.stored.source

    @property
    def backend(self) -> str:
        return self.source.config.backend

    def weights(self) -> Tensors:
        """Blended and merged, and read only as they are written."""
        return self.stored.table.with_aliases(self.stored.weights(self.alpha))
