"""Turns class labels into captions."""

import os
from dataclasses import dataclass, replace

from clipft.config.schema import DataConfig
from clipft.data.io_errors import reading
from clipft.data.sample import BadSample, Sample
from clipft.data.sources.text import decode_text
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
        if len(names) == 1:
            path = local_path(names[0])
            if not os.path.isfile(path):
                raise DataError(f"data.class_names: {path} is not a file. Give a file, or a list of names.")
            notes: list[str] = []
            with reading(path), open(path, "rb") as file:
                text = decode_text(file.read(), data.encoding, notes)
            for note in notes:
                console.warn(f"{path}: {note}")
            names = tuple(map(str.strip, text.strip().splitlines()))
        return cls(data.template, names)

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


def is_class_number(label: str) -> bool:
    return label.isascii() and label.isdigit() and len(label) < 10
