"""`data.corrections`: an edited `issues.csv`, applied as the data is read. The user's files never change."""

import csv
import itertools
import os
import re
import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from clipft.checkpoint.run_folder import CORRECTIONS
from clipft.config.schema import DataConfig
from clipft.data.sample import Sample
from clipft.data.sources.cells import is_url, normalized_name, texts_in
from clipft.data.sources.labels import class_of
from clipft.data.sources.paths import digest_of_file
from clipft.data.sources.storage import archives
from clipft.data.sources.storage.index import Derived, Part, Selection, Source
from clipft.data.sources.tables.detect import detect_file
from clipft.data.sources.tables.rows import read_rows
from clipft.errors import DataError, did_you_mean
from clipft.reporting.console import escape
from clipft.util.hashing import digest_of

COLUMNS = ("image", "kind", "score", "label", "suggestion", "other", "action", "digest")
NEW_CLASS = "new class"  # the `kind` of a row whose suggestion is no slip, though the data lacks it
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_GUARDED = re.compile(r"""'(?='*[=+\-@])(.*)|="(.*)\"""", re.DOTALL)  # to keep it text in a spreadsheet
_DIGEST = re.compile(r"xxh3-([0-9a-f]{16})-(\d+)-[0-9a-f]{4}")  # see `digest_cell`


class Correction(NamedTuple):
    file: str
    place: str
    image: str
    action: str
    label: str  # the label or caption that `relabel` replaces
    suggestion: str
    digest: int  # 0 in a row that was added by hand, or that an earlier release wrote
    depth: int  # how many last steps of the name tell the picture from files with the same bytes
    kind: str

    @property
    def where(self) -> str:
        return f"{self.file}, {self.place}"

    def row(self) -> dict[str, str]:
        cells = {name: getattr(self, name) for name in ("image", "kind", "label", "suggestion", "action")}
        return cells | {"digest": digest_cell(self.digest, self.depth, self.image)}


def digest_cell(digest: int, depth: int, image: str) -> str:
    """The hash of the name voids it in a row that was copied or edited to mean another picture."""
    return f"xxh3-{digest:016x}-{depth}-{digest_of(image)[:4]}"


