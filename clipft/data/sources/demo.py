"""Generated pictures with captions, for trying clipft with no download: a shape on a plain background."""

import io
import itertools
import random
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from clipft.data.sample import Sample
from clipft.data.sources.storage.index import Part
from clipft.util.hashing import digest_of, draw

TRAINING_SAMPLES = 1920
SIDE = 64
COLOURS = {
    "red": (225, 35, 35),
    "green": (35, 175, 55),
    "blue": (40, 75, 235),
    "yellow": (240, 225, 40),
    "purple": (165, 50, 205),
    "cyan": (45, 220, 225),
}
BACKGROUNDS = {"black": (20, 20, 20), "grey": (125, 125, 125), "white": (235, 235, 235)}
# Half the width and half the height, as shares of the picture.
SHAPES = {"dot": (0.15, 0.15), "square": (0.33, 0.33), "bar": (0.42, 0.11), "pillar": (0.11, 0.42)}
SCENES = tuple(itertools.product(COLOURS, SHAPES, BACKGROUNDS))


@dataclass(frozen=True, slots=True)
class DemoPicture:
    scene: int
    seed: int

    @property
    def caption(self) -> str:
        return "a {} {} on {}".format(*SCENES[self.scene])

    def read(self) -> bytes:
        colour, shape, background = SCENES[self.scene]
        rng = random.Random(self.seed)

        def near(value: float, spread: float) -> int:
            return round(value + spread * (2 * rng.random() - 1))

        image = Image.new("RGB", (SIDE, SIDE), tuple(near(level, 15) for level in BACKGROUNDS[background]))
        x, y = near(SIDE / 2, 4), near(SIDE / 2, 4)
        across, down = (near(share * SIDE, 1.5) for share in SHAPES[shape])
        pen = ImageDraw.Draw(image)
        paint = pen.ellipse if shape == "dot" else pen.rectangle
        paint(
            (x - across, y - down, x + across, y + down), tuple(near(level, 15) for level in COLOURS[colour])
        )
        file = io.BytesIO()
        image.save(file, "BMP")
        return file.getvalue()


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
