"""One ONNX graph a tower, with the tokenizer and a plain description of the inputs."""

import dataclasses
import warnings
from collections.abc import Callable
from pathlib import Path

import jinja2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clipft.checkpoint.classifier import RIVAL_SHARE, Classifier
from clipft.errors import first_line, require
from clipft.exporting.exported_model import (
    CAPTIONS,
    ConversionError,
    ExportedModel,
    Outputs,
    pixel_values,
    scale_and_bias,
)
from clipft.exporting.tokenizer_files import TOKENIZER_FILE, write_standalone_tokenizer
from clipft.models.weights import WeightTable, overwrite
from clipft.reporting import console
from clipft.util import allocator, files
from clipft.util.preprocessing import ImageSpec

require("onnxscript", "onnx", "format=onnx")
runtime = require("onnxruntime", "onnx", "format=onnx")

FORMAT = 1
LEAKS_WEIGHTS = True  # the exporter never frees the last tower's matrices
INPUTS_FILE = "inputs.json"
_USAGE = """
import {{ "json" if classifier else "functools" }}
import numpy as np, onnxruntime{{ ", tokenizers" if has_tokenizer }}
from PIL import Image, ImageOps

tower = onnxruntime.InferenceSession("image.onnx")  # run this in the model's folder

def embed(path):{{ "  # of 8 bits a channel" if spec.pixel_range in (none, "full") }}
    image = ImageOps.exif_transpose(Image.open(path))
{% if spec.pixel_range not in (none, "full") %}
    if image.mode[0] in "IF":  # grey, with more than 8 bits
        ends = {{ "np.quantile(image, [0.001, 0.999])" if spec.pixel_range == "each" else spec.pixel_range }}
        image = Image.fromarray(np.uint8(np.interp(image, ends, (0, 255)).round()))
{% endif %}
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")){{ resized }}
    x, (mean, std) = np.float32(image{{ cropped }})[..., :3], np.float32([{{ spec.mean }}, {{ spec.std }}])
    return tower.run(None, {"pixel_values": [(x * (1 / (255 * std)) - mean / std).transpose(2, 0, 1)]})[0][0]

{% if classifier %}
about, classes = json.load(open("classifier.json")), dict(np.load("classifier.npz"))

def classify(path):  # {{ "each" if classifier.multi_label else "a" }} label and its confidence
    x = embed(path)
    logits = about["scale"] * np.float64(classes["embeddings"] @ x)
{% if classifier.biases is none %}
    p = np.exp(logits - np.logaddexp.reduce(logits))
{% else %}
    p = np.exp(-np.logaddexp(0, -logits - classes["biases"]))
{% endif %}
    best = p.argmax()
{% if classifier.centres is not none %}
    if classes["centres"][best] @ x < classes["thresholds"][best]:  # a picture of something else
        return {{ "{}" if classifier.multi_label else "None, 0.0" }}
{% endif %}
{% if classifier.multi_label %}
    least = {{ "%g * p[best]" % rival_share if classifier.biases is none else "min(0.5, p[best])" }}
    return {about["classes"][row]: float(p[row]) for row in np.argsort(-p, kind="stable") if p[row] >= least}
{% else %}
    return about["classes"][best], float(p[best])
{% endif %}
{% endif %}
{% if has_text %}
{{ "\n" if classifier }}text_tower = onnxruntime.InferenceSession("text.onnx")
{% if has_tokenizer %}
tokenizer = tokenizers.Tokenizer.from_file("tokenizer.json")
{% endif %}

def embed_text(text):
{% if has_tokenizer %}
    ids = tokenizer.encode(text).ids
{% else %}
    ids = tokenize(text)  # the model's own code, cut and padded as inputs.json says
{% endif %}
    return text_tower.run(None, {"input_ids": [ids]})[0][0]

def search(query, paths):  # the best match first
    return [paths[row] for row in np.argsort([embed(path) for path in paths] @ -embed_text(query))]
{% if not classifier %}

embed_name = functools.cache(lambda name: embed_text(f"a photo of a {name.replace('_', ' ')}."))

def classify(path, names):  # a label and its confidence
    logits = {{ scale }} * np.float64([embed_name(name) for name in names] @ embed(path))
    return names[logits.argmax()], float(np.exp(logits.max() - np.logaddexp.reduce(logits)))
{% endif %}
{% endif %}
"""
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
    if "text" in exported.towers and source.tokenizer is not None:
        write_standalone_tokenizer(source.tokenizer, folder, *text.values())
    model, weights = source.skeleton().requires_grad_(False).eval(), exported.weights()
    for name, tensor in WeightTable(model).items():
        if name in weights:
            overwrite(tensor, weights[name].read())
    examples = pixel_values(inputs.image), torch.from_numpy(inputs.tokenize(CAPTIONS))
    for side, encode, example in zip(exported.towers, source.library_towers(model), examples, strict=False):
        try:
            _export(_Tower(model, encode).eval(), example, side, folder)
        except torch.onnx.OnnxExporterError as error:
            cause = first_line(error.__cause__ or error)
            raise ConversionError(f"torch cannot export its {side} tower ({cause})") from None
        allocator.release_memory()
    scale, bias = scale_and_bias(model)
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
    spec = exported.source.preprocessing.image
    return jinja2.Template(_USAGE, trim_blocks=True).render(
        spec=spec,
        **_resizing_code(spec),
        classifier=Classifier.read(folder),
        rival_share=RIVAL_SHARE,
        scale=files.read_json(folder / INPUTS_FILE)["logit_scale"],
        has_text="text" in exported.towers,
        has_tokenizer=(folder / TOKENIZER_FILE).exists(),
    )


