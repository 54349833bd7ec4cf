"""Rolls back a group of linked runs. Each run uses the ordinary rollback, one turn at a time.

1. The coordinator locks the group, so that its runs wait at their next step and the plan stays
   valid.
2. It computes the cut, and makes a dry run for each run in it. A refusal stops the rollback with
   nothing written.
3. One transaction stores the decision and adds a rollback marker to each of those journals, which
   fences off their writers.
4. The turns run in order. Progress is kept only in the journals, so a coordinator that takes over
   starts from the first turn, and finds nothing to do in the turns that were finished.
"""

from __future__ import annotations

import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any

from msgspec.structs import replace

from runback.core.errors import Error
from runback.core.log import ledger
from runback.core.log.entries import RollbackMarker
from runback.core.log.groups import WHOLE, GroupRollbackPlan
from runback.core.log.recording import Recording
from runback.core.log.rollbacks import Rollback, RollbackRequest, UndoResult
from runback.core.log.timeline import ancestors, beyond
from runback.core.policy.guard_levels import weakest
from runback.core.replay.failures import classify
from runback.core.replay.outcomes import require_code
from runback.recovery import cuts
from runback.recovery.rollback import RollbackTarget, position, settings_for, undo
from runback.runtime.base.clock import now
from runback.runtime.extensions.groups.membership import rollback_in_progress
from runback.runtime.extensions.rollback.protocol import finish_rollback
from runback.store import Store, groups, open_store
from runback.store.database import Conflict
from runback.store.groups import GroupRow
from runback.store.leases import Lease, is_held, new_token
from runback.store.reader import find_run, load

_TRIES = 50
_EFFECT_TIMEOUT = 5.0
"""How long an effect in progress is given to finish. After that its outcome counts as unknown."""
_WORST_FIRST = ("refused", "incomplete", "planned", "done")


def rollback(
    target: RollbackTarget,
    to: int | str | None,
    agent: Callable[..., Any] | None,
    *,
    dry_run: bool,
    partial: bool,
) -> Rollback:
    """The command and `agent` apply only to the named run, not to the rest of its group."""
    store = open_store(target.store)
    run = target.run
    asked = None if to is None else str(to).strip()
    group = _group(store, run)
    if owner := groups.coordinator_of(store, group):
        raise _in_use(group, owner)
    decision = group.decision
    if decision is None:
        require_code(load(store, run), "rolled back")
        with Lease.held(store, run) as lease:
            coordinator = _Coordinator(target, agent, lease)
            return coordinator.begin(
                asked, RollbackRequest(position(find_run(store, run), to), dry_run, partial)
            )
    if asked is not None and (run, asked) != (decision.target, decision.asked):
        raise rollback_in_progress(group, run)
    coordinator = _Coordinator(target, agent, Lease(store, run, new_token()))
    if dry_run:
        return coordinator.preview(_Snapshot(store, group, decision), partial=True)
    coordinator.take_over(group, decision)
    return coordinator.finish(_Snapshot(store, group, decision))


def effects_in_order(report: Rollback) -> list[tuple[str, UndoResult]]:
    """Returns the effects of all the runs in the report, each with its run, in undo order."""
    known = {(part.run, e.step): e for part in (report, *report.others) for e in part.effects}
    return [(run, known[run, step]) for run, step in report.order or known]


def _group(store: Store, run: str) -> GroupRow:
    group = groups.group_of(store, run)
    if group is None:
        raise Error(f"Run {run} has just been erased.", "List the runs with: runback runs")
    return group


def _in_use(group: GroupRow, owner: str | None) -> Error:
    who = "process {1} on {0}".format(*owner.rsplit(" ", 2)) if owner else "another process"
    return Error(
        f"The group {group.name} is being rolled back by {who}.",
        "Wait for that rollback to finish.",
    )


def _about_other_run(run: str, error: Error) -> Error:
    """Rewords an error about a run that the user did not name, and so gave no command for."""
    hint = f"Its code has to be where it was recorded. See: runback show {shlex.quote(run)}"
    return Error(
        f"Run {run} has to be rolled back too. {error.message}", f"{error.hint} {hint}".strip()
    )


