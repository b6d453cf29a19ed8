"""How a source is read. It is detected once, and a run stores it as JSON.

Detectors have one rule: one sensible reading is taken and shown, and several are refused.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from clipft.config.recipes import as_typed
from clipft.config.schema import OFF, DataConfig
from clipft.data.sources.storage.index import Findings
from clipft.errors import AmbiguousData, DataError
from clipft.util.hashing import digest_of
from clipft.util.locations import local_path

_DECIDING = ("caption_lines", "encoding", "exclude", "label_separator", "multi_label", "separator", "sheet")

FLAG_VALUE = re.compile(r"(?i)(.+?)\s*=\s*(yes|no)")  # in `data.class_names`
_MOST_OFFERED = 8


# Each has the key `data.ROLE_key`, and a field in `Fields`.
ROLES = ("image", "caption", "label", "item", "match", "negative", "relevance", "split", "group")
_FIELDS = {role: role for role in ROLES} | {"caption": "captions", "negative": "negatives"}


@dataclass(frozen=True)
class Fields:
    """The columns, members or JSON fields that hold each thing. This is all the layout that shards need."""

    image: str | None = None
    captions: tuple[str, ...] = ()
    label: str | None = None
    flags: tuple[str, ...] = ()  # in place of `label`, a column for each class
    negatives: str | None = None
    split: str | None = None
    group: str | None = None
    group_pattern: str | None = None
    encoding: str | None = None  # of text that is not Unicode
    lines: str | None = None  # `data.caption_lines`
    multi_label: bool | None = None
    label_separator: str | None = None
    probe: bool = False  # for a manifest; see `picture_digest`
    relevance: str | None = None
    off: tuple[str, ...] = ()  # the roles whose key is `none`
    flag_values: tuple[tuple[str, bool], ...] = ()  # beyond the usual ones
    keeps_markup: bool = False
    # Cells are taken as they stand: markup stays, a cell names one file to the letter, and only 1 is a class.
    # A caption and a label are then each looked for, and flags are not.
    is_literal: bool = False
    item: str | None = None
    item_is_folder: bool = False  # unless a column has that name
    match: str | None = None
    has_wrong_pictures: bool = False  # in `negatives`, in place of captions

    @classmethod
    def stated(cls, data: DataConfig, of_members: bool = False) -> "Fields":
        """What the keys say. The names of the files that accompany a picture have no letter case."""
        keys = {role: _names(getattr(data, f"{role}_key")) for role in ROLES}
        off = tuple(role for role, names in keys.items() if names == (OFF,))
        matches = filter(None, map(FLAG_VALUE.fullmatch, data.class_names))
        fields = cls(
            group_pattern=as_pattern(data.group_key),
            encoding=data.encoding,
            lines=data.caption_lines,
            multi_label=data.multi_label,
            label_separator=data.label_separator,
            off=off,
            flag_values=tuple((match[1], match[2].lower() == "yes") for match in matches),
            keeps_markup=data.keep_markup,
            item_is_folder=data.item_key == "folder",
        )
        for role, names in keys.items():
            if of_members and not (role == "label" and names[1:]):  # classes keep their spelling
                keys[role] = tuple(name.lower().lstrip(".") for name in names)
        return fields.with_columns({role: names for role, names in keys.items() if role not in off})

    def columns(self, role: str) -> tuple[str, ...]:
        return (self.flags if role == "label" else ()) or _names(getattr(self, _FIELDS[role]))

    def with_columns(self, roles: Mapping[str, Sequence[str]]) -> "Fields":
        changes: dict[str, Any] = {_FIELDS[role]: next(iter(own), None) for role, own in roles.items()}
        if "caption" in roles:
            changes["captions"] = tuple(roles["caption"])
        if (labels := roles.get("label")) is not None:
            changes |= {"label": None, "flags": tuple(labels)} if labels[1:] else {"flags": ()}
        return replace(self, **changes)

    @functools.cached_property
    def names(self) -> list[str]:
        return [name for role in ROLES for name in self.columns(role)]

    @property
    def has_items(self) -> bool:
        return bool(self.item or self.item_is_folder or self.match)

    @functools.cached_property
    def mates(self) -> list[str]:
        """The columns of a row's other pictures."""
        return [name for name in (self.match, self.has_wrong_pictures and self.negatives) if name]

    @property
    def used_keys(self) -> list[str]:
        """Those that say how its cells are read."""
        keys = [f"{role}_key" for role in ROLES if self.columns(role) or role in self.off]
        keys += ["caption_lines", "keep_markup"] if self.captions else []
        keys += ["multi_label", "label_separator"] if self.label or self.flags else []
        keys += ["class_names"] if self.flag_values and (self.flags or self.relevance) else []
        return [f"data.{key}" for key in keys]

    def describe_columns(self, findings: Findings) -> None:
        for role in (role for role in ROLES if self.columns(role)):
            what = "a column for each class" if role == "label" and self.flags else f"{role} column"
            findings.state(f"{what}: {', '.join(map(repr, self.columns(role)[:20]))}", f"data.{role}_key")
        findings.uses(*self.used_keys)


