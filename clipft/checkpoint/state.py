"""What a checkpoint holds: the run's progress, and the state of every object that has any."""

from dataclasses import dataclass, field
from typing import Any, Protocol


class Stateful(Protocol):
    """A run keeps all of these in one mapping by name, which saving and restoring walk.

    A name that ends in `.safetensors` is a file of lazy tensors. Any other is a value in `state.json`.
    """

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any) -> None: ...


@dataclass
class RunState:
    config: dict[str, Any]  # plain values, with credentials taken out
    withheld: list[str]  # the keys that lost credentials
    data_fingerprint: str
    precision: str
    warmup_steps: int
    total_steps: int
    validation_fingerprint: str = ""
    catalog: dict[str, Any] = field(default_factory=dict)  # how the data was read
    step: int = 0
    epoch: int = 0
    sample: int = 0  # with `epoch`, the whole state of the data stream
    seen: int = 0
    skipped: int = 0
    seconds: float = 0.0
    initial_log_scale: float = 0.0
    base_digest: str = ""  # of all the starting weights, unless they were random
    frozen_digest: str = ""
    leaves_out_frozen: bool = False  # they are then read from the base model, and checked against the digest
    plan: dict[str, Any] = field(default_factory=dict)
    planned_for: str = ""  # the device and the process count
    # How training pictures are made: wholly on the `host`, or cropped on the device from a `canvas` that the
    # host has decoded, or `nvjpeg` has.
    pixels: str = "host"
    is_compiled: bool = False
    replayed_steps: int = 0
    evaluations: list[dict[str, Any]] = field(default_factory=list)  # as in `metrics.jsonl`
    host_peak_bytes: int = 0  # of the launch that saved, which a kill leaves without a summary
    device_peak_bytes: int | None = None

    @property
    def is_complete(self) -> bool:
        return self.step >= self.total_steps
