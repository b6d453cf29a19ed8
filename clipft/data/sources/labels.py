"""Names each class, by the reading of `data.class_names` that fits, and turns labels into captions."""

import contextlib
import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import yaml

from clipft.config.recipes import as_typed
from clipft.config.schema import DataConfig
from clipft.config.yaml_files import TextLoader
from clipft.data.sample import BadSample, Sample, reading
from clipft.data.sources.cells import is_class_number, texts_in
from clipft.data.sources.encoding import decode_text
from clipft.data.sources.storage import archives
from clipft.errors import AmbiguousData, DataError
from clipft.reporting import console
from clipft.util.locations import local_path

NO_CLASS = "a photo of something else."
FROM_ZERO, _FROM_ONE = "in order from 0", "in order from 1"
_HOLDERS = ("id2label", "label2id", "names", "classes", "labels", "categories", "class_names")
_PAIR = re.compile(r"""["'{]*([^=]+?)["']?\s*=\s*(.+)|["'{]*([^\s:"']+)["']?(?::\s*|\s+)(.+)""")
_NUMBERED = re.compile(r"(\d+)\s*[.)-]\s*(?=[^\d\s])")  # `1. cat`, `1) cat`, `1 - cat`
_NAME_COLUMN = re.compile(r"((class|label|category|display)[ _]?)?name", re.IGNORECASE)
_SYNSET = re.compile(r"n\d{8}")
_MOST_COLUMNS, _MOST_OFFERED = 6, 30

Names = dict[str, str]  # by `_key` of the label


@dataclass(frozen=True)
class Labeller:
    template: str
    name_lines: tuple[str, ...] = ()  # of `data.class_names`, for the fingerprint; the `Catalog` applies them

    @classmethod
    def from_config(cls, data: DataConfig) -> "Labeller":
        names = data.class_names
        is_file = len(names) == 1 and ("=" not in names[0] or archives.is_file(names[0]))
        return cls(data.template, names_in(names[0], data.encoding) if is_file else names)

    def apply(self, sample: Sample) -> Sample:
        """A sample with no caption gets one from the template."""
        sample = relabelled(self.name, sample)
        if sample.captions or sample.problem:
            return sample
        return replace(sample, captions=(NO_CLASS,) if sample.has_no_class else self.prompts(sample))

    def prompts(self, sample: Sample) -> tuple[str, ...]:
        return tuple(self.template.replace("{}", label) for label in sample.labels)

    def name(self, label: str) -> str:
        return " ".join(label.replace("_", " ").split())


def relabelled(rename: Callable[[str], str], sample: Sample) -> Sample:
    if sample.label is None:
        return sample
    try:
        labels = list(dict.fromkeys(map(rename, sample.labels)))
    except BadSample as problem:
        return replace(sample, problem=str(problem))
    extras = {**sample.extras, "labels": labels} if "labels" in sample.extras else sample.extras
    return replace(sample, label=labels[0], extras=extras)


def class_of(label: str) -> str:
    """The same for labels that differ only in case, spacing or underscores."""
    return re.sub(r"[\s_]+", "", label.casefold())


def names_in(location: str, encoding: str | None) -> tuple[str, ...]:
    if not archives.is_file(path := local_path(location)):
        raise DataError(f"data.class_names: {path} is not a file. Give a file, or a list of names.")
    notes: list[str] = []
    with reading(path), archives.open_file(path) as file:
        text = decode_text(file.read(), encoding, notes)
    for note in notes:
        console.warn(f"{path}: {note}")
    is_indented = path.lower().endswith((".yaml", ".yml"))
    return tuple(map(str.rstrip if is_indented else str.strip, text.strip().splitlines()))


def name_of(names: Names, label: str) -> str:
    """A word that has no name of its own is one already."""
    if (
        (name := names.get(_key(label))) is None
        and is_class_number(_key(label))
        and label not in names.values()
    ):
        raise BadSample(f"class {label} has no name in data.class_names")
    return label if name is None else name


def in_order(names: Sequence[str], first: int = 0) -> Names:
    return {str(number): name for number, name in enumerate(names, first)}


