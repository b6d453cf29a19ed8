"""Write a format, reload it in its own library, and keep it only if it computes the same."""

import importlib
import math
from collections.abc import Callable
from pathlib import Path

import torch

from clipft.errors import ClipftError, ConfigError
from clipft.exporting.card import model_card
from clipft.exporting.exported_model import (
    ConversionError,
    ExportedModel,
    Outputs,
    lowest_cosine,
    reference_outputs,
)
from clipft.reporting.console import without_logged_warnings
from clipft.util import allocator, files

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
        (folder / "README.md").write_text(model_card(exported, format, usage, findings), encoding="utf-8")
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
