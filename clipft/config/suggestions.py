"""What to write in place of an unknown key or flag, also for people who come from other trainers."""

from collections.abc import Sequence

from clipft.errors import ConfigError, did_you_mean

_CHUNKS = "Set train.batch_size to the whole batch, and clipft splits it as the memory requires."
_SIZES = "The samples are counted. For remote shards with no sizes.json, give train.steps."
# What open_clip's trainer and transformers call a setting: its key here, or a sentence of advice.
OTHER_NAMES = {
    **dict.fromkeys(("lr", "learning_rate"), "optim.lr"),
    **dict.fromkeys(("warmup", "warmup_steps", "warmup_ratio"), "optim.warmup"),
    **dict.fromkeys(("grad_clip_norm", "max_grad_norm"), "optim.clip_norm"),
    **dict.fromkeys(("lr_scheduler", "lr_scheduler_type"), "optim.schedule"),
    **dict.fromkeys(("accum_freq", "gradient_accumulation_steps"), _CHUNKS),
    **dict.fromkeys(("train_num_samples", "val_num_samples"), _SIZES),
    **dict.fromkeys(("logs", "name", "output_dir"), "run.dir"),
    **dict.fromkeys(("local_loss", "gather_with_grad"), "The loss is always exact over all processes."),
    **dict.fromkeys(("val_frequency", "zeroshot_frequency", "eval_steps"), "eval.every_steps=STEPS"),
    **dict.fromkeys(("save_frequency", "save_steps"), "checkpoint.every_steps=STEPS"),
    "wd": "optim.weight_decay",
    "opt": "optim",
    "per_device_train_batch_size": "train.batch_size",
    "num_train_epochs": "train.epochs",
    "max_steps": "train.steps",
    "train_data": "data.train",
    "val_data": "data.val",
    "imagenet_val": "data.val",
    "train_data_upsampling_factors": "data.weights",
    "dataset_type": "Write data=table, data=folder or data=shards.",
    "csv_img_key": "data.image_key",
    "csv_caption_key": "data.caption_key",
    "csv_separator": "data.separator",
    "model": "Write model=open-clip model.name=NAME, or choose a preset like model=vit-b-32.",
    "precision": "Write precision=bf16, precision=fp16 or precision=fp32.",
    "force_image_size": "model.image_size",
    "force_context_length": "model.context_length",
    "force_patch_dropout": "model.patch_dropout",
    "lock_image": "Write tune=last tune.image_blocks=0.",
    "lock_text": "Write tune=last tune.text_blocks=0.",
    "lock_image_unlocked_groups": "tune.image_blocks",
    "lock_text_unlocked_layers": "tune.text_blocks",
    "lock_image_freeze_bn_stats": "model.freeze_batch_norm=true",
    "grad_checkpointing": "memory.recompute_image_blocks=all",
    "siglip": "loss.kind=sigmoid",
    "coca_caption_loss_weight": "loss.caption_weight",
    "coca_contrastive_loss_weight": "loss.contrastive_weight",
    "torchcompile": "train.compile=true",
    "report_to": "log.trackers",
    "log_every_n_steps": "log.every_steps",
    "resume": "Use the command `clipft resume ckpt=FOLDER`.",
}


def unknown_key(name: str, valid: list[str]) -> ConfigError:
    if other := OTHER_NAMES.get(name.rpartition(".")[2].replace("-", "_")):
        is_key = " " not in other
        if other.partition("=")[0] in valid or not is_key:
            return ConfigError(f"Unknown key '{name}'. " + (f"Did you mean '{other}'?" if is_key else other))
    same_leaf = [known for known in valid if known.rpartition(".")[2] == name.rpartition(".")[2]]
    hint = did_you_mean(name, same_leaf) or (f" Did you mean '{same_leaf[0]}'?" if same_leaf else "")
    return ConfigError(f"Unknown key '{name}'.{hint or did_you_mean(name, valid)}")


def unknown_flags(
    words: Sequence[str], unknown: Sequence[str], keys: Sequence[str], flags: Sequence[str]
) -> ConfigError:
    """`keys` are the command's own arguments, which win, and then the config's."""
    lines = []
    for word in (word for word in unknown if word.startswith("-")):
        flag, _, value = word.partition("=")
        following = [*words, "-"][words.index(word) + 1]
        value = value or ("" if following.startswith("-") or "=" in following else following)
        name = flag.lstrip("-").replace("-", "_")
        alike = [key for key in keys if name in (key, key.rpartition(".")[2])]
        key = OTHER_NAMES.get(name) or next(iter(alike), None)
        if key is None:
            hint = did_you_mean(flag, flags, 0.8) or str(unknown_key(name, list(keys))).partition("'.")[2]
            lines.append(f"{flag} is not a flag.{hint}")
        elif " " in key:
            lines.append(f"{flag} is not a flag. {key}")
        else:
            shown = "…" if "://" in value or not value else value
            lines.append(f"{flag} is not a flag. Write {key if '=' in key else f'{key}={shown}'}")
    return ConfigError("\n".join([*lines, "clipft takes its settings as key=value."]))
