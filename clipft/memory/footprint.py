"""A model as a row of stages, each with its weights and with what one sample's forward pass keeps there."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from clipft.errors import ConfigError, first_line
from clipft.models import lora, tuning
from clipft.models.encoder import Chunk, Encoder
from clipft.models.layers import STEM
from clipft.models.transformer_towers import TransformerTower
from clipft.models.weights import overwrite
from clipft.util.preprocessing import Preprocessing

Place = tuple[str, int]  # a tower, and a depth in it: the stem, a block, or everything after the blocks


@dataclass
class Activations:
    """fp32 bytes for one picture, or for one caption of full length."""

    saved: int = 0  # kept for the backward pass
    working: int = 0  # alive at once during the forward pass, if nothing is kept
    entering: int = 0  # a block's input, which is all that checkpointing keeps
    rows: int = 0  # tokens or positions that pass through the block's weights


@dataclass(frozen=True)
class Profile:
    places: dict[Place, Activations]  # in the order of the forward pass
    embedding_size: int
    is_random: bool = False  # in training

    @property
    def forward_bytes(self) -> int:
        """What embedding one sample needs at its worst moment."""
        return max(place.working for (side, _), place in self.places.items() if side != "decoder")


def profile(encoder: Encoder, inputs: Preprocessing) -> Profile:
    """Ruins the encoder: its weights become views of one block of zeros, which takes no RAM."""
    zeros = torch.from_numpy(np.zeros(max(p.numel() for p in encoder.parameters()), np.float32))
    for parameter in encoder.parameters():
        overwrite(parameter.requires_grad_(), zeros[: parameter.numel()].view(parameter.shape))
    recorder = _Recorder([zeros, *encoder.buffers()])
    for side, tower in encoder.towers.items():
        for depth, block in enumerate(tower.layers.blocks, 1):
            block.register_forward_pre_hook(partial(recorder.enter, (side, depth)), with_kwargs=True)
            block.register_forward_hook(partial(recorder.leave, (side, tower.layers.norm)))
    chunk = Chunk.blank(inputs, "word " * inputs.context_length)
    hooks = torch.autograd.graph.saved_tensors_hooks(recorder.keep, lambda nothing: nothing)
    with torch.random.fork_rng(devices=[]), torch.enable_grad(), hooks, recorder:
        try:
            before = torch.default_generator.get_state()
            out = encoder.train()(chunk)
            is_random = not before.equal(torch.default_generator.get_state())
        except (RuntimeError, AssertionError, ValueError, IndexError, TypeError, AttributeError) as error:
            raise ConfigError(
                f"The model cannot embed a picture of {inputs.image.side} pixels and a caption of "
                f"{inputs.context_length} tokens: {first_line(error)}"
            ) from error
    if out.image.ndim != 2 or out.image.shape != out.text.shape:
        raise ConfigError("The model's two towers do not each give one embedding of the same size.")
    return Profile(dict(recorder.places), out.image.shape[-1], is_random)


class _Recorder(TorchFunctionMode):
    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        self.places: dict[Place, Activations] = defaultdict(Activations)
        self.current = self.places["image", STEM]
        self.kept = weakref.WeakSet(tensor.untyped_storage() for tensor in weights)
        self.weights = set(self.kept)
        self.alive: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def enter(self, place: Place, _block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.current = self.places[place]
        if (x := next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)) is not None:
            self.current.entering = x.nbytes
            self.current.rows = x.numel() // x.shape[1 if x.ndim == 4 else -1]

    def leave(self, place: Place, *_: Any) -> None:
        self.current = self.places[place] = self.places.pop(place, Activations())

    def keep(self, tensor: Tensor) -> None:
        if (storage := tensor.untyped_storage()) not in self.kept:
            self.kept.add(storage)
            self.current.saved += storage.nbytes()

    def _linear(self, x: Tensor, weight: Tensor) -> Tensor:
        """It keeps what the product would keep, and takes no time. The weight is all zeros."""
        if torch.is_grad_enabled():
            self.keep(x)
            self.keep(weight)
        return weight[:, 0].expand(len(x), -1).clone(memory_format=torch.contiguous_format)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and args[0].ndim == 2 and args[1].requires_grad:
            result = self._linear(*args[:2])
        else:
            result = func(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple) else (result,):
            if isinstance(tensor, Tensor) and tensor.untyped_storage() not in self.weights:
                self.alive.add(tensor.untyped_storage())
                self.current.working = max(self.current.working, sum(held.nbytes() for held in self.alive))
        return result


@dataclass
class Stage:
    """Weights are counted in numbers, not bytes."""

    side: str
    activations: Activations = field(default_factory=Activations)
    is_block: bool = False
    keeps_graph: bool = False
    weights: int = 0
    trained: list[int] = field(default_factory=list)  # the size of each tensor that trains
    frozen_matrices: int = 0
    multiplied_out: int = 0  # adapted matrices that a library's own forward builds anew


@dataclass(frozen=True)
class Footprint:
    stages: list[Stage]
    embedding_size: int
    forward_bytes: int
    buffer_bytes: int
    largest_tensor: int
    workspace_bytes: int
    token_table: int  # the weights of a table of which only some rows train
    frozen_table: int

    def total(self, count: Callable[[Stage], int]) -> int:
        return sum(map(count, self.stages))

    @property
    def weights(self) -> int:
        return self.total(lambda stage: stage.weights)

    @property
    def trained(self) -> list[int]:
        return [size for stage in self.stages for size in stage.trained]

    def blocks_with_graph(self, side: str) -> int:
        return self.total(lambda stage: stage.side == side and stage.is_block and stage.keeps_graph)


def footprint(encoder: Encoder, profile: Profile) -> Footprint:
    """`encoder` has had its tuning applied, and needs no weights."""
    places: dict[str, Place] = defaultdict(lambda: ("image", STEM))
    for side, tower in encoder.towers.items():
        places |= {name: (side, min(depth, tower.layers.norm)) for name, depth in tower.layers.depths.items()}
    stages = {place: Stage(place[0], activations) for place, activations in profile.places.items()}
    narrowable = set(tuning.frozen_matrices(encoder))
    parameters = encoder.weights.trainable() | encoder.weights.frozen()
    for name, weight in parameters.items():
        side = places[name][0]
        stage = stages.setdefault(places[name], Stage(side))
        stage.weights += weight.numel()
        if weight.requires_grad:
            stage.trained.append(weight.numel())
        if name in narrowable:
            stage.frozen_matrices += weight.numel()
        if name + lora.UP in parameters and not isinstance(encoder.towers[side], TransformerTower):
            stage.multiplied_out += weight.numel()
    for (side, depth), stage in stages.items():
        tower = encoder.towers[side]
        stage.is_block = STEM < depth < tower.layers.norm
        reach = tower.layers.head if depth == tower.layers.norm or not tower.layers.blocks else depth
        stage.keeps_graph = reach >= tower.frozen_depth or side == "decoder"
    # A tower's stem runs just before its first block, so its gradient comes just after that block's.
    order = list(encoder.towers)
    return Footprint(
        stages=[
            stages[place] for place in sorted(stages, key=lambda place: (order.index(place[0]), place[1]))
        ],
        embedding_size=profile.embedding_size,
        forward_bytes=profile.forward_bytes,
        buffer_bytes=sum(buffer.nbytes for buffer in encoder.buffers()),
        largest_tensor=max(weight.numel() for weight in parameters.values()),
        workspace_bytes=encoder.workspace_bytes,
        token_table=parameters[encoder.token_rows.table].numel() if encoder.token_rows else 0,
        frozen_table=parameters[table].numel() if (table := tuning.frozen_table(encoder)) else 0,
    )
