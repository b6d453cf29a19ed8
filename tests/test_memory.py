import json
import os
import platform
import re
import time
import types
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch

import clipft
import processes
import troubles
from clipft.checkpoint.run_folder import RunFolder
from clipft.data.datasets import open_datasets
from clipft.memory import footprint, readings
from clipft.memory.forecast import PARTS, forecast
from clipft.memory.limits import trimming_above
from clipft.memory.measure import measure
from clipft.memory.planner import HEADROOM
from clipft.memory.watchdog import Watchdog
from clipft.memory.workload import Limits, Plan
from clipft.models import build
from clipft.models.encoder import Encoder
from clipft.parallel.job import Job
from clipft.util import allocator, host
from clipft.util.units import GIB, MIB
from models import zoo
from support import (
    TINY,
    built_step,
    class_folders,
    cli,
    final_weights,
    inputs_of,
    lines,
    random_batch,
    saved_steps,
    summary,
)

CPU = torch.device("cpu")


def planner_for(*words):
    config = clipft.load_config(*words)
    return measure(config, build.stored_model(config, None).source, None, CPU, Job()).planner(config)


def plan_json(capsys, *words):
    code = cli("plan", "--json", *words)
    return code, json.loads(capsys.readouterr().out)


@pytest.fixture(scope="module")
def vit():
    planner = planner_for(
        "model=vit-b-32", "device=cpu", "precision=fp32", "train.batch_size=128", "data.workers=0"
    )
    return replace(planner, work=replace(planner.work, runtime_bytes=800 * MIB))


def test_the_profile_matches_what_autograd_keeps_for_a_real_batch():
    with built_step(*TINY) as (step, source):
        batch = random_batch(source, [f"{number} " * 40 for number in range(8)])
        weights, kept = {weight.data_ptr() for weight in step.encoder.parameters()}, {}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            step.backward(inputs_of(step, batch))
    expected = 8 * planner_for(*TINY).work.model.total(lambda stage: stage.activations.saved)
    assert sum(size for place, size in kept.items() if place not in weights) == pytest.approx(
        expected, rel=0.03
    )


def print_growth(*words):
    """Of the resident size during a run, in this process alone: as forecast, and as the kernel counted."""
    allocator.configure()
    assert cli("train", *words, "train.batch_size=2", "run.dir=warm-up") == 0  # loads the libraries' code
    Path("/proc/self/clear_refs").write_text("5")  # resets the kernel's high-water mark
    before = psutil.Process().memory_info().rss
    assert cli("train", *words, "run.dir=run") == 0
    peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    parts = forecast(planner_for(*words).work, Plan(**summary("run")["plan"])).host
    # The loader's part is for decoding a photograph, and these pictures are 32 pixels wide.
    print(sum(parts.values()) - parts["runtime"] - parts["loader"], peak - before)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_the_forecast_matches_the_measured_peak():
    class_folders("train", 512)
    data = ("data=folder", "data.train=train", "train.batch_size=1536", "train.steps=1")
    process = processes.Process(print_growth, *TINY, *data, "memory=none")
    assert process.wait() == 0, process.output
    expected, measured = map(int, process.output.splitlines()[-1].split())
    assert measured > 200 * MIB
    assert expected == pytest.approx(measured, rel=0.15)


@pytest.mark.parametrize("gib", [2.5, 3, 4, 6, 20])
def test_the_plan_fits_and_a_wider_chunk_would_not(vit, gib):
    planner = replace(vit, limits=Limits(int(gib * GIB)))
    plan = planner.choose()
    assert forecast(planner.work, plan).host_peak <= HEADROOM * gib * GIB
    assert plan.chunk_size == 128 or not planner.fits(replace(plan, chunk_size=plan.chunk_size + 1))
    assert gib < 20 or plan == Plan(128)


