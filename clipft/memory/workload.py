"""What the forecast is told: the work, the machine, and the settings that the planner may choose."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from clipft.memory.footprint import Footprint
from clipft.util.preprocessing import Preprocessing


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
