"""Lists every decision that people have made about a run's steps.

A later record of a step replaces the earlier ones, so an approval that lapsed or was taken back is
found only by reading all of the run's entries.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

from runback.core.identity import Authenticated, authenticated_in
from runback.core.log.entries import Entry, StepRecord, to_datetime
from runback.core.log.recording import Recording
from runback.core.policy import approvals


class HumanDecision(msgspec.Struct, frozen=True):
    """One decision of a person about a step."""

    step: int
    name: str
    decision: str
    """`approved`, `edited`, `withdrawn`, `rejected`, `answered`, `done`, `not_done`, `undone` or
    `kept`. `edited` is an approval with other arguments."""
    by: str
    authenticated: Authenticated | None
    time: dt.datetime
    seconds: float | None
    """How long the person worked on it, if that was measured."""


def decisions_of(entries: Iterable[Entry]) -> list[HumanDecision]:
    """Returns the decisions in the order in which they were made."""
    found: dict[object, HumanDecision] = {}
    for entry in entries:
        if isinstance(entry, StepRecord):
            for key, decision in _decisions_in(entry):
                found.setdefault((entry.number, key), decision)
    return list(found.values())


def earlier_approval(recording: Recording, number: int) -> StepRecord | None:
    """Returns the record of a step as it was last approved, for a request that is open again."""
    for entry in reversed(recording.entries):
        if (
            isinstance(entry, StepRecord)
            and entry.number == number
            and "approved_by" in entry.facts
        ):
            return entry
    return None


def _decisions_in(step: StepRecord) -> Iterator[tuple[object, HumanDecision]]:
    """Yields each decision in a record, with a key that is the same in every later record."""

    def made(word: str, by: str, time: dt.datetime, details: Mapping[str, Any]) -> HumanDecision:
        number = step.facts.get("closes", step.number)
        seconds = details.get("seconds")
        if not isinstance(seconds, int | float):
            seconds = None
        return HumanDecision(number, step.name, word, by, authenticated_in(details), time, seconds)

    approval = approvals.approval_of(step)
    request = step.facts.get("request") or {}
    if approval and approval.by and approval.decided:
        word = "edited" if approval.is_edited else approvals.decision_of(step)
        yield approval.decided, made(word, approval.by, approval.decided, request)
    if withdrawal := request.get("withdrawn"):
        time = to_datetime(withdrawal["at"])
        yield time, made("withdrawn", withdrawal["by"], time, withdrawal)
    for index, settlement in enumerate(step.facts.get("settlements", ())):
        word = "done" if settlement["done"] else "not_done"
        time = dt.datetime.fromisoformat(settlement["at"])
        yield index, made(word, settlement["by"], time, settlement)
    if "closed_by" in step.facts:
        word = "undone" if step.undoes else "kept"
        details = step.facts.get("closer", {})
        yield "closed", made(word, step.facts["closed_by"], to_datetime(step.started), details)
