"""Rewrites a bundle after a gate, so that its runs are recordings of the new code.

A run that drifted is replaced by one of the gate's forks, which gets the run's id and loses its
parent. No run enters the bundle before it has been replayed to a match.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from msgspec.structs import asdict, replace

from runback.core.codec import encode
from runback.core.errors import Error
from runback.core.log.entries import Entry, to_datetime
from runback.core.log.recording import ACCEPTED, Recording
from runback.core.scores import MAX_REASON, Score, current
from runback.core.values.hashing import Value
from runback.core.values.rope import Rope
from runback.experiments.executors import open_executor
from runback.experiments.gate import policy, trials
from runback.experiments.gate.effects import compare_effects
from runback.experiments.gate.executor import WatchingExecutor
from runback.experiments.gate.results import Acceptance, GateReport, GateRow
from runback.experiments.gate.successors import needs_successor, successor
from runback.experiments.loop import Options
from runback.experiments.plans import Plan
from runback.experiments.runner import ExperimentRunner, ForkOptions
from runback.interop import bundles
from runback.interop.atomic_write import atomic_write
from runback.interop.run_payload import copy_of, referenced_blobs, with_ancestors
from runback.isolation.temporary_folder import swept_folder
from runback.query.scores import history
from runback.store import Store, open_store
from runback.store.importing import RunImport, add_copies
from runback.store.packs import refs_of
from runback.store.reader import load
from runback.store.sql import ListedStatus, RunRow

_OLD_SCORE = "Given to an earlier recording with the same effects."


def accept(
    store: Store, bundle: Path, content: bytes, plan: Plan, report: GateReport, options: Options
) -> tuple[Acceptance, ...]:
    """`store` holds the gate's forks, and `content` is the bundle as it was when the gate began."""
    with ExitStack() as stack:
        folder = stack.enter_context(swept_folder())
        old, drafts, replayed, new = (
            open_store(folder / name) for name in ("old", "drafts", "replayed", "new")
        )
        for each in (old, drafts, replayed, new):
            stack.enter_context(closing(each.database))
        rows = with_ancestors(old, [run for run, _ in bundles.restore(old, bundle)])
        engine = open_executor(
            "local",
            options.get("jobs"),
            options.get("agent"),
            {},
            options.get("fork_timeout"),
            store=store.place,
        )
        executor = WatchingExecutor(stack.enter_context(engine))
        fork_options = ForkOptions(store.place, plan.command, {"experiment": plan.id})
        forker = ExperimentRunner(fork_options, executor, None)
        replayer = ExperimentRunner(ForkOptions(replayed.place, plan.command), executor, None)
        results = {row.run: row for row in report.rows}

        def try_to_replace(run: Recording) -> Acceptance:
            try:
                if any(row.parent == run.id for row in rows):
                    raise Error("The bundle has a fork of it.", "Export the run without its forks.")
                scores = current(history(old, [run.id]))
                return _replace(run, results.get(run.id), scores, forker, drafts, replayer)
            except Error as error:
                return Acceptance(run.id, f"{error.message} {error.hint}".strip())

        runs = [load(old, run) for run in plan.runs]
        drifted = [run for run in runs if needs_successor(run, results.get(run.id))]
        accepted = tuple(forker.map(try_to_replace, drifted))
        replaced = {each.run for each in accepted if each.reason is None}
        if not replaced:
            return accepted
        for row in rows:
            _copy(replayed if row.id in replaced else old, row.id, new, rows)
        with atomic_write(bundle) as file:
            bundles.write(new, [row.id for row in rows], file, with_files=True)
            if bundle.read_bytes() != content:
                raise Error(f"{bundle} was changed while the gate ran.", "Run this again.")
        return accepted


def _replace(
    run: Recording,
    row: GateRow | None,
    scores: Sequence[Score],
    forker: ExperimentRunner,
    drafts: Store,
    replayer: ExperimentRunner,
) -> Acceptance:
    fork = successor(forker, run, row)
    differences = compare_effects(run, fork, policy.settings_for(run, has_command=True))
    kept = [] if differences else list(map(_carried_over, filter(_outlives_wording, scores)))
    _store_in_place_of(run, fork, kept, drafts)
    # The copy is marked as a bundle's, so it is replayed just as it will be from the file.
    _copy(drafts, run.id, replayer.store, ())
    replay = replayer.replay(load(replayer.store, run.id))
    if replay.verdict != "match":
        raise Error(
            f"Its new recording does not replay: {replay.first_mismatch or replay.gaps[0]}.",
            "Record and export the run again.",
        )
    dropped = len(scores) - len(kept)
    return Acceptance(run.id, None, tuple(differences), trials.withheld_end(fork), dropped)


def _outlives_wording(score: Score) -> bool:
    """A check or a judge can score the new run itself, and a step may have another number now."""
    return score.source in ("person", "import") and score.step is None


def _carried_over(score: Score) -> Score:
    reason = score.reason or ""
    if not reason.startswith(_OLD_SCORE):
        reason = f"{_OLD_SCORE} {reason}".strip()
    return replace(score, reason=reason[:MAX_REASON], cited=())


def _store_in_place_of(
    run: Recording, fork: Recording, scores: Sequence[Score], store: Store
) -> None:
    """Stores the fork's entries as a run of its own. Their values were redacted when recorded."""

    def values_of(entry: Entry) -> list[Value]:
        return [Value(ref, Rope([fork.read(ref)])) for ref in refs_of(entry)]

    recorded = run.launch
    launch = replace(
        fork.launch, command=recorded.command, directory=recorded.directory, change=None
    )
    stored_launch = Value.of(encode(asdict(launch)))
    day = to_datetime(fork.opening.started).date().isoformat()
    tags = run.opening.tags | {ACCEPTED: day}
    opening = replace(fork.opening, run=run.id, branch=None, tags=tags, launch=stored_launch.ref)
    journal = RunImport(opening, [*values_of(fork.opening), stored_launch])
    for entry in fork.entries[1:]:
        journal.add(entry, values_of(entry))
    assert fork.closing
    status = ListedStatus(fork.closing.status, fork.closing.ended, len(fork.records))
    journal.commit(store, status, scores)


def _copy(source: Store, run: str, target: Store, among: Sequence[RunRow]) -> None:
    row = source.run(run)
    assert row
    copy = copy_of(source, row, among, with_files=True)
    blobs = {digest: source.blob(digest) for digest in referenced_blobs(source, [copy])}
    held = {digest: data for digest, data in blobs.items() if data is not None}
    add_copies(target, [copy], held | copy.blobs)
