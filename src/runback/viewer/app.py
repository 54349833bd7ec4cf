"""The web application over one journal."""

from __future__ import annotations

from urllib.parse import unquote

from flask import Flask, Response
from werkzeug.exceptions import HTTPException
from werkzeug.routing import BaseConverter

from runback.core.errors import Error, Unavailable
from runback.journal import Journal
from runback.store.database import Damaged
from runback.viewer.access import guard
from runback.viewer.pages import actions, comparisons, experiments, lists, runs
from runback.viewer.pages.common import NotFound
from runback.viewer.rendering import render
from runback.viewer.tasks import Tasks

_MAX_FORM = 8 << 20
_STATUSES = {NotFound: 404, Unavailable: 410, Damaged: 500}


class _Id(BaseConverter):
    def to_python(self, value: str) -> str:
        return unquote(value)


def create_app(journal: Journal, token: str, host: str = "127.0.0.1") -> Flask:
    app = Flask("runback.viewer")
    app.config.update(MAX_CONTENT_LENGTH=_MAX_FORM, MAX_FORM_MEMORY_SIZE=_MAX_FORM)
    app.extensions.update(journal=journal, tasks=Tasks(journal.url))
    app.url_map.converters["id"] = _Id
    guard(app, token, host)
    for module in (lists, runs, comparisons, experiments, actions):
        app.register_blueprint(module.pages)
    app.register_error_handler(Error, _refused)
    app.register_error_handler(HTTPException, _failed)
    return app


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
