"""Build a model from a config: as stored in files, as a skeleton with no weights, and with its caches."""

import os
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import PIL
import torch
import xxhash

from clipft.checkpoint.format import AVERAGE, TOKEN_ROWS, WEIGHTS, Checkpoint
from clipft.config.convert import replaced
from clipft.config.model_folders import is_checkpoint
from clipft.config.saved import from_saved
from clipft.config.schema import Config, LossConfig
from clipft.errors import ConfigError
from clipft.models.backends import open_source
from clipft.models.encoder import CocaEncoder, Encoder, EncoderSettings
from clipft.models.feature_cache import ROWS_AT_ONCE, FeatureCache
from clipft.models.layers import STEM
from clipft.models.lora import lora_scale
from clipft.models.position_embeddings import is_position_table
from clipft.models.precision import choose_precision
from clipft.models.source import ModelSource
from clipft.models.stored import StoredModel
from clipft.models.token_rows import TokenRows, big_table
from clipft.models.tuning import apply_tuning
from clipft.models.weights import digest_of_weights, unchanging
from clipft.parallel.strategies import Strategy
from clipft.util.devices import is_gpu
from clipft.util.tensorfile import LazyTensor, Tensors
from clipft.version import __version__

DECODERS = PIL.__version__, __version__  # a release may read a picture otherwise


def stored_model(config: Config, checkpoint: Checkpoint | None, result: Path | None = None) -> StoredModel:
    """`result` is the `model/` that the checkpoint has become."""
    source = open_source(config.model, config.seed, checkpoint.base if checkpoint else None)
    source.check_size()
    read_base = partial(_base_weights, source)
    if checkpoint is None:
        return StoredModel(source, read_base)
    tuned = {**checkpoint.tensors(WEIGHTS), **(checkpoint.tensors(AVERAGE) if config.train.ema else {})}
    state, scale, blend = checkpoint.state, lora_scale(config.tune), config.train.blend
    stored = StoredModel(
        source, read_base, unchanging(tuned, {}), state.frozen_digest, scale, blend, state.base_digest
    )
    if result:
        own = replace(config.model, pretrained=str(result), image_size=None, context_length=None)
        tensors = open_source(own, config.seed, checkpoint.base).base_weights()
        stored.result = unchanging(source.table.select(tensors, str(result)), {})
    return stored


def _base_weights(source: ModelSource) -> Tensors:
    """Of a checkpoint, the model that its run would give. Its config has no say in what code may run."""
    model, path = source.config, Path(source.config.pretrained or "")
    if not (source.earlier and is_checkpoint(path)):
        return source.base_weights()
    checkpoint = Checkpoint(path)
    if damage := checkpoint.damage(with_optimizer=False):
        raise ConfigError(f"model.pretrained={path} is damaged: {damage}.")
    changes: dict[str, Any] = {
        "model.trust_remote_code": model.trust_remote_code,
        "model.backend": model.backend,
    }
    changes |= {"model.name": model.name} if model.backend == "custom" else {}
    earlier = stored_model(replaced(from_saved(checkpoint.state.config), changes), checkpoint)
    return source.resized(earlier.weights())


def skeleton(config: Config, source: ModelSource, **settings: Any) -> Encoder:
    """With no weights. Unless `settings` say otherwise, it runs on the CPU in fp32."""
    own = EncoderSettings(
        freeze_batch_norm=config.model.freeze_batch_norm,
        trains_captions=config.loss.caption_weight > 0,
        **settings,
    )
    encoder = source.wrap(source.skeleton(), own)
    if not (config.loss.contrastive_weight or isinstance(encoder, CocaEncoder)):
        raise ConfigError("loss.contrastive_weight=0 leaves only the caption loss, which needs a CoCa model.")
    return encoder


def tuned_skeleton(
    config: Config, source: ModelSource, device: torch.device, initial_log_scale: float = 0.0
) -> Encoder:
    precision = choose_precision(config.precision, device)
    encoder = skeleton(
        config, source, device=device, precision=precision, initial_log_scale=initial_log_scale
    )
    unused = encoder.unused_parameters()
    if encoder.logit_bias is not None and loss_kind(config, encoder) == "softmax":
        unused.append("logit_bias")
    apply_tuning(encoder, config.tune, config.seed, unused)
    return encoder


def keep_to_used_rows(
    config: Config,
    encoder: Encoder,
    used_tokens: Callable[[], np.ndarray | None],
    checkpoint: Checkpoint | None,
) -> None:
    """A run that began with the whole table goes on with it. Unknown code may read its table directly."""
    is_whole = config.model.runs_own_code or (checkpoint and not (checkpoint.path / TOKEN_ROWS).exists())
    if is_whole or not (table := big_table(encoder.weights)):
        return
    earlier = checkpoint.tensors(TOKEN_ROWS)[table].read().numpy() if checkpoint else np.zeros(0, np.int64)
    if (used := used_tokens()) is None:
        if not checkpoint:
            return
        used = np.arange(len(encoder.weights[table]))
    encoder.token_rows = TokenRows.split_off(encoder.weights, table, used, earlier)
    encoder.text.layers.depths[encoder.token_rows.name] = STEM


