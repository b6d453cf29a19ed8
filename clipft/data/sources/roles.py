"""Gives each column one role, by one rule for tables, shards' members and Python objects.

A stated key wins, and `none` turns a role off. Of the other columns, the best candidate is taken, and several
stop for a choice. A column's values say what it can be, and its name how likely that is.

To add a role, give it a `data.ROLE_key`, an entry in `ROLES` and, if it is to be guessed, a rank in `_Head`.
"""

import enum
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from clipft.config.schema import OFF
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
    refuse_uncalculated,
    texts_in,
    truth_of,
    whole_number,
)
from clipft.data.sources.layout import ROLES, Fields, Reading, ambiguity, choose
from clipft.data.sources.splits import SPLIT_FLAGS, kind_of
from clipft.errors import AmbiguousData, DataError, did_you_mean

RELEVANCE_NAME = re.compile("relevan|match|click|correct|wrong|foil|confiden|positive|negative")
_DENIAL_NAME = re.compile("wrong|foil|incorrect|mismatch|irrelevan|negative")
_OPPOSITES = "true=no", "yes=no", "1=no", "false=yes", "no=yes", "0=yes"
# The ranks of a caption that only its values suggest. The second is no rival of a label.
UNNAMED, ANY_WORDS = 4, 5
# The ranks of a flag that may deny any pair, of one that may deny a caption, and of one that seems not to.
DENIES_PAIR, DENIES_CAPTION, ASIDE = range(3)


Roles = dict[str, tuple[str, ...]]  # the columns of each
IMAGE_NAME = re.compile(r"(?=.)((image|img|photo|picture)?(file)?(name|path)?s?|(image|img|photo)id|jpg|png)")
_PICTURE_WORD = re.compile(r"image|img|photo|picture|thumb", re.IGNORECASE)
_BOOKKEEPING = re.compile(r"(.*[\W_])?(id|uuid|key|sku|hash|md5|sha256|date|time|timestamp|at|url|path)")
_TEXT_NAME = re.compile(r"(product|item)?(display)?name|.*(title|description|text|query|keyword)s?|search.*")
_PROSE = re.compile(r"( \S+){3}|[\u0e00-\u0e7f\u3040-\u9fff]{8}")
_CHOICES = ("labels", "choice", "choices", "accept")  # labelling tools' names for a class
_REPLIES = ("response", "answer", "output", "completion")
_MOST_UNNAMED_SPLITS = 6


class Holds(enum.Enum):
    NOTHING, PICTURES, PICTURE_URLS, FLAGS, WHOLE_NUMBERS, IDS, CODES, WORDS = range(8)


PICTURES = Holds.PICTURES, Holds.PICTURE_URLS


class Column(NamedTuple):
    name: str
    holds: Holds
    ranks: Mapping[str, int]  # for each role that it may have. The lowest is the likeliest
    series: str = ""  # `caption_1` and `caption_2` share one


