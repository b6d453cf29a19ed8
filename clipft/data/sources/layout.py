"""How a source is read. It is detected once, and a run stores it as JSON."""

import re
from dataclasses import dataclass, field
from typing import Literal

from clipft.config.schema import DataConfig
from clipft.data.sources.storage.index import Findings
from clipft.errors import DataError
from clipft.util.hashing import digest_of
from clipft.util.locations import local_path

_DECIDING = ("caption_lines", "encoding", "exclude", "label_separator", "multi_label", "separator", "sheet")


@dataclass(frozen=True)
class Fields:
    """The columns, members or JSON fields that hold each thing. This is all the layout that shards need."""

    image: str | None = None
    captions: tuple[str, ...] = ()
    label: str | None = None
    flags: tuple[str, ...] = ()  # a column of 0 and 1 for each class
    negatives: str | None = None
    split: str | None = None
    group: str | None = None
    group_pattern: str | None = None
    encoding: str | None = None  # of text that is not Unicode
    lines: str | None = None  # `data.caption_lines`
    multi_label: bool | None = None
    label_separator: str | None = None
    probe: bool = False  # for a manifest; see `picture_digest`

    @classmethod
    def of_members(cls, data: DataConfig) -> "Fields":
        """For files that bear a picture's name. Where a key is not set, `sidecars.py` has the rule."""

        def suffix(name: str | None) -> str | None:
            return name.lower().lstrip(".") if name else None

        return cls(
            image=suffix(data.image_key),
            captions=tuple(suffix(name) or "" for name in data.caption_key),
            label=suffix(data.label_key),
            negatives=suffix(data.negative_key),
            group=suffix(data.group_key),
            group_pattern=as_pattern(data.group_key),
            encoding=data.encoding,
            lines=data.caption_lines,
            multi_label=data.multi_label,
            label_separator=data.label_separator,
        )

    @property
    def names(self) -> list[str]:
        names = self.image, *self.captions, self.label, *self.flags, self.negatives, self.split, self.group
        return [name for name in names if name]

    def describe_columns(self, findings: Findings) -> None:
        columns = {"image": self.image, "caption": self.captions, "label": self.label, "group": self.group}
        for purpose, named in columns.items():
            if names := [named] if isinstance(named, str) else named:
                findings.state(f"{purpose} column: {', '.join(map(repr, names))}", f"data.{purpose}_key")
        if self.flags:
            findings.state(f"labels: the columns that hold 1, of {', '.join(map(repr, self.flags[:10]))}")
        if self.split:
            findings.state(f"split column: {self.split!r}")
        if self.captions:
            findings.uses("data.caption_lines")
        if self.label or self.flags:
            findings.uses("data.multi_label", "data.label_separator")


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
    return digest_of(path, sorted(item for item in keys.items() if item[1] not in (None, ())))


def as_pattern(group_key: str | None) -> str | None:
    if not group_key or "(" not in group_key:
        return None
    try:
        return group_key if re.compile(group_key).groups else None
    except re.error as error:
        raise DataError(f"data.group_key={group_key} is not a regular expression: {error}.") from None
