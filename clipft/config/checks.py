"""Fill in the defaults that depend on other keys, and make every check across keys."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from clipft.config.convert import lookup, replaced
from clipft.config.model_folders import weights_folder
from clipft.config.schema import OFF, Config, ModelConfig
from clipft.errors import ConfigError, did_you_mean
from clipft.util.locations import DEFAULT_SHARDS, HUB_DATA, absolute_locations, is_hub_name, is_remote, redact

LOCATION_KEYS = ("data.train", "data.val", "eval.general")
DURATION_KEYS = ("train.max_time", "fit.max_time")
METRICS = (
    "mean_r1",
    "mean_recall",
    "zero_shot_top1",
    "zero_shot_top5",
    "balanced_top1",
    "image_to_image_map",
    *(f"{way}_r{k}" for way in ("image_to_text", "text_to_image", "image_to_image") for k in (1, 5, 10)),
)
LEARNING_RATES = {"full": 1e-5, "last": 1e-4, "lora": 1e-4, "head": 5e-4}
# Adam's first updates move every weight by the whole rate, until its second moment has had 1 / (1 - beta2)
# steps to settle. At the rate of `head`, that is enough to ruin a model.
HEAD_WARMUP_STEPS = 50
_LAST_BLOCKS = 2


def default_metric(scores: Mapping[str, Any]) -> str:
    """On a small set, most recalls beyond the first cannot rise. Earlier releases logged only their mean."""
    by_class = () if scores.get("has_own_captions") else ("zero_shot_top1",)  # labels are then not trained
    return next(name for name in ("image_to_image_r1", *by_class, "mean_r1", "mean_recall") if name in scores)


def finalize(config: Config) -> Config:
    problems = list(_problems(config))
    if problems:
        raise ConfigError("\n".join(problems))
    has_default_rates = config.optim.lr is None and config.optim.warmup is None
    warmup = HEAD_WARMUP_STEPS if has_default_rates and config.tune.mode == "head" else 0
    defaults: dict[str, Any] = {
        "optim.lr": LEARNING_RATES[config.tune.mode],
        "optim.warmup": 0.1,
        "optim.min_warmup_steps": warmup,
        "train.min_steps": 2 * warmup,
        "data.augment": config.tune.mode not in ("head", "last"),
    }
    if config.tune.mode == "last":
        defaults |= {"tune.image_blocks": _LAST_BLOCKS, "tune.text_blocks": _LAST_BLOCKS}
    changes = {key: value for key, value in defaults.items() if lookup(config, key) is None}
    if config.data.kind == "shards" and not config.data.train:
        config = replaced(config, {"data.train": (DEFAULT_SHARDS,)})
    for key in ("data.train", "data.val") if config.data.kind == "hub" else ():
        names = tuple(HUB_DATA + each if is_hub_name(each) else each for each in lookup(config, key))
        config = replaced(config, {key: names})
    changes |= {key: absolute_locations(lookup(config, key)) for key in LOCATION_KEYS}
    changes["data.split_file"] = tuple(map(_absolute, config.data.split_file))
    if len(names := config.data.class_names) == 1 and os.path.isfile(os.path.expanduser(names[0])):
        changes["data.class_names"] = (_absolute(names[0]),)
    changes["data.corrections"] = tuple(map(_absolute, config.data.corrections))
    return replaced(config, changes | _absolute_model_paths(config.model))


def _absolute_model_paths(model: ModelConfig) -> dict[str, str]:
    """Make local paths absolute, because a resume may run from another directory."""
    name, changes = model.name or "", {}
    if name.startswith("local-dir:"):
        changes["model.name"] = "local-dir:" + _absolute(name.removeprefix("local-dir:"))
    elif (model.backend == "transformers" and os.path.isdir(os.path.expanduser(name))) or (
        model.backend == "custom" and name.rpartition(":")[0].endswith(".py")
    ):
        changes["model.name"] = _absolute(name)
    if model.pretrained and os.path.isfile(os.path.expanduser(model.pretrained)):
        changes["model.pretrained"] = _absolute(model.pretrained)
    elif model.pretrained and (folder := weights_folder(Path(_absolute(model.pretrained)))):
        changes["model.pretrained"] = str(folder)
    return changes


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _problems(config: Config) -> Iterator[str]:
    data, tune, loss, scoring = config.data, config.tune, config.loss, config.eval
    validated = _is_validated(config)
    prompts = [data.template, *(prompt for prompt in scoring.templates if prompt != "imagenet")]
    sharded, warmup = config.parallel.strategy == "fsdp", config.optim.warmup or 0
    blocks, ends = {tune.image_blocks, tune.text_blocks}, config.model.pixel_range
    rules: list[tuple[object, str]] = [
        (not config.model.name, "This model needs a name: add model.name=…."),
        (
            not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", config.device),
            f"device={config.device} is not a device. Use auto, cpu, mps, cuda or cuda:N.",
        ),
        (
            redact(config.run.dir or "") != (config.run.dir or "")
            or re.search(r"://.*\?", config.run.dir or ""),
            "run.dir cannot hold credentials, which would be saved. Give them in the environment.",
        ),
        (
            isinstance(ends, tuple) and not (len(ends) == 2 and ends[0] < ends[1]),
            "model.pixel_range needs the values of black and of white, like [0,4095], or `each`.",
        ),
        (data.label_separator and data.multi_label is False, "data.label_separator needs several labels."),
        (data.val and data.val_fraction, "Give data.val or data.val_fraction, not both."),
        (
            any("{}" not in prompt for prompt in prompts),
            'data.template and eval.templates need {} where the label goes, like "a photo of a {}.".',
        ),
        (
            (tune.mode == "full" and (tune.image_blocks is not None or tune.text_blocks))
            or (tune.mode == "head" and any(blocks - {"head"})),
            f"tune={tune.mode} does not count blocks. Use tune=last or tune=lora with tune.image_blocks.",
        ),
        (
            tune.image_blocks == tune.text_blocks == 0,
            "Both towers are frozen. Raise tune.image_blocks or tune.text_blocks, or leave one out.",
        ),
        (
            loss.contrastive_weight == loss.caption_weight == 0,
            "Both losses are off. Raise loss.contrastive_weight or loss.caption_weight.",
        ),
        (
            (loss.extra_captions or data.has_wrong_captions) and not loss.contrastive_weight,
            "Negative captions need the contrastive loss. Raise loss.contrastive_weight.",
        ),
        (
            data.caption_key == data.label_key == (OFF,) and not data.has_items,
            "With data.caption_key=none and data.label_key=none, nothing is left to train on. Leave one out.",
        ),
        *(
            (
                column != OFF and column in (*data.caption_key, *data.label_key, data.image_key or ""),
                f"data.{name}_key={column} is named by another data key too. Choose another.",
            )
            for name in ("negative", "relevance", "match")
            for column in [getattr(data, f"{name}_key")]
        ),
        (
            not {data.item_key, data.match_key} & {None, OFF},
            "Give data.item_key or data.match_key, not both. data.group_key keeps pairs on one side.",
        ),
        (
            warmup > 1 and warmup % 1,
            "optim.warmup is a share below 1, or a whole number of steps.",
        ),
        (
            scoring.metric not in (None, *METRICS),
            f"eval.metric={scoring.metric} is not a score.{did_you_mean(scoring.metric or '', METRICS)}",
        ),
        (
            scoring.every_steps and not validated,
            "eval.every_steps needs validation data: add data.val=… or data.val_fraction=0.1.",
        ),
        (
            scoring.general and not validated,
            "eval.general is scored beside the validation data: add data.val=… or data.val_fraction=0.1.",
        ),
        (scoring.patience and not scoring.every_steps, "eval.patience needs eval.every_steps=…."),
        (
            sharded and config.optim.name == "adamw-8bit",
            "8-bit state is quantised in blocks that FSDP would cut. Use optim=adamw, or parallel=ddp.",
        ),
        (
            config.parallel.procs > 1 and config.device not in ("auto", "cpu", "cuda"),
            f"Several processes cannot share device={config.device}. Use device=cuda or device=cpu.",
        ),
    ]
    local = [
        (key, lookup(config, key), "a folder")
        for key in ("cache.dir", "memory.offload_dir", "data.image_root")
    ]
    local += [("data.corrections", path, "a file") for path in data.corrections]
    rules += [
        (is_remote(place or ""), f"{key} must be {kind} on this machine, and not an address.")
        for key, place, kind in local
    ]
    return (message for broken, message in rules if broken)


def refuse_idle(configs: Sequence[Config]) -> None:
    """In a sweep, a setting must have an effect on one of the runs."""
    idle = [_idle_settings(config) for config in configs]
    if messages := [message for key, message in idle[0].items() if all(key in each for each in idle)]:
        raise ConfigError("\n".join([*messages, "Add what it needs, or leave it out."]))


def _idle_settings(config: Config) -> dict[str, str]:
    """A new run's settings that would have no effect, each with what it needs. Data has its own check."""
    is_lora, is_adam = config.tune.mode == "lora", config.optim.name != "sgd"
    model, name = config.model, config.model.name or ""
    is_local = os.path.isabs(name) or name.startswith("local-dir:") or model.backend == "custom"
    has_tag = model.pretrained and not os.path.isabs(model.pretrained)
    is_named_there = name.startswith("hf-hub:") or model.backend == "transformers"
    is_on_the_hub = not is_local and (has_tag or is_named_there) and not os.path.isdir(model.pretrained or "")
    is_open_clip_file = not (is_local or is_named_there) and os.path.isfile(model.pretrained or "")
    needs = {
        "fit.max_time": (False, "`clipft fit`. For `clipft train`, use train.max_time"),
        "fit.keep_general": (False, "`clipft fit`"),
        "model.revision": (is_on_the_hub, "a model from the Hub"),
        "model.pretrained_tag": (is_open_clip_file, "an open_clip registry name and model.pretrained=FILE"),
        "tune.head_steps": (config.tune.mode != "head", "tune=last, tune=lora or tune=full"),
        "optim.head_lr": (bool(config.tune.head_steps), "tune.head_steps=…"),
        "loss.smoothing": (
            bool(config.tune.head_steps) or not config.loss.temperature,
            "tune.head_steps=…, at a fixed temperature",
        ),
        "tune.rank": (is_lora, "tune=lora"),
        "tune.alpha": (is_lora, "tune=lora"),
        "optim.beta2": (is_adam, "optim=adamw"),
        "optim.eps": (is_adam, "optim=adamw"),
        "memory.offload_dir": (config.memory.offload in (None, "disk"), "memory.offload=disk"),
        "eval.metric": (_is_validated(config), "data.val=… or data.val_fraction=0.1"),
        "eval.templates": (_is_validated(config), "data.val=… or data.val_fraction=0.1"),
    }
    return {
        key: f"{key} has no effect without {need}."
        for key, (is_met, need) in needs.items()
        if not is_met and lookup(config, key) != lookup(Config(), key)
    }


def _is_validated(config: Config) -> bool:
    return bool(config.data.val or config.data.val_fraction or config.data.kind == "demo")
