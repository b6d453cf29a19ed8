"""Peak memory, measured from outside the process, beside the forecast and the budget.

    python scripts/bench_memory.py                             everything on the CPU; an hour on two cores
    python scripts/bench_memory.py cards loss --device cuda    as `gpu_check` runs it

Each run trains two steps unless it says otherwise, and saves. Some then resume for a third.
"""

import argparse
import functools
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

import harness
from harness import GIB, MIB, clipft, gib, measure, row


@dataclass(frozen=True)
class Setting:
    words: str
    budget_gib: float | None = None
    resumes: bool = False
    exports: bool = False
    # Weights in a file load one tensor at a time, as pretrained ones do.
    weights: Literal["random", "random in a file", "pretrained"] = "random"


SETTINGS = {
    "budgets": [
        Setting("model=vit-b-32 train.batch_size=128", 2.3, weights="random in a file"),
        Setting(
            "model=vit-b-32 train.batch_size=128 tune=lora", 1.5, resumes=True, weights="random in a file"
        ),
        Setting("model=vit-b-32 train.batch_size=128 tune=lora", 2, resumes=True, exports=True),
    ],
    "offload": [
        Setting("model=vit-b-32 train.batch_size=128 optim=adamw-8bit", 3, resumes=True),
        Setting("model=vit-b-32 train.batch_size=128 memory.offload=disk", 3, resumes=True),
    ],
    "forecast": [
        Setting("model=vit-b-32 train.batch_size=32", resumes=True),
        Setting("model=vit-b-32 train.batch_size=64 precision=bf16 memory=low"),
        Setting("model=siglip-b-16 train.batch_size=8"),
        Setting("model=siglip2-b-16 train.batch_size=8", weights="pretrained"),
        Setting("model=siglip-b-16 train.batch_size=16 tune=lora precision=bf16", 2.5),
        Setting("model=siglip-b-16 train.batch_size=16 tune=head"),
        Setting("model=vit-l-14 train.batch_size=4"),
        Setting("model=vit-l-14 train.batch_size=8 tune=last", 3),
    ],
    "long": [
        Setting("model=vit-b-32 train.batch_size=32 train.steps=40"),
        Setting("model=vit-b-32 train.batch_size=32 tune=lora train.steps=40", 2),
    ],
    "coca": [Setting("model=coca-vit-l-14 train.batch_size=6", 12, resumes=True)],
    # About what cards sold as 8, 16 and 24 GB have free.
    "cards": [
        Setting("model=vit-l-14 train.batch_size=256", 7.4, resumes=True),
        Setting("model=vit-b-32 train.batch_size=1024 optim=adamw-8bit", 14.4),
        Setting("model=vit-l-14 train.batch_size=256 tune=lora", 22),
    ],
}


def run_settings(settings: list[Setting], options: argparse.Namespace, scratch: Path) -> bool:
    shards = harness.make_shards(options.data, 2048 if options.device == "cuda" else 415, scratch)
    row("setting", "budget", *harness.PLAN_HEADINGS, "forecast", "measured", "error", "resumed")
    held = [run_setting(setting, shards, options.device) for setting in settings]
    return all(held)


