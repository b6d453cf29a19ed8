"""Fine-tune SigLIP with another library and its usual recipe. The benchmarks run this.

    python scripts/peer_finetune.py sentence-transformers MODEL PAIRS.csv STEPS OUT [lora]
    python scripts/peer_finetune.py plain MODEL FOLDER SECONDS OUT
    python scripts/peer_finetune.py metric-learning MODEL FOLDER SECONDS OUT

`plain` is transformers with a softmax over frozen class prompts. `metric-learning` is
pytorch-metric-learning, for which each folder is an item. The last line of the output is one step's time.
"""

import math
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import psutil
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, RandomSampler
from torchvision import datasets, transforms
from transformers import AutoModel, AutoProcessor, TrainerCallback

RANK = 16
RATE, HEAD_RATE, WARMUP = 2e-5, 2e-4, 0.1
MANY = 100_000  # samples, of which the clock allows a few
BF16 = torch.cpu._is_avx512_bf16_supported()


def with_sentence_transformers(
    name: str, table: str, steps: str, out: str, mode: str = "full"
) -> list[float]:
    import sentence_transformers as st
    from datasets import Dataset, Image
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    ends: list[float] = []

    class StepTimes(TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(time.monotonic())

    model = st.SentenceTransformer(name, device="cpu")
    # SigLIP was trained on captions padded to the full length.
    model[0].processing_kwargs = {"text": {"padding": "max_length", "max_length": 64}}
    if mode == "lora":  # the same matrices and rank as clipft's default
        from peft import LoraConfig

        model.add_adapter(LoraConfig(r=RANK, target_modules=r".*layers.*\.(\w+_proj|fc\d)"))
    pairs = Dataset.from_csv(table, cache_dir=out, keep_default_na=False).cast_column("image", Image())
    arguments = st.SentenceTransformerTrainingArguments(
        out,
        max_steps=int(steps),
        per_device_train_batch_size=16,
        learning_rate=RATE,
        warmup_steps=WARMUP,
        use_cpu=True,
        bf16=BF16,
        save_strategy="no",
        report_to="none",
    )
    loss = MultipleNegativesRankingLoss(model)
    st.SentenceTransformerTrainer(model, arguments, pairs, loss=loss, callbacks=[StepTimes()]).train()
    model.save(out)
    return ends


def plain(name: str, folder: str, seconds: str, out: str) -> list[float]:
    model, processor = AutoModel.from_pretrained(name), AutoProcessor.from_pretrained(name)
    pictures = _pictures(folder, transforms.RandomHorizontalFlip())
    prompts = [f"a photo of a {label.replace('_', ' ')}." for label in pictures.classes]
    with torch.no_grad():
        tokens = processor(text=prompts, padding="max_length", return_tensors="pt")
        classes = F.normalize(model.text_model(**tokens).pooler_output) * model.logit_scale.exp()
    batches = DataLoader(pictures, 16, sampler=RandomSampler(pictures, num_samples=MANY))
    ends = _train(model, batches, lambda found, labels: F.cross_entropy(found @ classes.T, labels), seconds)
    model.save_pretrained(out)
    processor.save_pretrained(out)
    return ends


def metric_learning(name: str, folder: str, seconds: str, out: str) -> list[float]:
    from pytorch_metric_learning import losses, miners, samplers

    model, pictures = AutoModel.from_pretrained(name), _pictures(folder)
    loss, miner = losses.MultiSimilarityLoss(), miners.MultiSimilarityMiner()
    batches = DataLoader(pictures, 32, sampler=samplers.MPerClassSampler(pictures.targets, 4, 32, MANY))
    ends = _train(model, batches, lambda found, items: loss(found, items, miner(found, items)), seconds)
    model.save_pretrained(out)
    AutoProcessor.from_pretrained(name).save_pretrained(out)
    return ends


def _pictures(folder: str, *flips: object) -> datasets.ImageFolder:
    views = [
        transforms.Resize((224, 224), transforms.InterpolationMode.BICUBIC),
        transforms.RandomResizedCrop(224, (0.7, 1.0)),
        *flips,
        transforms.ToTensor(),
        transforms.Normalize(0.5, 0.5),
    ]
    return datasets.ImageFolder(folder, transforms.Compose(views))


def _train(
    model: Any, batches: Iterable[Any], loss: Callable[..., torch.Tensor], seconds: str
) -> list[float]:
    """The picture tower, with a warm-up and a cosine that ends when the process is `seconds` old."""
    tower, ends = model.vision_model, [time.time()]
    body = [weight for key, weight in tower.named_parameters() if not key.startswith("head.")]
    optimizer = torch.optim.AdamW([{"params": body}, {"params": tower.head.parameters()}])
    length = psutil.Process().create_time() + float(seconds) - ends[0]
    for pixels, labels in batches:
        with torch.autocast("cpu", torch.bfloat16, enabled=BF16):
            embeddings = tower(pixels).pooler_output
        loss(F.normalize(embeddings.float()), labels).backward()
        done = min(1, (time.time() - ends[0]) / length)
        share = min(done / WARMUP, (1 + math.cos(math.pi * done)) / 2)
        for group, rate in zip(optimizer.param_groups, (RATE, HEAD_RATE), strict=True):
            group["lr"] = rate * share
        torch.nn.utils.clip_grad_norm_(tower.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.time())
        if done == 1:
            break
    return ends


PEERS: dict[str, Callable[..., list[float]]] = {
    "sentence-transformers": with_sentence_transformers,
    "plain": plain,
    "metric-learning": metric_learning,
}

if __name__ == "__main__":
    import numpy as np

    torch.manual_seed(0)
    np.random.seed(0)
    step_ends = PEERS[sys.argv[1]](*sys.argv[2:])
    print(len(step_ends), "steps")
    print(statistics.median(end - start for start, end in pairwise(step_ends)))
