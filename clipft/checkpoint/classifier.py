"""`classifier.json` and `classifier.npz`: what turns a model's picture embeddings into labels. No torch."""

import zipfile
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from clipft.checkpoint.format import refuse_newer
from clipft.errors import ConfigError
from clipft.util import files

FORMAT = 1
SETTINGS, ARRAYS = "classifier.json", "classifier.npz"
_TOP = 5
RIVAL_SHARE = 0.25  # a softmax shares its probability out among a picture's labels


def prompts_for(name: str, templates: list[str]) -> list[str]:
    return [template.replace("{}", " ".join(name.replace("_", " ").split())) for template in templates]


@dataclass(frozen=True)
class Classifier:
    """Each array has a row for each class. All but the first three fields belong to one set of weights."""

    classes: list[str]  # as the data spells them
    templates: list[str]  # of the prompts, with `{}` for the name
    multi_label: bool = False
    scale: float | None = None  # of the cosines, before the softmax
    calibrated_on: int = 0  # held-out pictures
    embeddings: np.ndarray | None = field(default=None, compare=False)  # of the prompts, averaged
    biases: np.ndarray | None = field(default=None, compare=False)  # with these, each class has a sigmoid
    # A picture gets no label if its cosine to its best class's centre is below that class's threshold.
    centres: np.ndarray | None = field(default=None, compare=False)
    thresholds: np.ndarray | None = field(default=None, compare=False)
    typical: np.ndarray | None = field(default=None, compare=False)  # the median of that cosine

    @property
    def prompts(self) -> list[list[str]]:
        return [prompts_for(name, self.templates) for name in self.classes]

    @classmethod
    def read(cls, folder: Path) -> "Classifier | None":
        if not (folder / SETTINGS).is_file():
            return None
        settings = files.read_json(folder / SETTINGS)
        refuse_newer(folder / SETTINGS, settings, FORMAT)
        try:
            del settings["format"]
            with np.load(folder / ARRAYS) as arrays:
                return cls(**settings, **arrays)
        except (OSError, ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile):
            raise ConfigError(
                f"{folder / SETTINGS} or its {ARRAYS} is damaged or missing. Copy both again."
            ) from None

    def write(self, folder: Path) -> None:
        arrays = self._arrays()
        with files.replacing(folder / ARRAYS) as temporary, temporary.open("wb") as file:
            np.savez(file, **arrays)
        settings = {each.name: getattr(self, each.name) for each in fields(self) if each.compare}
        files.write_json(folder / SETTINGS, {"format": FORMAT, **settings})

    def for_other_weights(self) -> "Classifier":
        return Classifier(self.classes, self.templates, self.multi_label)

    def among(self, rows: list[int]) -> "Classifier":
        return replace(
            self,
            classes=[self.classes[row] for row in rows],
            **{name: array[rows] for name, array in self._arrays().items()},
        )

    def confidences(self, images: np.ndarray) -> np.ndarray:
        """[pictures, classes], from unit rows."""
        assert self.embeddings is not None and self.scale is not None
        logits = self.scale * (images @ self.embeddings.T).astype(np.float64)
        if self.biases is not None:
            return np.exp(-np.logaddexp(0, -logits - self.biases))
        return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))

    def records(self, images: np.ndarray, tolerance: float = 1.0) -> list[dict[str, Any]]:
        """Each picture's `label`, `confidence` and `top`, and with several labels a picture its `labels`."""
        records = []
        for image, confidences in zip(images, self.confidences(images), strict=True):
            order = np.argsort(-confidences, kind="stable")
            count = self._label_count(confidences) if self._is_familiar(image, order[0], tolerance) else 0
            top = [
                {"label": self.classes[row], "confidence": float(confidences[row])}
                for row in order[: max(_TOP, count)]
            ]
            record: dict[str, Any] = dict(top[0]) if count else {"label": None, "confidence": 0.0}
            if self.multi_label:
                record["labels"] = [each["label"] for each in top[:count]]
            records.append(record | {"top": top})
        return records

    def _label_count(self, confidences: np.ndarray) -> int:
        if not self.multi_label:
            return 1
        least = RIVAL_SHARE * confidences.max() if self.biases is None else 0.5
        return max(1, int((confidences >= least).sum()))

    def _is_familiar(self, image: np.ndarray, row: int, tolerance: float) -> bool:
        if self.centres is None or self.thresholds is None or self.typical is None:
            return True
        typical = self.typical[row]
        return bool(typical - image @ self.centres[row] <= tolerance * (typical - self.thresholds[row]))

    def _arrays(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
