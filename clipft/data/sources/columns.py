"""Which of a table's columns hold the image, the captions, the label and the split."""

import re
from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

from clipft.config.schema import DataConfig
from clipft.data.sources.captions import (
    caption_fields,
    is_identifier,
    label_fields,
    normalized_name,
    texts_in,
)
from clipft.data.sources.cells import Row, image_in, is_url, names_an_image
from clipft.data.sources.choice import Reading, choose
from clipft.data.sources.nested import is_answer
from clipft.data.sources.splits import kind_of
from clipft.data.storage.index import Findings
from clipft.errors import DataError, did_you_mean

_IMAGE_COLUMN = re.compile(r"(image|img|photo|picture)?(file)?(name|path)?s?|(image|img|photo)id|jpg|png")
_FOLDER_COLUMN = re.compile(r"(image|img|file)?(sub)?(path|folder|dir|directory)(name)?")
_BOOKKEEPING = re.compile(r"(.*[\W_])?(id|uuid|key|sku|hash|md5|sha256|date|time|timestamp|at|url|path)")
_CHOICES = ("labels", "choice", "choices", "accept")  # labelling tools' names for a class
_MOST_UNNAMED_SPLITS = 6
_SPLIT_NAMES = ("subset", "set", "phase", "partition", "fold")  # if a cell names a split
_TRUTHS = dict.fromkeys(("1", "1.0", "true", "t", "yes", "y"), True) | dict.fromkeys(
    ("0", "0.0", "false", "f", "no", "n"), False
)
_ANSWERS = ("response", "answer", "output", "completion")
_SPLIT_FLAGS = {
    **dict.fromkeys(("istrain", "istraining", "istrainingimage"), ("test", "train")),
    **dict.fromkeys(("isval", "isvalid", "isvalidation"), ("train", "val")),
    "istest": ("train", "test"),
}


class Columns(NamedTuple):
    captions: Sequence[str] = ()
    label: str | None = None
    flags: Sequence[str] = ()  # a column of 0 and 1 for each class
    negatives: str | None = None
    is_guess: bool = False  # only their content suggests the captions


def is_known_column(name: str, data: DataConfig) -> bool:
    if len(name) > 60 or not normalized_name(name):
        return False
    chosen = [normalized_name(key) for key in (data.image_key, data.label_key, *data.caption_key) if key]
    known = _is_image_column(name) or caption_fields([name]) or label_fields([name])
    return normalized_name(name) in chosen or bool(known)


def split_in(column: str, cell: object) -> str:
    text = "".join(texts_in(cell))
    if text.lower() in _TRUTHS and (
        flag := _SPLIT_FLAGS.get(_last(column)) or _SPLIT_FLAGS.get(f"is{_last(column)}")
    ):
        return flag[_TRUTHS[text.lower()]]
    return text


