"""A small model that ships its own code, with jina-clip-v2's interface and its reported traps."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from transformers import BaseImageProcessor, BatchFeature, PretrainedConfig, PreTrainedModel

WIDTH = 16


class TrapConfig(PretrainedConfig):
    model_type = "trap_clip"

    def __init__(self, use_text_flash_attn=True, use_vision_xformers=True, text=None, **rest):
        super().__init__(**rest)
        self.text = text or {"torch_dtype": "bfloat16"}
        self.use_text_flash_attn, self.use_vision_xformers = use_text_flash_attn, use_vision_xformers


class TrapProcessor(BaseImageProcessor):
    def preprocess(self, images, return_tensors=None):
        resized = np.stack([np.asarray(image.resize((32, 32)), np.float32) for image in images])
        return BatchFeature(
            {"pixel_values": (resized.transpose(0, 3, 1, 2) / 255 - 0.5) / 0.25}, return_tensors
        )


class PatchDropout(nn.Module):
    """Leaves its choice on itself, for the blocks to read."""

    prob = 0.5

    def forward(self, x):
        count = x.shape[1]
        drops = self.training and self.prob
        self.kept = torch.randperm(count)[: int(count * (1 - self.prob))] if drops else torch.arange(count)
        return x[:, self.kept.to(x.device)]


class OwnAdapter(nn.Module):
    def __init__(self, rows, columns):
        super().__init__()
        self.lora_A = nn.Parameter(torch.randn(2, columns) / 8)
        self.lora_B = nn.Parameter(torch.randn(rows, 2) / 8)

    def forward(self, weight):
        return weight + self.lora_B @ self.lora_A


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x, mask=None):
        q, k, v = (F.linear(self.norm(x), part.weight) for part in (self.q, self.k, self.v))
        return x + self.out(F.scaled_dot_product_attention(q, k, v, attn_mask=mask))


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.patch_embed = nn.Conv2d(3, WIDTH, 8, 8)
        self.patch_dropout = PatchDropout()
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.head = nn.Linear(WIDTH, WIDTH)

    def forward(self, pixels):
        x = self.patch_dropout(self.patch_embed(pixels).flatten(2).transpose(1, 2))
        for block in self.blocks:
            x = block(x + self.patch_dropout.kept.to(x)[:, None].sin())
        return self.head(x.mean(1))


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings = nn.Embedding(64, WIDTH)
        self.layers = nn.ModuleList(Block() for _ in range(2))
        for block in self.layers:
            parametrize.register_parametrization(block.out, "weight", OwnAdapter(WIDTH, WIDTH))
        for name, parameter in self.named_parameters():
            parameter.requires_grad_("lora" in name)

    def forward(self, ids):
        x, is_token = self.embeddings(ids), ids != 0
        for block in self.layers:
            x = block(x, is_token[:, None])
        return (x * is_token[..., None]).sum(1) / is_token.sum(1, keepdim=True)


class TrapModel(PreTrainedModel):
    config_class = TrapConfig

    def __init__(self, config):
        super().__init__(config)
        if config.use_text_flash_attn or config.use_vision_xformers:
            raise ImportError("flash_attn and xformers are not installed")
        self.vision_model, self.text_model = Vision(), Text().to(getattr(torch, config.text["torch_dtype"]))
        self.logit_scale = nn.Parameter(torch.tensor(2.6))
        self.post_init()

    def _init_weights(self, module):
        """The layers' own initial values stand."""

    def get_image_features(self, pixel_values, *_, **__):
        return self.vision_model(pixel_values)

    def get_text_features(self, input_ids, *_, **__):
        return self.text_model(input_ids)

    @torch.inference_mode()
    def encode_image(self, pixels):
        return F.normalize(self.get_image_features(pixels))

    @torch.inference_mode()
    def encode_text(self, ids):
        return F.normalize(self.get_text_features(ids))
