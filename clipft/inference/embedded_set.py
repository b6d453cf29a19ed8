"""A data set's embeddings, and the tasks that they are scored on."""

from dataclasses import dataclass, field

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from clipft.inference.scores import Matches, Task


@dataclass(frozen=True)
class EmbeddedSet:
    """Each distinct picture, and each caption that the model can tell from the others, has one row."""

    keys: list[str]
    image_ids: list[int]
    clusters: np.ndarray
    images: Tensor
    captions: list[str]
    texts: Tensor
    pairs: np.ndarray  # (picture, caption) rows
    classes: list[str]
    prompts: Tensor  # [classes, templates, width]
    labelled: np.ndarray  # (picture, class) rows
    class_rows: dict[str, int] = field(default_factory=dict)  # by `class_of` each name
    has_own_captions: bool = False  # most labelled pictures do, so those are trained and not the labels
    matches: Matches | None = None

    def labels(self) -> list[list[int]]:
        """Each picture's classes."""
        labels: list[list[int]] = [[] for _ in self.images]
        for picture, row in dict.fromkeys(map(tuple, self.labelled.tolist())):
            labels[picture].append(row)
        return labels

    def pictures_of(self, task: str) -> np.ndarray:
        """The picture behind each query of `zero_shot` or `image_to_text`."""
        return np.unique((self.labelled if task == "zero_shot" else self.pairs)[:, 0])

    def cut_matches(self, size: int | None) -> Matches | None:
        return self.matches and self.matches._replace(pictures=_cut(self.images, size))

    def tasks(self, size: int | None = None) -> dict[str, Task]:
        """Those that need a text. With `size`, the embeddings are truncated to it."""
        if not self.captions:
            return {}
        image, text, prompts = (_cut(rows, size) for rows in (self.images, self.texts, self.prompts))

        def asked_by_pictures(name: str, candidates: Tensor, right: np.ndarray) -> Task:
            pictures = self.pictures_of(name)
            positives = np.stack([np.searchsorted(pictures, right[:, 0]), right[:, 1]], axis=1)
            queries = image if len(pictures) == len(image) else image[pictures.tolist()]
            return Task(queries, candidates, positives, self.clusters[pictures])

        first_pictures = self.pairs[np.unique(self.pairs[:, 1], return_index=True)[1], 0]
        tasks = {
            "image_to_text": asked_by_pictures("image_to_text", text, self.pairs),
            "text_to_image": Task(text, image, self.pairs[:, ::-1], self.clusters[first_pictures]),
        }
        if self.classes:
            tasks["zero_shot"] = asked_by_pictures("zero_shot", F.normalize(prompts.mean(1)), self.labelled)
        return tasks


def _cut(rows: Tensor, size: int | None) -> Tensor:
    return F.normalize(rows[..., :size], dim=-1) if size else rows
