"""Hold models at their real size to their own libraries.

    python scripts/check_models.py [families] [export] [sizes] [--data captions.csv] [--names NAME ...]
    python scripts/check_models.py int8 --runs RUN ...

families  One small member of each family in open_clip's registry, with random weights. Its embeddings and one
          step's gradients, in two chunks and without dropout, are compared with open_clip's. Then it makes an
          update. What cannot be downloaded gets a stand-in, and the table says so.
export    The real SigLIP B/16 in every format, which the format's library reloads.
sizes     The real SigLIP B/16 with larger pictures and longer captions, and no training.
int8      Each run in int8, and the time of the first one's picture tower beside its fp32.
"""

import argparse
import contextlib
import dataclasses
import functools
import logging
import re
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

import harness
from harness import clipft, gib, measure, row

# A family is the names that match its pattern, and no earlier one.
FAMILIES = {
    "naflexclap_xxs": "naflexclap",
    "CLAP-HTSAT-tiny": "CLAP",
    "naflexgenlap_test_1d": "naflexgenlap",
    "naflexgenlip_test": "naflexgenlip",
    "mammut2_ViT-B-32": "mammut",
    "moderntext-ViT-B-32-256": "moderntext",
    "coca2_ViT-B-32": "coca2",
    "coca_roberta-ViT-B-32": "coca_roberta",
    "coca_ViT-B-32": "coca",
    "ViT-B-16-SigLIP2-naflex": "SigLIP2-naflex",
    "naflex_ViT-B-32": "naflex",
    "ViT-B-32-SigLIP2-256": "SigLIP2",
    "ViT-B-16-SigLIP": "SigLIP",
    "ViT-L-14-CLIPA": "CLIPA",
    "ViT-L-14-worldwide": "worldwide",
    "xlm-roberta-base-ViT-B-32": "xlm-roberta",
    "roberta-ViT-B-32": "roberta",
    "mt5-base-ViT-B-32": "mt5",
    "nllb-clip-base": "nllb",
    "gte-modernbert-base-ViT-B-32-256": "modernbert",
    "ViTamin-S": "ViTamin",
    "ViT-S-32-alt": "^ViT-",
    "RN50": "^RN",
    "convnext_tiny": "convnext",
    "EVA01-g-14": "EVA01",
    "EVA02-B-16": "EVA02",
    "MobileCLIP-B": "MobileCLIP2?-[BL]",
    "MobileCLIP-S1": "MobileCLIP-S",
    "MobileCLIP2-S0": "MobileCLIP2-S",
    "PE-Core-T-16-384": "PE-Core",
    "swin_base_patch4_window7_224": "swin",
    "vit_medium_patch16_gap_256": "gap",
    "vit_relpos_medium_patch16_cls_224": "relpos",
}
CAPTIONS = ["a dog", "two cats asleep on a very old red sofa"]
STAND_INS = {"mt5-base-ViT-B-32": "mt5", "nllb-clip-base": "m2m_100"}
MOST_BLOCKS = 2  # for the families whose smallest member is large


def families(options: argparse.Namespace, scratch: Path) -> bool:
    import open_clip

    unclaimed, held = set(open_clip.list_models()), True
    row("Member", "Names in its family", "Lowest cosine", "Gradient error", "Remarks")
    for name, pattern in FAMILIES.items():
        family = {each for each in unclaimed if re.search(pattern, each)}
        unclaimed -= family
        if name in (options.names or FAMILIES):
            try:
                row(f"`{name}`", len(family), *harness.called(check, name, scratch / name)[0])
            except SystemExit as failure:
                held = False
                row(f"`{name}`", len(family), "", "", f"FAILED: {str(failure)[-600:]}")
    if unclaimed:
        print(f"No family has {', '.join(sorted(unclaimed))}.")
    return held and not unclaimed


