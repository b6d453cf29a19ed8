"""Turns class labels into captions."""

import os
from dataclasses import dataclass, replace

import numpy as np

from clipft.config.schema import DataConfig
from clipft.data.io_errors import reading
from clipft.data.sample import BadSample, Sample
from clipft.data.sources.captions import is_class_number
from clipft.data.sources.text import decode_text
from clipft.data.storage.part import FetchEvents, Part
from clipft.errors import DataError
from clipft.reporting import console
from clipft.util.hashing import digest_of
from clipft.util.locations import local_path


@dataclass(frozen=True)
class Labeller:
    template: str
    class_names: tuple[str, ...] = ()

    @classmethod
    def from_config(cls, data: DataConfig) -> "Labeller":
        names = data.class_names
        return cls(data.template, _names_in(names[0], data.encoding) if len(names) == 1 else names)

    def apply(self, sample: Sample) -> Sample:
        """Replace a class number with its name. A sample with no caption gets one from the template."""
        if sample.label is None:
            return sample
        try:
            labels = list(dict.fromkeys(map(self._name, sample.labels)))
        except BadSample as problem:
            return replace(sample, problem=str(problem))
        return replace(
            sample,
            label=labels[0],
            captions=sample.captions or tuple(self.template.replace("{}", label) for label in labels),
            extras={**sample.extras, "labels": labels} if "labels" in sample.extras else sample.extras,
        )

    def _name(self, label: str) -> str:
        if self.class_names and is_class_number(label):
            if int(label) >= len(self.class_names):
                raise BadSample(
                    f"class {label} has no name: data.class_names covers 0 to {len(self.class_names) - 1}"
                )
            label = self.class_names[int(label)]
        return " ".join(label.replace("_", " ").split())


class NamedClasses(Part):
    """Another part, with the class numbers that a file beside it names."""

    def __init__(self, whole: Part, names: tuple[str, ...]) -> None:
        self.whole, self.labeller = whole, Labeller("{}", names)
        self.source, self.count, self.staged = whole.source, whole.count, whole.staged
        self.identity = digest_of(whole.identity, names)

    @classmethod
    def each(cls, parts: list[Part], path: str, encoding: str | None) -> list[Part]:
        names = _names_in(path, encoding)
        return [cls(part, names) for part in parts]

    def sample(self, row: int) -> Sample:
        sample = self.whole.sample(row)
        return replace(self.labeller.apply(sample), captions=sample.captions)

    def open(self, events: FetchEvents) -> Part:
        return NamedClasses(self.whole.open(events), self.labeller.class_names)

    def picture_digests(self) -> np.ndarray:
        return self.whole.picture_digests()


def _names_in(location: str, encoding: str | None) -> tuple[str, ...]:
    if not os.path.isfile(path := local_path(location)):
        raise DataError(f"data.class_names: {path} is not a file. Give a file, or a list of names.")
    notes: list[str] = []
    with reading(path), open(path, "rb") as file:
        text = decode_text(file.read(), encoding, notes)
    for note in notes:
        console.warn(f"{path}: {note}")
    return tuple(map(str.strip, text.strip().splitlines()))
