"""Export the real SigLIP B/16 in every format, and train the converted model through open_clip.

    python scripts/check_export.py
    python scripts/check_export.py --int8 RUN ...

It downloads 0.8 GB once, and needs about 5 GB of RAM and 4 GB under the temporary folder.
With --int8, it only exports each run in int8, and times the first one's picture tower beside its fp32.
"""

import argparse
import contextlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

import harness

MODEL = "google/siglip-base-patch16-224"
FORMATS = ("open_clip", "transformers", "sentence-transformers", "onnx")
PAIRS = {
    "red": "A red wall.",
    "green": "a green field in spring",
    "blue": "blue sky",
    "white": "snow, at noon",
}
PLAIN_TRANSFORMERS = f"""
import numpy, PIL.Image, torch, transformers
model = transformers.AutoModel.from_pretrained("{MODEL}", use_kernels=False)
images = [PIL.Image.open(key) for key in numpy.load("images.npz")["keys"]]
processor = transformers.AutoProcessor.from_pretrained("{MODEL}")
processor.image_processor = transformers.AutoImageProcessor.from_pretrained("{MODEL}", backend="pil")
texts = open("texts.txt").read().splitlines()
inputs = processor(images=images, text=texts, padding="max_length", return_tensors="pt")
with torch.no_grad():
    out = model(**inputs)
numpy.savez("plain.npz", images=out.image_embeds, texts=out.text_embeds)
"""


def clipft(*words: str) -> tuple[str, str]:
    """What the command printed, and its cost."""
    measured = harness.measure(harness.clipft(*words))
    return measured.output, f"{measured.seconds:.0f} s, peak {harness.gib(measured.host_peak)} GiB"


def write_pairs() -> None:
    Path("pictures").mkdir()
    for seed, colour in enumerate(PAIRS):
        blots = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)).resize(
            (320, 240)
        )
        Image.blend(Image.new("RGB", blots.size, colour), blots, 0.3).save(f"pictures/{colour}.png")
        Path(f"pictures/{colour}.txt").write_text(PAIRS[colour])
    Path("texts.txt").write_text("\n".join(PAIRS.values()))


def check_embeddings() -> None:
    for side, place in (("images", "pictures"), ("texts", "texts.txt")):
        clipft("embed", "model=siglip-b-16", f"{side}={place}", f"out={side}.npz", "device=cpu")
    subprocess.run([sys.executable, "-c", PLAIN_TRANSFORMERS], check=True)
    for side in ("images", "texts"):
        cosine = (np.load(f"{side}.npz")["embeddings"] * np.load("plain.npz")[side]).sum(1).min()
        print(f"embed, {side}: cosine {cosine:.6f} to plain transformers", flush=True)
        assert cosine >= 0.9999


def check_training() -> None:
    """The same two steps through both back ends must give the same losses."""
    settings = (
        "data=folder data.train=pictures data.augment=false train.batch_size=4 train.steps=2 optim.warmup=0"
    )
    losses = {}
    for backend, model in (
        ("transformers", "model=siglip-b-16"),
        ("open_clip", "model=open-clip model.name=local-dir:open_clip"),
    ):
        _, cost = clipft("train", *f"{model} {settings} device=cpu precision=fp32 run.dir=run".split())
        lines = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
        losses[backend] = [line["loss"] for line in lines if "loss" in line]
        print(f"two steps through {backend}: losses {np.round(losses[backend], 5)}, {cost}", flush=True)
        shutil.rmtree("run")
    np.testing.assert_allclose(losses["open_clip"], losses["transformers"], rtol=1e-2)


def check_int8(runs: list[Path]) -> None:
    for number, run in enumerate(runs):
        printed, cost = clipft("export", f"ckpt={run}", "format=onnx", "quantize=int8", f"out=int8-{number}")
        print(f"{run}: {printed[printed.index('Reloaded') :].strip()} ({cost})", flush=True)
    clipft("export", f"ckpt={runs[0]}", "format=onnx", "out=fp32")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    towers = [onnxruntime.InferenceSession(f"{name}/image.onnx", options) for name in ("fp32", "int8-0")]
    pixels = np.random.default_rng(0).uniform(-1, 1, (1, *towers[0].get_inputs()[0].shape[1:]))
    seconds = np.zeros((15, 2))
    for turn, side in np.ndindex(seconds.shape):
        started = time.process_time()
        towers[side].run(None, {"pixel_values": np.float32(pixels)})
        seconds[turn, side] = time.process_time() - started
    fp32, int8 = np.median(seconds, axis=0)
    print(f"One picture on one thread: fp32 {fp32:.3f} s, int8 {int8:.3f} s, {fp32 / int8:.2f} times as fast")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--int8", nargs="+", default=[], type=Path, metavar="RUN")
    runs = [run.absolute() for run in parser.parse_args().int8]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        if runs:
            return check_int8(runs)
        write_pairs()
        for format in FORMATS:
            printed, cost = clipft("export", "model=siglip-b-16", f"format={format}", f"out={format}")
            cosine = re.findall(r"cosine of \d\.\d+", printed)[0]
            print(f"{format}: {cosine}, {cost}", flush=True)
            if format != "open_clip":
                shutil.rmtree(format)
        check_embeddings()
        check_training()


if __name__ == "__main__":
    main()
