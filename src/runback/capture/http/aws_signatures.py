"""Signs an edited request to AWS again, since its signature covers the path and the body.

The new signature has the time, the scope and the list of headers of the old one. Only the secret
key is not in the request. It is learned when botocore signs with it, and stays in memory.
"""

from __future__ import annotations

import hashlib
import hmac
import os
import posixpath
import re
from typing import Any
from urllib.parse import quote, urlsplit

from runback.capture.http.calls import Send
from runback.capture.http.wire import HttpRequest, header
from runback.core.errors import Error
from runback.runtime.state.run import RunContext

_ALGORITHM = "AWS4-HMAC-SHA256"
_AUTHORIZATION = re.compile(
    rf"(?P<unsigned>{_ALGORITHM} Credential=(?P<key_id>[^/]+)/(?P<scope>[^,]+), ?"
    r"SignedHeaders=(?P<names>[^,]+), ?Signature=)[0-9a-f]+"
)
_CONTENT_HASH = "x-amz-content-sha256"

secret_keys: dict[str, str] = {}
"""The secret key for each access key id with which this process has signed."""


def signing_edits(run: RunContext, original: HttpRequest, send: Send) -> Send:
    """Returns a function like `send` that first signs a request if it is not the original."""
    if not _is_signed(original):
        return send

    def sign_and_send(request: HttpRequest) -> Any:
        # A request that a fork sends to another host has lost its signature.
        if request is not original and _is_signed(request):
            request = _signed_again(run, request)
        return send(request)

    return sign_and_send


def _is_signed(request: HttpRequest) -> bool:
    return header(request.headers, "authorization").startswith("AWS4-")


def _signed_again(run: RunContext, request: HttpRequest) -> HttpRequest:
    old = _AUTHORIZATION.fullmatch(header(request.headers, "authorization"))
    secret_key = _secret_key(old["key_id"]) if old else None
    if old is None or secret_key is None:
        problem = Error(
            f"The changed request to {urlsplit(request.url).hostname} needs a new AWS signature, "
            "and Runback does not have the key that made the old one.",
            "Give the agent its credentials in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
            "use a Bedrock API key.",
        )
        run.control.fail(problem)

    content_hash = hashlib.sha256(request.body).hexdigest()
    request = _with_headers(
        request, {"content-length": str(len(request.body)), _CONTENT_HASH: content_hash}
    )
    canonical = _canonical_request(request, old["names"], content_hash)
    time = header(request.headers, "x-amz-date")
    lines = _ALGORITHM, time, old["scope"], hashlib.sha256(canonical.encode()).hexdigest()
    # Each part of the scope derives the next key, and the last key signs.
    digest = f"AWS4{secret_key}".encode()
    for message in (*old["scope"].split("/"), "\n".join(lines)):
        digest = hmac.digest(digest, message.encode(), "sha256")
    return _with_headers(request, {"authorization": old["unsigned"] + digest.hex()})


def _secret_key(key_id: str) -> str | None:
    if key_id in secret_keys:
        return secret_keys[key_id]
    if os.environ.get("AWS_ACCESS_KEY_ID") == key_id:
        return os.environ.get("AWS_SECRET_ACCESS_KEY")
    return None


def _with_headers(request: HttpRequest, values: dict[str, str]) -> HttpRequest:
    """Gives new values to those of the headers that the request has."""
    headers = [(name, values.get(name.lower(), value)) for name, value in request.headers]
    return request._replace(headers=headers)


def _canonical_request(request: HttpRequest, names: str, content_hash: str) -> str:
    url = urlsplit(request.url)
    path = posixpath.normpath(url.path or "/")
    parameters = sorted(pair.partition("=")[::2] for pair in url.query.split("&") if pair)
    lines = [request.method, quote(path), "&".join(map("=".join, parameters))]
    for name in names.split(";"):
        values = [" ".join(value.split()) for key, value in request.headers if key.lower() == name]
        if name == "host" and not values:
            # The client adds this header last, without the scheme's own port.
            values = [url.netloc.removesuffix(":443" if url.scheme == "https" else ":80")]
        lines.append(f"{name}:{','.join(values)}")
    return "\n".join([*lines, "", names, content_hash])
