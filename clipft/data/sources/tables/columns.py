"""What a table's columns could be, from their names and from the cells of its first rows."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from clipft.data.sources import roles
from clipft.data.sources.cells import (
    Row,
    caption_stem,
    flag_text,
    image_in,
    is_answer,
    is_identifier,
    is_url,
    label_rank,
    names_an_image,
    normalized_name,
    pictures_in,
    texts_in,
    truth_of,
    whole_number,
)
from clipft.data.sources.layout import Fields
from clipft.data.sources.roles import PICTURES, Column, Holds
from clipft.data.sources.splits import SPLIT_FLAGS, kind_of
from clipft.data.sources.tables.workbook import refuse_uncalculated
from clipft.errors import DataError

IMAGE_NAME = re.compile(r"(?=.)((image|img|photo|picture)?(file)?(name|path)?s?|(image|img|photo)id|jpg|png)")
_PICTURE_WORD = re.compile(r"image|img|photo|picture|thumb", re.IGNORECASE)
_BOOKKEEPING = re.compile(r"(.*[\W_])?(id|uuid|key|sku|hash|md5|sha256|date|time|timestamp|at|url|path)")
_TEXT_NAME = re.compile(r"(product|item)?(display)?name|.*(title|description|text|query|keyword)s?|search.*")
_PROSE = re.compile(r"( \S+){3}|[\u0e00-\u0e7f\u3040-\u9fff]{8}")
_CHOICES = ("labels", "choice", "choices", "accept")  # labelling tools' names for a class
_REPLIES = ("response", "answer", "output", "completion")
_MOST_UNNAMED_SPLITS = 6


def columns_of(rows: Sequence[Row], names_classes: bool, is_whole: bool) -> list[Column]:
    """`names_classes` says that `data.class_names` is set, and `is_whole` that there are no more rows."""
    head = _Head(rows, names_classes)
    rankers = {"image": head.image, "split": head.split, "caption": head.caption, "label": head.label}
    rankers |= {"relevance": head.relevance, "class": head.one_class}
    outer = {name.partition(".")[0] for name in head.cells if "." in name}
    columns = []
    for name, holds in head.holds.items():
        # A record's values are columns of their own, but it may be a picture as a whole.
        ranks = {role: rank(name) for role, rank in rankers.items() if role == "image" or name not in outer}
        known = {role: rank for role, rank in ranks.items() if rank is not None}
        # One label for every picture tells none apart, like the tag that holds a caption in CVAT.
        is_idle = is_whole and rows[1:] and "label" in known and len(set(map(str, head.cells[name]))) < 2
        columns.append(Column(name, Holds.NOTHING if is_idle else holds, known, caption_stem(name)))
    return columns


def fields_of(
    columns: Sequence[Column],
    rows: Sequence[Row],
    stated: Fields,
    where: str,
    notes: list[str],
    only_pictures: bool = False,
) -> Fields:
    """A table must have pictures, and something to say about them."""
    fields = roles.assign_roles(columns, stated, where, notes, only_pictures)
    if not fields.image or not (
        only_pictures or fields.captions or fields.columns("label") or fields.has_items
    ):
        for role in ("item", "match"):
            if stated.columns(role) and not fields.has_items:
                raise roles.no_such_column(role, stated.columns(role)[0], columns, where)
        refuse_uncalculated(where, rows[0], rows[0].cells)
        role, more = "image", ""
        if fields.image:
            role, more = (
                "caption",
                ", data.label_key or data.item_key. Ids, dates and pictures are no captions",
            )
        raise DataError(
            f"In {where}, no {role} column is found. {roles.listing(columns)}\n"
            f"Choose with data.{role}_key=COLUMN{more}."
        )
    return replace(fields, group_pattern=None) if fields.group else fields


class _Head:
    """Each role has a method that ranks a column for it, from 0 for the likeliest."""

    def __init__(self, rows: Sequence[Row], names_classes: bool) -> None:
        self.rows, self.names_classes = rows, names_classes
        self.cells: dict[str, list[object]] = {}  # that are not empty
        for name, cell in (pair for row in rows for pair in row.cells.items()):
            self.cells.setdefault(name, []).extend([] if cell in (None, "", []) else [cell])
        self.nested = {name for name in self.cells if "." in name and name.partition(".")[0] in self.cells}
        self.firsts = {name: [pictures_in(cell)[0] for cell in own] for name, own in self.cells.items()}
        urls = [name for name, own in self.firsts.items() if _mostly(_is_url, own)]
        clear = [n for n in urls if _PICTURE_WORD.search(n) or _mostly(_is_picture_url, self.firsts[n])]
        self.holds = {n: Holds.PICTURE_URLS if n in (clear or urls) else self._holds(n) for n in self.cells}
        self.flags = [
            name
            for name, holds in self.holds.items()
            if holds is Holds.FLAGS and self.split(name) is None and _may_be_class(name)
        ]
        self.classes = list(filter(self._is_unnamed, self.flags))

    def _holds(self, name: str) -> Holds:
        cells = self.cells[name]
        if not cells:
            return Holds.NOTHING
        # A title may end like a file's name, and still be words.
        is_file = _is_file if not caption_stem(name) else lambda cell: _is_file(cell) and _is_id(cell)
        if _mostly(lambda cell: isinstance(image_in(cell), bytes) or is_file(cell), self.firsts[name]):
            return Holds.PICTURES
        # A total or a slip must not hide a column of flags. Reading it stops at the value, if that matters.
        texts = list(filter(None, map(flag_text, cells)))
        strays = sum(truth_of(text) is None and text != "-1" for text in texts)
        if strays <= max(1, len(texts) // 20) and 4 * strays < len(texts):
            return Holds.FLAGS
        if all(whole_number(cell) is not None for cell in cells):
            return Holds.WHOLE_NUMBERS
        if _mostly(_is_id, cells):
            return Holds.IDS
        return Holds.WORDS if _mostly(_are_words, cells) else Holds.CODES

    def image(self, name: str) -> int | None:
        holds, plain = self.holds[name], normalized_name(name)
        if holds is Holds.PICTURES:
            return 2 if caption_stem(name) else int(name in self.nested)
        if IMAGE_NAME.fullmatch(plain) and plain != "name":  # which may be a product's
            return 3
        return 4 if holds is Holds.PICTURE_URLS else {"name": 5, "id": 6}.get(plain)

    def split(self, name: str) -> int | None:
        last, cells = _last(name), {str(cell).strip().lower() for cell in self.cells[name]}
        place = list(self.cells).index(name)  # such names seldom disagree, so the first is taken
        if last in ("split", "partition") or last in SPLIT_FLAGS:
            return place
        if last in ("train", "training", "test"):  # of 0 and 1, it may as well be a class
            others = sum(holds is Holds.FLAGS and not kind_of(each) for each, holds in self.holds.items())
            return len(self.cells) + place if others < 2 and cells and cells <= {"true", "false"} else None
        if last in ("subset", "set", "phase", "fold") and any(map(kind_of, cells)):
            return len(self.cells) + place
        # An id like `train_0007` names a split too, but it is no mark that rows share.
        is_other = caption_stem(name) or label_rank(name) is not None or "caption" in name.lower()
        if is_other or _is_bookkeeping(name) or len(cells) > _MOST_UNNAMED_SPLITS:
            return None
        is_split = _mostly(lambda cell: isinstance(cell, str) and kind_of(cell), self.cells[name])
        return 2 * len(self.cells) if is_split else None

    def caption(self, name: str) -> int | None:
        holds, last, stem = self.holds[name], _last(name), caption_stem(name)
        is_last_resort = self.flags == [name] and Holds.WORDS not in self.holds.values()  # like yes and no
        has_words = holds is Holds.WORDS or (is_last_resort and _mostly(_has_letters, self.cells[name]))
        is_worded = has_words and not _is_bookkeeping(name) and self._named_label(name) is None
        is_id = _mostly(_is_id, self.cells[name]) and not last.startswith("caption")
        if holds in PICTURES:
            return None
        if name not in self.nested:
            if stem.startswith("caption") and not is_id:
                return 0
            if is_worded and "caption" in name.lower():  # like `caption_en`
                return 1
            is_reply = last in _REPLIES and "prompt" in map(normalized_name, self.cells)
            if (stem and not is_id) or (is_worded and (is_reply or last == "query")):
                return 2
        if is_answer(name):
            return 2
        has_outer_label = any(label_rank(each) is not None for each in self.cells.keys() - self.nested)
        if name in self.nested and _is_inner_caption(name) and self.cells[name]:
            return None if is_id or has_outer_label else 3
        if not is_worded:
            return None
        # Beside a flag, even two words may be the caption that it affirms or denies.
        long = re.compile(" ") if self.flags else _PROSE
        is_long = _mostly(lambda cell: any(map(long.search, texts_in(cell))), self.cells[name])
        return roles.UNNAMED if is_long or _TEXT_NAME.fullmatch(last) else roles.ANY_WORDS

    def label(self, name: str) -> int | None:
        holds, cells = self.holds[name], self.cells[name]
        if holds in PICTURES:
            return None
        own = [each for each in self.cells if self.split(each) is None] if name.isdigit() else []
        if not all(map(str.isdigit, self.cells)) or any(self.holds[each] is Holds.WORDS for each in own):
            return self._named_label(name)
        # With no header, it is the only column of numbers, or the one of codes that are to be named.
        if cells and all(whole_number(cell) is not None for cell in cells):
            is_shared = len(set(map(str, cells))) < len(cells)
            return 0 if len(own) == 2 and (is_shared or self.names_classes) else None
        return 0 if self.names_classes and _mostly(_has_letters, cells) else None

    def _named_label(self, name: str) -> int | None:
        if name not in self.nested and (rank := label_rank(name)) is not None:
            return rank
        is_named = _last(name) in _CHOICES or label_rank(_last(name)) is not None
        return 3 if is_named and self.cells[name] else None

    def relevance(self, name: str) -> int | None:
        is_countable = self.holds[name] in (Holds.FLAGS, Holds.WHOLE_NUMBERS)
        if is_countable and roles.RELEVANCE_NAME.search(_last(name)):
            return roles.DENIES_CAPTION if all(map(truth_of, self.cells[name])) else roles.DENIES_PAIR
        if name not in self.flags or caption_stem(name):
            return None
        if self._named_label(name) is not None:
            return roles.DENIES_CAPTION
        verdicts = defaultdict(set)  # by picture
        for column in (each for each, holds in self.holds.items() if holds in PICTURES):
            for row in (row for row in self.rows if row.cells.get(column)):
                verdicts[column, image_in(pictures_in(row.cells[column])[0])].add(
                    truth_of(row.cells.get(name))
                )
        if any(own >= {True, False} for own in verdicts.values()):
            return roles.DENIES_PAIR
        return roles.DENIES_CAPTION if len(self.cells) == 3 else roles.ASIDE

    def one_class(self, name: str) -> int | None:
        """Where a blank means no, a class may be blank in all the first rows."""
        if not any(truth_of(cell) for each in self.classes for cell in self.cells[each]):
            return None
        has_blanks = any(len(self.cells[each]) < len(self.rows) for each in self.classes)
        is_blank = has_blanks and not self.cells[name] and self._is_unnamed(name)
        return 0 if name in self.classes or is_blank else None

    def _is_unnamed(self, name: str) -> bool:
        return not caption_stem(name) and _may_be_class(name) and self._named_label(name) is None


def _mostly(test: Callable[[object], object], cells: Iterable[object]) -> bool:
    results = [bool(test(cell)) for cell in cells]
    return 2 * sum(results) > len(results)


def _last(name: str) -> str:
    return normalized_name(name.rpartition(".")[2])


def _is_bookkeeping(name: str) -> bool:
    return bool(_BOOKKEEPING.fullmatch(name.lower()))


def _may_be_class(name: str) -> bool:
    """A column of flags that is called `date` or `key` is about the fruit or the thing."""
    return not _is_bookkeeping(name) or (name.isalpha() and name.lower() != "id")


def _is_inner_caption(name: str) -> bool:
    is_question = {"human", "user", "system", "later"} & set(name.split("."))
    return bool(caption_stem(_last(name)) or name.endswith("text_answer.content")) and not is_question


def _is_url(cell: object) -> bool:
    return isinstance(image := image_in(cell), str) and is_url(image)


def _is_picture_url(cell: object) -> bool:
    return names_an_image(str(image_in(cell)).partition("?")[0])


def _is_file(cell: object) -> bool:
    return isinstance(image := image_in(cell), str) and names_an_image(image) and not is_url(image)


def _is_id(cell: object) -> bool:
    return any(map(is_identifier, texts_in(cell)))


def _has_letters(cell: object) -> bool:
    return any(re.search(r"[^\W\d_]", text) and not is_url(text) for text in texts_in(cell))


def _are_words(cell: object) -> bool:
    """One word with a digit or a slash is a code, which is a caption only in a column that says so."""
    is_code = any(
        each.isascii() and " " not in each and re.search(r"[\d/\\]", each) for each in texts_in(cell)
    )
    return _has_letters(cell) and not (is_code or _is_id(cell))
