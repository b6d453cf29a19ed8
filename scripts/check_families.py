"""Hold one small member of each family in open_clip's registry to the library itself.

    python scripts/check_families.py [NAME ...]

Each runs in a process of its own, at its real size with random weights. clipft's embeddings and one
step's gradients, in two chunks and without dropout, are compared with open_clip's. Then it makes an update.
A tokenizer or a text tower's config that cannot be downloaded gets a stand-in, and the table says so.
"""

import contextlib
import functools
import logging
import re
import subprocess
import sys
import tempfile
from typing import Any

from harness import row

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


def main() -> int:
    if sys.argv[1:2] == ["--one"]:
        with tempfile.TemporaryDirectory() as scratch:
            print(" | ".join(check(sys.argv[2], scratch)))
        return 0
    import open_clip

    unclaimed, failed = set(open_clip.list_models()), False
    row("Member", "Names in its family", "Lowest cosine", "Gradient error", "Remarks")
    for name, pattern in FAMILIES.items():
        family = {each for each in unclaimed if re.search(pattern, each)}
        unclaimed -= family
        if name in (sys.argv[1:] or FAMILIES):
            done = subprocess.run([sys.executable, __file__, "--one", name], capture_output=True, text=True)
            failed |= bool(done.returncode)
            crash = f" | | FAILED with code {done.returncode}: {done.stderr[-600:]}"
            row(f"`{name}`", len(family), crash if done.returncode else done.stdout.splitlines()[-1])
    if unclaimed:
        print(f"No family has {', '.join(sorted(unclaimed))}.")
    return int(failed or bool(unclaimed))


def check(name: str, scratch: str) -> tuple[str, str, str]:
    import open_clip

    from clipft.errors import ConfigError, first_line

    logging.disable(logging.WARNING)
    remarks = _within_reach(name, open_clip.factory._MODEL_CONFIGS[name], scratch)
    try:
        cosine, error = _compare(name)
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


def _compare(name: str) -> tuple[float, float]:
    import numpy as np
    import open_clip
    import torch
    from open_clip.loss import ClipLoss, SigLipLoss
    from open_clip.transform import PreprocessCfg, naflex_eval_transform_v2
    from torch.utils.data import default_collate

    import clipft
    from clipft.data.batch import Batch, Position
    from clipft.data.stream.transforms import evaluation_view
    from clipft.exporting.comparison import pictures
    from clipft.memory.launch_plan import plan_memory
    from clipft.models import build
    from clipft.models.encoder import Chunk
    from clipft.parallel.group import Group
    from clipft.parallel.strategies import Strategy
    from clipft.run.parts import build_encoder, build_optimizer, build_step
    from clipft.training.feed import arrange, share

    words = f"model.name={name}", "model.pretrained=null", "precision=fp32", "memory.chunk_size=1"
    config = clipft.load_config(
        "model=open-clip", *words, "train.batch_size=2", "loss.caption_weight=0", "optim=sgd"
    )
    stored, group, cpu = build.stored_model(config, None), Group(), torch.device("cpu")
    memory, strategy = plan_memory(config, None, stored.source, None, cpu, group), Strategy(group, cpu)
    inputs, stack = stored.source.preprocessing, contextlib.ExitStack()
    encoder = build_encoder(config, stored, None, memory, strategy, stack)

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
    batch = Batch(
        images, inputs.tokenize(CAPTIONS), np.arange(2), ["a", "b"], [], 0, Position(), np.arange(2)
    )
    with stack:
        optimizer = build_optimizer(config, encoder.train(False), memory, strategy, stack)
        step = build_step(config, optimizer, None, memory.work, memory.plan, strategy)
        with torch.no_grad():
            ours = encoder(Chunk(batch.images, batch.tokens))
        step.backward(step.prepared(share(arrange(batch, encoder), group), 1).on(step.strategy.device))
        pairs = [(encoder.weights[n].grad, w.grad) for n, w in model.named_parameters() if w.grad is not None]
        error = sum((a - b).square().sum() for a, b in pairs) / sum(b.square().sum() for _, b in pairs)
        encoder.train().zero_grad()
        assert step(share(arrange(batch, encoder), group), 1, 1e-5)["grad_norm"].isfinite()
    cosines = torch.cat([(ours.image * logits[0]).sum(1), (ours.text * logits[1]).sum(1)])
    return cosines.min().item(), error.sqrt().item()


if __name__ == "__main__":
    sys.exit(main())