def assign_roles(
    columns: Sequence[Column], stated: Fields, where: str, notes: list[str], only_pictures: bool = False
) -> Fields:
    """`stated` has the user's keys. The result has the columns' own spellings, and what was guessed."""
    if stated.is_literal:  # no column is known to hold pictures
        columns = [each._replace(holds=Holds.CODES) if each.holds in PICTURES else each for each in columns]
    roles = _stated_roles(columns, stated, where)

    def candidates(role: str) -> list[Column]:
        """A query or a class may be the group too."""
        shared = () if role in ("image", "split") else ("group", "caption", "label")
        taken = {name for other in roles.keys() - shared for name in roles[other]}
        is_open = role.replace("class", "label") not in (*roles, *stated.off)
        free = (each for each in columns if is_open and role in each.ranks and each.name not in taken)
        return sorted(free, key=lambda each: each.ranks[role])

    has_items = stated.item_is_folder or roles.keys() & {"item", "match"}
    if not (has_items or {*roles, *stated.off} & {"caption", "label"}):
        _refuse_picture_pairs(columns, roles, where)
    for role in ("image", "split"):
        if readings := _readings(role, _best(candidates(role), role)):
            roles |= choose(f"{role} column", readings, where)
    guessed = "caption", "label", "class", "relevance"
    free = {role: [] if only_pictures else candidates(role) for role in guessed}
    if "match" in roles:
        pairs = Reading({"caption": ()}, "the pairs", {})
        choose("matches", _with_relevance(pairs, free["relevance"]), where)
    if has_items:  # they need no text, so only a column that clearly holds some is a candidate
        free["caption"] = [each for each in free["caption"] if each.ranks["caption"] < ANY_WORDS]
        free["label"], free["class"] = [each for each in free["label"] if each.holds is Holds.WORDS], []
    roles |= _what_is_trained(free, roles, stated.is_literal, where)
    for each in (each for each in free["caption"] if each.name in roles.get("caption", ())[:1]):
        if each.ranks["caption"] >= UNNAMED or each.holds is Holds.IDS:
            notes.append(f"the captions are taken to be {each.name!r}. See data.caption_key.")
    # Beside a label, another is only a second spelling of it.
    flags = [each.name for each in free["relevance"] if "caption" in roles or "label" not in each.ranks]
    idle = [name for name in flags if name not in itertools.chain(*roles.values())]
    if idle and not stated.is_literal:
        notes.append(
            f"the flags in {', '.join(map(repr, idle[:10]))} are not used. If one says whether a row is "
            "right, name it with data.relevance_key. If none does, data.relevance_key=none ends this warning."
        )
    are_pictures = any(each.holds in PICTURES and (each.name,) == roles.get("negative") for each in columns)
    return replace(stated.with_columns(dict.fromkeys(ROLES, ()) | roles), has_wrong_pictures=are_pictures)


def _stated_roles(columns: Sequence[Column], stated: Fields, where: str, needs: Sequence[str] = ()) -> Roles:
    """Validation data may lack the columns that only training `needs`."""
    roles: Roles = {}
    for role, wanted in ((each, name) for each in ROLES for name in stated.columns(each)):
        alike = [each for each in columns if normalized_name(each.name) == normalized_name(wanted)]
        column = next((each for each in alike if each.name == wanted), alike[0] if alike else None)
        if not column and role in ("image", "caption", "label", *needs):
            problem = f" is not a column of {where}.{did_you_mean(wanted, (each.name for each in columns))}"
        elif column and column.holds in PICTURES and role in ("caption", "label", "item", "relevance"):
            problem = f": in {where}, that column holds pictures, which are never read as text."
        elif column and role == "match" and column.holds in (Holds.WORDS, Holds.FLAGS):
            problem = f": in {where}, that column holds no pictures. If it names items, use data.item_key."
        else:
            roles |= {role: (*roles.get(role, ()), column.name)} if column else {}
            continue
        raise DataError(f"data.{role}_key={wanted}{problem}\n{_listing(columns)}")
    return roles


def _listing(columns: Sequence[Column]) -> str:
    return f"Its columns are: {', '.join(each.name[:60] for each in columns[:30])}."


