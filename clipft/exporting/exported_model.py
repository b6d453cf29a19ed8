"""The model that is being exported."""

from dataclasses import dataclass

from clipft.checkpoint.state import RunState
from clipft.models.source import ModelSource
from clipft.models.stored import StoredModel
from clipft.util.tensorfile import Tensors


class ConversionError(Exception):
    """A format cannot express this model. The message says why."""


@dataclass(frozen=True)
class ExportedModel:
    stored: StoredModel
    alpha: float
    state: RunState | None  # None for a base model
    towers: tuple[str, ...]  # both, or only `image`

    @property
    def source(self) -> ModelSource:
        return self.stored.source

    @property
    def backend(self) -> str:
        return self.source.config.backend

    def weights(self) -> Tensors:
        """The weights with LoRA merged and `alpha` applied. Each is read only when it is written."""
        return self.stored.table.with_aliases(self.stored.weights(self.alpha))
