"""The table of scores, to which rows are only added. Only retention changes or removes one."""

from __future__ import annotations

import datetime as dt
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import msgspec
from msgspec.structs import astuple

from runback.core.log.entries import Note, StepRecord, to_datetime, unpack_entry
from runback.core.log.retention import CONTENT, ERASED
from runback.core.scores import Comparison, Score, ScoreValue, is_failing
from runback.store.conditions import all_of, in_chunks, is_one_of
from runback.store.database import Damaged, Statement
from runback.store.sql import RUN_SHIFT, Store

_INSERT = (
    "INSERT INTO scores (run, step, name, source, given_by, time, kind, number, label,"
    " is_failing, cited, identity, identity_source, reason)"
    " SELECT key, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?,"
    f" CASE WHEN stage = {CONTENT} THEN ? END FROM runs WHERE id = ? AND stage < {ERASED}"
    " AND NOT EXISTS (SELECT 1 FROM scores WHERE run = runs.key AND step = ? AND scores.name = ?"
    " AND source = ? AND given_by = ? AND time = ? AND kind = ? AND coalesce(number, 0) = ?"
    " AND coalesce(label, '') = ?)"
)
"""Adds a score unless the run has that very score, so an import, a copy or a write can be repeated.
It reads the run's stage, so that a score that races with a prune keeps no more than the run."""
_SELECT = (
    "SELECT runs.id, step, scores.name, source, given_by, time, kind, number, label, is_failing,"
    " cited, reason, identity, identity_source FROM scores JOIN runs ON runs.key = scores.run"
)
_IS_CURRENT = (
    "NOT EXISTS (SELECT 1 FROM scores AS later WHERE later.run = scores.run"
    " AND later.name = scores.name AND later.step = scores.step AND later.source = scores.source"
    " AND (later.given_by = scores.given_by OR scores.source = 'check')"
    " AND (later.time, later.key) > (scores.time, scores.key))"
)

FAILED = (
    "(status IN ('failed', 'interrupted', 'running')"
    f" OR key IN (SELECT run FROM scores WHERE is_failing = 1 AND {_IS_CURRENT}))"
)
"""The condition on the table of runs that a run may have crashed, or has a failing score."""


def add_statements(scores: Iterable[Score]) -> list[Statement]:
    """Returns the statements that add scores, whose text must be redacted already."""
    statements: list[Statement] = []
    for score in scores:
        time = (score.time - to_datetime(0)) // dt.timedelta(microseconds=1)
        giver = (score.step or 0, score.name, score.source, score.by, time)
        fails = int(is_failing(score.name, score.value, score.step))
        cited = " ".join(map(str, score.cited))
        kind, number, label = _columns(score.value)
        identity = astuple(score.authenticated) if score.authenticated else (None, None)
        row = (*giver, kind, number, label, fails, cited, *identity, score.reason, score.run)
        statements.append((_INSERT, (*row, *giver, kind, number or 0.0, label or "")))
    return statements


def retention_statements(key: int, stage: int) -> list[Statement]:
    """Returns what a run's stage of retention removes of its scores: the reasons, or everything."""
    if stage == ERASED:
        tables = ("scores", "unscored")
        return [(f"DELETE FROM {table} WHERE run = ?", (key,)) for table in tables]
    return [("UPDATE scores SET reason = NULL WHERE run = ? AND reason IS NOT NULL", (key,))]


def mark_unscored(run: str) -> Statement:
    """Returns the statement that lists a run from before there were scores."""
    return "INSERT INTO unscored SELECT key FROM runs WHERE id = ? AND parent IS NULL", (run,)


def unscored(store: Store, among: Sequence[str] | None) -> list[tuple[str, bool]]:
    """Returns the runs that are listed as unscored, each with whether it may have been imported.

    That is told from the run's second entry, so that a recorded run need not be loaded.
    """
    sql = (
        "SELECT id, entry FROM unscored JOIN runs ON runs.key = unscored.run"
        f" LEFT JOIN entries ON position = (runs.key << {RUN_SHIFT}) + 1"
    )
    if among is None:
        rows = store.database.read(sql)
    else:
        rows = _read_for(store, f"{sql} WHERE id IN ({{}})", among)
    return [(run, _may_be_imported(entry)) for run, entry in rows]