def _what_is_trained(free: Mapping[str, list[Column]], roles: Roles, takes_both: bool, where: str) -> Roles:
    """Captions, a label or a column for each class. Only one is guessed, as a run is judged by its labels."""
    labels = _readings("label", _best(free["label"], "label"), "the label ")
    named = _readings(
        "caption", [c for c in _best(free["caption"], "caption") if c.ranks["caption"] < UNNAMED]
    )
    weak = [] if labels else [c.name for c in free["caption"] if (c.name,) != roles.get("group")]
    worded = [] if named else [c for c in free["caption"] if c.ranks["caption"] == UNNAMED or c.name in weak]
    unnamed, names = _readings("caption", worded), tuple(each.name for each in free["class"])
    # One finding is a rival only of a column like `sex`.
    is_weak = any(each.ranks["caption"] == ANY_WORDS and each.name not in names for each in worded)
    meaning = f"a column for each class, of {', '.join(map(repr, names[:10]))}"
    classes = (
        [Reading({"label": names}, meaning, {"data.label_key": names})]
        if names[0 if is_weak else 1 :]
        else []
    )
    given = {role: roles[role] for role in ("caption", "label") if role in roles}
    if takes_both:
        first = labels if named or given else labels + unnamed + classes
        return (first[0].value if first else {}) | (choose("caption column", named, where) if named else {})
    # A column that nobody has filled in is no rival.
    empty = {(each.name,) for each in (*free["caption"], *free["label"]) if each.holds is Holds.NOTHING}
    readings = named + labels + classes + unnamed
    readings = [each for each in readings if not empty & {*each.value.values()}] or readings
    if given:
        readings = [Reading(given, ", ".join(map(repr, next(iter(given.values())))), {})]
    readings = [each for reading in readings for each in _with_relevance(reading, free["relevance"])]
    return choose("source of the captions", readings, where) if readings else {}


def _with_relevance(reading: Reading, flags: Sequence[Column]) -> list[Reading]:
    """The reading itself, unless a flag may say that some of its rows are wrong."""
    bar = DENIES_CAPTION if "caption" in reading.value else DENIES_PAIR
    own = {name for names in reading.value.values() for name in names}
    names = [each.name for each in flags if each.ranks["relevance"] <= bar and each.name not in own]
    choices = []
    for name in (*names[:3], OFF):
        rows, keys = f"where {name!r} says that it fits", dict[str, Any]({"data.relevance_key": name})
        if _DENIAL_NAME.search(name.lower()):
            rows, keys["data.class_names"] = f"where {name!r} is false or 0", _OPPOSITES
        rows = "in every row" if name == OFF else rows
        choices.append(Reading(None, f"{reading.meaning} {rows}", reading.overrides | keys))
    return choices if names else [reading]


def _best(columns: Sequence[Column], role: str) -> list[Column]:
    return [each for each in columns if each.ranks[role] == columns[0].ranks[role]]


def _readings(role: str, columns: Sequence[Column], prefix: str = "") -> list[Reading]:
    series: dict[str, tuple[str, ...]] = {}
    for each in columns:
        key = each.series if role == "caption" and each.series else each.name
        series[key] = (*series.get(key, ()), each.name)
    filled = {each.name for each in columns if each.holds is not Holds.NOTHING}
    return [
        Reading({role: names}, prefix + ", ".join(map(repr, names)), {f"data.{role}_key": names})
        for names in series.values()
        if not filled or filled & set(names)
    ]


def _refuse_picture_pairs(columns: Sequence[Column], roles: Roles, where: str) -> None:
    """Two pictures in a row, and beside them at most a flag."""
    pictures = sorted((each for each in columns if each.holds in PICTURES), key=lambda c: c.ranks["image"])
    names, flags = [c.name for c in _best(pictures, "image")], [c for c in columns if "relevance" in c.ranks]
    texts = [each for each in columns if each.ranks.keys() & {"caption", "label"}]
    has_text = any(each.ranks.get("caption") != ANY_WORDS and each not in flags for each in texts)
    if not names[1:] or has_text or sum("class" in each.ranks for each in columns) > 1:
        return
    first, *others = dict.fromkeys((*roles.get("image", ()), *names))
    keys = {"data.image_key": first, "data.match_key": others[0]}
    keys |= {"data.negative_key": others[1]} if others[1:] else {}
    readings = _with_relevance(Reading({"caption": ()}, f"finding {others[0]!r} from {first!r}", keys), flags)
    for name, role in ((each.name, "label" if "label" in each.ranks else "caption") for each in texts):
        keys = {"data.image_key": first, f"data.{role}_key": name}
        readings.append(Reading(None, f"{first!r} alone, with the {role} {name!r}", keys))
    problem = f"In {where}, {first!r} and {others[0]!r} both hold pictures, and no column is a caption."
    raise AmbiguousData(problem, ambiguity("", readings, where).readings)


