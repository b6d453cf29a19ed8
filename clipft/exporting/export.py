"""Write a format with its model card, and keep it only if its own library computes the same from it."""

import importlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePath

import torch
import yaml

from clipft.checkpoint.format import RunState
from clipft.data.stream.pixel_range import describe_range
from clipft.errors import ClipftError, ConfigError
from clipft.exporting.exported_model import (
    ConversionError,
    ExportedModel,
    Outputs,
    lowest_cosine,
    reference_outputs,
)
from clipft.reporting.console import without_logged_warnings
from clipft.reporting.score_table import score_rows
from clipft.util import allocator, files
from clipft.version import __version__

MIN_COSINE = 0.9999


def write_export(
    exported: ExportedModel, format: str, out: Path, *, check: bool, finish: Callable[[Path], str]
) -> str:
    """Returns what the check and `finish` have to say. Only one copy of the weights is held at a time."""
    writer = importlib.import_module(f"clipft.exporting.{format.replace('-', '_')}_format")
    verdict = "It was not reloaded to check it."
    # The libraries log harmless warnings here. The comparison shows whether the export is right.
    with files.output_folder(out) as folder, torch.no_grad(), without_logged_warnings():
        # Normally write first, so that an unsupported model is refused before it is loaded.
        ours = reference_outputs(exported) if getattr(writer, "LEAKS_WEIGHTS", False) else None
        try:
            writer.write(exported, folder)
        except ConversionError as reason:
            raise _refusal(exported, format, reason) from None
        exported.source.write_marks(folder, exported.stored.is_tuned)
        allocator.release_memory()
        if check:
            ours = ours or reference_outputs(exported)
            cosine = _compare(ours, writer.reload(exported, folder), exported.towers, format)
            verdict = f"Reloaded, its embeddings match, the worst at a cosine of {cosine:.6f}."
            allocator.release_memory()
        with torch.enable_grad():  # a calibration is fitted
            findings = f"{verdict} {finish(folder)}".strip()
        usage = writer.usage(exported, folder) if hasattr(writer, "usage") else writer.USAGE
        (folder / "README.md").write_text(_model_card(exported, format, usage, findings), encoding="utf-8")
    return findings


def _refusal(exported: ExportedModel, format: str, reason: ConversionError) -> ConfigError:
    fix = "Leave out format=" if exported.backend == "custom" else f"Use format={exported.backend}"
    if format != "onnx" and not exported.source.preprocessing.image.patches:
        fix += ", or use format=onnx"
    return ConfigError(
        f"{exported.source.config.name} ({exported.backend}) cannot be written as {format}: {reason}.\n{fix}."
    )


def _compare(ours: Outputs, theirs: Outputs, towers: tuple[str, ...], format: str) -> float:
    cosines = {side: lowest_cosine(getattr(ours, side), getattr(theirs, side)) for side in towers}
    faults = [
        f"its {side} embeddings match at a cosine of {cosine:.6f}, below {MIN_COSINE}"
        for side, cosine in cosines.items()
        if not cosine >= MIN_COSINE
    ]
    pairs = zip(ours.scale_and_bias, theirs.scale_and_bias, strict=True)
    if not all(math.isclose(*pair, rel_tol=1e-5) for pair in pairs):
        faults.append(f"its logit scale and bias are {theirs.scale_and_bias}, not {ours.scale_and_bias}")
    if faults:
        raise ClipftError(
            f"Reloaded as {format}, this is another model: {'; '.join(faults)}.\n"
            "Nothing was written. Try the base model's own format, by leaving out format=."
        )
    return min(cosines.values())


def _model_card(exported: ExportedModel, format: str, usage: str, findings: str) -> str:
    """People publish it, so it must not contain local paths."""
    config, licence = exported.source.config, exported.source.licence
    name = (config.name or "").removeprefix("hf-hub:").removeprefix("local-dir:")
    base = PurePath(name).name if PurePath(name).is_absolute() else name
    header = {
        "library_name": format,
        "base_model": base if "/" in base and config.backend != "custom" else None,
        "license": licence,
        "pipeline_tag": f"{'zero-shot-' * ('text' in exported.towers)}image-classification",
        "tags": ["clip", "clipft"],
    }
    weights = "fine-tuned" if exported.source.earlier else PurePath(config.pretrained or "random").name
    parts = [
        f"---\n{yaml.safe_dump({key: value for key, value in header.items() if value}, sort_keys=False)}---",
        f"# {base}{', fine-tuned' if exported.state else ''}",
        f"Base model: `{base}`, with {weights} weights. "
        f"Its licence{f', {licence},' if licence else ''} applies.",
        f"Written by clipft {__version__} as {format}. {findings}",
        f"## Use\n\n```python\n{usage.strip()}\n```",
    ]
    if (ends := exported.source.pixel_range) not in (None, "full"):
        parts.append(f"{describe_range(ends)}. Other libraries clip them, so scale them to 8 bits first.")
    if exported.state:
        parts += _training(exported.state, exported.alpha)
    return "\n\n".join(parts) + "\n"


def _training(state: RunState, alpha: float) -> Iterator[str]:
    config = state.config
    settings = {
        "steps": f"{state.step} of {state.total_steps}",
        "samples": state.seen - state.skipped,
        "train.batch_size": config["train"]["batch_size"],
        "precision": state.precision,
        "seed": config["seed"],
        "data.template": config["data"]["template"],
        **{
            f"{group}.{key}": value
            for group in ("tune", "optim", "loss")
            for key, value in config[group].items()
        },
        "alpha": alpha,
    }
    if config["tune"]["mode"] != "lora":
        del settings["tune.rank"]
    rows = [(key, value) for key, value in settings.items() if value not in (None, [], ())]
    yield "## Settings\n\n" + _table(("setting", "value"), rows)
    scores = {line["step"]: line["eval"] for line in state.evaluations}
    columns = {
        title: scores[step] for title, step in (("base", 0), ("fine-tune", state.step)) if step in scores
    }
    notes = ["On the run's validation data, with 95% intervals." if columns else ""]
    if "fine-tune" not in columns:
        notes.append("This checkpoint was not scored.")
    elif alpha != 1:
        notes.append(f"These weights blend the two, with alpha={alpha:g}; the blend itself was not scored.")
    yield "## Scores\n\n" + " ".join(notes).strip()
    if columns:
        yield _table(("score", *columns), score_rows(*columns.values()))


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(
        "| " + " | ".join(str(cell).replace("|", "\\|") for cell in row) + " |"
        for row in (header, ["---"] * len(header), *rows)
    )