class ColumnFinder:
    """Chooses by the `data` keys, else by the columns' names, else by the cells of a table's first rows."""

    def __init__(self, path: str, rows: Sequence[Row], data: DataConfig, findings: Findings) -> None:
        self.path, self.data, self.findings = path, data, findings
        self._cells: dict[str, list[object]] = {}
        for name, cell in (pair for row in rows for pair in row.cells.items()):
            self._cells.setdefault(name, []).extend([] if cell in (None, "", []) else [cell])
        self.names = list(self._cells)
        outer = {name.partition(".")[0] for name in self.names if "." in name}
        self._nested = {name for name in self.names if "." in name and name.partition(".")[0] in self._cells}
        self.leaves = [name for name in self.names if data.is_version_1 or name not in outer]
        self._listing = f"Its columns are: {', '.join(name[:60] for name in self.leaves[:30])}."

    def image(self) -> str:
        if self.data.image_key:
            return self._only("image", [self._named("image_key", self.data.image_key)])
        by_content = self._mostly(_is_local_image, self.names)
        by_name = [name for name in self.names if _is_image_column(name)]
        addresses = self._mostly(lambda cell: is_url(str(cell)), self.names)[:1]
        ids = [name for name in self.names if normalized_name(name) == "id"]
        if not self.data.is_version_1 and len(by_content) > 1:  # a title is often the name of the file
            by_content = [name for name in by_content if not caption_fields([name])] or by_content
        outermost = [name for name in by_content if name not in self._nested]
        return self._only("image", outermost or by_content or by_name or addresses or ids)

    def split(self, image: str) -> str | None:
        chosen = (image, *map(self._spelt_like, filter(None, (self.data.label_key, *self.data.caption_key))))
        free = [name for name in self.leaves if name not in chosen and not self.data.is_version_1]
        unknown = [name for name in free if not (caption_fields([name]) or label_fields([name]))]
        by_name = [name for name in free if _last(name) == "split" or _last(name) in _SPLIT_FLAGS]
        by_name += filter(self._marks_splits, free)
        # An id like `train_0007` names a split too, but it is no mark that rows share.
        unknown = [
            name
            for name in unknown
            if not (_BOOKKEEPING.fullmatch(name.lower()) or "caption" in name.lower())
        ]
        unknown = [name for name in unknown if len(set(map(str, self._cells[name]))) <= _MOST_UNNAMED_SPLITS]
        by_content = self._mostly(lambda cell: bool(isinstance(cell, str) and kind_of(cell)), unknown)
        return next(iter(by_name or by_content), None)

    def _marks_splits(self, name: str) -> bool:
        """A column `train` of 0 and 1 may as well be a class."""
        cells = {str(cell).strip().lower() for cell in self._cells[name]}
        if _last(name) in ("train", "training", "test"):
            return bool(cells) and cells <= {"true", "false"}
        is_numbered = _last(name) == "partition" and bool(cells) and cells <= {"0", "1", "2"}
        return is_numbered or (_last(name) in _SPLIT_NAMES and any(map(kind_of, cells)))

    def folders(self, image: str, split: str | None, nearby: Container[str]) -> list[str]:
        """The columns that may name the folder of each image."""
        named = [name for name in self.leaves if _FOLDER_COLUMN.fullmatch(normalized_name(name))]
        label = self._spelt_like(self.data.label_key) if self.data.label_key else None
        by_content = self._mostly(lambda cell: isinstance(cell, str) and cell.strip() in nearby, self.leaves)
        found = dict.fromkeys(filter(None, (*named, split, label, *label_fields(self.leaves), *by_content)))
        return [name for name in found if name != image and not self.data.is_version_1]

    def annotations(self, taken: Sequence[str | None]) -> Columns:
        data = self.data
        # Validation data is read with the same keys, and needs no wrong captions.
        negatives = self._spelt_like(data.negative_key) if data.negative_key else None
        others = [name for name in self.leaves if name not in (*taken, negatives)]
        labels = [self._named("label_key", data.label_key)] if data.label_key else self._labels(others)
        others = [name for name in others if name not in labels]
        stated = [self._named("caption_key", wanted) for wanted in data.caption_key]
        if groups := [stated] if stated else self._named_captions(others, bool(labels)):
            captions = self._choose("caption column", [_reading("caption", group) for group in groups])
            if not (stated or data.is_version_1) and self._mostly(_is_identifier, captions):
                self.findings.note(f"the captions in '{captions[0]}' look like ids. See data.caption_key.")
            label = self._only("label", labels) if len(labels) == 1 else None
            return Columns(captions, label, negatives=negatives)
        worded = self._worded(others)
        if labels:
            prose = [] if data.label_key else self._mostly(_is_prose, worded)
            rivals = [_reading("caption", [name]) for name in prose]
            as_labels = [_reading("label", [name], "the label " * bool(rivals)) for name in labels]
            (label,) = self._choose(
                "source of the captions" if rivals else "label column", rivals + as_labels
            )
            return Columns(label=label, negatives=negatives)
        if not worded and len(others) > 1 and all(map(self._is_flag, others)):
            self.findings.state(f"labels: the columns that hold 1, of {_quoted(others[:10])}")
            return Columns(flags=others, negatives=negatives)
        return Columns([self._only("caption", worded, is_doubtful=True)], negatives=negatives, is_guess=True)

    def _labels(self, names: Sequence[str]) -> list[str]:
        outer = [name for name in names if name not in self._nested]
        if (found := label_fields(outer)) or self.data.is_version_1:
            return found
        named = (name for name in names if _last(name) in _CHOICES or label_fields([_last(name)]))
        return [name for name in named if self._cells[name]]

    def _named_captions(self, names: Sequence[str], has_labels: bool) -> list[list[str]]:
        if self.data.is_version_1:
            return caption_fields(names)
        ids = [name for name in self._mostly(_is_identifier, names) if not _last(name).startswith("caption")]
        outer = caption_fields(name for name in names if name not in self._nested and name not in ids)
        if outer and "caption" in outer[0][0].lower():
            return outer
        worded = [name for name in self._worded(names) if name not in self._nested]
        if named := [[name] for name in worded if "caption" in name.lower()]:  # like `caption_en`
            return named
        replies = [name for name in worded if outer == [["prompt"]] and _last(name) in _ANSWERS]
        if found := outer + [[name] for name in names if is_answer(name) or name in replies]:
            return found
        inner = (name for name in names if name in self._nested and name not in ids and self._cells[name])
        is_outer_label = has_labels and label_fields(
            [name for name in self.names if name not in self._nested]
        )
        return [[name] for name in inner if _is_inner_caption(name) and not is_outer_label]

    def _worded(self, names: Sequence[str]) -> list[str]:
        worded = self._mostly(_has_letters, names)
        if self.data.is_version_1:
            return worded
        coded = self._mostly(lambda cell: _is_identifier(cell) or _is_code(cell), worded)
        return [name for name in worded if name not in coded and not _BOOKKEEPING.fullmatch(name.lower())]

    def _is_flag(self, name: str) -> bool:
        return all(str(cell).strip() in ("0", "1") for cell in self._cells[name])

    def _mostly(self, test: Callable[[object], bool], names: Iterable[str]) -> list[str]:
        """The columns in which most non-empty cells pass the test."""
        return [name for name in names if 2 * sum(map(test, self._cells[name])) > len(self._cells[name])]

    def _spelt_like(self, wanted: str) -> str | None:
        alike = (name for name in self.names if normalized_name(name) == normalized_name(wanted))
        return wanted if wanted in self._cells else next(alike, None)

    def _named(self, key: str, wanted: str) -> str:
        if (found := self._spelt_like(wanted)) is None:
            hint = did_you_mean(wanted, self.names)
            raise DataError(f"data.{key}={wanted} is not a column of {self.path}.{hint}\n{self._listing}")
        self.findings.uses(f"data.{key}")
        return found

    def _only(self, purpose: str, names: Sequence[str], is_doubtful: bool = False) -> str:
        if not names:
            why = " Ids, dates and paths are not taken for captions." * (purpose == "caption")
            raise DataError(
                f"In {self.path}, no {purpose} column is found.{why} {self._listing}\n"
                f"Choose with data.{purpose}_key=COLUMN."
            )
        return self._choose(f"{purpose} column", [_reading(purpose, [name]) for name in names], is_doubtful)[
            0
        ]

    def _choose(self, what: str, readings: Sequence[Reading], is_doubtful: bool = False) -> list[str]:
        return choose(what, readings, self.path, self.findings, is_doubtful=is_doubtful)


