"""Dynamic loss scaling for fp16. It stays on the device, so an overflow never makes the host wait."""

import torch
from torch import Tensor

INITIAL_SCALE = 2.0**12
GROWTH_INTERVAL = 2000


class LossScaler:
    """`torch.amp.GradScaler`'s rule. That class needs a `torch.optim.Optimizer`, and ours is not one."""

    def __init__(self, enabled: bool, device: torch.device) -> None:
        self.enabled = enabled
        self.scale = torch.full((), INITIAL_SCALE if enabled else 1.0, device=device)
        self.clean_steps = torch.zeros((), device=device)

    def scaled(self, loss: Tensor) -> Tensor:
        return loss * self.scale if self.enabled else loss

    def update(self, overflowed: Tensor) -> None:
        if self.enabled:
            clean = torch.where(overflowed, 0, self.clean_steps + 1)
            grows = clean >= GROWTH_INTERVAL
            factor = torch.where(overflowed, 0.5, torch.where(grows, 2.0, 1.0))
            self.scale.mul_(factor).clamp_(min=1)  # in place, since a graph holds their addresses
            self.clean_steps.copy_(torch.where(grows, 0, clean))

    def state_dict(self) -> dict[str, float]:
        return {"scale": self.scale.item(), "clean_steps": self.clean_steps.item()} if self.enabled else {}

    def load_state_dict(self, state: dict[str, float]) -> None:
        if self.enabled and state:
            self.scale.fill_(state["scale"])
            self.clean_steps.fill_(state["clean_steps"])
