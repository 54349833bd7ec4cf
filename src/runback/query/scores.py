"""Reads the scores of runs, and adds scores from outside a run's process.

A run that was imported before Runback had scores gets them from its source when they are first
asked for.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress

from runback.core.errors import Error
from runback.core.identity import Authenticated
from runback.core.records import Run
from runback.core.scores import Score, ScoreSource, current, is_failed, new_score, parse_comparison
from runback.runtime.base.clock import now
from runback.store import Store, scores
from runback.store.database import Damaged, Statement
from runback.store.reader import load

_RUNS_PER_WRITE = 1000


def history(store: Store, runs: Sequence[str]) -> list[Score]:
    """Returns every score of the runs with these ids, including those that were replaced."""
    unstored = _store_from_sources(store, runs)
    return [*unstored, *scores.history(store, runs)]


def scores_of(store: Store, run: str) -> list[Score]:
    """Returns the current scores of the run with this id, and of its steps."""
    return current(history(store, [run]))


def scores_by_run(store: Store, runs: Sequence[str]) -> dict[str, list[Score]]:
    """Returns the current scores for each of these ids. A run with no score has an empty list."""
    found: dict[str, list[Score]] = {run: [] for run in runs}
    for score in current(history(store, list(found))):
        found[score.run].append(score)
    return found


def failed_among(store: Store, runs: Sequence[Run]) -> set[str]:
    """Returns the ids of the runs that crashed or have a failing score."""
    found = scores_by_run(store, [run.id for run in runs])
    return {run.id for run in runs if is_failed(run, found[run.id])}


def conditions(store: Store, comparisons: Iterable[str], *, is_failed: bool) -> list[Statement]:
    """Returns the SQL conditions on the table of runs for a filter's scores, with parameters."""
    wanted = [parse_comparison(text) for text in comparisons]
    unstored = _store_from_sources(store, None) if wanted or is_failed else []
    found = []
    for comparison in wanted:
        also = {score.run for score in unstored if comparison.holds_for(score)}
        found.append(scores.or_among(store, scores.condition(store, comparison), also))
    if is_failed:
        also = {score.run for score in unstored if score.is_failing}
        found.append(scores.or_among(store, (scores.FAILED, ()), also))
    return found


def score_for(
    run: Run,
    name: str,
    value: object,
    *,
    source: ScoreSource,
    by: str,
    step: int | str | None = None,
    reason: str | None = None,
    cited: Iterable[int] = (),
    authenticated: Authenticated | None = None,
) -> Score:
    """Returns a checked and redacted score for the run, which `add_scores` then stores."""
    from runback.runtime.base.redacting import redactor_of

    if run.kept == "erased":
        raise Error(f"Run {run.id} was erased, and so takes no score.", "Choose another run.")
    return new_score(
        redactor_of(run._recording),
        run.id,
        name,
        value,
        source=source,
        by=by,
        time=now(),
        step=None if step is None else run.step(step).number,
        reason=reason if run.kept == "content" else None,
        cited=[run.step(number).number for number in cited],
        authenticated=authenticated,
    )


def add_scores(store: Store, given: Sequence[Score]) -> None:
    """Stores all of the scores or none. It takes no lease, so the runs may be running."""
    if given:
        store.database.write(scores.add_statements(given))


def _store_from_sources(store: Store, among: Sequence[str] | None) -> list[Score]:
    """Gives the unscored runs the scores in their sources.

    Returns those that could not be stored, so that someone who may only read still gets them.
    """
    unscored = scores.unscored(store, among)
    unstored = []
    for start in range(0, len(unscored), _RUNS_PER_WRITE):
        some = unscored[start : start + _RUNS_PER_WRITE]
        found = _scores_in_sources(store, some)
        try:
            scores.add_found(store, [run for run, _ in some], found)
        except Error:
            unstored += found
    return unstored


def _scores_in_sources(store: Store, unscored: Sequence[tuple[str, bool]]) -> list[Score]:
    from runback.core.redaction import Redactor
    from runback.core.settings import Redaction
    from runback.query import source_scores

    # What a run holds was redacted when it was stored.
    redactor = Redactor(Redaction(), dict)
    found = []
    for run in (run for run, may_be_imported in unscored if may_be_imported):
        with suppress(Damaged):
            recording = load(store, run)
            format = source_scores.source_format(recording) or "import"
            held = source_scores.in_recording(recording)
            found += source_scores.as_scores(held, run, format, recording.opening.started, redactor)
    return found
