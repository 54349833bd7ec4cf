"""The queries about groups.

A decision overlaps with no other write. So either it sees that a new link has raised the group's
version, or the link sees that its work was undone.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from runback.core.log.entries import RollbackMarker, link_after, pack_entry
from runback.core.log.groups import WHOLE, Decision, Link, Token
from runback.core.log.recording import Recording
from runback.store.database import Concurrent, Damaged, Statement
from runback.store.leases import is_held
from runback.store.sql import RUN_SHIFT, EntryRow, LeaseClaim, Store, add_entries, seize

_MEMBERS = "SELECT run FROM members WHERE name = ?"
_UNDONE = "SELECT 1 FROM undone WHERE run = ? AND step = ?"
_IS_UNDONE = (
    "EXISTS (SELECT 1 FROM undone WHERE run = giver AND step = given)"
    " OR EXISTS (SELECT 1 FROM undone WHERE run = taker AND step = taken)"
)


class GroupRow(NamedTuple):
    name: str
    version: int
    coordinator: str
    """The token of the leases of the process that is rolling it back, if one is or was."""
    decision: Decision | None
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
        decision = None if packed is None else msgspec.msgpack.decode(packed, type=Decision)
    except (TypeError, msgspec.MsgspecError):
        raise Damaged(store.place, f"the rollback of group {name} cannot be read") from None
    return GroupRow(name, version, coordinator, decision)


def members(store: Store, name: str) -> list[str]:
    """Oldest first."""
    sql = f"SELECT id FROM runs WHERE id IN ({_MEMBERS}) ORDER BY key"
    return [run for (run,) in store.database.read(sql, (name,))]


def links_in(store: Store, name: str) -> list[Link]:
    """Also those between erased runs, which have left the group but passed on what they took."""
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
    """The group of the run that gave the token. None if that is no member in this store."""
    row = store.run(token.run)
    return group_of(store, token.run) if row and token.is_of(row.started) else None


def is_undone(store: Store, run: str, step: int) -> bool:
    return bool(store.database.read(_UNDONE, (run, step)))


def coordinator_of(store: Store, group: GroupRow) -> str | None:
    """The process that is rolling the group back, if it is still at it."""
    sql = f"SELECT id FROM runs WHERE id IN ({_MEMBERS}) AND token = ? AND expires > 0"
    found = store.database.read(sql, (group.name, group.coordinator)) if group.coordinator else []
    rows = (store.run(run) for (run,) in found)
    return next((row.owner for row in rows if row and is_held(row)), None)


def join_statements(run: str, name: str) -> list[Statement]:
    return [_bump(name), ("INSERT INTO members VALUES (?, ?) ON CONFLICT DO NOTHING", (run, name))]


def link_statements(
    run: str, own: str | None, other: str, name: str, links: Sequence[Link]
) -> list[Statement]:
    """Puts a run in the group `name` of the `other`, with all of its `own` group. They conflict if
    a linked step is undone, if either run has changed groups, or if the run's is rolling back."""
    statements = [*map(_bump, sorted({name, own or name})), *join_statements(run, own or name)[1:]]
    elsewhere = "EXISTS (SELECT 1 FROM members WHERE run = ? AND members.name <> ?)"
    statements += [_refuse(name, elsewhere, *seen) for seen in ((run, own or name), (other, name))]
    if is_merger := own not in (None, name):
        statements += [_refuse(each, "decision IS NOT NULL") for each in (str(own), name)]
        statements.append(("UPDATE members SET name = ? WHERE name = ?", (name, own)))
    for link in links:
        statements += [_refuse(name, f"EXISTS ({_UNDONE})", *end) for end in (link[:2], link[2:4])]
        statements.append(
            ("INSERT INTO links VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", link[:4])
        )
    return statements if is_merger else Concurrent(statements)


def coordinate(store: Store, seen: GroupRow, claim: LeaseClaim, runs: Iterable[str] = ()) -> None:
    """Makes a process the coordinator, with the leases of these runs. `Conflict` if another has
    come between."""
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
    decision: Decision,
    rewinds: Sequence[tuple[Recording, RollbackMarker]],
    undone: Mapping[str, Collection[int]],
) -> None:
    """The one transaction. `Conflict`, and no change, if the group's links or any of the journals
    have moved since they were read. Each entry fences off the writer of its run."""
    packed = msgspec.msgpack.encode(decision)
    statements = [
        *_unmoved(seen),
        ("UPDATE run_groups SET decision = ? WHERE name = ?", (packed, seen.name)),
    ]
    for recording, rewind in rewinds:
        row, entry = store.run(recording.id), pack_entry(rewind)
        assert row
        rows = [EntryRow(entry, link_after(recording.link, entry), None)]
        reopen = "UPDATE runs SET status = 'running', ended = NULL, steps = NULL WHERE key = ?"
        statements += add_entries((row.key << RUN_SHIFT) + recording.length, rows)
        statements += [(reopen, (row.key,)), seize(recording.id, claim)]
    for run, steps in undone.items():
        statements += _undoing(run, steps)
    store.database.write(statements)


def release(store: Store, name: str, token: str) -> None:
    """Lets the members go on, unless another process has taken over."""
    sql = (
        "UPDATE run_groups SET coordinator = '', decision = NULL WHERE name = ? AND coordinator = ?"
    )
    store.database.write([(sql, (name, token))])


def withdraw(store: Store, seen: GroupRow, run: str, steps: Collection[int]) -> None:
    """For a run that takes itself back before it answers. `Conflict` if the links have moved."""
    answers = "DELETE FROM links WHERE giver = ? AND given = ?"
    store.database.write([*_unmoved(seen), (answers, (run, WHOLE)), *_undoing(run, steps)])


def _unmoved(seen: GroupRow) -> list[Statement]:
    return [_bump(seen.name), _refuse(seen.name, "version <> ?", seen.version + 1)]


def _undoing(run: str, steps: Iterable[int]) -> list[Statement]:
    return [("INSERT INTO undone VALUES (?, ?) ON CONFLICT DO NOTHING", (run, n)) for n in steps]


def _bump(name: str) -> Statement:
    raised = "ON CONFLICT (name) DO UPDATE SET version = run_groups.version + 1"
    return f"INSERT INTO run_groups VALUES (?, 1, '', NULL) {raised}", (name,)


def _refuse(name: str, condition: str, *parameters: Any) -> Statement:
    """Repeats a key, and so fails the whole write, if the condition holds."""
    sql = f"INSERT INTO run_groups SELECT * FROM run_groups WHERE name = ? AND {condition}"
    return sql, (name, *parameters)


def leaving(run: str, *, is_deleted: bool) -> list[Statement]:
    """For an erased run, since a group's name may be a customer's. Its links hold only ids and
    numbers, and stay as long as the run does, so that a rollback still reaches through it."""
    unused = "NOT EXISTS (SELECT 1 FROM members WHERE members.name = run_groups.name)"
    traces: list[Statement] = [
        ("DELETE FROM links WHERE giver = ? OR taker = ?", (run, run)),
        ("DELETE FROM undone WHERE run = ?", (run,)),
    ]
    return [
        ("DELETE FROM members WHERE run = ?", (run,)),
        (f"DELETE FROM run_groups WHERE {unused}", ()),
        *(traces if is_deleted else ()),
    ]
