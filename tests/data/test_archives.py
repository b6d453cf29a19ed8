"""A zip or tar archive reads like the folder that it holds."""

import gzip
import os
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest

from clipft.config.schema import DataConfig
from clipft.data.datasets import open_dataset, open_datasets, open_images
from clipft.data.migration import catalog_of
from clipft.data.sources.catalog import Catalog
from clipft.data.sources.layout import TRAINING, VALIDATION
from clipft.data.sources.storage import archives, tar
from clipft.errors import DataError
from data.kit import PETS, pairs, picture, samples, skips, tar_bytes, train, write_files, zip_bytes
from data.layouts import LAYOUTS, WITH_SPLITS, as_csv, put

PAIRS = [(picture(number), f"a tile, in shade {number} of grey") for number in range(8)]
FROM_A_MAC = [("__MACOSX/pets/cat/._0.jpg", bytes(64)), ("pets/.DS_Store", b"x"), ("pets/cat/._0.jpg", b"x")]
OF_SHARDS = {"img2dataset_shards", "clip_benchmark", "tables_beside_folders_of_equal_names"}  # or of a glob


PACKERS = {"zip": zip_bytes, "tar": tar_bytes, "tar.gz": lambda files: gzip.compress(tar_bytes(files))}


def read(location, cache, role=TRAINING, **keys):
    path = str(Path(location).absolute())
    dataset = open_dataset((path,), DataConfig("folder", (path,), **keys), cache, role)
    return [(each.key, each.picture.read(), each.captions, each.label) for each in samples(dataset)]


@pytest.mark.parametrize(("number", "name"), list(enumerate(sorted(LAYOUTS.keys() - OF_SHARDS))))
def test_every_layout_gives_the_same_samples_in_an_archive(number, name, cache):
    location = LAYOUTS[name](PAIRS[:6], PAIRS[6:])
    roles = (TRAINING, VALIDATION) if name in WITH_SPLITS else (TRAINING,)
    expected = [read(location, cache, role) for role in roles]
    files = [(str(path), path.read_bytes()) for path in Path("set").rglob("*") if path.is_file()]
    shutil.rmtree("set")
    for suffix in ("zip", ("tar", "tar.gz")[number % 2]):
        archive = put(f"{suffix}/a.{suffix}", PACKERS[suffix](files))
        inner = archive if location == "set" else f"{archive}/{location}"
        assert [read(inner, cache, role) for role in roles] == expected


@pytest.mark.parametrize("suffix", PACKERS)
def test_class_folders_from_a_mac_train_like_the_folder(suffix, tmp_path, load, cache):
    archive = tmp_path / put(f"a/pets.{suffix}", PACKERS[suffix](FROM_A_MAC + PETS))
    packed, plain = load(archive), load(write_files(tmp_path / "b", PETS) / "pets")
    assert packed.fingerprint == plain.fingerprint
    assert train(packed, workers=suffix == "zip")[0].images.tobytes() == train(plain)[0].images.tobytes()
    assert samples(packed)[0].name == f"{archive}/pets/cat/0.jpg"
    assert open_images(str(archive), cache).size == 6
    assert not [*tmp_path.glob("a/**/*.jpg"), *Path(cache.dir).rglob("*.jpg")]


def test_names_that_are_not_marked_as_utf8_and_backslashes(tmp_path, load):
    files = [(name.replace("ê", "@@").replace("/", "\\"), content) for name, content in PETS]
    archive = put("pets.zip", zip_bytes(files, zipfile.ZIP_STORED).replace(b"i@@n", "iên".encode()))
    assert {each.label for each in samples(load(tmp_path / archive))} == {"cat", "chiên"}


def test_a_table_finds_its_pictures_in_a_zip_file_beside_it(tmp_path, load):
    put("set/images.zip", zip_bytes([(f"images/{n}.jpg", image) for n, (image, _) in enumerate(PAIRS)]))
    put(
        "set/metadata.csv", as_csv(("file_name", "text"), [(f"{n}.jpg", t) for n, (_, t) in enumerate(PAIRS)])
    )
    for location in ("set/metadata.csv", "set"):
        assert [(each.picture.read(), *each.captions) for each in samples(load(tmp_path / location))] == PAIRS


def test_a_tar_of_pictures_with_their_texts_is_still_a_shard_for_validation(tmp_path, cache):
    write_files(tmp_path, [*PETS, ("val.tar", tar_bytes(pairs(range(10, 14))))])
    data = DataConfig("folder", (str(tmp_path / "pets"),), (str(tmp_path / "val.tar"),))
    assert "tar shards" in open_datasets(data, cache, 0).val.sources_read[0].description


def test_a_changed_archive_is_noticed_and_a_damaged_member_is_skipped(tmp_path, load):
    content = zip_bytes(PETS, zipfile.ZIP_STORED)
    assert not skips(load(tmp_path / put("pets.zip", content)))
    put("pets.zip", content.replace(picture(0), picture(0)[:-9] + bytes(9)))
    assert skips(load(tmp_path / "pets.zip")) == {"cat/0": "the image is damaged in its archive"}