def check(name: str, scratch: str) -> tuple[str, str, str]:
    import open_clip

    from clipft.errors import ConfigError, first_line

    logging.disable(logging.WARNING)
    remarks = _within_reach(name, open_clip.factory._MODEL_CONFIGS[name], scratch)
    try:
        with contextlib.ExitStack() as stack:
            cosine, error = _compare(name, stack)
    except ConfigError as refusal:
        return "", "", f"Refused: {first_line(refusal).removeprefix(name).strip()[:150]}"
    assert cosine > 0.9999 and error < 1e-3, (cosine, error)
    return f"{cosine:.6f}", f"{error:.0e}", " ".join(remarks)


def _within_reach(name: str, config: dict[str, Any], scratch: str) -> list[str]:
    """Changes the registry's entry, for clipft and for open_clip alike."""
    import open_clip

    remarks, vision, text = [], config.get("vision_cfg", {}), config.get("text_cfg", {})
    if re.search("-[Lg]-", name):
        remarks.append(f"Cut to {MOST_BLOCKS} blocks.")
        vision |= {"timm_model_kwargs": {"depth": MOST_BLOCKS}} if "timm_model_name" in vision else {}
        vision["layers"] = text["layers"] = MOST_BLOCKS
    if kind := STAND_INS.get(name):
        from transformers import AutoConfig

        try:
            AutoConfig.from_pretrained(text["hf_model_name"])
        except OSError:
            remarks.append(f"With a small `{kind}` text tower.")
            text["hf_model_name"] = scratch
            AutoConfig.for_model(kind, d_model=128, num_layers=2, encoder_layers=2).save_pretrained(scratch)
    try:
        if text.get("hf_tokenizer_name"):
            open_clip.get_tokenizer(name)
    except (OSError, ValueError):
        remarks.append("With CLIP's tokenizer.")
        words = open_clip.SimpleTokenizer(context_length=text.get("context_length", 77))
        words.encoder = {
            token: number % text.get("vocab_size", 30000) for token, number in words.encoder.items()
        }
        words.sot_token_id, words.eot_token_id = (
            words.encoder["<start_of_text>"],
            text.get("eos_id") or words.encoder["<end_of_text>"],
        )
        open_clip.get_tokenizer = lambda *_, **__: words
    return remarks


def _compare(name: str, stack: contextlib.ExitStack) -> tuple[float, float]:
    import open_clip
    import torch
    from open_clip.loss import ClipLoss, SigLipLoss
    from open_clip.transform import PreprocessCfg, naflex_eval_transform_v2
    from torch.utils.data import default_collate

    import support
    from clipft.data.stream.transforms import evaluation_view
    from clipft.exporting.exported_model import pictures
    from clipft.models.encoder import Chunk

    words = ["model=open-clip", f"model.name={name}", "model.pretrained=null", *support.ON_CPU]
    words += ["train.batch_size=2", "memory.chunk_size=1", "loss.caption_weight=0", "optim=sgd"]
    step, source = stack.enter_context(support.built_step(*words))
    encoder, inputs = step.encoder.train(False), source.preprocessing

    model, _, transform = open_clip.create_model_and_transforms(name, pretrained_text=False)
    model.eval().load_state_dict(encoder.model.state_dict())
    if inputs.image.patches:
        cut = naflex_eval_transform_v2(PreprocessCfg(**model.visual.preprocess_cfg))
        transform = cut(inputs.image.patches, inputs.image.size[1])
    shown, tokens = pictures()[1:], open_clip.get_tokenizer(name)(CAPTIONS)
    encode = functools.partial(model.encode_image, normalize=True)
    image = torch.cat([encode(default_collate([transform(picture)])) for picture in shown])
    logits = image, model.encode_text(tokens, normalize=True), model.logit_scale.exp()
    (ClipLoss()(*logits) if model.logit_bias is None else SigLipLoss()(*logits, model.logit_bias)).backward()

    images = np.stack([np.asarray(evaluation_view(picture, inputs.image)) for picture in shown])
    batch = dataclasses.replace(support.random_batch(source, CAPTIONS), images=images)
    with torch.no_grad():
        ours = encoder(Chunk(batch.images, batch.tokens))
    step.backward(support.inputs_of(step, batch))
    pairs = [(encoder.weights[n].grad, w.grad) for n, w in model.named_parameters() if w.grad is not None]
    error = sum((a - b).square().sum() for a, b in pairs) / sum(b.square().sum() for _, b in pairs)
    encoder.train().zero_grad()
    assert step(support.shared(step, batch), 1, 1e-5)["grad_norm"].isfinite()
    cosines = torch.cat([(ours.image * logits[0]).sum(1), (ours.text * logits[1]).sum(1)])
    return cosines.min().item(), error.sqrt().item()


