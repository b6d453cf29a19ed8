"""Generated pictures with captions, for trying clipft with no download."""

import numpy as np

from clipft.data.sample import Sample
from clipft.data.sources.drawing import SCENES, DemoPicture
from clipft.data.storage.part import Part
from clipft.util.hashing import digest_of, draw

TRAINING_SAMPLES = 1920


class DemoPart(Part):
    """The held-out set has one new rendering of each scene."""

    def __init__(self, held_out: bool) -> None:
        self.name = "val" if held_out else "train"
        self.source = "demo"
        self.count = len(SCENES) if held_out else TRAINING_SAMPLES
        self.identity = digest_of("demo", self.name, self.count, SCENES)

    def sample(self, row: int) -> Sample:
        picture = DemoPicture(row % len(SCENES), draw("demo", self.name, row))
        return Sample(f"{self.name}/{row:04d}", self.source, picture, (picture.caption,))

    def picture_digests(self) -> np.ndarray:
        return np.arange(self.count or 0, dtype=np.uint64)
