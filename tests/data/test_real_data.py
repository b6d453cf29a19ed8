from collections import Counter

import numpy as np
import pytest

from clipft.data.datasets import open_images
from clipft.data.images import opened
from clipft.data.stream.transforms import evaluation_view, training_view
from clipft.errors import DataError
from clipft.util.preprocessing import ImageSpec
from data.kit import evaluate, keys, samples, train

SPEC = ImageSpec((32, 32), (0.5,) * 3, (0.5,) * 3)


@pytest.mark.parametrize(
    ("path", "count"),
    [
        ("shards/dalle2", 14),
        ("shards/webdataset/sample.tgz", 90),
        ("coco/captions.csv", 83),
        ("eurosat/train", 500),
    ],
)
def test_real_sets_train_whole(real_data, load, path, count):
    assert len(keys(train(load(real_data / path), batch_size=64))) == count


@pytest.mark.parametrize(
    ("path", "message"),
    [("shards/clip-retrieval", r"jpg \(4\)"), ("shards/webdataset/tendata.tar", r"ten \(100\)")],
)
def test_real_shards_without_pairs_are_refused(real_data, load, path, message):
    with pytest.raises(DataError, match=f"(?s)no image with a caption.*{message}"):
        load(real_data / path)


def test_coco_keeps_all_its_captions_and_eurosat_its_classes(real_data, load):
    assert sum(len(sample.captions) for sample in samples(load(real_data / "coco/captions.csv"))) == 415
    labels = Counter(sample.label for sample in samples(load(real_data / "eurosat/val")))
    assert (len(labels), labels["sea lake"]) == (10, 30)


def test_all_of_pngsuite_decodes(real_data, cache):
    batches = evaluate(open_images(str(real_data / "images/pngsuite"), cache))
    pictures = {s.key[-12:-4]: image for b in batches for s, image in zip(b.samples, b.images, strict=True)}
    assert len(pictures) == 161
    assert all(image.min() < image.max() for name, image in pictures.items() if name.startswith("bas"))


@pytest.mark.parametrize("view", [evaluation_view, lambda image, spec: training_view(image, spec, 0)])
def test_the_exif_set_decodes_upright(real_data, view):
    def pixels(number):
        with opened((real_data / f"images/exif/Landscape_{number}.jpg").read_bytes()) as image:
            return np.asarray(view(image, SPEC)).astype(int)

    upright = pixels(1)
    assert np.abs(upright - upright[:, ::-1]).mean() > 20
    assert max(np.abs(pixels(number) - upright).mean() for number in range(9)) < 3
