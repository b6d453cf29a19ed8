import gzip
import itertools
import os
import shlex
import signal
from collections import Counter

import numpy as np
import psutil
import pytest

from clipft.config.schema import DataConfig
from clipft.data.datasets import open_datasets
from clipft.data.sample import Position, Skip, check_skipped
from clipft.data.stream.loader import Loader
from clipft.errors import ClipftError, DataError
from clipft.memory import planner
from clipft.util.hashing import draw, permutation
from clipft.util.units import GIB, MIB
from data.kit import (
    PREPROCESSING,
    SPEC,
    contents,
    evaluate,
    keys,
    pairs,
    picture,
    samples,
    tar_bytes,
    tokenize,
    train,
    write,
    write_files,
    write_shards,
)


@pytest.fixture(params=["plain", "windows", "compressed", "mixture", "split"])
def dataset(request, tmp_path, cache):
    first, second = write_shards(tmp_path / "a", [5, 9, 1, 7, 3, 6]), tmp_path / "b"
    write(second / "0.tar", tar_bytes([*pairs(range(100, 104)), ("bad.jpg", b"?"), ("bad.txt", "bad")]))
    if request.param == "compressed":
        for path in first.iterdir():
            path.write_bytes(gzip.compress(path.read_bytes()))
    options = {
        "windows": {"shuffle_shards": 2},
        "mixture": {"weights": (1, 2)},
        "split": {"val_fraction": 0.2},
    }
    data = DataConfig(train=(str(first), str(second)), **options.get(request.param, {}))
    return open_datasets(data, cache, seed=0).train


def test_uneven_shards_give_each_sample_once_an_epoch(tmp_path, load):
    batches = train(
        load(write_shards(tmp_path, [100, 100, 100, 100, 20])), epochs=2, batch_size=64, workers=4
    )
    first, second = (keys(batch for batch in batches if batch.epoch == epoch) for epoch in (0, 1))
    assert sorted(first) == sorted(second) == sorted(map(str, range(420)))
    assert first != second
    assert [len(batch.keys) for batch in batches[:7]] == [64] * 6 + [36]


def test_workers_do_not_change_the_batches(dataset):
    assert contents(train(dataset, epochs=2, workers=2, prefetch=3)) == contents(train(dataset, epochs=2))


def test_a_resume_from_any_batch_gives_the_rest(dataset):
    whole = train(dataset, epochs=2, batch_size=7)
    for done, batch in enumerate(whole[:-1], 1):
        assert contents(train(dataset, 2, 7, start=batch.following)) == contents(whole[done:])


def test_the_ranks_parts_make_the_global_batch(dataset):
    by_rank = [train(dataset, batch_size=7, rank=rank, world=3) for rank in range(3)]
    for whole, *parts in zip(train(dataset, batch_size=7), *by_rank, strict=True):
        assert keys(parts) == whole.keys
        assert np.array_equal(np.concatenate([part.images for part in parts]), whole.images)
        assert np.array_equal(np.concatenate([part.tokens for part in parts]), whole.tokens)


def test_fewer_samples_than_the_batch_the_workers_or_the_ranks(tmp_path, load):
    dataset = load(write_shards(tmp_path, [2]))
    assert sorted(keys(train(dataset, batch_size=32, workers=3))) == ["0", "1"]
    assert [len(train(dataset, batch_size=32, rank=rank, world=3)[0].keys) for rank in range(3)] == [1, 1, 0]


def test_the_order_is_frozen_since_checkpoints_rely_on_it():
    assert (draw(0, "crop", 1, 2), permutation(6, 0, "samples", 0, 0).tolist()) == (
        17887496566729371648,
        [2, 5, 1, 3, 4, 0],
    )


def test_class_sorted_input_is_shuffled(tmp_path, load):
    write_files(tmp_path, [(f"{name}/{n}.jpg", picture(n)) for name in ("cat", "dog") for n in range(32)])
    for batch in train(load(tmp_path), batch_size=16):
        assert {key[:3] for key in batch.keys} == {"cat", "dog"}


