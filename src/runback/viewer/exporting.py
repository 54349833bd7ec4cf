"""Writes a run or a comparison as one HTML file, with no script and nothing to fetch."""

from __future__ import annotations

import base64
import hashlib
from importlib.resources import files
from pathlib import Path
from typing import Any

from markupsafe import Markup

from runback.core.records import Run
from runback.interop.exporting import Export, replacing
from runback.journal import Journal, store_of
from runback.query import status, timeline
from runback.query.description import conditions_of
from runback.query.details import Details
from runback.query.overview import head_of, shown_ends
from runback.query.scores import scores_of
from runback.viewer import comparing
from runback.viewer.rendering import render_for_export


def run_as_html(journal: Journal, run: Run) -> str:
    return _document(
        "run_file.html",
        run=run,
        head=head_of(run),
        scores=scores_of(store_of(journal), run.id),
        ends=shown_ends(run),
        rows=timeline.rows_of(run),
        details=Details(run, store_of(journal)),
        conditions=conditions_of(run),
        claims=None if status.is_pruned(run) else journal.claims(run),
        audit=journal.audit(run),
    )


def comparison_as_html(journal: Journal, left: Run, right: Run) -> str:
    found = comparing.compare(left, right, store_of(journal))
    lines = list(comparing.lines_of(found.diff, folded=True))
    return _document("comparison_file.html", found=found, lines=lines)


def export_run(journal: Journal, run: Run, file: str) -> Export:
    save(journal, run_as_html(journal, run), file)
    return Export("html", file, (run.id,), has_content=True)


def save(journal: Journal, document: str, file: str) -> None:
    with replacing(Path(file).expanduser(), store_of(journal)) as output:
        output.write(document.encode())


def _document(template: str, **given: Any) -> str:
    style = files("runback.viewer").joinpath("static/viewer.css").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    return render_for_export(template, style=Markup(style), policy=policy, **given)