def readings_of(lines: Sequence[str]) -> dict[str, Names]:
    """Every way to read them, by a description. A mapping goes before a plain list."""
    rows, names = _rows_and_names(lines)
    found: dict[str, Names] = {}
    width = min(max(map(len, rows), default=0), _MOST_COLUMNS)
    for key in range(width):
        others = [column for column in range(width) if column != key]
        if others:
            column = max(others, key=lambda column: _naming(rows, column))
            pairs = {_key(row[key]): row[column] for row in rows if len(row) > max(key, column)}
            is_backwards = not _is_typed(lines) and 2 * _wordiness(rows, column) < _wordiness(rows, key)
            if len(pairs) >= len(rows) - 1 and not is_backwards:  # the first says that the column holds ids
                found[f"column {key + 1} is the label, and column {column + 1} its name"] = _tidied(pairs)
    return found | ({FROM_ZERO: in_order(names), _FROM_ONE: in_order(names, 1)} if names else {})


def fitting(readings: dict[str, Names], labels: Collection[str], is_whole: bool) -> str:
    """The description of the reading that fits. `is_whole` says that the data has no other labels."""
    keys = set(map(_key, labels))
    coded = {key for key in keys if re.search(r"\d", key)}
    mappings = {how: names for how, names in readings.items() if how not in (FROM_ZERO, _FROM_ONE)}
    for how, names in sorted(mappings.items(), key=lambda item: -len(keys & item[1].keys())):
        # Words may keep their own names. A code needs one, unless it is the name of another label.
        unnamed = keys - names.keys() - set(map(_key, names.values()))
        if unnamed != keys and not unnamed & coded:
            return how
    listed = list(readings.get(FROM_ZERO, {}).values())
    numbers = {int(key) for key in keys if is_class_number(key)}
    if nearest := next((names for names in mappings.values() if len(keys & names.keys()) > 1), None):
        missing = min(label for label in labels if _key(label) in coded - nearest.keys())
        raise DataError(f"data.class_names has no name for the label {missing}. Add one.")
    if not numbers and keys <= set(map(_key, listed)):
        return FROM_ZERO
    if not numbers:
        raise _no_numbers(sorted(labels), listed)
    low, high, count = min(numbers), max(numbers), len(listed)
    if low > 0 and "-1" in keys:
        raise DataError("A list in data.class_names cannot name the label -1. Write it like [-1=no,1=yes].")
    if low > 0 and high == count:
        return _FROM_ONE
    # Labels with gaps are a part of a larger set. Most of a set from 1 on could lack its last class, or 0.
    has_gaps = len(numbers) <= high - low and (low == 0 or 2 * len(numbers) <= count)
    is_part = not is_whole or low > 1 or low == high or has_gaps
    if high < count and (is_part or (low, high) == (0, count - 1) or "background" in listed[0].lower()):
        return FROM_ZERO
    raise DataError(
        f"data.class_names does not fit the labels: it lists {count:,} names, and they run from {low} to "
        f"{high}.\nRemove any header or spare name, or give each name its label, as in "
        f"data.class_names=[{low}=cat,{low + 1}=dog] or on lines like `{low} cat`."
    )


def _no_numbers(labels: list[str], names: list[str]) -> DataError:
    problem = f"data.class_names has no effect on labels like '{labels[0]}': it names none of them."
    if len(labels) != len(names) or len(names) > _MOST_OFFERED:
        return DataError(f"{problem}\nGive each name its label, as in data.class_names=[{labels[0]}=NAME,…].")
    pairs = [f"{label}={name}" for label, name in zip(labels, names, strict=True)]
    typed = [f"data.class_names={as_typed('', pairs)}"]
    return AmbiguousData(problem, [("names in the alphabetical order of the labels", typed)])


def _key(label: str) -> str:
    number = label.removesuffix(".0")  # as pandas writes a column that has an empty cell
    return str(int(number)) if is_class_number(number) else class_of(label)


