"""Forecast a run's memory, from the model's config alone. Takes the overrides of `clipft train`.

  clipft plan model=vit-l-14 train.batch_size=256
  clipft plan model=vit-l-14 train.batch_size=1024 device=cuda memory.budget=16GiB

Exits with 3 where nothing fits.
"""

import dataclasses
from typing import Any

from clipft.commands.call import Call
from clipft.config.schema import MemoryConfig
from clipft.errors import DataError
from clipft.reporting import console
from clipft.util.units import format_bytes

JSON = True
_MEMORY_KEYS = [field.name for field in dataclasses.fields(MemoryConfig)]


def run(call: Call) -> None:
    from clipft.data.datasets import open_datasets
    from clipft.memory import advice
    from clipft.memory.forecast import checkpoint_parts, forecast
    from clipft.memory.launch_plan import describe_step
    from clipft.memory.measure import measure
    from clipft.models.build import stored_model
    from clipft.parallel.job import Job
    from clipft.util.devices import choose_device, is_present

    config = call.config()
    try:
        datasets = open_datasets(
            dataclasses.replace(config.data, find_copies=False), config.cache, config.seed
        )
    except DataError as error:
        console.warn(f"{error}\nPlanning without the data, as if every caption were of full length.")
        datasets = None
    device, procs = choose_device(config.device, must_exist=False), config.parallel.procs
    source, job = stored_model(config, None).source, Job(world=procs, local_world=procs)
    census = datasets.census(config, source.preprocessing) if datasets else None
    measured = measure(config, source, census, device, job, is_for_here=False)
    planner = measured.planner(config)
    plan = planner.choose()
    expected, stored = forecast(planner.work, plan), checkpoint_parts(planner.work)
    fitting = [] if planner.fits(plan) else advice.overrides_that_fit(measured, config, planner, plan)
    result = {
        "fits": not fitting,
        "host_peak_bytes": expected.host_peak,
        "device_peak_bytes": expected.device_peak,
        "host_limit_bytes": planner.limits.host,
        "device_limit_bytes": planner.limits.device,
        "is_estimate": not is_present(device),
        "device": device.type,
        "precision": planner.work.precision,
        "batch_size": planner.work.batch_size,
        **dataclasses.asdict(plan),
        "why_eager": planner.work.why_eager(plan),
        "host_parts": expected.host,
        "device_parts": expected.device,
        "checkpoint_bytes": sum(stored.values()),
        "checkpoint_parts": stored,
        "savings": advice.savings(measured, config, planner, plan),
        "would_fit": fitting,
    }
    if call.json:
        call.emit(result)
    else:
        _show(result, describe_step(planner.work, plan))
    if fitting:
        raise advice.does_not_fit(planner, plan, fitting)


def _show(result: dict[str, Any], step: str) -> None:
    sides = {"host": "RAM"} | ({"device": "GPU"} if result["device_parts"] else {})
    parts = dict.fromkeys(part for side in sides for part in result[f"{side}_parts"])
    rows = [[part, *(format_bytes(result[f"{side}_parts"].get(part, 0)) for side in sides)] for part in parts]
    rows += [
        [total, *(format_bytes(result[f"{side}_{total}_bytes"]) for side in sides)]
        for total in ("peak", "limit")
    ]
    title = f"Batch {result['batch_size']} in {result['precision']} on {result['device']}"
    if result["is_estimate"]:
        title += " (an estimate: that device is not here)"
    console.table(title, ["", *sides.values()], rows)
    settings = [f"memory.{name}={str(result[name]).lower()}" for name in _MEMORY_KEYS if name in result]
    settings += [f"data.{name}={result[name]}" for name in ("workers", "prefetch")]
    console.say(f"{'Chosen' if result['fits'] else 'Leanest'} settings:\n  " + "\n  ".join(settings))
    if result["device_parts"]:
        console.say(f"\n{step}")
    held = ", ".join(
        f"{part} {format_bytes(size)}" for part, size in result["checkpoint_parts"].items() if size
    )
    console.say(f"\nA checkpoint takes {format_bytes(result['checkpoint_bytes'])}: {held}.\n")
    savings = (
        [
            s["override"],
            *(format_bytes(s[f"{side}_bytes"]) for side in sides),
            "changes" if s["changes_result"] else "the same",
        ]
        for s in result["savings"]
    )
    console.table("What each other setting would save", ["", *sides.values(), "the result"], savings)
