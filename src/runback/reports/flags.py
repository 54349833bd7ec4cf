"""What a reviewer should look at first. Each flag follows from receipts, never from wording."""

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

_FATES = {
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
    if (settings := contents.settings) and not contents.is_imported:
        found += [*_unused_authority(contents, settings), *_unmatched_rules(contents, settings)]
    return found


def _wider_authority(contents: Contents) -> Iterator[Flag]:
    for step in contents.steps:
        if "ruling" not in step.facts:
            continue
        facts, settings = step.facts, contents.settings_at(step.started)
        is_beyond = settings and not grants(settings.authority.scopes, facts.get("scope"))
        if is_beyond or PolicyDecision(facts["ruling"]).refuses:
            fate = _FATES.get(step.status, "it was let through")
            if facts["ruling"] == "fallback":
                fate = "its fallback answered"
            for role in facts.keys() & {"approved_by", "rejected_by"}:
                fate = f"{facts[role]} {role.removesuffix('_by')} it"
            text = f"{step.name} asked for {facts.get('scope')}, which is not granted: {fate}"
            yield Flag("wider_authority", (step.number,), text)


def _unapproved(contents: Contents) -> Iterator[Flag]:
    groups: dict[str, list[int]] = {}
    for step in actions.consequential(contents.recording):
        has_acted = actions.may_have_acted(contents.recording, step)
        if has_acted and not actions.allowed_by(contents, step):
            why = "ran with no approval, and under no granted scope or approval condition"
            if step.origin == "imported" or contents.settings_at(step.started) is None:
                why = "ran, and the record does not say on whose authority"
            groups.setdefault(f"{step.name} {why}", []).append(step.number)
    return (Flag("unapproved_effect", tuple(steps), text) for text, steps in groups.items())


def _in_doubt(recording: Recording) -> Iterator[Flag]:
    for step in actions.standing(recording):
        if actions.is_in_doubt(recording, step):
            text = f"{step.name} was begun and has no outcome, so it may have taken place"
            yield Flag("effect_in_doubt", (step.number,), text)


def _repeated(recording: Recording) -> Iterator[Flag]:
    calls: dict[tuple[str, bytes], list[int]] = {}
    for step in actions.standing(recording):
        if step.status == "ok" and step.input.digest:
            calls.setdefault((step.name, step.input.digest), []).append(step.number)
    for (name, _), steps in calls.items():
        if len(steps) > 1:
            text = f"{name} took place {len(steps)} times with the same arguments"
            yield Flag("repeated_effect", tuple(steps), text)


def retries(recording: Recording) -> Iterator[tuple[StepRecord, StepRecord]]:
    """Each failed call, with the agent's repetition of it. A resume's and an undo's are not the
    agent's."""
    for step in recording.every_step:
        failed = recording.step(step.retry_of)
        if failed and not (
            is_resumed_between(recording, failed, step) or is_undoing(recording, step)
        ):
            yield failed, step


def _hidden_retries(recording: Recording) -> Iterator[Flag]:
    chains: dict[int, list[int]] = {}
    for failed, retry in retries(recording):
        if not _was_seen(recording, failed, retry):
            chains[retry.number] = [*chains.pop(failed.number, [failed.number]), retry.number]
    for last, chain in chains.items():
        step = recording.timeline.steps[last]
        unseen = f"{step.name} was tried {len(chain)} times with no model or person in between"
        yield Flag("hidden_retry", tuple(chain), f"{unseen}; the last try is {step.status}")
    for step in _run_again(recording):
        text = f"{step.name} was cut short, and a resume ran it again under the same key"
        yield Flag("hidden_retry", (step.number,), text)


def _was_seen(recording: Recording, failed: StepRecord, retry: StepRecord) -> bool:
    """Whether a model or a person had a say in the retry."""
    between = map(recording.step, range(failed.number + 1, retry.number))
    return "request" in retry.facts or any(
        step.kind in ("model", "human") and step.status == "ok"
        for step in between
        if step and step.started > (failed.ended or failed.started)
    )


def _run_again(recording: Recording) -> list[StepRecord]:
    """A resume takes an idempotent effect up under its old number, so only the receipts that were
    replaced show that it ran twice."""
    life = 0
    again: dict[int, StepRecord] = {}
    begun: dict[int, int] = {}
    for entry in recording.entries:
        life += isinstance(entry, RunResumed)
        if isinstance(entry, StepRecord) and entry.facts.get("idempotent"):
            if "settled" in entry.facts or entry.status == "waiting":
                begun.pop(entry.number, None)
                again.pop(entry.number, None)
            elif ledger.may_have_acted(entry) and begun.setdefault(entry.number, life) < life:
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
