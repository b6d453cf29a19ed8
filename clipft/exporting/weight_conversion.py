"""Convert ViT CLIP and SigLIP weights between open_clip and transformers, in either direction."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from clipft.exporting.exported_model import ConversionError
from clipft.models.weights import WeightTable
from clipft.util.tensorfile import LazyTensor, Tensors


class WeightPair(NamedTuple):
    """Tensors that hold the same numbers in both libraries, once flattened and concatenated."""

    open_clip: tuple[str, ...]
    transformers: tuple[str, ...]
    transposed: bool = False


def weight_pairs(kind: str, image_blocks: int, text_blocks: int, text: str = "text.") -> list[WeightPair]:
    """`text` is the prefix of open_clip's text weights, which is empty in its plain CLIP class."""
    found = [
        _one("logit_scale", "logit_scale"),
        _one(f"{text}token_embedding.weight", "text_model.embeddings.token_embedding.weight"),
        _one(f"{text}positional_embedding", "text_model.embeddings.position_embedding.weight"),
        *_layer(f"{text}ln_final.", "text_model.final_layer_norm."),
        *_blocks(f"{text}transformer.resblocks", "text_model", text_blocks, _OPEN_CLIP_BLOCK),
    ]
    return [*found, *(_clip if kind == "clip" else _siglip)(image_blocks, text)]


def convert_weights(
    tensors: Tensors, pairs: list[WeightPair], target: WeightTable, into: str
) -> dict[str, LazyTensor]:
    """`into` names the library of `target`: "open_clip" or "transformers"."""
    origin = "open_clip" if into == "transformers" else "transformers"
    for side, present in ((origin, set(tensors)), (into, set(target.slots))):
        if unmatched := present ^ {name for pair in pairs for name in getattr(pair, side)}:
            raise ConversionError(f"the two differ in {side}'s {min(unmatched)}")
    found = {}
    for pair in pairs:
        parts, start = [tensors[name] for name in getattr(pair, origin)], 0
        for name in getattr(pair, into):
            shape, stop = tuple(target[name].shape), start + target[name].numel()
            found[name] = LazyTensor(
                shape, torch.float32, partial(_read, parts, pair.transposed, start, shape)
            )
            start = stop
        if start != sum(math.prod(part.shape) for part in parts):
            raise ConversionError(f"the two differ in the size of {pair.open_clip[0]}")
    return found


def _read(parts: list[LazyTensor], transposed: bool, start: int, shape: tuple[int, ...]) -> Tensor:
    flat = [(part.read().T if transposed else part.read()).flatten() for part in parts]
    whole = flat[0] if len(flat) == 1 else torch.cat(flat)
    return whole[start : start + math.prod(shape)].view(shape)


_TRANSFORMERS_BLOCK = ("layer_norm1.", "self_attn.out_proj.", "layer_norm2.", "mlp.fc1.", "mlp.fc2.")
_OPEN_CLIP_BLOCK = ("attn.in_proj_", "ln_1.", "attn.out_proj.", "ln_2.", "mlp.c_fc.", "mlp.c_proj.")
_TIMM_BLOCK = ("attn.qkv.", "norm1.", "attn.proj.", "norm2.", "mlp.fc1.", "mlp.fc2.")


def _clip(blocks: int, text: str) -> Iterator[WeightPair]:
    yield _one("visual.class_embedding", "vision_model.embeddings.class_embedding")
    yield _one("visual.conv1.weight", "vision_model.embeddings.patch_embedding.weight")
    yield _one("visual.positional_embedding", "vision_model.embeddings.position_embedding.weight")
    yield from _layer("visual.ln_pre.", "vision_model.pre_layrnorm.")
    yield from _blocks("visual.transformer.resblocks", "vision_model", blocks, _OPEN_CLIP_BLOCK)
    yield from _layer("visual.ln_post.", "vision_model.post_layernorm.")
    yield WeightPair(("visual.proj",), ("visual_projection.weight",), transposed=True)
    yield WeightPair((f"{text}text_projection",), ("text_projection.weight",), transposed=True)


def _siglip(blocks: int, text: str) -> Iterator[WeightPair]:
    pool, head = "visual.trunk.attn_pool.", "vision_model.head."
    yield _one("logit_bias", "logit_bias")
    yield _one("visual.trunk.pos_embed", "vision_model.embeddings.position_embedding.weight")
    yield from _layer("visual.trunk.patch_embed.proj.", "vision_model.embeddings.patch_embedding.")
    yield from _blocks("visual.trunk.blocks", "vision_model", blocks, _TIMM_BLOCK)
    yield from _layer("visual.trunk.norm.", "vision_model.post_layernorm.")
    yield _one(f"{pool}latent", f"{head}probe")
    for end in ("weight", "bias"):
        yield WeightPair((f"{pool}q.{end}", f"{pool}kv.{end}"), (f"{head}attention.in_proj_{end}",))
    yield from _layer(f"{pool}proj.", f"{head}attention.out_proj.")
    yield from _layer(f"{pool}norm.", f"{head}layernorm.")
    yield from _layer(f"{pool}mlp.fc1.", f"{head}mlp.fc1.")
    yield from _layer(f"{pool}mlp.fc2.", f"{head}mlp.fc2.")
    yield from _layer(f"{text}text_projection.", "text_model.head.")


def _blocks(stack: str, tower: str, count: int, names: tuple[str, ...]) -> Iterator[WeightPair]:
    fused, *others = names
    for index in range(count):
        left, right = f"{stack}.{index}.", f"{tower}.encoder.layers.{index}."
        yield from _layer(left + fused, *(f"{right}self_attn.{part}_proj." for part in "qkv"))
        for name, other in zip(others, _TRANSFORMERS_BLOCK, strict=True):
            yield from _layer(left + name, right + other)


def _layer(open_clip: str, *transformers: str) -> list[WeightPair]:
    return [
        WeightPair((open_clip + end,), tuple(name + end for name in transformers))
        for end in ("weight", "bias")
    ]


def _one(open_clip: str, transformers: str) -> WeightPair:
    return WeightPair((open_clip,), (transformers,))
