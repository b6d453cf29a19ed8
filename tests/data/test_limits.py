"""The stated limits, and damaged input. These run in a child whose memory and CPU time the kernel caps."""

import contextlib
import json
import random
import resource
import shutil
import time
from pathlib import Path

import psutil
import pytest

import clipft
import processes
from clipft.config.schema import CacheConfig, DataConfig
from clipft.data.datasets import open_dataset
from clipft.data.sample import MAX_CAPTION_CHARACTERS, MAX_CELL_BYTES, MAX_NESTING, MAX_TEXT_BYTES
from clipft.data.sources.json_rows import json_rows
from clipft.util.units import GIB
from data.kit import captions, picture, samples, skips
from data.layouts import LAYOUTS, put

PAIRS = [(picture(number), f'crème "brûlée", number {number}') for number in range(5)]
SPLINTERS = [b'"', b"\\", b"[" * 3000, b'{"a":' * 3000, b"\0", b"\n", b",", b"\xff\xfe", b"9" * 5000, b"NaN"]
SPLINTERS += [b'"\n' * 2000, b" " * 20000, b"<a>" * 3000, b"../", b"\xc3", b"null", b"[]", b"{}", b"${"]


def capped(test):
    def cap_and_run(case):
        limit = psutil.Process().memory_info().data + GIB
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
        test(case)

    def in_child(case):
        process = processes.Process(processes.call_test, __file__, test.__name__, {"case": case})
        assert process.wait() == 0, process.output

    in_child.__wrapped__ = cap_and_run
    return in_child


def opened(path):
    return open_dataset((str(Path(path).absolute()),), DataConfig(), CacheConfig(dir="cache"))


def damaged(content, chance):
    for _ in range(chance.randint(1, 3)):
        at, other = chance.randint(0, len(content)), chance.randint(0, len(content))
        piece = chance.choice([*SPLINTERS, chance.randbytes(4), content[other : other + 40], b""])
        content = content[:at] + piece + content[at + chance.choice([0, 0, 1, len(piece), 30]) :]
    return content


PAST_A_LIMIT = {
    "deep list": ("t.json", lambda: "[" * 50_000 + "]" * 50_000, f"limit of {MAX_NESTING} levels"),
    "deep object": ("t.json", lambda: '{"a":' * 50_000, f"limit of {MAX_NESTING} levels"),
    "deep line": ("t.jsonl", lambda: '{"a":' * 50_000, f"limit of {MAX_NESTING} levels"),
    "deep xml": ("t.xml", lambda: "<a>" * 50_000, f"limit of {MAX_NESTING} levels"),
    "long cell": ("t.json", lambda: json.dumps([{"text": "x" * (MAX_CELL_BYTES + 1)}]), "limit of 16 MiB"),
    "long line": (
        "t.csv",
        lambda: "image,caption\na.jpg," + "x" * MAX_TEXT_BYTES,
        "line 2, is past the limit",
    ),
    "deep yaml": ("experiment/e.yaml", lambda: "a: " + "[" * 50_000, "limit of 20 levels"),
    "yaml aliases": (
        "experiment/e.yaml",
        lambda: "a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)),
        "limit of 100,000 values",
    ),
    "circular yaml": ("experiment/e.yaml", lambda: "a: &a [*a]", "limit of 20 levels"),
}


@pytest.mark.parametrize("case", PAST_A_LIMIT)
@capped
def test_past_a_limit_the_refusal_is_quick_and_names_it(case):
    name, content, message = PAST_A_LIMIT[case]
    put(name, content())
    began = time.process_time()
    with pytest.raises(clipft.ClipftError, match=message) as caught:
        clipft.load_config("experiment=e", config_dir=".") if name.endswith("yaml") else opened(name)
    assert caught.value.exit_code == 2 and time.process_time() - began < 5


def test_below_the_limit_a_long_cell_takes_linear_time_and_costs_only_its_row():
    def seconds(length):
        put(
            "t.json", json.dumps([{"image": "0.jpg", "text": 'x"' * length}, {"image": "1.jpg", "text": "y"}])
        )
        began = time.process_time()
        assert len(list(json_rows("t.json", "[", DataConfig(), []))) == 2
        return time.process_time() - began

    short, long = (min(seconds(length) for _ in range(3)) for length in (MAX_CELL_BYTES // 64, 2**22))
    assert long < 64 * short  # 16 times the length; quadratic time would be 256 times
    for name in ("0.jpg", "1.jpg"):
        put(name, picture(name))
    assert captions(opened("t.json")) == {"1.jpg": ["y"]}
    assert f"limit of {MAX_CAPTION_CHARACTERS:,}" in skips(opened("t.json"))["0.jpg"]


@pytest.mark.parametrize("case", range(2))
@capped
def test_a_damaged_layout_is_read_or_refused(case):
    outcomes = set()
    for name in sorted(LAYOUTS)[case::2]:
        location, chance = LAYOUTS[name](PAIRS[:3], PAIRS[3:]), random.Random(name)
        files = [path for path in sorted(Path("set").rglob("*.*")) if path.suffix not in (".jpg", ".png")]
        for path in chance.choices(files, k=25):
            path.write_bytes(damaged(whole := path.read_bytes(), chance))
            try:
                outcomes.add(bool(samples(opened(location))))
            except clipft.DataError:
                outcomes.add("refused")
            path.write_bytes(whole)
        shutil.rmtree("set")
    assert outcomes == {True, "refused"}


@pytest.mark.parametrize("case", ["yaml", "words"])
@capped
def test_damaged_settings_are_read_or_refused(case):
    text = b"defaults:\n  - override /model: tiny\ndata:\n  template: a {}\n  val: [a, b]\nseed: 3\n"
    words = [b"data.val=[a,'b,c']", b"train.max_time=1-12:00:00", b"memory.budget=3GiB", b"optim.lr=1e-5"]
    chance, read = random.Random(0), 0
    for _ in range(150):
        with contextlib.suppress(clipft.ConfigError):
            if case == "yaml":
                put("experiment/e.yaml", damaged(text, chance))
                clipft.load_config("experiment=e", config_dir=".")
            else:
                clipft.load_config(damaged(chance.choice(words), chance).decode(errors="surrogateescape"))
            read += 1
    assert 0 < read < 150
