"""Gives each class one spelling, and turns labels into captions."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from clipft.config.schema import DataConfig
from clipft.data.sample import BadSample, Sample, reading
from clipft.data.sources.encoding import decode_text
from clipft.data.sources.storage import archives
from clipft.errors import DataError
from clipft.reporting import console
from clipft.util.locations import local_path

NO_CLASS = "a photo of something else."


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