def _reading(purpose: str, names: Sequence[str], prefix: str = "") -> Reading:
    return Reading(list(names), prefix + _quoted(names), {f"data.{purpose}_key": list(names)})


def _quoted(names: Sequence[str]) -> str:
    return ", ".join(f"'{name}'" for name in names)


def _last(name: str) -> str:
    return normalized_name(name.rpartition(".")[2])


def _is_inner_caption(name: str) -> bool:
    is_question = {"human", "user", "system", "later"} & set(name.split("."))
    return bool(caption_fields([_last(name)]) or name.endswith("text_answer.content")) and not is_question


def _is_image_column(name: str) -> bool:
    return bool(normalized_name(name) and _IMAGE_COLUMN.fullmatch(normalized_name(name)))


def _is_local_image(cell: object) -> bool:
    image = image_in(cell)
    return isinstance(image, bytes) or (names_an_image(image) and not is_url(image))


def _has_letters(cell: object) -> bool:
    return any(re.search(r"[^\W\d_]", text) and not is_url(text) for text in texts_in(cell))


def _is_identifier(cell: object) -> bool:
    return any(map(is_identifier, texts_in(cell)))


def _is_code(cell: object) -> bool:
    """One word with a digit or a slash, which is a caption only in a column that says so."""
    return any(text.isascii() and " " not in text and re.search(r"[\d/\\]", text) for text in texts_in(cell))


def _is_prose(cell: object) -> bool:
    return any(
        text.count(" ") >= 3 or re.search("[\u0e00-\u0e7f\u3040-\u9fff]{8}", text) for text in texts_in(cell)
    )
