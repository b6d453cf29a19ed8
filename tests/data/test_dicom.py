import io
import sys

import numpy as np
import pytest

from clipft.config.schema import DataConfig
from clipft.data.datasets import open_dataset, open_images
from clipft.data.images import as_viewed, opened
from clipft.data.migration import catalog_of
from clipft.errors import ConfigError, DataError
from data.kit import picture, samples, skips, tar_bytes, write, write_files

pydicom = pytest.importorskip("pydicom")
RAMP = np.arange(256, dtype=np.uint16).reshape(16, 16)


def dicom(values, kind="MONOCHROME2", bits=12, syntax=None, **tags):
    scan = pydicom.Dataset()
    scan.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    scan.set_pixel_data(values, kind, bits)
    scan.update(tags)
    if syntax:
        scan.compress(syntax)
    scan.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def viewed(data, pixel_range):
    with opened(data) as image:
        return np.asarray(as_viewed(image, pixel_range)).astype(int)


@pytest.mark.parametrize(
    ("data", "pixel_range"),
    [
        (dicom(RAMP * 16), (0, 4080)),
        (dicom(RAMP * 2), None),
        (dicom(RAMP * 16, syntax=pydicom.uid.RLELossless), "each"),
        (dicom(4095 - RAMP * 16, "MONOCHROME1"), (0, 4080)),
        (dicom(RAMP * 2, RescaleSlope=2, RescaleIntercept=-1000), (-1000, 20)),
        (dicom(RAMP.astype(np.int16) - 100), (-100, 155)),
        (dicom(np.stack([RAMP, RAMP * 0]).astype(np.uint8), bits=8), None),
        (dicom(np.dstack([RAMP] * 3).astype(np.uint8), "RGB", 8), (0, 4095)),
    ],
    ids=["12 bits", "no range", "compressed", "inverted", "Hounsfield", "signed", "frames", "colour"],
)
def test_a_scan_has_its_full_contrast(data, pixel_range):
    assert abs(viewed(data, pixel_range) - RAMP[..., None]).max() <= 1


@pytest.mark.parametrize("name", ["{}.DCM", "IM000{}", "1.2.840.{}"])
def test_scans_are_found_with_or_without_an_extension(name, tmp_path, load, cache):
    files = [(f"{['clear', 'mass'][n // 2]}/{name.format(n)}", dicom(RAMP + n)) for n in range(4)]
    folder = write_files(tmp_path / "set", [*files, ("DICOMDIR", bytes(128) + b"DICM"), ("LICENSE", "x")])
    assert [each.label for each in samples(load(folder))] == ["clear", "clear", "mass", "mass"]
    assert (skips(load(folder)), open_images(str(folder), cache).size) == ({}, 4)


def test_a_table_may_leave_the_extension_out_and_a_damaged_scan_is_skipped(tmp_path, load):
    files = [
        ("a.dcm", dicom(RAMP)),
        ("b.dcm", dicom(RAMP)[:-99]),
        ("t.csv", "image,label\na,clear\nb,mass\n"),
    ]
    assert list(skips(load(write_files(tmp_path, files) / "t.csv"))) == ["b"]


def test_without_pydicom_the_extra_is_named(tmp_path, load, monkeypatch):
    write_files(tmp_path, [(f"{kind}/0.dcm", dicom(RAMP)) for kind in "ab"])
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(ConfigError, match=r"holds DICOM files(?s:.*)clipft\[dicom\]"):
        load(tmp_path)


def test_a_run_from_before_dicom_keeps_to_the_other_pictures(tmp_path, cache):
    files = [(f"{kind}/{name}", picture(kind)) for kind in "ab" for name in ("0.jpg", "1.dcm", "2.dcm")]
    location, catalog = str(write_files(tmp_path, files)), catalog_of({"format": 3}, {})
    assert open_dataset((location,), DataConfig(), cache, catalog=catalog).size == 2


def test_a_shard_of_scans_names_its_members_and_is_read_by_a_key(tmp_path, load):
    members = [(f"{n}.{end}", each) for n in range(3) for end, each in (("dcm", dicom(RAMP)), ("cls", "1"))]
    shard = write(tmp_path / "0.tar", tar_bytes(members))
    with pytest.raises(DataError, match=r"dcm \(3\)"):
        load(shard)
    assert skips(load(shard, image_key="dcm")) == {}
