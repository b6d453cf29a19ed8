"""Peak memory, measured from outside the process, beside the forecast, the budget and open_clip's trainer.

    python scripts/bench_memory.py                 everything; about an hour on two cores
    python scripts/bench_memory.py budgets loss    some parts

Models have random weights. Each run trains two steps unless it says otherwise, and saves; some then
resume for a third.
"""

import functools
import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import harness
from harness import GIB, MIB, clipft, gib, measure, row


@dataclass(frozen=True)
class Setting:
    words: str
    budget_gib: float | None = None
    resumes: bool = False
    exports: bool = False
    from_file: bool = False  # as pretrained weights are, which then load one tensor at a time


PARTS = {
    "budgets": [
        Setting("model=vit-b-32 train.batch_size=128", 2.3, from_file=True),
        Setting("model=vit-b-32 train.batch_size=128 tune=lora", 1.5, resumes=True, from_file=True),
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
LOSS = """
import json, resource, sys, torch, torch.nn.functional as F
from open_clip.loss import ClipLoss
from clipft.losses.contrastive import Pairs
from clipft.losses.objective import Objective
from clipft.util import allocator
import psutil
allocator.configure()
kind, device = sys.argv[1:]
image, text = (torch.randn(16384, 512, device=device).div_(512**0.5).requires_grad_() for _ in range(2))
(scale, bias), ids = torch.tensor([20.0, -5.0], device=device), torch.arange(16384, device=device)
before = torch.cuda.memory_allocated() if device == "cuda" else psutil.Process().memory_info().rss
if kind == "open_clip":
    ClipLoss()(image, text, scale).backward()
else:
    Objective(kind, 1024)(dict(image=image, text=text, scale=scale, bias=bias), Pairs(ids, ids))
print(json.dumps(torch.cuda.max_memory_allocated() - before if device == "cuda" else before))
"""
RANKING = """
import json, numpy as np, psutil, torch
from clipft.inference.scores import Task, rank
images, texts = torch.randn(100_000, 512), torch.randn(100_000, 512)
before = psutil.Process().memory_info().rss
rank(Task(images, texts, np.arange(100_000).repeat(2).reshape(-1, 2), None), (1, 5, 10), range(100_000))
print(json.dumps(before))
"""


@functools.cache
def random_weights(model: str, folder: Path) -> Path:
    measure(clipft("export", model, "model.pretrained=null", f"out={folder}/{model[6:]}"))
    return folder / model[6:]


def run_setting(setting: Setting, shards: Path, device: str) -> bool:
    on_gpu, run = device == "cuda", shards.parent / "run"
    words = [f"data.train={shards}", f"device={device}", f"run.dir={run}", "data.workers=0", "train.steps=2"]
    words += ["precision=auto" if on_gpu else "precision=fp32", *setting.words.split()]
    weights = random_weights(setting.words.split()[0], shards.parent) if setting.from_file else "null"
    words.append(f"model.pretrained={weights}")
    if on_gpu and (setting.budget_gib or 0) * GIB > harness.gpu_bytes("free"):
        row(f"`{setting.words}`", setting.budget_gib, "skipped: this card has less free")
        return True
    if setting.budget_gib:
        words.append(f"memory.{'budget' if on_gpu else 'host_budget'}={setting.budget_gib}GiB")
    plan = harness.clipft_json("plan", *words)
    launches = [measure(clipft("train", *words), watch_gpu=on_gpu)]
    if setting.resumes:
        launches.append(measure(clipft("resume", f"ckpt={run}", "train.steps=3"), watch_gpu=on_gpu))
    if setting.exports:
        launches.append(measure(clipft("export", f"ckpt={run}", "format=transformers", f"out={run}/export")))
    chosen = harness.plan_of(run)
    shutil.rmtree(run)
    peaks = [launch.device_peak or launch.host_peak for launch in launches]
    expected = plan["device_peak_bytes" if on_gpu else "host_peak_bytes"]
    error = expected / peaks[0] - 1
    resumed = f"{gib(peaks[1])} ({peaks[1] / peaks[0]:.3f} ×)" if setting.resumes else ""
    resumed += f"; export {gib(peaks[2])}" if setting.exports else ""
    row(
        f"`{setting.words}`",
        setting.budget_gib or "",
        chosen,
        gib(expected),
        gib(peaks[0]),
        f"{error:+.1%}",
        resumed,
    )
    return abs(error) <= 0.1 and max(peaks) <= min(1.02 * peaks[0], (setting.budget_gib or 1e9) * GIB)


def beyond_inputs(program: str, *arguments: str) -> int:
    """The program prints what it held before its work, or on a GPU the answer itself."""
    measured = measure([sys.executable, "-c", program, *arguments], every=0.5)
    printed = json.loads(measured.output.splitlines()[-1])
    return printed if "cuda" in arguments else measured.host_peak - printed


def run_loss(device: str) -> bool:
    extra = {kind: beyond_inputs(LOSS, kind, device) for kind in ("softmax", "sigmoid", "open_clip")}
    print(
        "\nThe loss at 16,384 × 512, beyond its inputs:",
        {kind: f"{size / MIB:.0f} MiB" for kind, size in extra.items()},
    )
    return max(extra["softmax"], extra["sigmoid"]) < 300 * MIB


def run_peer(python: Path, shards: Path, device: str) -> None:
    for batch, accumulate, more in ((32, 1, ()), (128, 32, ("--grad-checkpointing",))):
        command = harness.peer(python, shards, device, batch, accumulate, 2, "--workers", 0, *more)
        measured = measure(command, watch_gpu=device == "cuda")
        peak = gib(measured.device_peak or measured.host_peak)
        print(f"open_clip's trainer, batch {batch} in {accumulate} part(s) {' '.join(more)}: {peak} GiB")


def run_ranks(shards: Path) -> None:
    for strategy in ("ddp", "fsdp"):
        words = (
            "model=vit-b-32",
            "model.pretrained=null",
            "train.batch_size=8",
            "train.steps=2",
            "precision=fp32",
        )
        place = (f"data.train={shards}", "data.workers=0", "device=cpu", f"run.dir={shards.parent}/run")
        measured = measure(clipft("train", *words, *place, f"parallel={strategy}", "parallel.procs=2"))
        shutil.rmtree(shards.parent / "run")
        print(
            f"{strategy}, 2 ranks: {gib(measured.largest_process)} GiB a rank, "
            f"{gib(measured.host_peak)} GiB in all"
        )


def main() -> None:
    parser = harness.parser_for(__doc__)
    on_cpu = ["budgets", "offload", "forecast", "long", "coca", "loss", "ranking", "peer", "ranks"]
    parser.add_argument("parts", nargs="*", help=f"of: {', '.join(on_cpu)}, cards")
    options = parser.parse_args()
    if unknown := set(options.parts) - {*on_cpu, "cards"}:
        parser.error(f"there is no part {min(unknown)}")
    parts = options.parts or (on_cpu if options.device == "cpu" else ["cards", "loss"])
    harness.describe_machine()
    with harness.scratch_folder() as folder:
        shards = harness.make_shards(options.data, 2048 if options.device == "cuda" else 415, folder)
        row("setting", "budget", *harness.PLAN_HEADINGS, "forecast", "measured", "error", "resumed")
        held = [
            run_setting(setting, shards, options.device) for part in parts for setting in PARTS.get(part, [])
        ]
        held += [run_loss(options.device)] if "loss" in parts else []
        if "ranking" in parts:
            print(f"Ranking 100,000 pairs, beyond the embeddings: {beyond_inputs(RANKING) / MIB:.0f} MiB")
        if "peer" in parts and (python := harness.peer_python(options.peer_python)):
            run_peer(python, shards, options.device)
        if "ranks" in parts:
            run_ranks(shards)
    sys.exit(0 if all(held) else "A budget, a resume or a forecast is out of bounds.")


if __name__ == "__main__":
    main()
