"""A model's weights as they lie in files: the base model's, with a checkpoint's on top."""

from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from clipft.errors import ConfigError
from clipft.models import lora
from clipft.models.encoder import Encoder
from clipft.models.precision import Precision
from clipft.models.source import ModelSource
from clipft.models.tuning import freeze_everything
from clipft.models.weights import WeightTable, digest_of_weights
from clipft.util.tensorfile import LazyTensor, Tensors


@dataclass
class StoredModel:
    """Nothing is read until a tensor is asked for. `frozen_digest` is of what `tuned` leaves out."""

    source: ModelSource
    tuned: Tensors | None = None
    frozen_digest: str | None = None
    lora_scale: float = 1.0

    @cached_property
    def table(self) -> WeightTable:
        return WeightTable(self.source.skeleton())

    def base(self) -> dict[str, LazyTensor]:
        return self.table.select(self.source.base_weights(), self.source.config.name or "the base model")

    def unmerged(self) -> dict[str, LazyTensor]:
        """Every weight, with LoRA's adapters beside them. The base is opened only if something is missing."""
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
        """Plain weights in fp32: `alpha` of the fine-tune, and the rest of the base (WiSE-FT)."""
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

    def encoder(
        self, device: torch.device, precision: Precision | None = None, alpha: float = 1.0
    ) -> Encoder:
        """Loaded, frozen and in evaluation mode."""
        encoder = self.source.wrap(self.source.skeleton())
        freeze_everything(encoder)
        encoder.run_on(device, precision or Precision())
        encoder.load(self.weights(alpha), lambda _, value: value.to(device))
        return encoder.train(False)


def _blend(base: LazyTensor, tuned: LazyTensor, alpha: float) -> Tensor:
    return torch.lerp(base.read(), tuned.read(), alpha)
