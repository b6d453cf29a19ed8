"""Every config key, as typed and frozen dataclasses.

A key whose default is `None` is chosen automatically, or is off, as its description says.
"""

from dataclasses import MISSING, dataclass, field
from typing import Any, Literal

from clipft.util.units import GIB, Bytes, Seconds

REQUIRED: Any = MISSING
OFF = "none"  # for the key of a column: the data has no such role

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
    backend: Literal["open_clip", "transformers", "custom"] = key(
        "open_clip", "The library that builds the model. `model=` sets it."
    )
    name: str | None = key(
        None,
        "A name in open_clip's registry, `hf-hub:ID` or `local-dir:DIR`; a Hub id or a folder for "
        "transformers; or a custom model's `file.py:function`.",
    )
    pretrained: str | None = key(
        "default",
        "The starting weights: an open_clip tag, a file, a run or a checkpoint. `null` is random weights.",
    )
    pretrained_tag: str | None = key(
        None, "For a weights file, the open_clip tag whose preprocessing and activation it needs."
    )
    revision: str | None = key(None, "The commit, tag or branch of a model on the Hub.")
    image_size: int | None = key(None, "The side of the model's input, in pixels.", at_least=1)
    pixel_range: tuple[float, ...] | Literal["each", "full"] | None = key(
        None,
        "The values of black and white for pixels of more than 8 bits, like `[0,4095]`. `each` stretches "
        "each picture, and `full` shows it as a viewer does.",
    )
    context_length: int | None = key(None, "The most tokens in a caption.", at_least=3)
    patch_dropout: float = key(0.0, "The share of image patches dropped in training.", at_least=0, below=1)
    trust_remote_code: bool = key(False, "Let the model run its own Python code.", resumable=True)
    freeze_batch_norm: bool = key(True, "Keep BatchNorm statistics fixed.")

    @property
    def runs_own_code(self) -> bool:
        return self.trust_remote_code or self.backend == "custom"

    @property
    def is_resized(self) -> bool:
        return bool(self.image_size or self.context_length)


