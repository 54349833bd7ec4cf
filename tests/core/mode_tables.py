"""Builds the histories, requests and tables with which the modes are tested."""

from typing import NamedTuple

import pytest
from msgspec.structs import replace

from runback.core.codec import encode
from runback.core.log.diagnostics import StopReason
from runback.core.log.entries import RunEnded, RunStarted, StepRecord
from runback.core.log.recording import Recording
from runback.core.log.request import StepRequest
from runback.core.log.timeline import Timeline
from runback.core.policy.rules import Policy
from runback.core.replay.decision import Source, WaitFor
from runback.core.settings import Authority, Settings, ToolRule
from runback.core.values.hashing import Value

CONTENT = {}


def value(data):
    stored = Value.of(encode(data))
    CONTENT[stored.ref.digest] = stored.data
    return stored


def ask(name, given=None, *, kind="tool", effect=False, parent=0, **fields):
    return StepRequest(kind, name, value({"x": given}), effect, "", parent, **fields)


def recorded(request, status="ok", facts=None, **fields):
    """The record of a request. `history` gives it its number and its times."""
    facts = dict(facts or {})
    if request.effect:
        facts["key"] = f"key of {request.name}"
    fields.setdefault("output", value("result").ref if status == "ok" else None)
    return StepRecord(
        0,
        request.kind,
        request.name,
        status,
        0,
        request.input.ref,
        effect=request.effect,
        parent=request.parent,
        facts=facts,
        **fields,
    )


def history(*steps, ended="ok", then=()):
    """A run of these steps, one after the other. With `ended=None` its process was killed."""
    started = RunStarted("run", "agent", 1, value({"directory": ""}).ref, value({}).ref)
    entries = [started]
    for number, step in enumerate(steps, 1):
        elapsed = None if step.status in ("unknown", "waiting") else 5
        entries.append(replace(step, number=number, started=10 * number, elapsed=elapsed))
    if ended:
        entries.append(RunEnded(ended, 1000, value({"value": None, "stdout": ""}).ref))
    entries += then
    timeline = Timeline(entries)
    return Recording(
        opening=started,
        entries=tuple(entries),
        timeline=timeline,
        records=timeline.path,
        read=lambda ref: CONTENT[ref.digest],
        spooled=lambda number: [],
        stored=CONTENT,
        length=len(entries),
        link=b"",
    )


class Row(NamedTuple):
    name: str
    mode: object
    requests: list
    source: Source
    number: int = 0
    wait: WaitFor | None = None
    stop: StopReason | None = None
    mismatch: str | None = None


def table(*rows):
    return pytest.mark.parametrize("row", rows, ids=[row.name for row in rows])


def check(row):
    for request in row.requests[:-1]:
        row.mode.decide(request)
    assert not row.mode.diagnostics.stopped
    decision = row.mode.decide(row.requests[-1])
    diagnostics = row.mode.diagnostics
    mismatch = diagnostics.mismatch.reason if diagnostics.mismatch else None
    assert (decision.source, decision.number, decision.wait) == (row.source, row.number, row.wait)
    assert (diagnostics.stop_reason, mismatch) == (row.stop, row.mismatch)


def under(settings, mode):
    mode.policy = Policy(settings)
    return mode


LOOK, PAY, NEW_READ = ask("look"), ask("pay", effect=True), ask("search")
NEW_EFFECT = ask("mail", effect=True)
THINK = ask("chat", kind="model", editable=frozenset({"model"}))
HELPER, INNER = ask("helper", kind="agent"), ask("look", parent=1)
FINISHED = history(recorded(LOOK), recorded(THINK), recorded(PAY))
KILLED_IN_PAY = history(recorded(LOOK), recorded(PAY, "unknown"), ended=None)

NEEDS_APPROVAL = Settings(tools={"pay": ToolRule(approval=True), "look": ToolRule(approval=True)})
NO_SCOPES = Settings(authority=Authority(scopes=()))
WITH_FALLBACK = replace(NO_SCOPES, tools={"pay": ToolRule(fallback="shop:queue")})
SCOPED_PAY = replace(PAY, scope="money")

LIVE, RECORDED, NONE = Source.LIVE, Source.RECORDED, Source.NONE
DRIFT, GAP, WITHHELD = StopReason.DRIFT, StopReason.GAP, StopReason.WITHHELD
