import gzip
import json
import os
import shlex
import shutil
import socket
import threading
import traceback
import urllib.request
from collections import Counter, defaultdict
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest

import released_data
from clipft.config.schema import DataConfig
from clipft.data.datasets import open_dataset
from clipft.data.sample import Position
from clipft.data.sources.storage import transport
from clipft.data.sources.storage.index import FetchEvents
from clipft.data.sources.storage.shard_cache import ShardCache
from clipft.data.stream.loader import Loader
from clipft.errors import DataError
from clipft.util.locations import redact
from data.kit import PREPROCESSING, contents, keys, pairs, tar_bytes, train, write, write_files, write_shards
from support import ON_CPU, assert_same_run, cli

pytest.importorskip("aiohttp")

COUNTS = [3, 5, 2, 4, 3, 3, 4, 2]
EVERY_KEY = sorted(map(str, range(sum(COUNTS))))
RANGE = "{000..007}.tar"


class Handler(BaseHTTPRequestHandler):
    """Serves a folder, or stands in front of another server, and commits the faults queued for a file."""

    def do_GET(self):
        name = unquote(self.path.partition("?")[0].rpartition("/")[2])
        fault = None
        if self.command == "GET":
            self.server.downloads[name] += 1
            fault = self.server.faults[name].pop(0) if self.server.faults[name] else None
        if fault == "stall":
            self.server.closing.wait()
        if fault in ("stall", "hang up"):
            return
        status, headers, body = (fault, {}, b"") if isinstance(fault, int) else self.server.answer(self, name)
        self.send_response(status)
        for header, value in ({"Content-Length": len(body)} | headers).items():
            if fault != "short" or header != "Content-Length":
                self.send_header(header, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if fault in ("drop", "short") else body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    def resolve(host, *arguments, **options):
        assert host == "127.0.0.1", f"a test tried to reach {host}"
        return getaddrinfo(host, *arguments, **options)

    getaddrinfo = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("NETRC", os.devnull)
    monkeypatch.setattr(transport, "RETRY_SECONDS", (0,) * 4)
    yield
    for thread in threading.enumerate():  # a fetch that ran ahead must not outlive these settings
        if thread.name == "clipft-fetch":
            thread.join(30)


@pytest.fixture
def server(tmp_path):
    def answer(_, name):
        path = server.folder / name
        if not path.is_file():
            return 404, {}, b""
        return 200, {"ETag": f'"{path.stat().st_mtime_ns}"'}, path.read_bytes()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.answer = write_shards(tmp_path / "served", COUNTS), answer
        server.faults, server.downloads, server.closing = defaultdict(list), Counter(), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


def shard_downloads(server):
    return {name: count for name, count in server.downloads.items() if name.endswith(".tar")}


def cached_bytes(cache):
    copies = ShardCache(cache)
    with copies.locked():
        return sum(path.stat().st_size for path in copies.folder.glob("*.tar"))


def test_remote_shards_give_the_local_batches_and_are_fetched_once(server, load):
    write(server.folder / "003.tar", gzip.compress((server.folder / "003.tar").read_bytes()))
    remote = train(load(f"{server.url}/{RANGE}"), epochs=2)
    assert contents(remote) == contents(train(load(server.folder), epochs=2))
    assert shard_downloads(server) == {f"{number:03d}.tar": 1 for number in range(8)}


def test_training_starts_after_the_first_window(server, load):
    dataset = load(f"{server.url}/{RANGE}", shuffle_shards=2)
    assert dataset.size is None and list(shard_downloads(server)) == ["000.tar"]  # for its labels
    with Loader(PREPROCESSING, 0, 0) as loader:
        assert (
            len(next(loader.batches(dataset, batch_size=2, seed=0, start=Position(), augment=True)).keys) == 2
        )
    assert 2 <= len(shard_downloads(server).keys() - {"000.tar"}) <= 4


@pytest.mark.parametrize("form", ["sizes", "stats", "none"])
def test_a_resume_on_a_fresh_machine(server, load, cache, tmp_path, form):
    if form == "sizes":
        write(server.folder / "sizes.json", json.dumps({f"{n:03d}.tar": c for n, c in enumerate(COUNTS)}))
    if form == "stats":
        write_files(
            server.folder, [(f"{n:03d}_stats.json", f'{{"successes": {c}}}') for n, c in enumerate(COUNTS)]
        )
    url = f"{server.url}/{RANGE}"
    first = load(url, shuffle_shards=2)
    whole = train(first, epochs=2, batch_size=4)
    again = open_dataset((url,), DataConfig(shuffle_shards=2), replace(cache, dir=str(tmp_path / "fresh")))
    assert (again.size, again.fingerprint) == (None if form == "none" else sum(COUNTS), first.fingerprint)
    assert contents(train(again, 2, 4, start=whole[4].following)) == contents(whole[5:])


@pytest.mark.parametrize("is_remote_first", [False, True])
def test_a_run_on_packed_shards_resumes_from_disk_and_from_a_url(server, tmp_path, is_remote_first):
    released_data.write_folder("set", 12)  # pictures of which a manifest's digest covers only a part
    assert (
        cli("pack", "src=set", "out=packed", "shard_size=2", "data.workers=0", "data.caption_lines=each") == 0
    )
    server.folder = tmp_path / "packed"
    first, second = ["packed", f"{server.url}/set/"][:: -1 if is_remote_first else 1]
    words = "model=tiny", *ON_CPU, "train.batch_size=4", "optim.schedule=constant", "optim.warmup=0"
    assert cli("train", *words, f"data.train={first}", "train.steps=4", "run.dir=whole") == 0
    assert cli("train", *words, f"data.train={first}", "train.steps=1", "run.dir=run") == 0
    assert cli("resume", "ckpt=run", f"data.train={second}", "train.steps=4") == 0
    assert_same_run("run", "whole")
    assert (
        cli(
            "pack",
            "src=set",
            "out=packed",
            "shard_size=2",
            "data.workers=0",
            "data.caption_lines=first",
            "overwrite=true",
        )
        == 0
    )
    assert cli("resume", "ckpt=run", f"data.train={second}", "train.steps=5") == 2


@pytest.mark.parametrize("splits", [("train", "test"), ("test", "test")])
def test_a_remote_shard_with_samples_of_another_split_stops_the_run(server, load, splits):
    marks = [(f"{number}.json", json.dumps({"split": split})) for number, split in enumerate(splits)]
    write(server.folder / "007.tar", tar_bytes(pairs(range(2)) + marks))
    with pytest.raises(DataError, match=r"(?s)007\.tar holds samples of the split test.*data\.split=all"):
        train(load(f"{server.url}/{RANGE}"))
    assert len(keys(train(load(f"{server.url}/{RANGE}", split=("all",))))) == sum(COUNTS)


def test_shards_packed_by_a_release_are_read_by_their_manifest_and_checked_against_it(server, load):
    server.folder = Path(
        shutil.copytree(Path(__file__).parents[1] / "fixtures/1d8ab78/shards", "packed")
    ).absolute()
    remote, local = load(f"{server.url}/set/"), load(server.folder)
    listed = json.loads((server.folder / "manifest.json").read_text())["shards"]
    assert [part.identity for part in remote.parts] == [shard["digest"] for shard in listed]
    assert contents(train(remote)) == contents(train(local))
    write(server.folder / "000001.tar", tar_bytes(pairs([1])))
    with pytest.raises(DataError, match=r"000001\.tar has 10,240 bytes"):
        train(load(f"{server.url}/set/"))


def test_a_guessed_encoding_in_a_remote_shard_is_printed_once(server, load, capsys):
    write(server.folder / "000.tar", tar_bytes([*pairs([0])[:1], ("0.txt", "café crème".encode("cp1252"))]))
    train(load(f"{server.url}/000.tar"), epochs=2)
    assert capsys.readouterr().err.count("data.encoding") == 1


def test_a_wrong_stated_count_is_refused(server, load):
    write(server.folder / "sizes.json", '{"000.tar": 4, "pipe:touch sprung #.tar": 1}')
    with pytest.raises(DataError, match="has 3 samples, and the file that describes it says 4"):
        train(load(f"{server.url}/"))
    assert not Path("sprung").exists()


def test_dropped_connections_stalls_and_5xx_are_retried(server, load, monkeypatch):
    monkeypatch.setattr(transport, "TIMEOUT_SECONDS", 0.5)
    server.faults.update(
        {"000.tar": [503, "drop", 500], "004.tar": ["short", "hang up"], "006.tar": ["stall"]}
    )
    server.faults["sizes.json"] = [502]
    assert sorted(keys(train(load(f"{server.url}/{RANGE}")))) == EVERY_KEY
    assert not any(server.faults.values())


@pytest.mark.parametrize(
    ("fault", "message"),
    [(503, "answered 503, after 5 tries"), ("drop", "after 5 tries"), (403, "answered 403")],
)
def test_a_lasting_failure_stops_the_run_and_shows_no_credentials(server, load, cache, fault, message):
    server.faults["001.tar"] = [fault] * 100
    url = server.url.replace("//", "//me:hunter2@") + "/{000..001}.tar?token=hunter3"
    train(load(url.replace("{000..001}", "000")))
    with pytest.raises(DataError, match=f"001.tar: .*{message}") as caught:
        train(load(url))
    assert "hunter" not in "".join(traceback.format_exception(caught.value, limit=0))
    files = [path for path in Path(cache.dir).rglob("*") if path.suffix in (".idx", ".tar")]
    assert files and not any(b"hunter" in bytes(path) + path.read_bytes() for path in files)


def test_a_missing_or_cut_remote_shard_is_named(server, load):
    with pytest.raises(DataError, match=r"008\.tar: the server answered 404"):
        train(load(server.url + "/{007..008}.tar"))
    write(server.folder / "000.tar", tar_bytes(pairs(range(3)))[:3600])
    with pytest.raises(DataError, match=r"000\.tar: it is cut short"):
        train(load(f"{server.url}/000.tar"))
    assert keys(train(load(f"{server.url}/000.tar", partial_shards=True))) == ["0"]


def test_a_replaced_remote_shard_is_fetched_again(server, load):
    train(load(f"{server.url}/000.tar"))
    write(server.folder / "000.tar", tar_bytes(pairs([77])))
    assert keys(train(load(f"{server.url}/000.tar"))) == ["77"]


def test_the_cache_stays_within_its_limit(server, cache):
    small = replace(cache, shards=2 * max(path.stat().st_size for path in server.folder.iterdir()))
    dataset = open_dataset((f"{server.url}/{RANGE}",), DataConfig(shuffle_shards=1), small)
    seen = []
    with Loader(PREPROCESSING, 0, 0) as loader:
        stream = loader.batches(dataset, batch_size=2, seed=0, start=Position(), augment=False)
        while len(seen) < 2 * len(EVERY_KEY):
            seen += next(stream).keys
            assert cached_bytes(small) <= small.shards
        stream.close()
    assert sorted(seen) == sorted(2 * EVERY_KEY)


def test_a_shard_larger_than_the_cache_is_refused(server, cache):
    write(server.folder / "0.tgz", gzip.compress(tar_bytes([*pairs([0]), ("0.bin", bytes(10**6))])))
    for location in (f"{server.url}/001.tar", f"{server.url}/0.tgz", str(server.folder / "0.tgz")):
        with pytest.raises(DataError, match=r"Raise cache\.shards"):
            train(open_dataset((location,), DataConfig(), replace(cache, shards=12_000)))


def test_a_shard_in_use_is_never_evicted(cache, capsys):
    def add(name):
        return ShardCache(replace(cache, shards=100)).get(
            name, name, events, lambda file: file.write(bytes(60))
        )

    events = FetchEvents()
    events.needed.set()
    first, second = add("first"), add("second")
    paths = first.path, second.path
    assert "more than cache.shards" in capsys.readouterr().err
    del second
    add("third")
    assert list(map(os.path.exists, paths)) == [True, False]


def test_ranks_share_one_download(server, load):
    def rank(number):
        seen.extend(keys(train(load(f"{server.url}/{RANGE}"), rank=number, world=3)))

    seen, ranks = [], [threading.Thread(target=rank, args=(number,)) for number in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, ranks))
    assert sorted(seen) == EVERY_KEY
    assert set(shard_downloads(server).values()) == {1}


