"""Every config key, as typed and frozen dataclasses.

A key whose default is `None` is chosen automatically, or is off, as its description says.
"""

from dataclasses import MISSING, dataclass, field
from typing import Any, Literal

from clipft.util.units import GIB, Bytes, Seconds

REQUIRED: Any = MISSING

Bounds = tuple[tuple[str, float], ...]  # under pydantic's names, like ("ge", 1)


def key(
    default: Any,
    doc: str,
    *,
    resumable: bool = False,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
) -> Any:
    limits = {"ge": at_least, "gt": above, "le": at_most, "lt": below}
    bounds = tuple((name, bound) for name, bound in limits.items() if bound is not None)
    return field(default=default, metadata={"doc": doc, "resumable": resumable, "bounds": bounds})


@dataclass(frozen=True)
class ModelConfig:
    backend: Literal["open_clip", "transformers", "custom"] = key("open_clip", "Set by `model=`.")
    name: str | None = key(
        None,
        "open_clip: a registry name, `hf-hub:…` or `local-dir:…`. transformers: a hub id or folder. "
        "custom: a factory, `module:function` or `file.py:function`.",
    )
    pretrained: str | None = key(
        "default", "A tag or a weights file; `default` is the model's own, and `null` is random weights."
    )
    patch_dropout: float = key(0.0, "The share of image patches dropped in training.", at_least=0, below=1)
    trust_remote_code: bool = key(False, "Run the code that a model ships.", resumable=True)
    freeze_batch_norm: bool = key(True, "Keep BatchNorm statistics fixed, which chunks need to be exact.")

    @property
    def runs_own_code(self) -> bool:
        return self.trust_remote_code or self.backend == "custom"


@dataclass(frozen=True)
class DataConfig:
    kind: Literal["shards", "table", "folder", "demo"] = key("shards", "The source's form; set by `data=`.")
    train: tuple[str, ...] = key((), "Training data: a path, glob, brace range, URL or list.", resumable=True)
    val: tuple[str, ...] = key((), "Validation data, in any form.", resumable=True)
    val_fraction: float = key(0.0, "Hold out this share of the training images.", at_least=0, below=1)
    weights: tuple[float, ...] = key((), "Each `data.train` entry's share of an epoch.", above=0)
    template: str = key("a photo of a {}.", "Turns a class label into a caption.")
    class_names: tuple[str, ...] = key((), "Names for class numbers: a list, or a file with one a line.")
    image_key: str | None = key(None, "The column or shard member that holds the image; else detected.")
    caption_key: tuple[str, ...] = key(
        (), "The columns, shard members or JSON fields that hold captions; else detected."
    )
    label_key: str | None = key(None, "The column, shard member or JSON field that holds a class label.")
    image_root: str | None = key(
        None, "The folder that a table's image paths start from; else found near the table.", resumable=True
    )
    separator: str | None = key(None, "A table's separator: one character, or `tab`; else detected.")
    encoding: str | None = key(
        None, "The encoding of text that is not Unicode, like `cp1251`; else guessed.", resumable=True
    )
    partial_shards: bool = key(False, "Train on what is whole when local shards are cut short or missing.")
    shuffle_shards: int | None = key(
        None, "Shards shuffled together; else all, or 4 where they are remote or compressed.", at_least=1
    )
    augment: bool | None = key(
        None, "Random crops; `false` is the model's evaluation transform. Off for `tune=head` and `last`."
    )
    max_skipped: float = key(
        0.05, "Stop when more than this share of samples is left out.", resumable=True, at_least=0, at_most=1
    )
    workers: int | None = key(None, "Decoding processes; 0 decodes in place.", resumable=True, at_least=0)
    prefetch: int | None = key(None, "Batches decoded ahead.", resumable=True, at_least=0)


@dataclass(frozen=True)
class CacheConfig:
    dir: str | None = key(
        None, "Indexes, shards and features; else `$CLIPFT_CACHE`, else `~/.cache/clipft`.", resumable=True
    )
    shards: Bytes = key(20 * GIB, "Disk for remote and compressed shards.", resumable=True, above=0)
    features: Bytes = key(10 * GIB, "Disk for the outputs of frozen layers; 0 is off.", resumable=True)


@dataclass(frozen=True)
class PrecisionConfig:
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = key("auto", "Set by `precision=`.", resumable=True)
    tf32: bool = key(True, "Let CUDA use TF32 for fp32 matrix products.", resumable=True)


@dataclass(frozen=True)
class MemoryConfig:
    auto: bool = key(True, "Plan the unset keys below; with `false` they are off.", resumable=True)
    budget: Bytes | None = key(None, "Memory of one GPU; else what is free.", resumable=True, above=0)
    host_budget: Bytes | None = key(
        None, "RAM of the whole process tree; else what is available.", resumable=True, above=0
    )
    chunk_size: int | None = key(None, "Pairs encoded at once.", resumable=True, at_least=1)
    recompute_image_blocks: int | Literal["all"] | None = key(
        None, "Image blocks under activation checkpointing.", resumable=True, at_least=0
    )
    recompute_text_blocks: int | Literal["all"] | None = key(
        None, "Text blocks under activation checkpointing.", resumable=True, at_least=0
    )
    loss_tile: int | None = key(None, "The side of one tile of logits.", resumable=True, at_least=1)
    offload: Literal["none", "host", "disk"] | None = key(
        None, "Where optimizer state waits between updates.", resumable=True
    )
    offload_dir: str | None = key(None, "The folder for `disk`; else `cache.dir`.", resumable=True)
    frozen_bf16: bool | None = key(
        None, "Keep frozen weight matrices in bf16; only with `precision=bf16`.", resumable=True
    )
    background_save: bool | None = key(
        None, "Write checkpoints from a copy in RAM while training goes on.", resumable=True
    )