def write_rows(path: Path, rows: Iterable[Mapping[str, object]]) -> None:
    with open(path, "w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS)
        writer.writeheader()
        for row in rows:
            writer.writerow(
                {name: as_text(cell) if isinstance(cell, str) else cell for name, cell in row.items()}
            )


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula. An apostrophe keeps it text."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def read_corrections(path: str) -> Iterator[Correction]:
    if not os.path.isfile(path):
        raise DataError(
            f"data.corrections: {path} is not a file. Name the edited issues.csv, or null for none."
        )
    for row in read_rows(detect_file(path, DataConfig(), [])):
        where, cells = f"{path}, {row.place}", {normalized_name(name): row.cells[name] for name in row.cells}
        if row.problem or not {"image", "action"} <= cells.keys():
            raise DataError(f"{where}: {row.problem or 'corrections need the columns image and action'}.")
        image = spelt_name(_unguarded(str(cells["image"] or "").strip()))
        action, label, suggestion, digest, kind = (
            _unguarded("".join(texts_in(cells.get(name))))
            for name in ("action", "label", "suggestion", "digest", "kind")
        )
        if (action := action.lower()) not in ("", "drop", "relabel"):
            raise DataError(f"{where}: '{action}' is not an action. Write drop or relabel, or nothing.")
        if action == "relabel" and not suggestion:
            raise DataError(f"{where}: relabel needs a suggestion. Write the right label or caption there.")
        if not (found := _DIGEST.fullmatch(digest)) and digest:
            raise DataError(f"{where}: '{digest}' is not a digest. Leave that column as it was, or empty it.")
        content = (int(found[1], 16), int(found[2])) if found else (0, 0)
        content = content if digest == digest_cell(*content, image) else (0, 0)
        yield Correction(path, row.place, image, action, label, suggestion, *content, kind.lower())


def _unguarded(cell: str) -> str:
    return (match[1] or match[2] or "") if (match := _GUARDED.fullmatch(cell)) else cell


def spelt_name(name: str) -> str:
    return unicodedata.normalize("NFC", escape(name)).replace("\\", "/")


class _Place(NamedTuple):
    part: Part
    row: int
    sample: Sample


def identify(samples: Iterable[Sample]) -> dict[tuple[int, str], str]:
    """Each one's cell under `digest`, by its digest and its name."""
    pictures = sorted(
        {(each.digest, each.name) for each in samples}, key=lambda each: (each[0], _steps(each[1]))
    )
    depths = dict.fromkeys(pictures, 0)
    for one, other in itertools.pairwise(pictures):
        depths[other] = _shared_steps(one[1], other[1]) + 1 if one[0] == other[0] else 0
        depths[one] = max(depths[one], depths[other])
    return {
        each: digest_cell(each[0], depth, spelt_name(each[1])) for each, depth in depths.items() if each[0]
    }


def apply_corrections(sources: Sequence[Source], data: DataConfig, is_whole: bool = True) -> None:
    """Unless the sources are all of the run's data, a correction may be about a picture in the rest."""
    if not data.corrections:
        return
    corrections = [row for path in data.corrections for row in read_corrections(path) if row.action]
    (by_name, by_digest), own, absent = _places(sources, corrections), defaultdict(list), []
    is_alone = is_whole and sum(len(source.parts) for source in sources) == 1
    for each in corrections:
        namesakes = by_name[_file_name(each.image)]
        if each.digest:  # a placeholder may have thousands of twins, so its namesakes go first
            near = [
                place for place in namesakes if place.sample.digest == each.digest and not is_url(each.image)
            ]
            matches = _with_digest(each, near or by_digest[each.digest])
            absent += [] if matches else [each]
        else:
            matches = _with_name(each, namesakes, is_alone)
            if not matches and (is_whole or not (data.train or os.path.exists(each.image))):
                raise DataError(
                    f"{each.where}: {each.image} is not in the data. Mend its name, or empty its action."
                )
        for place in matches:
            own[place.part, place.row].append((place.sample, each))
    later = _to_pass_on(absent, by_name, len(own), is_whole)

    classes = {_folded(label): label for source in sources for label in source.classes}
    made = {_folded(each.suggestion): each.suggestion for each in corrections if each.kind == NEW_CLASS}
    edits: dict[Part, dict[int, Sample | None]] = defaultdict(dict)
    rows = [each.row() for each in later]
    cells = identify(place.sample for twins in by_digest.values() for place in twins)
    for (part, row), pairs in own.items():
        sample = pairs[0][0]
        changes = _changes(sample, [pair[1] for pair in pairs], made | classes, is_whole)
        edits[part][row] = _relabelled(sample, changes) if changes else None
        known = {"image": spelt_name(sample.name), "action": "relabel" if changes else "drop"}
        known["digest"] = cells.get((sample.digest, sample.name), "")
        rows += [
            known | {"label": old, "suggestion": new, "kind": NEW_CLASS * (_folded(new) in made)}
            for old, new in changes.items()
        ] or [known]
    for source in sources:
        samples = [sample for part in source.parts for sample in edits[part].values()]
        counts = f"{samples.count(None):,} dropped, {len(samples) - samples.count(None):,} relabelled"
        counts += f", {len(absent):,} of pictures that are not here" if absent else ""
        source.findings.state(f"corrections: {counts}", "data.corrections")
        source.corrections = rows
        source.parts = [_edited(part, edits[part]) if edits[part] else part for part in source.parts]
        if samples and source.classes and not any(part.remote for part in source.parts):
            labels = (part.sample(row).labels for part in source.parts for row in range(part.count or 0))
            source.classes = list(dict.fromkeys(label for each in labels for label in each))


def _folded(text: str) -> str:
    return class_of(spelt_name(text))


def _file_name(name: str) -> str:
    return name.rpartition("/")[2].casefold()


def _steps(name: str) -> list[str]:
    """The last first. The row that follows an address is no part of it, since rows move."""
    return spelt_name(name.partition(" (")[0] if is_url(name) else name).casefold().split("/")[::-1]


def _shared_steps(one: str, other: str) -> int:
    return len(os.path.commonprefix([_steps(one), _steps(other)]))  # noqa: RUF071 (whole names)


def _places(
    sources: Sequence[Source], corrections: Sequence[Correction]
) -> tuple[dict[str, list[_Place]], dict[int, list[_Place]]]:
    """By file name, and by digest. A remote shard is downloaded only if a correction names it."""
    by_name: dict[str, list[_Place]] = {_file_name(each.image): [] for each in corrections}
    by_digest, listed = defaultdict[int, list[_Place]](list), []
    for part in (part for source in sources for part in source.parts):
        if not part.remote or any(_file_name(part.source) in each.image.casefold() for each in corrections):
            opened, digests = part.open() if part.remote else part, array("Q")
            for row in range(opened.count or 0):
                digests.append((sample := opened.sample(row)).digest)
                by_name.get(_file_name(spelt_name(sample.name)), []).append(_Place(part, row, sample))
            listed.append((part, digests))
    wanted = {each.digest for each in corrections}
    wanted |= {place.sample.digest for places in by_name.values() for place in places}
    for part, digests in listed:
        if rows := [row for row, digest in enumerate(digests) if digest and digest in wanted]:
            opened = part.open() if part.remote else part
            for row in rows:
                by_digest[digests[row]].append(_Place(part, row, opened.sample(row)))
    return by_name, by_digest


def _with_digest(each: Correction, twins: Sequence[_Place]) -> list[_Place]:
    """Of files with the same bytes, the one that was meant. If that is gone, another never stands in."""

    def likeness(place: _Place) -> tuple[int, bool, bool]:
        sample = place.sample
        has_label = _folded(each.label) in map(_folded, sample.labels or sample.captions)
        return _shared_steps(each.image, sample.name), has_label, spelt_name(sample.name) == each.image

    depth = min(each.depth, len(_steps(each.image)))
    fitting = [place for place in twins if likeness(place)[0] >= depth]
    if len(fitting) < (1 if depth == each.depth else 2):  # only their rows told these twins apart
        return []
    name = max(fitting, key=likeness).sample.name
    return [place for place in fitting if place.sample.name == name]


def _with_name(each: Correction, namesakes: Sequence[_Place], is_alone: bool) -> list[_Place]:
    name = each.image
    matches = [place for place in namesakes if spelt_name(place.sample.name) in (name, os.path.abspath(name))]
    matches = matches or [place for place in namesakes if _is_meant_by(name, place.sample, is_alone)]
    if len(pictures := sorted({(place.sample.name, place.sample.digest) for place in matches})) > 1:
        raise DataError(
            f"{each.where}: {name} could be {pictures[0][0]} or {pictures[1][0]}. Write its whole path."
        )
    for sample in (place.sample for place in matches):
        is_a_row = " (" in name if is_url(sample.key) else not getattr(sample.picture, "name", "")
        audit = filter(Path.is_file, (Path(each.file), Path(each.file).with_name("index.html")))
        changed = os.path.getmtime(sample.source) if is_a_row and os.path.isfile(sample.source) else 0
        if changed > min(map(os.path.getmtime, audit)):
            raise DataError(
                f"{each.where}: {name} is only a place in {sample.source}, which has changed since. "
                "Audit the data again."
            )
    return matches


def _is_meant_by(name: str, sample: Sample, is_alone: bool) -> bool:
    """Whether it is a relative name of this picture, or its path from before its whole folder was moved."""
    if not re.match(r"/|\w+:", name):
        is_same = _shared_steps(name, sample.name) == len(_steps(name))
        return is_same and (not archives.is_file(name) or sample.digest == digest_of_file(name)[0])
    folder = os.path.commonprefix([sample.source.split("/"), sample.name.split("/")])  # noqa: RUF071
    below = len(_steps(sample.name)) - len(folder)
    if _shared_steps(name, sample.name) < below + (not is_alone):  # among several, the folder's name counts
        return False
    if archives.is_file(name):  # so the data can only be a copy, and must have the same bytes
        return sample.digest == digest_of_file(name)[0]
    return not archives.exists(name.rsplit("/", below)[0])


def _to_pass_on(
    absent: Sequence[Correction], by_name: Mapping[str, list[_Place]], found: int, is_whole: bool
) -> list[Correction]:
    """Those whose pictures may be back in a later run. If most were saved again, the work would be lost."""
    later, doubtful = [], {}
    for each in absent:
        names = [spelt_name(place.sample.name) for place in by_name[_file_name(each.image)]]
        is_missed = each.action == "relabel" or any(_shared_steps(each.image, name) > 1 for name in names)
        is_expected = is_whole and not each.file.endswith(CORRECTIONS)  # a run may have only new data
        later += [] if each.image in names else [each]
        if each.image in names or (is_missed and is_expected):
            doubtful[each.digest] = each
    if len(doubtful) > max(1, found):
        first = next(iter(doubtful.values()))
        raise DataError(
            f"{first.where}: {first.image} is not in the data as it was audited, and nor are most of the "
            "corrected pictures.\nIf they were only saved again, empty the column digest, so that their "
            "names count. If they are gone, empty their actions."
        )
    return later


def _changes(
    sample: Sample, corrections: Sequence[Correction], classes: Mapping[str, str], is_whole: bool
) -> dict[str, str]:
    """Each text with its replacement, or nothing if the picture is dropped. A later file overrules."""

    def spelt(text: str) -> str:
        return classes.get(_folded(text), text) if sample.labels else text

    def refuse(each: Correction) -> DataError:
        return DataError(
            f"{each.where}: an earlier row does something else to {each.image}. Empty one action."
        )

    texts, files = sample.labels or sample.captions, [each.file for each in corrections]
    given = {_folded(text): text for text in reversed(texts)}
    last, *others = (each for each in corrections if each.file == files[-1])
    if clash := next((each for each in others if each.action != last.action), None):
        raise refuse(clash)
    changes, said = dict[str, str](), dict[tuple[str, str], str]()
    relabels = [each for each in corrections if each.action == last.action == "relabel"]
    # An audit of corrected data corrects what an earlier row has made of the label.
    for each in sorted(relabels, key=lambda each: (files.index(each.file), _folded(each.label) not in given)):
        old, new = spelt(each.label) or next(iter(texts), ""), spelt(each.suggestion)
        if said.setdefault((each.file, _folded(old)), new) != new:
            raise refuse(each)
        old = ({_folded(now): first for first, now in changes.items()} | given).get(_folded(old), old)
        if old not in texts and new not in texts:
            raise DataError(
                f"{each.where}: the data does not call {each.image} '{each.label}'. Leave the column label "
                "as it was, and write the right one under suggestion."
            )
        if sample.labels and is_whole and _folded(new) not in classes:
            raise DataError(
                f"{each.where}: '{new}' is not a class.{did_you_mean(new, classes.values())} "
                f"To make it one, write '{NEW_CLASS}' under kind."
            )
        changes[old] = new
    return changes


def _relabelled(sample: Sample, changes: Mapping[str, str]) -> Sample:
    texts = list(dict.fromkeys(changes.get(text, text) for text in sample.labels or sample.captions))
    if not sample.labels:
        return replace(sample, captions=tuple(texts))
    return replace(sample, label=texts[0], extras={**sample.extras, "labels": texts})


def _edited(part: Part, edits: Mapping[int, Sample | None]) -> Part:
    """Its identity holds what changed, so a run with other corrections has another fingerprint."""
    new = {(sample.key, sample.digest): sample for _, sample in sorted(edits.items()) if sample}

    def change(sample: Sample) -> Sample:
        edited = new.get((sample.key, sample.digest))
        return replace(edited, picture=sample.picture) if edited else sample

    digests = (part.open() if part.remote else part).picture_digests()
    dropped = [row for row, sample in edits.items() if not sample]
    texts = [(sample.key, sample.labels, sample.captions) for sample in new.values()]
    changed = Derived(part, change, digest_of(part.identity, texts))
    return Selection(changed, digests, np.setdiff1d(np.arange(len(digests)), dropped))
