"""The one interface between every back end and the rest of clipft."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clipft.models.layers import find_layers, under
from clipft.models.precision import Precision
from clipft.models.token_rows import TokenRows
from clipft.models.towers import Images, TextShape, Tower, TowerInputs, cropped
from clipft.models.weights import DeferredWeights, MappedTable, WeightTable, overwrite
from clipft.parallel.strategies import Strategy
from clipft.util.preprocessing import Crops, Preprocessing
from clipft.util.tensorfile import LazyTensor, Tensors
from clipft.util.transfer import Rows, on_device

MAX_LOG_SCALE = math.log(100)
IGNORED = -100
LOGIT_ROWS = 128  # tokens whose vocabulary logits exist at once


@dataclass(frozen=True)
class Chunk:
    """Inputs on the host, with one row for each sample. Either side may be absent."""

    images: Images | None = None
    tokens: np.ndarray | Rows | None = None
    seeds: np.ndarray | None = None  # for patch dropout
    crops: Crops | None = None  # where `images` are canvases

    def __getitem__(self, span: slice) -> "Chunk":
        images, tokens, seeds = (
            None if x is None else x[span] for x in (self.images, self.tokens, self.seeds)
        )
        return Chunk(images, tokens, seeds, self.crops and self.crops.of(span))  # type: ignore[arg-type]

    @classmethod
    def blank(cls, inputs: Preprocessing, caption: str = "a") -> "Chunk":
        picture = np.zeros((1, *inputs.image.size, 3), np.uint8)
        return cls(picture, inputs.tokenize([caption]), np.zeros(1, np.uint64))


class Inputs(NamedTuple):
    """A chunk that needs no more work on the host."""

    image: TowerInputs | None = None
    crops: Crops | None = None
    text: TowerInputs | None = None
    copies: Any = None  # each row's caption, where equal ones are encoded once
    caption_targets: int | None = None  # where a decoder trains


class Encoded(NamedTuple):
    """All that the loss needs. DDP requires that all of it comes out of `forward`."""

    embeddings: dict[str, Tensor]  # fp32 rows of unit length, by name
    scale: Tensor
    bias: Tensor | None
    caption_loss: Tensor | None = None  # summed over the chunk's tokens

    @property
    def image(self) -> Tensor:
        return self.embeddings["image"]

    @property
    def text(self) -> Tensor:
        return self.embeddings["text"]


class EncoderSettings(NamedTuple):
    device: torch.device = torch.device("cpu")  # where inputs go; `load` puts the weights there
    precision: Precision = Precision()
    freeze_batch_norm: bool = True
    trains_captions: bool = True  # if the model has a decoder
    initial_log_scale: float = 0.0  # SigLIP starts above CLIP's limit on the scale, and may stay there


class Encoder(nn.Module):
    workspace_bytes = 0  # what a forward pass needs beyond the tensors that it saves
    trains_captions = False  # with a decoder, which needs both towers to run whole

    def __init__(self, model: nn.Module, image: Tower, text: Tower, settings: EncoderSettings) -> None:
        super().__init__()
        self.model = model
        self.image, self.text = image, text
        self.towers = {"image": image, "text": text}
        self.weights = WeightTable(model)
        self.device, self.precision = settings.device, settings.precision
        self.freeze_batch_norm = settings.freeze_batch_norm
        self.initial_log_scale = settings.initial_log_scale
        self.token_rows: TokenRows | None = None
        self.mapped_table: MappedTable | None = None

    def prepare(self, chunk: Chunk, training: bool, shape: TextShape | None = None) -> Inputs:
        """All the host's work, which touches no weight and no device. Captions are padded to `shape`."""

        def side(tower: Tower, inputs: Any, may_cache: bool = True) -> TowerInputs | None:
            if inputs is None:
                return None
            if Rows.of(inputs).is_features or (may_cache and tower.uses_cache(training)):
                return tower.prepare_cached(inputs)
            return tower.prepare(inputs, training, chunk.seeds, shape if tower is self.text else None)

        tokens, copies = chunk.tokens, None
        if isinstance(tokens, np.ndarray):
            tokens, copies = self.text.distinct(tokens, training, always=shape is not None)
        image = None if chunk.images is None else Rows.of(chunk.images)
        return Inputs(side(self.image, image, not chunk.crops), chunk.crops, side(self.text, tokens), copies)

    def forward(self, inputs: Inputs | Chunk) -> Encoded:
        """Outside a step, it also takes a `Chunk`."""
        inputs = self.prepare(inputs, self.training) if isinstance(inputs, Chunk) else inputs
        with self.precision.autocast(self.device):
            embeddings, caption_loss = self._encode(on_device(inputs, self.device))
        bias = self.logit_bias
        return Encoded(
            {name: F.normalize(rows.float(), dim=-1) for name, rows in embeddings.items()},
            self.logit_scale.exp().reshape(()),
            None if bias is None else bias.clone().reshape(()),
            caption_loss,
        )

    def _encode(self, inputs: Inputs) -> tuple[dict[str, Tensor], Tensor | None]:
        embeddings = {}
        if inputs.image:
            embeddings["image"] = self.image(self._cropped(inputs.image, inputs.crops))
        if inputs.text:
            text = self.text(inputs.text)
            # In fp32 before the gather, since its backward pass adds up the gradients of all the copies.
            embeddings["text"] = (
                text if inputs.copies is None else text.float().index_select(0, inputs.copies)
            )
        return embeddings, None

    def _cropped(self, image: TowerInputs, crops: Crops | None) -> TowerInputs:
        return image._replace(data=cropped(image.data, crops)) if crops else image

    @property
    def logit_scale(self) -> Tensor:
        return self.weights["logit_scale"]

    @property
    def logit_bias(self) -> Tensor | None:
        return self.weights["logit_bias"] if "logit_bias" in self.weights.slots else None

    def trained_part(self, inputs: Inputs) -> Inputs:
        """Without the input of a frozen tower, which a backward pass has no use for."""
        return inputs._replace(
            image=None if self.image.is_frozen else inputs.image,
            text=None if self.text.is_frozen else inputs.text,
        )

    @property
    def is_cached(self) -> Callable[[int], bool] | None:
        """What tells the loader which pictures training will find in the feature cache."""
        if self.image.cache and self.image.cache_in_training and not self.trains_captions:
            return partial(self.image.cache.holds, is_mixed=self.precision.is_mixed)
        return None

    def caption_targets(self, tokens: np.ndarray) -> int:
        """How many tokens the caption loss predicts."""
        return 0

    def unused_parameters(self) -> list[str]:
        return []

    def batch_norms(self) -> list[nn.Module]:
        return [module for module in self.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]

    def train(self, mode: bool = True) -> "Encoder":
        super().train(mode)
        for tower in self.towers.values():
            tower.set_training(mode)
        for norm in self.batch_norms() if self.freeze_batch_norm else ():
            norm.training = False
        return self

    def defer(self, tower: Tower, source: Tensors) -> None:
        """Before `load`. On a CPU, the tower reads its frozen layers from `source` only when they run."""
        stored = {name: source[name] for name in tower.deferrable if name in source}
        if stored and self.device.type == "cpu":
            tensors = {name: self.weights[name] for name in stored}
            tower.deferred = DeferredWeights(tensors, stored)

    @property
    def deferred(self) -> dict[str, LazyTensor]:
        stores = (tower.deferred.stored for tower in self.towers.values() if tower.deferred)
        return {name: lazy for stored in stores for name, lazy in stored.items()}

    def load(self, source: Tensors, place: Callable[[Tensor, Tensor], Tensor]) -> None:
        """Fill the model from `source` one tensor at a time, and move its other tensors to the device."""
        deferred = self.deferred
        source = {name: lazy for name, lazy in self.with_rows(source).items() if name not in deferred}
        if (table := self.mapped_table) and table.name in source:  # first, while there is room for it
            overwrite(self.weights[table.name], table.mapped(source.pop(table.name).read().float()))
        # Backwards, so that token rows are taken from their table before that is in memory too.
        for name, tensor in self.weights.items()[:: -1 if self.token_rows else 1]:
            if name in source:
                overwrite(tensor, place(tensor, source[name].read().to(tensor.dtype)))
        for tensor in (*self.parameters(), *self.buffers()):
            if tensor.device.type not in (self.device.type, "meta"):
                overwrite(tensor, tensor.detach().to(self.device))

    def with_rows(self, stored: Tensors) -> Tensors:
        return self.token_rows.with_rows(stored) if self.token_rows else stored

    def without_rows(self, tensors: Tensors, strategy: Strategy) -> Tensors:
        return self.token_rows.without_rows(tensors, strategy) if self.token_rows else tensors

    def recompute(self, image_blocks: int, text_blocks: int) -> None:
        for name, tower in self.towers.items():
            tower.recompute(image_blocks if name == "image" else text_blocks)

    def compile_blocks(self, shapes: str | None) -> None:
        for tower in self.towers.values():
            tower.compile(shapes)

    @contextlib.contextmanager
    def scoring(self, widen: bool = True) -> Iterator[None]:
        """No dropout and no graph. With `widen` it runs in fp32, as other tools will run the model."""
        before = self.training, self.precision
        if widen and all(parameter.dtype == torch.float32 for parameter in self.parameters()):
            self.precision = Precision()
        try:
            with torch.no_grad():
                self.eval()
                yield
        finally:
            self.train(before[0])
            self.precision = before[1]

    @contextlib.contextmanager
    def without_caches(self) -> Iterator[None]:
        caches = self.image.cache, self.text.cache
        self.image.cache = self.text.cache = None
        try:
            yield
        finally:
            self.image.cache, self.text.cache = caches

    def close(self) -> None:
        for tower in self.towers.values():
            if tower.cache:
                tower.cache.close()


