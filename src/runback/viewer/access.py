"""Decides who is asking, and whether they may.

A user is whoever has the token, or else whom a trusted proxy has signed in. A request that only
reads needs a reader. Every other request needs an approver, unless its route says otherwise.
"""

from __future__ import annotations

import hmac
import ipaddress
import socket
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import NamedTuple, TypeVar
from urllib.parse import urlsplit

from flask import Flask, Response, g, has_request_context, request
from werkzeug.exceptions import Forbidden, Unauthorized

from runback.core.errors import Error
from runback.core.identity import PROXY, Authenticated
from runback.runtime.extensions.approvals.deciders import acting_as
from runback.viewer.team import PublicUrl, SignIn, is_listed

READER = "reader"
APPROVER = "approver"
View = TypeVar("View", bound=Callable[..., object])

_MAX_NAME = 200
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


class NotAllowed(Error):
    """The user's role does not allow the request. The viewer answers 403."""


class User(NamedTuple):
    role: str
    authenticated: Authenticated | None = None
    """Whom the proxy signed in. None if the user has the token instead."""

    @property
    def name(self) -> str | None:
        return self.authenticated.name if self.authenticated else None

    @property
    def may_act(self) -> bool:
        """Whether the user may change something or start work."""
        return self.role == APPROVER


def current_user() -> User:
    """Returns who is asking. Outside a request, as in an export, that is a nameless reader."""
    user: User = g.get("user", User(READER)) if has_request_context() else User(READER)
    return user


def needs(role: str) -> Callable[[View], View]:
    """Declares a route's role, where that is not the one that its method implies."""

    def declare(view: View) -> View:
        vars(view)["needed_role"] = role
        return view

    return declare


def guard(app: Flask, token: str, host: str, url: PublicUrl | None, sign_in: SignIn | None) -> None:
    names = {"localhost", host.lower()}
    if not is_loopback(host):
        names.add(socket.gethostname().lower())
    if url:
        names.add(url.hostname)

    def is_token(given: str | None) -> bool:
        # Behind a sign-in proxy, a token would be a way around the roles.
        if sign_in:
            return False
        return hmac.compare_digest((given or "").encode(errors="replace"), token.encode())

    @app.before_request
    def check_request() -> None:
        if not _is_own(request.host, names):
            raise Forbidden(
                "The viewer does not answer to that host name. Use the address that it printed."
            )
        origin = request.headers.get("Origin")
        own_origin = url.origin if url else f"{request.scheme}://{request.host}"
        only_reads = request.method in ("GET", "HEAD")
        if origin != own_origin and not (only_reads and origin is None):
            raise Forbidden("The request does not come from a page of the viewer.")
        if sign_in:
            g.user = _signed_in_user(sign_in)
        elif is_token(request.args.get("token")) or is_token(request.cookies.get(_cookie())):
            g.user = User(APPROVER)
        else:
            raise Unauthorized(_NO_TOKEN)
        view = app.view_functions.get(request.endpoint or "")
        needed = getattr(view, "needed_role", READER if only_reads else APPROVER)
        if needed != READER and not g.user.may_act:
            raise NotAllowed(
                f"You are signed in as {g.user.name}, who may only read. Nothing was changed.",
                "Ask an approver to do this, or ask whoever runs the viewer to make you one.",
            )
        g.acting = ExitStack()
        g.acting.enter_context(acting_as(g.user.authenticated))

    @app.teardown_request
    def forget_user(error: BaseException | None) -> None:
        if "acting" in g:
            g.pop("acting").close()

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        if response.status_code != 403 and is_token(request.args.get("token")):
            path = request.script_root or "/"
            response.set_cookie(_cookie(), token, path=path, httponly=True, samesite="Lax")
        return response


def _signed_in_user(sign_in: SignIn) -> User:
    if not sign_in.trusts(request.remote_addr):
        raise Forbidden(
            f"The request comes from {request.remote_addr}, which is not the sign-in proxy. "
            "Use the address that your team was given."
        )
    name = _header(sign_in.user_header)
    if not name:
        raise Unauthorized(f"The proxy did not say who you are in {sign_in.user_header}. Sign in.")
    # The server joins repeated headers with commas, and one of them may be the browser's own.
    if "," in name or len(name) > _MAX_NAME or not name.isprintable():
        raise Forbidden(f"The header {sign_in.user_header} does not hold one user's name.")
    groups = []
    if sign_in.groups_header:
        groups = [group.strip() for group in _header(sign_in.groups_header).split(",")]
    if is_listed(sign_in.approvers, name, groups):
        return User(APPROVER, Authenticated(name, PROXY))
    if not sign_in.readers or is_listed(sign_in.readers, name, groups):
        return User(READER, Authenticated(name, PROXY))
    raise Forbidden(f"{name} has no role here. Ask whoever runs the viewer to make you a reader.")


def _header(name: str) -> str:
    """WSGI decodes a header as Latin-1, while proxies send UTF-8."""
    return request.headers.get(name, "").encode("latin-1").decode(errors="replace")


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
