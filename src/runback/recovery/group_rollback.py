"""Rolls a group back. Each run goes through the ordinary rollback, a turn at a time.

1. The coordinator holds the group, so that members wait at their next step and the plan stays true.
2. It finds the cut, and has each run in it make a dry run. A refusal ends it, with nothing written.
3. One transaction stores the decision and appends to each of those journals that its rollback has
   begun, which fences off their writers.
4. The turns are taken. Progress is only what the journals say, so whoever takes over starts from
   the first turn again, and finds nothing to do in those that were finished.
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
from runback.core.log.groups import WHOLE, Decision
from runback.core.log.recording import Recording
from runback.core.log.rollbacks import Rollback, RollbackRequest, UndoResult
from runback.core.log.timeline import ancestors, beyond
from runback.core.policy.guard_levels import weakest
from runback.core.replay.failures import classify
from runback.core.replay.outcomes import require_code
from runback.recovery import cuts
from runback.recovery.rollback import position, settings_for, undo
from runback.runtime.base.clock import now
from runback.runtime.base.specs import Job
from runback.runtime.extensions.groups.membership import under_way
from runback.runtime.extensions.rollback.protocol import conclude
from runback.store import Store, groups, open_store
from runback.store.database import Conflict
from runback.store.groups import GroupRow
from runback.store.leases import Lease, is_held, new_token
from runback.store.reader import find_run, load

_TRIES = 50
_SECONDS_TO_LAND = 5.0
"""How long an effect in flight is given to finish. After that it counts as having no outcome."""
_WORST_FIRST = ("refused", "incomplete", "planned", "done")


def rollback(
    job: Job,
    to: int | str | None,
    agent: Callable[..., Any] | None,
    *,
    dry_run: bool,
    partial: bool,
) -> Rollback:
    """The job's command and `agent` are those of the run that it names."""
    store, run = open_store(job.store), str(job.source)
    asked = None if to is None else str(to).strip()
    group = _group(store, run)
    if owner := groups.coordinator_of(store, group):
        raise _in_use(group, owner)
    if (decision := group.decision) is None:
        require_code(load(store, run), "rolled back")
        with Lease.held(store, run) as lease:
            coordinator = _Coordinator(job, agent, lease)
            return coordinator.begin(
                asked, RollbackRequest(position(find_run(store, run), to), dry_run, partial)
            )
    if asked is not None and (run, asked) != (decision.target, decision.asked):
        raise under_way(group, run)
    coordinator = _Coordinator(job, agent, Lease(store, run, new_token()))
    if dry_run:
        return coordinator.preview(_Survey(store, group, decision), partial=True)
    coordinator.take_over(group, decision)
    return coordinator.finish(_Survey(store, group, decision))


def effects_in_order(report: Rollback) -> list[tuple[str, UndoResult]]:
    """Those of every run in the report, each with its run, in the order of their undoing."""
    known = {(part.run, e.step): e for part in (report, *report.others) for e in part.effects}
    return [(run, known[run, step]) for run, step in report.order or known]


def _group(store: Store, run: str) -> GroupRow:
    if (group := groups.group_of(store, run)) is None:
        raise Error(f"Run {run} has just been erased.", "List the runs with: runback runs")
    return group


def _in_use(group: GroupRow, owner: str | None) -> Error:
    who = "process {1} on {0}".format(*owner.rsplit(" ", 2)) if owner else "another process"
    return Error(f"The group {group.name} is being rolled back by {who}.", "Wait for it.")


def _of_another(run: str, error: Error) -> Error:
    """Whoever named one run may not know of the other, and cannot give its command."""
    hint = f"Its code has to be where it was recorded. See: runback show {shlex.quote(run)}"
    return Error(f"Run {run} has to go back too. {error.message}", f"{error.hint} {hint}".strip())


