import bz2
import gzip
import io
import json
import lzma
import pickle
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clipft.data.sample import MAX_CAPTION_CHARACTERS, MAX_TEXT_BYTES
from clipft.data.sources.layout import Fields
from clipft.data.sources.shards.members import scan_shard
from clipft.data.sources.storage.index import IndexInfo
from clipft.errors import DataError
from data.kit import captions, keys, pairs, picture, samples, skips, tar_bytes, train, write, write_shards

JPEG = picture()
WHOLE = tar_bytes(pairs(range(3)))
quick = settings(max_examples=60, derandomize=True, database=None, deadline=None)


@pytest.fixture
def shard(tmp_path, load):
    return lambda members, **keys: load(write(tmp_path / "0.tar", tar_bytes(members)), **keys)


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    def scan(content):
        path, info = write(folder / "0.tar", content), IndexInfo()
        return list(scan_shard(str(path), "0.tar", Fields(), info)), info

    folder = tmp_path_factory.mktemp("scan")
    return scan


def thrice(members):
    return [(f"{key}.{role}", content) for key in "abc" for role, content in members.items()]


@pytest.mark.parametrize(
    ("members", "options", "expected"),
    [
        ({"jpg": JPEG, "json": '{"caption": "a dog", "url": "u"}'}, {}, ["a dog"]),
        ({"jpg": JPEG, "json": '{"captions": ["a dog", "a pup"]}'}, {}, ["a dog", "a pup"]),
        ({"jpg": JPEG, "json": '{"caption": "old"}', "txt": "new"}, {}, ["new"]),
        ({"jpg": JPEG, "json": '{"M": {"Blip": "b"}}', "txt": "t"}, {"caption_key": ("M.Blip",)}, ["b"]),
        ({"jpg": JPEG, "json": '{"blip": "b"}', "txt": "t"}, {"caption_key": ("txt", "blip")}, ["t", "b"]),
        ({"jpg": JPEG, "json": '{"kind": "sea_lake"}'}, {"label_key": ("kind",)}, ["a photo of a sea lake."]),
        ({"jpg": JPEG, "cls": "1"}, {"class_names": ("cat", "dog"), "template": "{}!"}, ["dog!"]),
        ({"input.jpg": JPEG, "outputs.txt": "a dog"}, {}, ["a dog"]),
        ({"jpg": JPEG, "jpg.txt": "a dog"}, {}, ["a dog"]),
        ({"jpg": JPEG, "depth.png": JPEG, "txt": "a dog"}, {}, ["a dog"]),
        ({"jpg": JPEG, "en.txt": "dog", "de.txt": "Hund"}, {"caption_key": ("de.txt",)}, ["Hund"]),
        ({"JPG": JPEG, "TXT": " a  dog\r\n"}, {}, ["a dog"]),
        ({"jpg": JPEG, "txt": "café crème".encode("latin-1")}, {}, ["café crème"]),
        ({"jpg": JPEG, "txt": "猫 cat".encode("utf-16")}, {}, ["猫 cat"]),
        ({"jpg": JPEG, "txt": "café".encode("utf-8-sig")}, {}, ["café"]),
    ],
)
def test_member_layouts(shard, members, options, expected):
    assert captions(shard(thrice(members), **options)) == dict.fromkeys("abc", expected)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (
            {"jpg": JPEG, "en.txt": "dog", "de.txt": "Hund"},
            "(?s)'en.txt' or 'de.txt'.*data.caption_key=de.txt",
        ),
        ({"jpg": JPEG, "png": JPEG, "txt": "dog"}, "(?s)jpg or png.*data.image_key=png"),
        ({"jpg": JPEG, "json": '{"title": "t", "text": "x"}'}, "'json.title' or 'json.text'"),
        ({"jpg": JPEG, "json": '{"blip": "b"}'}, r"jpg \(3\), json \(3\). Its JSON fields are: blip"),
        ({"npy": b"?"}, r"Its members are: npy \(3\)"),
    ],
)
def test_an_unclear_layout_is_refused_with_the_members_and_the_key(shard, members, message):
    with pytest.raises(DataError, match=message):
        shard(thrice(members))


