"""Fine-tune the real SigLIP B/16 on EuroSAT with default settings: all weights, and then the heads alone.

    python scripts/check_eurosat.py --data FOLDER_WITH_train_AND_val [key=value ...]

The full fine-tune's `model/` is scored again by plain transformers, with none of clipft's code.
"""

import argparse
import json
import sys
from pathlib import Path

import harness
from harness import clipft, gib, measure, row

TEMPLATE = "a satellite photo of {}."


def plain_top1(folder: Path, val: Path, resizer: str) -> float:
    import torch
    from PIL import Image
    from transformers import AutoModel, AutoProcessor

    model, processor = (
        AutoModel.from_pretrained(folder).eval(),
        AutoProcessor.from_pretrained(folder, backend=resizer),
    )
    classes = sorted(path for path in val.iterdir() if path.is_dir())
    prompts = [TEMPLATE.format(path.name.replace("_", " ")) for path in classes]
    hits = []
    for number, path in enumerate(classes):
        pictures = [Image.open(file).convert("RGB") for file in sorted(path.iterdir())]
        with torch.no_grad():
            out = model(**processor(text=prompts, images=pictures, padding="max_length", return_tensors="pt"))
        hits += (out.logits_per_image.argmax(1) == number).tolist()
    return sum(hits) / len(hits)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    harness.describe_machine()
    with harness.scratch_folder() as folder:
        measure(clipft("pack", f"src={options.data / 'train'}", f"out={folder}/shards"))
        common = [
            "model=siglip-b-16",
            "data=shards",
            f"data.train={folder}/shards",
            f"data.val={options.data / 'val'}",
        ]
        common += ["train.batch_size=32", f"data.template={TEMPLATE}", *options.overrides]
        row("run", "precision", "top-1 before", "after", "whole command, s", "training steps, s", "GiB")
        results = {}
        for name, words in (("full", []), ("head", ["tune=head", "train.epochs=8"])):
            measured = measure(clipft("train", *common, *words, f"run.dir={folder / name}"), every=0.5)
            summary = json.loads((folder / name / "summary.json").read_text())
            steps = [line for line in harness.read_lines(folder / name / "metrics.jsonl") if "loss" in line]
            training = sum(line["samples"] / line["samples_per_second"] for line in steps)
            before, after = (summary[when]["zero_shot_top1"] for when in ("before", "after"))
            results[name] = after, measured.seconds, training
            row(
                name,
                summary["precision"],
                f"{before:.3f}",
                f"{after:.3f}",
                round(measured.seconds),
                round(training),
                gib(measured.host_peak),
            )
        plain = {
            name: plain_top1(folder / "full/model", options.data / "val", name)
            for name in ("pil", "torchvision")
        }
    ratios = [head / full for head, full in zip(results["head"][1:], results["full"][1:], strict=True)]
    print(f"\nPlain transformers scores the full fine-tune {plain}, by its resizer.")
    print(f"head / full: {ratios[0]:.2f} of the whole command, {ratios[1]:.2f} of the training steps.")
    held = results["full"][0] >= 0.82 and plain["pil"] == results["full"][0] and results["head"][0] >= 0.92
    sys.exit(0 if held and max(ratios) <= 0.6 else "A target is missed.")


if __name__ == "__main__":
    main()
