"""Reads a request's parameters, and pages or downloads the response."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from flask import Response, current_app, request

from runback.core.errors import Error
from runback.core.records import Run, Step
from runback.journal import Journal, store_of
from runback.query import indexing
from runback.query.selection import RunFilter
from runback.store import Store
from runback.store.database import Damaged
from runback.viewer.addresses import href
from runback.viewer.background import Job, Jobs

T = TypeVar("T")
_LARGEST = (1 << 31) - 1
_INDEXED_AT_ONCE = 200
_SECONDS_HELD = 1.0


class NotFound(Error):
    """The address names no run, step or task. The viewer answers 404."""


def journal() -> Journal:
    found: Journal = current_app.extensions["journal"]
    return found


def store() -> Store:
    return store_of(journal())


def jobs() -> Jobs:
    found: Jobs = current_app.extensions["jobs"]
    return found


def indexing_job(wanted: RunFilter) -> Job | None:
    """Returns the unfinished job that indexes runs, if the filter would first need many indexed."""
    if not (wanted.words or wanted.calling or wanted.model):
        return None
    source = store()
    backlog = indexing.backlog(source)
    if backlog <= _INDEXED_AT_ONCE:
        return None
    # In a store that cannot be written the backlog stays the same, and the job is not repeated.
    job = jobs().current("index", backlog, lambda job: len(indexing.update(source)), backlog)
    job.done = max(job.total - backlog, 0)
    return None if job.wait(_SECONDS_HELD) else job


def find_run(name: str) -> Run:
    try:
        return journal().show(name.replace("\0", ""))
    except Damaged:
        raise
    except Error as error:
        raise NotFound(error.message, error.hint) from None


def find_step(run: Run, number: int) -> Step:
    if found := next((step for step in run.steps if step.number == number), None):
        return found
    raise NotFound(f"Run {run.id} has no step {number}.", f"It has {len(run.steps):,}.")


def number_in(name: str) -> int | None:
    text = request.values.get(name, "").strip()
    if text and not (text.isdecimal() and len(text) < 12 and int(text) <= _LARGEST):
        raise Error(f"`{name}` has to be a number, not {text[:40]!r}.")
    return int(text) if text else None


def text_in(name: str) -> str:
    return request.args.get(name, "").replace("\0", "").strip()[:500]


def here(**changes: object) -> str:
    """Returns this page's address, with some parameters changed."""
    query: dict[str, Any] = {**request.args, "token": None, **changes}
    return f"?{href(**query).partition('?')[2]}"


class Paged(NamedTuple, Generic[T]):
    items: Sequence[T]
    first: int
    total: int
    earlier: str | None
    later: str | None
    last: str | None
    number: int


def paged(items: Sequence[T], size: int, around: int = 0) -> Paged[T]:
    """Returns the page that the request names, or else the page with the item at `around`."""
    pages = max(math.ceil(len(items) / size), 1)
    page = min(number_in("page") or around // size + 1, pages)
    start = (page - 1) * size
    earlier = here(page=page - 1) if page > 1 else None
    later = here(page=page + 1) if page < pages else None
    last = here(page=pages) if page < pages else None
    return Paged(items[start : start + size], start + 1, len(items), earlier, later, last, page)


def download(content: str | bytes, name: str, kind: str) -> Response:
    name = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return Response(content, mimetype=kind, headers=headers)