def test_awkward_names_are_all_trained(tmp_path, load):
    names = ["photo v2.0", "d/a", "shot.final", "../up", "猫" * 60]
    images = [(f"{name}.JPG", JPEG) for name in names] + [("d/._a.jpg", b"\0\5\x16\7")]
    write(tmp_path / "0.tar", tar_bytes(images + [(f"./{name}.txt", name) for name in reversed(names)]))
    write(tmp_path / "1.tar", tar_bytes([("d/a.jpg", JPEG), ("d/a.txt", "again")] * 2))
    batches = train(load(tmp_path))
    assert sorted(keys(batches)) == sorted([*names, "d/a", "d/a"])
    assert not batches[0].skipped


def test_links_inside_a_shard_are_followed_and_no_others(tmp_path, load):
    file = io.BytesIO(tar_bytes([*pairs([0]), ("hard.txt", "hard"), ("soft.txt", "soft")]))
    with tarfile.open(fileobj=file, mode="a") as tar:
        outside = str(write(tmp_path / "outside.jpg", JPEG))
        for name, kind, target in [
            ("hard.jpg", tarfile.LNKTYPE, "0.jpg"),
            ("soft.jpg", tarfile.SYMTYPE, outside),
        ]:
            header = tarfile.TarInfo(name)
            header.type, header.linkname = kind, target
            tar.addfile(header)
    (batch,) = train(load(write(tmp_path / "0.tar", file.getvalue())))
    assert sorted(batch.keys) == ["0", "hard"]
    assert "outside the shard" in batch.skipped[0].reason


@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_joined_and_compressed_tars_are_read_whole(tmp_path, load, compress):
    path = write(tmp_path / "0.tar", compress(WHOLE) + compress(tar_bytes(pairs([2, 3]))))
    assert sorted(keys(train(load(path)))) == ["0", "1", "2", "2", "3"]


def _last_sample_at():
    with tarfile.open(fileobj=io.BytesIO(WHOLE)) as tar:
        return tar.getmember("2.jpg").offset


