"""Stores experiments. Each result row is stored as soon as it is finished, so that an interrupted
experiment can be resumed."""

from __future__ import annotations

from runback.core.errors import Error
from runback.store.sql import Store


def add_experiment(store: Store, id: str, started: int, plan: bytes) -> None:
    store.database.write([("INSERT INTO experiments VALUES (?, ?, ?)", (id, started, plan))])


def replace_plan(store: Store, id: str, plan: bytes) -> None:
    store.database.write([("UPDATE experiments SET plan = ? WHERE id = ?", (plan, id))])


def add_row(store: Store, experiment: str, run: str, row: bytes) -> None:
    sql = (
        "INSERT INTO trials VALUES (?, ?, ?)"
        " ON CONFLICT (experiment, run) DO UPDATE SET result = excluded.result"
    )
    store.database.write([(sql, (experiment, run, row))])


def delete(store: Store, id: str) -> None:
    rows = "DELETE FROM trials WHERE experiment = ?"
    store.database.write([(rows, (id,)), ("DELETE FROM experiments WHERE id = ?", (id,))])


def plans(store: Store) -> dict[str, bytes]:
    """Returns each experiment's packed plan by its id, newest first."""
    return dict(store.database.read("SELECT id, plan FROM experiments ORDER BY started DESC"))


def plan_of(store: Store, name: str) -> bytes:
    """Finds an experiment's packed plan by its id, a unique prefix of the id, or `last`."""
    known = plans(store)
    name = name.strip().lower()
    ids = list(known)[:1] if name == "last" else [id for id in known if id.startswith(name)]
    if len(ids) != 1 or not name:
        what = "is ambiguous" if ids else f"names no experiment in {store.place}"
        raise Error(f"{name!r} {what}.", "List them with: runback experiments")
    return known[ids[0]]


def rows_of(store: Store, experiment: str) -> dict[str, bytes]:
    sql = "SELECT run, result FROM trials WHERE experiment = ?"
    return dict(store.database.read(sql, (experiment,)))


def row_of(store: Store, experiment: str, run: str) -> bytes | None:
    sql = "SELECT result FROM trials WHERE experiment = ? AND run = ?"
    rows = store.database.read(sql, (experiment, run))
    return rows[0][0] if rows else None


def runs_of(store: Store, experiment: str) -> list[str]:
    sql = "SELECT run FROM trials WHERE experiment = ? ORDER BY run"
    return [run for (run,) in store.database.read(sql, (experiment,))]


def delete_row(store: Store, experiment: str, run: str) -> None:
    sql = "DELETE FROM trials WHERE experiment = ? AND run = ?"
    store.database.write([(sql, (experiment, run))])
