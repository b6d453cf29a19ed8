"""A tower turns host arrays into embeddings. This base class calls the library's own forward."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from clipft.models.deferred import DeferredWeights
from clipft.models.feature_cache import FeatureCache
from clipft.models.layers import Layers
from clipft.reporting import console
from clipft.util.devices import is_gpu, to_device
from clipft.util.preprocessing import ImageSpec, LazyImages

Images = np.ndarray | Tensor | LazyImages  # uint8 on the host; a tensor is in pinned memory

# All blocks share one function, which needs a graph for each mix of tower, pooling, padding and grad mode.
_MAX_GRAPHS = 64


class Pixels:
    """uint8 [n, height, width, 3] on the host to normalised [n, 3, height, width] on the device."""

    def __init__(self, spec: ImageSpec) -> None:
        std = np.array(spec.std, np.float32)
        constants = np.stack([1 / (255 * std), -np.array(spec.mean, np.float32) / std])
        self._constants_on = functools.cache(lambda device: to_device(constants, device))

    def __call__(self, images: Images, device: torch.device) -> Tensor:
        scale, shift = self._constants_on(device)
        return to_device(images, device).float().mul_(scale).add_(shift).permute(0, 3, 1, 2)

    def for_any_layer(self, images: Images, device: torch.device) -> Tensor:
        """On a CPU, torch's backward pass through FastViT corrupts the heap in channels-last."""
        return self(images, device) if is_gpu(device) else self(images, device).contiguous()


class Patches(NamedTuple):
    """NaFlex's input, on the device."""

    pixels: Tensor  # [n, patches, pixels × 3]
    is_used: Tensor  # [n, patches]
    grids: Tensor  # [n, 2]: the rows and columns

    @classmethod
    def maker(cls, spec: ImageSpec) -> Callable[[Images, torch.device], "Patches"]:
        normalise = Pixels(spec)

        def make(images: Images, device: torch.device) -> Patches:
            images = images if isinstance(images, Tensor) else np.asarray(images)
            grids = spec.grids(images.numpy() if isinstance(images, Tensor) else images)
            is_used = to_device(np.arange(spec.patches) < grids.prod(1, keepdims=True), device)
            pixels = normalise(images, device).permute(0, 2, 3, 1).reshape(len(grids), spec.patches + 1, -1)
            return cls(pixels[:, :-1] * is_used.unsqueeze(-1), is_used, to_device(grids, device))

        return make


class CheckpointedForward:
    """Replaces a block's `forward`, so that checkpointing needs no support from the library."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self.forward = forward
        self.recompute = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(self.forward, *args, use_reentrant=False, **kwargs)
        return self.forward(*args, **kwargs)


class Tower:
    drops_patches = False

    def __init__(
        self,
        layers: Layers,
        device: torch.device,
        encode: Callable[[Any], Tensor],
        prepare: Callable[[Images, torch.device], Any] = to_device,
    ) -> None:
        self.layers, self.device, self.encode, self.prepare = layers, device, encode, prepare
        self.training = False
        self.frozen_depth = 0  # everything below this depth is frozen
        self.cache: FeatureCache | None = None
        self.cache_in_training = False
        self.deferred: DeferredWeights | None = None
        self.forwards = [CheckpointedForward(block.forward) for block in layers.blocks]
        for block, forward in zip(layers.blocks, self.forwards, strict=True):
            block.forward = forward

    def __call__(self, inputs: Images, seeds: np.ndarray | None = None) -> Tensor:
        if self._uses_cache() and self.is_frozen:
            assert self.cache is not None
            return self.cache.rows(inputs, lambda missing: self._run(missing).split(1), self.device)
        return self._run(inputs)

    def _run(self, inputs: Images) -> Tensor:
        return self.encode(self.prepare(inputs, self.device))

    def _uses_cache(self) -> bool:
        return self.cache is not None and (self.cache_in_training or not self.training)

    @property
    def is_frozen(self) -> bool:
        return self.frozen_depth > self.layers.head

    @property
    def is_deterministic(self) -> bool:
        """Whether equal inputs give equal embeddings. A library's forward may hide dropout anywhere."""
        return not self.training

    @property
    def has_cacheable_part(self) -> bool:
        return self.is_frozen

    @property
    def deferrable(self) -> list[str]:
        """The frozen weights that the tower can fetch when it needs them."""
        return []

    @property
    def caches_one_row(self) -> bool:
        """Whether the cache holds one vector for each sample, instead of one for each token."""
        return self.is_frozen

    def distinct(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """The unique captions, and each caption's index among them. The index is None if nothing is saved."""
        count = len({row.tobytes() for row in tokens})
        if is_gpu(self.device):  # round up to a few sizes, so that cuDNN reuses its attention plans
            count += -count % max(8, 1 << count.bit_length() >> 3)
        if count >= len(tokens) or not self.is_deterministic:
            return tokens, None
        distinct, rows = np.unique(tokens, axis=0, return_inverse=True)
        return np.resize(distinct, (count, tokens.shape[1])), rows.reshape(-1)

    def activation_cost(self, inputs: np.ndarray) -> float:
        """The activation memory that these inputs need, counted in full-length samples."""
        return len(inputs)

    def set_training(self, training: bool) -> None:
        # A frozen tower is a fixed function: no dropout, so its outputs can be cached.
        self.training = training and not self.is_frozen
        for module in self.layers.modules:
            module.training = self.training

    def recompute(self, count: int) -> None:
        """Turn on activation checkpointing for the lowest `count` blocks that are not frozen."""
        first = max(self.frozen_depth - 1, 0)
        for index, forward in enumerate(self.forwards):
            forward.recompute = first <= index < first + count

    def compile(self) -> None:
        for forward in self.forwards:
            forward.forward = self._compiled(forward.forward)

    def _compiled(self, eager: Callable[..., Any]) -> Callable[..., Any]:
        # Lengths change with every batch; symbolic shapes keep that to one graph a kind of block.
        compiled = torch.compile(eager, dynamic=True)

        def forward(*args: Any, **kwargs: Any) -> Any:
            nonlocal compiled
            if not self.training:  # scoring needs other graphs, and is too rare to be worth compiling
                return eager(*args, **kwargs)
            try:
                with torch._dynamo.config.patch(
                    recompile_limit=_MAX_GRAPHS, fail_on_recompile_limit_hit=True
                ):
                    return compiled(*args, **kwargs)
            except torch._dynamo.exc.FailOnRecompileLimitHit:
                console.warn(f"train.compile has made {_MAX_GRAPHS} graphs, so one block goes on uncompiled.")
                compiled = eager
                return eager(*args, **kwargs)

        return forward
