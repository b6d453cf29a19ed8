"""A tower: `prepare` works on the host, and a call on the device. This one calls the library's forward."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from clipft.models.blocks import TokenLayout
from clipft.models.feature_cache import FeatureCache
from clipft.models.layers import Layers
from clipft.models.weights import DeferredWeights
from clipft.reporting import console
from clipft.util.devices import is_capturing, is_gpu, to_device
from clipft.util.preprocessing import Crops, ImageSpec, LazyImages
from clipft.util.transfer import Rows

Images = np.ndarray | Tensor | LazyImages | Rows  # uint8; a tensor is pinned, or on the device

# All blocks share one function, which needs a graph for each mix of tower, pooling, padding and grad mode.
_MAX_GRAPHS = 128
# A block saves about 16 × width activations for each token. Only attention's 4 × width are padded.
_PADDED_SHARE = 0.25


class TowerInputs(NamedTuple):
    """Arrays as `prepare` makes them, and tensors as a tower takes them."""

    data: Any  # pixels or token ids, or else the output of the frozen layers
    is_features: bool = False
    layout: TokenLayout | None = None
    places: Any = None  # each token's position, or the rows that patch dropout keeps


class TextShape(NamedTuple):
    """What decides the sizes of a text tower's tensors."""

    captions: int
    longest: int
    tokens: int

    def load(self, context_length: int) -> float:
        """The activation memory that it needs, counted in captions of full length."""
        tokens = (1 - _PADDED_SHARE) * self.tokens + _PADDED_SHARE * self.longest * self.captions
        return tokens / context_length


def cropped(canvases: Tensor, crops: Crops) -> Tensor:
    """From [n, any, any, 3] to [n, height, width, 3]. `affine_grid` would place the pixels in TF32."""
    down, across = ((2 * torch.arange(n, device=canvases.device) + 1) / n - 1 for n in crops.size)
    grid = torch.stack(torch.meshgrid(across, down, indexing="xy"), dim=-1)
    grid = torch.addcmul(crops.boxes[:, None, None, 0], crops.boxes[:, None, None, 1], grid)
    pixels = canvases.permute(0, 3, 1, 2).float()
    cut = F.grid_sample(pixels, grid, crops.interpolation, padding_mode="border", align_corners=False)
    return cut.clamp_(0, 255).permute(0, 2, 3, 1)


class Pixels:
    """[n, height, width, 3] from 0 to 255, to normalised [n, 3, height, width] on the device."""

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
            images = to_device(images, device)
            low, high = images[:, -spec.size[1]].flatten(1)[:, :4].long().view(-1, 2, 2).unbind(-1)
            grids = low + 256 * high
            used = grids.prod(1, keepdim=True)
            grids = grids.masked_fill((used < 1) | (used > spec.patches), math.isqrt(spec.patches))  # made up
            is_used = torch.arange(spec.patches, device=device) < grids.prod(1, keepdim=True)
            pixels = normalise(images, device).permute(0, 2, 3, 1).reshape(len(grids), spec.patches + 1, -1)
            return cls(pixels[:, :-1] * is_used.unsqueeze(-1), is_used, grids)

        return make


class BlockForward:
    """Replaces a block's `forward`, so that checkpointing and compiling need no support from the library."""

    def __init__(self, forward: Callable[..., Any], device: torch.device) -> None:
        self.forward = self.eager = forward
        self.device, self.recompute = device, False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.recompute and torch.is_grad_enabled():
            may_draw = not is_capturing(self.device)
            return checkpoint(self.forward, *args, use_reentrant=False, preserve_rng_state=may_draw, **kwargs)
        return self.forward(*args, **kwargs)


