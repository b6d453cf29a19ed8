"""`data.corrections`: an edited `issues.csv`, applied as the data is read. The user's files never change."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from clipft.config.schema import DataConfig
from clipft.data.layouts.table_file import detect_file
from clipft.data.readers.cells import normalized_name, texts_in
from clipft.data.readers.labels import class_of
from clipft.data.readers.paths import digest_of_file
from clipft.data.readers.rows import read_rows
from clipft.data.sample import Sample
from clipft.data.splits import kind_of
from clipft.data.storage.part import Derived, Part, Selection, Source
from clipft.errors import DataError, did_you_mean
from clipft.reporting.console import escape
from clipft.util.hashing import digest_of

_GUARDED = re.compile(r"""'(?='*[=+\-@])(.*)|="(.*)\"""", re.DOTALL)  # to keep it text in a spreadsheet


class _Correction(NamedTuple):
    where: str
    image: str
    action: str
    label: str  # the label or caption that `relabel` replaces
    suggestion: str


class _Place(NamedTuple):
    part: Part
    row: int
    sample: Sample


def apply_corrections(sources: Sequence[Source], data: DataConfig, is_whole: bool = True) -> None:
    """Unless the sources are all of the run's data, a correction may be about a picture in the rest."""
    if not data.corrections:
        return
    rows = list(read_corrections(data.corrections))
    corrections, root = [row for row in rows if row.action], _root([row.image for row in rows if row.image])
    places, own = _places(sources, corrections), defaultdict(list)
    for correction in corrections:
        matches = _matching(correction, root, places[_file_name(correction.image)])
        if not matches and (is_whole or not (data.train or os.path.exists(correction.image))):
            raise DataError(
                f"{correction.where}: {correction.image} is not in the data. Mend its name, or empty its "
                "action."
            )
        for place in matches:
            own[place.part, place.row].append((place.sample, correction))

    classes = {_folded(label): label for source in sources for label in source.classes}
    edits: dict[Part, dict[int, Sample | None]] = defaultdict(dict)
    for (part, row), pairs in own.items():
        edits[part][row] = _corrected(pairs[0][0], [pair[1] for pair in pairs], classes, is_whole)
    for source in sources:
        samples = [sample for part in source.parts for sample in edits[part].values()]
        counts = f"{samples.count(None):,} dropped, {len(samples) - samples.count(None):,} relabelled"
        source.findings.state(f"corrections: {counts}", "data.corrections")
        source.parts = [_edited(part, edits[part]) if edits[part] else part for part in source.parts]
        if samples and source.classes and not any(part.remote for part in source.parts):
            labels = (part.sample(row).labels for part in source.parts for row in range(part.count or 0))
            source.classes = list(dict.fromkeys(label for each in labels for label in each))


def read_corrections(path: str) -> Iterator[_Correction]:
    if not os.path.isfile(path):
        raise DataError(f"data.corrections: {path} is not a file. Name the edited issues.csv.")
    for row in read_rows(detect_file(path, DataConfig(), [])):
        where, cells = f"{path}, {row.place}", {normalized_name(name): row.cells[name] for name in row.cells}
        if row.problem or not {"image", "action"} <= cells.keys():
            raise DataError(f"{where}: {row.problem or 'corrections need the columns image and action'}.")
        image = _spelt(_unguarded(str(cells["image"] or "").strip()))
        action, label, suggestion = (
            _unguarded("".join(texts_in(cells.get(name)))) for name in ("action", "label", "suggestion")
        )
        if (action := action.lower()) not in ("", "drop", "relabel"):
            raise DataError(f"{where}: '{action}' is not an action. Write drop or relabel, or nothing.")
        if action == "relabel" and not suggestion:
            raise DataError(f"{where}: relabel needs a suggestion. Write the right label or caption there.")
        yield _Correction(where, image, action, label, suggestion)


def _unguarded(cell: str) -> str:
    return (match[1] or match[2] or "") if (match := _GUARDED.fullmatch(cell)) else cell


def _spelt(name: str) -> str:
    return unicodedata.normalize("NFC", escape(name)).replace("\\", "/")


def _folded(text: str) -> str:
    return class_of(_spelt(text))