def test_one_of_several_captions_is_drawn_each_epoch(tmp_path, load):
    write_files(
        tmp_path, [("a.jpg", picture()), ("t.csv", "image,caption\na.jpg,one\na.jpg,two\na.jpg,three\n")]
    )
    drawn = [int(batch.tokens[0, 0]) for batch in train(load(tmp_path / "t.csv"), epochs=30)]
    assert len(drawn) == 30
    assert set(drawn) == set(tokenize(["one", "two", "three"]).ravel())


def test_sources_are_mixed_by_weight(tmp_path, cache):
    shards, folder = write_shards(tmp_path / "a", [30]), write_files(tmp_path / "b", pairs(range(100, 110)))
    dataset = open_datasets(DataConfig(train=(str(shards), str(folder)), weights=(1, 1)), cache, 0).train
    seen = Counter(map(int, keys(train(dataset, epochs=3))))
    assert seen == dict.fromkeys(range(30), 2) | dict.fromkeys(range(100, 110), 6)


def test_a_source_with_a_tiny_weight_still_gives_a_sample_each_epoch(tmp_path, cache):
    shards, folder = write_shards(tmp_path / "a", [9]), write_files(tmp_path / "b", pairs([100]))
    dataset = open_datasets(DataConfig(train=(str(shards), str(folder)), weights=(1000, 1)), cache, 0).train
    assert keys(train(dataset)).count("100") == 1


def test_a_window_of_thousands_gives_each_sample_once(tmp_path, load):
    members = [member for n in range(4100) for member in ((f"{n}.jpg", b"?"), (f"{n}.txt", "x"))]
    slots = load(write(tmp_path / "0.tar", tar_bytes(members))).first_epoch(seed=0)
    assert sorted(slot.row for slot in slots) == list(range(4100))


def test_an_epochs_last_batch_does_not_wait_for_the_next_epoch(tmp_path, load, monkeypatch):
    def one_epoch(seed, start):
        yield from slots
        pytest.fail("the next epoch was opened, which may take a download")

    dataset = load(write_shards(tmp_path, [3]))
    slots = list(dataset.first_epoch(seed=0))
    monkeypatch.setattr(dataset, "shuffled", one_epoch)
    assert [len(batch.keys) for batch in train(dataset, batch_size=2)] == [2, 1]


def test_empty_remote_shards_at_the_end_of_an_epoch_lose_no_sample(tmp_path, load):
    folder = shlex.quote(str(write_shards(tmp_path, [3, 0, 0])))
    dataset = load(f"pipe:cat {folder}/{{000..002}}.tar", shuffle_shards=1)
    batches = train(dataset, epochs=4)
    assert [(batch.epoch, sorted(batch.keys)) for batch in batches] == [
        (n, ["0", "1", "2"]) for n in range(4)
    ]


@pytest.mark.parametrize("augment", [False, True])
def test_only_augmented_pictures_differ_from_the_evaluation_view(tmp_path, load, augment):
    dataset = load(write_shards(tmp_path, [1]))
    with Loader(PREPROCESSING, 0, 0) as loader:
        batch = next(loader.batches(dataset, batch_size=1, seed=0, start=Position(), augment=augment))
    assert np.array_equal(batch.images, evaluate(dataset)[0].images) != augment


def test_val_fraction_keeps_a_picture_and_its_copies_on_one_side(tmp_path, cache):
    write_files(tmp_path, [(f"{name}/{n}.jpg", picture(n)) for name in ("cat", "dog") for n in range(20)])
    sets = open_datasets(DataConfig("folder", (str(tmp_path),), val_fraction=0.25), cache, seed=3)
    kept, held_out = ({sample.picture.read() for sample in samples(side)} for side in (sets.train, sets.val))
    assert (sets.train.size, sets.val.size, len(kept), len(held_out)) == (30, 10, 15, 5)
    assert not kept & held_out


def test_the_fingerprint_follows_the_content_and_not_the_place(tmp_path, load):
    before = load(write_shards(tmp_path / "a", [3, 3])).fingerprint
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert load(moved).fingerprint == before
    write(moved / "001.tar", tar_bytes(pairs([3, 4, 9])))
    assert load(moved).fingerprint != before


