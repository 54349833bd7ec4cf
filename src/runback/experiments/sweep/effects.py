"""Tells which recorded steps really changed something, and which of those are safe to repeat."""

from __future__ import annotations

import re
from urllib.parse import urlsplit

from runback import providers
from runback.core.log import found_tools
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.core.log.timeline import ancestors
from runback.core.replay.acting import is_named_as_read, shows_action
from runback.core.replay.faults.words import words_in

_OVERWRITING_VERBS = frozenset(words_in("set put upsert mark update delete remove"))
_CHANGING_METHODS = ("POST", "PUT", "PATCH", "DELETE")
_ADDING_COMMAND = re.compile(r"redis\.(?:\w*(?:INCR|DECR|PUSH|POP)\w*|APPEND|XADD|PUBLISH)", re.I)
_ADDING_SQL = re.compile(r"\bINSERT\b(?!.*\bON CONFLICT\b)|\b(\w+) *= *\1 *[-+]", re.I | re.S)


def acting_steps(recording: Recording) -> list[StepRecord]:
    """Returns the steps that changed something. A tool that did so by a request is left out."""
    steps = recording.timeline.steps
    acting = [step for step in recording.records if _acts(recording, step)]
    around = {outer.number for step in acting for outer in ancestors(steps, step)}
    return [step for step in acting if step.number not in around]


def _acts(recording: Recording, step: StepRecord) -> bool:
    if not step.effect or step.status != "ok" or found_tools.is_inferred(step):
        return False
    around = list(ancestors(recording.timeline.steps, step))
    if any(outer.kind == "undo" for outer in around):
        return False
    if step.kind == "http":
        is_in_read = bool(around) and "key" not in step.facts and is_named_as_read(around[0])
        return not is_in_read and _is_changing_request(recording, step)
    if step.kind == "service":
        # A write in a transaction takes place when that is committed.
        return "idempotent" not in step.facts
    if step.kind == "process":
        return "key" in step.facts and "unlabelled" not in step.facts
    if step.kind != "tool":
        return False
    if "unlabelled" not in step.facts:
        return True
    return shows_action(step, [each for each in recording.records if each.parent == step.number])


def _is_changing_request(recording: Recording, step: StepRecord) -> bool:
    given = recording.tree_or_none(step.input)
    if not step.name.startswith(_CHANGING_METHODS):
        return "key" in step.facts
    if not isinstance(given, dict) or not step.name.startswith("POST"):
        return True
    path = urlsplit(str(given.get("url"))).path
    is_search = path.rstrip("/").rpartition("/")[2] in ("search", "query", "lookup")
    return not (is_search or providers.only_reads(path, given.get("body")))


def is_safe_to_repeat(recording: Recording, step: StepRecord) -> bool:
    """Whether the effect leaves the same state however often it takes place, with no key."""
    if step.kind == "http":
        return step.name.startswith(("PUT", "DELETE"))
    if step.name.startswith("redis."):
        return not _ADDING_COMMAND.fullmatch(step.name)
    if step.name.startswith("postgres."):
        return not any(map(_ADDING_SQL.search, _statements_of(recording, step)))
    return "unlabelled" in step.facts and not _OVERWRITING_VERBS.isdisjoint(words_in(step.name)[:1])


def _statements_of(recording: Recording, last: StepRecord) -> list[str]:
    """Returns the text of the statement, and of the writes in the transaction that it ends."""
    statements = []
    for step in reversed(recording.records):
        if step.number > last.number or not (step.effect and step.name.startswith("postgres.")):
            continue
        if step is not last and "idempotent" not in step.facts:
            break
        statements.append(str((recording.tree_or_none(step.input) or {}).get("sql")))
    return statements
