"""A custom model's state dict, for the module that its factory builds."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from clipft.exporting.exported_model import CAPTIONS, ExportedModel, Outputs, pixel_values, scale_and_bias
from clipft.util.tensorfile import load_into

USAGE = """
from safetensors.torch import load_file

model = factory()["model"]
model.load_state_dict(load_file(f"{folder}/model.safetensors"))
"""


def write(exported: ExportedModel, folder: Path) -> None:
    exported.source.write_model(folder, exported.weights())


def reload(exported: ExportedModel, folder: Path) -> Outputs:
    source: Any = exported.source
    path, inputs = folder / source.weights_file, source.preprocessing
    model = source.factory()["model"].float().cpu().eval()
    load_into(model, path)
    log_scale = float(safe_open(path, "pt").metadata()["logit_scale"])
    model.logit_scale = torch.nn.Parameter(torch.tensor(log_scale))
    encode_image, encode_text = source.library_towers(model)
    pixels, tokens = (
        pixel_values(inputs.image),
        torch.from_numpy(inputs.tokenize(CAPTIONS)),
    )
    return Outputs(encode_image(pixels), encode_text(tokens), scale_and_bias(model))
