"""Which of a table's columns hold the image, the captions, the label and the split."""

import re
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace

from clipft.config.schema import DataConfig
from clipft.data.sources.cells import (
    Row,
    caption_fields,
    group_in,
    image_in,
    is_class_number,
    is_identifier,
    is_url,
    label_fields,
    names_an_image,
    normalized_name,
    texts_in,
)
from clipft.data.sources.choice import Reading, Role, choose
from clipft.data.sources.layout import Fields, as_pattern
from clipft.data.sources.nested import is_answer
from clipft.data.sources.splits import kind_of
from clipft.data.sources.tables.read import SPLIT_FLAGS, entry_of
from clipft.data.sources.tables.workbook import refuse_uncalculated
from clipft.errors import DataError, did_you_mean

_IMAGE_COLUMN = re.compile(r"(image|img|photo|picture)?(file)?(name|path)?s?|(image|img|photo)id|jpg|png")
_FOLDER_COLUMN = re.compile(r"(image|img|file)?(sub)?(path|folder|dir|directory)(name)?")
_BOOKKEEPING = re.compile(r"(.*[\W_])?(id|uuid|key|sku|hash|md5|sha256|date|time|timestamp|at|url|path)")
_PICTURE_WORD = re.compile(r"image|img|photo|picture|thumb", re.IGNORECASE)
_CHOICES = ("labels", "choice", "choices", "accept")  # labelling tools' names for a class
_MOST_UNNAMED_SPLITS = 6
_SPLIT_NAMES = ("subset", "set", "phase", "partition", "fold")  # if a cell names a split
_ANSWERS = ("response", "answer", "output", "completion")


def is_known_column(name: str, data: DataConfig) -> bool:
    if len(name) > 60 or not normalized_name(name):
        return False
    chosen = [normalized_name(key) for key in (data.image_key, data.label_key, *data.caption_key) if key]
    known = _is_image_column(name) or caption_fields([name]) or label_fields([name])
    return normalized_name(name) in chosen or bool(known)


def is_image_column(name: str, data: DataConfig) -> bool:
    if data.image_key:
        return normalized_name(name) == normalized_name(data.image_key)
    return _is_image_column(name) and normalized_name(name) != "name"


