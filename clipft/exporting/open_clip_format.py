"""A folder that open_clip loads as `local-dir:`."""

import json
from pathlib import Path
from typing import Any

import open_clip
import torch
from open_clip.transform import PreprocessCfg, naflex_eval_transform_v2
from torch.utils.data import default_collate

from clipft.config.schema import ModelConfig
from clipft.exporting.exported_model import (
    CAPTIONS,
    ConversionError,
    ExportedModel,
    Outputs,
    pictures,
    scale_and_bias,
)
from clipft.exporting.tokenizer_files import write_tokenizer
from clipft.exporting.weight_conversion import convert_weights, weight_pairs
from clipft.models.backends.open_clip.source import CONFIG_FILE, OpenClipSource
from clipft.models.backends.transformers.towers import LEGACY_EOS
from clipft.util.preprocessing import ImageSpec
from clipft.util.tensorfile import load_into, write_tensors

USAGE = """
import open_clip

model, _, preprocess = open_clip.create_model_and_transforms(f"local-dir:{folder}")
tokenizer = open_clip.get_tokenizer(f"local-dir:{folder}")
"""
NAFLEX_USAGE = """
import open_clip
from open_clip.transform import PreprocessCfg, naflex_eval_transform_v2
from torch.utils.data import default_collate

model = open_clip.create_model(f"local-dir:{folder}")
tokenizer = open_clip.get_tokenizer(f"local-dir:{folder}")
preprocess = naflex_eval_transform_v2(PreprocessCfg(**model.visual.preprocess_cfg))(%d, %d)
embedding = model.encode_image(default_collate([preprocess(image)]))  # each picture keeps its shape
"""
_TANH = "gelu_pytorch_tanh"


def write(exported: ExportedModel, folder: Path) -> None:
    if exported.backend == "open_clip":
        exported.source.write_model(folder, exported.weights())
    else:
        _convert(exported, folder)


def usage(exported: ExportedModel, folder: Path) -> str:
    spec = exported.source.preprocessing.image
    return NAFLEX_USAGE % (spec.patches, spec.size[1]) if spec.patches else USAGE


def reload(exported: ExportedModel, folder: Path) -> Outputs:
    # open_clip's loader would hold the whole file in RAM beside the model.
    model, _, preprocess = open_clip.create_model_and_transforms(
        f"local-dir:{folder}", load_weights=False, pretrained_text=False
    )
    load_into(model.eval(), folder / OpenClipSource.weights_file)
    if (spec := exported.source.preprocessing.image).patches:
        preprocess = naflex_eval_transform_v2(PreprocessCfg(**model.visual.preprocess_cfg))(
            spec.patches, spec.size[1]
        )
    images = [model.encode_image(default_collate([preprocess(picture)])) for picture in pictures()]
    tokens = open_clip.get_tokenizer(f"local-dir:{folder}")(CAPTIONS)
    return Outputs(torch.cat(images), model.encode_text(tokens), scale_and_bias(model))


def _convert(exported: ExportedModel, folder: Path) -> None:
    source: Any = exported.source
    if exported.backend != "transformers" or source.is_remote or source.kind not in ("clip", "siglip"):
        raise ConversionError("only ViT CLIP and SigLIP of a fixed size have a counterpart there")
    config, inputs = source.skeleton().config, source.preprocessing
    kind, vision, text = config.model_type, config.vision_config, config.text_config
    settings = _clip(vision, text, config.projection_dim) if kind == "clip" else _siglip(vision, text)
    settings["text_cfg"] |= {
        "context_length": inputs.context_length,
        "vocab_size": text.vocab_size,
        "heads": text.num_attention_heads,
        "hf_tokenizer_name": source.config.name,  # a folder's own tokenizer files win over this
    }
    described = {"model_cfg": settings, "preprocess_cfg": _preprocessing(inputs.image)}
    (folder / CONFIG_FILE).write_text(json.dumps(described, indent=2))
    write_tokenizer(source.tokenizer, folder, inputs.context_length, with_mask=kind == "clip")
    target = OpenClipSource(ModelConfig(name=f"local-dir:{folder}"), source.seed)
    found = weight_pairs(
        kind, vision.num_hidden_layers, text.num_hidden_layers, "" if kind == "clip" else "text."
    )
    weights = convert_weights(exported.weights(), found, target.table, "open_clip")
    write_tensors(folder / target.weights_file, weights)


def _clip(vision: Any, text: Any, size: int) -> dict[str, Any]:
    quick_gelu = vision.hidden_act == text.hidden_act == "quick_gelu"
    ends_highest = text.eos_token_id in (LEGACY_EOS, text.vocab_size - 1)
    return {
        "embed_dim": size,
        "quick_gelu": quick_gelu,
        "vision_cfg": {
            **_transformer(vision, quick_gelu),
            "image_size": vision.image_size,
            "patch_size": vision.patch_size,
            "head_width": vision.hidden_size // vision.num_attention_heads,
        },
        "text_cfg": _transformer(text, quick_gelu)
        | ({} if ends_highest else {"pool_type": "eos", "eos_id": text.eos_token_id}),
    }


def _siglip(vision: Any, text: Any) -> dict[str, Any]:
    sizes = _transformer(vision, quick_gelu=False)
    if vision.layer_norm_eps != 1e-6:
        raise ConversionError(f"timm's SigLIP has no layer_norm_eps of {vision.layer_norm_eps}")
    return {
        "embed_dim": vision.hidden_size,
        "init_logit_bias": -10,
        "custom_text": True,
        "vision_cfg": {
            "image_size": vision.image_size,
            "timm_model_name": "vit_base_patch16_siglip_224",  # only a template: its sizes are set below
            "timm_model_pretrained": False,
            "timm_pool": "map",
            "timm_proj": "none",
            "timm_model_kwargs": {
                "img_size": vision.image_size,
                "patch_size": vision.patch_size,
                "embed_dim": sizes["width"],
                "depth": sizes["layers"],
                "num_heads": vision.num_attention_heads,
                "mlp_ratio": sizes["mlp_ratio"],
                "act_layer": "gelu_tanh" if vision.hidden_act == _TANH else "gelu",
            },
        },
        "text_cfg": _transformer(text, quick_gelu=False)
        | {"no_causal_mask": True, "proj_bias": True, "pool_type": "last"},
    }


def _transformer(tower: Any, quick_gelu: bool) -> dict[str, Any]:
    if not quick_gelu and tower.hidden_act not in ("gelu", _TANH):
        raise ConversionError(f"one tower's activation is {tower.hidden_act}")
    width, hidden = tower.hidden_size, tower.intermediate_size
    return {
        "width": width,
        "layers": tower.num_hidden_layers,
        # The libraries round width × ratio down.
        "mlp_ratio": hidden / width if int(hidden / width * width) == hidden else (hidden + 0.5) / width,
        "norm_kwargs": {"eps": tower.layer_norm_eps},
        **({"act_kwargs": {"approximate": "tanh"}} if tower.hidden_act == _TANH else {}),
    }


def _preprocessing(spec: ImageSpec) -> dict[str, Any]:
    if spec.resize_to not in (None, spec.size[0]) or spec.interpolation not in ("bicubic", "bilinear"):
        raise ConversionError("open_clip's transforms cannot resize as its processor does")
    return {name: getattr(spec, name) for name in ("size", "mean", "std", "interpolation", "resize_mode")}