def test_a_command_runs_again_when_its_data_is_opened_again(load):
    for number in (1, 2):
        write(Path("0.tar"), tar_bytes(pairs([number])))
        assert keys(train(load("pipe:cat 0.tar"))) == [str(number)]


def test_a_typed_pipe(tmp_path, load, monkeypatch):
    folder = shlex.quote(str(write_shards(tmp_path, COUNTS)))
    assert sorted(keys(train(load(f"pipe:cat {folder}/{RANGE}")))) == EVERY_KEY
    with pytest.raises(DataError, match="exited with code 3") as caught:
        train(load(f"pipe:cat {folder}/000.tar; echo key=hunter2 >&2; exit 3"))
    assert "hunter" not in str(caught.value)
    monkeypatch.setattr(transport, "TIMEOUT_SECONDS", 0.02)
    with pytest.raises(DataError, match="nothing arrived"):
        train(load("pipe:sleep 60"))


@pytest.mark.parametrize(
    ("location", "shown"),
    [
        ("https://me:p@ss@host/a.tar?sig=x", "https://host/a.tar"),
        ("s3://key:secret@bucket/a.tar", "s3://bucket/a.tar"),
        ("s3://KEY:a/b@bucket/x@2.tar", "s3://bucket/x@2.tar"),
        ("https://me:a/b?c@host:80/a.tar", "https://host:80/a.tar"),
        ("https://token@host:80/a@2.tar?mail=a@b", "https://host:80/a@2.tar"),
        ("https://host:80/a@2.tar", "https://host:80/a@2.tar"),
        ("az://box/00?.tar?sv=1&sig=x", "az://box/00?.tar"),
        ("s3://bucket/00?.tar", "s3://bucket/00?.tar"),
        ("abfss://container@account.example/x", "abfss://container@account.example/x"),
        ("pipe:curl 'me:pw@host/x.tar?token=x'", "pipe:curl host/x.tar"),
        ("pipe:curl host/x?token=x&file=a.tar", "pipe:curl host/x"),
        ("hf://datasets/me/set@main/a.tar", "hf://datasets/me/set@main/a.tar"),
        ("pipe:curl -H 'Authorization: Bearer x' https://host/a.tar?t=x", "pipe:curl https://host/a.tar"),
    ],
)
def test_credentials_are_taken_out_of_locations(location, shown):
    assert redact(location) == shown