@dataclass(frozen=True)
class DataConfig:
    kind: Literal["shards", "table", "folder", "hub", "demo"] = key(
        "shards", "How the training data is stored. `data=` sets it."
    )
    train: tuple[str, ...] = key((), "The training data: paths, globs, brace ranges or URLs.", resumable=True)
    val: tuple[str, ...] = key((), "The validation data.", resumable=True)
    split: tuple[str, ...] = key((), "Which of the data's own splits to train on, or `all`.")
    val_split: tuple[str, ...] = key((), "Which of the splits in `data.val` to score.")
    split_key: str | None = key(None, "The column that gives each row's split, or `none`.")
    split_file: tuple[str, ...] = key((), "Files that list each split's pictures.", resumable=True)
    exclude: tuple[str, ...] = key((), "Patterns of files and folders to leave out, or `none`.")
    val_fraction: float | None = key(
        None, "Hold out this share of the training pictures for validation.", at_least=0, below=1
    )
    group_key: str | None = key(
        None, "The column, or a regular expression on the path, that names a picture's group."
    )
    find_copies: bool | None = key(
        None,
        "Keep copies and near copies out of the scores. It is on, but large remote data needs a choice.",
        resumable=True,
    )
    weights: tuple[float, ...] = key((), "Each `data.train` entry's share of an epoch.", above=0)
    template: str = key("a photo of a {}.", "The caption of a labelled picture. The label replaces `{}`.")
    class_names: tuple[str, ...] = key((), "The classes' names, as a list, a mapping or a file.")
    image_key: str | None = key(None, "The column that holds the picture.")
    caption_key: tuple[str, ...] = key((), "The columns or files that hold captions, or `none`.")
    caption_lines: Literal["each", "first", "whole"] | None = key(
        None,
        "Whether `each` line of a caption is a caption, only the `first` counts, or the `whole` is joined.",
    )
    keep_markup: bool = key(False, "Keep the HTML tags and entities in captions.")
    label_key: tuple[str, ...] = key(
        (), "The column of labels, or a column for each class, or `folder`, `boxes` or `none`."
    )
    multi_label: bool | None = key(
        None, "`true` splits a cell into several labels, and `false` keeps only a picture's first label."
    )
    label_separator: str | None = key(None, "What stands between the labels in a cell, such as `space`.")
    item_key: str | None = key(None, "The column that says which pictures show one item, or `folder`.")
    match_key: str | None = key(None, "A column with a second picture, which the row's first is to find.")
    negative_key: str | None = key(None, "The column with wrong captions or wrong pictures.")
    relevance_key: str | None = key(None, "The column that says whether a row's pair fits, or `none`.")
    corrections: tuple[str, ...] = key(
        (),
        "Edited `issues.csv` files, of which the later overrule. `null` also drops those of "
        "`model.pretrained`.",
        resumable=True,
    )
    max_pictures: int | None = key(None, "Train on only this many pictures, chosen at random.", at_least=1)
    reserve: float = key(
        0.0,
        "Leave this share of the training pictures unused.",
        at_least=0,
        below=1,
    )
    image_root: str | None = key(None, "The folder that a table's paths start from.", resumable=True)
    separator: str | None = key(None, "A table's separator: one character, or `tab`.")
    sheet: str | None = key(None, "A workbook's sheet.")
    private_urls: bool = key(
        False, "Allow picture URLs on loopback, private and link-local addresses.", resumable=True
    )
    user_agent: str | None = key(
        None,
        "What clipft calls itself when it downloads pictures, in place of `clipft/VERSION`.",
        resumable=True,
    )
    encoding: str | None = key(
        None, "The encoding of text that is not Unicode, like `cp1251`.", resumable=True
    )
    partial_shards: bool = key(False, "Train on the complete samples of truncated or missing local shards.")
    shuffle_shards: int | None = key(
        None,
        "How many shards shuffle together. The default is all, or 4 if remote or compressed.",
        at_least=1,
    )
    augment: bool | Literal["zoom", "mirror", "flip"] | None = key(
        None,
        "`true` takes open_clip's random crops. `zoom` takes crops of the picture's own shape, `mirror` also "
        "swaps left and right, and `flip` also top and bottom. It is `true` except with `tune=head` and "
        "`tune=last`.",
    )
    decode: Literal["auto", "host", "device"] = key("auto", "Where training pictures are decoded.")
    max_skipped: float = key(
        0.05, "Stop when more than this share of samples is left out.", resumable=True, at_least=0, at_most=1
    )
    workers: int | None = key(
        None,
        "How many processes decode images. With 0, the training process does it.",
        resumable=True,
        at_least=0,
    )
    prefetch: int | None = key(None, "How many batches are decoded in advance.", resumable=True, at_least=0)
    allow_changes: bool = key(
        False, "Resume although the data has changed. It holds for one launch.", resumable=True
    )

    @property
    def has_wrong_captions(self) -> bool:
        return bool({self.negative_key, self.relevance_key} - {None, OFF})

    @property
    def has_items(self) -> bool:
        return bool({self.item_key, self.match_key} - {None, OFF})


@dataclass(frozen=True)
class CacheConfig:
    dir: str | None = key(
        None, "The cache's folder. The default is `$CLIPFT_CACHE`, or else `~/.cache/clipft`.", resumable=True
    )
    shards: Bytes = key(
        20 * GIB, "The disk space for local copies of remote and compressed shards.", resumable=True, above=0
    )
    features: Bytes = key(
        10 * GIB, "The disk space for cached outputs of frozen layers. 0 turns it off.", resumable=True
    )


@dataclass(frozen=True)
class PrecisionConfig:
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = key(
        "auto", "The precision of training. `precision=` sets it.", resumable=True
    )
    tf32: bool = key(True, "Let CUDA use TF32 for fp32 matrix multiplication.", resumable=True)


@dataclass(frozen=True)
class MemoryConfig:
    auto: bool = key(
        True, "Choose the unset `memory` keys so the run fits. `false` leaves them off.", resumable=True
    )
    budget: Bytes | None = key(None, "The most memory to use on each GPU.", resumable=True, above=0)
    host_budget: Bytes | None = key(
        None, "The most RAM for all of the run's processes.", resumable=True, above=0
    )
    chunk_size: int | None = key(
        None, "How many pairs of a batch are encoded at once.", resumable=True, at_least=1
    )
    recompute_image_blocks: int | Literal["all"] | None = key(
        None, "How many image blocks use activation checkpointing.", resumable=True, at_least=0
    )
    recompute_text_blocks: int | Literal["all"] | None = key(
        None, "How many text blocks use activation checkpointing.", resumable=True, at_least=0
    )
    loss_tile: int | None = key(
        None, "The most rows and columns of logits computed at once.", resumable=True, at_least=1
    )
    offload: Literal["none", "host", "disk"] | None = key(
        None, "Where the optimizer's state waits between steps.", resumable=True
    )
    offload_dir: str | None = key(
        None, "The folder for `memory.offload=disk`. The default is `cache.dir`.", resumable=True
    )
    frozen_bf16: bool | None = key(
        None, "Store frozen weight matrices in bf16. This needs `precision=bf16`.", resumable=True
    )
    resident: Literal["none", "host", "device"] | None = key(
        None, "Where a run on a GPU keeps its decoded pictures or their features.", resumable=True
    )
    background_save: bool | None = key(
        None, "Write checkpoints from a copy in RAM while training goes on.", resumable=True
    )


