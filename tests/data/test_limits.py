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
from clipft.data.sample import MAX_CAPTION_CHARACTERS, MAX_TEXT_BYTES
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
    "deep list": ("t.json", lambda: "[" * 50_000 + "]" * 50_000, "not valid JSON: maximum recursion"),
    "deep line": ("t.jsonl", lambda: '{"a":' * 50_000, "it is not a JSON object"),
    "deep xml": ("t.xml", lambda: "<a>" * 50_000, "not valid XML"),
    "long line": (
        "t.csv",
        lambda: "image,caption\na.jpg," + "x" * MAX_TEXT_BYTES,
        "line 2, is past the limit",
    ),
    "deep yaml": ("experiment/e.yaml", lambda: "a: " + "[" * 50_000, "recursion depth"),
    "yaml aliases": (
        "experiment/e.yaml",
        lambda: "a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)),
        "limit of 100,000 values",
    ),
    "circular yaml": ("experiment/e.yaml", lambda: "a: &a [*a]", "recursion depth"),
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


def test_a_json_table_that_would_fill_the_ram_is_refused(monkeypatch):
    location = LAYOUTS["karpathy"](PAIRS[:3], PAIRS[3:])
    monkeypatch.setattr(
        "clipft.data.sources.tables.rows.available_memory", lambda: 4 * Path(location).stat().st_size
    )
    with pytest.raises(clipft.DataError, match="Save it as JSON Lines"):
        opened(location)


def test_a_long_cell_costs_only_its_row():
    put("t.json", json.dumps([{"image": "0.jpg", "text": 'x"' * 2**20}, {"image": "1.jpg", "text": "y"}]))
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
        for path in chance.choices(files, k=12):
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
    for _ in range(40):
        with contextlib.suppress(clipft.ConfigError):
            if case == "yaml":
                put("experiment/e.yaml", damaged(text, chance))
                clipft.load_config("experiment=e", config_dir=".")
            else:
                clipft.load_config(damaged(chance.choice(words), chance).decode(errors="surrogateescape"))
            read += 1
    assert 0 < read < 40
