"""The data of the runs and shards in `fixtures/`. It may never change."""

import random
from pathlib import Path

LABELS = ["red_dot", "blue bar", "green square", "Red Dot", "reddot", "red|blue"]


def picture(number):
    """PPM, whose bytes no library affects, and large enough that the first release hashed only a part."""
    return b"P6 40 40 255 " + random.Random(number).randbytes(40 * 40 * 3)


def write_table(folder):
    """With labels that are spelt in several ways, and pictures that have two."""
    Path(folder, "images").mkdir(parents=True)
    for number in range(24):
        Path(folder, f"images/{number}.ppm").write_bytes(picture(number))
    rows = [f"images/{number % 24}.ppm,{LABELS[number // 5]}\n" for number in range(30)]
    Path(folder, "labels.csv").write_text("".join(["image,label\n", *rows]))


def write_folder(folder, count=24):
    """With caption files of two lines."""
    Path(folder).mkdir(parents=True)
    for number in range(count):
        Path(folder, f"{number}.ppm").write_bytes(picture(number))
        Path(folder, f"{number}.txt").write_text(
            f"a {LABELS[number % 3]}\non {('black', 'white')[number % 2]}\n"
        )