@dataclass(frozen=True)
class TuneConfig:
    mode: Literal["full", "lora", "last", "head"] = key("full", "Which weights train. `tune=` sets it.")
    image_blocks: int | None = key(
        None,
        "How many of the image tower's last blocks train. The default is 2 with `tune=last` and all with "
        "`tune=lora`. 0 freezes the tower, with `tune=head` too.",
        at_least=0,
    )
    text_blocks: int | Literal["head"] | None = key(
        None, "The same for the text tower, where `head` trains only its head.", at_least=0
    )
    head_steps: int = key(
        0,
        "First train the heads alone for this many steps, and start the deeper layers from them.",
        at_least=0,
    )
    rank: int = key(16, "The rank of the LoRA adapters.", at_least=1)
    alpha: float | None = key(
        None, "LoRA's update is scaled by `alpha / rank`. The default is twice the rank.", above=0
    )


@dataclass(frozen=True)
class LossConfig:
    kind: Literal["softmax", "sigmoid"] | None = key(
        None, "The contrastive loss. The default is sigmoid if the model has a logit bias."
    )
    contrastive_weight: float = key(1.0, "The weight of the contrastive loss.", at_least=0)
    caption_weight: float = key(2.0, "The weight of a CoCa model's caption loss.", at_least=0)
    extra_captions: int | Literal["all"] = key(
        0, "How many more captions each step contrasts its pictures with.", at_least=0
    )
    temperature: float | None = key(
        None,
        "Train at this fixed temperature with no smoothing, and leave the model's own as it is. It does not "
        "apply during `tune.head_steps`.",
        above=0,
    )
    smoothing: float = key(
        0.0, "Label smoothing: the share of each target that is spread over all answers.", at_least=0, below=1
    )
    matryoshka: tuple[int, ...] = key(
        (), "Also train and score the embeddings truncated to each of these sizes.", at_least=1
    )


@dataclass(frozen=True)
class OptimConfig:
    name: Literal["adamw", "adamw-8bit", "sgd"] = key("adamw", "The optimizer. `optim=` sets it.")
    lr: float | None = key(
        None,
        "The peak learning rate. The default depends on `tune=`: 1e-5 for `full`, 1e-4 for `last` and "
        "`lora`, and 5e-4 for `head`.",
        at_least=0,
    )
    head_lr: float | None = key(
        None, "The peak rate during `tune.head_steps`, by default that of `tune=head`.", above=0
    )
    weight_decay: float = key(0.01, "The decay of weight matrices.", at_least=0)
    warmup: float | None = key(
        None,
        "The warm-up: a share of the run if below 1, otherwise a number of steps. The default is 0.1.",
        at_least=0,
    )
    min_warmup_steps: int | None = key(
        None,
        "A warm-up that is a share lasts at least this many steps. The default is 50 for `tune=head` if you "
        "set no rate or warm-up.",
        at_least=0,
    )
    schedule: Literal["cosine", "constant", "wsd"] = key(
        "cosine",
        "The learning rate after the warm-up. `wsd` holds it, and lowers it in the last 40% of the run.",
    )
    clip_norm: float | None = key(1.0, "Clip the gradient to this norm. `null` turns clipping off.", above=0)
    layer_decay: float = key(
        1.0, "Each block's learning rate is this factor times that of the block above it.", above=0, at_most=1
    )
    beta1: float = key(0.9, "Adam's decay rate for the first moment, or SGD's momentum.", at_least=0, below=1)
    beta2: float = key(0.98, "Adam's decay rate for the second moment.", at_least=0, below=1)
    eps: float = key(1e-6, "Adam's epsilon.", above=0)


