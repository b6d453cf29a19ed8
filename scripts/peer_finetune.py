"""Fine-tune SigLIP with sentence-transformers and its usual recipe. The benchmarks run this.

    python scripts/peer_finetune.py MODEL PAIRS.csv STEPS OUT [lora]

The last line of its output is the time that one step took.
"""

import statistics
import sys
import time
from itertools import pairwise

import datasets
import sentence_transformers as st
import torch
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import TrainerCallback

RANK = 16


class StepTimes(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        self.ends.append(time.monotonic())


def main(name: str, table: str, steps: str, out: str, mode: str = "full") -> None:
    # SigLIP was trained on captions padded to the full length.
    padding = {"text": {"padding": "max_length", "max_length": 64}}
    model = st.SentenceTransformer(name, device="cpu")
    model[0].processing_kwargs = padding
    if mode == "lora":  # the same matrices and rank as clipft's default
        from peft import LoraConfig

        model.add_adapter(LoraConfig(r=RANK, target_modules=r".*layers.*\.(\w+_proj|fc\d)"))
    pairs = datasets.Dataset.from_csv(table, cache_dir=out, keep_default_na=False)
    arguments = st.SentenceTransformerTrainingArguments(
        out,
        max_steps=int(steps),
        per_device_train_batch_size=16,
        learning_rate=2e-5,
        warmup_steps=0.1,
        use_cpu=True,
        bf16=torch.cpu._is_avx512_bf16_supported(),
        save_strategy="no",
        report_to="none",
    )
    times = StepTimes()
    st.SentenceTransformerTrainer(
        model,
        arguments,
        pairs.cast_column("image", datasets.Image()),
        loss=MultipleNegativesRankingLoss(model),
        callbacks=[times],
    ).train()
    model.save(out)
    print(statistics.median(end - start for start, end in pairwise(times.ends)))


if __name__ == "__main__":
    main(*sys.argv[1:])
