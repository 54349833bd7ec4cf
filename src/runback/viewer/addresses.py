"""The addresses of pages."""

from __future__ import annotations

from urllib.parse import quote, urlencode

from flask import has_request_context, request


def href(*parts: object, **query: object) -> str:
    """Returns a path made of these parts, under the prefix. Empty parameters are left out."""
    given = {name: value for name, value in query.items() if value not in (None, "")}
    prefix = request.script_root if has_request_context() else ""
    path = prefix + "/" + "/".join(_segment(str(part)) for part in parts)
    return f"{path}?{urlencode(given, doseq=True, errors='replace')}" if given else path


def _segment(text: str) -> str:
    """Quotes slashes and dot segments twice, so that an id stays one segment of the path.

    The server unquotes a path once before routing, and a browser resolves dots.
    """
    text = text.replace("%", "%25").replace("/", "%2F")
    return quote(text.replace(".", "%2E") if text in (".", "..") else text, errors="replace")