class _Survey:
    """The group as it was read: first its version, then its links, then the journals."""

    def __init__(self, store: Store, group: GroupRow, decision: Decision) -> None:
        self._store, self.group, self.decision = store, group, decision
        self.links = groups.links_in(store, group.name)
        self.recording = cache(partial(load, store))

    @classmethod
    def anew(cls, store: Store, run: str, asked: str | None, at: int) -> _Survey:
        survey = cls(store, _group(store, run), Decision(run, asked, {}, {}, ()))
        timelines = cache(lambda run: survey.recording(run).timeline)
        positions, causes = cuts.cut(run, at, survey.links, timelines)
        sources = {taker: link.source for taker, link in causes.items()}
        turns = cuts.turns(positions, survey.links, timelines)
        survey.decision = Decision(run, asked, positions, sources, turns)
        return survey

    def obstacle(self, run: str) -> str | None:
        """Why the run cannot go back from here."""
        if (row := self._store.run(run)) and row.home:
            return f"the run goes on in {row.home}"
        return "the run's content has expired" if self.recording(run).pruning else None

    def effects(self, run: str) -> list[int]:
        steps = beyond(self.recording(run).records, self.decision.cut[run])
        return [step.number for step in steps if ledger.may_have_acted(step)]

    def handed(self, run: str) -> dict[int, tuple[str, ...]]:
        """The run's requests and processes that were runs of their own, and those runs."""
        recording, found = self.recording(run), dict[int, tuple[str, ...]]()
        for link in self.links:
            step = recording.step(link.given) if (link.giver, link.taken) == (run, WHOLE) else None
            if step and step.kind in ("http", "process", "model"):
                found[step.number] = (*found.get(step.number, ()), link.taker)
                # The process's start answers for its runs, and comes after them.
                found |= dict.fromkeys(_talk_with(recording, step.number), ())
        return found

    def is_acting(self, run: str) -> bool:
        """Whether an effect is in flight, other than one that waits for a member's answer."""
        steps = self.recording(run).timeline.steps
        calls = [steps[number] for number in self.handed(run)]
        waiting = {each.number for call in calls for each in (call, *ancestors(steps, call))}
        is_open = any(steps[n].status == "unknown" and n not in waiting for n in self.effects(run))
        row = self._store.run(run) if is_open and run != self.decision.target else None
        return row is not None and is_held(row)


def _talk_with(recording: Recording, start: int) -> list[int]:
    """The steps that are done with the process that this one started."""
    pids = {
        step.number: value.get("pid")
        for step in recording.every_step
        if step.kind == "process" and step.number >= start
        for value in [recording.glance(step.output if step.number == start else step.input)]
        if isinstance(value, dict)
    }
    pid = pids.pop(start, None)
    return [number for number, other in pids.items() if pid and other == pid]