@dataclass(frozen=True)
class TuneConfig:
    mode: Literal["full", "lora", "last", "head"] = key("full", "Set by `tune=`.")
    image_blocks: int | None = key(
        None, "For `last` and `lora`: the final image blocks that train; 0 freezes the tower.", at_least=0
    )
    text_blocks: int | None = key(None, "The same for the text tower.", at_least=0)
    rank: int = key(16, "LoRA's rank.", at_least=1)
    alpha: float | None = key(None, "LoRA's update is scaled by `alpha / rank`; else 2 × rank.", above=0)


@dataclass(frozen=True)
class LossConfig:
    kind: Literal["softmax", "sigmoid"] | None = key(None, "The contrastive loss; else the model's own.")
    contrastive_weight: float = key(1.0, "The weight of the contrastive loss.", at_least=0)
    caption_weight: float = key(2.0, "The weight of a CoCa model's caption loss.", at_least=0)
    matryoshka: tuple[int, ...] = key((), "Shorter embedding sizes to train and score too.", at_least=1)


@dataclass(frozen=True)
class OptimConfig:
    name: Literal["adamw", "adamw-8bit", "sgd"] = key("adamw", "Set by `optim=`.")
    lr: float | None = key(
        None, "Peak learning rate; else 1e-5 (`full`), 1e-4 (`last`, `lora`) or 5e-4 (`head`).", at_least=0
    )
    weight_decay: float = key(0.01, "Decay of weight matrices; nothing else decays.", at_least=0)
    warmup: float = key(0.1, "Below 1, a share of the run; else steps.", at_least=0)
    schedule: Literal["cosine", "constant"] = key("cosine", "The learning rate after warm-up.")
    clip_norm: float | None = key(1.0, "The largest gradient norm; `null` is off.", above=0)
    layer_decay: float = key(1.0, "Each block's rate is this times the next one's.", above=0, at_most=1)
    beta1: float = key(0.9, "Adam's first decay, and SGD's momentum.", at_least=0, below=1)
    beta2: float = key(0.98, "Adam's second decay.", at_least=0, below=1)
    eps: float = key(1e-6, "Adam's epsilon.", above=0)


@dataclass(frozen=True)
class TrainConfig:
    batch_size: int = key(64, "The pairs that the loss contrasts, over all processes.", at_least=1)
    epochs: int = key(1, "Passes over the data.", resumable=True, at_least=1)
    steps: int | None = key(None, "Updates; wins over `epochs`.", resumable=True, at_least=1)
    max_time: Seconds | None = key(
        None, "Save and exit within this time of the launch, like `11h30m`.", resumable=True, above=0
    )
    compile: bool = key(False, "Run the transformer blocks through `torch.compile`.", resumable=True)


@dataclass(frozen=True)
class EvalConfig:
    every_steps: int | None = key(None, "Also score during training.", resumable=True, at_least=1)
    metric: str | None = key(None, "The score that picks `best`; else `zero_shot_top1` or `mean_recall`.")
    patience: int | None = key(
        None, "Stop after this many evaluations without a new best.", resumable=True, at_least=1
    )
    templates: tuple[str, ...] = key(
        (), "Zero-shot prompts to average, or `imagenet` for open_clip's 80; else `data.template`."
    )
    general: tuple[str, ...] = key((), "A second, general set that shows forgetting.", resumable=True)


@dataclass(frozen=True)
class CheckpointConfig:
    every_steps: int | None = key(None, "Save every so many steps.", resumable=True, at_least=1)
    every_minutes: float | None = key(10.0, "Save every so many minutes.", resumable=True, above=0)
    keep: int = key(2, "The newest checkpoints kept, beside the best.", resumable=True, at_least=1)


@dataclass(frozen=True)
class LogConfig:
    every_steps: int = key(1, "Log every so many steps.", resumable=True, at_least=1)
    keys: bool = key(False, "Record each logged step's sample keys.", resumable=True)
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = key((), "Also log to these.", resumable=True)


@dataclass(frozen=True)
class ParallelConfig:
    strategy: Literal["auto", "ddp", "fsdp"] = key("auto", "Set by `parallel=`.", resumable=True)
    procs: int = key(1, "Local processes to start.", resumable=True, at_least=1)
    timeout: Seconds = key(1800.0, "How long a rank waits for a silent one.", resumable=True, above=0)


@dataclass(frozen=True)
class RunConfig:
    dir: str | None = key(None, "The run folder; else `runs/<date-time>-<model>`.", resumable=True)


@dataclass(frozen=True)
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    precision: PrecisionConfig = field(default_factory=PrecisionConfig)
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    tune: TuneConfig = field(default_factory=TuneConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    log: LogConfig = field(default_factory=LogConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    cache: CacheConfig = field(default_factory=CacheConfig)
    run: RunConfig = field(default_factory=RunConfig)
    seed: int = key(0, "Seeds the order, the crops, dropout and new weights.", at_least=0, below=2**63)
    device: str = key("auto", "`auto`, `cpu`, `mps`, `cuda` or `cuda:N`.", resumable=True)
