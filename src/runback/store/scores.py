"""The table of scores, to which rows are only added. Only retention changes or removes one."""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from runback.core.log.entries import to_datetime
from runback.core.log.retention import CONTENT, ERASED
from runback.core.scores import Comparison, Score, ScoreValue, is_failing
from runback.store.database import Damaged, Statement
from runback.store.sql import Store

_MAX_PARAMETERS = 500
_INSERT = (
    "INSERT INTO scores (run, step, name, source, given_by, time, kind, number, label,"
    " is_failing, cited, reason) SELECT key, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?,"
    f" CASE WHEN stage = {CONTENT} THEN ? END FROM runs WHERE id = ? AND stage < {ERASED}"
)
"""It reads the run's stage, so that a score that races with a prune keeps no more than the run."""
_SELECT = (
    "SELECT runs.id, step, scores.name, source, given_by, time, kind, number, label, is_failing,"
    " cited, reason FROM scores JOIN runs ON runs.key = scores.run"
)
_IS_CURRENT = (
    "NOT EXISTS (SELECT 1 FROM scores AS later WHERE later.run = scores.run"
    " AND later.name = scores.name AND later.step = scores.step AND later.source = scores.source"
    " AND later.given_by = scores.given_by AND (later.time, later.key) > (scores.time, scores.key))"
)

FAILED = (
    f"(status = 'failed' OR key IN (SELECT run FROM scores WHERE is_failing = 1 AND {_IS_CURRENT}))"
)
"""The condition on the table of runs that a run crashed or has a failing score."""


def add_statements(scores: Iterable[Score]) -> list[Statement]:
    """Returns the statements that add scores, whose text must be redacted already."""
    statements: list[Statement] = []
    for score in scores:
        time = (score.time - to_datetime(0)) // dt.timedelta(microseconds=1)
        giver = (score.step or 0, score.name, score.source, score.by, time)
        fails = int(is_failing(score.name, score.value, score.step))
        cited = " ".join(map(str, score.cited))
        parameters = (*giver, *_columns(score.value), fails, cited, score.reason, score.run)
        statements.append((_INSERT, parameters))
    return statements


def history(store: Store, runs: Sequence[str]) -> list[Score]:
    """Returns every score of these runs, replaced or not. Each run's are in the order of time."""
    found = []
    for start in range(0, len(runs), _MAX_PARAMETERS):
        some = runs[start : start + _MAX_PARAMETERS]
        sql = f"{_SELECT} WHERE runs.id IN ({', '.join('?' * len(some))}) ORDER BY time, scores.key"
        found += [_score(store, row) for row in store.database.read(sql, some)]
    return found


def condition(wanted: Comparison) -> Statement:
    """Returns the condition on the table of runs that one of a run's current scores compares so.

    A pass counts as 1 and a fail as 0, and labels are compared in any letter case.
    """
    tests = ["name = ?"]
    parameters: list[Any] = [wanted.name]
    if wanted.operator:
        _, number, label = _columns(wanted.value)
        # A label has no number and a number has no label, and each then differs from the other.
        if label is None:
            operator = "=" if wanted.operator == "!=" else wanted.operator
            test = f"(number IS NOT NULL AND number {operator} ?)"
        else:
            test = "(label IS NOT NULL AND lower(label) = lower(?))"
        tests.append(f"NOT {test}" if wanted.operator == "!=" else test)
        parameters.append(number if label is None else label)
    where = " AND ".join([*tests, _IS_CURRENT])
    return f"key IN (SELECT run FROM scores WHERE {where})", parameters


def _columns(value: ScoreValue) -> tuple[str, float | None, str | None]:
    if isinstance(value, str):
        return "label", None, value
    return "passed" if isinstance(value, bool) else "number", float(value), None


def _score(store: Store, row: tuple[Any, ...]) -> Score:
    run, step, name, source, by, time, kind, number, label, fails, cited, reason = row
    try:
        fields = {
            "run": run,
            "name": name,
            "value": {"label": label, "number": number, "passed": bool(number)}[kind],
            "source": source,
            "by": by,
            "time": to_datetime(time),
            "step": step or None,
            "reason": reason,
            "cited": [int(each) for each in cited.split()],
            "is_failing": bool(fails),
        }
        return msgspec.convert(fields, Score)
    except (AttributeError, KeyError, TypeError, ValueError, msgspec.MsgspecError) as problem:
        raise Damaged(store.place, f"a score of run {run} cannot be read ({problem})") from None
