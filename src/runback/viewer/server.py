"""Serves the viewer on a port."""

from __future__ import annotations

import errno
import logging
import secrets
import socket

from waitress.server import create_server

from runback.core.errors import Error
from runback.journal import Journal
from runback.viewer.app import create_app
from runback.viewer.team import PublicUrl, SignIn

USUAL_PORT = 7862


class Viewer:
    """The viewer's server. It listens at once, so its address works before `serve` is called."""

    def __init__(
        self,
        journal: Journal,
        host: str,
        port: int | None,
        url: PublicUrl | None = None,
        sign_in: SignIn | None = None,
    ) -> None:
        token = secrets.token_urlsafe(24)
        app = create_app(journal, token, host, url, sign_in)
        listener = _listen(host, port)
        name = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        name = f"[{name}]" if ":" in name else name
        self.own_origin = f"http://{name}:{listener.getsockname()[1]}"
        self.address = f"{url.origin}{url.prefix}/" if url else f"{self.own_origin}/"
        if sign_in is None:
            self.address += f"?token={token}"
        # A page's requests come in a burst, which is no cause for a warning.
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)
        self._server = create_server(app, sockets=[listener], threads=8, ident="runback")

    def serve(self) -> None:
        """Serves requests until Ctrl-C."""
        self._server.run()


def _listen(host: str, port: int | None) -> socket.socket:
    """Prefers the usual port when none is given, so that bookmarks keep working."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, USUAL_PORT if port is None else port), family=family)
    except (OSError, TypeError, UnicodeError) as problem:
        if port is None and getattr(problem, "errno", None) == errno.EADDRINUSE:
            return _listen(host, 0)
        reason = str(getattr(problem, "strerror", None) or problem).partition(" (while")[0]
        raise Error(
            f"The viewer cannot listen on {host}, port {port or USUAL_PORT}: {reason}.",
            "Choose another with --port or --host.",
        ) from None
