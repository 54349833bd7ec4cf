"""Two runs side by side."""

from __future__ import annotations

from flask import Blueprint, Response

from runback.core.errors import Error
from runback.core.records import Run
from runback.viewer import comparing, exporting
from runback.viewer.pages.common import download, find_run, here, journal, paged, store, text_in
from runback.viewer.rendering import render

pages = Blueprint("comparisons", __name__, url_prefix="/compare")

_LINES_SHOWN = 100


def _runs() -> tuple[Run, Run]:
    if not (text_in("a") and text_in("b")):
        raise Error("A comparison takes two runs.", "Tick two in the list of runs.")
    return find_run(text_in("a")), find_run(text_in("b"))


@pages.get("")
def compare() -> str:
    found = comparing.compare(*_runs(), store())
    is_folded = text_in("steps") != "all"
    lines = paged(list(comparing.lines_of(found.diff, folded=is_folded)), _LINES_SHOWN)
    other_view = here(steps="all" if is_folded else None, page=None)
    return render(
        "comparison.html", found=found, lines=lines, is_folded=is_folded, other_view=other_view
    )


@pages.get("/export")
def export() -> Response:
    left, right = _runs()
    document = exporting.comparison_as_html(journal(), left, right)
    return download(document, f"{left.id}-{right.id}.html", "text/html")
