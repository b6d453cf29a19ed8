"""Check SigLIP 2, and SigLIP at other sizes, with their real weights.

    python scripts/check_siglip.py --pairs coco/captions.csv --classes grocery [PART ...]

`--classes` holds `train/` and `val/` with class folders. The parts are case, sizes, memory and fit.
"""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np

import harness
from bench_fit import score
from harness import clipft, clipft_json, gib, measure

CAPTIONS = ["a red bus at a stop", "A Red Bus At A Stop", "A RED BUS AT A STOP"]
PRESETS = ("model=siglip-b-16", "model=siglip2-b-16")


def main() -> None:
    parts = {"case": case, "sizes": sizes, "memory": memory, "fit": fit}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--pairs", type=Path, required=True)
    parser.add_argument("--classes", type=Path, required=True)
    parser.add_argument("parts", nargs="*", metavar="PART", help="all by default")
    options = parser.parse_args()
    harness.describe_machine()
    with harness.scratch_folder() as scratch:
        for name in options.parts or parts:
            parts[name](options, scratch)


def case(options: argparse.Namespace, scratch: Path) -> None:
    import open_clip
    from transformers import AutoProcessor, AutoTokenizer

    def counted(rows: object) -> int:
        return len(np.unique(np.asarray(rows), axis=0))

    print(f"clipft: {counted(_embedded(CAPTIONS, scratch, PRESETS[1]))} embedding for three letter cases")
    for format in ("transformers", "sentence-transformers", "open_clip", "onnx"):
        said = measure(
            clipft("export", PRESETS[1], f"format={format}", f"out={(out := scratch / format)}")
        ).output
        if format == "open_clip":
            tokens = open_clip.get_tokenizer(f"local-dir:{out}")(CAPTIONS)
        else:
            load = AutoTokenizer if format == "onnx" else AutoProcessor
            tokens = load.from_pretrained(out)(text=CAPTIONS, padding="max_length")["input_ids"]
        print(
            f"{format}: {counted(tokens)} row of tokens. {said.splitlines()[-1].partition('. ')[2]}",
            flush=True,
        )
        shutil.rmtree(out)


def sizes(options: argparse.Namespace, scratch: Path) -> None:
    for side in (224, 256):
        scores = clipft_json("eval", PRESETS[0], f"model.image_size={side}", f"data.val={options.pairs}")
        print(f"SigLIP at {side} pixels: mean R@1 {score(scores):.3f}", flush=True)
    captions = [sample.captions[0] for sample in harness.usable_samples(options.pairs)]
    base = _embedded(captions, scratch, PRESETS[0])
    for length in (128, 248):
        cosines = (base * _embedded(captions, scratch, PRESETS[0], f"model.context_length={length}")).sum(1)
        print(
            f"SigLIP at {length} tokens: cosine {cosines.mean():.3f}, at least {cosines.min():.3f}",
            flush=True,
        )


def memory(options: argparse.Namespace, scratch: Path) -> None:
    data = "data=table", f"data.train={options.pairs}", "data.workers=0"
    for model in PRESETS:
        words = model, *data, "train.batch_size=8", "train.steps=2", "precision=fp32"
        forecast = clipft_json("plan", *words)["host_peak_bytes"]
        peak = measure(clipft("train", *words, f"run.dir={scratch / 'run'}")).host_peak
        print(
            f"{model}: peak {gib(peak)} GiB, forecast {gib(forecast)} ({forecast / peak - 1:+.1%})",
            flush=True,
        )
        shutil.rmtree(scratch / "run")


def fit(options: argparse.Namespace, scratch: Path) -> None:
    import torch
    from PIL import Image
    from transformers import AutoModel, AutoProcessor

    run, val = scratch / "fit", options.classes / "val"
    data = "data=folder", f"data.train={options.classes / 'train'}", f"data.val={val}"
    took = measure(clipft("fit", PRESETS[1], *data, "fit.max_time=10m", f"run.dir={run}"), every=1)
    result = json.loads((run / "summary.json").read_text())
    print(f"{took.seconds:.0f} s, {' '.join(result['chosen'])}\n{took.output.splitlines()[-1]}", flush=True)

    model = AutoModel.from_pretrained(run / "model", use_kernels=False)
    processor, folders = AutoProcessor.from_pretrained(run / "model"), sorted(val.iterdir())
    prompts = [f"a photo of a {folder.name.replace('_', ' ')}." for folder in folders]
    with torch.no_grad():
        tokens = processor(text=prompts, padding="max_length", return_tensors="pt")
        texts, hits = torch.nn.functional.normalize(model.get_text_features(**tokens).pooler_output), []
        for number, folder in enumerate(folders):
            pixels = processor(images=[Image.open(path) for path in folder.iterdir()], return_tensors="pt")
            hits += (
                (model.get_image_features(**pixels).pooler_output @ texts.T).argmax(1) == number
            ).tolist()
    print(f"Top-1 is {score(result['after']):.4f} in clipft, and {np.mean(hits):.4f} in plain transformers.")


def _embedded(captions: list[str], scratch: Path, *model: str) -> np.ndarray:
    (scratch / "texts.txt").write_text("\n".join(captions), "utf-8")
    (out := scratch / "texts.npz").unlink(missing_ok=True)
    measure(clipft("embed", *model, f"texts={scratch / 'texts.txt'}", f"out={out}"))
    return np.load(out)["embeddings"]


if __name__ == "__main__":
    main()
