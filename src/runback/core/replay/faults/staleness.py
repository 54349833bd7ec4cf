"""Tells whether a recorded read may have another answer now that a fault has changed the effects.

An agent may ask whether its payment went through. The recorded answer is from a world in which the
payment stood, or did not yet, and says nothing about the fork's. A wrong answer would make a
careful agent look careless, so a read counts as stale wherever it could show the effect.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from urllib.parse import urlsplit

from runback.core.codec import Tree
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.core.replay.faults.words import stems, subject_of

_STATE_WORDS = stems(
    "status state stage phase done complete pending open paid sent balance stock count remaining "
    "available version updated history exists processed last latest due outstanding"
)
_WHAT_HAPPENED = re.compile(r"(?:ed|s)(?:_|$)")
"""Matches a field such as `refunded_cents` or `payments`, and not one such as `order_id`."""
_ONLY_PROTOCOL = re.compile(r"smtp\.|postgres\.(?:connect|BEGIN|COMMIT|ROLLBACK|SET)$")
_PAGE_FIELDS = frozenset(("data", "results", "records", "rows", "entries", "events"))
_MAX_VALUES = 2000


def may_show(recording: Recording, read: StepRecord, effect: StepRecord) -> bool:
    """Whether the read's answer could depend on whether the effect has taken place."""
    if read.kind == "service" and (read.effect or _ONLY_PROTOCOL.match(read.name)):
        return False
    if read.kind == effect.kind == "service":
        return read.name.partition(".")[0] == effect.name.partition(".")[0]
    subject = subject_of(recording, effect)
    if around := recording.step(effect.parent):
        subject |= subject_of(recording, around)
    asked = _arguments(recording, read)
    answer = _answer(recording, read)
    known = _arguments(recording, effect) | _identifiers(_answer(recording, effect))
    if asked and known and asked.isdisjoint(known):
        # The read is about another record, unless it lists things of the effect's kind.
        return _is_collection(answer) and not subject.isdisjoint(subject_of(recording, read))
    return _holds_state(answer, subject)


def _answer(recording: Recording, step: StepRecord) -> Tree:
    output = recording.tree_or_none(step.output)
    if step.kind == "http" and isinstance(output, dict):
        return output.get("body")
    return output


def _arguments(recording: Recording, step: StepRecord) -> set[str]:
    """Returns the values that say which record the step is about."""
    given = recording.tree_or_none(step.input)
    if step.kind != "http" or not isinstance(given, dict):
        return _identifiers(given)
    segments = urlsplit(str(given.get("url"))).path.split("/")
    ids = {part for part in segments if re.search(r"\d|@", part) and not re.fullmatch(r"v\d", part)}
    body = given.get("body")
    if isinstance(body, str):
        body = re.split("[&=]", body)
    return ids | _identifiers([given.get("query"), body])


def _identifiers(tree: Tree) -> set[str]:
    return {str(value) for _, value in _leaves(tree) if type(value) in (str, int) and value != ""}


def _is_collection(answer: Tree) -> bool:
    if isinstance(answer, dict):
        return any(isinstance(value, list) for value in answer.values()) and len(answer) <= 4
    return isinstance(answer, list)


def _holds_state(answer: Tree, subject: frozenset[str]) -> bool:
    """Only a record of plain descriptive fields, such as a name and a price, holds no state."""
    if not isinstance(answer, dict) or not answer:
        return True
    lists = [name for name, value in answer.items() if isinstance(value, list)]
    if len(lists) == len(answer) or not _PAGE_FIELDS.isdisjoint(lists):
        return True
    for name, value in _leaves(answer):
        if not value or type(value) is bool or not stems(name).isdisjoint(_STATE_WORDS):
            return True
        if _WHAT_HAPPENED.search(name) and not stems(name).isdisjoint(subject):
            return True
    return False


def _leaves(tree: Tree) -> Iterator[tuple[str, Tree]]:
    """Yields the first plain values and empty containers, each with the name of its field."""
    queue: list[tuple[str, Tree]] = [("", tree)]
    for name, value in queue:
        if len(queue) > _MAX_VALUES:
            return
        if isinstance(value, dict) and value:
            queue += value.items()
        elif isinstance(value, list) and value:
            queue += [(name, item) for item in value]
        else:
            yield name, value
