"""A data set's embeddings, and the three tasks that they are scored on."""

from dataclasses import dataclass, field

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from clipft.inference.scores import Task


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

    def labels(self) -> list[list[int]]:
        """Each picture's classes."""
        labels: list[list[int]] = [[] for _ in self.images]
        for picture, row in dict.fromkeys(map(tuple, self.labelled.tolist())):
            labels[picture].append(row)
        return labels

    @property
    def labelled_pictures(self) -> np.ndarray:
        """The picture behind each query of `zero_shot`."""
        return np.unique(self.labelled[:, 0])

    def tasks(self, size: int | None = None) -> dict[str, Task]:
        """With `size`, the embeddings are truncated to it."""
        image, text, prompts = (
            F.normalize(rows[..., :size], dim=-1) if size else rows
            for rows in (self.images, self.texts, self.prompts)
        )
        first_pictures = self.pairs[np.unique(self.pairs[:, 1], return_index=True)[1], 0]
        tasks = {
            "image_to_text": Task(image, text, self.pairs, self.clusters),
            "text_to_image": Task(text, image, self.pairs[:, ::-1], self.clusters[first_pictures]),
        }
        if self.classes:
            pictures = self.labelled_pictures
            positives = np.stack(
                [np.searchsorted(pictures, self.labelled[:, 0]), self.labelled[:, 1]], axis=1
            )
            queries = image if len(pictures) == len(image) else image[pictures.tolist()]
            tasks["zero_shot"] = Task(
                queries, F.normalize(prompts.mean(1)), positives, self.clusters[pictures]
            )
        return tasks
