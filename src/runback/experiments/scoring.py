"""Scores stored runs with a check. No agent is run."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec
from msgspec.structs import replace

from runback.core.errors import Error
from runback.core.records import Run
from runback.core.reports import Reportable
from runback.core.scores import as_label, checked_name
from runback.experiments import checks
from runback.experiments.checks.model_judge import score_name
from runback.query.cost import Spending, total
from runback.query.description import describe_run
from runback.query.scores import add_scores, score_for
from runback.runtime.base.redacting import redactor_for
from runback.store import Store
from runback.store.database import Damaged
from runback.store.reader import find_run

DEFAULT_NAME = "check"
JOBS = 4


class CheckedRun(msgspec.Struct, frozen=True):
    """What the check said of one run."""

    run: str
    verdict: str
    """`pass`, `fail`, or `unverifiable`, which gives no score."""
    reason: str | None = None


class Scoring(Reportable, frozen=True):
    """The report of scoring runs with a check.

    Attributes:
        name: The name of the score.
        passed, failed: How many runs got a pass, and how many a fail.
        unverifiable: How many runs got no score, as when the check crashed.
        spent: What a judge's model used.
        runs: Each run, with its verdict.
    """

    name: str
    passed: int
    failed: int
    unverifiable: int
    spent: Spending
    runs: tuple[CheckedRun, ...]


def score_runs(
    store: Store,
    runs: Sequence[str],
    check: checks.Check,
    name: str | None,
    seconds: float,
    jobs: int | None,
    progress: Callable[[int, int], object] | None,
) -> Scoring:
    """Stores each score as soon as it is known, so that an interruption loses none."""
    if jobs is not None and jobs < 1:
        raise Error(f"Checks cannot run with {jobs} jobs.", "Use `jobs=1` or more.")
    scorer = _Scorer(store, check, name, seconds)
    judgements = []
    pool = ThreadPoolExecutor(jobs or JOBS)
    try:
        for judgement in pool.map(scorer.score, runs):
            judgements.append(judgement)
            if progress:
                progress(len(judgements), len(runs))
    finally:
        scorer.stop.set()
        pool.shutdown(cancel_futures=True)
    verdicts = [each.verdict for each in judgements]
    return Scoring(
        name=scorer.name,
        passed=verdicts.count("pass"),
        failed=verdicts.count("fail"),
        unverifiable=verdicts.count("unverifiable"),
        spent=total(each.spent for each in judgements),
        runs=tuple(
            CheckedRun(run, each.verdict, each.reason or each.explanation)
            for run, each in zip(runs, judgements, strict=True)
        ),
    )


class _Scorer:
    def __init__(self, store: Store, check: checks.Check, name: str | None, seconds: float) -> None:
        parsed = checks.parse(check)
        spec = parsed if isinstance(parsed, checks.CheckSpec) else checks.CheckSpec()
        default_name = score_name(spec) if spec.judge else spec.name or DEFAULT_NAME
        self.name = checked_name(name or default_name)
        self.stop = threading.Event()
        self._store = store
        self._seconds = seconds
        self._is_judge = bool(spec.judge)
        # A judge stores its own score, under the name of its check.
        self._check = replace(spec, name=self.name) if spec.judge else parsed
        self._by = as_label(redactor_for().redact_text(checks.label(parsed)))

    def score(self, id: str) -> checks.Judgement:
        # The run is found here, because all the recordings together may not fit in memory.
        run = find_run(self._store, id)
        judgement = self._judge(run)
        if judgement.verdict != "unverifiable" and not self._is_judge:
            has_passed = judgement.verdict == "pass"
            score = score_for(run, self.name, has_passed, source="check", by=self._by)
            add_scores(self._store, [score])
        return judgement

    def _judge(self, run: Run) -> checks.Judgement:
        if run.kept != "content":
            return checks.Judgement("unverifiable", "the run's content was pruned")
        if run.status == "running":
            return checks.Judgement("unverifiable", "the run is still running")
        try:
            described = describe_run(run, self._store)
        except Damaged as problem:
            return checks.Judgement("unverifiable", f"the run is damaged: {problem.what}")
        return checks.judge(self._check, described, self._seconds, self.stop, store=self._store)