def run_setting(setting: Setting, shards: Path, device: str) -> bool:
    on_gpu, run = device == "cuda", shards.parent / "run"
    words = [f"data.train={shards}", f"device={device}", "data.workers=0", "train.steps=2"]
    words += ["precision=auto" if on_gpu else "precision=fp32", *setting.words.split()]
    if setting.weights == "random":
        words.append("model.pretrained=null")
    elif setting.weights == "random in a file":
        words.append(f"model.pretrained={random_weights(setting.words.split()[0], shards.parent)}")
    if on_gpu and (setting.budget_gib or 0) * GIB > harness.gpu_bytes("free"):
        row(f"`{setting.words}`", setting.budget_gib, "skipped: this card has less free")
        return True
    if setting.budget_gib:
        words.append(f"memory.{'budget' if on_gpu else 'host_budget'}={setting.budget_gib}GiB")
    plan = harness.clipft_json("plan", *words, f"run.dir={run}")
    trained = harness.train(run, *words, keep=True, every=0.02, watch_gpu=on_gpu)
    launches = [trained.cost]
    if setting.resumes:
        launches.append(measure(clipft("resume", f"ckpt={run}", "train.steps=3"), watch_gpu=on_gpu))
    if setting.exports:
        launches.append(measure(clipft("export", f"ckpt={run}", "format=transformers", f"out={run}/export")))
    shutil.rmtree(run)
    peaks = [launch.device_peak or launch.host_peak for launch in launches]
    expected = plan["device_peak_bytes" if on_gpu else "host_peak_bytes"]
    error = expected / peaks[0] - 1
    resumed = f"{gib(peaks[1])} ({peaks[1] / peaks[0]:.3f} ×)" if setting.resumes else ""
    resumed += f"; export {gib(peaks[2])}" if setting.exports else ""
    sizes = gib(expected), gib(peaks[0]), f"{error:+.1%}", resumed
    row(f"`{setting.words}`", setting.budget_gib or "", trained.plan, *sizes)
    return abs(error) <= 0.1 and max(peaks) <= min(1.02 * peaks[0], (setting.budget_gib or 1e9) * GIB)


@functools.cache
def random_weights(model: str, folder: Path) -> Path:
    measure(clipft("export", model, "model.pretrained=null", f"out={folder}/{model[6:]}"))
    return folder / model[6:]


def loss(options: argparse.Namespace, _: Path) -> bool:
    extra = {}
    row("loss at 16,384 × 512", "MiB beyond its inputs")
    for kind in ("softmax", "sigmoid", "open_clip"):
        (before, peak), cost = harness.called(one_loss, kind, options.device)
        extra[kind] = (peak or cost.host_peak) - before
        row(kind, round(extra[kind] / MIB))
    return max(extra["softmax"], extra["sigmoid"]) < 300 * MIB


def one_loss(kind: str, device: str) -> tuple[int, int | None]:
    """The bytes that are held before it, and their peak on a GPU."""
    import torch
    from open_clip.loss import ClipLoss

    from clipft.losses.contrastive import Pairs
    from clipft.losses.objective import Objective
    from clipft.util import allocator

    allocator.configure()
    image, text = (torch.randn(16384, 512, device=device).div_(512**0.5).requires_grad_() for _ in range(2))
    (scale, bias), ids = torch.tensor([20.0, -5.0], device=device), torch.arange(16384, device=device)
    before = torch.cuda.memory_allocated() if device == "cuda" else psutil.Process().memory_info().rss
    if kind == "open_clip":
        ClipLoss()(image, text, scale).backward()
    else:
        Objective(kind, 1024)({"image": image, "text": text, "scale": scale, "bias": bias}, Pairs(ids, ids))
    return before, torch.cuda.max_memory_allocated() if device == "cuda" else None


def ranks(options: argparse.Namespace, scratch: Path) -> None:
    words = ["model=vit-b-32", "model.pretrained=null", "train.batch_size=8", "train.steps=2"]
    words += [f"data.train={harness.make_shards(options.data, 415, scratch)}", "data.workers=0"]
    words += ["precision=fp32", "device=cpu", "parallel.procs=2"]
    row("2 ranks", "GiB a rank", "in all")
    for strategy in ("ddp", "fsdp"):
        cost = harness.train(scratch / "run", *words, f"parallel={strategy}", every=0.02).cost
        row(strategy, gib(cost.largest_process), gib(cost.host_peak))


if __name__ == "__main__":
    parts = {name: functools.partial(run_settings, settings) for name, settings in SETTINGS.items()}
    parts |= {"loss": loss, "ranks": ranks}
    harness.run_parts(harness.parser_for(__doc__), parts, usual=[name for name in parts if name != "cards"])
