"""Find likely wrong labels or captions, copies, leaks between the splits, and pictures that do not belong.

    clipft audit model=siglip-b-16 data=folder data.train=photos/train data.val=photos/val out=audit

On the page index.html you accept, change or drop, and save the corrections for any run. issues.csv has the
same rows for a spreadsheet. Your own files are never changed.
"""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clipft.commands.call import CKPT_HELP, Call
from clipft.config.schema import REQUIRED, key
from clipft.errors import ConfigError
from clipft.reporting import console
from clipft.util import files
from clipft.util.locations import is_command

if TYPE_CHECKING:
    from clipft.config.compose import Overrides

JSON = True


@dataclass(frozen=True)
class Arguments:
    out: str = key(REQUIRED, "A new or empty folder.")
    ckpt: str | None = key(None, CKPT_HELP)


def run(call: Call) -> None:
    rows = audit(call.arguments(Arguments), call.overrides())
    if call.json:
        call.emit(rows)


def audit(arguments: Arguments, overrides: "Overrides") -> list[dict[str, Any]]:
    """Returns the rows of issues.csv."""
    from clipft.auditing.issues import KINDS, Audit
    from clipft.auditing.review_page import as_trained, fit_command
    from clipft.config.checks import finalize
    from clipft.data.datasets import joined, open_sources
    from clipft.data.sources.catalog import Catalog
    from clipft.data.stream.census import refuse_idle_keys, show_reading
    from clipft.data.stream.pixel_range import with_pixel_range
    from clipft.inference.open_model import open_model

    model = open_model(arguments.ckpt, overrides)
    config, out = model.config, Path(arguments.out).expanduser().resolve()
    if overrides.touched.get("data.train"):  # a run's own `data` keys describe other data
        config = replace(config, data=finalize(overrides.compose()).data)
    elif any(map(is_command, config.data.train + config.data.val)):
        raise ConfigError("A saved config cannot start a shell command. Type data.train=… again.")
    files.refuse_unless_empty(out)
    if any(out.is_relative_to(Path(place).resolve()) for place in config.data.train + config.data.val):
        raise ConfigError(
            f"{out} is inside the data, where issues.csv would be read as labels. Name another."
        )

    sources, val_sources = open_sources(config.data, config.cache, Catalog())
    train, val = joined(sources, config.data), joined(val_sources, config.data) if val_sources else None
    datasets = [train, val] if val else [train]
    refuse_idle_keys(config.data, *datasets)
    if not model.export:
        config = with_pixel_range(config, train, val, model.stored.source.pixel_range)
    show_reading({"Training data": train, "Validation data": val}, None, config.model.pixel_range)
    with replace(model, config=config).features(scored=sum(each.size or 0 for each in datasets)) as store:
        found = Audit(config, store, datasets)
        issues = found.issues()
    fit = fit_command(replace(as_trained(model, overrides), data=config.data), "data.corrections")
    found.write(issues, out, sources[0].corrections, fit)
    counts = Counter(issue.kind for issue in issues if issue.is_likely)
    rows = [(title, f"{counts[kind]:,}") for kind, title in KINDS.items()]
    rows += [("Less likely, and folded away", f"{len(issues) - counts.total():,}")]
    console.table(f"Audit of {console.counted(len(found.samples), 'picture')}", ["", "found"], rows)
    console.say(
        f"Review them on {out / 'index.html'}. It saves your corrections, and shows how to train with them."
    )
    return [issue.row() for issue in issues]
