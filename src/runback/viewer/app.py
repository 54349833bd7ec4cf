"""The web application over one journal."""

from __future__ import annotations

from collections.abc import Iterable
from urllib.parse import unquote
from wsgiref.types import StartResponse, WSGIEnvironment

from flask import Flask, Response
from werkzeug.exceptions import HTTPException
from werkzeug.routing import BaseConverter

from runback.core.errors import Error, Unavailable
from runback.journal import Journal
from runback.store.database import Damaged
from runback.viewer.access import NotAllowed, guard
from runback.viewer.background import Jobs
from runback.viewer.pages import (
    comparisons,
    conversations,
    experiment_setup,
    experiments,
    forking,
    inbox,
    lists,
    recovery,
    review,
    runs,
    scorecard,
    tasks,
    triage,
)
from runback.viewer.pages.common import NotFound
from runback.viewer.rendering import render
from runback.viewer.submissions import RecentSubmissions
from runback.viewer.tasks import Tasks
from runback.viewer.team import PublicUrl, SignIn

_MAX_FORM = 8 << 20
_PAGES = (
    lists,
    runs,
    comparisons,
    conversations,
    experiment_setup,
    experiments,
    forking,
    inbox,
    recovery,
    review,
    scorecard,
    tasks,
    triage,
)
_STATUSES = {NotAllowed: 403, NotFound: 404, Unavailable: 410, Damaged: 500}


class _Id(BaseConverter):
    def to_python(self, value: str) -> str:
        return unquote(value)


def create_app(
    journal: Journal,
    token: str,
    host: str = "127.0.0.1",
    url: PublicUrl | None = None,
    sign_in: SignIn | None = None,
) -> Flask:
    app = Flask("runback.viewer")
    app.config.update(MAX_CONTENT_LENGTH=_MAX_FORM, MAX_FORM_MEMORY_SIZE=_MAX_FORM)
    app.extensions.update(journal=journal, jobs=Jobs(), tasks=Tasks(journal.url))
    app.extensions["submissions"] = RecentSubmissions()
    app.url_map.converters["id"] = _Id
    guard(app, token, host, url, sign_in)
    for module in _PAGES:
        app.register_blueprint(module.pages)
    app.register_error_handler(Error, _refused)
    app.register_error_handler(HTTPException, _failed)
    if url and url.prefix:
        _mount(app, url.prefix)
    return app


def _mount(app: Flask, prefix: str) -> None:
    """Serves the pages under a prefix, whether or not the proxy removes it from each request."""
    first = prefix.split("/")[1]
    if any(rule.rule.split("/")[1] == first for rule in app.url_map.iter_rules()):
        raise Error(f"/{first} is the address of a page.", "Give --url another path.")
    serve = app.wsgi_app

    def serve_under_prefix(environ: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        path = environ["PATH_INFO"]
        if f"{path}/".startswith(f"{prefix}/"):
            environ["PATH_INFO"] = path.removeprefix(prefix) or "/"
        environ["SCRIPT_NAME"] = prefix
        return serve(environ, start)

    app.wsgi_app = serve_under_prefix  # type: ignore[assignment, method-assign]


def _refused(error: Error) -> tuple[str, int]:
    page = render("error.html", message=error.message, hint=error.hint)
    return page, _STATUSES.get(type(error), 400)


def _failed(error: HTTPException) -> Response:
    status = error.code or 500
    if status in (401, 403):
        # The stylesheet is behind the token too.
        return Response(f"{error.description}\n", status, mimetype="text/plain")
    message, hint = {
        404: ("There is no such page.", "Check the address."),
        500: (
            "This page could not be shown.",
            "The error is printed in the terminal that runs the viewer.",
        ),
    }.get(status, (error.name, error.description))
    return Response(render("error.html", message=message, hint=hint), status)