@dataclass(frozen=True)
class TrainConfig:
    batch_size: int = key(
        64, "How many pairs, or pictures to match, are in a batch of all the processes.", at_least=1
    )
    epochs: int = key(1, "How many passes to make over the training data.", resumable=True, at_least=1)
    steps: int | None = key(
        None, "How many steps to train. It overrides `train.epochs`.", resumable=True, at_least=1
    )
    min_steps: int | None = key(
        None,
        "A length in epochs is at least this many steps. The default is 100 for `tune=head` if you set no "
        "length, rate or warm-up.",
        resumable=True,
        at_least=0,
    )
    max_time: Seconds | None = key(
        None, "Save and exit within this time of the launch, like `11h30m`.", resumable=True, above=0
    )
    blend: float = key(
        1.0, "Blend the result with the base weights: 0 is the base, 1 the fine-tune.", at_least=0, at_most=1
    )
    ema: float | None = key(
        None, "Hand back a moving average of the weights, with this decay for each step.", above=0, below=1
    )
    graph: bool | Literal["auto"] = key(
        "auto", "Replay the step as a CUDA graph. `true` stops where it cannot.", resumable=True
    )
    compile: bool | Literal["auto"] = key("auto", "Run the blocks through `torch.compile`.", resumable=True)

    def repeats(self, samples: int | None) -> bool:
        """Whether the run meets a set of so many samples more than once."""
        steps = self.steps or self.min_steps or 0
        return bool(samples and steps * self.batch_size > samples) or (not self.steps and self.epochs > 1)


@dataclass(frozen=True)
class FitConfig:
    max_time: Seconds = key(
        1800.0, "The time that `clipft fit` may take in all, like `20m`.", resumable=True, above=0
    )
    keep_general: bool = key(
        True, "Let `clipft fit` give up some of its gain, so that the model forgets less."
    )


@dataclass(frozen=True)
class EvalConfig:
    every_steps: int | None = key(
        None, "Also score the validation data every this many steps.", resumable=True, at_least=1
    )
    metric: str | None = key(
        None,
        "The score that decides the verdict and the best step. The default is `zero_shot_top1` for labels, "
        "`mean_r1` for captions and `image_to_image_r1` for items.",
    )
    patience: int | None = key(
        None, "Stop after this many evaluations without a new best.", resumable=True, at_least=1
    )
    templates: tuple[str, ...] = key(
        (),
        "The prompts to average for each class, in place of `data.template`. `imagenet` stands for "
        "open_clip's 80.",
    )
    general: tuple[str, ...] = key(
        (), "A second, general data set to score, which shows how much the model forgets.", resumable=True
    )


@dataclass(frozen=True)
class CheckpointConfig:
    every_steps: int | None = key(
        None, "Save a checkpoint every this many steps.", resumable=True, at_least=1
    )
    every_minutes: float | None = key(
        10.0, "Save a checkpoint every this many minutes.", resumable=True, above=0
    )
    keep: int = key(2, "How many recent checkpoints to keep, besides the best.", resumable=True, at_least=1)


@dataclass(frozen=True)
class LogConfig:
    every_steps: int = key(1, "Write a line of metrics every this many steps.", resumable=True, at_least=1)
    keys: bool = key(False, "Record the keys of the samples in each logged step.", resumable=True)
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = key(
        (), "Also send the metrics to these trackers.", resumable=True
    )


@dataclass(frozen=True)
class ParallelConfig:
    strategy: Literal["auto", "ddp", "fsdp"] = key(
        "auto", "How several processes share the model. `parallel=` sets it.", resumable=True
    )
    procs: int = key(1, "How many training processes to start on this machine.", resumable=True, at_least=1)
    timeout: Seconds = key(
        1800.0, "How many seconds a rank waits for another that does not answer.", resumable=True, above=0
    )


@dataclass(frozen=True)
class RunConfig:
    dir: str | None = key(
        None,
        "The run's folder, or a bucket's URL. The default is `runs/<date-time>-<model>`.",
        resumable=True,
    )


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
    fit: FitConfig = field(default_factory=FitConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    log: LogConfig = field(default_factory=LogConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    cache: CacheConfig = field(default_factory=CacheConfig)
    run: RunConfig = field(default_factory=RunConfig)
    seed: int = key(
        0, "The seed for the sample order, the crops, dropout and new weights.", at_least=0, below=2**63
    )
    device: str = key(
        "auto", "The device to run on: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`.", resumable=True
    )
