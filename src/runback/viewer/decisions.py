"""Fills in the forms that decide about a step or resume a run, and reads an edited call."""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterator
from typing import NamedTuple

from runback.core.codec import Tree, serialise
from runback.core.records import Run
from runback.core.replay.inbox import Pending
from runback.core.values.nodes import Path, format_path, tag_of
from runback.query import editing, formatting, status, threads
from runback.query.overview import head_of
from runback.recovery import leftovers, preview
from runback.store import Store

_CHANGE_SHOWN = 300


class ResumeOffer(NamedTuple):
    run: str
    seen: str
    """The fingerprint of the run."""
    repeated: list[preview.RepeatedEffect]


class DecisionForm(NamedTuple):
    pending: Pending
    arguments: str | None
    """The call's arguments as JSON, if they can be edited. They start as last approved."""
    key: str | None
    """The key that Runback gave the effect."""
    seen: str
    """The fingerprint of the step."""
    renewal: ResumeOffer | None
    """The resume that asks again, if the request has expired."""


class DecidedRun(NamedTuple):
    """A run with the decisions that it has yet to act on."""

    run: str
    decisions: list[preview.UnusedDecision]
    resume: ResumeOffer | None
    """None while the run still waits for another decision, or cannot be resumed from a page."""
    obstacle: str | None


def open_requests(run: Run, store: Store) -> list[Pending]:
    left = leftovers.requests_of(status.recording_of(run))
    waiting = (*left, *status.pending_requests(run), *threads.unanswered(run, store))
    return list({each.step: each for each in waiting}.values())


def decision_form(run: Run, pending: Pending) -> DecisionForm:
    step = run.step(pending.step)
    arguments = None
    if editing.has_editable_arguments(step):
        earlier = pending.earlier_approval
        arguments = editing.as_editable(earlier.input if earlier else pending.input)
    has_expired = pending.expires is not None and pending.expires < dt.datetime.now(dt.UTC)
    renewal = resume_offer(run) if has_expired else None
    return DecisionForm(
        pending, arguments, step.facts.get("key"), preview.fingerprint(step), renewal
    )


def resume_offer(run: Run) -> ResumeOffer:
    return ResumeOffer(run.id, status.head_hash(run).hex(), preview.repeated_effects(run))


def decided_run(run: Run) -> DecidedRun:
    head = head_of(run)
    is_ready = head.can_resume and not status.unsettled_effects(run)
    resume = resume_offer(run) if is_ready else None
    return DecidedRun(run.id, preview.unused_decisions(run), resume, head.obstacle)


def changes(asked: Tree, approved: Tree) -> Iterator[tuple[str, str, str | None]]:
    """Yields each changed argument, with the agent's value and the person's. None is a deletion."""
    if not (isinstance(asked, dict) and isinstance(approved, dict)):
        return
    for name, value in approved.items():
        if serialise(value) != serialise(asked.get(name)):
            before = formatting.brief(asked.get(name), _CHANGE_SHOWN)
            yield name, before, formatting.brief(value, _CHANGE_SHOWN)
    for name, value in asked.items():
        if name not in approved:
            yield name, formatting.brief(value, _CHANGE_SHOWN), None


def left_out(typed: Tree, asked: Tree, path: Path = ()) -> Iterator[str]:
    """Yields the fields of objects that were deleted from the arguments of an edited call.

    The call would get a value for each of them all the same, and not one that the person saw. A
    key of a plain dictionary or an item of a list can really be deleted.
    """
    has_fields = tag_of(asked) in ("dataclass", "pydantic")
    if tag_of(asked):
        asked = asked.get("value")
    if tag_of(typed):
        typed = typed.get("value")
    if isinstance(asked, dict) and isinstance(typed, dict):
        for name in asked:
            if name in typed:
                yield from left_out(typed[name], asked[name], (*path, name))
            elif has_fields:
                yield format_path((*path, name))
    elif isinstance(asked, list) and isinstance(typed, list) and asked:
        for index, item in enumerate(typed):
            yield from left_out(item, asked[min(index, len(asked) - 1)], (*path, index))