class CocaEncoder(Encoder):
    """A contrastive model with a caption decoder on top of both towers."""

    model: Any

    def __init__(self, model: Any, image: Tower, text: Tower, settings: EncoderSettings) -> None:
        super().__init__(model, image, text, settings)
        decoder = find_layers(model, under("text_decoder."), interleaved=True)
        self.towers["decoder"] = Tower(decoder, settings.device, model.text_decoder)
        self.trains_captions = settings.trains_captions
        # Logits, their softmax and its gradient, and one more gradient of the vocabulary matrix.
        vocabulary = model.text_decoder.lm_head_params[0]
        self.workspace_bytes = 4 * (3 * LOGIT_ROWS * len(vocabulary) + vocabulary.numel())

    def prepare(self, chunk: Chunk, training: bool, shape: TextShape | None = None) -> Inputs:
        if not (self.trains_captions and training) or chunk.images is None or chunk.tokens is None:
            return super().prepare(chunk, training, shape)
        image, text = TowerInputs(Rows.of(chunk.images)), TowerInputs(chunk.tokens)
        return Inputs(
            image, chunk.crops, text, caption_targets=self.caption_targets(np.asarray(chunk.tokens))
        )

    def _encode(self, inputs: Inputs) -> tuple[dict[str, Tensor], Tensor | None]:
        if inputs.caption_targets is None or not (inputs.image and inputs.text):
            return super()._encode(inputs)
        pixels = self.image.convert(self._cropped(inputs.image, inputs.crops).data, self.device)
        tokens = inputs.text.data
        if not torch.is_grad_enabled():
            # The recording pass draws the same random numbers, and has no use for the decoder.
            return {"image": self.model.encode_image(pixels), "text": self.model.encode_text(tokens)}, None
        labels = tokens[:, 1:].masked_fill(tokens[:, 1:] == self.model.pad_id, IGNORED)
        out = self.model(pixels, tokens, labels=labels, caption_loss_chunk_size=LOGIT_ROWS)
        summed = out["caption_loss_ce"] * inputs.caption_targets
        return {"image": out["image_features"], "text": out["text_features"]}, summed

    def trained_part(self, inputs: Inputs) -> Inputs:
        return inputs if self.trains_captions else super().trained_part(inputs)

    def caption_targets(self, tokens: np.ndarray) -> int:
        return int((tokens[:, 1:] != self.model.pad_id).sum()) if self.trains_captions else 0

    def unused_parameters(self) -> list[str]:
        return [] if self.trains_captions else list(self.towers["decoder"].layers.depths)
