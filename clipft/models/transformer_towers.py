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
from clipft.models.towers import Pixels, Tower
from clipft.util.devices import to_device

# A block saves about 16 × width activations for each token. Only attention's 4 × width are padded.
_PADDED_SHARE = 0.25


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

    def lengths(self, inputs: Any) -> np.ndarray:
        raise NotImplementedError

    def embed(self, inputs: Any, lengths: np.ndarray, seeds: np.ndarray | None) -> Tensor:
        raise NotImplementedError

    def __call__(self, inputs: Any, seeds: np.ndarray | None = None) -> Tensor:
        lengths = self.lengths(inputs)
        if self.cache and self._uses_cache():
            at_once = 1 if self.causal else group_size(lengths[0])  # packed captions have no one shape
            x = self.cache.rows(inputs, self._frozen_rows, self.device, at_once)
            if self.deferred:
                self.deferred.drop_if_idle()
        else:
            x = self._frozen_part(inputs, lengths, seeds)
        x = self._run_blocks(x, lengths, self._frozen_blocks, len(self.layers.blocks))
        return self.head(x if self.pool else x.reshape(len(inputs), -1, x.shape[-1]))

    @property
    def _frozen_blocks(self) -> int:
        return min(max(self.frozen_depth - 1, 0), len(self.layers.blocks))

    @property
    def deferrable(self) -> list[str]:
        below = min(self.frozen_depth, self.layers.norm)
        return [name for name, depth in self.layers.depths.items() if depth < below]

    @property
    def is_deterministic(self) -> bool:
        return True

    @property
    def has_cacheable_part(self) -> bool:
        return self.frozen_depth > STEM + 1

    @property
    def caches_one_row(self) -> bool:
        return self._frozen_blocks == len(self.layers.blocks) and self.pool is not None

    def _frozen_part(self, inputs: Any, lengths: np.ndarray, seeds: np.ndarray | None) -> Tensor:
        """The stem, even if it trains, and the frozen blocks."""
        with self._frozen_weights():
            return self._run_blocks(self.embed(inputs, lengths, seeds), lengths, 0, self._frozen_blocks)

    def _frozen_weights(self) -> contextlib.AbstractContextManager[None]:
        return self.deferred.loaded() if self.deferred else contextlib.nullcontext()

    def _frozen_rows(self, inputs: Any) -> Sequence[Tensor]:
        lengths = self.lengths(inputs)
        x = self._frozen_part(inputs, lengths, None)
        return x.split(1 if len(x) == len(inputs) else lengths.tolist())

    def _run_blocks(self, x: Tensor, lengths: np.ndarray, start: int, stop: int) -> Tensor:
        if start == stop:
            return x
        layout = TokenLayout.of(lengths, self.causal, self.pool, self.device)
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
        kept = max(1, int(self.patches * (1 - self.patch_dropout))) if self.training else self.patches
        return np.full(len(inputs), self.prefix + kept)

    def embed(self, inputs: Any, lengths: np.ndarray, seeds: np.ndarray | None) -> Tensor:
        x = self.stem(self.pixels(inputs, self.device))
        rows = x.reshape(-1, x.shape[-1])
        if lengths[0] == x.shape[1]:
            return rows
        assert seeds is not None
        kept = [sample * x.shape[1] + self.kept_tokens(seed, lengths[0]) for sample, seed in enumerate(seeds)]
        return rows.index_select(0, to_device(np.concatenate(kept), self.device))

    def block_means(self, inputs: Any) -> Tensor:
        """The mean of each block's tokens, [n, blocks, width]. A last block may have only its pooled one."""
        lengths, means = self.lengths(inputs), []
        with self._frozen_weights():
            x = self.embed(inputs, lengths, None)
            for index in range(len(self.layers.blocks)):
                x = self._run_blocks(x, lengths, index, index + 1)
                means.append(x.unflatten(0, (len(inputs), -1)).mean(1))
        return torch.stack(means, 1)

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
        return self.find_end(inputs) + 1 if self.find_end else np.full(len(inputs), inputs.shape[1])

    def embed(self, inputs: Any, lengths: np.ndarray, seeds: np.ndarray | None) -> Tensor:
        is_token = np.arange(inputs.shape[1]) < lengths[:, None]
        positions = np.nonzero(is_token)[1]
        return self.stem(to_device(inputs[is_token], self.device), to_device(positions, self.device))

    def activation_cost(self, inputs: np.ndarray) -> float:
        lengths = self.lengths(self.distinct(inputs)[0])
        tokens = (1 - _PADDED_SHARE) * lengths.sum() + _PADDED_SHARE * lengths.max() * len(lengths)
        return float(tokens / inputs.shape[1])


def highest_token(tokens: np.ndarray) -> np.ndarray:
    """CLIP's end-of-text token has the highest id."""
    return tokens.argmax(axis=1)


def first_of(token: int) -> Callable[[np.ndarray], np.ndarray]:
    return lambda tokens: (tokens == token).argmax(axis=1)


def project(x: Tensor, projection: torch.nn.Module | Tensor | None) -> Tensor:
    if projection is None:
        return x
    return x @ projection if isinstance(projection, Tensor) else projection(x)
