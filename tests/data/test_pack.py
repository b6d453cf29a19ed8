import io
import json

import pytest
from PIL import Image

from clipft.data import pack as packing
from clipft.errors import DataError
from data.kit import (
    captions,
    encoded,
    keys,
    noise,
    pairs,
    picture,
    samples,
    train,
    write,
    write_files,
)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def pack(out, command):
    return lambda source, *words: command("pack", f"src={source}", f"out={out}", "data.workers=0", *words)


@pytest.fixture
def classes(tmp_path):
    files = [
        (f"{name}/v1.{n}.jpg", picture(f"{name}{n}")) for name in ("sea_lake", "forest") for n in range(10)
    ]
    return write_files(tmp_path / "classes", files)


def test_labels_are_kept_shuffled_and_templated_at_training_time(pack, classes, out, load):
    assert pack(classes, "shard_size=8") == 0
    assert json.loads((out / "sizes.json").read_text()) == {"000000.tar": 8, "000001.tar": 8, "000002.tar": 4}
    found = samples(load(out, template="a tile of {}"))
    assert {sample.captions for sample in found[:8]} == {("a tile of sea lake",), ("a tile of forest",)}
    assert {(s.label, s.picture.read()) for s in found} == {
        (s.label, s.picture.read()) for s in samples(load(classes))
    }


def test_a_table_keeps_all_captions_and_names_what_is_left_out(pack, tmp_path, out, load, capsys):
    table = "image,caption\na.jpg,one\nbad.jpg,x\na.jpg,猫\nlost.jpg,x\n"
    write_files(
        tmp_path, [("a.jpg", picture()), ("bad.jpg", picture(size=(64, 64))[:1000]), ("t.csv", table)]
    )
    assert pack(tmp_path / "t.csv") == 0
    assert list(captions(load(out)).values()) == [["one", "猫"]]
    skipped = [json.loads(line) for line in (out / "skipped.jsonl").read_text().splitlines()]
    assert sorted(skip["key"] for skip in skipped) == ["bad.jpg", "lost.jpg"]
    said = capsys.readouterr().out
    assert "Kept 1 " in said and "Left out 2" in said and "not found" in said


def test_the_shards_do_not_depend_on_the_workers(pack, classes, out):
    pack(classes, "max_side=12")
    before = (out / "000000.tar").read_bytes()
    assert pack(classes, "max_side=12", "data.workers=2", "overwrite=true") == 0
    assert (out / "000000.tar").read_bytes() == before


def test_max_side_shrinks_and_odd_pictures_become_upright_rgb(pack, tmp_path, out, load):
    exif = Image.Exif()
    exif[0x0112] = 6
    images = {
        "large": picture(size=(400, 100)),
        "small": picture(),
        "turned": encoded(noise(0, (30, 10)), "JPEG", exif=exif),
        "clear": encoded(Image.new("RGBA", (8, 8)), "TIFF"),
    }
    files = [file for name, data in images.items() for file in ((f"{name}.jpg", data), (f"{name}.txt", name))]
    pack(write_files(tmp_path / "in", files), "max_side=40")
    stored = {sample.captions[0]: sample.picture.read() for sample in samples(load(out))}
    plain = {name: Image.open(io.BytesIO(data)) for name, data in stored.items()}
    assert (plain["large"].size, plain["turned"].size, dict(plain["turned"].getexif())) == (
        (40, 10),
        (10, 30),
        {},
    )
    assert plain["clear"].getcolors() == [(64, (255, 255, 255))]
    assert stored["small"] == images["small"]


def test_plain_webdataset_reads_the_shards(pack, classes, out):
    import webdataset

    pack(classes, "shard_size=8")
    stream = webdataset.WebDataset(f"{out}/{{000000..000002}}.tar", shardshuffle=False).decode("pil")
    found = [
        (image.size, text, about["label"]) for image, text, about in stream.to_tuple("jpg", "txt", "json")
    ]
    assert len(found) == 20
    assert set(found) == {
        ((24, 20), "a photo of a sea lake.", "sea_lake"),
        ((24, 20), "a photo of a forest.", "forest"),
    }


def test_a_pack_that_fails_leaves_no_shard_and_keeps_the_earlier_ones(
    pack, classes, out, monkeypatch, capsys
):
    pack(classes, "shard_size=15")
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    write_shard = packing.write_shard

    def until_the_disk_is_full(path, *arguments):
        stated = write_shard(path, *arguments)
        if path.name.startswith("000002"):
            raise OSError(28, "No space left on device")
        return stated

    monkeypatch.setattr(packing, "write_shard", until_the_disk_is_full)
    assert pack(classes, "shard_size=4", "overwrite=true") == 1
    assert "No space left" in capsys.readouterr().err
    assert {path.name: path.read_bytes() for path in out.iterdir()} == before


def test_shards_are_replaced_only_on_request_and_only_our_own(pack, classes, out, load):
    pack(classes, "shard_size=4")
    assert pack(classes) == 2
    assert pack(classes, "overwrite=true") == 0
    assert len(keys(train(load(out)))) == 20
    write(out / "theirs.tar", "precious")
    assert pack(classes, "overwrite=true") == 2
    assert (out / "theirs.tar").read_text() == "precious"


@pytest.mark.parametrize("name", ["sizes.json", "skipped.jsonl", "manifest.json"])
def test_another_tools_file_is_never_replaced(pack, classes, out, name, capsys):
    write(out / name, "precious")
    assert pack(classes, "overwrite=true") == 2
    assert f"holds {name}" in capsys.readouterr().err
    assert {path.name: path.read_text() for path in out.iterdir()} == {name: "precious"}


def test_a_shard_that_the_manifest_names_is_missed(pack, tmp_path, out, load):
    pack(write_files(tmp_path / "in", pairs(range(4))), "shard_size=2")
    (out / "000001.tar").unlink()
    with pytest.raises(DataError, match=r"000001\.tar: it is missing"):
        load(out)