def test_stated_settings_stand(vit):
    memory = replace(vit.memory, chunk_size=5, recompute_image_blocks=3, offload="disk")
    plan = replace(vit, memory=memory, limits=Limits(20 * GIB)).choose()
    assert (plan.chunk_size, plan.recompute_image_blocks, plan.offload) == (5, 3, "disk")


@pytest.mark.parametrize(
    "lever",
    [{"chunk_size": 16}, {"recompute_image_blocks": 6}, {"recompute_text_blocks": 12}, {"offload": "disk"}],
)
def test_each_lever_lowers_the_forecast(vit, lever):
    assert (
        forecast(vit.work, replace(Plan(64), **lever)).host_peak
        < forecast(vit.work, Plan(64)).host_peak - 200 * MIB
    )


def test_plan_needs_no_weights_and_estimates_for_an_absent_gpu(capsys):
    code, result = plan_json(
        capsys, "model=vit-b-32", "train.batch_size=4096", "device=cuda:63", "memory.budget=8GiB"
    )
    assert (code, result["fits"], result["is_estimate"]) == (0, True, True)
    assert result["device_peak_bytes"] == sum(result["device_parts"].values()) <= 8 * GIB
    assert set(PARTS) <= set(result["host_parts"]) and 1 <= result["chunk_size"] < 4096
    assert result["checkpoint_bytes"] == pytest.approx(
        3 * 4 * 151_277_313, rel=1e-4
    )  # weights and two moments
    assert {"optim=adamw-8bit", "tune=lora"} <= {saving["override"] for saving in result["savings"]}


def test_where_nothing_fits_the_overrides_offered_do(capsys):
    words = ("model=vit-b-32", "device=cuda:63", "memory.budget=1.7GiB")
    code, result = plan_json(capsys, *words)
    assert (code, result["fits"]) == (3, False)
    assert "tune=lora" in result["would_fit"]
    for override in (result["would_fit"][0], result["would_fit"][-1].partition(",")[0]):
        assert plan_json(capsys, *words, *override.split())[1]["fits"]


@pytest.mark.parametrize("words", [("train", "run.dir=out"), ("export", "out=out"), ("eval",)])
def test_a_command_that_cannot_fit_exits_3_before_any_work(words, capsys):
    assert cli(*words, *TINY, "memory.host_budget=100MiB") == 3
    assert "memory.host_budget" in capsys.readouterr().err
    assert not Path("out").exists()


