"""What a launch says about its model and its plan before the first step."""

import torch

from clipft.config.schema import Config
from clipft.memory.forecast import forecast
from clipft.memory.planner import Planner
from clipft.memory.workload import Plan
from clipft.models.precision import choose_precision, fast_dtypes
from clipft.reporting import console
from clipft.util.devices import is_gpu, runtime
from clipft.util.units import format_bytes


def describe_plan(config: Config, planner: Planner, plan: Plan, device: torch.device) -> None:
    work, expected, limits = planner.work, forecast(planner.work, plan), planner.limits
    name = f"{config.model.name}{' with random weights' * (config.model.pretrained is None)}"
    trained = f"{sum(work.model.trained) / 1e6:.1f}M of {work.model.weights / 1e6:.1f}M weights"
    trained += " (the others are of tokens that no caption uses)" * bool(work.model.token_table)
    devices = f"{work.world} x " * (work.world > 1) + device.type
    console.say(f"Model: {name}, training {trained} in {work.precision} on {devices}")
    memory = f"{format_bytes(expected.host_peak)} of {format_bytes(limits.host)} RAM"
    if expected.device_peak and limits.device:
        memory += f", {format_bytes(expected.device_peak)} of {format_bytes(limits.device)} on the GPU"
    console.say(f"Plan: batch {work.batch_size}, {plan.describe(work.own_batch)}; about {memory}")
    if not choose_precision(config.precision, device).is_fast:
        fast = fast_dtypes(device)[0]
        console.warn(
            f"This hardware runs {work.precision} slowly. Use precision={fast}, as precision=auto does."
        )
    gpus = runtime(device).device_count() if is_gpu(device) and config.device == "auto" else 0
    if work.world == 1 < gpus:
        console.say(f"This machine has {gpus} GPUs, and the run uses one. parallel.procs={gpus} uses all.")
