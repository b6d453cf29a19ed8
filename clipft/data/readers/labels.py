"""Gives class numbers their names and each class one spelling, and turns labels into captions."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from clipft.config.schema import DataConfig
from clipft.data.io_errors import reading
from clipft.data.readers.cells import is_class_number
from clipft.data.readers.text import decode_text
from clipft.data.sample import BadSample, Sample
from clipft.errors import DataError
from clipft.reporting import console
from clipft.util.locations import local_path


@dataclass(frozen=True)
class Labeller:
    template: str
    class_names: tuple[str, ...] = ()

    @classmethod
    def from_config(cls, data: DataConfig) -> "Labeller":
        names = data.class_names
        return cls(data.template, names_in(names[0], data.encoding) if len(names) == 1 else names)

    def apply(self, sample: Sample) -> Sample:
        """Replace a class number with its name. A sample with no caption gets one from the template."""
        sample = relabelled(self.name, sample)
        if sample.captions or not sample.labels or sample.problem:
            return sample
        return replace(sample, captions=tuple(self.template.replace("{}", label) for label in sample.labels))

    def name(self, label: str) -> str:
        if self.class_names and is_class_number(label):
            if int(label) >= len(self.class_names):
                raise BadSample(
                    f"class {label} has no name: data.class_names covers 0 to {len(self.class_names) - 1}"
                )
            label = self.class_names[int(label)]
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
    if not os.path.isfile(path := local_path(location)):
        raise DataError(f"data.class_names: {path} is not a file. Give a file, or a list of names.")
    notes: list[str] = []
    with reading(path):
        text = decode_text(Path(path).read_bytes(), encoding, notes)
    for note in notes:
        console.warn(f"{path}: {note}")
    return tuple(map(str.strip, text.strip().splitlines()))
