"""A folder for `from_pretrained`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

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
from clipft.models.backends.transformers.files import import_transformers, pillow_processor
from clipft.models.backends.transformers.source import missing_kernels
from clipft.models.weights import WeightTable, parameters_on_meta
from clipft.util.preprocessing import ImageSpec
from clipft.util.tensorfile import write_tensors

USAGE = """
from transformers import AutoModel, AutoProcessor

model, processor = AutoModel.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
inputs = processor(images=images, text=texts, padding="max_length", truncation=True, return_tensors="pt")
logits = model(**inputs).logits_per_image
"""
_ACTIVATIONS = {"QuickGELU": "quick_gelu", "GELU": "gelu", "GELUTanh": "gelu_pytorch_tanh"}


def write(exported: ExportedModel, folder: Path) -> None:
    if exported.backend == "transformers":
        exported.source.write_model(folder, exported.weights())
    else:
        _convert(exported, folder)


def reload(exported: ExportedModel, folder: Path) -> Outputs:
    return run_model(exported, load_model(exported, folder), folder)


def load_model(exported: ExportedModel, folder: Path) -> Any:
    library, trust = import_transformers(), exported.source.is_remote
    config = library.AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    config.update(missing_kernels(config))
    options = {"trust_remote_code": trust, "dtype": "float32", "use_kernels": False}
    with without_progress_bars():
        return library.AutoModel.from_pretrained(folder, config=config, **options).float().eval()


@contextlib.contextmanager
def without_progress_bars() -> Iterator[None]:
    switches = import_transformers().utils.logging
    were_on = switches.is_progress_bar_enabled()
    switches.disable_progress_bar()
    try:
        yield
    finally:
        if were_on:
            switches.enable_progress_bar()


def run_model(exported: ExportedModel, model: Any, folder: Path) -> Outputs:
    library, trust = import_transformers(), exported.source.is_remote
    processor = pillow_processor(folder, trust)
    tokenizer = library.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)
    length = exported.source.preprocessing.context_length
    tokens = tokenizer(
        CAPTIONS, padding="max_length", truncation=True, max_length=length, return_tensors="pt"
    )
    tokens.pop("token_type_ids", None)
    pixels = processor(pictures(), return_tensors="pt")
    pixels = (
        pixels if exported.source.preprocessing.image.patches else {"pixel_values": pixels["pixel_values"]}
    )
    features = model.get_image_features(**pixels), model.get_text_features(**tokens)
    image, text = (getattr(output, "pooler_output", output) for output in features)
    return Outputs(image, text, scale_and_bias(model))


def _convert(exported: ExportedModel, folder: Path) -> None:
    source: Any = exported.source
    library, model, inputs = import_transformers(), source.skeleton(), source.preprocessing
    kind, text = _kind(exported, model), getattr(model, "text", model)
    tokenizer = write_tokenizer(source.tokenizer, folder, inputs.context_length, with_mask=kind == "clip")
    _processor_for(kind, inputs.image).save_pretrained(folder)
    vision_config, block = _vision_config(kind, model.visual), text.transformer.resblocks[0]
    text_config = _sizes(text.transformer.resblocks, block.ln_1, block.mlp.c_fc, block.mlp.gelu) | {
        "vocab_size": text.token_embedding.num_embeddings,
        "max_position_embeddings": inputs.context_length,
        **{name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")},
    }
    size = source.settings["model_cfg"]["embed_dim"]
    for tower in (vision_config, text_config):
        tower["projection_dim" if kind == "clip" else "projection_size"] = size
    config = library.AutoConfig.for_model(
        kind,
        vision_config=vision_config,
        text_config=text_config,
        **{"projection_dim": size} if kind == "clip" else {},
    )
    with parameters_on_meta():
        target = library.AutoModel.from_config(config)
    config.architectures = [type(target).__name__]
    config.save_pretrained(folder)
    blocks = vision_config["num_hidden_layers"], text_config["num_hidden_layers"]
    found = weight_pairs(kind, *blocks, text="" if text is model else "text.")
    write_tensors(
        folder / "model.safetensors",
        convert_weights(exported.weights(), found, WeightTable(target), "transformers"),
    )


def _kind(exported: ExportedModel, model: Any) -> str:
    if exported.backend != "open_clip" or hasattr(model, "text_decoder"):
        raise ConversionError("only ViT CLIP and SigLIP have a counterpart there")
    text = getattr(model, "text", model)
    vision = getattr(model.visual, "trunk", model.visual)
    towers = type(vision).__name__, type(text.transformer).__name__
    if towers != ("VisionTransformer", "Transformer"):
        raise ConversionError(
            f"its towers are a {towers[0]} and a {towers[1]}, not those of ViT CLIP or SigLIP"
        )
    image_pool = vision.pool_type if vision is model.visual else f"timm's {vision.global_pool}"
    text_pool = text.text_pool_type if text is model else text.pool_type
    if image_pool == "tok" and text_pool in ("argmax", "eos") and text.attn_mask is not None:
        return "clip"
    if image_pool == "timm's map" and text_pool == "last" and text.attn_mask is None:
        return "siglip"
    raise ConversionError(f"it pools images by {image_pool} and text by {text_pool}, unlike CLIP and SigLIP")


def _vision_config(kind: str, visual: Any) -> dict[str, Any]:
    if kind == "clip":
        blocks, patch = visual.transformer.resblocks, visual.patch_size
        sizes = _sizes(blocks, blocks[0].ln_1, blocks[0].mlp.c_fc, blocks[0].mlp.gelu)
    else:
        blocks, patch = visual.trunk.blocks, visual.trunk.patch_embed.patch_size
        sizes = _sizes(blocks, blocks[0].norm1, blocks[0].mlp.fc1, blocks[0].mlp.act)
    return sizes | {"image_size": visual.image_size[0], "patch_size": patch[0]}


def _sizes(blocks: Any, norm: Any, fc1: Any, activation: Any) -> dict[str, Any]:
    name = "GELUTanh" if getattr(activation, "approximate", None) == "tanh" else type(activation).__name__
    if name not in _ACTIVATIONS:
        raise ConversionError(f"its activation is {name}")
    return {
        "hidden_size": fc1.in_features,
        "intermediate_size": fc1.out_features,
        "num_hidden_layers": len(blocks),
        "num_attention_heads": blocks[0].attn.num_heads,
        "layer_norm_eps": norm.eps,
        "hidden_act": _ACTIVATIONS[name],
    }


def _processor_for(kind: str, spec: ImageSpec) -> Any:
    side = spec.size[0]
    if spec.resize_mode == "longest" or spec.size != (side, side):
        raise ConversionError("its pictures are padded, or are not square")
    library, square = import_transformers(), {"height": side, "width": side}
    crops = spec.resize_mode == "shortest"
    # SigLIP's own processor cannot crop.
    return (library.CLIPImageProcessor if crops or kind == "clip" else library.SiglipImageProcessor)(
        size={"shortest_edge": side} if crops else square,
        do_center_crop=crops,
        crop_size=square,
        do_convert_rgb=True,
        resample=Image.Resampling[spec.interpolation.upper()],
        image_mean=list(spec.mean),
        image_std=list(spec.std),
    )
