"""One ONNX graph a tower, with the tokenizer and a plain description of the inputs."""

import dataclasses
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clipft.errors import first_line, require
from clipft.exporting import comparison
from clipft.exporting.exported_model import ConversionError, ExportedModel
from clipft.exporting.tokenizer_files import TOKENIZER_FILE, write_standalone_tokenizer
from clipft.models.weights import WeightTable, overwrite
from clipft.util import allocator, files
from clipft.util.preprocessing import ImageSpec

require("onnxscript", "onnx", "format=onnx")
runtime = require("onnxruntime", "onnx", "format=onnx")

FORMAT = 1
LEAKS_WEIGHTS = True  # the exporter never frees the last tower's matrices
INPUTS_FILE = "inputs.json"
_USAGE = """
import numpy as np
import onnxruntime
{tokens}

# inputs.json says how to resize and normalise the pictures.
(images,) = onnxruntime.InferenceSession(f"{{folder}}/image.onnx").run(None, {{"pixel_values": pixels}})
(captions,) = onnxruntime.InferenceSession(f"{{folder}}/text.onnx").run(None, {{"input_ids": tokens}})
"""
_STANDALONE = """from tokenizers import Tokenizer

# tokenizer.json does all that the model needs: any lower-casing and removal of punctuation, and the padding.
tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
tokens = np.array([each.ids for each in tokenizer.encode_batch(texts)], np.int64)"""
_IN_PYTHON = """
# The tokenizer is Python code. Cut and pad its rows to the context_length and pad_id of inputs.json.
tokens = np.array(tokenize(texts), np.int64)"""
_INPUT_NAMES = {"image": "pixel_values", "text": "input_ids"}


class _Tower(nn.Module):
    def __init__(self, model: nn.Module, encode: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.encode = model, encode

    def forward(self, inputs: Tensor) -> Tensor:
        return F.normalize(self.encode(inputs), dim=-1)


def write(exported: ExportedModel, folder: Path) -> None:
    source, inputs = exported.source, exported.source.preprocessing
    if inputs.image.patches:
        raise ConversionError("its pictures keep their shapes, and the graphs take one size")
    text = {"context_length": inputs.context_length, "pad_id": int(inputs.tokenize([""])[0, -1])}
    if source.tokenizer is not None:
        write_standalone_tokenizer(source.tokenizer, folder, *text.values())
    model, weights = source.skeleton().requires_grad_(False).eval(), exported.weights()
    for name, tensor in WeightTable(model).items():
        if name in weights:
            overwrite(tensor, weights[name].read())
    examples = comparison.pixel_values(inputs.image), torch.from_numpy(inputs.tokenize(comparison.CAPTIONS))
    for side, encode, example in zip(_INPUT_NAMES, source.library_towers(model), examples, strict=True):
        try:
            _export(_Tower(model, encode).eval(), example, side, folder)
        except torch.onnx.OnnxExporterError as error:
            cause = first_line(error.__cause__ or error)
            raise ConversionError(f"torch cannot export its {side} tower ({cause})") from None
        allocator.release_memory()
    scale, bias = comparison.scale_and_bias(model)
    described = {
        "image": dataclasses.asdict(inputs.image),
        "text": text,
        "logit_scale": scale,
        "logit_bias": bias,
    }
    files.write_json(folder / INPUTS_FILE, {"format": FORMAT, **described})
    # The exporter's caches outlive this call, and they hold the model.
    for parameter in model.parameters():
        parameter.data = torch.empty(0)


def usage(exported: ExportedModel, folder: Path) -> str:
    return _USAGE.format(tokens=_STANDALONE if (folder / TOKENIZER_FILE).exists() else _IN_PYTHON)


def reload(exported: ExportedModel, folder: Path) -> comparison.Outputs:
    described = files.read_json(folder / INPUTS_FILE)
    image = _run(folder, "image", comparison.pixel_values(ImageSpec(**described["image"])).numpy())
    allocator.release_memory()
    text = _run(folder, "text", _tokens(exported, folder, **described["text"]))
    return comparison.Outputs(image, text, (described["logit_scale"], described["logit_bias"]))


def _export(tower: _Tower, example: Tensor, side: str, folder: Path) -> None:
    # Trace with a smaller batch than the check uses, so that a fixed batch size is caught.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            tower,
            (example[:2],),
            folder / f"{side}.onnx",
            input_names=[_INPUT_NAMES[side]],
            output_names=["embeddings"],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            external_data=True,
            verbose=False,
        )


def _run(folder: Path, side: str, inputs: np.ndarray) -> Tensor:
    options = runtime.SessionOptions()
    options.add_session_config_entry("session.disable_prepacking", "1")  # it would copy each matrix
    session = runtime.InferenceSession(folder / f"{side}.onnx", options, providers=["CPUExecutionProvider"])
    return torch.from_numpy(session.run(None, {_INPUT_NAMES[side]: inputs})[0])


def _tokens(exported: ExportedModel, folder: Path, context_length: int, pad_id: int) -> np.ndarray:
    if (folder / TOKENIZER_FILE).exists():
        from tokenizers import Tokenizer

        encoded = Tokenizer.from_file(str(folder / TOKENIZER_FILE)).encode_batch(comparison.CAPTIONS)
        return np.array([each.ids for each in encoded], np.int64)
    if exported.backend == "custom":  # its tokenizer is the factory's own code
        return exported.source.preprocessing.tokenize(comparison.CAPTIONS)
    library = require("transformers", "transformers", "format=onnx")
    trust = exported.source.config.trust_remote_code
    tokenizer = library.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)
    rows = tokenizer(comparison.CAPTIONS, truncation=True)["input_ids"]
    return np.array([row + [pad_id] * (context_length - len(row)) for row in rows], np.int64)