def test_the_demo_has_a_held_out_set(cache):
    sets = open_datasets(DataConfig("demo"), cache, seed=0)
    held_out = {sample.picture.read() for sample in samples(sets.val)}
    assert len(held_out) == sets.val.size
    assert not held_out & {sample.picture.read() for sample in samples(sets.train)[:300]}


@pytest.mark.parametrize(
    ("stop", "cause"), [(signal.SIGKILL, "lack of memory"), (signal.SIGBUS, "image decoder")]
)
def test_a_dead_worker_is_explained_and_the_stream_resumes(tmp_path, load, stop, cause):
    dataset, others = load(write_shards(tmp_path, [40])), set(psutil.Process().children())
    with Loader(PREPROCESSING, workers=1, prefetch=0) as loader:
        stream = loader.batches(dataset, batch_size=8, seed=0, start=Position(), augment=True)
        first = next(stream)
        (worker,) = set(psutil.Process().children()) - others
        if psutil.LINUX:
            worker.rlimit(psutil.RLIMIT_CORE, (0, 0))
        os.kill(worker.pid, stop)
        with pytest.raises(ClipftError, match=cause):
            next(stream)
    assert set(psutil.Process().children()) <= others
    assert contents([first, *train(dataset, start=first.following)]) == contents(train(dataset))


def test_shedding_memory_changes_no_batch(tmp_path, load):
    dataset = load(write_shards(tmp_path, [48]))
    with Loader(PREPROCESSING, workers=2, prefetch=2) as loader:
        stream = loader.batches(dataset, batch_size=8, seed=0, start=Position(), augment=True)
        batches, steps = zip(*((next(stream), loader.shed()) for _ in range(6)), strict=True)
    assert steps[3:5] == ("data.workers from 1 to 0", None)
    assert contents(batches) == contents(train(dataset))


def test_a_batch_keeps_its_pixels_while_the_memory_of_others_is_used_again(tmp_path, load):
    dataset = load(write_shards(tmp_path, [40]))
    options = {"batch_size": 4, "seed": 0, "start": Position(), "augment": True}
    kept = []
    for workers in (0, 2):
        with Loader(PREPROCESSING, workers, prefetch=2) as loader:
            batches = enumerate(itertools.islice(loader.batches(dataset, **options), 60))
            seen = [
                (b.images.ctypes.data, b.images[1:] if n % 20 == 0 else b.images.copy()) for n, b in batches
            ]
        kept.append([pixels.tobytes() for _, pixels in seen])
    assert kept[0] == kept[1]
    assert len({address for address, _ in seen}) < 12


def test_an_io_error_stops_the_run_and_is_never_a_skip(tmp_path, load):
    dataset = load(write_files(tmp_path, pairs(range(4))))
    (tmp_path / "2.jpg").unlink()
    with pytest.raises(DataError, match=r"Cannot read .*2\.jpg"):
        train(dataset)


def test_past_max_skipped_the_run_stops():
    latest = [Skip("k", "0.tar", "the image is damaged", "0.tar/k.jpg")]
    check_skipped(5, 100, 100, 0.05, latest)
    check_skipped(2, 8, 1000, 0.05, latest)
    for skipped, seen, size in [(6, 100, 100), (30, 32, 10**6), (30, 32, None)]:
        with pytest.raises(DataError, match=r"0\.tar/k\.jpg: the image is damaged"):
            check_skipped(skipped, seen, size, 0.05, latest)


def test_workers_are_chosen_from_the_cores_and_the_room(monkeypatch):
    def choose(room, **keys):
        return planner.choose_workers(DataConfig(**keys), SPEC, batch_size=64, room=room, on_accelerator=True)

    monkeypatch.setattr(planner, "usable_cores", lambda: 8)
    assert choose(8 * GIB) == (7, 2)
    assert choose(130 * MIB) == (2, 1)
    assert choose(20 * MIB) == (0, 0)
    assert choose(20 * MIB, workers=3, prefetch=4) == (3, 4)
