"""Report what the data holds and what is wrong with it, and draw a contact sheet.

    clipft inspect data=table data.train=captions.csv data.val_fraction=0.1

It takes the overrides of `train`. The model decides the input size and the tokenizer.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clipft.commands.call import Call
from clipft.config.schema import key
from clipft.errors import ConfigError
from clipft.reporting import console

JSON = True
_SHOWN_SKIPS = 20


@dataclass(frozen=True)
class Arguments:
    sheet: str | None = key("contact-sheet.html", "The contact sheet's file; `null` writes none.")
    limit: int | None = key(None, "Read only the first so many samples of each set.", at_least=1)


def run(call: Call) -> None:
    from clipft.data.datasets import open_datasets
    from clipft.data.order.dataset import Collection
    from clipft.data.reading import refuse_idle_keys, show_reading
    from clipft.data.tools.inspection import MAX_EXAMPLES, Inspection, contact_sheet, keys_at
    from clipft.data.tools.scan import scan_workers
    from clipft.models.build import stored_model

    arguments, config = call.arguments(Arguments), call.config()
    if arguments.sheet and not arguments.sheet.lower().endswith((".html", ".htm")):
        raise ConfigError(f"sheet={arguments.sheet} is not the name of a web page. End it in .html.")
    if arguments.sheet and _is_another_page(Path(arguments.sheet).expanduser()):
        raise ConfigError(
            f"{arguments.sheet} exists, and is no contact sheet. Name another file with sheet=."
        )
    datasets = open_datasets(config.data, config.cache, config.seed)
    refuse_idle_keys(config.data, datasets.train, datasets.val)
    preprocessing = stored_model(config, None).source.preprocessing
    reading = show_reading({"Training data": datasets.train, "Validation data": datasets.val}, preprocessing)
    val, overlap = datasets.val, {"count": 0, "examples": []} if datasets.val else None
    if shared := datasets.validation.shared:  # these are not scored, but they are part of the data
        overlap = {
            "count": datasets.validation.shared_pictures,
            "examples": keys_at(shared, range(MAX_EXAMPLES)),
        }
        val = Collection([*(val.parts if val else ()), *shared.parts], shared.labeller)
        val.notes, val.skipped = (datasets.val or shared).notes, (datasets.val or shared).skipped
    sets = {"train": datasets.train} | ({"val": val} if val else {})
    inspections = {name: Inspection(dataset, preprocessing) for name, dataset in sets.items()}
    for name, inspection in inspections.items():
        inspection.read(f"Reading {name}", scan_workers(config.data), arguments.limit)
    reports = {name: inspection.report() for name, inspection in inspections.items()}
    sheet = None
    if arguments.sheet:
        views = {
            name: (dataset, name == "train" and bool(config.data.augment)) for name, dataset in sets.items()
        }
        sheet = _write(arguments.sheet, contact_sheet(views, preprocessing, config.seed))
    if call.json:
        call.emit({"val": None} | reports | {"overlap": overlap, "sheet": sheet, "reading": reading})
        return
    columns = [dict(_rows(report)) for report in reports.values()]
    console.table("Data", ["", *reports], ([row, *(column[row] for column in columns)] for row in columns[0]))
    for name, report in reports.items():
        _say_findings(name, report, config.data.max_skipped)
    if overlap and overlap["count"]:
        console.warn(f"Left out of the scores, since a copy or their group is in train: {_named(overlap)}.")
    elif overlap:
        console.say("No validation picture was found to have a copy in train.")
    if sheet:
        console.say(f"The contact sheet is {sheet}.")


def _is_another_page(path: Path) -> bool:
    start = path.read_bytes()[:500] if path.is_file() else b""
    return bool(start) and b"<title>Contact sheet</title>" not in start


def _write(name: str, page: str) -> str:
    path = Path(name).expanduser().absolute()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Name another file with sheet=.") from error
    return str(path)


def _rows(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    def spread(values: dict[str, int] | None) -> str:
        return " / ".join(f"{value:,}" for value in values.values()) if values else "-"

    images, captions, sizes = report["images"], report["captions"], report["labels"].values()
    yield "samples", f"{report['samples']:,}"
    yield "bad samples", f"{report['bad']['count']:,}"
    yield "repeated image files", f"{report['duplicates']['count']:,}"
    yield "formats", ", ".join(f"{name} {count:,}" for name, count in images["formats"].items())
    yield "width (min / median / max)", spread(images["width"])
    yield "height", spread(images["height"])
    yield "smaller than the model's input", f"{images['smaller_than_input']:,}"
    yield "captions", f"{captions['count']:,} ({captions['distinct']:,} distinct)"
    yield "tokens", spread(captions["tokens"])
    yield f"cut at {captions['context_length']} tokens", f"{captions['cut']:,}"
    yield "classes", f"{len(sizes):,}, of {min(sizes):,} to {max(sizes):,} images" if sizes else "-"


def _say_findings(name: str, report: dict[str, Any], max_skipped: float) -> None:
    if report["duplicates"]["count"]:
        console.say(f"Images in {name} that repeat an earlier one: {_named(report['duplicates'])}.")
    if examples := report["captions"]["cut_examples"]:
        cut = {"count": report["captions"]["cut"], "examples": examples}
        console.say(f"Captions in {name} that are cut: {_named(cut)}.")
    if bad := report["bad"]["samples"]:
        rows = ((skip["key"], Path(skip["source"]).name, skip["reason"]) for skip in bad[:_SHOWN_SKIPS])
        more = f" (the first {_SHOWN_SKIPS}; --json lists more)" if len(bad) > _SHOWN_SKIPS else ""
        console.table(f"Bad samples in {name}{more}", ["key", "source", "reason"], rows)
    if name == "train" and report["bad"]["count"] > max_skipped * report["samples"]:
        console.warn(
            f"More samples are bad than data.max_skipped={max_skipped:g} allows, so training would stop."
        )


def _named(finding: dict[str, Any]) -> str:
    return f"{finding['count']:,}, like {', '.join(finding['examples'][:3])}"
