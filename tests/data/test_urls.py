"""Pictures by URL, from servers that each test starts on loopback."""

import gzip
import json
import shutil
import socket
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import requests

import clipft
from clipft.config.schema import DataConfig
from clipft.data import sample
from clipft.data.datasets import open_dataset
from clipft.data.migration import catalog_of
from clipft.data.sources.catalog import Catalog
from clipft.data.sources.storage import downloads, web
from clipft.errors import DataError
from data.kit import picture, samples
from data.layouts import as_csv, put
from support import ON_CPU, assert_same_run, cli, lines

RUN = ("model=tiny", *ON_CPU, "train.batch_size=3", "optim.schedule=constant", "optim.warmup=0")


class Pictures(BaseHTTPRequestHandler):
    """`/N.jpg` is a picture. The server's `answers` replace that, once for each that a path has."""

    def do_GET(self):
        self.server.asked[self.path] += 1
        self.server.heard.append(self.headers)
        self.server.times.append(time.monotonic())
        answers = self.server.answers.get(self.path)
        answer = answers.pop(0) if answers else (200, {}, picture(self.path))
        if callable(answer):
            return answer(self)
        status, headers, body = answer
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_CONNECT = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def serve(monkeypatch):
    """No name is looked up, and nothing but these servers can be reached."""
    servers, connect = [], socket.socket.connect

    def start(host="127.0.0.1"):
        try:
            server = ThreadingHTTPServer((host, 0), Pictures)
        except OSError:
            pytest.skip(f"{host} is not a loopback address here")
        server.socket.listen(64)
        server.asked, server.times, server.answers, server.heard = Counter(), [], {}, []
        server.url, server.handle_error = "http://{}:{}".format(*server.server_address), lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.append(server)
        return server

    def resolve(host, port, *_, **__):
        if host not in ("127.0.0.1", "127.0.0.2", "shop.test"):
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (host.replace("shop.test", "127.0.0.1"), port))]

    def connect_to_ours(own, address):
        assert address in [server.server_address for server in servers]
        connect(own, address)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(socket, "getfqdn", str)
    monkeypatch.setattr(socket.socket, "connect", connect_to_ours)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(web, "RETRY_SECONDS", (0, 0))
    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def table(urls, name="t.csv"):
    rows = [
        (f"tile {n}", f"{url.partition('?')[0]}.html", url, f"a tile, no. {n}") for n, url in enumerate(urls)
    ]
    return Path(put(name, as_csv(("Name", "Product URL", "Photo link", "Description"), rows))).absolute()


def numbered(server, count):
    return [f"{server.url}/{n}.jpg" for n in range(count)]


def test_each_picture_is_downloaded_once_and_several_at_a_time(serve, load):
    server, together = serve(), threading.Barrier(4, timeout=10)

    def with_the_others(handler):
        together.wait()
        handler.do_GET()

    server.answers = {f"/{n}.jpg": [with_the_others] for n in range(4)}
    urls = numbered(server, 40)
    found = samples(load(table([*urls, urls[7]]), private_urls=True))
    assert [(each.name, each.picture.read()) for each in found] == [
        (url, picture(url.removeprefix(server.url))) for url in urls
    ]
    assert found[7].captions == ("a tile, no. 7", "a tile, no. 40")
    assert server.asked == Counter({f"/{n}.jpg": 2 if n < 4 else 1 for n in range(40)})


def test_dead_links_are_counted_and_a_run_resumes_with_no_network(serve, cache):
    server = serve()
    server.answers = {
        "/0.jpg": [(404, {}, b"")] * 2,
        "/1.jpg?key=SECRET": [(200, {}, b"<html>Log in</html>")] * 2,
    }
    urls = [
        f"{server.url}/0.jpg",
        f"{server.url}/1.jpg?key=SECRET",
        "http://gone.test/a.jpg",
        "file2://a.jpg",
    ]
    words = *RUN, "data=table", f"data.train={table(urls + numbered(server, 10)[2:])}", "data.max_skipped=0.5"
    words += "data.private_urls=true", f"cache.dir={cache.dir}"
    assert cli("train", *words, "train.steps=4", "run.dir=whole") == 0
    assert cli("train", *words, "train.steps=1", "run.dir=run") == 0
    server.asked.clear()
    shutil.rmtree(Path(cache.dir, "indexes"))
    assert cli("resume", "ckpt=run", "train.steps=4") == 0
    assert_same_run("run", "whole")
    assert not server.asked
    reasons = " ".join(line["reason"] for line in lines("whole", "skipped.jsonl"))
    assert not [
        why
        for why in ("answered 404", "not a readable image", "connection failed", "only http")
        if why not in reasons
    ]
    assert not [path for path in Path("whole").glob("*.*") if b"SECRET" in path.read_bytes()]


