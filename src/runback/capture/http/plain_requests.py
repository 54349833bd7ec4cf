"""A request for the clients that have no request object of their own, or one without a mapping."""

from __future__ import annotations

from typing import Any

from runback.capture.http.wire import Headers, HttpRequest

_CHUNK_BYTES = 1 << 16
_FRAMING_HEADERS = ("content-length", "transfer-encoding")


class PlainRequest:
    """What `Exchange` needs of a request, with the headers kept in their order and spelling."""

    def __init__(self, method: str, url: str, headers: Headers, body: Any = b"") -> None:
        self.method = method
        self.url = url
        self.body = body
        self._pairs = headers
        self.headers = {name.lower(): value for name, value in headers}
        """For looking a header up in lower case, and for setting one."""
        self._initial = dict(self.headers)

    @classmethod
    def from_edited(cls, request: HttpRequest) -> PlainRequest:
        """Returns a request whose framing fits its new body."""
        headers = [pair for pair in request.headers if pair[0].lower() not in _FRAMING_HEADERS]
        headers.append(("Content-Length", str(len(request.body))))
        return cls(request.method, request.url, headers, request.body)

    def header_pairs(self) -> list[tuple[str, str]]:
        """Returns the headers to send, including those that were set since."""
        changed = {
            name.lower(): value
            for name, value in self.headers.items()
            if self._initial.get(name) != value
        }
        kept = [pair for pair in self._pairs if pair[0].lower() not in changed]
        return [*kept, *changed.items()]

    @property
    def takes_over_connection(self) -> bool:
        """Whether another protocol follows, such as a WebSocket, so that no step can hold it."""
        return self.method == "CONNECT" or "upgrade" in self.headers


def origin_of(scheme: str, host: str, port: int | None) -> str:
    """Returns the start of a URL as people write it, without the scheme's usual port."""
    if ":" in host and not host.startswith("["):
        host = f"[{host}]"
    if port is None or (scheme, port) in (("http", 80), ("https", 443)):
        return f"{scheme}://{host}"
    return f"{scheme}://{host}:{port}"


def header_text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def read_body(body: Any, encoding: str = "utf-8") -> bytes:
    """Reads a request's body, which may be text, a buffer, a file or an iterable of chunks."""
    if body is None:
        return b""
    if isinstance(body, str):
        return body.encode(encoding)
    if hasattr(body, "read"):
        chunks = []
        while chunk := body.read(_CHUNK_BYTES):
            chunks.append(read_body(chunk, encoding))
        return b"".join(chunks)
    try:
        return bytes(memoryview(body))
    except TypeError:
        return b"".join(read_body(chunk, encoding) for chunk in body)
