"""Reads the scores of runs, and adds scores from outside a run's process."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from runback.core.errors import Error
from runback.core.records import Run
from runback.core.scores import Score, ScoreSource, current, is_failed, parse_comparison
from runback.runtime.base.redacting import redactor_of
from runback.runtime.base.scoring import new_score
from runback.store import Store, scores
from runback.store.database import Statement


def history(store: Store, runs: Sequence[str]) -> list[Score]:
    """Returns every score of the runs with these ids, including those that were replaced."""
    return scores.history(store, runs)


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
    return {run.id for run in runs if is_failed(run.status, found[run.id])}


def conditions(store: Store, comparisons: Iterable[str], *, is_failed: bool) -> list[Statement]:
    """Returns the SQL conditions on the table of runs for a filter's scores, with parameters."""
    found = [scores.condition(parse_comparison(text)) for text in comparisons]
    if is_failed:
        found.append((scores.FAILED, ()))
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
) -> Score:
    """Returns a checked and redacted score for the run, which `add_scores` then stores."""
    if run.kept == "erased":
        raise Error(f"Run {run.id} was erased, and so takes no score.", "Choose another run.")
    return new_score(
        redactor_of(run._recording),
        run.id,
        name,
        value,
        source=source,
        by=by,
        step=None if step is None else run.step(step).number,
        reason=reason if run.kept == "content" else None,
        cited=[run.step(number).number for number in cited],
    )


def add_scores(store: Store, given: Sequence[Score]) -> None:
    """Stores all of the scores or none. It takes no lease, so the runs may be running."""
    if given:
        store.database.write(scores.add_statements(given))
