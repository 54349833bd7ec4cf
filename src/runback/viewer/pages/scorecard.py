"""The scorecard."""

from __future__ import annotations

import shlex
from typing import Any

from flask import Blueprint

from runback.core.errors import Error
from runback.reports.score_summary import SOURCES, values_in_words
from runback.viewer.pages.common import journal, number_in, text_in
from runback.viewer.rendering import render

pages = Blueprint("scorecard", __name__)

_SCORED = 200


@pages.get("/scorecard")
def scorecard() -> str:
    asked = {name: text_in(name) for name in ("agent", "tags", "since")}
    limit = number_in("limit") or _SCORED
    found: dict[str, Any] = {"card": None, "error": None}
    try:
        tags = _tags(asked["tags"])
        name = asked["agent"] or None
        since = asked["since"] or None
        found["card"] = journal().scorecard(tags=tags, name=name, since=since, limit=limit)
    except Error as error:
        found["error"] = error
    return render(
        "scorecard.html",
        asked=asked,
        limit=limit,
        sources=SOURCES,
        values_in_words=values_in_words,
        **found,
    )


def _tags(text: str) -> dict[str, str]:
    """Reads `name=value` terms. Quotes keep a term with spaces whole."""
    try:
        terms = shlex.split(text)
    except ValueError:
        terms = text.split()
    tags = {}
    for term in terms:
        name, equals, value = term.partition("=")
        if not (name and equals):
            raise Error(f"{term!r} is not a tag.", "Write it as name=value.")
        tags[name] = value
    return tags
