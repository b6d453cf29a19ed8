"""transformers' towers. CLIP, MetaCLIP 2 and SigLIP use clipft's blocks; the rest use `get_*_features`."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from clipft.errors import ConfigError
from clipft.models.blocks import Block, TensorFn
from clipft.models.encoder import Encoder, EncoderSettings
from clipft.models.layers import Layers, find_layers, under
from clipft.models.linear import Projection, gelu_tanh
from clipft.models.towers import Patches, Pixels, Tower
from clipft.models.transformer_towers import TextTower, VisionTower, first_of, highest_token
from clipft.util.preprocessing import ImageSpec

_IMAGE = under("vision", "visual", "image")
_ACTIVATIONS: dict[str, TensorFn] = {"gelu_pytorch_tanh": gelu_tanh}
SIGLIPS = ("siglip", "siglip2")  # the second is NaFlex; SigLIP 2 at a fixed size is of the first type
TUNED_TEXT = ("clip", "metaclip_2", *SIGLIPS)
LEGACY_EOS = 2  # old CLIP configs hold this wrong id, and transformers then pools the highest token


def wrap_model(
    model: Any, spec: ImageSpec, patch_dropout: float, tokenizer: Any, settings: EncoderSettings
) -> Encoder:
    for needed in ("get_image_features", "get_text_features", "logit_scale"):
        if not hasattr(model, needed):
            raise ConfigError(f"{type(model).__name__} has no {needed}. Wrap it in a factory: model=custom.")
    for module in model.modules():
        # jina's stores its indices on a module that all blocks share, which breaks activation checkpointing.
        if type(module).__name__ == "PatchDropout":
            module.prob = 0.0
    image_layers, config, device = find_layers(model, _IMAGE), model.config, settings.device
    text_layers = find_layers(model, lambda name: not _IMAGE(name) and not name.startswith("logit_"))
    encode_image, encode_text = feature_functions(model, tokenizer)
    is_tuned = config.model_type in TUNED_TEXT and not (
        config.vision_config.attention_dropout or config.text_config.attention_dropout
    )
    if spec.patches:
        image = Tower(image_layers, device, encode_image, Patches.maker(spec))
    elif is_tuned:
        image = _image_tower(model, image_layers, device, spec, patch_dropout)
    else:
        image = Tower(image_layers, device, encode_image, Pixels(spec).for_any_layer)
    text = _text_tower(model, text_layers, device) if is_tuned else Tower(text_layers, device, encode_text)
    return Encoder(model, image, text, settings)


def _image_tower(
    model: Any, layers: Layers, device: torch.device, spec: ImageSpec, patch_dropout: float
) -> Tower:
    vision, is_clip = model.vision_model, model.config.model_type not in SIGLIPS

    def head(x: Tensor) -> Tensor:
        x = vision.post_layernorm(x)
        return model.visual_projection(x) if is_clip else _attention_pool(vision.head, x)

    return VisionTower(
        layers,
        device,
        _blocks(layers),
        pixels=Pixels(spec),
        stem=(lambda x: vision.pre_layrnorm(vision.embeddings(x))) if is_clip else vision.embeddings,
        patches=vision.embeddings.num_patches,
        class_token=is_clip,
        head=head,
        patch_dropout=patch_dropout,
    )


def _text_tower(model: Any, layers: Layers, device: torch.device) -> Tower:
    text, kind, eos = model.text_model, model.config.model_type, model.config.text_config.eos_token_id

    def head(x: Tensor) -> Tensor:
        return (text.head if kind in SIGLIPS else model.text_projection)(text.final_layer_norm(x))

    def stem(ids: Tensor, positions: Tensor) -> Tensor:
        return text.embeddings.token_embedding(ids) + text.embeddings.position_embedding(positions)

    find_end = highest_token if (kind, eos) == ("clip", LEGACY_EOS) else first_of(eos)
    return TextTower(
        layers, device, _blocks(layers), stem=stem, find_end=None if kind in SIGLIPS else find_end, head=head
    )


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


def feature_functions(model: Any, tokenizer: Any) -> tuple[Callable[[Any], Tensor], TensorFn]:
    """The text tower gets a mask if its tokenizer would give it one. CLIP needs none, and SigLIP had none."""
    pad = tokenizer.pad_token_id
    takes_mask = (
        model.config.model_type not in TUNED_TEXT
        and pad is not None
        and "attention_mask" in tokenizer.model_input_names
        and "attention_mask" in inspect.signature(model.get_text_features).parameters
    )
    end_is_padding = pad == tokenizer.eos_token_id

    def encode_image(pixels: Tensor | Patches) -> Tensor:
        if isinstance(pixels, Patches):
            shapes = {"pixel_attention_mask": pixels.is_used, "spatial_shapes": pixels.grids}
            return _pooled(model.get_image_features(pixel_values=pixels.pixels, **shapes))
        return _pooled(model.get_image_features(pixel_values=pixels))

    def encode_text(ids: Tensor) -> Tensor:
        if not takes_mask:
            return _pooled(model.get_text_features(input_ids=ids))
        mask = ids.eq(pad).cumsum(1) <= 1 if end_is_padding else ids.ne(pad)
        return _pooled(model.get_text_features(input_ids=ids, attention_mask=mask.long()))

    return encode_image, encode_text


def _pooled(features: Any) -> Tensor:
    return features if isinstance(features, Tensor) else features.pooler_output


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
            activation=_ACTIVATIONS.get(block.mlp.config.hidden_act, block.mlp.activation_fn),
            fc2=Projection(block.mlp.fc2),
        )
        for block in blocks
    ]
