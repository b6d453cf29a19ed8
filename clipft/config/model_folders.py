"""What a folder of weights is: a run, a checkpoint, or a model in a library's own format."""

from pathlib import Path

from clipft.errors import ConfigError
from clipft.util.files import read_json

_BACKENDS = {
    "open_clip_config.json": "open_clip",
    "config.json": "transformers",
    "modules.json": "transformers",
    "custom_model.json": "custom",
}


def is_checkpoint(folder: Path) -> bool:
    return (folder / "state.json").is_file()


def backend_of(folder: Path) -> str | None:
    """None unless it is a model in a library's own format."""
    return next((backend for name, backend in _BACKENDS.items() if (folder / name).is_file()), None)


def weights_folder(path: Path) -> Path | None:
    """Of a run, this is its result, or while it is unfinished its best checkpoint or its last."""
    if is_checkpoint(path) or backend_of(path):
        return path
    if (path / "adapter_config.json").is_file() or (path / "image.onnx").is_file():
        raise ConfigError(f"{path} is a peft or ONNX export, which cannot be trained. Name its run.")
    if not (path / "run.json").is_file():
        return None
    if result := result_of(path):
        return result
    if not (checkpoints := sorted(filter(is_checkpoint, path.glob("checkpoints/step-*")))):
        raise ConfigError(f"{path} has no checkpoint yet. Continue it with `clipft resume ckpt={path}`.")
    best = path / f"checkpoints/step-{read_json(path / 'run.json').get('best_step', 0):08d}"
    return best if best in checkpoints else checkpoints[-1]


def result_of(run: Path) -> Path | None:
    """The `model/` of a run that has ended."""
    has_ended = read_json(run / "summary.json").get("status") in ("finished", "stopped_early")
    return run / "model" if has_ended and backend_of(run / "model") else None


def run_around(weights: Path) -> Path | None:
    run = weights.parent.parent if is_checkpoint(weights) else weights.parent
    return (
        run if (is_checkpoint(weights) or weights.name == "model") and (run / "run.json").is_file() else None
    )


def model_in(folder: Path) -> tuple[str, str]:
    """The `model.backend` and the `model.name` of these weights."""
    if is_checkpoint(folder):
        model = read_json(folder / "state.json").get("config", {}).get("model", {})
        return model.get("backend"), model.get("name")
    backend, run = backend_of(folder) or "", run_around(folder)
    if run and (name := read_json(run / "summary.json").get("model")):  # which also tells the licence
        return backend, name
    if backend == "custom":
        return backend, read_json(folder / "custom_model.json").get("factory", "")
    return backend, f"local-dir:{folder}" if backend == "open_clip" else str(folder)