class ColumnFinder:
    """Chooses by the `data` keys, else by the columns' names, else by the cells of a table's first rows."""

    def __init__(self, path: str, rows: Sequence[Row], data: DataConfig, guesses: list[str]) -> None:
        self.path, self.data, self.guesses, self._rows = path, data, guesses, rows
        self._cells: dict[str, list[object]] = {}
        for name, cell in (pair for row in rows for pair in row.cells.items()):
            self._cells.setdefault(name, []).extend([] if cell in (None, "", []) else [cell])
        self.names = list(self._cells)
        outer = {name.partition(".")[0] for name in self.names if "." in name}
        self._nested = {name for name in self.names if "." in name and name.partition(".")[0] in self._cells}
        self.leaves = [name for name in self.names if name not in outer]
        self._listing = f"Its columns are: {', '.join(name[:60] for name in self.leaves[:30])}."
        self._group = self._spelt_like(data.group_key)
        self.image = self._image()
        self.split = self._split()
        self.is_guess = False  # only their content suggests the captions

    def fields(self) -> Fields:
        data = self.data
        negatives = self._spelt_like(data.negative_key)  # validation data needs none
        others = [name for name in self.leaves if name not in (self.image, self.split, negatives)]
        return replace(
            self._annotations(others),
            image=self.image,
            negatives=negatives,
            split=self.split,
            group=self._group,
            group_pattern=None if self._group else as_pattern(data.group_key),
            lines=data.caption_lines,
            multi_label=data.multi_label,
            label_separator=data.label_separator,
        )

    def refuse_without_group(self, fields: Fields, role: Role) -> None:
        if role.is_training and self.data.group_key and not fields.group_pattern:
            self._named("group_key", self.data.group_key)

    def folders(self, nearby: Container[str]) -> list[str]:
        """The columns that may name the folder of each image."""
        named = [name for name in self.leaves if _FOLDER_COLUMN.fullmatch(normalized_name(name))]
        by_content = self._mostly(lambda cell: isinstance(cell, str) and cell.strip() in nearby, self.leaves)
        labels = self._spelt_like(self.data.label_key), *label_fields(self.leaves)
        found = *named, self.split, *labels, *by_content
        return [name for name in dict.fromkeys(found) if name and name != self.image]

    def addresses(self) -> list[str]:
        """The columns of URLs, without those of pages if some are clearly of pictures."""
        found = self._mostly(lambda cell: is_url(str(image_in(cell))), self.leaves)
        by_content = self._mostly(lambda cell: names_an_image(str(image_in(cell)).partition("?")[0]), found)
        return [name for name in found if name in by_content or _PICTURE_WORD.search(name)] or found

    def continued_by(self, fields: Fields) -> str | None:
        """The column by which rows with no text belong to one that has it, as in a shop's export."""
        rows = [(row, entry_of(row, fields)) for row in self._rows if row.cells.get(self.image)]
        rows_with_text = [row for row, entry in rows if entry.captions or entry.labels]
        blank = [row for row, entry in rows if not (entry.captions or entry.labels)]
        for name in (name for name in self.leaves if name not in fields.names):
            owners, others = (
                [group_in(row.cells.get(name)) for row in own] for own in (rows_with_text, blank)
            )
            is_unique = all(owners) and len(set(owners)) == len(owners)
            if is_unique and len(set(others)) > 1 and set(others) <= set(owners) and not owners[0].isdigit():
                return name
        return None

    def _image(self) -> str:
        if self.data.image_key:
            return self._named("image_key", self.data.image_key)
        by_content = self._mostly(_is_local_image, self.names)
        # A title is often the name of the file.
        by_content = [name for name in by_content if not caption_fields([name])] or by_content
        by_name = [name for name in self.names if _is_image_column(name)]
        addresses = self.addresses()
        if addresses:  # beside them, a `name` is a product's
            by_name = [name for name in by_name if name in addresses or is_image_column(name, self.data)]
        ids = [name for name in self.names if normalized_name(name) == "id"]
        outermost = [name for name in by_content if name not in self._nested]
        return self._only("image", outermost or by_content or by_name or addresses or ids)

    def _split(self) -> str | None:
        stated = map(self._spelt_like, (self.data.label_key, *self.data.caption_key))
        taken = self.image, self._group, *stated
        free = [name for name in self.leaves if name not in taken]
        by_name = [name for name in free if _last(name) == "split" or _last(name) in SPLIT_FLAGS]
        by_name += filter(self._marks_splits, free)
        # An id like `train_0007` names a split too, but it is no mark that rows share.
        unknown = (
            name
            for name in free
            if not (caption_fields([name]) or label_fields([name]) or "caption" in name.lower())
            and not _BOOKKEEPING.fullmatch(name.lower())
            and len(set(map(str, self._cells[name]))) <= _MOST_UNNAMED_SPLITS
        )
        by_content = self._mostly(lambda cell: bool(isinstance(cell, str) and kind_of(cell)), unknown)
        return next(iter(by_name or by_content), None)

    def _marks_splits(self, name: str) -> bool:
        """A column `train` of 0 and 1 may as well be a class."""
        cells = {str(cell).strip().lower() for cell in self._cells[name]}
        if _last(name) in ("train", "training", "test"):
            return bool(cells) and cells <= {"true", "false"}
        is_numbered = _last(name) == "partition" and bool(cells) and cells <= {"0", "1", "2"}
        return is_numbered or (_last(name) in _SPLIT_NAMES and any(map(kind_of, cells)))

    def _annotations(self, others: Sequence[str]) -> Fields:
        data = self.data
        labels = [self._named("label_key", data.label_key)] if data.label_key else self._labels(others)
        others = [name for name in others if name not in labels]
        stated = [self._named("caption_key", wanted) for wanted in data.caption_key]
        if groups := [stated] if stated else self._named_captions(others, bool(labels)):
            groups = [group for group in groups if any(self._cells[name] for name in group)] or groups
            captions = choose("caption column", [_reading("caption", group) for group in groups], self.path)
            if not stated and self._mostly(_is_identifier, captions):
                self.guesses.append(f"the captions in '{captions[0]}' look like ids. See data.caption_key.")
            return Fields(captions=captions, label=labels[0] if len(labels) == 1 else None)
        others = [name for name in others if name != self._group]
        worded = self._worded(others)
        if labels:
            prose = [] if data.label_key else self._mostly(_is_prose, worded)
            readings = [_reading("caption", [name]) for name in prose]
            readings += (_reading("label", [name], "the label ") for name in labels)
            return Fields(label=choose("source of the captions", readings, self.path)[0])
        if not worded and (label := self._unnamed_label(others)):
            return Fields(label=label)
        if not worded and len(others) > 1 and all(map(self._is_flag, others)):
            return Fields(flags=tuple(others))
        caption, self.is_guess = self._only("caption", worded), True
        self.guesses.append(f"the captions are taken to be '{caption}'. See data.caption_key.")
        return Fields(captions=(caption,))

    def _unnamed_label(self, names: Sequence[str]) -> str | None:
        """In a table with no header: its only column of numbers, or the one of codes that are to be named."""
        if not all(name.isdigit() for name in self.names):
            return None
        if self.data.class_names and len(coded := self._mostly(_has_letters, names)) == 1:
            return coded[0]
        cells = [str(cell).strip() for cell in self._cells[names[0]]] if len(names) == 1 else []
        are_shared = len(set(cells)) < len(cells) or (self.data.class_names and self.image == "1")
        return names[0] if cells and are_shared and all(map(is_class_number, cells)) else None

    def _labels(self, names: Sequence[str]) -> list[str]:
        outer = [name for name in names if name not in self._nested]
        if found := label_fields(outer):
            return found
        named = (name for name in names if _last(name) in _CHOICES or label_fields([_last(name)]))
        return [name for name in named if self._cells[name]]

    def _named_captions(self, names: Sequence[str], has_labels: bool) -> list[list[str]]:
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
        is_outer_label = has_labels and label_fields([n for n in self.names if n not in self._nested])
        return [[name] for name in inner if _is_inner_caption(name) and not is_outer_label]

    def _worded(self, names: Sequence[str]) -> list[str]:
        worded = self._mostly(_has_letters, names)
        coded = self._mostly(lambda cell: _is_identifier(cell) or _is_code(cell), worded)
        return [name for name in worded if name not in coded and not _BOOKKEEPING.fullmatch(name.lower())]

    def _is_flag(self, name: str) -> bool:
        return all(str(cell).strip() in ("0", "1") for cell in self._cells[name])

    def _mostly(self, test: Callable[[object], bool], names: Iterable[str]) -> list[str]:
        """The columns in which most non-empty cells pass the test."""
        return [name for name in names if 2 * sum(map(test, self._cells[name])) > len(self._cells[name])]

    def _spelt_like(self, wanted: str | None) -> str | None:
        if not wanted:
            return None
        alike = (name for name in self.names if normalized_name(name) == normalized_name(wanted))
        return wanted if wanted in self._cells else next(alike, None)

    def _named(self, key: str, wanted: str) -> str:
        if (found := self._spelt_like(wanted)) is None:
            hint = did_you_mean(wanted, self.names)
            raise DataError(f"data.{key}={wanted} is not a column of {self.path}.{hint}\n{self._listing}")
        return found

    def _only(self, purpose: str, names: Sequence[str]) -> str:
        if not names:
            refuse_uncalculated(self.path, self._rows[0], self.names)
            why = " Ids, dates and paths are not taken for captions." if purpose == "caption" else ""
            raise DataError(
                f"In {self.path}, no {purpose} column is found.{why} {self._listing}\n"
                f"Choose with data.{purpose}_key=COLUMN."
            )
        return choose(f"{purpose} column", [_reading(purpose, [name]) for name in names], self.path)[0]


def _reading(purpose: str, names: Sequence[str], prefix: str = "") -> Reading:
    return Reading(tuple(names), prefix + ", ".join(map(repr, names)), {f"data.{purpose}_key": list(names)})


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
