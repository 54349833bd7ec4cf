"""Stores and reads correction notes and sign-offs.

Each is a note in the run's journal that replays, resumes and forks ignore. Its text is ordinary
content, so redaction and retention apply to it.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterable
from contextlib import suppress
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from runback.core.codec import encode, parse
from runback.core.errors import Error
from runback.core.log.entries import Note, to_datetime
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

CORRECTIONS = "corrections"
SIGNOFFS = "signoffs"
_MAX_TEXT = 100_000


class Correction(Reportable, frozen=True):
    """A person's note on a mistake in a run.

    Attributes:
        by: Who wrote the note.
        time: When the note was added.
        wrong: What was wrong.
        found: How the mistake was found.
        change: What should change.
    """

    by: str
    time: dt.datetime
    wrong: str
    found: str
    change: str


class Departure(msgspec.Struct, frozen=True):
    """One way in which the agent has changed since a sign-off."""

    aspect: str
    """`model`, `instructions`, `tools` or `policy`."""
    run: str
    """The first run that differs in this aspect."""
    explanation: str


class Signoff(Reportable, frozen=True):
    """A person's acceptance of the agent as it was in one run.

    Attributes:
        owner: Who is responsible for the agent.
        time: When the run was signed off.
        version: The version that the owner accepts.
        fallback: What to do if the agent cannot be used.
        is_stale: Whether a later run has another model, instructions, tools or policy.
        differs: What has changed, and the first run that shows each change.
        unchecked: The runs that were not compared in full, as they are damaged or lack values.
    """

    owner: str
    time: dt.datetime
    version: str
    fallback: str
    is_stale: bool = False
    differs: tuple[Departure, ...] = ()
    unchecked: tuple[str, ...] = ()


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
            raise Error(
                f"`{name}` needs some text, and is {given!r}.", f"Give the text with `{name}=`."
            )
        if name in ("by", "owner") and not given.isprintable():
            raise Error(f"{given!r} is not a name.", f"Give `{name}=` one line of text.")
        if len(given) > _MAX_TEXT:
            raise Error(f"`{name}` is over {_MAX_TEXT:,} characters long.", "Shorten it.")
        checked[name] = given.strip().encode(errors="replace").decode()
    return checked


def _append(store: Store, run: str, topic: str, form: type[R], fields: dict[str, str]) -> R:
    with Lease.held(store, run):
        recording = load(store, run)
        value = redactor_of(recording).redact_value(
            encode([{**fields, "time": to_datetime(now()).isoformat()}])
        )
        writer = Writer.reopen(store, recording)
        writer.add(Note(topic, value.ref), [value])
        writer.commit()
    return msgspec.convert(parse(value.data)[0], form)


def corrections_of(contents: Contents) -> list[Correction]:
    return msgspec.convert(contents.noted(CORRECTIONS), list[Correction])


def count_expired(contents: Contents) -> int:
    recording = contents.recording
    notes = (note for note in recording.timeline.notes if note.topic in (CORRECTIONS, SIGNOFFS))
    return sum(not recording.has(note.items) for note in notes)


def signoffs_of(contents: Contents, later: Iterable[Run]) -> list[Signoff]:
    """Returns the sign-offs, each compared with the rest of its own run and with the `later` runs,
    which come oldest first."""
    signoffs = msgspec.convert(contents.noted(SIGNOFFS), list[Signoff])
    if not signoffs:
        return []
    others = [(run.id, _config_of(run)) for run in later]
    return [_judged(signoff, contents, others) for signoff in signoffs]


def _config_of(run: Run) -> agent_config.AgentConfig | None:
    with suppress(Damaged):
        contents = Contents(run._load())
        return agent_config.config_of(contents, contents.steps, _execution_starts(contents))
    return None


def _execution_starts(contents: Contents) -> list[int]:
    recording = contents.recording
    return [recording.opening.started, *(each.started for each in recording.timeline.resumes)]


def _judged(
    signoff: Signoff, contents: Contents, others: list[tuple[str, agent_config.AgentConfig | None]]
) -> Signoff:
    def own_config(*, is_before: bool) -> agent_config.AgentConfig:
        def is_included(time: int) -> bool:
            return (to_datetime(time) <= signoff.time) == is_before

        steps = (step for step in contents.steps if is_included(step.started))
        starts = filter(is_included, _execution_starts(contents))
        return agent_config.config_of(contents, steps, starts)

    signed = own_config(is_before=True)
    own_id = contents.recording.id
    differs: dict[str, Departure] = {}
    unchecked = [own_id] if signed.unknown and others else []
    for run, config in [(own_id, own_config(is_before=False)), *others]:
        if config is None or config.unknown - signed.unknown:
            unchecked.append(run)
        if config is not None:
            for aspect, explanation in agent_config.differences(signed, config):
                differs.setdefault(aspect, Departure(aspect, run, explanation))
    found = tuple(differs.values())
    return replace(signoff, is_stale=bool(found), differs=found, unchecked=tuple(unchecked))
