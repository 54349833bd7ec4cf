"""Stores and reads correction notes and sign-offs.

Each is a note in the run's journal that replays, resumes and forks ignore. Its text is ordinary
content, so redaction and retention apply to it.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from runback.core.codec import encode, parse
from runback.core.errors import Error
from runback.core.identity import Authenticated, Decider, Outdated
from runback.core.log.entries import Note, to_datetime
from runback.core.records import Run
from runback.core.reports import Reportable
from runback.core.scores import Score
from runback.query import scores
from runback.reports import acceptance_checks, agent_config
from runback.reports.contents import Contents
from runback.runtime.base.clock import now
from runback.runtime.base.redacting import redactor_of
from runback.runtime.extensions.approvals import deciders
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
        authenticated: The identity behind `by`. None if an earlier version stored it.
        seconds: How long the person worked on it, if that was measured.
    """

    by: str
    time: dt.datetime
    wrong: str
    found: str
    change: str
    authenticated: Authenticated | None = None
    seconds: float | None = None


class Departure(msgspec.Struct, frozen=True):
    """One way in which the agent has changed since a sign-off."""

    aspect: str
    """`model`, `instructions`, `tools`, `policy`, `data_sources` or `check`."""
    run: str
    """The first run that differs in this aspect. For a change in the settings, the signed run."""
    explanation: str


class Signoff(Reportable, frozen=True):
    """A person's acceptance of the agent as it was in one run.

    Attributes:
        owner: Who is responsible for the agent.
        time: When the run was signed off.
        version: The version that the owner accepts.
        fallback: What to do if the agent cannot be used.
        is_stale: Whether the model, instructions, tools, policy, data sources or check changed.
        differs: What has changed, and the first run that shows each change.
        unchecked: The runs that were not compared in full, as they are damaged or lack values.
        authenticated: The identity behind `owner`. None if an earlier version stored it.
        seconds: How long the person worked on it, if that was measured.
        checks: The name and hash of each check that the agent's settings held at the time.
    """

    owner: str
    time: dt.datetime
    version: str
    fallback: str
    is_stale: bool = False
    differs: tuple[Departure, ...] = ()
    unchecked: tuple[str, ...] = ()
    authenticated: Authenticated | None = None
    seconds: float | None = None
    checks: tuple[tuple[str, str], ...] | None = None


R = TypeVar("R", Correction, Signoff)


def author(store: Store, **name: str) -> Decider:
    """Checks a name, which is given under the keyword that an error should mention."""
    (checked,) = _checked(**name).values()
    return deciders.decider(store, checked)


def correct(store: Store, run: str, by: Decider, wrong: str, found: str, change: str) -> Correction:
    fields = _checked(by=by.name, wrong=wrong, found=found, change=change)
    return _append(store, run, CORRECTIONS, Correction, by, fields)


def sign(store: Store, run: str, owner: Decider, version: str, fallback: str) -> Signoff:
    fields = _checked(owner=owner.name, version=version, fallback=fallback)
    checks = acceptance_checks.named_checks(Contents(load(store, run)))
    pairs = None if checks is None else [list(pair) for pair in checks]
    return _append(store, run, SIGNOFFS, Signoff, owner, {**fields, "checks": pairs})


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


def _append(
    store: Store, run: str, topic: str, form: type[R], by: Decider, fields: Mapping[str, object]
) -> R:
    with Lease.held(store, run):
        recording = load(store, run)
        if by.seen is not None and by.seen != recording.link.hex():
            raise Outdated(
                f"Run {run} has changed since it was shown to you.",
                "Nothing was recorded. Read the review as it is now, and send the form again.",
            )
        value = redactor_of(recording).redact_value(
            encode([{**fields, **by.details, "time": to_datetime(now()).isoformat()}])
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


def signoffs_of(store: Store, contents: Contents, later: Iterable[Run]) -> list[Signoff]:
    """Returns the sign-offs, each compared with the rest of its own run, with the `later` runs,
    which come oldest first, and with the checks that apply now."""
    signoffs = msgspec.convert(contents.noted(SIGNOFFS), list[Signoff])
    if not signoffs:
        return []
    run = contents.recording.id
    others = [(each.id, _config_of(each)) for each in later]
    scored = scores.history(store, [run, *(id for id, _ in others)])
    checks = acceptance_checks.named_checks(contents)
    judged = (_judged(signoff, contents, others) for signoff in signoffs)
    return [_with_changed_checks(signoff, run, scored, checks) for signoff in judged]


def _with_changed_checks(
    signoff: Signoff, run: str, scored: list[Score], checks: acceptance_checks.NamedChecks | None
) -> Signoff:
    changes = list(acceptance_checks.changes_in_scores(run, signoff.time, scored))
    if signoff.checks and checks is None:
        signoff = replace(signoff, unchecked=tuple(dict.fromkeys((run, *signoff.unchecked))))
    elif signoff.checks and checks is not None:
        in_settings = acceptance_checks.changes_in_settings(signoff.checks, checks)
        changes += [(run, explanation) for explanation in in_settings]
    if not changes:
        return signoff
    differs = (*signoff.differs, Departure("check", *changes[0]))
    return replace(signoff, is_stale=True, differs=differs)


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
    # Only an earlier version stored no identity, and that version saw fewer kinds of source.
    signed.has_all_sources = signoff.authenticated is not None and not contents.is_imported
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
