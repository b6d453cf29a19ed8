"""A model's weights on disk: the base model's, overlaid with a checkpoint's."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from clipft.errors import ConfigError
from clipft.models import lora
from clipft.models.encoder import Encoder, EncoderSettings
from clipft.models.position_embeddings import is_position_table
from clipft.models.precision import Precision
from clipft.models.source import ModelSource
from clipft.models.tuning import freeze_everything
from clipft.models.weights import WeightTable, digest_of_weights, unchanging
from clipft.util.hashing import digest_of
from clipft.util.tensorfile import LazyTensor, Tensors


@dataclass
class StoredModel:
    """Reads each tensor only when it is needed.

    `tuned` holds the checkpoint's tensors. `base_digest` is the hash of the model that it began from.
    Earlier releases stored only `frozen_digest`, that of the weights which the checkpoint leaves out.
    """

    source: ModelSource
    read_base: Callable[[], Tensors]
    tuned: Tensors | None = None
    frozen_digest: str | None = None
    lora_scale: float = 1.0
    blend: float = 1.0  # `train.blend`, which every `alpha` multiplies
    base_digest: str = ""
    result: Tensors | None = None  # a finished run's `model/`, which needs no base
    _digests: dict[str, str] = field(default_factory=dict)  # of the base's tensors, as first read

    @property
    def table(self) -> WeightTable:
        return self.source.table

    @property
    def is_tuned(self) -> bool:
        return bool(self.tuned or self.result)

    def base(self) -> dict[str, LazyTensor]:
        """Of a checkpoint, only the very model that it began from."""
        base = self._unchecked_base()
        if self._is_other(base):
            raise ConfigError(
                f"The weights of {self.source.config.name} are no longer the ones that this model was "
                "trained from.\nName the original file or folder with model.pretrained=…."
            )
        return base

    def digest_of_base(self, base: Tensors | None = None) -> str:
        """It reads only what has not been read. A resized table may be rounded otherwise elsewhere."""
        names = sorted(name for name, tensor in self.table.items() if tensor.is_floating_point())
        names = [name for name in names if not (self.source.config.is_resized and is_position_table(name))]
        if unread := set(names) - self._digests.keys():
            base = base or self._unchecked_base()
            for name in unread & base.keys():
                base[name].read()
        return digest_of(*map(self._digests.get, names))

    def _unchecked_base(self) -> dict[str, LazyTensor]:
        name = self.source.config.name or "the base model"
        return unchanging(self.table.select(self.read_base(), name), self._digests)

    def _is_other(self, base: Tensors) -> bool:
        if self.base_digest:
            return self.digest_of_base(base) != self.base_digest
        # With no digest, a base is known by the frozen weights and by the blend that it gave.
        if self._left_out and digest_of_weights(base, self._left_out) != self.frozen_digest:
            return True
        if not (self.result and self.tuned and self.blend != 1):
            return False
        tuned = lora.merged({**base, **self.tuned}, self.lora_scale)
        return not all(
            torch.allclose(_blend(lazy, tuned[name], self.blend), self.result[name].read(), atol=1e-5)
            for name, lazy in base.items()
            if lazy.dtype.is_floating_point
        )

    @property
    def _left_out(self) -> list[str]:
        return [
            name
            for name, each in self.table.items()
            if self.tuned and each.is_meta and name not in self.tuned
        ]

    def unmerged(self) -> dict[str, LazyTensor]:
        """All weights, with LoRA adapters still separate. Opens the base only if the checkpoint needs it."""
        return (self.base() if self.tuned is None or self._left_out else {}) | dict(self.tuned or {})

    def weights(self, alpha: float = 1.0) -> dict[str, LazyTensor]:
        """fp32 weights with LoRA merged: `alpha` × the fine-tune + (1 - `alpha`) × the base (WiSE-FT)."""
        if self.result and alpha == 1:
            return dict(self.result)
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
        self.source.write_marks(folder, self.is_tuned)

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
