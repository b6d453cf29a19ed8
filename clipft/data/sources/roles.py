"""Gives each column one role, by one rule for tables, shards' members and Python objects.

A stated key wins, and `none` turns a role off. Of the other columns, the best candidate is taken, and several
stop for a choice. A column's values say what it can be, and its name how likely that is.

To add a role, give it a `data.ROLE_key`, an entry in `ROLES` and, if it is to be guessed, a rank where
the columns are described: in `tables/columns.py` and `sidecars.py`.
"""

import enum
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from clipft.config.schema import OFF
from clipft.data.sources.cells import normalized_name
from clipft.data.sources.choice import Reading, ambiguity, choose
from clipft.data.sources.layout import ROLES, Fields
from clipft.errors import AmbiguousData, DataError, did_you_mean

RELEVANCE_NAME = re.compile("relevan|match|click|correct|wrong|foil|confiden|positive|negative")
_DENIAL_NAME = re.compile("wrong|foil|incorrect|mismatch|irrelevan|negative")
_OPPOSITES = "true=no", "yes=no", "1=no", "false=yes", "no=yes", "0=yes"
# The ranks of a caption that only its values suggest. The second is no rival of a label.
UNNAMED, ANY_WORDS = 4, 5
# The ranks of a flag that may deny any pair, of one that may deny a caption, and of one that seems not to.
DENIES_PAIR, DENIES_CAPTION, ASIDE = range(3)

_AT_ONCE = ("image", "split")  # roles that are guessed each on its own

Roles = dict[str, tuple[str, ...]]  # the columns of each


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
    roles = _stated_roles(columns, stated, where)

    def candidates(role: str) -> list[Column]:
        if (own := "label" if role == "class" else role) in roles or own in stated.off:
            return []
        # A query or a class may be the group too.
        shared = (
            () if role in _AT_ONCE else ("group", "caption", "label") if stated.is_literal else ("group",)
        )
        taken = {name for other in roles.keys() - shared for name in roles[other]}
        free = (each for each in columns if role in each.ranks and each.name not in taken)
        return sorted(free, key=lambda each: each.ranks[role])

    has_items = stated.item_is_folder or roles.keys() & {"item", "match"}
    if not (stated.is_literal or has_items or {*roles, *stated.off} & {"caption", "label"}):
        _refuse_picture_pairs(columns, roles, where)
    for role in _AT_ONCE:
        if readings := _readings(role, _best(candidates(role), role)):
            roles |= choose(f"{role} column", readings, where)
    if not only_pictures:
        free = {role: candidates(role) for role in ("caption", "label", "class", "relevance")}
        free = _beside_items(free, roles, where) if has_items else free
        roles |= _what_is_trained(free, roles, stated.is_literal, where)
        for each in (each for each in free["caption"] if each.name in roles.get("caption", ())[:1]):
            if each.ranks["caption"] >= UNNAMED:
                notes.append(f"the captions are taken to be {each.name!r}. See data.caption_key.")
            elif each.holds is Holds.IDS:
                notes.append(f"the captions in {each.name!r} look like ids. See data.caption_key.")
        if not stated.is_literal and (flags := [repr(each.name) for each in candidates("relevance")]):
            notes.append(
                f"the flags in {', '.join(flags[:10])} are not used. If one says whether a row is right, "
                "name it with data.relevance_key. If none does, data.relevance_key=none ends this warning."
            )
    are_pictures = any(each.holds in PICTURES and (each.name,) == roles.get("negative") for each in columns)
    fields = stated.with_columns(dict.fromkeys(ROLES, ()) | roles)
    return replace(fields, has_wrong_pictures=are_pictures and not stated.is_literal)


def _stated_roles(columns: Sequence[Column], stated: Fields, where: str) -> Roles:
    """Validation data may lack the columns that only training needs."""
    roles: Roles = {}
    for role, wanted in ((each, name) for each in ROLES for name in stated.columns(each)):
        alike = [each for each in columns if normalized_name(each.name) == normalized_name(wanted)]
        if column := next((each for each in alike if each.name == wanted), alike[0] if alike else None):
            if column.holds in PICTURES and ROLES[role].is_text and not stated.is_literal:
                raise DataError(
                    f"data.{role}_key={wanted}: in {where}, that column holds pictures, which are never read "
                    f"as text. Name another, or leave the key out.\n{listing(columns)}"
                )
            if role == "match" and column.holds in (Holds.WORDS, Holds.FLAGS):
                raise DataError(
                    f"data.match_key={wanted}: in {where}, that column holds no pictures. If it says which "
                    f"pictures show one item, use data.item_key={wanted}."
                )
            roles[role] = (*roles.get(role, ()), column.name)
        elif not ROLES[role].is_optional:
            raise no_such_column(role, wanted, columns, where)
    return roles


