"""The queries about groups of runs that depend on each other.

A *link* says that one run (the consumer, `taker` in the tables) used the work of a step of another
(the producer, `giver`). A group's rollback is planned from the links, and then stored as a
*decision*. Each new link raises the group's version, and a decision's write overlaps with no other.
So either the decision sees that the version has changed, or the link sees that its step was undone.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from runback.core.log.entries import RollbackMarker, link_after, pack_entry
from runback.core.log.groups import WHOLE, GroupRollbackPlan, Link, Token
from runback.core.log.recording import Recording
from runback.store.database import Concurrent, Damaged, Statement
from runback.store.leases import is_held
from runback.store.sql import RUN_SHIFT, EntryRow, LeaseClaim, Store, add_entries, seize

_MEMBERS = "SELECT run FROM members WHERE name = ?"
_ADD_MEMBER = "INSERT INTO members VALUES (?, ?) ON CONFLICT DO NOTHING"
_UNDONE = "SELECT 1 FROM undone WHERE run = ? AND step = ?"
_IS_UNDONE = (
    "EXISTS (SELECT 1 FROM undone WHERE run = giver AND step = given)"
    " OR EXISTS (SELECT 1 FROM undone WHERE run = taker AND step = taken)"
)


class GroupRow(NamedTuple):
    name: str
    version: int
    coordinator: str
    """The lease token of the process that is or was rolling the group back, or empty."""
    decision: GroupRollbackPlan | None
    """The rollback that is under way."""


def group_of(store: Store, run: str) -> GroupRow | None:
    rows = store.database.read(
        "SELECT members.name, COALESCE(version, 0), COALESCE(coordinator, ''), decision"
        " FROM members LEFT JOIN run_groups ON run_groups.name = members.name WHERE run = ?",
        (run,),
    )
    if not rows:
        return None
    name, version, coordinator, packed = rows[0]
    try:
        decision = (
            None if packed is None else msgspec.msgpack.decode(packed, type=GroupRollbackPlan)
        )
    except (TypeError, msgspec.MsgspecError):
        raise Damaged(store.place, f"the rollback of group {name} cannot be read") from None
    return GroupRow(name, version, coordinator, decision)


def members(store: Store, name: str) -> list[str]:
    """Returns the ids of the group's runs, oldest first."""
    sql = f"SELECT id FROM runs WHERE id IN ({_MEMBERS}) ORDER BY key"
    return [run for (run,) in store.database.read(sql, (name,))]


def links_in(store: Store, name: str) -> list[Link]:
    """Returns the group's links. That includes links between erased runs, which have left the group
    but may have passed its work on."""
    links = set(_links(store, f"giver IN ({_MEMBERS}) OR taker IN ({_MEMBERS})", name))
    seen = set(members(store, name))
    while erased := {link.taker for link in links} - seen:
        seen |= erased
        links.update(link for run in erased for link in links_of(store, run))
    return sorted(links)


def links_of(store: Store, run: str) -> list[Link]:
    return _links(store, "giver = ? OR taker = ?", run)


def _links(store: Store, where: str, subject: str) -> list[Link]:
    sql = f"SELECT giver, given, taker, taken, {_IS_UNDONE} FROM links WHERE {where}"
    rows = store.database.read(sql, (subject, subject))
    return sorted(Link(*row[:4])._replace(is_undone=bool(row[4])) for row in rows)


def producer_group(store: Store, token: Token) -> GroupRow | None:
    """Returns the group of the run that gave the token, or None if this store has no such group."""
    row = store.run(token.run)
    if row and token.is_of(row.started):
        return group_of(store, token.run)
    return None


def is_undone(store: Store, run: str, step: int) -> bool:
    return bool(store.database.read(_UNDONE, (run, step)))


def coordinator_of(store: Store, group: GroupRow) -> str | None:
    """Returns the process that is rolling the group back, if that process is still alive."""
    if not group.coordinator:
        return None
    sql = f"SELECT id FROM runs WHERE id IN ({_MEMBERS}) AND token = ? AND expires > 0"
    for (run,) in store.database.read(sql, (group.name, group.coordinator)):
        row = store.run(run)
        if row and is_held(row):
            return row.owner
    return None


def join_statements(run: str, name: str) -> list[Statement]:
    return [_bump(name), (_ADD_MEMBER, (run, name))]


