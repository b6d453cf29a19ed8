"""Downloads a picture from an address that a stranger may have written."""

import contextlib
import functools
import gzip
import ipaddress
import os
import socket
import string
import threading
import time
import zlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, urljoin, urlsplit

import requests
import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from clipft.config.schema import DataConfig
from clipft.data.sample import BadSample, retry, size_problem
from clipft.errors import DataError
from clipft.version import __version__

THREADS = 16
RETRY_SECONDS = (1.0, 3.0)
TIMEOUT_SECONDS = 20.0  # the longest wait for the next byte
_LONGEST_DOWNLOAD, _LONGEST_PAUSE = 300.0, 300.0
_MOST_REDIRECTS, _MOST_PAUSES, _MOST_SILENCES = 10, 12, 16
GAP_SECONDS = (0.125, 32.0)  # between two requests to a server that has had too many: the first and the most
_BUSY = (408, 425, 429, *range(500, 600))
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_LOG_IN = (
    "The proxy or the network wants you to log in. Put the user and password in HTTPS_PROXY and HTTP_PROXY."
)


class Unreached(Exception):
    """No server has given a final answer, so the fault may be this machine's or the run's settings'."""


class _Transient(Unreached):
    """Worth another try."""


class _AskedToWait(Unreached):
    """The server has had too many requests, or has said when to come back."""


class _NoProxy(_Transient):
    """This machine cannot connect to its proxy."""


class Answer(NamedTuple):
    conditions: dict[str, str]  # the headers that ask whether the picture has changed since
    may_be_cut: bool = False  # the server did not mark its end


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):  # it can wrap an IPv4 address
        ip = ipaddress.IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour or ip
    return ip.is_global and not (ip.is_multicast or ip.is_reserved or getattr(ip, "is_site_local", False))


