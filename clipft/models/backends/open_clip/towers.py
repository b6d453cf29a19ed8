"""open_clip's towers. Plain transformers use clipft's blocks, and the rest use open_clip's forward."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from open_clip import CLIP, CoCa
from open_clip.transformer import ResidualAttentionBlock, TextTransformer, VisionTransformer
from torch import Tensor, nn

from clipft.models.blocks import Block
from clipft.models.layers import Layers, find_layers, under
from clipft.models.linear import Projection
from clipft.models.towers import Patches, Pixels, Tower
from clipft.models.transformer_towers import TextTower, VisionTower, first_of, highest_token, project
from clipft.util.preprocessing import ImageSpec

_IMAGE = under("visual.", "pool_norm.", "attn_pool")
_NOT_TEXT = under("visual.", "pool_norm.", "attn_pool", "logit_", "text_decoder.")


def _encode_patches(model: Any, patches: Patches) -> Tensor:
    numbers, columns = (
        torch.arange(patches.is_used.shape[1], device=patches.grids.device),
        patches.grids[:, 1:],
    )
    places = torch.stack([numbers // columns, numbers % columns], dim=-1) * patches.is_used.unsqueeze(-1)
    return model.encode_image(
        {"patches": patches.pixels, "patch_coord": places, "patch_valid": patches.is_used}
    )


def image_tower(model: Any, device: torch.device, spec: ImageSpec, patch_dropout: float) -> Tower:
    visual, layers = model.visual, find_layers(model, _IMAGE)
    if spec.patches:
        return Tower(layers, device, partial(_encode_patches, model), Patches.maker(spec))
    is_plain = type(visual) is VisionTransformer and visual.attn_pool is None and visual.pool_type == "tok"
    if isinstance(model, CoCa) or not is_plain or not (blocks := _plain_blocks(layers)):
        return Tower(layers, device, model.encode_image, Pixels(spec).for_any_layer)

    def stem(images: Tensor) -> Tensor:
        patches = visual.conv1(images).flatten(2).transpose(1, 2)
        tokens = torch.cat([visual.class_embedding.expand(len(patches), 1, -1), patches], dim=1)
        return visual.ln_pre(tokens + visual.positional_embedding)

    return VisionTower(
        layers,
        device,
        blocks,
        pixels=Pixels(spec),
        stem=stem,
        patches=visual.grid_size[0] * visual.grid_size[1],
        class_token=True,
        head=lambda pooled: project(visual.ln_post(pooled), visual.proj),
        patch_dropout=patch_dropout,
    )


def text_tower(model: Any, device: torch.device) -> Tower:
    layers = find_layers(model, lambda name: not _NOT_TEXT(name))
    if type(model) is CLIP:
        text, pool, eos = model, model.text_pool_type, model.text_eos_id
    elif type(model.text) is TextTransformer and model.text.cls_emb is None and not model.text.use_pad_mask:
        text, pool, eos = model.text, model.text.pool_type, model.text.eos_id
    else:
        return Tower(layers, device, model.encode_text)
    ends = {"argmax": highest_token, "eos": first_of(eos)} if text.attn_mask is not None else {"last": None}
    if isinstance(model, CoCa) or pool not in ends or not (blocks := _plain_blocks(layers)):
        return Tower(layers, device, model.encode_text)
    return TextTower(
        layers,
        device,
        blocks,
        stem=lambda ids, positions: (
            text.token_embedding(ids) + F.embedding(positions, text.positional_embedding)
        ),
        find_end=ends[pool],
        head=lambda pooled: project(text.ln_final(pooled), text.text_projection),
    )


def _plain_blocks(layers: Layers) -> list[Block]:
    blocks: list[Any] = layers.blocks
    if not all(type(block) is ResidualAttentionBlock and type(block.ls_1) is nn.Identity for block in blocks):
        return []
    return [
        Block(
            heads=block.attn.num_heads,
            norm1=block.ln_1,
            qkv=(Projection(block.attn, "in_proj_weight", "in_proj_bias"),),
            out=Projection(block.attn.out_proj),
            norm2=block.ln_2,
            fc1=Projection(block.mlp.c_fc),
            activation=block.mlp.gelu,
            fc2=Projection(block.mlp.c_proj),
        )
        for block in blocks
    ]
