"""Downloads a picture from an address that a stranger may have written."""

import ipaddress
import os
import socket
import string
import threading
import time
from pathlib import Path
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

import requests
import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from clipft.data.sample import BadSample, size_problem

RETRY_SECONDS = (1.0, 3.0)
TIMEOUT_SECONDS = 20.0  # the longest wait for the next byte
_LONGEST_DOWNLOAD, _LONGEST_PAUSE = 300.0, 300.0
_MOST_REDIRECTS, _MOST_PAUSES = 10, 8
_BUSY = (408, 425, 429, *range(500, 600))
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_HEADERS = {"User-Agent": "clipft", "Accept": "image/*, */*;q=0.1"}


class Unreached(Exception):
    """No server has given a final answer, so the fault may be this machine's or the run's settings'."""


class _Transient(Unreached):
    """Worth another try."""


class _AskedToWait(_Transient):
    """The server has said for how long."""


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):  # it can wrap an IPv4 address
        ip = ipaddress.IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour or ip
    return ip.is_global and not (ip.is_multicast or ip.is_reserved or getattr(ip, "is_site_local", False))


def _public_addresses(host: str, port: int | None) -> list[str]:
    try:
        addresses = [str(found[4][0]) for found in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
    except (socket.gaierror, UnicodeError):
        raise Unreached("the server's name is not known") from None
    if not all(map(is_public, addresses)):
        raise Unreached("the address is loopback, private or link-local, which needs data.private_urls=true")
    return addresses


class _PublicConnection(HTTPConnection):
    def _new_conn(self) -> socket.socket:
        """Connects to the very addresses that were checked, since a second look-up could give others."""
        *others, last = _public_addresses(self.host, self.port)
        for address in others:
            try:
                return socket.create_connection((address, self.port), TIMEOUT_SECONDS)
            except OSError:
                continue
        return socket.create_connection((last, self.port), TIMEOUT_SECONDS)


class _PublicSecureConnection(_PublicConnection, HTTPSConnection):
    pass


class _PublicPool(urllib3.HTTPConnectionPool):
    ConnectionCls = _PublicConnection


class _PublicSecurePool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _PublicSecureConnection


class Client:
    """A `requests.Session` would send `.netrc`'s passwords, and read a redirect's body of any size."""

    def __init__(self, allows_private: bool, threads: int) -> None:
        self._allows_private, self._closed = allows_private, threading.Event()
        self._adapter = requests.adapters.HTTPAdapter(threads, threads)
        if not allows_private:
            self._adapter.poolmanager.pool_classes_by_scheme = {
                "http": _PublicPool,
                "https": _PublicSecurePool,
            }
        self._not_before: dict[str, float] = {}  # by server, as it has asked

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._adapter.close()

    def download(self, url: str, path: Path) -> None:
        pauses, waits = iter(RETRY_SECONDS), iter([0.0] * _MOST_PAUSES)
        while True:
            try:
                return self._attempt(url, path)
            except _Transient as failure:
                pause = next(waits if isinstance(failure, _AskedToWait) else pauses, None)
                if pause is None or self._closed.wait(pause):
                    raise

    def _attempt(self, url: str, path: Path) -> None:
        try:
            for _ in range(_MOST_REDIRECTS):
                with self._get(url) as response:
                    if not response.is_redirect:
                        return self._save(response, path)
                    url = urljoin(url, quote(response.headers["Location"], string.punctuation, "latin1"))
        except (requests.Timeout, urllib3.exceptions.TimeoutError):
            raise _Transient(f"nothing arrived for {TIMEOUT_SECONDS:g} seconds") from None
        except requests.exceptions.SSLError:
            raise Unreached("the secure connection failed, or its certificate is not trusted") from None
        except ValueError:
            raise BadSample("the address is not valid") from None
        except (requests.RequestException, urllib3.exceptions.HTTPError):
            raise _Transient("the connection failed") from None  # the libraries' words hold the query
        raise BadSample("the address redirects without end")

    def _get(self, url: str) -> requests.Response:
        if urlsplit(url).scheme not in ("http", "https"):
            raise Unreached("only http and https addresses are fetched")
        request = requests.Request("GET", url, _HEADERS).prepare()
        target, proxies = urlsplit(request.url or ""), requests.utils.get_environ_proxies(request.url or "")
        if not self._allows_private and requests.utils.select_proxy(request.url or "", proxies):
            _public_addresses(target.hostname or "", target.port)  # the proxy makes the connection
        while (pause := self._not_before.get(target.netloc, 0) - time.monotonic()) > 0:
            if self._closed.wait(pause):
                raise Unreached("the download was stopped")
        verify = os.environ.get("REQUESTS_CA_BUNDLE") or True
        return self._adapter.send(request, True, TIMEOUT_SECONDS, verify, proxies=proxies)

    def _save(self, response: Any, path: Path) -> None:
        if response.status_code != 200:
            raise self._refusal(response)
        stated = response.headers.get("Content-Length", "")
        size, deadline = int(stated) if stated.isdigit() else 0, time.monotonic() + _LONGEST_DOWNLOAD
        with path.open("wb") as file:
            while not (problem := size_problem(max(size, file.tell()))):
                if not file.write(response.raw.read1(2**16, decode_content=True)):
                    return
                if self._closed.is_set() or time.monotonic() > deadline:
                    raise Unreached(f"the download took more than {_LONGEST_DOWNLOAD:g} seconds")
        raise BadSample(problem)

    def _refusal(self, response: requests.Response) -> Exception:
        reason = f"the server answered {response.status_code}"
        if response.status_code not in _BUSY:
            return BadSample(reason)
        if not (asked := response.headers.get("Retry-After")):
            return _Transient(reason)
        if (pause := urllib3.Retry().parse_retry_after(asked)) > _LONGEST_PAUSE:
            return Unreached(f"{reason}, and asks to wait for {pause:,.0f} seconds")
        self._not_before[urlsplit(response.url).netloc] = time.monotonic() + pause
        return _AskedToWait(reason)
