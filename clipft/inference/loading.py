"""Load a run, a checkpoint or an export in any format, ready to embed."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from clipft.checkpoint.format import refuse_newer
from clipft.config.schema import Config
from clipft.data.storage.index import file_stamp
from clipft.errors import ConfigError, require
from clipft.inference.model import Embed, Model
from clipft.inference.session import Inference
from clipft.models.encoder import Chunk
from clipft.models.lora import DOWN, UP
from clipft.models.precision import cuda_arithmetic
from clipft.models.stored import StoredModel
from clipft.models.towers import Pixels
from clipft.models.weights import digest_of_weights
from clipft.util.devices import explaining_out_of_memory
from clipft.util.files import read_json
from clipft.util.preprocessing import ImageSpec, Preprocessing
from clipft.util.tensorfile import LazyTensor, open_tensors

ADAPTER_CONFIG, ONNX_INPUTS = "adapter_config.json", "inputs.json"
_ONNX_BATCH = 16


@dataclass(frozen=True)
class Loaded:
    inputs: Preprocessing
    embed: Embed
    batch_size: int
    image_identity: Callable[[], str]  # differs if the pictures' embeddings could

    @property
    def model(self) -> Model:
        return Model(self.inputs, self.embed, self.batch_size)


def in_torch(inference: Inference) -> Loaded:
    encoder, source = inference.encoder(), inference.stored.source

    def embed(side: str, inputs: np.ndarray) -> np.ndarray:
        with cuda_arithmetic(tf32=False), explaining_out_of_memory("in the model"), torch.no_grad():
            chunk = Chunk(images=inputs) if side == "image" else Chunk(tokens=inputs)
            return encoder(chunk).embeddings[side].cpu().numpy()

    def image_identity() -> str:
        weights = {name: LazyTensor.of(tensor) for name, tensor in encoder.weights.items()}
        own = weights.keys() - encoder.text.layers.depths.keys()
        on_host = {name: replace(weights[name], read=weights[name].read().cpu) for name in own}
        return f"{source.identity()}{encoder.precision.name}{digest_of_weights(on_host, own)}"

    return Loaded(source.preprocessing, embed, inference.batch_size, image_identity)


def base_of_adapter(folder: Path) -> dict[str, Any]:
    settings = read_json(folder / ADAPTER_CONFIG)
    name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    return {
        "model.backend": "transformers",
        "model.name": name,
        "model.pretrained": "default",
        "model.revision": revision,
    }


def with_adapter(base: StoredModel, folder: Path) -> StoredModel:
    """The reverse of `format=peft`."""
    settings, tuned = read_json(folder / ADAPTER_CONFIG), base.base()
    for name, lazy in open_tensors(folder / "adapter_model.safetensors").items():
        name = name.removeprefix("base_model.model.")
        tuned[name.replace(".lora_A.weight", f".weight{DOWN}").replace(".lora_B.weight", f".weight{UP}")] = (
            lazy
        )
    return replace(base, tuned=tuned, lora_scale=settings["lora_alpha"] / settings["r"])


def in_onnx(folder: Path, config: Config) -> Loaded:
    runtime, library = (require(name, "onnx", "An ONNX model") for name in ("onnxruntime", "transformers"))
    described = read_json(folder / ONNX_INPUTS)
    refuse_newer(folder / ONNX_INPUTS, described, 1)
    if not (folder / "tokenizer_config.json").exists():
        raise ConfigError(f"{folder} has no tokenizer, since that of a custom model is code. Load its run.")
    tokenizer = library.AutoTokenizer.from_pretrained(
        folder, trust_remote_code=config.model.trust_remote_code
    )
    spec, length, pad = (
        ImageSpec(**described["image"]),
        *map(described["text"].get, ("context_length", "pad_id")),
    )
    session = functools.cache(
        lambda side: runtime.InferenceSession(folder / f"{side}.onnx", providers=["CPUExecutionProvider"])
    )

    def tokenize(texts: Sequence[str]) -> np.ndarray:
        rows = tokenizer(list(texts), truncation=True, max_length=length)["input_ids"]
        return np.array([row + [pad] * (length - len(row)) for row in rows], np.int64)

    def embed(side: str, inputs: np.ndarray) -> np.ndarray:
        if side == "text":
            return session(side).run(None, {"input_ids": inputs})[0]
        pixels = Pixels(spec)(inputs, torch.device("cpu")).contiguous().numpy()
        return session(side).run(None, {"pixel_values": pixels})[0]

    identity = functools.partial(file_stamp, sorted(map(str, folder.absolute().iterdir())))
    return Loaded(Preprocessing(spec, tokenize, len, length), embed, _ONNX_BATCH, identity)
