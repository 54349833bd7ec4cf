"""Triage of many runs, and the suspects of one. Both are read in the background, and kept."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from flask import Blueprint, redirect, request
from werkzeug import Response

from runback.core.errors import Error
from runback.core.records import STATUSES, Run
from runback.query import listing, selection, status
from runback.query.words import digest_of
from runback.reports.triage import triaging
from runback.reports.triage.report import NEWEST, Example, Group, Triage
from runback.runtime.base.configuration import find_settings
from runback.store.database import Damaged
from runback.viewer import filters
from runback.viewer.access import READER, needs
from runback.viewer.addresses import href
from runback.viewer.background import Job
from runback.viewer.pages.common import indexing_job, jobs, paged, store, text_in
from runback.viewer.rendering import render

pages = Blueprint("triage", __name__, url_prefix="/triage")

_STARTED_UNASKED = 300
"""A triage of more runs than this waits until the user has seen its estimate."""
_MOST_RUNS = 10_000
_SECONDS_PER_RUN = 0.015
_SECONDS_HELD = 1.0
_SECONDS_HELD_FOR_SUSPECTS = 0.3
_REST = 20
"""Suspects are kept for at least this many times as long as it took to find them."""
_RUNS_SHOWN = 50


def _key(asked: Mapping[str, str]) -> tuple[str, str]:
    return "triage", filters.pack(asked)


def _id_of(group: Group) -> str:
    """A group keeps its id when the triage is made again, unlike its place in the ranking."""
    return digest_of(group.title)[:12]


def _count(wanted: selection.RunFilter) -> int:
    """Counts the runs that a triage would read."""
    if wanted.limit and wanted.limit > _MOST_RUNS:
        raise Error(f"This page reads up to {_MOST_RUNS:,} runs.", "Ask for fewer.")
    return selection.count_selected(store(), replace(wanted, limit=wanted.limit or NEWEST))


def _start(asked: Mapping[str, str], wanted: selection.RunFilter, count: int) -> Job:
    source = store()
    prices = find_settings(os.getcwd()).prices

    def work(job: Job) -> Triage:
        return triaging.triage_runs(source, wanted, prices, job.advance)

    return jobs().start(_key(asked), selection.revision(source), work, count)


@pages.get("")
def show() -> tuple[str, int]:
    asked = filters.asked_in(request.args)
    shared = {"asked": asked, "statuses": STATUSES}
    try:
        return render("triage.html", **shared, **_state(asked)), 200
    except Damaged:
        raise
    except Error as error:
        return render("triage.html", **shared, state="error", error=error), 400


def _state(asked: Mapping[str, str]) -> dict[str, Any]:
    wanted = filters.run_filter(asked)
    if indexing := indexing_job(wanted):
        return {"state": "indexing", "job": indexing}
    revision = selection.revision(store())
    job = jobs().get(_key(asked))
    if job is None or _is_spent(job, revision):
        count = _count(wanted)
        if not count:
            return {"state": "empty"}
        if count > _STARTED_UNASKED:
            seconds = count * _SECONDS_PER_RUN
            return {"state": "estimate", "count": count, "seconds": seconds, "newest": NEWEST}
        job = _start(asked, wanted, count)
    if not job.wait(_SECONDS_HELD):
        return {"state": "reading", "job": job}
    if job.error:
        raise job.error
    if job.result is None:
        return {"state": "stopped", "job": job}
    groups = {_id_of(group): group for group in job.result.groups}
    found = {"job": job, "report": job.result, "groups": groups}
    found["is_out_of_date"] = job.version != revision
    if text_in("group") in groups:
        return {**found, "state": "group", **_group(asked, groups[text_in("group")])}
    return {**found, "state": "chart", "is_group_gone": bool(text_in("group"))}


def _is_spent(job: Job, revision: selection.Revision) -> bool:
    """Whether a kept result must not be shown again, or is as quickly made anew."""
    if not job.is_finished:
        return False
    # The result quotes runs, whose content may have been pruned or erased since.
    if job.version.retention != revision.retention:
        return True
    is_quick = job.seconds < _SECONDS_HELD and not job.is_stopped
    return job.is_delivered and bool(job.error or (is_quick and job.version != revision))


def _group(asked: Mapping[str, str], group: Group) -> dict[str, Any]:
    page = paged(group.runs, _RUNS_SHOWN)
    found = (selection.run_with_id(store(), example.run) for example in page.items)
    described = listing.describe(store(), [run for run in found if run])
    return {
        "group": group,
        "page": page,
        "described": {each.run.id: each for each in described},
        "among": filters.pack(asked, _id_of(group)),
        "end": text_in("end"),
    }


@pages.post("")
@needs(READER)
def control() -> Response:
    """Starts or stops a triage. It changes no run and costs nothing, so a reader may do it."""
    asked = filters.asked_in(request.args)
    if "stop" not in request.form:
        wanted = filters.run_filter(asked)
        _start(asked, wanted, _count(wanted))
    elif job := jobs().get(_key(asked)):
        job.is_stopped = True
    return redirect(href("triage", **asked), 303)


def example_beside(
    asked: Mapping[str, str], group_id: str, run: str, *, is_next: bool
) -> Example | None:
    """Returns the run after or before this one in a group of the kept triage, if there is one."""
    job = jobs().get(_key(asked))
    for group in job.result.groups if job and job.result else ():
        ids = [example.run for example in group.runs]
        if _id_of(group) == group_id and run in ids:
            place = ids.index(run) + (1 if is_next else -1)
            return group.runs[place] if 0 <= place < len(ids) else None
    return None


def suspects_of(run: Run) -> Job:
    """Returns the job that ranks the run's steps, which may not have finished."""
    source = store()
    prices = find_settings(os.getcwd()).prices
    revision = selection.revision(source)

    def work(job: Job) -> Triage:
        return triaging.triage_run(source, run, prices, job.advance)

    key = "suspects", run.id, status.head_hash(run), revision.retention
    job = jobs().get(key)
    # An open page asks every few seconds, and in a busy store there are always new scores.
    if job is None or job.age > _REST * job.seconds:
        job = jobs().current(key, revision.scores, work)
    job.wait(_SECONDS_HELD_FOR_SUSPECTS)
    return job
