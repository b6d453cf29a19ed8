"""transformers' towers. CLIP and SigLIP use clipft's blocks, and the rest use `get_*_features`."""

import inspect
from typing import Any

import torch
from torch import Tensor

from clipft.errors import ConfigError
from clipft.models.blocks import Block, TensorFn
from clipft.models.encoder import Encoder
from clipft.models.layers import Layers, find_layers, under
from clipft.models.linear import Projection
from clipft.models.towers import Pixels, Tower
from clipft.models.transformer_towers import TextTower, VisionTower, first_of, highest_token
from clipft.util.preprocessing import ImageSpec

_IMAGE = under("vision", "visual", "image")
LEGACY_EOS = 2  # old CLIP configs hold this wrong id, and transformers then pools the highest token


def wrap_native(model: Any, spec: ImageSpec, patch_dropout: float) -> Encoder:
    image_layers, text_layers = _layers(model)
    if model.config.vision_config.attention_dropout or model.config.text_config.attention_dropout:
        return _wrap_feature_functions(model, spec, None)
    vision, text = model.vision_model, model.text_model
    is_clip = model.config.model_type == "clip"
    eos = model.config.text_config.eos_token_id

    def image_head(x: Tensor) -> Tensor:
        x = vision.post_layernorm(x)
        return model.visual_projection(x) if is_clip else _attention_pool(vision.head, x)

    def text_head(x: Tensor) -> Tensor:
        return (model.text_projection if is_clip else text.head)(text.final_layer_norm(x))

    def text_stem(ids: Tensor, positions: Tensor) -> Tensor:
        return text.embeddings.token_embedding(ids) + text.embeddings.position_embedding(positions)

    image_tower = VisionTower(
        image_layers,
        _blocks(image_layers),
        pixels=Pixels(spec),
        stem=(lambda x: vision.pre_layrnorm(vision.embeddings(x))) if is_clip else vision.embeddings,
        patches=vision.embeddings.num_patches,
        class_token=is_clip,
        pool="first" if is_clip else None,
        head=image_head,
        patch_dropout=patch_dropout,
    )
    find_end = None if not is_clip else highest_token if eos == LEGACY_EOS else first_of(eos)
    text_tower = TextTower(
        text_layers, _blocks(text_layers), stem=text_stem, find_end=find_end, head=text_head
    )
    return Encoder(model, image_tower, text_tower)


def _attention_pool(head: Any, x: Tensor) -> Tensor:
    """SigLIP's pooling head. Its one query is fixed, so keys and values need no per-token projection."""
    attention, width = head.attention, x.shape[-1]
    to_query, to_key, to_value = attention.in_proj_weight.view(3, attention.num_heads, -1, width)
    # The key bias adds the same to every score, so the softmax cancels it.
    query_bias, _, value_bias = attention.in_proj_bias.view(3, attention.num_heads, -1)
    query = (to_query @ head.probe.view(-1) + query_bias) * attention.head_dim**-0.5
    weights = (x @ torch.einsum("hd,hdw->wh", query, to_key)).softmax(dim=1)
    values = torch.einsum("nhw,hdw->nhd", weights.transpose(1, 2) @ x, to_value) + value_bias
    pooled = attention.out_proj(values.flatten(1))
    return pooled + head.mlp(head.layernorm(pooled))


def wrap_remote(model: Any, spec: ImageSpec, pad_id: int | None) -> Encoder:
    for needed in ("get_image_features", "get_text_features", "logit_scale"):
        if not hasattr(model, needed):
            raise ConfigError(f"{type(model).__name__} has no {needed}. Wrap it in a factory: model=custom.")
    for module in model.modules():
        # jina's stores its indices on a module that all blocks share, which breaks activation checkpointing.
        if type(module).__name__ == "PatchDropout":
            module.prob = 0.0
    return _wrap_feature_functions(model, spec, pad_id)


def feature_functions(model: Any, pad_id: int | None) -> tuple[TensorFn, TensorFn]:
    """With `pad_id`, a text tower that takes a mask gets one."""
    takes_mask = "attention_mask" in inspect.signature(model.get_text_features).parameters

    def encode_image(pixels: Tensor) -> Tensor:
        return _pooled(model.get_image_features(pixel_values=pixels))

    def encode_text(ids: Tensor) -> Tensor:
        mask = {"attention_mask": ids.ne(pad_id).long()} if pad_id is not None and takes_mask else {}
        return _pooled(model.get_text_features(input_ids=ids, **mask))

    return encode_image, encode_text


def _wrap_feature_functions(model: Any, spec: ImageSpec, pad_id: int | None) -> Encoder:
    image_layers, text_layers = _layers(model)
    encode_image, encode_text = feature_functions(model, pad_id)
    return Encoder(model, Tower(image_layers, encode_image, Pixels(spec)), Tower(text_layers, encode_text))


def _pooled(features: Any) -> Tensor:
    return features if isinstance(features, Tensor) else features.pooler_output


def _layers(model: Any) -> tuple[Layers, Layers]:
    text = find_layers(model, lambda name: not _IMAGE(name) and not name.startswith("logit_"))
    return find_layers(model, _IMAGE), text


def _blocks(layers: Layers) -> list[Block]:
    blocks: list[Any] = layers.blocks
    return [
        Block(
            heads=block.self_attn.num_heads,
            norm1=block.layer_norm1,
            qkv=tuple(Projection(getattr(block.self_attn, f"{part}_proj")) for part in "qkv"),
            out=Projection(block.self_attn.out_proj),
            norm2=block.layer_norm2,
            fc1=Projection(block.mlp.fc1),
            activation=block.mlp.activation_fn,
            fc2=Projection(block.mlp.fc2),
        )
        for block in blocks
    ]
