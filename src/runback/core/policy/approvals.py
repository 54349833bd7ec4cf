"""What a step's receipt says about who let it run.

A request to a person is the step's own receipt, with the status `waiting`. A decision is a later
receipt for the same step, and the step's intent replaces that. So an approval is bound to that step
and its arguments, and is used once, with no record of its own to keep in line.
"""

from __future__ import annotations

import datetime as dt

import msgspec

from runback.core.errors import Denied
from runback.core.log.diagnostics import Wait
from runback.core.log.entries import StepRecord, to_datetime
from runback.core.log.facts import ALLOWED, ANSWER, APPROVAL, FactKey, Facts
from runback.core.policy.rules import PolicyDecision

_KEPT: tuple[FactKey, ...] = ("ruling", "reason", "request", "approved_by", "settlements")
"""The facts that a step keeps when it is taken up again."""
_DECIDERS: dict[FactKey, str] = {
    "approved_by": "approved",
    "rejected_by": "rejected",
    "answer_from": "answered",
}


class Approval(msgspec.Struct, frozen=True):
    """A request to a person, and what came of it."""

    policy: str | None
    """The version under which it was made."""
    requested: dt.datetime
    expires: dt.datetime | None
    by: str | None
    decided: dt.datetime | None
    is_edited: bool
    """Whether the person changed the arguments."""


def facts_of(ruling: PolicyDecision) -> Facts:
    return (
        {} if ruling.decision == ALLOWED else {"ruling": ruling.decision, "reason": ruling.reason}
    )


def requested(ruling: PolicyDecision, policy: str | None, time: int, term: int | None) -> Facts:
    request = {"policy": policy, "at": time, "term": term}
    return {**facts_of(ruling), "waits_for": ruling.decision, "request": request}


def decided(facts: Facts, decision: str, by: str, time: int) -> Facts:
    """Only an approval leaves the step waiting: to be run."""
    gone = ("approved_by",) if decision == "approved" else ("approved_by", "waits_for")
    role = next(role for role, word in _DECIDERS.items() if word == decision)
    kept = {name: value for name, value in facts.items() if name not in gone}
    return {**kept, role: by, "request": {**facts["request"], "decided": time}}


def settled(facts: Facts, is_done: bool, by: str, time: int) -> Facts:
    """A settlement that replaces another is listed after it."""
    latest = {"by": by, "done": is_done, "at": f"{to_datetime(time):%Y-%m-%dT%H:%M:%SZ}"}
    return {**facts, "settlements": [*facts.get("settlements", ()), latest]}


def settlements_of(step: StepRecord) -> list[str]:
    """In words, oldest first."""
    return [
        f"{'done' if each['done'] else 'not done'}, by {each['by']} at {each['at']}"
        for each in step.facts.get("settlements", ())
    ]


def kept(step: StepRecord) -> Facts:
    return {name: step.facts[name] for name in _KEPT if name in step.facts}


def deadline(step: StepRecord) -> int | None:
    request = step.facts["request"]
    return request.get("decided", request["at"]) + request["term"] if request["term"] else None


def lapse(step: StepRecord, policy: str | None, time: int) -> str | None:
    """Why a request, or its approval, no longer holds."""
    what = "approval" if "approved_by" in step.facts else "request"
    if step.facts["ruling"] == ANSWER:
        return None
    if step.facts["request"]["policy"] != policy:
        return f"the policy has changed since the last {what}"
    return f"the last {what} has expired" if time > (deadline(step) or time) else None


def is_open(step: StepRecord) -> bool:
    return (
        step.status == "waiting" and "waits_for" in step.facts and "approved_by" not in step.facts
    )


def is_edited(step: StepRecord) -> bool:
    return "approved_by" in step.facts and step.asked is not None


def wait_for(step: StepRecord) -> Wait:
    needs = "approve" if step.facts["ruling"] == APPROVAL else "answer"
    return Wait(step.number, step.name, needs, step.facts["reason"], step.facts["request"]["at"])


def decision_of(step: StepRecord) -> str:
    ruling = PolicyDecision(step.facts.get("ruling", ALLOWED))
    made = (word for role, word in _DECIDERS.items() if role in step.facts)
    return next(made, "undecided") if ruling.needs_a_person else ruling.decision


def approval_of(step: StepRecord) -> Approval | None:
    if (request := step.facts.get("request")) is None:
        return None
    ends, ruled = deadline(step), request.get("decided")
    return Approval(
        policy=request["policy"],
        requested=to_datetime(request["at"]),
        expires=to_datetime(ends) if ends else None,
        by=next((step.facts[role] for role in _DECIDERS if role in step.facts), None),
        decided=to_datetime(ruled) if ruled else None,
        is_edited=is_edited(step),
    )


def rejection(tool: str, person: str, reason: str) -> Denied:
    """The error that the agent gets when a person rejects its call."""
    return Denied(f"{person} rejected {tool}: {reason or 'no reason was given'}")
