"""A LoRA run's adapters and heads, for peft to put on the base model."""

from pathlib import Path
from typing import Any

from clipft.errors import require
from clipft.exporting import transformers_format
from clipft.exporting.exported_model import ConversionError, ExportedModel, Outputs
from clipft.models.backends.transformers.files import import_transformers
from clipft.models.backends.transformers.source import TransformersSource
from clipft.models.backends.transformers.towers import SIGLIPS
from clipft.models.encoder import EncoderSettings
from clipft.models.lora import DOWN, UP
from clipft.util.files import read_json, write_json
from clipft.util.preprocessing import PIXEL_RANGE
from clipft.util.tensorfile import write_tensors

peft = require("peft", "peft", "format=peft")

USAGE = """
from peft import PeftModel
from transformers import AutoModel, AutoProcessor

model = PeftModel.from_pretrained(AutoModel.from_pretrained(base_model), folder)
processor = AutoProcessor.from_pretrained(folder)
"""
_PREFIX = "base_model.model."


def write(exported: ExportedModel, folder: Path) -> None:
    source: Any = exported.source
    tuned = exported.stored.tuned or {}
    adapted = [name.removesuffix(f".weight{UP}") for name in tuned if name.endswith(UP)]
    if not adapted:
        raise ConversionError("it has no adapters, which only tune=lora makes")
    if exported.backend != "transformers" or source.is_remote or source.config.pretrained != "default":
        raise ConversionError("the base must be a model of transformers, with its own weights")
    if source.config.is_resized or source.kind == "align":
        raise ConversionError("an adapter cannot hold its resized positions or its temperature")
    end = [
        each.get("text_config", {}).get("eos_token_id")
        for each in (source.settings, read_json(_base(exported) / "config.json"))
    ]
    if end[0] != end[1]:
        raise ConversionError("its base would pool an added token, and an adapter cannot mend that config")
    heads, rank = _heads(source), tuned[f"{adapted[0]}.weight{DOWN}"].shape[0]
    whole = (*heads, "logit_")
    weights = {name: lazy for name, lazy in exported.weights().items() if name.startswith(whole)}
    for module in adapted:
        weights[f"{module}.lora_A.weight"] = tuned[f"{module}.weight{DOWN}"]
        weights[f"{module}.lora_B.weight"] = tuned[f"{module}.weight{UP}"]
    base = {"clipft_base_digest": exported.stored.digest_of_base(exported.stored.base())}
    write_tensors(folder / "adapter_model.safetensors", {_PREFIX + k: v for k, v in weights.items()}, base)
    peft.LoraConfig(
        r=rank,
        lora_alpha=exported.alpha * exported.stored.blend * exported.stored.lora_scale * rank,
        target_modules=adapted,
        modules_to_save=heads,
        base_model_name_or_path=source.config.name,
        revision=source.config.revision,
        inference_mode=True,
    ).save_pretrained(folder)
    source.write_config(folder)
    # Saving the processor again records its class, which otherwise comes from `config.json`.
    import_transformers().AutoProcessor.from_pretrained(folder).save_pretrained(folder)
    if pixel_range := read_json(folder / "config.json").get(PIXEL_RANGE):
        write_json(folder / f"{PIXEL_RANGE}.json", {PIXEL_RANGE: pixel_range})
    # If these files stayed, the libraries would take the folder for a whole model.
    for name in ("config.json", "modules.json"):
        (folder / name).unlink(missing_ok=True)


def _base(exported: ExportedModel) -> Path:
    return TransformersSource(exported.source.config, exported.source.seed).weights_path().parent


def _heads(source: Any) -> list[str]:
    """The modules that train whole beside the adapters."""
    if source.kind in SIGLIPS:
        return ["vision_model.head", "text_model.head"]
    layers = [tower.layers for tower in source.wrap(source.skeleton(), EncoderSettings()).towers.values()]
    names = (name for each in layers for name, depth in each.depths.items() if depth == each.head)
    return list(dict.fromkeys(name.rpartition(".")[0] for name in names))


def reload(exported: ExportedModel, folder: Path) -> Outputs:
    base = _base(exported)
    model = peft.PeftModel.from_pretrained(
        transformers_format.load_model(exported, base), folder, torch_device="cpu"
    )
    return transformers_format.run_model(exported, model.eval(), folder)