class _Snapshot:
    """One reading of the group. Its version is read first, then its links, then the journals."""

    def __init__(self, store: Store, group: GroupRow, decision: GroupRollbackPlan) -> None:
        self._store = store
        self.group = group
        self.decision = decision
        self.links = groups.links_in(store, group.name)
        self.recording = cache(partial(load, store))

    @classmethod
    def take(cls, store: Store, run: str, asked: str | None, at: int) -> _Snapshot:
        snapshot = cls(store, _group(store, run), GroupRollbackPlan(run, asked, {}, {}, ()))
        timelines = cache(lambda run: snapshot.recording(run).timeline)
        positions, causes = cuts.cut(run, at, snapshot.links, timelines)
        sources = {consumer: link.source for consumer, link in causes.items()}
        turns = cuts.turns(positions, snapshot.links, timelines)
        snapshot.decision = GroupRollbackPlan(run, asked, positions, sources, turns)
        return snapshot

    def obstacle(self, run: str) -> str | None:
        """Returns why the run cannot be rolled back from this store, if it cannot."""
        row = self._store.run(run)
        if row and row.home:
            return f"the run continues in {row.home}"
        return "the run's content has expired" if self.recording(run).pruning else None

    def effects(self, run: str) -> list[int]:
        steps = beyond(self.recording(run).records, self.decision.cut[run])
        return [step.number for step in steps if ledger.may_have_acted(step)]

    def handed(self, run: str) -> dict[int, tuple[str, ...]]:
        """Maps each request or process of the run that started other runs to those runs."""
        recording = self.recording(run)
        found = dict[int, tuple[str, ...]]()
        for link in self.links:
            step = recording.step(link.given) if (link.giver, link.taken) == (run, WHOLE) else None
            if step and step.kind in ("http", "process", "model"):
                found[step.number] = (*found.get(step.number, ()), link.taker)
                # Rolling back those runs also covers the later operations on the process.
                found |= dict.fromkeys(_operations_on_process(recording, step.number), ())
        return found

    def is_acting(self, run: str) -> bool:
        """Whether an effect is in progress, other than a call that waits for a run in the group."""
        steps = self.recording(run).timeline.steps
        calls = [steps[number] for number in self.handed(run)]
        waiting = {each.number for call in calls for each in (call, *ancestors(steps, call))}
        is_open = any(steps[n].status == "unknown" and n not in waiting for n in self.effects(run))
        if not is_open or run == self.decision.target:
            return False
        row = self._store.run(run)
        return row is not None and is_held(row)


def _operations_on_process(recording: Recording, start: int) -> list[int]:
    """Returns the later steps that operate on the process that step `start` started."""
    pids = {}
    for step in recording.every_step:
        if step.kind == "process" and step.number >= start:
            value = recording.tree_or_none(step.output if step.number == start else step.input)
            if isinstance(value, dict):
                pids[step.number] = value.get("pid")
    pid = pids.pop(start, None)
    return [number for number, other in pids.items() if pid and other == pid]


