"""Correction notes and sign-offs.

Each is a note in the run's chain, which no mode reads, and all of it is content: redaction and
retention treat it like any other value.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from runback.core.codec import encode, parse
from runback.core.errors import Error
from runback.core.log.entries import Note, moment
from runback.core.records import Run
from runback.core.reports import Reportable
from runback.reports import agent_config
from runback.reports.contents import Contents
from runback.runtime.base.clock import now
from runback.runtime.base.redacting import redactor_of
from runback.store import Store
from runback.store.database import Damaged
from runback.store.leases import Lease
from runback.store.reader import load
from runback.store.writer import Writer

CORRECTIONS, SIGNOFFS = "corrections", "signoffs"
_MAX_TEXT = 100_000


class Correction(Reportable, frozen=True):
    by: str
    time: dt.datetime
    wrong: str
    found: str
    change: str


class Departure(msgspec.Struct, frozen=True):
    aspect: str
    """`model`, `instructions`, `tools` or `policy`."""
    run: str
    """The first run that differs in it."""
    explanation: str


class Signoff(Reportable, frozen=True):
    owner: str
    time: dt.datetime
    version: str
    fallback: str
    is_stale: bool = False
    differs: tuple[Departure, ...] = ()
    unchecked: tuple[str, ...] = ()
    """The runs that could not be compared in full, as they are damaged or lack values."""


R = TypeVar("R", Correction, Signoff)


def correct(store: Store, run: str, by: str, wrong: str, found: str, change: str) -> Correction:
    fields = _checked(by=by, wrong=wrong, found=found, change=change)
    return _append(store, run, CORRECTIONS, Correction, fields)


def sign(store: Store, run: str, owner: str, version: str, fallback: str) -> Signoff:
    fields = _checked(owner=owner, version=version, fallback=fallback)
    return _append(store, run, SIGNOFFS, Signoff, fields)


def _checked(**fields: object) -> dict[str, str]:
    checked = {}
    for name, given in fields.items():
        if not (isinstance(given, str) and given.strip()):
            raise Error(f"`{name}` needs some text, and is {given!r}.", f"Give it with: --{name}")
        if name in ("by", "owner") and not given.isprintable():
            raise Error(f"{given!r} is not a name.", f"Give one line with: --{name} NAME")
        if len(given) > _MAX_TEXT:
            raise Error(f"`{name}` is over {_MAX_TEXT:,} characters long.", "Shorten it.")
        checked[name] = given.strip().encode(errors="replace").decode()
    return checked


def _append(store: Store, run: str, topic: str, form: type[R], fields: dict[str, str]) -> R:
    with Lease.held(store, run):
        recording = load(store, run)
        value = redactor_of(recording).redact_value(
            encode([{**fields, "time": moment(now()).isoformat()}])
        )
        writer = Writer.reopen(store, recording)
        writer.add(Note(topic, value.ref), [value])
        writer.commit()
    return msgspec.convert(parse(value.data)[0], form)


def corrections_of(contents: Contents) -> list[Correction]:
    return msgspec.convert(contents.noted(CORRECTIONS), list[Correction])


def expired_remarks(contents: Contents) -> int:
    recording = contents.recording
    notes = (note for note in recording.timeline.notes if note.topic in (CORRECTIONS, SIGNOFFS))
    return sum(not recording.has(note.items) for note in notes)


def signoffs_of(contents: Contents, later: Iterable[Run]) -> list[Signoff]:
    """Each set against what its own run did after it, and the `later` runs, oldest first."""
    signoffs = msgspec.convert(contents.noted(SIGNOFFS), list[Signoff])
    if not signoffs:
        return []
    others = [(run.id, _setup_of(run)) for run in later]
    return [_judged(signoff, contents, others) for signoff in signoffs]


def _setup_of(run: Run) -> agent_config.Setup | None:
    with suppress(Damaged):
        contents = Contents(run._load())
        return agent_config.setup_of(contents, contents.steps, _starts(contents))
    return None


def _starts(contents: Contents) -> list[int]:
    recording = contents.recording
    return [recording.opening.started, *(life.started for life in recording.timeline.lives)]


def _judged(
    signoff: Signoff, contents: Contents, others: list[tuple[str, agent_config.Setup | None]]
) -> Signoff:
    def halves() -> Iterator[agent_config.Setup]:
        for is_before in (True, False):
            steps = (s for s in contents.steps if (moment(s.started) <= signoff.time) == is_before)
            starts = (t for t in _starts(contents) if (moment(t) <= signoff.time) == is_before)
            yield agent_config.setup_of(contents, steps, starts)

    (signed, since), own = halves(), contents.recording.id
    differs: dict[str, Departure] = {}
    unchecked = [own] if signed.unknown and others else []
    for run, setup in [(own, since), *others]:
        if setup is None or setup.unknown - signed.unknown:
            unchecked.append(run)
        for aspect, explanation in agent_config.differences(signed, setup) if setup else ():
            differs.setdefault(aspect, Departure(aspect, run, explanation))
    found = tuple(differs.values())
    return replace(signoff, is_stale=bool(found), differs=found, unchecked=tuple(unchecked))
