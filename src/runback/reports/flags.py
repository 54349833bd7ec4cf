"""Finds what a reviewer should look at first.

Every flag is derived from step records, never from the text that the agent or a model wrote.
"""

from __future__ import annotations

import difflib
from collections.abc import Iterator
from fnmatch import fnmatchcase

import msgspec

from runback.core.log import ledger
from runback.core.log.entries import RunResumed, StepRecord
from runback.core.log.ledger import program_of
from runback.core.log.recording import Recording
from runback.core.policy.rules import PolicyDecision, grants
from runback.core.settings import Settings
from runback.query.summaries import is_undoing
from runback.reports import actions
from runback.reports.contents import Contents
from runback.reports.executions import is_resumed_between

_OUTCOMES = {
    "denied": "it was denied",
    "waiting": "it waits for a person",
    "withheld": "it was withheld",
}


class Flag(msgspec.Struct, frozen=True):
    kind: str
    steps: tuple[int, ...]
    explanation: str


def flags_of(contents: Contents) -> list[Flag]:
    found = [
        *_wider_authority(contents),
        *_unapproved(contents),
        *_in_doubt(contents.recording),
        *_repeated(contents.recording),
        *_hidden_retries(contents.recording),
    ]
    settings = contents.settings
    if settings and not contents.is_imported:
        found += [*_unused_authority(contents, settings), *_unmatched_rules(contents, settings)]
    return found


def _wider_authority(contents: Contents) -> Iterator[Flag]:
    for step in contents.steps:
        if "ruling" not in step.facts:
            continue
        facts = step.facts
        settings = contents.settings_at(step.started)
        is_beyond = settings and not grants(settings.authority.scopes, facts.get("scope"))
        if is_beyond or PolicyDecision(facts["ruling"]).refuses:
            outcome = _OUTCOMES.get(step.status, "it was allowed")
            if facts["ruling"] == "fallback":
                outcome = "its fallback was used"
            for role in facts.keys() & {"approved_by", "rejected_by"}:
                outcome = f"{facts[role]} {role.removesuffix('_by')} it"
            text = f"{step.name} asked for {facts.get('scope')}, which is not granted: {outcome}"
            yield Flag("wider_authority", (step.number,), text)


def _unapproved(contents: Contents) -> Iterator[Flag]:
    """Flags the effects that no rule of the policy covers.

    With no policy there is nothing to be approved under, so nothing is flagged. Frameworks' tools
    count as effects until they are declared otherwise, and every lookup would be listed.
    """
    groups: dict[str, list[int]] = {}
    for step in actions.consequential(contents.recording):
        if step.origin == "imported" or not actions.may_have_acted(contents.recording, step):
            continue
        if actions.allowed_by(contents, step):
            continue
        settings = contents.settings_at(step.started)
        if settings is None:
            reason = "ran, and the settings that might have allowed it are not available"
        elif settings.policy_version:
            reason = "ran with no approval, and under no granted scope or approval condition"
        else:
            continue
        groups.setdefault(f"{step.name} {reason}", []).append(step.number)
    for text, steps in groups.items():
        yield Flag("unapproved_effect", tuple(steps), text)


def _in_doubt(recording: Recording) -> Iterator[Flag]:
    for step in actions.standing(recording):
        if actions.has_unknown_outcome(recording, step):
            text = f"{step.name} started, but no result was recorded, so it may have happened"
            yield Flag("effect_in_doubt", (step.number,), text)


def _repeated(recording: Recording) -> Iterator[Flag]:
    calls: dict[tuple[str, bytes], list[int]] = {}
    for step in actions.standing(recording):
        if step.status == "ok" and step.input.digest:
            calls.setdefault((step.name, step.input.digest), []).append(step.number)
    for (name, _), steps in calls.items():
        if len(steps) > 1:
            text = f"{name} succeeded {len(steps)} times with the same arguments"
            yield Flag("repeated_effect", tuple(steps), text)


def retries(recording: Recording) -> Iterator[tuple[StepRecord, StepRecord]]:
    """Yields each failed call with its retry. Retries by a resume or by an undo function are left
    out, because the agent did not choose them."""
    for step in recording.every_step:
        failed = recording.step(step.retry_of)
        if failed and not (
            is_resumed_between(recording, failed, step) or is_undoing(recording, step)
        ):
            yield failed, step


def _hidden_retries(recording: Recording) -> Iterator[Flag]:
    chains: dict[int, list[int]] = {}
    for failed, retry in retries(recording):
        if not _was_reviewed(recording, failed, retry):
            chains[retry.number] = [*chains.pop(failed.number, [failed.number]), retry.number]
    for last, chain in chains.items():
        step = recording.timeline.steps[last]
        unseen = f"{step.name} was tried {len(chain)} times with no model or person in between"
        yield Flag("hidden_retry", tuple(chain), f"{unseen}; the last try is {step.status}")
    for step in _repeated_by_resume(recording):
        text = f"{step.name} was interrupted, and a resume ran it again under the same key"
        yield Flag("hidden_retry", (step.number,), text)


def _was_reviewed(recording: Recording, failed: StepRecord, retry: StepRecord) -> bool:
    """Whether a model or a person responded between the failure and the retry."""
    between = map(recording.step, range(failed.number + 1, retry.number))
    return "request" in retry.facts or any(
        step.kind in ("model", "human") and step.status == "ok"
        for step in between
        if step and step.started > (failed.ended or failed.started)
    )


def _repeated_by_resume(recording: Recording) -> list[StepRecord]:
    """Returns the idempotent effects that a resume ran again.

    Such an effect keeps its step number, so only its superseded records show that it ran twice.
    """
    execution = 0
    again: dict[int, StepRecord] = {}
    begun: dict[int, int] = {}
    for entry in recording.entries:
        if isinstance(entry, RunResumed):
            execution += 1
        if isinstance(entry, StepRecord) and entry.facts.get("idempotent"):
            if "settled" in entry.facts or entry.status == "waiting":
                begun.pop(entry.number, None)
                again.pop(entry.number, None)
            elif (
                ledger.may_have_acted(entry)
                and begun.setdefault(entry.number, execution) < execution
            ):
                again[entry.number] = entry
    return list(again.values())


def _unused_authority(contents: Contents, settings: Settings) -> Iterator[Flag]:
    used = sorted({step.facts["scope"] for step in contents.steps if step.facts.get("scope")})
    granted = settings.authority.scopes
    if granted is None and used:
        text = f"with no `scopes`, every scope is granted, and the run needed {', '.join(used)}"
        yield Flag("unused_authority", (), text)
    for grant in dict.fromkeys(granted or ()):
        needed = [scope for scope in used if fnmatchcase(scope, grant)]
        if needed != [grant]:
            need = f"the run needed only {', '.join(needed)}" if needed else "no step needed it"
            yield Flag("unused_authority", (), f"{grant} is granted, and {need}")


def _unmatched_rules(contents: Contents, settings: Settings) -> Iterator[Flag]:
    names = {name for step in contents.steps for name in (step.name, program_of(step))}
    for rule in settings.tools:
        if rule not in names:
            close = difflib.get_close_matches(rule, sorted(names - settings.tools.keys()), n=1)
            guess = f". Did you mean {close[0]}?" if close else ""
            yield Flag("unmatched_rule", (), f"[tools.{rule}] matched no step{guess}")