def _beside_items(free: dict[str, list[Column]], roles: Roles, where: str) -> dict[str, list[Column]]:
    """They need no text, so only a column that clearly holds some is a candidate."""
    if "match" in roles:
        choose(
            "matches", _with_relevance(Reading({"caption": ()}, "the pairs", {}), free["relevance"]), where
        )
    captions = [each for each in free["caption"] if each.ranks["caption"] < ANY_WORDS]
    return free | {
        "caption": captions,
        "label": [c for c in free["label"] if c.holds is Holds.WORDS],
        "class": [],
    }


def _what_is_trained(free: Mapping[str, list[Column]], roles: Roles, is_literal: bool, where: str) -> Roles:
    """Captions, a label or a column for each class. Only one is guessed, as a run is judged by its labels."""
    labels = _readings("label", _best(free["label"], "label"), "the label ")
    named = _readings(
        "caption", _best([c for c in free["caption"] if c.ranks["caption"] < UNNAMED], "caption")
    )
    may_be_any = not (labels or named)
    worded = [
        each
        for each in free["caption"]
        if not named
        and (each.ranks["caption"] == UNNAMED or (may_be_any and (each.name,) != roles.get("group")))
    ]
    unnamed, names = _readings("caption", worded), tuple(each.name for each in free["class"])
    meaning = f"a column for each class, of {', '.join(map(repr, names[:10]))}"
    classes = [Reading({"label": names}, meaning, {"data.label_key": names})] if names[1:] else []
    is_weak = any(each.ranks["caption"] == ANY_WORDS and each.name not in names for each in worded)
    if len(names) == 1 and is_weak and not is_literal:  # one finding, beside a column like `sex`
        classes = [Reading({"label": names}, f"the label {names[0]!r}", {"data.label_key": names})]
    given = {role: roles[role] for role in ("caption", "label") if role in roles}
    if is_literal:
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
    pictures = sorted((each for each in columns if "image" in each.ranks), key=lambda c: c.ranks["image"])
    first = next((each for each in columns if (each.name,) == roles.get("image")), next(iter(pictures), None))
    if not first or first.holds not in PICTURES:
        return
    seconds = [each.name for each in _best(pictures, "image") if each.holds is first.holds and each != first]
    texts = [each for each in columns if "caption" in each.ranks or "label" in each.ranks]
    flags = [each for each in columns if "relevance" in each.ranks]
    has_text = any(each.ranks.get("caption") != ANY_WORDS and each not in flags for each in texts)
    if not seconds or has_text or sum("class" in each.ranks for each in columns) > 1:
        return
    keys = {"data.image_key": first.name} | dict(
        zip(("data.match_key", "data.negative_key"), seconds, strict=False)
    )
    pairs = Reading({"caption": ()}, f"finding {seconds[0]!r} from {first.name!r}", keys)
    alone = [
        Reading(
            None,
            f"{first.name!r} alone, with the {role} {name!r}",
            {"data.image_key": first.name, f"data.{role}_key": name},
        )
        for name, role in ((each.name, "label" if "label" in each.ranks else "caption") for each in texts)
    ]
    problem = f"In {where}, {first.name!r} and {seconds[0]!r} both hold pictures, and no column is a caption."
    raise AmbiguousData(problem, ambiguity("", [*_with_relevance(pairs, flags), *alone], where).readings)


def listing(columns: Sequence[Column]) -> str:
    return f"Its columns are: {', '.join(each.name[:60] for each in columns[:30])}."


def no_such_column(role: str, wanted: str, columns: Sequence[Column], where: str) -> DataError:
    hint = did_you_mean(wanted, (each.name for each in columns))
    return DataError(f"data.{role}_key={wanted} is not a column of {where}.{hint}\n{listing(columns)}")
