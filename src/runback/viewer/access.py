"""Refuses every request that lacks the token, or that comes from another site's page."""

from __future__ import annotations

import hmac
import ipaddress
import socket
from collections.abc import Collection
from urllib.parse import urlsplit

from flask import Flask, Response, request
from werkzeug.exceptions import Forbidden, Unauthorized

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    # With no referrer at all, a browser sends a form's origin as null.
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_NO_TOKEN = (
    "Open the address that `runback ui` printed. It holds the token, which is new each time."
)


def guard(app: Flask, token: str, host: str) -> None:
    names = {"localhost", host.lower()}
    if not is_loopback(host):
        names.add(socket.gethostname().lower())

    def is_token(given: str | None) -> bool:
        return hmac.compare_digest((given or "").encode(errors="replace"), token.encode())

    @app.before_request
    def check_request() -> None:
        if not _is_own(request.host, names):
            raise Forbidden(
                "The viewer does not answer to that host name. Use the address that it printed."
            )
        origin = request.headers.get("Origin")
        only_reads = request.method in ("GET", "HEAD")
        if origin != f"{request.scheme}://{request.host}" and not (only_reads and origin is None):
            raise Forbidden("The request does not come from a page of the viewer.")
        if not (is_token(request.args.get("token")) or is_token(request.cookies.get(_cookie()))):
            raise Unauthorized(_NO_TOKEN)

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        if response.status_code != 403 and is_token(request.args.get("token")):
            response.set_cookie(_cookie(), token, httponly=True, samesite="Lax")
        return response


def _cookie() -> str:
    """Puts the port in the cookie's name, because all the ports of a host share its cookies."""
    port = request.host.rpartition(":")[2]
    return f"runback-{port}" if port.isdecimal() else "runback"


def _is_own(header: str, names: Collection[str]) -> bool:
    """Accepts any IP address, because DNS rebinding needs the other site's own host name."""
    try:
        name = urlsplit(f"//{header}").hostname or ""
        return name in names or bool(ipaddress.ip_address(name))
    except ValueError:
        return False


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