def test_a_time_out_a_cut_and_a_429_are_tried_again_as_the_server_asks(serve, load, monkeypatch):
    monkeypatch.setattr(web, "TIMEOUT_SECONDS", 0.5)
    server = serve()
    server.answers = {
        "/0.jpg": [lambda _: time.sleep(0.7), (200, {"Content-Length": 999}, picture("/0.jpg")[:500])],
        "/1.jpg": [(429, {"Retry-After": 1}, b"")],
    }
    for number, url in enumerate(numbered(server, 2)):
        (found,) = samples(load(table([url]), private_urls=True))
        assert found.picture.read() == picture(f"/{number}.jpg")
    assert server.times[-1] - server.times[-2] >= 1


def test_when_the_network_is_down_the_run_stops_and_nothing_is_given_up(serve, load):
    server = serve()
    server.answers = {f"/{n}.jpg": [(503, {}, b"")] * 3 for n in range(3)}
    path = table(numbered(server, 4))
    with pytest.raises(DataError, match=r"3 of 4 pictures could not be downloaded.*503"):
        load(path, private_urls=True)
    assert not any(each.problem for each in samples(load(path, private_urls=True)))
    assert server.asked["/3.jpg"] == 2  # the second time, whether it has changed


def test_the_limit_on_size_holds_while_downloading(serve, load, cache, monkeypatch):
    def endless(handler):
        handler.send_response(200)
        handler.end_headers()
        while True:
            handler.wfile.write(bytes(2**16))

    monkeypatch.setattr(sample, "MAX_IMAGE_BYTES", 2**20)
    server = serve()
    server.answers = {
        "/0.jpg": [endless],
        "/1.jpg": [(200, {"Content-Length": 2**40}, b"")],
        "/2.jpg": [(200, {"Content-Encoding": "gzip"}, gzip.compress(bytes(2**23)))],
    }
    found = samples(load(table(numbered(server, 3)), private_urls=True))
    assert all("past the limit" in each.problem for each in found)
    assert sum(path.stat().st_size for path in Path(cache.dir).rglob("*")) < 2**20


@pytest.mark.parametrize("host", ["127.0.0.1", "shop.test"])
def test_a_private_address_is_refused_even_if_it_was_once_allowed(host, serve, load):
    server = serve()
    path = table([url.replace("127.0.0.1", host) for url in numbered(server, 2)])
    load(path, private_urls=True)
    server.asked.clear()
    with pytest.raises(DataError, match=r"data\.private_urls=true"):
        load(path)
    assert not server.asked


def test_a_redirect_is_followed_but_not_to_a_private_address_or_another_scheme(serve, load, monkeypatch):
    public, private = serve(), serve("127.0.0.2")
    monkeypatch.setattr(web, "is_public", lambda address: address == "127.0.0.1")
    targets = "/9.jpg", f"{private.url}/a.jpg", Path(put("a.jpg", picture())).absolute().as_uri()
    public.answers = {f"/{n}.jpg": [(302, {"Location": target}, b"")] for n, target in enumerate(targets)}
    moved, hidden, local, *_ = samples(load(table(numbered(public, 5))))
    assert moved.picture.read() == picture("/9.jpg")
    assert "data.private_urls" in hidden.problem and not private.asked
    assert "only http and https" in local.problem


def test_which_addresses_are_public():
    """Only the text is judged. Nothing is looked up or connected to."""
    private = "127.0.0.1 10.1.2.3 172.16.0.1 192.168.0.1 169.254.1.1 100.64.0.1 0.0.0.0 224.0.0.1 :: ::1"
    private += " fe80::1 fc00::1 fec0::1 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1::"
    assert not [address for address in private.split() if web.is_public(address)]
    assert all(map(web.is_public, ["93.184.0.1", "2a00:1:2::3", "::ffff:93.184.0.1"]))