class _Coordinator:
    def __init__(self, job: Job, agent: Callable[..., Any] | None, lease: Lease) -> None:
        self._job, self._agent, self._lease, self._store = job, agent, lease, lease.store

    def begin(self, asked: str | None, wish: RollbackRequest) -> Rollback:
        look = partial(_Survey.anew, self._store, self._lease.run, asked, wish.at)
        if wish.dry_run:
            return self.preview(look(), partial=wish.partial)
        deadline, checked = time.monotonic() + _SECONDS_TO_LAND, None
        for _ in range(_TRIES):
            self._hold()
            survey = look()
            while time.monotonic() < deadline and any(map(survey.is_acting, survey.decision.cut)):
                time.sleep(0.1)
                survey = look()
            # A dry run takes long enough for a busy journal to move, so it is not made again for
            # a step that leaves the plan as it is.
            at_stake = survey.decision.cut, list(map(survey.effects, survey.decision.cut))
            if at_stake != checked:
                plan, checked = self.preview(survey, partial=wish.partial), at_stake
                if plan.status == "refused":
                    groups.release(self._store, survey.group.name, self._lease.token)
                    return plan
            if self._decide(survey):
                return self.finish(survey)
        raise Error(
            f"The group of run {self._lease.run} kept changing, and nothing was rolled back.",
            "Pause its busiest runs with `runback pause`, and try again.",
        )

    def _hold(self) -> None:
        """The hold lasts as long as this process has its lease, so it needs no giving up."""
        while (group := _group(self._store, self._lease.run)).coordinator != self._lease.token:
            if owner := groups.coordinator_of(self._store, group):
                raise _in_use(group, owner)
            if group.decision:
                raise under_way(group, self._lease.run)
            with suppress(Conflict):
                groups.coordinate(self._store, group, self._lease.claim)

    def take_over(self, group: GroupRow, decision: Decision) -> None:
        try:
            groups.coordinate(self._store, group, self._lease.claim, decision.cut)
        except Conflict:
            raise _in_use(group, None) from None

    def _decide(self, survey: _Survey) -> bool:
        if survey.group.coordinator != self._lease.token:
            return False
        runs = [(survey.recording(run), at) for run, at in survey.decision.cut.items()]
        rewinds = [
            (run, RollbackMarker(at, max(now(), run.timeline.latest + 1)))
            for run, at in runs
            if not survey.obstacle(run.id)
        ]
        undone = {run.id: cuts.gone(run.timeline, at) for run, at in runs}
        claim = self._lease.claim
        try:
            groups.decide(self._store, survey.group, claim, survey.decision, rewinds, undone)
        except Conflict:
            return False
        return True

    def preview(self, survey: _Survey, *, partial: bool) -> Rollback:
        reports = {}
        for run, at in survey.decision.cut.items():
            wish = RollbackRequest(at, dry_run=True, partial=partial, handed=survey.handed(run))
            try:
                reports[run] = self._undo(survey, self._lease_of(run), wish)
            except Error as error:
                raise error if run == self._job.source else _of_another(run, error) from None
        return _joined(survey, reports)

    def finish(self, survey: _Survey) -> Rollback:
        decision, reports = survey.decision, dict[str, Rollback]()
        with self._leases(decision) as leases:
            for run, floor in decision.turns:
                decided = reports[run].effects if run in reports else ()
                wish = RollbackRequest(
                    decision.cut[run], False, True, decided, handed=survey.handed(run)
                )
                report = self._undo(survey, leases[run], replace(wish, floor=floor))
                if not (floor or survey.obstacle(run)):
                    settings = settings_for(self._job_of(run), survey.recording(run))
                    report = conclude(report, leases[run], settings)
                reports[run] = report
            groups.release(self._store, survey.group.name, self._lease.token)
        return _joined(survey, reports)

    @contextmanager
    def _leases(self, decision: Decision) -> Iterator[dict[str, Lease]]:
        with ExitStack() as leaving:
            leases = {run: self._lease_of(run).keep() for run in decision.cut}
            for lease in leases.values():
                leaving.callback(lease.release)
            yield leases

    def _lease_of(self, run: str) -> Lease:
        return Lease(self._store, run, self._lease.token)

    def _job_of(self, run: str) -> Job:
        return self._job if run == self._job.source else Job(store=self._job.store, source=run)

    def _undo(self, survey: _Survey, lease: Lease, wish: RollbackRequest) -> Rollback:
        if reason := survey.obstacle(lease.run):
            return _out_of_reach(survey.recording(lease.run), wish, reason)
        agent = self._agent if lease.run == self._job.source else None
        return undo(self._job_of(lease.run), wish, agent, lease)


def _out_of_reach(recording: Recording, wish: RollbackRequest, reason: str) -> Rollback:
    undone = ledger.undone_by(recording.every_step)
    effects = tuple(
        UndoResult(
            step.number, step.name, "failed", reason=reason, input=recording.glance(step.input)
        )
        for step in reversed(beyond(recording.records, wish.at))
        if step.effect and step.kind != "undo" and step.number not in undone
    )
    status = "incomplete" if effects else "done"
    if wish.dry_run:
        status = "refused" if effects and not wish.partial else "planned"
    return Rollback(recording.id, status, classify(recording), wish.at, None, effects, None)


def _joined(survey: _Survey, reports: dict[str, Rollback]) -> Rollback:
    decision = survey.decision
    order: dict[tuple[str, int], None] = {}
    for run, floor in decision.turns:
        order |= {(run, e.step): None for e in reports[run].effects if e.step >= floor}
    parts = [replace(reports[run], cause=decision.causes.get(run)) for run in decision.cut]
    status = min((report.status for report in parts), key=_WORST_FIRST.index)
    others = tuple(parts[1:])
    return replace(
        parts[0],
        status=status,
        group=survey.group.name,
        others=others,
        order=tuple(order),
        guard=weakest(part.guard for part in parts),
        file_guard=weakest(part.file_guard for part in parts),
    )
