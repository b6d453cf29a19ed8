"""Decide what trains: everything, the last blocks, the heads, or low-rank adapters."""

from typing import Literal

import torch
from torch import nn

from clipft.config.schema import TuneConfig
from clipft.errors import ConfigError
from clipft.models import lora
from clipft.models.encoder import Encoder
from clipft.models.layers import STEM
from clipft.models.towers import Tower
from clipft.models.transformer_towers import TransformerTower
from clipft.models.weights import overwrite


def apply_tuning(encoder: Encoder, tune: TuneConfig, seed: int, unused: list[str]) -> None:
    for name in unused:
        encoder.weights[name].requires_grad_(False)
    for side, tower in encoder.towers.items():
        blocks = tune.image_blocks if side == "image" else tune.text_blocks
        lowest = _lowest_trained_depth(tower, tune, blocks)
        for name, depth in list(tower.layers.depths.items()):
            trains = depth >= lowest and encoder.weights[name].requires_grad
            if tune.mode == "lora" and depth < tower.layers.head:
                if trains and depth < tower.layers.norm and lora.is_adaptable(encoder.weights, name):
                    lora.add_adapter(encoder.weights, name, tune, seed)
                    tower.layers.depths.update({name + lora.DOWN: depth, name + lora.UP: depth})
                trains = False
            encoder.weights[name].requires_grad_(trains)
        trained = [
            depth for name, depth in tower.layers.depths.items() if encoder.weights[name].requires_grad
        ]
        tower.frozen_depth = min(trained, default=tower.layers.head + 1)
    if tune.mode == "lora" and not any(name.endswith(lora.UP) for name in encoder.weights.slots):
        raise ConfigError(
            "tune=lora finds no blocks with linear layers to adapt. Use tune=last or tune=full."
        )
    if all(tower.is_frozen for tower in encoder.towers.values()):
        raise ConfigError(f"tune={tune.mode} finds nothing to train in this model. Use tune=full.")


def freeze_everything(encoder: Encoder) -> None:
    encoder.requires_grad_(False)
    for tower in encoder.towers.values():
        tower.frozen_depth = tower.layers.head + 1


def frozen_matrices(encoder: Encoder) -> list[str]:
    return [
        name
        for tower in encoder.towers.values()
        for name, depth in tower.layers.depths.items()
        if STEM < depth < tower.layers.norm
        and not encoder.weights[name].requires_grad
        and lora.is_adaptable(encoder.weights, name)
    ]


def frozen_table(encoder: Encoder) -> str | None:
    """The token table, if it is frozen below blocks that train. Only its own lookup then reads it."""
    text, weights = encoder.text, encoder.weights
    if not isinstance(text, TransformerTower) or text.frozen_depth != STEM + 1:
        return None
    tables = [name for name in text.deferrable if type(weights.slots[name][0]) is nn.Embedding]
    return max(tables, key=lambda name: weights[name].numel(), default=None)


def cast_frozen_to_bf16(encoder: Encoder) -> None:
    """Store frozen matrices in bf16. Autocast rounds them on every use, so no gradient changes."""
    for name in frozen_matrices(encoder):
        overwrite(encoder.weights[name], encoder.weights[name].detach().to(torch.bfloat16))


def learning_rate_factors(encoder: Encoder, layer_decay: float) -> dict[str, float]:
    factors = dict.fromkeys(encoder.weights.trainable(), 1.0)
    for tower in encoder.towers.values():
        for name, depth in tower.layers.depths.items():
            if name in factors:
                factors[name] = layer_decay ** max(tower.layers.norm - depth, 0)
    return factors


def decays(encoder: Encoder, name: str) -> bool:
    """Matrices decay. Gains, biases, the temperature, and learnt tokens and positions do not."""
    module, attribute = encoder.weights.slots[name]
    is_matrix = attribute.endswith(("weight", "proj", "projection", "original", "down", "up"))
    return is_matrix and encoder.weights[name].ndim >= 2 and not isinstance(module, nn.Embedding)


def _lowest_trained_depth(tower: Tower, tune: TuneConfig, blocks: int | Literal["head"] | None) -> int:
    layers = tower.layers
    if blocks == 0:
        return layers.head + 1
    if tune.mode == "full":
        return STEM
    if tune.mode == "head" or blocks == "head":
        return layers.head
    return max(layers.norm - (blocks or len(layers.blocks)), STEM + 1)