def _names(key: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (key,) if key and isinstance(key, str) else tuple(key or ())


@dataclass(frozen=True)
class TableFile:
    path: str
    format: Literal["delimited", "json lines", "json", "xml", "parquet", "list", "workbook"]
    encoding: str | None = None
    # The rest is for delimited text, lists and workbooks.
    separator: str = ""
    header_line: int = 0
    columns: tuple[str, ...] = ()
    ends_in_caption: bool = False  # which then needs no quotes round a separator
    names_images: bool = False  # with their extension, which shows where a row begins
    sheet: str = ""
    more_sheets: tuple["TableFile", ...] = ()  # where each is a split
    marks_formulas: bool = False  # that have no result


@dataclass(frozen=True)
class TableLayout:
    file: TableFile
    fields: Fields
    root: str | None = None  # the image folder, unless the table holds the pictures
    tail: int = 0  # keep only this many components of a path from another machine; 0 keeps all
    anywhere: bool = False  # a bare name may be anywhere below `root`
    folder: str | None = None  # a column that names each image's own folder
    split_folders: dict[str, str] = field(default_factory=dict)  # by kind, if that is the split column
    named_split: str = ""  # what the table's own path says
    obeys_marks: bool = True  # of a split, a rejection or a failed download
    downloads: bool = False  # the pictures that it names by URL
    is_all_remote: bool = False  # in its first rows
    shares_text: bool = False  # a group's one row with a caption or a label may speak for its others
    keeps_rows: bool = False  # each of `rows_of` is a sample, whose caption is its number
    unused: tuple[str, ...] = ()
    guesses: tuple[str, ...] = ()  # for the user to check

    def describe(self, findings: Findings) -> None:
        self.fields.describe_columns(findings)
        if self.file.sheet:
            names = (repr(each.sheet) for each in (self.file, *self.file.more_sheets))
            findings.state(f"sheet: {', '.join(names)}", "data.sheet")
        if self.root and not self.is_all_remote:
            where = f"any below {self.root}" if self.anywhere else self.root
            findings.state(f"image folder: {where}", "data.image_root")
        if self.folder:
            findings.state(f"each image's own folder: {self.folder!r}")
        if separator := self.file.separator:
            shown = "tab" if separator == "\t" else repr(separator)
            findings.state(f"separator: {shown}", "data.separator")
        if self.unused:
            shown = ", ".join(repr(name[:60]) for name in self.unused[:12])
            findings.state(f"unused columns ({len(self.unused)}): {shown}")
        findings.note(*self.guesses)


@dataclass(frozen=True)
class FolderLayout:
    """The mappings go by a subfolder's path from `path`."""

    path: str
    fields: Fields
    tables: tuple[TableLayout, ...] = ()  # if there are any, they alone are read
    suffixes: tuple[str, ...] = ()  # of the files beside the pictures that are read
    reads_one_file: bool = False  # of those, for each picture
    labels: dict[str, str] = field(default_factory=dict)
    captions: dict[str, str] = field(default_factory=dict)  # for pictures with no caption file
    texts: dict[str, str] = field(default_factory=dict)  # the folder of their .txt files, if it is another
    boxes: dict[str, str] = field(default_factory=dict)  # their files of boxes, like `labels/train/*.txt`
    class_list: str = ""  # names the boxes' classes
    reads_dicom: bool = False
    splits: dict[str, str] = field(default_factory=dict)
    stated_keys: tuple[str, ...] = ()  # that chose the labels, or all of the splits
    images: int = 0
    passed_over: dict[str, int] = field(default_factory=dict)
    remarks: tuple[str, ...] = ()

    def describe(self, findings: Findings) -> None:
        for table in self.tables:
            findings.state(f"table: {table.file.path}")
            table.describe(findings)
        if names := sorted(set(self.labels.values())):
            like = ", ".join(map(repr, names[:3]))
            findings.state(f"label: the names of the folders, like {like} (data.label_key)")
        findings.uses(*self.stated_keys)
        if self.texts:
            findings.state(f"caption files: in other folders, like {next(iter(self.texts.values()))}/")
        if self.boxes:
            like = next(iter(self.boxes.values()))
            findings.state(f"label: the classes of the boxes in {like}", "data.label_key")
            findings.uses("data.multi_label")
            findings.class_list = self.class_list
        if self.captions:
            findings.state("caption of an image with no caption file: its folder's name, without the count")
        for remark in self.remarks:
            findings.state(remark)
        findings.passed_over.update(self.passed_over)


Layout = TableLayout | FolderLayout


def layout_name(path: str, data: DataConfig) -> str:
    """What a run stores a layout by. Only the keys that are set count, so a new key changes no name."""
    keys = {name: value for name, value in vars(data).items() if name.endswith("_key") or name in _DECIDING}
    keys["image_root"] = data.image_root and local_path(data.image_root)
    keys |= {"keep_markup": data.keep_markup or None, "flag_values": Fields.stated(data).flag_values}
    return digest_of(path, sorted(item for item in keys.items() if item[1] not in (None, ())))


def as_pattern(group_key: str | None) -> str | None:
    if not group_key or "(" not in group_key:
        return None
    try:
        return group_key if re.compile(group_key).groups else None
    except re.error as error:
        raise DataError(f"data.group_key={group_key} is not a regular expression: {error}.") from None


class Role(NamedTuple):
    """What a location is for, by the key that names it."""

    key: str
    is_training: bool

    @property
    def split_key(self) -> str:
        return "data.split" if self.is_training else "data.val_split"

    def naming(self, location: str, kind: str) -> dict[str, Any]:
        return ({"data": kind} if self.key == "data.train" else {}) | {self.key: location}


TRAINING, VALIDATION = Role("data.train", True), Role("data.val", False)


class Reading(NamedTuple):
    value: Any
    meaning: str
    overrides: dict[str, Any]  # that choose it


@dataclass(frozen=True)
class Context:
    """What every detector is given."""

    data: DataConfig
    role: Role

    @property
    def splits(self) -> tuple[str, ...]:
        return self.data.split if self.role.is_training else self.data.val_split

    def stated(self, of_members: bool = False) -> Fields:
        return Fields.stated(self.data, of_members)

    def ask(self, what: str, readings: Sequence[Reading], where: str) -> None:
        """Stop if the first reading has rivals."""
        if len(readings) > 1:
            self.doubt(ambiguity(what, readings, where))

    def doubt(self, error: DataError) -> None:
        """Stop, though there is a reading to go on with. `migration.py` goes on, for a run that has begun."""
        raise error


def choose(what: str, readings: Sequence[Reading], where: str) -> Any:
    """The value of the only reading."""
    if len(readings) > 1:
        raise ambiguity(what, readings, where)
    return readings[0].value


def ambiguity(what: str, readings: Sequence[Reading], where: str) -> AmbiguousData:
    offered = [
        (each.meaning, [f"{key}={as_typed(key, value)}" for key, value in each.overrides.items()])
        for each in readings[:_MOST_OFFERED]
    ]
    meanings = " or ".join(meaning for meaning, _ in offered)
    if len(readings) > len(offered):
        meanings += f", or one of {len(readings) - len(offered):,} more"
    return AmbiguousData(f"In {where}, the {what} could be {meanings}.", offered)