def test_python_objects_may_name_urls_and_files(serve):
    server = serve()
    server.answers = {"/0.jpg": [(404, {}, b"")]}
    pairs = [(each, f"tile {n}") for n, each in enumerate([*numbered(server, 4), put("a.jpg", picture())])]
    with pytest.raises(DataError, match=r"data\.private_urls=true"):
        clipft.train(*RUN, data=pairs)
    result = clipft.train(*RUN, "data.private_urls=true", "data.max_skipped=0.5", data=pairs)
    assert [line["key"] for line in lines(result["run_dir"], "skipped.jsonl")] == ["000000000"]
    assert server.asked.total() == 4


def test_a_dead_server_at_the_start_of_a_table_is_not_the_network(serve, load, monkeypatch):
    monkeypatch.setattr(downloads, "_ENOUGH_TO_JUDGE", 20)
    urls = [f"http://gone.test/{n}.jpg" for n in range(15)] + numbered(serve(), 65)
    assert sum(not each.problem for each in samples(load(table(urls), private_urls=True))) == 65


def test_a_proxys_error_and_a_redirect_in_latin1_are_passed_and_a_fragment_is_not_kept(serve, load):
    server = serve()
    server.answers = {"/0.jpg": [(522, {}, b""), (302, {"Location": "/é.jpg"}, b"")]}
    (found,) = samples(load(table([f"{server.url}/0.jpg#token=SECRET"]), private_urls=True))
    assert found.picture.read() == picture("/%E9.jpg")
    assert "SECRET" not in found.name


def test_pictures_that_are_here_by_name_are_not_downloaded(serve, load):
    server = serve()
    rows = [(put(f"k{n}.jpg", picture(n))[:-4], f"{server.url}/{n}", f"tile {n}") for n in range(3)]
    found = samples(load(Path(put("t.csv", as_csv(("name", "source", "caption"), rows))).absolute()))
    assert [each.picture.read() for each in found] == [picture(n) for n in range(3)]


def opened(path, cache, stored=None):
    """Each picture's bytes or None, as a new run or a resumed one finds them, and what a checkpoint keeps."""
    catalog = catalog_of(stored, {}) if stored else Catalog()
    dataset = open_dataset((str(path),), DataConfig(private_urls=True), cache, catalog=catalog)
    found = [None if each.problem else each.picture.read() for each in samples(dataset)]
    return found, json.loads(json.dumps(catalog.stored()))


def test_a_new_run_gets_what_has_changed_or_failed_and_a_resume_keeps_its_own(serve, cache):
    server, right = serve(), [picture(f"/{n}.jpg") for n in range(5)]
    server.answers = {
        "/0.jpg": [(404, {}, b"")],
        "/1.jpg": [(200, {"ETag": '"a"'}, picture("old"))],
        "/2.jpg": [(200, {"ETag": '"b"'}, right[2]), (304, {}, b"")],
        "/3.jpg": [(200, {}, right[3]), (403, {}, b"")],
        "/4.jpg": [lambda handler: handler.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + right[4][:-200])],
    }
    path = table(numbered(server, 5))
    first, first_run = opened(path, cache)
    assert first == [None, picture("old"), *right[2:4], None]
    assert (second := opened(path, cache))[0] == right
    assert {each["If-None-Match"] for each in server.heard} == {None, '"a"', '"b"'}
    name = catalog_of({"format": 2}, {})._layout_name(str(path), DataConfig())
    released = {"format": 2, "layouts": dict(zip([name], first_run["layouts"].values(), strict=True))}
    server.asked.clear()
    shutil.rmtree(Path(cache.dir, "indexes"))
    assert [opened(path, cache, each)[0] for each in (first_run, released, second[1])] == [
        first,
        first,
        right,
    ]
    assert not server.asked


