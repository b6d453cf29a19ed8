"""Fine-tune SigLIP's picture tower on class folders in plain transformers. `bench_fit.py` runs this.

    python scripts/plain_finetune.py MODEL FOLDER STEPS OUT

The loss is the softmax over frozen class prompts. The last line of its output is the time that one step took.
"""

import statistics
import sys
import time
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, RandomSampler
from torchvision import datasets, transforms
from transformers import AutoModel, AutoProcessor, get_cosine_schedule_with_warmup

BATCH_SIZE, RATE, HEAD_RATE = 16, 2e-5, 2e-4


def main(name: str, folder: str, steps: str, out: str) -> None:
    torch.manual_seed(0)
    model, processor, total = AutoModel.from_pretrained(name), AutoProcessor.from_pretrained(name), int(steps)
    views = [
        transforms.Resize((224, 224), transforms.InterpolationMode.BICUBIC),
        transforms.RandomResizedCrop(224, (0.7, 1.0)),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize(0.5, 0.5),
    ]
    pictures = datasets.ImageFolder(folder, transforms.Compose(views))
    prompts = [f"a photo of a {label.replace('_', ' ')}." for label in pictures.classes]
    with torch.no_grad():
        tokens = processor(text=prompts, padding="max_length", return_tensors="pt")
        classes = F.normalize(model.text_model(**tokens).pooler_output) * model.logit_scale.exp()

    tower = model.vision_model
    body = [weight for key, weight in tower.named_parameters() if not key.startswith("head.")]
    optimizer = torch.optim.AdamW(
        [{"params": body}, {"params": tower.head.parameters(), "lr": HEAD_RATE}], RATE
    )
    schedule, ends = get_cosine_schedule_with_warmup(optimizer, total // 10, total), []
    order = RandomSampler(pictures, num_samples=total * BATCH_SIZE)
    for pixels, labels in DataLoader(pictures, BATCH_SIZE, sampler=order):
        with torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported()):
            embeddings = tower(pixels).pooler_output
        F.cross_entropy(F.normalize(embeddings.float()) @ classes.T, labels).backward()
        torch.nn.utils.clip_grad_norm_(tower.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        ends.append(time.monotonic())
    model.save_pretrained(out)
    processor.save_pretrained(out)
    print(statistics.median(end - start for start, end in pairwise(ends)))


if __name__ == "__main__":
    main(*sys.argv[1:])