def _file_name(name: str) -> str:
    return name.rpartition("/")[2].casefold()


def _root(names: list[str]) -> str:
    """The folder that held the data, which may since have moved. It ends above a split's folder."""
    folders = os.path.commonprefix([name.split("/")[:-1] for name in names])  # noqa: RUF071 (whole names)
    end = max((number for number, name in enumerate(folders) if kind_of(name)), default=len(folders))
    return "".join(f"{name}/" for name in folders[:end])


def _places(sources: Sequence[Source], corrections: Sequence[_Correction]) -> dict[str, list[_Place]]:
    """By file name. A remote shard is downloaded only if a correction names it."""
    places: dict[str, list[_Place]] = {_file_name(each.image): [] for each in corrections}
    for part in (part for source in sources for part in source.parts):
        if not part.remote or any(_file_name(part.source) in each.image.casefold() for each in corrections):
            opened = part.open_now() if part.remote else part
            for row in range(opened.count or 0):
                sample = opened.sample(row)
                places.get(_file_name(_spelt(sample.name)), []).append(_Place(part, row, sample))
    return places


def _matching(correction: _Correction, root: str, places: Sequence[_Place]) -> list[_Place]:
    name, tail = correction.image, f"/{correction.image.removeprefix(root)}".casefold()
    matches = [place for place in places if _spelt(place.sample.name) in (name, os.path.abspath(name))]
    if not matches:
        matches = [place for place in places if f"/{_spelt(place.sample.name)}".casefold().endswith(tail)]
        if os.path.isfile(name):  # so the data can only be a copy, and must have the same bytes
            matches = [place for place in matches if place.sample.digest == digest_of_file(name)[0]]
    if len(pictures := sorted({(place.sample.name, place.sample.digest) for place in matches})) > 1:
        raise DataError(
            f"{correction.where}: {name} could be {pictures[0][0]} or {pictures[1][0]}. Write its whole path."
        )
    return matches


def _corrected(
    sample: Sample, corrections: Sequence[_Correction], classes: Mapping[str, str], is_whole: bool
) -> Sample | None:
    """None if it is dropped."""

    def spelt(text: str) -> str:
        return classes.get(_folded(text), text) if sample.labels else text

    texts, changes = sample.labels or sample.captions, dict[str, str]()
    for each in corrections:
        old, new = spelt(each.label) or next(iter(texts), ""), spelt(each.suggestion)
        old = next((text for text in texts if _folded(text) == _folded(old)), old)
        clash = f"{each.where}: an earlier row does something else to {each.image}. Empty one action."
        if each.action != corrections[0].action:
            raise DataError(clash)
        if each.action == "drop":
            continue
        if changes.setdefault(old, new) != new:
            raise DataError(clash)
        if old not in texts and new not in texts:
            raise DataError(
                f"{each.where}: the data does not call {each.image} '{each.label}'. Leave the column label "
                "as it was, and write the right one under suggestion."
            )
        if sample.labels and is_whole and _folded(new) not in classes:
            raise DataError(f"{each.where}: '{new}' is not a class.{did_you_mean(new, classes.values())}")
    if not changes:
        return None
    texts = list(dict.fromkeys(changes.get(text, text) for text in texts))
    if not sample.labels:
        return replace(sample, captions=tuple(texts))
    return replace(sample, label=texts[0], extras={**sample.extras, "labels": texts})


def _edited(part: Part, edits: Mapping[int, Sample | None]) -> Part:
    """Its identity holds what changed, so a run with other corrections has another fingerprint."""
    new = {(sample.key, sample.digest): sample for _, sample in sorted(edits.items()) if sample}

    def change(sample: Sample) -> Sample:
        edited = new.get((sample.key, sample.digest))
        return replace(edited, picture=sample.picture) if edited else sample

    digests = (part.open_now() if part.remote else part).picture_digests()
    dropped = [row for row, sample in edits.items() if not sample]
    texts = [(sample.key, sample.labels, sample.captions) for sample in new.values()]
    changed = Derived(part, change, digest_of(part.identity, texts))
    return Selection(changed, digests, np.setdiff1d(np.arange(len(digests)), dropped))
