"""A model's weights on disk: the base model's, overlaid with a checkpoint's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from clipft.errors import ConfigError
from clipft.models import lora
from clipft.models.encoder import Encoder, EncoderSettings
from clipft.models.precision import Precision
from clipft.models.source import ModelSource
from clipft.models.tuning import freeze_everything
from clipft.models.weights import WeightTable, digest_of_weights
from clipft.util.tensorfile import LazyTensor, Tensors


@dataclass
class StoredModel:
    """Reads each tensor only when it is needed.

    `tuned` holds the checkpoint's tensors. `frozen_digest` is the hash of the base weights that it leaves
    out.
    """

    source: ModelSource
    read_base: Callable[[], Tensors]
    tuned: Tensors | None = None
    frozen_digest: str | None = None
    lora_scale: float = 1.0
    blend: float = 1.0  # `train.blend`, which every `alpha` multiplies

    @property
    def table(self) -> WeightTable:
        return self.source.table

    def base(self) -> dict[str, LazyTensor]:
        return self.table.select(self.read_base(), self.source.config.name or "the base model")

    def unmerged(self) -> dict[str, LazyTensor]:
        """All weights, with LoRA adapters still separate. Opens the base only if the checkpoint needs it."""
        if self.tuned is None:
            return self.base()
        missing = [name for name, tensor in self.table.items() if tensor.is_meta and name not in self.tuned]
        base = self.base() if missing else {}
        if missing and digest_of_weights(base, missing) != self.frozen_digest:
            raise ConfigError(
                f"This checkpoint holds only what trained, and the weights of {self.source.config.name} are "
                "no longer the ones that it was trained on.\n"
                "Name the original file with model.pretrained=FILE."
            )
        return base | dict(self.tuned)

    def weights(self, alpha: float = 1.0) -> dict[str, LazyTensor]:
        """fp32 weights with LoRA merged: `alpha` × the fine-tune + (1 - `alpha`) × the base (WiSE-FT)."""
        alpha *= self.blend
        if alpha == 0:
            return self.base()
        tuned = self.table.select(lora.merged(self.unmerged(), self.lora_scale), "the checkpoint")
        if alpha == 1:
            return tuned
        base = self.base()
        return {
            name: LazyTensor(lazy.shape, lazy.dtype, partial(_blend, base[name], lazy, alpha))
            if lazy.dtype.is_floating_point and name in base
            else lazy
            for name, lazy in tuned.items()
        }

    def write(self, folder: Path) -> None:
        """In the library's own format."""
        self.source.write_model(folder, self.table.with_aliases(self.weights()))

    def encoder(
        self,
        device: torch.device,
        precision: Precision | None = None,
        alpha: float = 1.0,
        defers: bool = False,
    ) -> Encoder:
        """Frozen and in evaluation mode. If it `defers`, a tower that is never used is not loaded."""
        encoder = self.source.wrap(self.source.skeleton(), EncoderSettings(device, precision or Precision()))
        freeze_everything(encoder)
        weights = self.weights(alpha)
        for tower in encoder.towers.values() if defers else ():
            encoder.defer(tower, weights)
        encoder.load(weights, lambda _, value: value.to(device))
        return encoder.train(False)


def _blend(base: LazyTensor, tuned: LazyTensor, alpha: float) -> Tensor:
    return torch.lerp(base.read(), tuned.read(), alpha)