def add_found(store: Store, runs: Sequence[str], found: Sequence[Score]) -> None:
    """Adds the scores that were found in these unscored runs, and takes the runs off the list."""
    unmark = "DELETE FROM unscored WHERE run = (SELECT key FROM runs WHERE id = ?)"
    store.database.write([*add_statements(found), *((unmark, (run,)) for run in runs)])


def history(store: Store, runs: Sequence[str]) -> list[Score]:
    """Returns every score of these runs, replaced or not. Each run's are in the order of time."""
    sql = f"{_SELECT} WHERE runs.id IN ({{}}) ORDER BY time, scores.key"
    return [_score(store, row) for row in _read_for(store, sql, runs)]


def condition(store: Store, wanted: Comparison) -> Statement:
    """Returns the condition on the table of runs that one of a run's current scores compares so.

    A pass counts as 1 and a fail as 0, and names and labels are compared in any letter case.
    """
    tests = [_equals_in_any_case(store, "name", wanted.name)]
    if wanted.operator:
        tests.append(_has_value(store, wanted.operator, wanted.value))
    where, parameters = all_of([*tests, (_IS_CURRENT, ())])
    return f"key IN (SELECT run FROM scores WHERE {where})", parameters


def _has_value(store: Store, operator: str, value: ScoreValue) -> Statement:
    """A label has no number and a number has no label, so each differs from the other."""
    if operator == "!=":
        test, parameters = _has_value(store, "=", value)
        return f"NOT {test}", parameters
    if isinstance(value, str):
        test, parameters = _equals_in_any_case(store, "label", value)
        return f"(label IS NOT NULL AND {test})", parameters
    return f"(number IS NOT NULL AND number {operator} ?)", [float(value)]


def _equals_in_any_case(store: Store, column: str, text: str) -> Statement:
    if text.isascii():
        return f"lower({column}) = lower(?)", [text]
    # SQLite changes the case of ASCII alone, and in PostgreSQL it depends on the locale.
    rows = store.database.read(f"SELECT DISTINCT {column} FROM scores WHERE {column} IS NOT NULL")
    spellings = [stored for (stored,) in rows if stored.lower() == text.lower()]
    return is_one_of(column, [text, *spellings])


def or_among(store: Store, condition: Statement, runs: Collection[str]) -> Statement:
    """Widens a condition on the table of runs, so that the runs with these ids meet it too."""
    rows = _read_for(store, "SELECT key FROM runs WHERE id IN ({})", list(runs))
    if not rows:
        return condition
    # The keys are written out, because there may be more than a statement can take as parameters.
    keys = ", ".join(f"{key:d}" for (key,) in rows)
    sql, parameters = condition
    return f"({sql} OR key IN ({keys}))", parameters


def _read_for(store: Store, sql: str, runs: Sequence[str]) -> list[tuple[Any, ...]]:
    """Runs a query for any number of runs. `{}` stands for the list of their ids."""
    rows = []
    for some in in_chunks(runs):
        rows += store.database.read(sql.format(", ".join("?" * len(some))), some)
    return rows


def _may_be_imported(second_entry: Any) -> bool:
    try:
        entry = unpack_entry(second_entry)
    except (TypeError, msgspec.MsgspecError):
        return False
    if isinstance(entry, StepRecord):
        return entry.origin == "imported"
    return isinstance(entry, Note) and entry.topic == "source"


def _columns(value: ScoreValue) -> tuple[str, float | None, str | None]:
    if isinstance(value, str):
        return "label", None, value
    return "passed" if isinstance(value, bool) else "number", float(value), None


def _score(store: Store, row: tuple[Any, ...]) -> Score:
    run, step, name, source, by, time, kind, number, label, fails, cited, reason = row[:-2]
    identity, identity_source = row[-2:]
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
        if identity is not None:
            fields["authenticated"] = {"name": identity, "source": identity_source}
        return msgspec.convert(fields, Score)
    except (AttributeError, KeyError, TypeError, ValueError, msgspec.MsgspecError) as problem:
        raise Damaged(store.place, f"a score of run {run} cannot be read ({problem})") from None