@pytest.mark.parametrize("suffix", PACKERS)
def test_an_archive_that_is_cut_short_is_refused(suffix, cache):
    content = PACKERS[suffix](PETS)
    with pytest.raises(DataError, match="cut short"):
        read(put(f"pets.{suffix}", content[: len(content) // 2 + 1]), cache)


@pytest.mark.parametrize("suffix", ["zip", "tar.gz"])
def test_an_archive_that_expands_past_the_limit_is_refused(suffix, cache, monkeypatch):
    monkeypatch.setattr(archives, "MAX_IMAGE_BYTES", 2**20)
    files = PETS + [(f"pets/cat/{n}.bmp", bytes(2**20)) for n in range(10, 16)]
    with pytest.raises(DataError, match="past the limit of 100 times its size"):
        read(put(f"pets.{suffix}", PACKERS[suffix](files)), cache)


def test_a_name_that_leads_out_of_the_archive_stays_inside(tmp_path, load):
    archive = put("a/pets.zip", zip_bytes([("../../cat/0.jpg", picture(0)), ("/dog/1.jpg", picture(1))]))
    assert [each.key for each in samples(load(tmp_path / archive))] == ["cat/0", "dog/1"]


def test_endless_padding_is_refused(tmp_path, load, monkeypatch):
    monkeypatch.setattr(tar, "_MOST_PADDING", 2**16)
    with pytest.raises(DataError, match="nothing but zeros"):
        load(tmp_path / put("pets.tgz", gzip.compress(tar_bytes(PETS) + bytes(2**17))))


def test_the_encoding_of_names_is_shown_if_guessed_and_can_be_stated(tmp_path, load):
    files = [(f"{['@@@@', '####'][n % 2]}/{n}.jpg", picture(n)) for n in range(4)]
    content = zip_bytes(files, zipfile.ZIP_STORED)
    content = content.replace(b"@@@@/", "小猫/".encode("gbk")).replace(b"####/", "小狗/".encode("gbk"))
    archive = tmp_path / put("pets.zip", content)
    assert "set data.encoding" in " ".join(load(archive).notes)
    assert {each.label for each in samples(load(archive, encoding="gbk"))} == {"小猫", "小狗"}


def test_an_archive_of_masks_beside_one_of_pictures_stops_the_run(tmp_path, load):
    for name in ("images", "masks"):
        put(f"set/{name}.zip", zip_bytes(PETS))
    with pytest.raises(DataError, match=r"data\.train=\S+images\.zip"):
        load(tmp_path / "set")


def in_a_code_page(names, encoding):
    paths = (f"pets/{names[n % 3]}/{n}.jpg".encode(encoding) for n in range(6))
    return [(os.fsdecode(path), picture(n)) for n, path in enumerate(paths)]


@pytest.mark.parametrize("tar_format", [tarfile.USTAR_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize(
    ("names", "encoding", "stated"),
    [
        (["лошадь", "собака", "корова"], "cp1251", None),
        (["łoś", "żubr", "żółw"], "cp1250", "cp1250"),
        (["表", "能", "猫"], "cp932", "cp932"),  # the first two end in the byte of a backslash
    ],
)
def test_classes_in_a_code_page_are_read_in_a_tar_and_in_its_folder(
    names, encoding, stated, tar_format, cache
):
    files = in_a_code_page(names, encoding)
    for location in put("pets.tar", tar_bytes(files, tar_format)), write_files(Path("set"), files) / "pets":
        found = {content: label for _, content, _, label in read(location, cache, encoding=stated)}
        assert found == {picture(n): names[n % 3] for n in range(6)}


def test_a_run_of_an_earlier_release_keeps_its_reading_of_a_tar(tmp_path, cache):
    path = str(
        tmp_path / put("pets.tar", tar_bytes([*PETS, (os.fsdecode(b"pets/cat/caf\xe9.jpg"), picture(9))]))
    )
    data = DataConfig("folder", (path,), encoding="cp1252")
    for catalog, key in (catalog_of({"format": 2}, {}), "cat/caf/xe9"), (Catalog(), "cat/café"):
        assert key in [each.key for each in samples(open_dataset((path,), data, cache, catalog=catalog))]


@pytest.mark.parametrize("suffix", ["tar", "zip"])
def test_links_in_an_archive_are_followed_as_in_its_folder(suffix, cache):
    files = [*PETS, ("pets/.store/0.jpg", picture(7)), ("pets/.store/1.jpg", picture(8))]
    links = {"owl": ".store", "cat/8.jpg": "9.jpg", "cat/9.jpg": "../owl/1.jpg", "cat/up": ".."}
    folder = write_files(Path("set"), files) / "pets"
    for name, target in links.items():
        (folder / name).symlink_to(target)
    with tarfile.open("pets.tar", "w") as tar, zipfile.ZipFile("pets.zip", "w") as archive:
        tar.add(folder, "pets")
        for name, content in files:
            archive.writestr(name, content)
        for name, target in links.items():
            (link := zipfile.ZipInfo(f"pets/{name}")).external_attr = 0o120777 << 16
            archive.writestr(link, target)
    assert read(f"pets.{suffix}", cache) == (expected := read(folder, cache)) and len(expected) == 10


@pytest.mark.parametrize("inner", ["zip", "tar"])
def test_an_archive_of_archives_is_not_taken_for_its_few_loose_pictures(inner, cache):
    files = [*PETS[:2], (f"pets/train.{inner}", PACKERS[inner](PETS))]
    with pytest.raises(DataError, match=r"an archive in an archive\. Unpack the outer one"):
        read(put("all.zip", zip_bytes(files)), cache)