def columns_of(rows: Sequence[Row], names_classes: bool, is_whole: bool) -> list[Column]:
    """`names_classes` says that `data.class_names` is set, and `is_whole` that there are no more rows."""
    head = _Head(rows, names_classes)
    rankers: dict[str, Callable[[str], int | None]] = {"image": head.image, "split": head.splits.get}
    rankers |= {"caption": head.caption, "label": head.label, "relevance": head.relevance}
    rankers |= {"class": head.one_class}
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
    columns: Sequence[Column], row: Row, stated: Fields, where: str, notes: list[str], needs: Sequence[str]
) -> Fields:
    """A table must have pictures, and unless it `needs` only those, something to say about them."""
    fields = assign_roles(columns, stated, where, notes, only_pictures := "image" in needs)
    has_text = only_pictures or fields.captions or fields.columns("label") or fields.has_items
    needs = [role for role in needs if not (role == "group" and stated.group_pattern)]
    _stated_roles(columns, stated, where, needs if has_text else ("item", "match"))
    if not (fields.image and has_text):
        refuse_uncalculated(where, row, row.cells)
        more = ", data.label_key or data.item_key. Ids, dates and pictures are no captions"
        role, more = ("caption", more) if fields.image else ("image", "")
        problem = f"In {where}, no {role} column is found. {_listing(columns)}"
        raise DataError(f"{problem}\nChoose with data.{role}_key=COLUMN{more}.")
    return replace(fields, group_pattern=None) if fields.group else fields


class _Head:
    """Each role has a method that ranks a column for it, from 0 for the likeliest."""

    def __init__(self, rows: Sequence[Row], names_classes: bool) -> None:
        self.rows, self.names_classes = rows, names_classes
        self.cells: dict[str, list[object]] = {}  # that are not empty
        for name, cell in (pair for row in rows for pair in row.cells.items()):
            self.cells.setdefault(name, []).extend([] if cell in (None, "", []) or cell != cell else [cell])
        self.nested = {name for name in self.cells if "." in name and name.partition(".")[0] in self.cells}
        self.firsts = {name: [pictures_in(cell)[0] for cell in own] for name, own in self.cells.items()}
        urls = [name for name, own in self.firsts.items() if _mostly(_is_url, own)]
        clear = [n for n in urls if _PICTURE_WORD.search(n) or _mostly(_is_picture_url, self.firsts[n])]
        self.holds = {n: Holds.PICTURE_URLS if n in (clear or urls) else self._holds(n) for n in self.cells}
        self.splits = {name: self._split(name) for name in self.cells}
        flags = (name for name in self.cells if self.holds[name] is Holds.FLAGS and self.splits[name] is None)
        self.flags = list(filter(_may_be_class, flags))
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

    def _split(self, name: str) -> int | None:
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
        return UNNAMED if is_long or _TEXT_NAME.fullmatch(last) else ANY_WORDS

    def label(self, name: str) -> int | None:
        holds, cells = self.holds[name], self.cells[name]
        if holds in PICTURES:
            return None
        own = [holds for each, holds in self.holds.items() if self.splits[each] is None]
        if not all(map(str.isdigit, self.cells)) or Holds.WORDS in own:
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
        if is_countable and RELEVANCE_NAME.search(_last(name)):
            return DENIES_CAPTION if all(map(truth_of, self.cells[name])) else DENIES_PAIR
        if name not in self.flags or caption_stem(name):
            return None
        if self._named_label(name) is not None:
            return DENIES_CAPTION
        verdicts = defaultdict(set)  # by picture
        for column in (each for each, holds in self.holds.items() if holds in PICTURES):
            for row in (row for row in self.rows if row.cells.get(column)):
                verdicts[column, image_in(pictures_in(row.cells[column])[0])].add(
                    truth_of(row.cells.get(name))
                )
        if any(own >= {True, False} for own in verdicts.values()):
            return DENIES_PAIR
        return DENIES_CAPTION if len(self.cells) == 3 else ASIDE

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
