"""What is left of a run, and when.

A run keeps its `content`, then only its `hashes`, then only its `metadata`; or it is `erased`,
which also takes its tags and names. Dropping content leaves the entries as they are. The later
stages rewrite them, and the run's last entry then says which links the chain had before.
"""

from __future__ import annotations

from msgspec.structs import replace

from runback.core import durations
from runback.core.log import ledger
from runback.core.log.entries import (
    ContentPruned,
    Entry,
    RunEnded,
    RunResumed,
    RunStarted,
    Snapshot,
    StepRecord,
    with_refs,
)
from runback.core.log.facts import Facts
from runback.core.log.recording import Recording
from runback.core.settings import Retention
from runback.core.values.hashing import NOT_CAPTURED, Ref

STAGES = ("content", "hashes", "metadata", "erased")
CONTENT, HASHES, METADATA, ERASED = range(len(STAGES))

_FOREVER = float("inf")
_HASHED_FACTS = ("key", "edited_from")
_COUNTED_FACTS = ("model", "answered_by", "usage", "http_status", "fidelity", "unmeasured")


def stage_due(rules: Retention, age: int, *, has_acted: bool) -> int:
    special = rules.effects if has_acted else rules
    content, hashes = _period(special.content, rules.content), _period(special.hashes, rules.hashes)
    content = hashes if content is None else content
    if content is None or age < content:
        return CONTENT
    return HASHES if age < (_FOREVER if hashes is None else hashes) else METADATA


def _period(*spans: str | float | None) -> float | None:
    return next((durations.period(span) for span in spans if span is not None), None)


def has_acted(recording: Recording) -> bool:
    def acted(step: StepRecord) -> bool:
        if step.origin == "imported":
            return step.effect and step.status not in ("denied", "withheld")
        return ledger.may_have_acted(step) and recording.has_performed(step)

    return any(map(acted, recording.every_step))


def lasting(entry: Entry) -> list[Ref]:
    """What a run was made with, which says nothing of whom it served, and never expires."""
    refs: tuple[Ref | None, ...] = ()
    if isinstance(entry, RunStarted | RunResumed):
        refs = entry.conditions, entry.policy
    elif isinstance(entry, RunEnded):
        refs = (entry.sources,)
    return [ref for ref in refs if ref]


def reduced(entry: Entry, stage: int) -> Entry:
    if stage < METADATA:
        return entry
    kept = lasting(entry)
    entry = with_refs(entry, lambda ref: ref if ref in kept else _without_hash(ref))
    if isinstance(entry, ContentPruned):
        return replace(entry, values=(), snapshots=())
    if isinstance(entry, Snapshot):
        return replace(entry, digest=b"", root=b"")
    if isinstance(entry, StepRecord):
        facts = {name: "" if name in _HASHED_FACTS else f for name, f in entry.facts.items()}
        entry = replace(entry, files=None, facts=facts)
    return _anonymous(entry) if stage == ERASED else entry


def _without_hash(ref: Ref) -> Ref:
    return Ref(b"", 0, (), ref.state if ref.state == NOT_CAPTURED else "")


def _anonymous(entry: Entry) -> Entry:
    if isinstance(entry, RunStarted):
        return replace(entry, name=STAGES[ERASED], tags={}, identity=None)
    if not isinstance(entry, StepRecord):
        return entry
    facts: Facts = {n: fact for n, fact in entry.facts.items() if n in _COUNTED_FACTS}
    if ledger.may_have_acted(entry):
        # Without these it would read as an effect that never took place.
        facts |= {name: entry.facts[name] for name in ("key", "settled") if name in entry.facts}
    # These names are made of what the agent was working on, not of its code.
    name = entry.kind if entry.kind in ("http", "process", "checkpoint") else entry.name
    return replace(entry, name=name, facts=facts, task="", checkpoint=None)
