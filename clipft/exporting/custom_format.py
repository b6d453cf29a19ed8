"""A custom model's state dict, for the module that its factory builds."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from clipft.exporting import probe
from clipft.exporting.subject import Subject
from clipft.models.towers import Pixels
from clipft.util.tensorfile import open_tensors

USAGE = """
from safetensors.torch import load_file

model = factory()["model"]
model.load_state_dict(load_file(f"{folder}/model.safetensors"))
"""


def write(subject: Subject, folder: Path) -> None:
    subject.source.write_model(folder, subject.weights())


def reload(subject: Subject, folder: Path) -> probe.Answers:
    source: Any = subject.source
    made, path = source.factory(), folder / source.weights_file
    model, stored, inputs = made["model"].float().cpu().eval(), open_tensors(path), source.preprocessing
    for name, tensor in model.state_dict().items():
        tensor.copy_(stored[name].read())
    model.logit_scale = torch.nn.Parameter(
        torch.tensor(float(safe_open(path, "pt").metadata()["logit_scale"]))
    )
    pixels = Pixels(inputs.image)(probe.views(inputs.image), torch.device("cpu")).contiguous()
    image = model.get_submodule(made["image_tower"])(pixels)
    text = model.get_submodule(made["text_tower"])(torch.from_numpy(inputs.tokenize(probe.CAPTIONS)))
    return probe.Answers(image, text, probe.scale_and_bias(model))
