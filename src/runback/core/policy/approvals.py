"""Reads and writes the facts that say who allowed a step to run.

A request to a person is the step's own record, with the status `waiting`. The person's decision is
a later record of the same step, and the write-ahead record replaces that when the step runs. So an
approval is bound to one step and its arguments, is used once, and needs no table of its own.
"""

from __future__ import annotations

import datetime as dt

import msgspec

from runback.core.errors import Denied
from runback.core.identity import Authenticated, Decider, authenticated_in, with_identity
from runback.core.log.diagnostics import Wait
from runback.core.log.entries import StepRecord, to_datetime
from runback.core.log.facts import ALLOWED, ANSWER, APPROVAL, FactKey, Facts
from runback.core.policy.rules import PolicyDecision
from runback.core.values.hashing import digest_of

_KEPT: tuple[FactKey, ...] = ("ruling", "reason", "request", "approved_by", "settlements")
"""The facts that a step keeps when it runs again."""
_DECIDERS: dict[FactKey, str] = {
    "approved_by": "approved",
    "rejected_by": "rejected",
    "answer_from": "answered",
}


class Approval(msgspec.Struct, frozen=True):
    """A request to a person, and what came of it."""

    policy: str | None
    """The version of the policy under which the request was made."""
    requested: dt.datetime
    expires: dt.datetime | None
    by: str | None
    decided: dt.datetime | None
    is_edited: bool
    """Whether the person changed the arguments."""
    authenticated: Authenticated | None = None
    """The identity behind the name in `by`. None for a decision of an earlier version."""


def facts_of(ruling: PolicyDecision) -> Facts:
    """Returns the facts that record the policy's decision."""
    if ruling.decision == ALLOWED:
        return {}
    return {"ruling": ruling.decision, "reason": ruling.reason}


def requested(ruling: PolicyDecision, policy: str | None, time: int, term: int | None) -> Facts:
    """Returns the facts of a step that starts to wait for a person, for at most `term`."""
    request = {"policy": policy, "at": time, "term": term}
    return {**facts_of(ruling), "waits_for": ruling.decision, "request": request}


def decided(facts: Facts, decision: str, by: Decider, time: int) -> Facts:
    """Returns the facts after a person has `approved`, `rejected` or `answered` the step."""
    updated = dict(facts)
    updated.pop("approved_by", None)
    if decision != "approved":
        # An approved step keeps waiting until a resume runs it.
        updated.pop("waits_for", None)
    decider = next(key for key, word in _DECIDERS.items() if word == decision)
    updated[decider] = by.name
    updated["request"] = {**_undecided_request(facts), "decided": time, **by.details}
    return updated


def withdrawn(facts: Facts, by: Decider, time: int) -> Facts:
    """Returns the facts after a person has taken back an approval, which reopens the request."""
    updated = dict(facts)
    del updated["approved_by"]
    withdrawal = {"by": by.name, "at": time, **by.details}
    updated["request"] = {**_undecided_request(facts), "withdrawn": withdrawal}
    return updated


def _undecided_request(facts: Facts) -> dict[str, object]:
    return {key: facts["request"][key] for key in ("policy", "at", "term")}


def fingerprint(step: StepRecord) -> str:
    """Hashes what a decision rests on: the call, the request, and any earlier decision."""
    facts = [step.facts.get(key) for key in ("request", "approved_by", "settled", "settlements")]
    state = [step.number, step.name, step.status, step.input.digest, facts]
    return digest_of(msgspec.json.encode(state, order="sorted")).hex()


def settled(facts: Facts, is_done: bool, by: Decider, time: int) -> Facts:
    """Returns the facts with one more settlement. Earlier settlements stay in the list."""
    at = f"{to_datetime(time):%Y-%m-%dT%H:%M:%SZ}"
    latest = {"by": by.name, "done": is_done, "at": at, **by.details}
    return {**facts, "settlements": [*facts.get("settlements", ()), latest]}


def settlements_of(step: StepRecord) -> list[str]:
    """Describes each settlement of the step, oldest first."""
    described = []
    for each in step.facts.get("settlements", ()):
        outcome = "done" if each["done"] else "not done"
        words = f"{outcome}, by {each['by']} at {each['at']}"
        described.append(with_identity(words, authenticated_in(each)))
    return described


def kept(step: StepRecord) -> Facts:
    """Returns the facts about policy and approval that the step keeps when it runs again."""
    return {key: step.facts[key] for key in _KEPT if key in step.facts}


def deadline(step: StepRecord) -> int | None:
    """Returns when the request expires, or its approval if it has one."""
    request = step.facts["request"]
    if not request["term"]:
        return None
    expiry: int = request.get("decided", request["at"]) + request["term"]
    return expiry


def lapse(step: StepRecord, policy: str | None, time: int) -> str | None:
    """Returns why a request, or its approval, no longer holds. Returns None if it still does."""
    if step.facts["ruling"] == ANSWER:
        return None
    what = "approval" if "approved_by" in step.facts else "request"
    if step.facts["request"]["policy"] != policy:
        return f"the policy has changed since the last {what}"
    expiry = deadline(step)
    if expiry and time > expiry:
        return f"the last {what} has expired"
    return None


def is_open(step: StepRecord) -> bool:
    """Whether the step is waiting for a decision that nobody has made yet."""
    is_requested = step.status == "waiting" and "waits_for" in step.facts
    return is_requested and "approved_by" not in step.facts


def is_unused(step: StepRecord) -> bool:
    """Whether the step is approved, and has not begun to run."""
    return step.status == "waiting" and "waits_for" in step.facts and "approved_by" in step.facts


def is_edited(step: StepRecord) -> bool:
    """Whether the person who approved the step changed its arguments."""
    return "approved_by" in step.facts and step.asked is not None


def wait_for(step: StepRecord) -> Wait:
    needs = "approve" if step.facts["ruling"] == APPROVAL else "answer"
    return Wait(step.number, step.name, needs, step.facts["reason"], step.facts["request"]["at"])


def decision_of(step: StepRecord) -> str:
    """Returns the policy's decision, or the person's if the policy asked for one."""
    ruling = PolicyDecision(step.facts.get("ruling", ALLOWED))
    if not ruling.needs_a_person:
        return ruling.decision
    for key, word in _DECIDERS.items():
        if key in step.facts:
            return word
    return "undecided"


def approval_of(step: StepRecord) -> Approval | None:
    request = step.facts.get("request")
    if request is None:
        return None
    expiry = deadline(step)
    decided_at = request.get("decided")
    return Approval(
        policy=request["policy"],
        requested=to_datetime(request["at"]),
        expires=to_datetime(expiry) if expiry else None,
        by=next((step.facts[key] for key in _DECIDERS if key in step.facts), None),
        decided=to_datetime(decided_at) if decided_at else None,
        is_edited=is_edited(step),
        authenticated=authenticated_in(request),
    )


def rejection(tool: str, person: str, reason: str) -> Denied:
    """Returns the error that the agent gets when a person rejects its call."""
    return Denied(f"{person} rejected {tool}: {reason or 'no reason was given'}")