def test_the_forecast_counts_a_general_set_that_is_larger_than_the_validation_set():
    class_folders("general", each=30)
    config = clipft.load_config(*TINY, "eval.general=general")
    datasets = open_datasets(config.data, config.cache, config.seed)
    source = build.stored_model(config, None).source
    measured = measure(config, source, datasets.census(config, source.preprocessing), CPU, Job())
    assert (datasets.val.size, measured.planner(config).work.validation_size) == (72, 90)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/job",
            {
                "pod/memory.max": 900,
                "pod/memory.current": 500,
                "pod/memory.stat": "inactive_file 100",
                "pod/job/memory.max": "max",
                "pod/job/memory.current": 400,
                "pod/cpu.max": "50000 100000",
            },
        ),
        (
            "4:memory:/job\n3:cpu,cpuacct:/job",
            {
                "memory/memory.limit_in_bytes": 900,
                "memory/memory.usage_in_bytes": 500,
                "memory/memory.stat": "total_inactive_file 100",
                "cpu/cpu.cfs_quota_us": 100000,
                "cpu/cpu.cfs_period_us": 100000,
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_container_limits_are_read(tmp_path, monkeypatch, membership, files):
    for name, content in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    monkeypatch.setattr(host, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    assert (host.available_memory(), host.usable_cores()) == (500, 1)


def run_out_of_memory(monkeypatch, above, after_calls):
    """In the backward pass, so that part of the gradient is already on the weights."""
    forward, calls = Encoder.forward, []

    def fail(_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    def limited(self, chunk):
        out = forward(self, chunk)
        if "image" in out.embeddings and out.image.requires_grad:
            calls.append(len(out.image))
            if len(calls) > after_calls and len(out.image) > above:
                out.image.register_hook(fail)
        return out

    monkeypatch.setattr(Encoder, "forward", limited)
    monkeypatch.setattr("clipft.memory.measure._last_profile", {})  # its pass is the first call


def test_out_of_memory_repeats_the_step_smaller_and_loses_nothing(monkeypatch):
    words = (*TINY, "memory=none", "optim=sgd", "train.steps=4", "log.keys=true")
    assert cli("train", *words, "run.dir=roomy") == 0
    run_out_of_memory(monkeypatch, above=4, after_calls=2)
    assert cli("train", *words, "run.dir=tight") == 0
    assert [line.get("keys") for line in lines("tight")] == [line.get("keys") for line in lines("roomy")]
    assert [(line["step"], line["chunk_size"]) for line in lines("tight") if "chunk_size" in line] == [(2, 3)]
    assert summary("tight")["plan"]["chunk_size"] == 3
    torch.testing.assert_close(final_weights("tight"), final_weights("roomy"))


def test_out_of_memory_at_one_pair_saves_and_exits_3(monkeypatch):
    run_out_of_memory(monkeypatch, above=0, after_calls=3)
    assert cli("train", *TINY, "memory=none", "run.dir=run") == 3
    assert (saved_steps("run"), summary("run")["status"]) == ([2], "out_of_memory")


def test_the_dry_step_shrinks_a_chunk_that_the_forecast_got_wrong(monkeypatch, capsys):
    run_out_of_memory(monkeypatch, above=1, after_calls=1)
    assert cli("train", *TINY, "train.steps=1", "run.dir=run") == 0
    assert "A dry step" in capsys.readouterr().err
    assert summary("run")["plan"]["chunk_size"] == 1 and "chunk_size" not in lines("run")[1]


def train_with_room(room, *words):
    return cli("train", *words, f"memory.host_budget={psutil.Process().memory_info().rss + room}")


def test_a_leak_sheds_the_loader_then_saves_and_exits_3_inside_the_budget(capsys):
    words = (*TINY, "data.workers=2", "data.prefetch=2", "train.steps=60", "run.dir=run")
    process = processes.Process(
        train_with_room, 700 * MIB, *words, prepare=partial(troubles.at_step, 2, troubles.leak, 25 * MIB)
    )
    assert process.wait() == 3, process.output
    told = [
        process.output.index(text)
        for text in ("lowering data.prefetch", "lowering data.workers", "the trainer went from")
    ]
    assert told == sorted(told)
    result = summary("run")
    assert result["host_peak_bytes"] <= result["host_limit_bytes"]
    assert saved_steps("run") == [result["steps"]]
    assert cli("resume", "ckpt=run", "memory.host_budget=null", f"train.steps={result['steps'] + 1}") == 0
    assert "ran out of memory" in capsys.readouterr().err


def test_kept_blocks_that_swing_under_a_steady_peak_are_no_leak(monkeypatch):
    watchdog, resident = Watchdog(50 * GIB, CPU, shares_machine=False), [0]
    monkeypatch.setattr(watchdog.tree, "own_memory", lambda: resident[0] * GIB)
    monkeypatch.setattr(watchdog.tree, "others_memory", lambda: 0)
    monkeypatch.setattr(watchdog.tree, "ceiling", lambda: 100 * GIB)

    def step(peak, after):
        resident[0] = peak
        watchdog.read()
        resident[0] = after
        return watchdog.check(shed=lambda: None)

    assert [step(20, 20), step(40, 30), step(40, 36), step(40, 30), step(40, 39)] == [None] * 5
    assert step(43, 42) is None
    assert "RAM reached 46.00 GiB" in step(46, 45)


def free_blocks_between_live_ones(level_mib):
    """Prints the MiB that stay resident, of which 280 are in use."""
    process = psutil.Process()
    before = process.memory_info().rss
    with allocator.keeping_freed_blocks(), trimming_above(before + level_mib * MIB):
        blocks = [torch.ones(4 * MIB, dtype=torch.uint8) for _ in range(60)]
        del blocks[:40]
        blocks.append(torch.ones(200 * MIB, dtype=torch.uint8))  # too large for the hole
        time.sleep(0.5)
        print((process.memory_info().rss - before) // MIB)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
@pytest.mark.parametrize(("level", "least", "most"), [(1000, 400, 480), (300, 260, 320)])
def test_freed_blocks_are_kept_below_the_level_and_returned_above_it(level, least, most):
    process = processes.Process(free_blocks_between_live_ones, level)
    assert process.wait() == 0, process.output
    assert least <= int(process.output) <= most


def test_after_a_kill_for_memory_resume_plans_lower(capsys):
    assert cli("train", *TINY, "train.batch_size=48", "train.steps=1", "run.dir=run") == 0
    before = summary("run")["plan"]
    reading = {
        "host_bytes": 15 * GIB,
        "ceiling_bytes": 16 * GIB,
        "oom_kills": None,
        "plan": before,
    }
    Path("run/memory.json").write_text(json.dumps(reading))
    assert cli("resume", "ckpt=run", "train.steps=2") == 0
    assert "15.00 GiB of 16.00 GiB. Planning lower" in capsys.readouterr().err
    planner = planner_for(*TINY, "train.batch_size=48")
    assert planner.share(Plan(**summary("run")["plan"])) < planner.share(Plan(**before))


def test_scoring_that_runs_out_of_memory_goes_on_in_smaller_parts(monkeypatch):
    expected, forward = clipft.evaluate(*TINY), Encoder.forward

    def limited(self, chunk):
        if len(chunk.tokens if chunk.images is None else chunk.images) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return forward(self, chunk)

    monkeypatch.setattr(Encoder, "forward", limited)
    monkeypatch.setattr("clipft.memory.measure._last_profile", {})  # its pass is the first call
    assert clipft.evaluate(*TINY) == expected


def test_a_budget_above_the_machines_ram_binds_a_plan_but_not_a_run(capsys):
    assert plan_json(capsys, *TINY, "memory.host_budget=900TiB")[1]["host_limit_bytes"] == 900 * 2**40
    result = clipft.train(*TINY, "train.steps=1", "memory.host_budget=900TiB")
    assert result["host_limit_bytes"] <= 2 * psutil.virtual_memory().total


def test_a_reading_is_written_only_when_it_tells_a_resume_something(monkeypatch):
    run, written = RunFolder(Path()), []
    monkeypatch.setattr(host, "oom_kills", lambda: 0)
    for used in (40, 41, 44, 30, 42, 86, 87, 60):
        readings.leave_reading(run, {"chunk_size": 8}, used, 100)
        written.append(json.loads(Path("memory.json").read_text())["host_bytes"])
    assert written == [40, 40, 40, 40, 40, 86, 86, 86]
    os.utime("memory.json", (0, 0))
    readings.leave_reading(run, {"chunk_size": 8}, 60, 100)
    assert readings.report_last_launch(run).short_of is None
    readings.leave_reading(run, {"chunk_size": 4}, 60, 100)
    assert readings.report_last_launch(run).plan == {"chunk_size": 4}


@pytest.mark.parametrize("family", ["vit", "siglip", "coca"])
def test_skipping_the_products_changes_nothing_in_a_profile(family, monkeypatch):
    config = clipft.load_config(*zoo.words(family))
    source = build.stored_model(config, None).source
    quick = footprint.profile(build.skeleton(config, source), source.preprocessing)
    monkeypatch.setattr(footprint, "F", types.SimpleNamespace(linear=None))
    assert quick == footprint.profile(build.skeleton(config, source), source.preprocessing)
