"""Find what `clipft.load` and `clipft search` are asked for, and load it."""

from dataclasses import replace
from pathlib import Path

from clipft.checkpoint.bucket import is_bucket
from clipft.checkpoint.locate import run_named
from clipft.config.compose import Overrides
from clipft.config.model_folders import backend_of, weights_folder
from clipft.config.schema import Config
from clipft.inference import loading
from clipft.inference.session import open_inference
from clipft.run.request import config_of, for_inference


def load(ckpt: str | None, overrides: Overrides) -> tuple[loading.Loaded, Config]:
    if ckpt and is_bucket(ckpt) and "/checkpoints/" not in ckpt:
        ckpt = str(run_named(ckpt).path)
    folder = Path(ckpt or "latest").expanduser()
    if (folder / loading.ONNX_INPUTS).is_file():
        return loading.in_onnx(folder, config := config_of(overrides)), config
    if is_adapter := (folder / loading.ADAPTER_CONFIG).is_file():
        ckpt, overrides = None, replace(overrides, values=overrides.values | loading.base_of_adapter(folder))
    elif ckpt and (result := weights_folder(folder)) and backend_of(result):
        ckpt = str(result)  # unlike a checkpoint, it needs nothing of the base model
    request = for_inference(ckpt, overrides, reads_data=False)
    with open_inference(request.config, request.checkpoint) as inference:
        stored = loading.with_adapter(inference.stored, folder) if is_adapter else inference.stored
        return loading.in_torch(replace(inference, stored=stored)), request.config