def left_to_the_base(config: Config, encoder: Encoder) -> list[str]:
    """The frozen weights. A resized table is not among them, since another machine may round it otherwise."""
    frozen = () if encoder.token_rows else encoder.weights.frozen()
    return [name for name in frozen if not (config.model.is_resized and is_position_table(name))]


def loss_kind(config: Config, encoder: Encoder) -> str:
    has_bias = encoder.logit_bias is not None
    if config.loss.kind == "sigmoid" and not has_bias:
        raise ConfigError(
            f"loss.kind=sigmoid needs a logit bias, and {config.model.name} has none. Leave it out."
        )
    return config.loss.kind or ("sigmoid" if has_bias else "softmax")


def refuse_idle_losses(config: Config, encoder: Encoder, samples: int | None) -> None:
    loss, has_decoder = config.loss, isinstance(encoder, CocaEncoder)
    has_rivals = (
        min(config.train.batch_size, samples or 2) > 1
        or loss.extra_captions
        or config.data.has_wrong_captions
    )
    if not (has_rivals or (has_decoder and loss.caption_weight)) and loss_kind(config, encoder) == "softmax":
        raise ConfigError(
            "With one pair in a batch, the softmax loss has nothing to contrast it with, and is always 0.\n"
            "Use train.batch_size=2 or more, which is split to fit in memory, or loss.extra_captions=256."
        )
    if (loss.smoothing or loss.temperature) and loss_kind(config, encoder) != "softmax":
        raise ConfigError("loss.smoothing and loss.temperature need loss.kind=softmax. Add that.")
    if not has_decoder and loss.caption_weight not in (0, LossConfig().caption_weight):
        raise ConfigError(f"loss.caption_weight needs a CoCa model, and {config.model.name} is none.")


def has_fixed_pictures(config: Config) -> bool:
    """With random crops or patch dropout, a picture never gives the frozen layers the same input twice."""
    return not (config.data.augment or config.model.patch_dropout)


def cached_towers(config: Config, encoder: Encoder, samples: int | None) -> dict[str, bool]:
    """The towers whose frozen part is worth caching, each with whether that holds in training too."""
    if not config.cache.features:
        return {}
    is_fixed = has_fixed_pictures(config)
    if not is_gpu(encoder.device):
        sides = {"image": is_fixed, "text": True}
        return {side: fixed for side, fixed in sides.items() if encoder.towers[side].has_cacheable_part}
    # A GPU computes a batch's captions, or a picture's every token, as fast as the host reads them back.
    wanted = {"image": is_fixed and config.train.repeats(samples), "text": bool(config.loss.extra_captions)}
    return {side: True for side, pays in wanted.items() if pays and encoder.towers[side].caches_one_row}


def attach_feature_caches(
    config: Config,
    encoder: Encoder,
    stored: StoredModel,
    sides: Mapping[str, bool],
    deferrable: Collection[str],
) -> None:
    """A tower's cache depends on its own frozen weights alone, so runs that differ elsewhere share it."""
    weights = stored.unmerged() if sides else {}
    for side, in_training in sides.items():
        tower = encoder.towers[side]
        frozen = [name for name, depth in tower.layers.depths.items() if depth < tower.frozen_depth]
        digest = digest_of_weights(weights, frozen)
        identity = digest, side, tower.frozen_depth, config.precision.tf32, ROWS_AT_ONCE
        tower.cache = FeatureCache(config.cache, repr((_computation(stored.source, encoder), identity)))
        tower.cache_in_training = in_training
        if in_training:
            encoder.defer(tower, {name: weights[name] for name in frozen if name in deferrable})


def _computation(source: ModelSource, encoder: Encoder) -> tuple[object, ...]:
    """What decides a cached value besides the weights: the settings, the decoders and the model's code."""
    names = {kind.__module__ for module in encoder.model.modules() for kind in type(module).__mro__}
    own = sorted(name for name in names if name.partition(".")[0] not in ("torch", "clipft"))
    paths = filter(None, (getattr(sys.modules.get(name), "__file__", None) for name in own))
    code = [xxhash.xxh3_128_hexdigest(Path(path).read_bytes()) for path in filter(os.path.isfile, paths)]
    return source.identity(), code, encoder.device.type, encoder.precision.name, DECODERS, torch.__version__


def image_identity(source: ModelSource, encoder: Encoder) -> str:
    """It differs if a picture's embedding could."""
    weights = {
        name: LazyTensor(tuple(each.shape), each.dtype, each.cpu) for name, each in encoder.weights.items()
    } | encoder.deferred
    digest = digest_of_weights(weights, weights.keys() - encoder.text.layers.depths.keys())
    return repr((_computation(source, encoder), digest))


@dataclass(frozen=True)
class TrainedWeights:
    """The weights in a checkpoint. Frozen ones are left out where the base model's files have them."""

    encoder: Encoder
    strategy: Strategy
    left_out: Collection[str]

    def state_dict(self) -> Tensors:
        kept = (item for item in self.encoder.weights.items() if item[0] not in self.left_out)
        tensors = {name: self.strategy.stored(weight) for name, weight in kept}
        return self.encoder.without_rows(tensors, self.strategy)

    def load_state_dict(self, state: Tensors) -> None:
        self.encoder.load(state, self.strategy.place)