class _Coordinator:
    def __init__(
        self, target: RollbackTarget, agent: Callable[..., Any] | None, lease: Lease
    ) -> None:
        self._target = target
        self._agent = agent
        self._lease = lease
        self._store = lease.store

    def begin(self, asked: str | None, request: RollbackRequest) -> Rollback:
        read_group = partial(_Snapshot.take, self._store, self._lease.run, asked, request.at)
        if request.dry_run:
            return self.preview(read_group(), partial=request.partial)
        deadline = time.monotonic() + _EFFECT_TIMEOUT
        checked = None
        for _ in range(_TRIES):
            self._lock_group()
            snapshot = read_group()
            while time.monotonic() < deadline and any(
                map(snapshot.is_acting, snapshot.decision.cut)
            ):
                time.sleep(0.1)
                snapshot = read_group()
            # A busy run adds steps while a dry run is made. The dry run is repeated only if those
            # steps change the plan, or it would never catch up.
            affected = snapshot.decision.cut, list(map(snapshot.effects, snapshot.decision.cut))
            if affected != checked:
                plan = self.preview(snapshot, partial=request.partial)
                checked = affected
                if plan.status == "refused":
                    groups.release(self._store, snapshot.group.name, self._lease.token)
                    return plan
            if self._decide(snapshot):
                return self.finish(snapshot)
        raise Error(
            f"The group of run {self._lease.run} kept changing, and nothing was rolled back.",
            "Pause its busiest runs with `runback pause`, and try again.",
        )

    def _lock_group(self) -> None:
        """Locks the group. The lock lasts as long as the lease, so a crash releases it."""
        while (group := _group(self._store, self._lease.run)).coordinator != self._lease.token:
            if owner := groups.coordinator_of(self._store, group):
                raise _in_use(group, owner)
            if group.decision:
                raise rollback_in_progress(group, self._lease.run)
            with suppress(Conflict):
                groups.coordinate(self._store, group, self._lease.claim)

    def take_over(self, group: GroupRow, decision: GroupRollbackPlan) -> None:
        try:
            groups.coordinate(self._store, group, self._lease.claim, decision.cut)
        except Conflict:
            raise _in_use(group, None) from None

    def _decide(self, snapshot: _Snapshot) -> bool:
        if snapshot.group.coordinator != self._lease.token:
            return False
        runs = [(snapshot.recording(run), at) for run, at in snapshot.decision.cut.items()]
        markers = [
            (run, RollbackMarker(at, max(now(), run.timeline.latest + 1)))
            for run, at in runs
            if not snapshot.obstacle(run.id)
        ]
        undone = {run.id: cuts.gone(run.timeline, at) for run, at in runs}
        claim = self._lease.claim
        try:
            groups.decide(self._store, snapshot.group, claim, snapshot.decision, markers, undone)
        except Conflict:
            return False
        return True

    def preview(self, snapshot: _Snapshot, *, partial: bool) -> Rollback:
        reports = {}
        for run, at in snapshot.decision.cut.items():
            request = RollbackRequest(
                at, dry_run=True, partial=partial, handed=snapshot.handed(run)
            )
            try:
                reports[run] = self._undo(snapshot, self._lease_of(run), request)
            except Error as error:
                if run == self._target.run:
                    raise
                raise _about_other_run(run, error) from None
        return _combined_report(snapshot, reports)

    def finish(self, snapshot: _Snapshot) -> Rollback:
        decision = snapshot.decision
        reports = dict[str, Rollback]()
        with self._leases(decision) as leases:
            for run, floor in decision.turns:
                decided = reports[run].effects if run in reports else ()
                request = RollbackRequest(
                    decision.cut[run], False, True, decided, handed=snapshot.handed(run)
                )
                report = self._undo(snapshot, leases[run], replace(request, floor=floor))
                if not (floor or snapshot.obstacle(run)):
                    settings = settings_for(self._target_of(run), snapshot.recording(run))
                    report = finish_rollback(report, leases[run], settings)
                reports[run] = report
            groups.release(self._store, snapshot.group.name, self._lease.token)
        return _combined_report(snapshot, reports)

    @contextmanager
    def _leases(self, decision: GroupRollbackPlan) -> Iterator[dict[str, Lease]]:
        with ExitStack() as stack:
            leases = {run: self._lease_of(run).keep() for run in decision.cut}
            for lease in leases.values():
                stack.callback(lease.release)
            yield leases

    def _lease_of(self, run: str) -> Lease:
        return Lease(self._store, run, self._lease.token)

    def _target_of(self, run: str) -> RollbackTarget:
        return self._target if run == self._target.run else RollbackTarget(self._target.store, run)

    def _undo(self, snapshot: _Snapshot, lease: Lease, request: RollbackRequest) -> Rollback:
        if reason := snapshot.obstacle(lease.run):
            return _blocked_report(snapshot.recording(lease.run), request, reason)
        agent = self._agent if lease.run == self._target.run else None
        return undo(self._target_of(lease.run), request, agent, lease)


def _blocked_report(recording: Recording, request: RollbackRequest, reason: str) -> Rollback:
    undone = ledger.undone_by(recording.every_step)
    effects = tuple(
        UndoResult(
            step.number,
            step.name,
            "failed",
            reason=reason,
            input=recording.tree_or_none(step.input),
        )
        for step in reversed(beyond(recording.records, request.at))
        if step.effect and step.kind != "undo" and step.number not in undone
    )
    status = "incomplete" if effects else "done"
    if request.dry_run:
        status = "refused" if effects and not request.partial else "planned"
    return Rollback(recording.id, status, classify(recording), request.at, None, effects, None)


def _combined_report(snapshot: _Snapshot, reports: dict[str, Rollback]) -> Rollback:
    decision = snapshot.decision
    order: dict[tuple[str, int], None] = {}
    for run, floor in decision.turns:
        order |= {(run, e.step): None for e in reports[run].effects if e.step >= floor}
    parts = [replace(reports[run], cause=decision.causes.get(run)) for run in decision.cut]
    status = min((report.status for report in parts), key=_WORST_FIRST.index)
    others = tuple(parts[1:])
    return replace(
        parts[0],
        status=status,
        group=snapshot.group.name,
        others=others,
        order=tuple(order),
        guard=weakest(part.guard for part in parts),
        file_guard=weakest(part.file_guard for part in parts),
    )
