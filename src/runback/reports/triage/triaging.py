"""Chooses the runs to read and to compare with, and writes the report."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from runback.core.errors import Error
from runback.core.log.recording import Recording
from runback.core.records import Run
from runback.core.scores import Score, is_failed, is_failing
from runback.core.settings import Price
from runback.query import formatting, selection
from runback.query.scores import scores_by_run
from runback.query.selection import RunFilter
from runback.reports.triage.grouping import group
from runback.reports.triage.next_commands import Advice, next_commands
from runback.reports.triage.outliers import outliers
from runback.reports.triage.ranking import rank, shares_among
from runback.reports.triage.report import NEWEST, Group, Suspect, Triage
from runback.reports.triage.summary import Summary, Verdict, summarise, task_tags
from runback.reports.triage.transcript import Transcript
from runback.reports.triage.trials import MAX_TRIALS, differences
from runback.store import Store, reader

_COMPARED = 100
"""How many passing runs are read for comparison, if they were not selected."""
_MIN_RUNS_OF_AN_AGENT = 4
_MAX_SUSPECTS = 10
_EXAMPLES_TRIED = 5
_PASSING_LABELS = ("pass", "passed", "correct", "success", "right")


def triage_runs(
    store: Store,
    wanted: RunFilter,
    prices: Mapping[str, Price],
    on_run: Callable[[], None] | None = None,
) -> Triage:
    """Groups the selected runs. `on_run` is called before each run is read, and may raise."""
    notes = []
    limit = NEWEST + 1 if wanted.limit is None else wanted.limit
    runs = selection.select(store, replace(wanted, limit=limit))
    if wanted.limit is None and len(runs) > NEWEST:
        runs.pop()
        notes.append(f"Only the newest {NEWEST:,} runs were read. For more, raise `limit=`.")
    source = _Source(store, prices, on_run)
    summaries = source.summaries(runs)
    verdicts = Counter(summary.verdict for summary in summaries)
    if verdicts["failing"] and not verdicts["passing"]:
        passing = source.summaries(source.passing_like(runs, wanted))
        summaries += passing
        verdicts["passing"] = len(passing)
        if passing:
            others = formatting.count(len(passing), "passing run")
            notes.append(f"No selected run passes, so the comparison is with {others} besides.")
    _compare(summaries)
    groups, dismissed = group(summaries)
    if groups and not verdicts["passing"]:
        notes.append(
            "No run has a passing score, so nothing shows whether these patterns are harmless. "
            "To score runs, see: runback score --help"
        )
    if dismissed:
        problems = formatting.count(dismissed, "problem")
        notes.append(f"Left out: {problems} that failing runs do not clearly have more often.")
    if source.unreadable:
        unreadable = formatting.count(len(source.unreadable), "run")
        notes.append(f"Left out: {unreadable} with pruned or damaged content.")
    return Triage(
        groups=tuple(groups),
        failing=verdicts["failing"],
        passing=verdicts["passing"],
        unscored=verdicts["unscored"],
        notes=tuple(notes),
        next=tuple(_after_groups(store, groups, summaries)),
    )


def triage_run(
    store: Store, run: Run, prices: Mapping[str, Price], on_run: Callable[[], None] | None = None
) -> Triage:
    recording = run._recording
    recording.require_content()
    source = _Source(store, prices, on_run)
    own = summarise(run, recording, source.verdicts([run])[run.id], source.load, prices)
    candidates = source.passing_like([run], RunFilter())
    passing = source.summaries(candidates)
    passing = [other for other in passing if other.agent == own.agent] or passing
    _compare([own, *passing])
    ranked = rank(own, shares_among(passing))[:_MAX_SUSPECTS]
    transcript = Transcript(recording)
    notes = []
    if passing:
        trials = sum(own.task is not None and other.task == own.task for other in passing)
        others = formatting.count(len(passing), "passing run")
        notes.append(f"Compared with {others} of this agent, {trials or 'none'} of the same task.")
    return Triage(
        run=run.id,
        suspects=tuple(Suspect(r.step, r.reason, _what(transcript, r.step)) for r in ranked),
        failing=int(own.verdict == "failing"),
        passing=int(own.verdict == "passing"),
        unscored=int(own.verdict == "unscored"),
        notes=tuple(notes),
        next=tuple(next_commands(transcript, [(each.step, each.instead) for each in ranked])),
    )


class _Source:
    """Reads runs one at a time, so that only their summaries stay in memory."""

    def __init__(
        self, store: Store, prices: Mapping[str, Price], on_run: Callable[[], None] | None
    ) -> None:
        self._store = store
        self._on_run = on_run
        self._prices = prices
        self.unreadable: list[str] = []

    def load(self, run: str) -> Recording | None:
        return reader.load(self._store, run) if self._store.run(run) else None

    def verdicts(self, runs: Sequence[Run]) -> dict[str, Verdict]:
        scores = scores_by_run(self._store, [run.id for run in runs])
        return {run.id: _verdict(run, scores[run.id]) for run in runs}

    def summaries(self, runs: Sequence[Run]) -> list[Summary]:
        verdicts = self.verdicts(runs)
        found = []
        for run in runs:
            if self._on_run:
                self._on_run()
            try:
                recording = reader.load(self._store, run.id)
                recording.require_content()
                found.append(summarise(run, recording, verdicts[run.id], self.load, self._prices))
            except Error:
                self.unreadable.append(run.id)
        return found

    def passing_like(self, runs: Sequence[Run], wanted: RunFilter) -> list[Run]:
        """Returns other runs of the same agents that pass, with trials of the same tasks first.

        The filter still applies, apart from what may have kept passing runs out. Otherwise a run
        would differ from the passing ones by whatever it was selected for.
        """
        wider = replace(wanted, failed=False, score=(), status=None, limit=10 * NEWEST)
        passing = self._passing(runs, wider)
        if wider.tags and not passing:
            passing = self._passing(runs, replace(wider, tags={}))
        tasks = {_task_of(run) for run in runs if task_tags(run)}
        trials: dict[object, list[Run]] = defaultdict(list)
        for other in passing:
            if _task_of(other) in tasks:
                trials[_task_of(other)].append(other)
        first = [other for some in trials.values() for other in some[:MAX_TRIALS]]
        chosen = [*first[:NEWEST], *passing[:_COMPARED]]
        return list({other.id: other for other in chosen}.values())

    def _passing(self, runs: Sequence[Run], wanted: RunFilter) -> list[Run]:
        names = {run.name for run in runs}
        ids = {run.id for run in runs}
        if len(names) == 1:
            wanted = replace(wanted, name=runs[0].name)
        others = [
            other
            for other in selection.list_runs(self._store, wanted)
            if other.name in names and other.parent is None and other.id not in ids
        ]
        verdicts = self.verdicts(others)
        return [other for other in others if verdicts[other.id] == "passing"]


def _task_of(run: Run) -> object:
    return run.name, frozenset(task_tags(run).items())


def _verdict(run: Run, scores: Sequence[Score]) -> Verdict:
    if is_failed(run, scores):
        return "failing"
    return "passing" if any(map(_is_passing, scores)) else "unscored"


def _is_passing(score: Score) -> bool:
    """A number passes only under a name for which 0 would have failed."""
    if isinstance(score.value, bool):
        return score.value
    if isinstance(score.value, str):
        return score.value.lower() in _PASSING_LABELS
    return is_failing(score.name, 0.0, score.step)


def _compare(summaries: Sequence[Summary]) -> None:
    """Adds the signals that only a comparison with the same agent's other runs can give."""
    for runs in _by_agent(summaries):
        # Instructions that differ from run to run, or that decide the verdict, would leave a run
        # with nothing to be compared with. Then only the agent's name counts.
        verdicts = {run.verdict for run in runs} - {"unscored"}
        if len(runs) < _MIN_RUNS_OF_AN_AGENT or len(verdicts) == 1:
            for run in runs:
                run.agent = run.agent[0], ""
    for runs in _by_agent(summaries):
        for summary, signal in [*differences(runs), *outliers(runs)]:
            summary.signals.append(signal)


def _by_agent(summaries: Sequence[Summary]) -> list[list[Summary]]:
    by_agent = defaultdict(list)
    for summary in summaries:
        by_agent[summary.agent].append(summary)
    return list(by_agent.values())


def _after_groups(store: Store, groups: list[Group], summaries: list[Summary]) -> list[Advice]:
    """Returns the commands for the first example of the first group that can be forked."""
    by_id = {summary.run: summary for summary in summaries}
    options = []
    for example in groups[0].runs[:_EXAMPLES_TRIED] if groups else ():
        if example.step is None:
            continue
        signals = (each for each in by_id[example.run].signals if each.title == groups[0].title)
        instead = next((signal.instead for signal in signals), None)
        transcript = Transcript(reader.load(store, example.run))
        options.append(next_commands(transcript, [(example.step, instead)]))
        if len(options[-1]) > 1:
            return options[-1]
    return options[0] if options else []


def _what(transcript: Transcript, step: int) -> str:
    for turn in transcript.turns:
        if turn.step == step:
            return ", ".join(map(str, turn.calls)) or formatting.brief(turn.text)
    call = next((call for call in transcript.calls if call.step == step), None)
    return str(call) if call else transcript.recording.timeline.steps[step].name
