"""A tuned model as a row of stages, each with its weights and its activations."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from clipft.memory.activations import Activations, Place, Profile
from clipft.models import lora, tuning
from clipft.models.encoder import Encoder
from clipft.models.layers import STEM
from clipft.models.transformer_towers import TransformerTower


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
        buffer_bytes=sum(buffer.nbytes for buffer in encoder.buffers()),
        largest_tensor=max(weight.numel() for weight in parameters.values()),
        workspace_bytes=encoder.workspace_bytes,
        token_table=parameters[encoder.token_rows.table].numel() if encoder.token_rows else 0,
        frozen_table=parameters[table].numel() if (table := tuning.frozen_table(encoder)) else 0,
    )
