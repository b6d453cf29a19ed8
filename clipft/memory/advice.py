"""What other settings would save, and which would make a run fit."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from clipft.config.convert import replaced
from clipft.config.schema import Config, MemoryConfig, TuneConfig
from clipft.errors import ConfigError, DoesNotFitError
from clipft.memory.forecast import forecast
from clipft.memory.measure import Measurements
from clipft.memory.planner import HEADROOM, Planner
from clipft.memory.workload import Plan
from clipft.util.units import GIB, format_bytes


def savings(measured: Measurements, config: Config, planner: Planner, plan: Plan) -> list[dict[str, Any]]:
    """Each setting alone, with the rest of the plan as it is."""
    work, now = planner.work, forecast(planner.work, plan)
    blocks = {f"recompute_{side}_blocks": work.model.blocks_with_graph(side) for side in ("image", "text")}
    levers: dict[str, dict[str, Any]] = {
        f"memory.chunk_size={max(1, plan.chunk_size // 2)}": {"chunk_size": max(1, plan.chunk_size // 2)},
        **{f"memory.{name}=all": {name: count} for name, count in blocks.items()},
        **({"memory.offload=host": {"offload": "host"}} if work.on_gpu else {}),
        "memory.offload=disk": {"offload": "disk"},
        **({"memory.frozen_bf16=true": {"frozen_bf16": True}} if work.can_freeze_in_bf16 else {}),
        "data.workers=0": {"workers": 0, "prefetch": 0, "tokenizer_worker": False},
    }
    others = {name: forecast(work, replace(plan, **changes)) for name, changes in levers.items()}
    others |= {name: forecast(other.work, plan) for name, other in _variants(measured, config)}
    found = []
    for name, then in others.items():
        host, device = (
            now.host_peak - then.host_peak,
            now.device_peak and now.device_peak - (then.device_peak or 0),
        )
        if max(host, device or 0) > 0:
            found.append(
                {
                    "override": name,
                    "host_bytes": host,
                    "device_bytes": device,
                    "changes_result": name not in levers,
                }
            )
    return found


def overrides_that_fit(measured: Measurements, config: Config, planner: Planner, plan: Plan) -> list[str]:
    free = replace(
        config, memory=MemoryConfig(budget=config.memory.budget, host_budget=config.memory.host_budget)
    )
    automatic = replace(planner, memory=free.memory)
    if automatic.fits(automatic.leanest()):
        return ["memory=auto, with no other memory key but the budgets"]
    prefix = "" if free.memory == config.memory else "memory=auto "
    fitting = [prefix + name for name, other in _variants(measured, free) if other.fits(other.leanest())]
    batch = planner.work.batch_size
    for size in (batch >> shift for shift in range(1, batch.bit_length() - 1)):
        smaller = replace(automatic, work=replace(planner.work, batch_size=size))
        if smaller.fits(smaller.leanest()):
            fitting.append(f"{prefix}train.batch_size={size}")
            break
    least, limits = forecast(planner.work, plan), planner.limits
    needs = {
        "host_budget": (least.host_peak, limits.host),
        "budget": (least.device_peak or 0, limits.device or 0),
    }
    raised = [
        f"memory.{key}={math.ceil(10 * peak / HEADROOM / GIB + 0.2) / 10:g}GiB"
        for key, (peak, limit) in needs.items()
        if peak > HEADROOM * limit
    ]
    return [*fitting, " ".join(raised) + ", on a machine that has it"]


def does_not_fit(planner: Planner, plan: Plan, fitting: list[str]) -> DoesNotFitError:
    least, limits = forecast(planner.work, plan), planner.limits
    on_device = (least.device_peak or 0) / (limits.device or 1) > least.host_peak / limits.host
    parts, limit = (least.device or {}, limits.device or 0) if on_device else (least.host, limits.host)
    largest = ", ".join(
        f"{part} {format_bytes(parts[part])}" for part in sorted(parts, key=parts.__getitem__)[:-4:-1]
    )
    needed = f"{format_bytes(sum(parts.values()))} of {'GPU memory' if on_device else 'RAM'}"
    spare = f", of which {1 - HEADROOM:.0%} is kept spare" if planner.memory.auto else ""
    return DoesNotFitError(
        f"This run needs {needed} at the least ({largest}), and the limit is {format_bytes(limit)}{spare}.\n"
        "It would fit with any one of:\n" + "\n".join(f"  {override}" for override in fitting)
    )


def _variants(measured: Measurements, config: Config) -> Iterator[tuple[str, Planner]]:
    """Settings that would change the result, so they are only ever suggested."""
    variants: dict[str, dict[str, Any]] = {
        "optim=adamw-8bit": {"optim.name": "adamw-8bit"},
        "tune=lora": {"tune": TuneConfig("lora")},
        "tune=last": {"tune": TuneConfig("last", 2, 2), "data.augment": False},
        "tune=head": {"tune": TuneConfig("head"), "data.augment": False},
    }
    if config.parallel.strategy == "fsdp":
        del variants["optim=adamw-8bit"]
    elif measured.job.world > 1 and config.optim.name != "adamw-8bit":
        variants["parallel=fsdp"] = {"parallel.strategy": "fsdp"}
    for name, changes in variants.items():
        if name not in (f"optim={config.optim.name}", f"tune={config.tune.mode}"):
            try:
                yield name, measured.planner(replaced(config, changes))
            except ConfigError:
                continue