def forwarding_to(target):
    def answer(request, _):
        headers = {name: value for name, value in request.headers.items() if name != "Host"}
        try:
            reply = urllib.request.urlopen(
                urllib.request.Request(target + request.path, None, headers, method=request.command)
            )
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return reply.status, {name.title(): value for name, value in reply.headers.items()}, reply.read()

    return answer


def test_s3_with_dropped_connections_and_5xx(server, load, monkeypatch):
    pytest.importorskip("s3fs")
    moto, boto3 = pytest.importorskip("moto.server"), pytest.importorskip("boto3")
    settings = {"ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": "dummy", "DEFAULT_REGION": "us-east-1"}
    settings |= {"CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}
    for name, value in (settings | {"EC2_METADATA_DISABLED": "true", "ENDPOINT_URL": server.url}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    store = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    store.start()
    try:
        address = "http://{}:{}".format(*store.get_host_and_port())
        client = boto3.client("s3", endpoint_url=address)
        client.create_bucket(Bucket="bucket")
        for path in server.folder.iterdir():
            client.put_object(Bucket="bucket", Key=f"set/{path.name}", Body=path.read_bytes())
        server.answer = forwarding_to(address)
        server.faults.update({"001.tar": [503, "drop"], "005.tar": ["hang up", 500]})
        assert sorted(keys(train(load(f"s3://bucket/set/{RANGE}")))) == EVERY_KEY
        assert not any(server.faults.values())
        assert (
            len({load(f"s3://bucket/set{end}").fingerprint for end in ("", "/", "/*.tar", f"/{RANGE}")}) == 1
        )
        with pytest.raises(DataError, match=r"009\.tar: it does not exist"):
            train(load("s3://bucket/set/009.tar"))
    finally:
        store.stop()


def test_hugging_face_urls(server, load, monkeypatch):
    from fsspec.config import conf
    from huggingface_hub import close_session, constants

    def hub(request, name):
        if not request.path.startswith("/api/datasets/"):
            return files(request, name)
        sizes = {path.name: path.stat().st_size for path in server.folder.iterdir()}
        listing = [{"type": "file", "path": name, "size": size, "oid": name} for name, size in sizes.items()]
        return 200, {}, json.dumps(listing if "/tree/" in request.path else {"id": "me/set"}).encode()

    files, server.answer = server.answer, hub
    close_session()  # an earlier test's client may hold a proxy
    for name, value in {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setitem(conf, "hf", {"endpoint": server.url, "token": False})
    server.faults["002.tar"] = ["short"]
    assert sorted(keys(train(load("hf://datasets/me/set/*.tar")))) == EVERY_KEY
    assert not server.faults["002.tar"]
