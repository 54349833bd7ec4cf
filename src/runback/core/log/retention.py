"""Retention: how much of a run is kept, and for how long.

A run first keeps its `content`, then only its `hashes`, then only its `metadata`. An `erased` run
also loses its tags and names. Dropping content leaves the entries as they are. The later stages
rewrite them, and the run's last entry then lists the links that the hash chain had before.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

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
from runback.core.log.facts import FactKey
from runback.core.log.vocabulary import REFUSED_STATUSES, TRANSPORT_KINDS
from runback.core.values.hashing import NOT_CAPTURED, Ref

if TYPE_CHECKING:
    from runback.core.log.recording import Recording
    from runback.core.settings import Retention

STAGES = ("content", "hashes", "metadata", "erased")
CONTENT, HASHES, METADATA, ERASED = range(len(STAGES))

_HASHED_FACTS: tuple[FactKey, ...] = ("key", "request_key", "edited_from")
"""These facts are hashes of content or may be, and are emptied along with the other hashes."""
_ANONYMOUS_FACTS: tuple[FactKey, ...] = (
    "model",
    "answered_by",
    "usage",
    "http_status",
    "model_error",
    "fidelity",
    "unmeasured",
)
"""These facts say nothing about a person, and survive erasure."""
_EFFECT_FACTS: tuple[FactKey, ...] = ("key", "settled")
"""Without these facts an effect would look as if it had never happened."""


def stage_due(rules: Retention, age: int, *, has_acted: bool) -> int:
    """Returns the stage that a run of this age should be in."""
    own = rules.effects if has_acted else rules
    keep_hashes = _period(own.hashes, rules.hashes)
    keep_content = _period(own.content, rules.content)
    if keep_content is None:
        keep_content = keep_hashes
    if keep_content is None or age < keep_content:
        return CONTENT
    if keep_hashes is None or age < keep_hashes:
        return HASHES
    return METADATA


def _period(own: str | float | None, default: str | float | None) -> float | None:
    span = default if own is None else own
    return None if span is None else durations.period(span)


def has_acted(recording: Recording) -> bool:
    def acted(step: StepRecord) -> bool:
        if step.origin == "imported":
            return step.effect and step.status not in REFUSED_STATUSES
        return ledger.may_have_acted(step) and recording.has_performed(step)

    return any(map(acted, recording.every_step))


def lasting(entry: Entry) -> list[Ref]:
    """Returns the values that never expire: they describe the run's code, not its users' data."""
    refs: tuple[Ref | None, ...] = ()
    if isinstance(entry, RunStarted | RunResumed):
        refs = entry.conditions, entry.policy
    elif isinstance(entry, RunEnded):
        refs = (entry.sources,)
    return [ref for ref in refs if ref]


def reduced(entry: Entry, stage: int) -> Entry:
    """Returns the entry with only what this stage keeps."""
    if stage < METADATA:
        return entry
    kept = lasting(entry)
    entry = with_refs(entry, lambda ref: ref if ref in kept else _without_hash(ref))
    if isinstance(entry, ContentPruned):
        return replace(entry, values=(), snapshots=())
    if isinstance(entry, Snapshot):
        return replace(entry, digest=b"", root=b"")
    if isinstance(entry, StepRecord):
        facts = {key: "" if key in _HASHED_FACTS else value for key, value in entry.facts.items()}
        entry = replace(entry, files=None, facts=facts)
    return _anonymous(entry) if stage == ERASED else entry


def _without_hash(ref: Ref) -> Ref:
    return Ref(b"", 0, (), ref.state if ref.state == NOT_CAPTURED else "")


def _anonymous(entry: Entry) -> Entry:
    if isinstance(entry, RunStarted):
        return replace(entry, name=STAGES[ERASED], tags={}, identity=None)
    if not isinstance(entry, StepRecord):
        return entry
    facts = {key: entry.facts[key] for key in entry.facts if key in _ANONYMOUS_FACTS}
    if ledger.may_have_acted(entry):
        facts |= {key: entry.facts[key] for key in _EFFECT_FACTS if key in entry.facts}
    # The names of these kinds come from the data that the agent worked on, not from its code.
    name = entry.kind if entry.kind in (*TRANSPORT_KINDS, "checkpoint") else entry.name
    return replace(entry, name=name, facts=facts, task="", checkpoint=None)