def _rows_and_names(lines: Sequence[str]) -> tuple[list[list[str]], list[str]]:
    """As the rows of a table, and as a plain list. Either may be empty."""
    text = "\n".join(lines)
    if text.startswith(("{", "[", "- ")) or re.search(rf"(?m)^\s*({'|'.join(_HOLDERS)}):", text):
        with contextlib.suppress(yaml.YAMLError, RecursionError):
            return _from_document(_parsed(text))
    lines = [line.strip() for line in lines]
    filled = list(filter(None, lines))
    if not _is_typed(lines):
        for separator in "\t;,|":
            every = map(texts_in, csv.reader((f"{line}\n" for line in filled), delimiter=separator))
            rows = [row for row in every if len(row) > 1]  # without a title or a blank row
            if 2 * len(rows) >= len(filled) and not all(re.match(r"(n?\d+):? ", row[0]) for row in rows):
                has_index = re.match(rf"(?i)[{separator}].*(\b|_)(id|label)\b", text) and len(rows[0]) > 1
                return [row[-len(rows[0]) :] for row in rows] if has_index else rows, lines  # pandas' own
        if all(map(_NUMBERED.match, filled)):
            filled = [_NUMBERED.sub(r"\1 ", line, count=1) for line in filled]
    matches = [match for match in map(_PAIR.fullmatch, filled) if match]
    rows = [texts_in([match[1] or match[3], match[2] or match[4]]) for match in matches]
    if len(rows) < len(filled):
        return [], lines
    if _is_typed(lines):
        return rows, []
    numbered = [line.rsplit(None, 1)[::-1] for line in filled]  # `tabby cat 3`
    if all(is_class_number(row[0]) for row in numbered) and not is_class_number(rows[0][0]):
        rows = numbered
    # A space alone also stands inside a name, as in `red fox` and `2 euro`.
    has_ids = all(re.search(r"\d", row[0]) for row in rows) or all(":" in line for line in filled)
    return rows if has_ids and len({row[-1] for row in rows}) > 0.9 * len(rows) else [], lines


def _is_typed(lines: Sequence[str]) -> bool:
    return all("=" in line for line in lines if line)


def _parsed(text: str) -> object:
    """YAML also reads what Python prints."""
    with contextlib.suppress(ValueError):
        return json.loads(text)
    with contextlib.suppress(ValueError):
        return [json.loads(line) for line in text.splitlines() if line]
    return yaml.load(text, TextLoader)


def _from_document(document: object) -> tuple[list[list[str]], list[str]]:
    if isinstance(document, dict):
        inner = (document[name] for name in _HOLDERS if isinstance(document.get(name), dict | list))
        document = next(inner, document)
    if isinstance(document, dict):
        return [[str(key), *_cells(value)] for key, value in document.items()], []
    items = document if isinstance(document, list) else []
    if any(isinstance(item, dict | list) for item in items):
        return [list(_cells(item)) for item in items], []
    return [], [str(item) for item in items]


def _cells(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        value = [value[name] for name in value if re.fullmatch(r"(.*_)?(id|index|name)|label", str(name))]
    yield from texts_in(value)


def _naming(rows: Sequence[Sequence[str]], column: int) -> tuple[bool, int, int]:
    """How likely a column is to hold the names, beside one of codes, descriptions or broader classes."""
    is_called_so = any(map(_NAME_COLUMN.fullmatch, rows[0][column : column + 1]))
    wordiness, different = _wordiness(rows, column), {row[column] for row in rows if len(row) > column}
    return is_called_so and 2 * wordiness >= len(rows) - 1, wordiness, len(different)


def _wordiness(rows: Sequence[Sequence[str]], column: int) -> int:
    """How many different names a column holds. Numbers and ids are none."""
    cells = {row[column] for row in rows[len(rows) > 2 :] if len(row) > column}  # the first may be a header
    return sum(not re.fullmatch(r"\w?[\d.]+|[/\\]\S+", cell) for cell in cells)


def _tidied(names: Names) -> Names:
    """Without CUB's `001.`, and with only the first of WordNet's synonyms where that tells a class apart."""
    if all(re.match(r"\d+\.\D", name) for name in names.values()):
        return {key: name.partition(".")[2].strip() for key, name in names.items()}
    firsts = {key: name.partition(",")[0] for key, name in names.items() if _SYNSET.fullmatch(key)}
    uses = Counter(firsts.values())
    return names | {key: name for key, name in firsts.items() if uses[name] == 1}