def link_statements(
    run: str, own: str | None, other: str, name: str, links: Sequence[Link]
) -> list[Statement]:
    """Returns the statements that link `run`, of the group `own`, to `other`, of the group `name`.

    If the groups differ, all of `own` is merged into `name`. The write conflicts if a linked step
    was undone, if either run has changed groups, or if a group to be merged is rolling back.
    """
    current = own or name
    statements = [_bump(group) for group in sorted({name, current})]
    statements.append((_ADD_MEMBER, (run, current)))
    is_elsewhere = "EXISTS (SELECT 1 FROM members WHERE run = ? AND members.name <> ?)"
    statements.append(_refuse(name, is_elsewhere, run, current))
    statements.append(_refuse(name, is_elsewhere, other, name))
    is_merge = current != name
    if is_merge:
        statements.append(_refuse(current, "decision IS NOT NULL"))
        statements.append(_refuse(name, "decision IS NOT NULL"))
        statements.append(("UPDATE members SET name = ? WHERE name = ?", (name, current)))
    for link in links:
        producer_step, consumer_step = link[:2], link[2:4]
        statements += [
            _refuse(name, f"EXISTS ({_UNDONE})", *producer_step),
            _refuse(name, f"EXISTS ({_UNDONE})", *consumer_step),
            ("INSERT INTO links VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", link[:4]),
        ]
    return statements if is_merge else Concurrent(statements)


def coordinate(store: Store, seen: GroupRow, claim: LeaseClaim, runs: Iterable[str] = ()) -> None:
    """Makes a process the group's coordinator, and gives it the leases of these runs. Raises
    `Conflict` if another process became the coordinator after the group was read."""
    store.database.write(
        [
            _bump(seen.name),
            _refuse(seen.name, "coordinator <> ?", seen.coordinator),
            ("UPDATE run_groups SET coordinator = ? WHERE name = ?", (claim.token, seen.name)),
            *(seize(run, claim) for run in runs),
        ]
    )


def decide(
    store: Store,
    seen: GroupRow,
    claim: LeaseClaim,
    decision: GroupRollbackPlan,
    markers: Sequence[tuple[Recording, RollbackMarker]],
    undone: Mapping[str, Collection[int]],
) -> None:
    """Stores a group's rollback, and appends a rollback marker to each run that it affects, in one
    transaction. Each marker fences off the writer of its run.

    Raises `Conflict`, and changes nothing, if the links or a journal changed after they were read.
    """
    packed = msgspec.msgpack.encode(decision)
    statements = [
        *_require_same_version(seen),
        ("UPDATE run_groups SET decision = ? WHERE name = ?", (packed, seen.name)),
    ]
    for recording, marker in markers:
        row = store.run(recording.id)
        assert row
        entry = pack_entry(marker)
        rows = [EntryRow(entry, link_after(recording.link, entry), None)]
        reopen = "UPDATE runs SET status = 'running', ended = NULL, steps = NULL WHERE key = ?"
        statements += add_entries((row.key << RUN_SHIFT) + recording.length, rows)
        statements += [(reopen, (row.key,)), seize(recording.id, claim)]
    for run, steps in undone.items():
        statements += _mark_undone(run, steps)
    store.database.write(statements)


def release(store: Store, name: str, token: str) -> None:
    """Lets the group's runs continue, unless another coordinator has taken over."""
    sql = (
        "UPDATE run_groups SET coordinator = '', decision = NULL WHERE name = ? AND coordinator = ?"
    )
    store.database.write([(sql, (name, token))])


def withdraw(store: Store, seen: GroupRow, run: str, steps: Collection[int]) -> None:
    """Marks steps as undone, for a run that rolls itself back before it responds to its caller.
    Raises `Conflict` if the links changed after the group was read."""
    answers = "DELETE FROM links WHERE giver = ? AND given = ?"
    store.database.write(
        [*_require_same_version(seen), (answers, (run, WHOLE)), *_mark_undone(run, steps)]
    )


def _require_same_version(seen: GroupRow) -> list[Statement]:
    return [_bump(seen.name), _refuse(seen.name, "version <> ?", seen.version + 1)]


def _mark_undone(run: str, steps: Iterable[int]) -> list[Statement]:
    return [("INSERT INTO undone VALUES (?, ?) ON CONFLICT DO NOTHING", (run, n)) for n in steps]


def _bump(name: str) -> Statement:
    """Raises a group's version, and creates the group if need be."""
    raised = "ON CONFLICT (name) DO UPDATE SET version = run_groups.version + 1"
    return f"INSERT INTO run_groups VALUES (?, 1, '', NULL) {raised}", (name,)


def _refuse(name: str, condition: str, *parameters: Any) -> Statement:
    """Returns a statement that repeats a key, and so fails the whole write, if the condition
    holds."""
    sql = f"INSERT INTO run_groups SELECT * FROM run_groups WHERE name = ? AND {condition}"
    return sql, (name, *parameters)


def leave_statements(run: str, *, is_deleted: bool) -> list[Statement]:
    """Returns the statements that take an erased run out of its group, whose name may be personal.

    The run's links hold only ids and numbers. They stay until the run is deleted, so that a
    rollback can still follow them.
    """
    is_empty = "NOT EXISTS (SELECT 1 FROM members WHERE members.name = run_groups.name)"
    statements: list[Statement] = [
        ("DELETE FROM members WHERE run = ?", (run,)),
        (f"DELETE FROM run_groups WHERE {is_empty}", ()),
    ]
    if is_deleted:
        statements.append(("DELETE FROM links WHERE giver = ? OR taker = ?", (run, run)))
        statements.append(("DELETE FROM undone WHERE run = ?", (run,)))
    return statements