def quantize(exported: ExportedModel, folder: Path) -> None:
    from clipft.exporting import quantization

    with console.without_logged_warnings():
        examples = pixel_values(exported.source.preprocessing.image).numpy()
        quantization.quantize(folder / "image.onnx", examples)
    files.write_json(folder / INPUTS_FILE, files.read_json(folder / INPUTS_FILE) | {"quantize": "int8"})


def reload(exported: ExportedModel, folder: Path) -> Outputs:
    described, has_text = files.read_json(folder / INPUTS_FILE), "text" in exported.towers
    image = _run(folder, "image", pixel_values(ImageSpec(**described["image"])).numpy())
    allocator.release_memory()
    text = _run(folder, "text", _tokens(exported, folder, **described["text"])) if has_text else None
    return Outputs(image, text, (described["logit_scale"], described["logit_bias"]))


def _resizing_code(spec: ImageSpec) -> dict[str, str]:
    """To the pixel what `resized_view` does, since int8 turns the least difference into a larger one."""
    (height, width), is_padded = spec.size, spec.resize_mode == "longest"
    target = (spec.resize_to,) * 2 if spec.resize_to else (width, height)
    ratio = f"{'max' if is_padded else 'min'}(np.divide(image.size, {target}))"
    size = str(target) if spec.resize_mode == "squash" else f"[round(side / {ratio}) for side in image.size]"
    if spec.resize_mode == "shortest" and target[0] == target[1]:
        size = f"[{target[0]} * side // min(image.size) for side in image.size]"
    whole = "np.floor" if spec.crop_offset == "floor" else "np.ceil" if is_padded else "round"
    shift = f"(1, 0, {whole}((image.width - {width}) / 2), 0, 1, {whole}((image.height - {height}) / 2))"
    cropped = f".transform({width, height}, Image.AFFINE, {shift}, fillcolor={(spec.fill,) * 3})"
    resized = f".resize({size}, Image.{spec.interpolation.upper()})"
    return {"resized": resized, "cropped": "" if size == str((width, height)) else cropped}


def _export(tower: _Tower, example: Tensor, side: str, folder: Path) -> None:
    # Trace with a smaller batch than the check uses, so that a fixed batch size is caught.
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            tower,
            (example[:2],),
            input_names=[_INPUT_NAMES[side]],
            output_names=["embeddings"],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # its stack trace names this machine's folders
    program.save(folder / f"{side}.onnx", external_data=True)


def _run(folder: Path, side: str, inputs: np.ndarray) -> Tensor:
    options = runtime.SessionOptions()
    options.add_session_config_entry("session.disable_prepacking", "1")  # it would copy each matrix
    session = runtime.InferenceSession(folder / f"{side}.onnx", options, providers=["CPUExecutionProvider"])
    return torch.from_numpy(session.run(None, {_INPUT_NAMES[side]: inputs})[0])


def _tokens(exported: ExportedModel, folder: Path, context_length: int, pad_id: int) -> np.ndarray:
    if (folder / TOKENIZER_FILE).exists():
        from tokenizers import Tokenizer

        encoded = Tokenizer.from_file(str(folder / TOKENIZER_FILE)).encode_batch(CAPTIONS)
        return np.array([each.ids for each in encoded], np.int64)
    if exported.backend == "custom":  # its tokenizer is the factory's own code
        return exported.source.preprocessing.tokenize(CAPTIONS)
    library = require("transformers", "transformers", "format=onnx")
    trust = exported.source.config.trust_remote_code
    tokenizer = library.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)
    rows = tokenizer(CAPTIONS, truncation=True)["input_ids"]
    return np.array([row + [pad_id] * (context_length - len(row)) for row in rows], np.int64)
