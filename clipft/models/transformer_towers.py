"""Plain transformer towers, which clipft runs itself as stem, blocks and head.

That lets it skip padding, compute only the pooled token in the last block, and cache frozen blocks. The
results equal the library's.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from clipft.models.blocks import Block, Pool, TensorFn, TokenLayout
from clipft.models.feature_cache import group_size
from clipft.models.layers import STEM, Layers
from clipft.models.towers import Pixels, TextShape, Tower, TowerInputs
from clipft.util.transfer import on_device


class TransformerTower(Tower):
    """`head` receives the pooled token, [n, width]. If `pool` is None, it receives [n, tokens, width]."""

    causal = False

    def __init__(
        self, layers: Layers, device: torch.device, blocks: Sequence[Block], pool: Pool, head: TensorFn
    ) -> None:
        for module, block in zip(layers.blocks, blocks, strict=True):
            module.forward = block
        super().__init__(layers, device, head)
        self.pool, self.head = pool, head

    def embed(self, inputs: TowerInputs) -> Tensor:
        raise NotImplementedError

    def prepare_cached(self, inputs: Any) -> TowerInputs:
        prepared = super().prepare_cached(inputs)
        return prepared if self.caches_one_row else prepared._replace(layout=self._layout(inputs))

    def __call__(self, inputs: TowerInputs) -> Tensor:
        x = inputs.data.flatten(0, -2) if inputs.is_features else self._frozen_part(inputs)
        x = self._run_blocks(x, inputs.layout, self._frozen_blocks, len(self.layers.blocks))
        if self.pool:
            return self.head(x)
        assert inputs.layout
        return self.head(x.reshape(inputs.layout.samples, -1, x.shape[-1]))

    @property
    def _frozen_blocks(self) -> int:
        return min(max(self.frozen_depth - 1, 0), len(self.layers.blocks))

    @property
    def deferrable(self) -> list[str]:
        below = min(self.frozen_depth, self.layers.norm)
        return [name for name, depth in self.layers.depths.items() if depth < below]

    def is_deterministic(self, training: bool) -> bool:
        return True

    @property
    def has_cacheable_part(self) -> bool:
        return self.frozen_depth > STEM + 1

    @property
    def caches_one_row(self) -> bool:
        return self._frozen_blocks == len(self.layers.blocks) and self.pool is not None

    def _layout(self, inputs: Any) -> TokenLayout:
        return TokenLayout.of(self.lengths(inputs), self.causal, self.pool, self.device)

    def _frozen_part(self, inputs: TowerInputs) -> Tensor:
        """The stem, even if it trains, and the frozen blocks."""
        with self.deferred.loaded() if self.deferred else contextlib.nullcontext():
            return self._run_blocks(self.embed(inputs), inputs.layout, 0, self._frozen_blocks)

    def _frozen_rows(self, inputs: Any) -> Sequence[Tensor]:
        x = self._frozen_part(on_device(self.prepare(inputs, training=False), self.device))
        return x.split(1 if len(x) == len(inputs) else self.lengths(inputs).tolist())

    def _at_once(self, inputs: Any) -> int:
        return 1 if self.causal else group_size(self.lengths(inputs)[0])  # packed captions have no one shape

    def _run_blocks(self, x: Tensor, layout: TokenLayout | None, start: int, stop: int) -> Tensor:
        for index in range(start, stop):
            is_last = index == len(self.layers.blocks) - 1
            x = self.layers.blocks[index](x, layout, is_last and self.pool is not None)
        return x


class VisionTower(TransformerTower):
    drops_patches = True

    def __init__(
        self,
        layers: Layers,
        device: torch.device,
        blocks: Sequence[Block],
        *,
        pixels: Pixels,
        stem: TensorFn,
        patches: int,
        class_token: bool,
        head: TensorFn,
        patch_dropout: float,
    ) -> None:
        super().__init__(layers, device, blocks, "first" if class_token else None, head)
        self.pixels, self.stem, self.patches, self.prefix = pixels, stem, patches, int(class_token)
        self.patch_dropout = patch_dropout

    def lengths(self, inputs: Any) -> np.ndarray:
        return np.full(len(inputs), self.prefix + self.patches)

    def prepare(
        self, inputs: Any, training: bool, seeds: np.ndarray | None = None, shape: TextShape | None = None
    ) -> TowerInputs:
        whole, kept = (
            self.prefix + self.patches,
            self.prefix + max(1, int(self.patches * (1 - self.patch_dropout))),
        )
        if kept == whole or self.is_frozen or not training:
            return TowerInputs(inputs, layout=self._layout(inputs))
        assert seeds is not None
        rows = [sample * whole + self.kept_tokens(seed, kept) for sample, seed in enumerate(seeds)]
        layout = TokenLayout.of(np.full(len(inputs), kept), False, self.pool, self.device)
        return TowerInputs(inputs, layout=layout, places=np.concatenate(rows))

    def embed(self, inputs: TowerInputs) -> Tensor:
        x = self.stem(self.pixels(inputs.data, self.device))
        rows = x.reshape(-1, x.shape[-1])
        return rows if inputs.places is None else rows.index_select(0, inputs.places)

    def kept_tokens(self, seed: int, count: int) -> np.ndarray:
        """Each sample draws from its own seed, so chunks and ranks do not change what is dropped."""
        draws = np.random.PCG64(int(seed)).random_raw(self.patches)
        return np.concatenate([np.arange(self.prefix), self.prefix + draws.argsort()[: count - self.prefix]])


class TextTower(TransformerTower):
    """In a causal tower, `find_end` gives each caption's pooled position. Later tokens are skipped."""

    def __init__(
        self,
        layers: Layers,
        device: torch.device,
        blocks: Sequence[Block],
        *,
        stem: Callable[[Tensor, Tensor], Tensor],
        find_end: Callable[[np.ndarray], np.ndarray] | None,
        head: TensorFn,
    ) -> None:
        super().__init__(layers, device, blocks, "last", head)
        self.stem, self.find_end, self.causal = stem, find_end, find_end is not None

    def lengths(self, inputs: Any) -> np.ndarray:
        return self.find_end(inputs) + 1 if self.find_end else super().lengths(inputs)

    def prepare(
        self, inputs: Any, training: bool, seeds: np.ndarray | None = None, shape: TextShape | None = None
    ) -> TowerInputs:
        """A `shape` is filled up with captions of one token, and then with tokens after each one's end."""
        tokens = super().prepare(inputs, training, shape=shape).data
        spans = lengths = self.lengths(tokens)
        if shape and self.causal:
            lengths[len(inputs) :] = 1
            added = np.minimum(np.cumsum(shape.longest - lengths), shape.tokens - lengths.sum())
            spans = lengths + np.diff(added, prepend=0)
            layout = TokenLayout.ragged(lengths, spans, shape.longest, self.device)
        else:
            layout = self._layout(tokens)
        is_token = np.arange(tokens.shape[1]) < spans[:, None]
        return TowerInputs(tokens[is_token], layout=layout, places=np.nonzero(is_token)[1])

    def embed(self, inputs: TowerInputs) -> Tensor:
        return self.stem(inputs.data, inputs.places)

    def activation_cost(self, inputs: np.ndarray) -> float:
        return self.shape_of(self.distinct(inputs, training=True)[0]).load(inputs.shape[1])


def highest_token(tokens: np.ndarray) -> np.ndarray:
    """CLIP's end-of-text token has the highest id."""
    return tokens.argmax(axis=1)


def first_of(token: int) -> Callable[[np.ndarray], np.ndarray]:
    return lambda tokens: (tokens == token).argmax(axis=1)


def project(x: Tensor, projection: torch.nn.Module | Tensor | None) -> Tensor:
    if projection is None:
        return x
    return x @ projection if isinstance(projection, Tensor) else projection(x)
