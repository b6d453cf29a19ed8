"""What the forecast is told: the work, the machine, and the settings that the planner may choose."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from clipft.data.stream.transforms import Canvas
from clipft.memory.footprint import Footprint
from clipft.training.chunks import Padding
from clipft.util.preprocessing import ImageSpec, Preprocessing


@dataclass(frozen=True)
class Plan:
    """Settings that change memory and speed, and never the mathematics."""

    chunk_size: int
    recompute_image_blocks: int = 0
    recompute_text_blocks: int = 0
    loss_tile: int = 1024
    offload: str = "none"
    frozen_bf16: bool = False
    background_save: bool = False
    workers: int = 0
    prefetch: int = 0
    text_limit: float | None = None  # full-length captions' worth of activations in one chunk
    tokenizer_worker: bool = False
    resident: str = "none"  # where the decoded set stays
    resident_features: bool = False  # as the output of the frozen layers, in place of its pixels

    def describe(self, batch_size: int) -> str:
        recomputed = self.recompute_image_blocks + self.recompute_text_blocks
        choices = (
            "one chunk" if self.chunk_size >= batch_size else f"chunks of {self.chunk_size}",
            recomputed and f"{recomputed} blocks recomputed",
            self.offload != "none" and f"optimizer state on {self.offload}",
            self.frozen_bf16 and "frozen weights in bf16",
            "1 worker" if self.workers == 1 else f"{self.workers} workers",
        )
        return ", ".join(str(choice) for choice in choices if choice)


class Keepable(NamedTuple):
    """The rows of one tower that a run could keep."""

    rows: int
    feature_bytes: int  # of each, or 0 if the frozen layers' output cannot be kept


@dataclass(frozen=True)
class Workload:
    model: Footprint
    inputs: Preprocessing
    batch_size: int  # global
    text_load: Callable[[int], float]  # of the heaviest chunk of so many captions in a sample of the data
    state_bytes: Callable[[int], int]  # of a tensor with so many weights
    update_temporaries: int
    precision: str
    can_freeze_in_bf16: bool
    can_chunk: bool
    cached_towers: Mapping[str, bool]  # with a feature cache, and whether training uses it or only scoring
    has_stored_base: bool
    validation_size: int
    runtime_bytes: int  # this process as it stands, with every library imported
    launcher_bytes: int = 0  # the process that started the ranks
    device: str = "cpu"
    world: int = 1
    local_world: int = 1
    is_sharded: bool = False
    extra_texts: int = 0  # the most in one batch, over all ranks
    has_average: bool = False
    is_blended: bool = False
    is_eager_because: str | None = "the device is not a CUDA GPU"  # whatever the plan
    needs_graph: bool = False
    padding: Padding | None = None
    canvas: Canvas | None = None
    suits_nvjpeg: bool = False
    file_bytes: int = 0  # of a typical picture, which then waits whole for the device
    keepable: Mapping[str, Keepable] = field(default_factory=dict)  # by tower
    cached_bytes: Mapping[str, int] = field(default_factory=dict)  # a sample's, from the cache on a GPU

    def why_eager(self, plan: Plan) -> str | None:
        return self.is_eager_because or (
            None if plan.offload == "none" else "the optimizer's state is offloaded"
        )

    def is_replayed(self, plan: Plan) -> bool:
        return not self.why_eager(plan)

    def may_decode(self, plan: Plan) -> bool:
        """On the device, which is only for a stream."""
        return self.suits_nvjpeg and not self.tables(plan)

    def features(self, plan: Plan) -> dict[str, int]:
        """The towers whose frozen layers run apart from the step, with the bytes that they give a sample."""
        wanted = {"image": plan.resident_features, "text": plan.resident != "none"}
        kept = {side: each.feature_bytes for side, each in self.keepable.items() if wanted[side]}
        return {side: size for side, size in kept.items() if size} | dict(self.cached_bytes)

    def tables(self, plan: Plan) -> dict[str, tuple[int, int]]:
        """The towers whose rows are resident, with how many there can be, and the bytes of each."""
        sizes = {"image": self.decoded.nbytes} | self.features(plan)
        sides = self.keepable.keys() & sizes.keys() if plan.resident != "none" else ()
        return {side: (self.keepable[side].rows, sizes[side]) for side in sides}

    @property
    def decoded(self) -> ImageSpec:
        """What the loader gives for a training picture."""
        return replace(self.inputs.image, size=self.canvas.size) if self.canvas else self.inputs.image

    @property
    def pixel_bytes(self) -> int:
        """Of this rank's part of a batch."""
        return self.own_batch * self.decoded.nbytes

    def is_chunked(self, plan: Plan) -> bool:
        return plan.chunk_size < self.own_batch or self.extra_texts > 0

    def is_in_buckets(self, plan: Plan) -> bool:
        """With one chunk, DDP writes each gradient straight into its bucket."""
        return self.world > 1 and not self.is_sharded and not self.is_chunked(plan)

    def mapped_weights(self, plan: Plan) -> int:
        """Those of a frozen token table that is offloaded too."""
        is_possible = self.device == "cpu" and self.world == 1
        return self.model.frozen_table if is_possible and plan.offload == "disk" else 0

    @property
    def own_batch(self) -> int:
        return -(-self.batch_size // self.world)

    @property
    def on_gpu(self) -> bool:
        """Whether the device's memory is apart from the host's."""
        return self.device == "cuda"

    @property
    def shards(self) -> int:
        return self.world if self.is_sharded else 1


@dataclass(frozen=True)
class Limits:
    host: int  # the whole process tree on this machine
    device: int | None = None