@pytest.mark.parametrize("past_the_boundary", [0, 100, 600], ids=["boundary", "header", "member"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_cut_shard_is_refused_by_name_unless_asked_for(tmp_path, load, past_the_boundary, compress):
    path = write(tmp_path / "cut.tar", compress(WHOLE[: _last_sample_at() + past_the_boundary]))
    with pytest.raises(DataError, match=r"(?s)cut\.tar: it is cut short.*data\.partial_shards=true"):
        load(path)
    dataset = load(path, partial_shards=True)
    assert sorted(keys(train(dataset))) == ["0", "1"]
    assert [skip.source for skip in dataset.skipped] == [str(path)]


def test_a_cut_gzip_stream_keeps_what_is_whole(tmp_path, load):
    content = gzip.compress(tar_bytes(pairs(range(200))))
    path = write(tmp_path / "0.tgz", content[: len(content) // 2])
    with pytest.raises(DataError, match="compressed data is cut short"):
        load(path)
    assert 80 < len(keys(train(load(path, partial_shards=True)))) < 120


def test_a_gap_in_a_range_is_refused_by_name(tmp_path, load):
    (write_shards(tmp_path, [2, 2, 2]) / "001.tar").unlink()
    with pytest.raises(DataError, match=r"001\.tar: it is missing"):
        load(tmp_path / "{000..002}.tar")
    assert load(tmp_path / "{000..002}.tar", partial_shards=True).size == 4


def test_a_folder_a_glob_a_range_and_a_list_are_one_dataset(tmp_path, load):
    folder = write_shards(tmp_path / "my [pics] {1}", [2, 3])
    write(folder / "000_stats.json", "{}")
    forms = [[folder], [folder / "*"], [folder / "{000..001}.tar"], [folder / "000.tar", folder / "001.tar"]]
    assert len({load(*form).fingerprint for form in forms}) == 1


def test_bad_samples_are_skipped_by_name(shard):
    bad = {
        "cut": ([("jpg", picture(size=(64, 64))[:1000]), ("txt", "x")], "damaged"),
        "page": ([("jpg", b"<html>"), ("txt", "x")], "not a readable image"),
        "mute": ([("jpg", JPEG)], "missing or empty"),
        "blank": ([("jpg", JPEG), ("txt", " \n")], "missing or empty"),
        "blind": ([("txt", "x")], "no image"),
        "broken": ([("jpg", JPEG), ("json", "[" * 100_000)], "not valid JSON"),
        "wordy": ([("jpg", JPEG), ("txt", "x" * (MAX_CAPTION_CHARACTERS + 1))], "past the limit"),
        "huge": ([("jpg", JPEG), ("txt", "x" * (MAX_TEXT_BYTES + 1))], "past the limit"),
    }
    members = [(f"{key}.{role}", content) for key, (files, _) in bad.items() for role, content in files]
    found = skips(shard([*pairs([0]), *members]))
    assert found.keys() == bad.keys()
    assert all(bad[key][1] in reason for key, reason in found.items())


class _Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_pickles_are_never_decoded(tmp_path, shard):
    trap = pickle.dumps(_Trap(tmp_path / "sprung"))
    dataset = shard([*pairs([0]), ("0.pkl", trap), ("0.pth", trap)])
    assert keys(train(dataset)) == ["0"]
    assert dataset.sources_read[0].findings.passed_over == {".pkl files": 1, ".pth files": 1}
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("name", ["pipe:touch sprung #.tar", "../outside.tar"])
def test_a_manifest_names_only_files_beside_it(tmp_path, load, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    manifest = {"format": "clipft-shards", "version": 1, "shards": [{"name": name}]}
    write(write_shards(tmp_path, [2]) / "manifest.json", json.dumps(manifest))
    with pytest.raises(DataError, match="something other than shard files"):
        load(tmp_path)
    assert not (tmp_path / "sprung").exists()


def test_a_shard_that_changes_under_a_run_stops_it(tmp_path, load):
    dataset = load(write_shards(tmp_path, [3]))
    write(tmp_path / "000.tar", tar_bytes(pairs([7, 8, 9])))
    with pytest.raises(DataError, match="changed after it was indexed"):
        train(dataset)


def test_a_damaged_index_is_rebuilt(tmp_path, load):
    dataset = load(write_shards(tmp_path, [3]))
    before, index = samples(dataset), dataset.parts[0].index.path
    index.write_bytes(index.read_bytes()[:70])
    assert samples(load(tmp_path)) == before


@quick
@given(
    st.dictionaries(
        st.text("ab1 é猫-", min_size=1, max_size=120),
        st.tuples(st.binary(max_size=600), st.integers(1, 12), st.text("xyz", min_size=1)),
        min_size=1,
        max_size=6,
    ),
    st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
    st.randoms(use_true_random=False),
)
def test_the_index_holds_what_was_written_in_any_order(scan, written, tar_format, rng):
    members = [(f"{key}.jpg", data * times) for key, (data, times, _) in written.items()]
    members += [(f"{key}.txt", text) for key, (_, _, text) in written.items()]
    rng.shuffle(members)
    content = tar_bytes(members, tar_format)
    records, info = scan(content)
    found = {r.key: (content[r.location[0] : sum(r.location[:2])], r.captions) for r in records}
    assert found == {key: (data * times, [text]) for key, (data, times, text) in written.items()}
    assert info.damage is None


@quick
@given(st.integers(0, len(WHOLE)))
def test_no_cut_loses_a_sample_in_silence(scan, length):
    records, info = scan(WHOLE[:length])
    whole = [(r.key, r.captions) for r in records if not r.problem]
    assert whole == [(str(n), [f"caption {n}"]) for n in range(len(whole))]
    assert len(whole) == 3 or info.damage


@quick
@given(st.integers(0, len(WHOLE) - 1), st.binary(min_size=1, max_size=40))
def test_no_damage_loses_a_sample_in_silence(scan, at, garbage):
    records, info = scan(WHOLE[:at] + garbage + WHOLE[at + len(garbage) :])
    assert len(records) == 3 or info.damage
