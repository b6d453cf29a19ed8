"""Read back the two export formats that are not whole torch models: peft adapters and ONNX."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open

from clipft.checkpoint.format import refuse_newer
from clipft.config.schema import Config
from clipft.data.sources.storage.index import file_stamp
from clipft.data.stream.loader import Loader
from clipft.errors import ConfigError, first_line, require
from clipft.inference.features import FeatureStore
from clipft.models.build import DECODERS
from clipft.models.lora import DOWN, UP
from clipft.models.stored import StoredModel
from clipft.models.towers import Pixels
from clipft.models.weights import unchanging
from clipft.util.files import read_json
from clipft.util.preprocessing import PIXEL_RANGE, ImageSpec, Preprocessing, Tokenize
from clipft.util.tensorfile import open_tensors

ADAPTER_CONFIG, ONNX_INPUTS = "adapter_config.json", "inputs.json"
_ONNX_BATCH = 16


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file()


def is_onnx(folder: Path) -> bool:
    return (folder / ONNX_INPUTS).is_file()


def base_of_adapter(folder: Path) -> dict[str, Any]:
    settings = read_json(folder / ADAPTER_CONFIG)
    name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    return {
        "model.backend": "transformers",
        "model.name": name,
        "model.pretrained": "default",
        "model.revision": revision,
        "model.pixel_range": read_json(folder / f"{PIXEL_RANGE}.json").get(PIXEL_RANGE),
    }


def with_adapter(base: StoredModel, folder: Path) -> StoredModel:
    """The reverse of `format=peft`."""
    settings, path = read_json(folder / ADAPTER_CONFIG), folder / "adapter_model.safetensors"
    adapter, marks = unchanging(open_tensors(path), {}), safe_open(path, "pt").metadata() or {}
    tuned = replace(base, base_digest=marks.get("clipft_base_digest", "")).base()
    for name, lazy in adapter.items():
        name = name.removeprefix("base_model.model.")
        tuned[name.replace(".lora_A.weight", f".weight{DOWN}").replace(".lora_B.weight", f".weight{UP}")] = (
            lazy
        )
    return replace(base, tuned=tuned, lora_scale=settings["lora_alpha"] / settings["r"])


def onnx_features(folder: Path, config: Config, tokenize: Tokenize | None = None) -> FeatureStore:
    """The text side is opened only if it is used."""
    runtime, described = require("onnxruntime", "onnx", "An ONNX model"), read_json(folder / ONNX_INPUTS)
    refuse_newer(folder / ONNX_INPUTS, described, 1)
    spec, text = ImageSpec(**described["image"]), described["text"]
    spec = replace(spec, pixel_range=config.model.pixel_range or spec.pixel_range)
    length, pad, stamp = text["context_length"], text["pad_id"], _stamp(folder)

    @functools.cache
    def session(side: str) -> Any:
        try:
            return runtime.InferenceSession(folder / f"{side}.onnx", providers=["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors share no base class
            raise ConfigError(f"Cannot open {folder}/{side}.onnx: {first_line(error)}") from None

    @functools.cache
    def tokenizer() -> Any:
        if not (folder / "text.onnx").exists():
            raise ConfigError(
                f"{folder} has no text tower, so it can neither embed text nor take new class names.\n"
                "Use its run, or export that again without towers=image."
            )
        if not (folder / "tokenizer_config.json").exists():
            raise ConfigError(
                f"{folder} has no tokenizer, as when that is a custom model's code. Use its run."
            )
        library, trust = require("transformers", "onnx", "An ONNX model"), config.model.trust_remote_code
        return library.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)

    def from_files(texts: Sequence[str]) -> np.ndarray:
        rows = tokenizer()(list(texts), truncation=True, max_length=length)["input_ids"]
        return np.array([row + [pad] * (length - len(row)) for row in rows], np.int64)

    def run(side: str, inputs: np.ndarray) -> np.ndarray:
        if side == "text":
            return session(side).run(None, {"input_ids": inputs})[0]
        pixels = Pixels(spec)(inputs, torch.device("cpu")).contiguous().numpy()
        # In int8 a batch shares one scale, so a picture's embedding would depend on the others.
        batches = np.split(pixels, len(pixels) if described.get("quantize") else 1)
        return np.concatenate([session(side).run(None, {"pixel_values": batch})[0] for batch in batches])

    def embed(side: str, inputs: np.ndarray) -> np.ndarray:
        """onnxruntime maps its weights, so it would follow a file that is overwritten."""
        rows = run(side, inputs) if _stamp(folder) == stamp else None
        if rows is None or _stamp(folder) != stamp:
            raise ConfigError(f"The model in {folder} has changed while it was in use. Open it again.")
        return rows

    loader = Loader(Preprocessing(spec, tokenize or from_files, len, length), config.data.workers or 0, 1)
    size, scale = config.memory.chunk_size or _ONNX_BATCH, described["logit_scale"]
    key = repr((stamp, described, spec, DECODERS, runtime.__version__))
    return FeatureStore(embed, loader, size, torch.device("cpu"), logit_scale=scale, identity=lambda: key)


def _stamp(folder: Path) -> str:
    return file_stamp(sorted(map(str, folder.glob("*.onnx*"))))
