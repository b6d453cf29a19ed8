"""The model card. People publish it, so it must not contain local paths."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath

import yaml

from clipft.checkpoint.format import RunState
from clipft.data.stream.pixel_range import describe_range
from clipft.exporting.exported_model import ExportedModel
from clipft.reporting.score_table import score_rows
from clipft.version import __version__


def model_card(exported: ExportedModel, format: str, usage: str, findings: str) -> str:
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
