"""One way to send a request through each HTTP client that Runback hooks."""

import asyncio
import http.client
import socket
import urllib.error
import urllib.request
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from json import dumps
from typing import NamedTuple
from urllib.parse import urlencode, urljoin, urlsplit

import aiohttp
import httpx
import httpx2
import requests
import urllib3

from runback.capture.http import encodings


class Seen(NamedTuple):
    status: int
    reason: str
    headers: list
    body: bytes
    url: str
    history: list


def _httpx(library, method, url, *, headers=None, data=None):
    with library.Client(verify=False) as client:
        got = client.request(method, url, headers=headers, content=data)
    pairs = got.headers.multi_items()
    return Seen(got.status_code, got.reason_phrase, pairs, got.content, str(got.url), [])


def _requests(method, url, *, max_retries=0, **options):
    with requests.Session() as session:
        session.mount("http://", requests.adapters.HTTPAdapter(max_retries=max_retries))
        got = session.request(method, url, **options)
    history = [(hop.status_code, hop.url) for hop in got.history]
    return Seen(got.status_code, got.reason, [*got.headers.items()], got.content, got.url, history)


def _spelled_out(url, *, headers=None, data=None, params=None, json=None):
    """Gives the URL, the headers and the body, for a client that lacks these conveniences."""
    headers = dict(headers or {})
    if hasattr(data, "read"):
        # These clients do not rewind a file for a redirect.
        data = data.read()
    if json is not None:
        data, headers["Content-Type"] = dumps(json).encode(), "application/json"
    return f"{url}?{urlencode(params)}" if params else url, headers, data


def _urllib3(method, url, **options):
    url, headers, body = _spelled_out(url, **options)
    with urllib3.PoolManager() as pools:
        got = pools.request(method, url, headers=headers, body=body)
    history = [(hop.status, hop.url) for hop in got.retries.history]
    url = urljoin(url, got.geturl())
    return Seen(got.status, got.reason, [*got.headers.items()], got.data, url, history)


def _urllib(method, url, **options):
    url, headers, body = _spelled_out(url, **options)
    try:
        got = urllib.request.urlopen(urllib.request.Request(url, body, headers, method=method))
    except urllib.error.HTTPError as error:
        got = error
    with got:
        return Seen(got.status, got.reason, got.headers.items(), _unpacked(got), got.url, [])


def _http_client(method, url, **options):
    url, headers, body = _spelled_out(url, **options)
    parts = urlsplit(url)
    with closing(http.client.HTTPConnection(parts.netloc)) as connection:
        connection.request(method, parts._replace(scheme="", netloc="").geturl(), body, headers)
        got = connection.getresponse()
        return Seen(got.status, got.reason, got.getheaders(), _unpacked(got), url, [])


def _lm15(method, url, **options):
    from dspy._vendor.lm15.transports import StdlibTransport, TransportRequest

    url, headers, body = _spelled_out(url, **options)
    request = TransportRequest(method, url, [*headers.items()], body or b"")
    with StdlibTransport() as transport, transport.stream(request) as got:
        return Seen(got.status, got.reason, got.headers, got.read(), url, [])


def _unpacked(response):
    """The standard library leaves the content encoding to its caller."""
    body = response.read()
    return b"".join(encodings.decoded(response.headers["content-encoding"] or "", [body]) or [body])


def send_on_a_bare_socket(url, method="GET"):
    """Makes a request that Runback cannot record, and gives the response's status."""
    parts = urlsplit(url)
    with socket.create_connection((parts.hostname, parts.port)) as connection:
        connection.sendall(f"{method} {parts.path or '/'} HTTP/1.0\r\n\r\n".encode())
        with connection.makefile("rb") as response:
            return int(response.read().split()[1])


def _aiohttp(method, url, **options):
    async def fetch():
        async with aiohttp.ClientSession() as session:
            got = await session.request(method, url, **options)
            headers = [(str(name), value) for name, value in got.headers.items()]
            history = [(hop.status, str(hop.url)) for hop in got.history]
            return Seen(got.status, got.reason, headers, await got.read(), str(got.url), history)

    return asyncio.run(fetch())


CLIENTS = {
    "httpx": partial(_httpx, httpx),
    "httpx2": partial(_httpx, httpx2),
    "aiohttp": _aiohttp,
    "requests": _requests,
    "requests with retries": partial(_requests, max_retries=2),
    "urllib3": _urllib3,
    "urllib": _urllib,
    "http.client": _http_client,
}
if find_spec("dspy"):
    CLIENTS["lm15"] = _lm15
