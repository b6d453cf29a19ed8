"""Report what the data holds and what is wrong with it, and draw a contact sheet.

    clipft inspect data=table data.train=captions.csv data.val_fraction=0.1

It takes the overrides of `train`. The model decides the input size and the tokenizer.
"""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clipft.commands.call import Call
from clipft.config.schema import key
from clipft.errors import ConfigError
from clipft.reporting import console

if TYPE_CHECKING:
    from clipft.data.datasets import Datasets

JSON = True
_SHOWN_SKIPS, _SHOWN_CLASSES, _SHOWN_PAIRS = 20, 100, 5


@dataclass(frozen=True)
class Arguments:
    sheet: str | None = key("contact-sheet.html", "The contact sheet's file; `null` writes none.")
    limit: int | None = key(None, "Read only the first so many samples of each set.", at_least=1)


def run(call: Call) -> None:
    from clipft.data.datasets import open_datasets
    from clipft.data.inspection import contact_sheet, inspect, whole_sets
    from clipft.data.stream.census import refuse_idle_keys, show_reading
    from clipft.data.stream.loader import scan_workers
    from clipft.data.stream.pixel_range import with_pixel_range
    from clipft.models.build import stored_model

    arguments, config = call.arguments(Arguments), call.config()
    if arguments.sheet:
        _refuse_unfit(arguments.sheet)
    datasets = open_datasets(config.data, config.cache, config.seed)
    refuse_idle_keys(config.data, datasets.train, datasets.val)
    preprocessing = stored_model(config, None).source.preprocessing
    config = with_pixel_range(config, datasets.train, datasets.val, preprocessing.image.pixel_range)
    image = replace(preprocessing.image, pixel_range=config.model.pixel_range)
    preprocessing = replace(preprocessing, image=image)
    titled = {"Training data": datasets.train, "Validation data": datasets.val}
    reading = show_reading(titled, preprocessing, image.pixel_range)
    sets, leaks, reports, sheet = whole_sets(datasets), _leaks(datasets), {}, None
    for name, dataset in sets.items():
        workers = scan_workers(config.data.workers)
        reports[name] = inspect(dataset, preprocessing, f"Reading {name}", workers, arguments.limit)
    if arguments.sheet:
        augment = config.data.augment or False
        views = {name: (dataset, name == "train" and augment) for name, dataset in sets.items()}
        sheet = _write(arguments.sheet, contact_sheet(views, preprocessing, config.seed))
    if call.json:
        call.emit({"val": None} | reports | leaks | {"sheet": sheet, "reading": reading})
        return
    columns = [dict(_rows(report)) for report in reports.values()]
    console.table("Data", ["", *reports], ([row, *(column[row] for column in columns)] for row in columns[0]))
    _say_classes(reports)
    for name, report in reports.items():
        _say_findings(name, report, config.data.max_skipped)
    _say_leaks(**leaks)
    if sheet:
        console.say(f"The contact sheet is {sheet}.")


def _leaks(datasets: "Datasets") -> dict[str, Any]:
    from clipft.data.inspection import leaks

    validation = datasets.validation
    found = leaks(validation, datasets.train) if validation.shared else []
    overlap = {"count": validation.shared_pictures, "examples": [each.key for each, _ in found]}
    return {
        "overlap": overlap if datasets.val or validation.shared else None,
        "leaks": [[{"image": each.name}, {"image": twin}] for each, twin in found],
    }


def _refuse_unfit(sheet: str) -> None:
    if not sheet.lower().endswith((".html", ".htm")):
        raise ConfigError(f"sheet={sheet} is not the name of a web page. End it in .html.")
    path = Path(sheet).expanduser()
    start = path.read_bytes()[:500] if path.is_file() else b""
    if start and b"<title>Contact sheet" not in start:
        raise ConfigError(f"{sheet} exists, and is no contact sheet. Name another file with sheet=.")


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


def _say_classes(reports: dict[str, dict[str, Any]]) -> None:
    counts = [report["labels"] for report in reports.values()]
    names = sorted(set().union(*counts), key=lambda name: (counts[0].get(name, 0), name))
    if names:
        more = f" (the smallest {_SHOWN_CLASSES}; --json lists all)" if len(names) > _SHOWN_CLASSES else ""
        rows = ([name, *(f"{each.get(name, 0):,}" for each in counts)] for name in names[:_SHOWN_CLASSES])
        console.table(f"Images of each class{more}", ["class", *reports], rows)


def _say_findings(name: str, report: dict[str, Any], max_skipped: float) -> None:
    clashes = report["clashes"]
    if repeats := report["duplicates"]["count"] - clashes["count"]:
        same = [pair for pair in report["twins"] if pair not in clashes["examples"]]
        console.say(
            f"In {name}, an earlier file is repeated by {console.counted(repeats, 'image')}:{_pairs(same)}"
        )
    if clashes["count"]:
        console.warn(
            f"In {name}, the same file has another class for {console.counted(clashes['count'], 'image')}. "
            f"Remove the wrong one, or use `clipft audit`:{_pairs(clashes['examples'])}"
        )
    if examples := report["captions"]["cut_examples"]:
        console.say(
            f"Captions in {name} that are cut: {report['captions']['cut']:,}, like {', '.join(examples[:3])}."
        )
    if bad := report["bad"]["samples"]:
        rows = ((skip["name"] or skip["source"], skip["reason"]) for skip in bad[:_SHOWN_SKIPS])
        more = f" (the first {_SHOWN_SKIPS}; --json lists more)" if len(bad) > _SHOWN_SKIPS else ""
        console.table(f"Bad samples in {name}{more}", ["sample", "reason"], rows)
    if name == "train" and report["bad"]["count"] > max_skipped * report["samples"]:
        console.warn(
            f"More samples are bad than data.max_skipped={max_skipped:g} allows, so training would stop."
        )


def _say_leaks(overlap: dict[str, Any] | None, leaks: list[list[dict[str, Any]]]) -> None:
    if overlap and overlap["count"]:
        count = console.counted(overlap["count"], "validation picture")
        console.warn(f"The scores leave out {count} with a copy or a group in train:{_pairs(leaks)}")
    elif overlap:
        console.say("No validation picture was found to have a copy in train.")


def _pairs(pairs: list[list[dict[str, Any]]]) -> str:
    def named(each: dict[str, Any]) -> str:
        return shlex.quote(each["image"]) + (f" ({', '.join(each['labels'])})" if each.get("labels") else "")

    return "".join(f"\n  {named(one)} and {named(other)}" for one, other in pairs[:_SHOWN_PAIRS])