def export(_: argparse.Namespace, scratch: Path) -> None:
    row("format", "cosine", "seconds", "GiB")
    for format in ("open_clip", "transformers", "sentence-transformers", "onnx"):
        cost = measure(clipft("export", "model=siglip-b-16", f"format={format}", f"out={scratch / format}"))
        cosine = re.findall(r"cosine of (\d\.\d+)", cost.output)[0]
        row(format, cosine, round(cost.seconds), gib(cost.host_peak))
        shutil.rmtree(scratch / format)


def sizes(options: argparse.Namespace, scratch: Path) -> None:
    def embedded(*words: str) -> np.ndarray:
        (out := scratch / "texts.npz").unlink(missing_ok=True)
        measure(clipft("embed", "model=siglip-b-16", *words, f"texts={texts}", f"out={out}"))
        return np.load(out)["embeddings"]

    pairs = options.data or sys.exit("Name captioned photographs with --data.")
    for side in (224, 256):
        scores = harness.clipft_json(
            "eval", "model=siglip-b-16", f"model.image_size={side}", f"data.val={pairs}"
        )
        print(
            f"At {side} pixels: mean R@1 {(scores['image_to_text_r1'] + scores['text_to_image_r1']) / 2:.3f}"
        )
    captions = [sample.captions[0] for sample in harness.usable_samples(pairs)]
    (texts := scratch / "texts.txt").write_text("\n".join(captions), "utf-8")
    base = embedded()
    for length in (128, 248):
        cosines = (base * embedded(f"model.context_length={length}")).sum(1)
        print(f"At {length} tokens: cosine {cosines.mean():.3f}, at least {cosines.min():.3f}")


def int8(options: argparse.Namespace, scratch: Path) -> None:
    import onnxruntime

    for number, run in enumerate(options.runs or sys.exit("Name the runs with --runs.")):
        cost = measure(
            clipft("export", f"ckpt={run}", "format=onnx", "quantize=int8", f"out={scratch}/{number}")
        )
        print(f"{run}: {cost.output[cost.output.index('Reloaded') :].strip()} ({cost.seconds:.0f} s)")
    measure(clipft("export", f"ckpt={options.runs[0]}", "format=onnx", f"out={scratch}/fp32"))
    one_thread = onnxruntime.SessionOptions()
    one_thread.intra_op_num_threads = 1
    towers = [
        onnxruntime.InferenceSession(scratch / name / "image.onnx", one_thread) for name in ("fp32", "0")
    ]
    pixels = np.random.default_rng(0).uniform(-1, 1, (1, *towers[0].get_inputs()[0].shape[1:]))
    seconds = np.zeros((15, 2))
    for turn, side in np.ndindex(seconds.shape):
        started = time.process_time()
        towers[side].run(None, {"pixel_values": np.float32(pixels)})
        seconds[turn, side] = time.process_time() - started
    fp32, int8 = np.median(seconds, axis=0)
    print(f"One picture on one thread: fp32 {fp32:.3f} s, int8 {int8:.3f} s, {fp32 / int8:.2f} times as fast")


if __name__ == "__main__":
    parser = harness.parser_for(__doc__, devices=False)
    parser.add_argument("--names", nargs="+", choices=FAMILIES, metavar="NAME", help="only these `families`")
    parser.add_argument("--runs", nargs="+", type=Path, metavar="RUN", help="for `int8`")
    parts = {part.__name__: part for part in (families, export, sizes, int8)}
    harness.run_parts(parser, parts, usual=["families", "export"])