class Tower:
    drops_patches = False

    def __init__(
        self,
        layers: Layers,
        device: torch.device,
        encode: Callable[[Any], Tensor],
        convert: Callable[[Any, torch.device], Any] = to_device,
    ) -> None:
        self.layers, self.device, self.encode, self.convert = layers, device, encode, convert
        self.training = False
        self.frozen_depth = 0  # everything below this depth is frozen
        self.cache: FeatureCache | None = None
        self.cache_in_training = False
        self.deferred: DeferredWeights | None = None
        self.forwards = [BlockForward(block.forward, device) for block in layers.blocks]
        for block, forward in zip(layers.blocks, self.forwards, strict=True):
            block.forward = forward

    def prepare(
        self, inputs: Any, training: bool, seeds: np.ndarray | None = None, shape: TextShape | None = None
    ) -> TowerInputs:
        """For the layers' own input. It is told of `training`, since the model may be scoring meanwhile."""
        return TowerInputs(np.resize(inputs, (shape.captions, inputs.shape[1])) if shape else inputs)

    def prepare_cached(self, inputs: Any) -> TowerInputs:
        """For the output of the frozen layers, which `inputs` are or which the cache has."""
        rows = Rows.of(inputs)
        data = rows if rows.is_features else Rows(lambda index: self.features(rows.read(index)), rows.index)
        return TowerInputs(data, is_features=True)

    def __call__(self, inputs: TowerInputs) -> Tensor:
        if inputs.is_features:
            return inputs.data.flatten(0, -2)
        return self.encode(self.convert(inputs.data, self.device))

    def uses_cache(self, training: bool) -> bool:
        return self.cache is not None and (self.cache_in_training or self.is_frozen or not training)

    def features(self, inputs: Any) -> Tensor:
        """The output of the frozen layers for inputs on the host, as [rows, width]."""
        if not self.cache:
            return torch.cat(tuple(self._frozen_rows(inputs))).float()
        rows = self.cache.rows(inputs, self._frozen_rows, self.device, self._at_once(inputs))
        if self.deferred:
            self.deferred.drop_if_idle()
        return rows

    def _frozen_rows(self, inputs: Any) -> Sequence[Tensor]:
        return self(TowerInputs(inputs)).split(1)

    def _at_once(self, inputs: Any) -> int:
        return 1

    @property
    def is_frozen(self) -> bool:
        return self.frozen_depth > self.layers.head

    def is_deterministic(self, training: bool) -> bool:
        """Whether equal inputs give equal embeddings. A library's forward may hide dropout anywhere."""
        return self.is_frozen or not training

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

    def lengths(self, inputs: Any) -> np.ndarray:
        """How many of each sample's tokens count."""
        return np.full(len(inputs), inputs.shape[1])

    def distinct(
        self, tokens: np.ndarray, training: bool, always: bool = False
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The unique captions, and each caption's index among them. The index is None if nothing is saved.

        With `always` there is an index even then, so that every batch launches the same kernels.
        """
        if not self.is_deterministic(training):
            return tokens, None
        if always:  # a step's captions are sorted, so equal ones are neighbours
            is_first = np.concatenate([[True], (tokens[1:] != tokens[:-1]).any(1)])
            return tokens[is_first], is_first.cumsum() - 1
        count = len({row.tobytes() for row in tokens})
        if is_gpu(self.device):  # round up to a few sizes, so that cuDNN reuses its attention plans
            count += -count % max(8, 1 << count.bit_length() >> 3)
        if count >= len(tokens):
            return tokens, None
        distinct, rows = np.unique(tokens, axis=0, return_inverse=True)
        return np.resize(distinct, (count, tokens.shape[1])), rows.reshape(-1)

    def shape_of(self, tokens: np.ndarray) -> TextShape:
        lengths = self.lengths(tokens)
        return TextShape(len(lengths), int(lengths.max()), int(lengths.sum()))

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

    def compile(self, shapes: str | None) -> None:
        """For `static` or `dynamic` shapes. None goes back to the blocks as they are."""
        for forward in self.forwards:
            forward.forward = self._compiled(forward.eager, shapes) if shapes else forward.eager

    def _compiled(self, eager: Callable[..., Any], shapes: str) -> Callable[..., Any]:
        # Each of the compiler's worker processes would import torch, outside any budget.
        compiled = torch.compile(eager, dynamic=shapes == "dynamic", options={"compile_threads": 1})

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