def test_a_resume_on_another_machine_has_the_same_samples_or_stops_until_it_can(serve, cache):
    server = serve()
    server.answers = {"/0.jpg": [(404, {}, b"")]}
    first, stored = opened(path := table(numbered(server, 4)), cache)
    shutil.rmtree(cache.dir)
    server.answers = {"/1.jpg": [(404, {}, b"")]}
    with pytest.raises(DataError, match=r"1\.jpg, which cannot be downloaded now.*404"):
        opened(path, cache, stored)
    assert opened(path, cache, stored)[0] == first and first[0] is None


def test_with_no_network_a_new_run_uses_what_it_has_and_soon_stops_asking(serve, cache):
    server = serve()
    first = opened(path := table(numbered(server, 60)), cache)[0]
    server.answers = {name: [lambda _: None] * 3 for name in server.asked}
    server.asked.clear()
    assert opened(path, cache)[0] == first and all(first)
    assert server.asked.total() < 40


def test_a_server_that_answers_429_is_asked_more_slowly_and_loses_nothing(serve, load):
    server, served, lock = serve(), [], threading.Lock()

    def twenty_in_a_fifth_of_a_second(handler):
        with lock:
            if is_allowed := len(served) < 20 or time.monotonic() > served[-20] + 0.2:
                served.append(time.monotonic())
        body = picture(handler.path) if is_allowed else b""
        status = b"200 OK" if is_allowed else b"429 Too Many"
        handler.wfile.write(b"HTTP/1.0 %s\r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body))

    server.answers = {f"/{n}.jpg": [twenty_in_a_fifth_of_a_second] * 99 for n in range(50)}
    server.answers["/0.jpg"][:0] = [(429, {}, b"")] * 3
    assert not any(each.problem for each in samples(load(table(numbered(server, 50)), private_urls=True)))
    assert server.asked.total() < 100


def test_a_server_that_only_answers_429_is_given_up(serve, load, monkeypatch):
    monkeypatch.setattr(web, "GAP_SECONDS", (0.01, 0.04))
    server = serve()
    server.answers = {f"/{n}.jpg": [(429, {}, b"")] * 99 for n in range(60)}
    with pytest.raises(DataError, match=r"60 of 60 .* 429"):
        load(table(numbered(server, 60)), private_urls=True)
    assert server.asked.total() < 40


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("407", "log in"), ("tunnel", "log in"), ("socks", "PySocks"), ("down", "proxy does not answer")],
)
def test_a_fault_of_this_machine_stops_the_run_and_costs_no_picture(fault, cause, serve, load, monkeypatch):
    def without_socks(*_, **__):
        raise requests.exceptions.InvalidSchema("Missing dependencies for SOCKS support.")

    server, proxy = serve(), serve()
    urls = numbered(server, 3)
    proxy.answers = {place: [(407, {}, b"")] for place in (*urls, "shop.test:443")}
    with monkeypatch.context() as patch:
        patch.setattr(requests.adapters, "SOCKSProxyManager", without_socks)
        patch.setenv("no_proxy", "")
        patch.delenv("NO_PROXY", raising=False)
        address = {"socks": proxy.url.replace("http", "socks5"), "down": "http://gone.test"}.get(
            fault, proxy.url
        )
        for name in ("http_proxy", "https_proxy"):
            patch.setenv(name, address)
        with pytest.raises(DataError, match=cause):
            load(table(["https://shop.test/a.jpg"] if fault == "tunnel" else urls), private_urls=True)
    assert not any(each.problem for each in samples(load(table(urls), private_urls=True)))


def test_where_only_the_proxy_knows_a_name_the_way_on_is_named(serve, load, monkeypatch):
    proxy, path = serve(), table(["http://inside.test/a.jpg"])
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("http_proxy", proxy.url)
    with pytest.raises(DataError, match=r"only the proxy knows it, set data\.private_urls=true"):
        load(path)
    assert not samples(load(path, private_urls=True))[0].problem
    load(path, private_urls=True, user_agent="birds/2 (ann@example.org)")
    agents = [each["User-Agent"] for each in proxy.heard]
    assert agents == [f"clipft/{clipft.__version__}", "birds/2 (ann@example.org)"]


def test_a_compressed_answer_is_unpacked(serve, load):
    server = serve()
    server.answers = {"/0.jpg": [(200, {"Content-Encoding": "gzip"}, gzip.compress(picture()))]}
    assert samples(load(table(numbered(server, 1)), private_urls=True))[0].picture.read() == picture()