def _public_addresses(host: str, port: int | None, advice: str = "") -> list[str]:
    try:
        addresses = [str(found[4][0]) for found in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
    except (socket.gaierror, UnicodeError):
        raise Unreached(f"the server's name is not known{advice}") from None
    if not all(map(is_public, addresses)):
        raise Unreached("the address is loopback, private or link-local, which needs data.private_urls=true")
    return addresses


class _PublicConnection(HTTPConnection):
    def _new_conn(self) -> socket.socket:
        """Connects to the very addresses that were checked, since a second look-up could give others."""
        *others, last = _public_addresses(self.host, self.port)
        for address in others:
            with contextlib.suppress(OSError):
                return socket.create_connection((address, self.port), TIMEOUT_SECONDS)
        return socket.create_connection((last, self.port), TIMEOUT_SECONDS)


class _PublicSecureConnection(_PublicConnection, HTTPSConnection):
    pass


class _PublicPool(urllib3.HTTPConnectionPool):
    ConnectionCls = _PublicConnection


class _PublicSecurePool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _PublicSecureConnection


class Client:
    """A `requests.Session` would send `.netrc`'s passwords, and read a redirect's body of any size."""

    def __init__(self, data: DataConfig, is_patient: bool) -> None:
        """Unless it `is_patient`, it tries once, and soon gives up a server or a network that is silent."""
        agent = data.user_agent or f"clipft/{__version__}"
        self._headers = {"User-Agent": agent, "Accept": "image/*, */*;q=0.1"}
        self._is_patient, self._silences = is_patient, Counter[str]()  # by server, and of servers
        self._allows_private, self._closed, self._lock = (
            data.private_urls,
            threading.Event(),
            threading.Lock(),
        )
        self._not_before, self._gaps = dict[str, float](), dict[str, float]()  # by server
        self._adapter = requests.adapters.HTTPAdapter(THREADS, THREADS)
        if not data.private_urls:
            self._adapter.poolmanager.pool_classes_by_scheme = {
                "http": _PublicPool,
                "https": _PublicSecurePool,
            }

    def close(self) -> None:
        self._closed.set()
        self._adapter.close()

    def has_given_up(self, url: str) -> bool:
        silences = max(self._silences[_server_of(url)], self._silences[""])
        return not self._is_patient and silences >= _MOST_SILENCES

    def download(self, url: str, path: Path, conditions: Mapping[str, str]) -> Answer | None:
        """None if the picture has not changed. A fault of this machine is a `DataError`."""

        def in_turn() -> Answer | None:
            attempt = functools.partial(self._attempt, url, path, conditions)
            return retry(attempt, [0] * _MOST_PAUSES, lambda error: isinstance(error, _AskedToWait))

        server, silences, pauses = _server_of(url), self._silences, RETRY_SECONDS * self._is_patient
        try:
            answer = retry(in_turn, pauses, lambda error: isinstance(error, _Transient), self._closed.wait)
        except Unreached as failure:
            if isinstance(failure, _NoProxy) and self._is_patient:
                raise DataError("The proxy does not answer. Check HTTPS_PROXY and HTTP_PROXY.") from None
            silences.update([server] if silences[server] else [server, ""])
            raise
        silences[server] = silences[""] = 0
        return answer

    def _attempt(self, url: str, path: Path, conditions: Mapping[str, str]) -> Answer | None:
        try:
            for _ in range(_MOST_REDIRECTS):
                with self._get(url, conditions) as response:
                    if conditions and response.status_code == 304:
                        return None
                    if not response.is_redirect:
                        return self._save(response, path)
                    url = urljoin(url, quote(response.headers["Location"], string.punctuation, "latin1"))
        except (requests.RequestException, urllib3.exceptions.HTTPError, ValueError) as error:
            raise _explained(error) from None  # the libraries' words hold the query
        except (EOFError, zlib.error, gzip.BadGzipFile):
            raise _Transient("its compressed data is damaged") from None
        raise BadSample("the address redirects without end")

    def _get(self, url: str, conditions: Mapping[str, str]) -> requests.Response:
        if urlsplit(url).scheme not in ("http", "https"):
            raise Unreached("only http and https addresses are fetched")
        request = requests.Request("GET", url, {**self._headers, **conditions}).prepare()
        target, proxies = urlsplit(request.url or ""), requests.utils.get_environ_proxies(request.url or "")
        if not self._allows_private and requests.utils.select_proxy(request.url or "", proxies):
            advice = "; if only the proxy knows it, set data.private_urls=true"
            _public_addresses(target.hostname or "", target.port, advice)  # the proxy makes the connection
        if (bundle := os.environ.get("REQUESTS_CA_BUNDLE")) and not os.path.exists(bundle):
            raise DataError(f"REQUESTS_CA_BUNDLE names {bundle}, which does not exist.")
        gap = self._wait_for_turn(target.netloc)
        response = self._adapter.send(request, True, TIMEOUT_SECONDS, bundle or True, proxies=proxies)
        with self._lock:
            if response.status_code == 429:  # from the request's own gap, so that a wave of them counts once
                self._gaps[target.netloc] = gap = max(2 * gap, self._gaps.get(target.netloc, GAP_SECONDS[0]))
                self._hold_off(target.netloc, gap)
            elif gap:
                self._gaps[target.netloc] *= 0.5 if gap > 1 else 0.9
        return response

    def _wait_for_turn(self, server: str) -> float:
        """Gives the gap that this request has kept."""
        pause = 0.0
        while not self._closed.wait(min(pause, 1)):
            with self._lock:
                if (gap := self._gaps.get(server, 0.0)) > GAP_SECONDS[1]:
                    raise Unreached("the server answered 429, however slowly it was asked")
                if (pause := self._not_before.get(server, 0) - time.monotonic()) <= 0:
                    self._hold_off(server, gap)
                    return gap
        raise Unreached("the download was stopped")

    def _hold_off(self, server: str, seconds: float) -> None:
        self._not_before[server] = max(self._not_before.get(server, 0), time.monotonic() + seconds)

    def _save(self, response: Any, path: Path) -> Answer:
        if response.status_code != 200:
            raise self._refusal(response)
        headers, stated = response.headers, response.headers.get("Content-Length", "")
        size, deadline = int(stated) if stated.isdigit() else 0, time.monotonic() + _LONGEST_DOWNLOAD
        # Some versions of urllib3 would expand a block whole, whatever it grows to.
        body = gzip.open(response.raw) if "gzip" in headers.get("Content-Encoding", "") else response.raw  # noqa: SIM115
        with path.open("wb") as file:
            while not (problem := size_problem(max(size, file.tell()))):
                if not file.write(body.read1(2**16)):
                    return Answer(_conditions(headers), not (size or response.raw.chunked))
                if self._closed.is_set() or time.monotonic() > deadline:
                    raise Unreached(f"the download took more than {_LONGEST_DOWNLOAD:g} seconds")
        raise BadSample(problem)

    def _refusal(self, response: requests.Response) -> Exception:
        reason = f"the server answered {response.status_code}"
        if response.status_code in (407, 511):
            return DataError(f"{_LOG_IN} It answered {response.status_code}.")
        if response.status_code not in _BUSY:
            return BadSample(reason)
        if not (asked := response.headers.get("Retry-After")):
            return _AskedToWait(reason) if response.status_code == 429 else _Transient(reason)
        if (pause := urllib3.Retry().parse_retry_after(asked)) > _LONGEST_PAUSE:
            return Unreached(f"{reason}, and asks to wait for {pause:,.0f} seconds")
        with self._lock:
            self._hold_off(urlsplit(response.url).netloc, pause)
        return _AskedToWait(reason)


def _server_of(url: str) -> str:
    return "/".join(url.split("/", 3)[:3])


def _conditions(headers: Mapping[str, str]) -> dict[str, str]:
    if "ETag" in headers:
        return {"If-None-Match": headers["ETag"]}
    changed = headers.get("Last-Modified")  # it cannot tell of a second change within its second
    return {"If-Modified-Since": changed} if changed and changed != headers.get("Date") else {}


def _explained(error: Exception) -> Exception:
    kinds, inner = requests.exceptions, urllib3.exceptions
    if isinstance(error, kinds.InvalidSchema):
        return DataError("A SOCKS proxy is set, which needs a package: pip install PySocks")
    if isinstance(error, kinds.InvalidProxyURL | inner.ProxySchemeUnknown):
        return DataError("The proxy's address is not valid. Check HTTPS_PROXY and HTTP_PROXY.")
    if isinstance(error, kinds.ProxyError):
        cause = getattr(getattr(error.args[0], "reason", None), "original_error", None)
        if "Tunnel connection failed: 407" in str(cause):
            return DataError(f"{_LOG_IN} It answered 407.")
        if isinstance(cause, inner.ConnectTimeoutError):  # which a refusal is too
            return _NoProxy("the proxy does not answer")
    if isinstance(error, requests.Timeout | inner.TimeoutError):
        return _Transient(f"nothing arrived for {TIMEOUT_SECONDS:g} seconds")
    if isinstance(error, kinds.SSLError):
        return Unreached("the secure connection failed, or its certificate is not trusted")
    if isinstance(error, ValueError):
        return BadSample("the address is not valid")
    return _Transient("the connection failed")
