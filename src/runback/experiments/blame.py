"""Finds the step that makes a run fail its check, or says why no step can be named.

`suspects` lists the steps that can be given another result, and `blame_search` chooses which forks
to try. This module runs those forks, checks the search's conclusion against them, and writes the
report.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import msgspec
from msgspec.structs import replace

from runback.core.codec import Tree
from runback.core.compare.difference import first_difference
from runback.core.errors import Error
from runback.core.log.diagnostics import ContainedWrite
from runback.core.log.recording import Recording
from runback.core.policy.containment import merged
from runback.core.policy.guard_levels import weakest
from runback.core.replay.changes import Change, ModelEdit
from runback.core.reports import Reportable
from runback.experiments.blame_search import Finding, Question, Tally, is_like, search
from runback.experiments.runner import ExperimentRunner, Trial
from runback.experiments.suspects import (
    Suspects,
    counterparts,
    odd_decision,
    portable_result,
    result_of,
)
from runback.query.intervals import Rate, rate
from runback.store.reader import load

_REPEATS = 3
"""How many forks have to agree before a conclusion is drawn from them."""
_RECHECKS = 8


class Probe(msgspec.Struct, frozen=True):
    """A set of forks in which the same steps were changed."""

    step: int | None
    """Every result was changed from this step on. None if only the steps in `alone` were."""
    name: str | None
    alone: tuple[int, ...]
    """The steps that were changed singly."""
    passes: Rate
    """The pass rate among the forks that could be judged."""
    unverifiable: int
    forks: tuple[str, ...]
    verdicts: tuple[str, ...]
    """What the check said of each of the forks."""
    kept: int | None = None
    """A later step that was given its recorded result, although its request had changed."""


class Culprit(msgspec.Struct, frozen=True):
    """A step that caused the failure, with its recorded result and a result that passes."""

    step: int
    kind: str
    name: str
    input: Tree
    """None for a model call, whose request is the whole conversation."""
    recorded: Tree
    instead: Tree
    fork: str
    """A fork that passes, in which the step returned `instead`."""


class Blame(Reportable, frozen=True):
    """The result of a search for the step that caused a failure, as `Journal.blame` returns it.

    Attributes:
        run: The id of the failing run.
        verdict: `found`, `several`, `reliably_wrong`, `inconclusive`, `passes` or `unverifiable`.
        reason: The verdict, explained in a sentence or two.
        step: The number of the step that caused the failure. Set only if the verdict is `found`.
        name: The name of that step.
        probes: How many positions were tried.
        samples: How many forks were run.
        against: The id of the passing run whose results were swapped in, if any.
        causes: Each step that was shown to be a cause.
        suspects: The most likely steps for a cause that could not be isolated.
        positions: The forks that were run from each position.
        confirmation: The forks in which the causes, and nothing else, were changed.
        other_tests: Other forks that tested whether a change is enough.
        withheld: How many forks stopped at a new effect, and were checked as far as they got.
        unverifiable: How many forks counted as neither pass nor fail, by reason.
        guard: The weakest level at which any fork was kept off the network.
        file_guard: The weakest level at which any fork was kept from changing real files.
        contained: What the forks changed in their private copies of the files.
        ran_contained: How many forks ran an unlabelled tool or a command, contained.
        from_original_world: How many forks got a recorded result after their effects or files had
            diverged from the recording's.
        checked_with: The check that was used.
    """

    run: str
    verdict: str
    reason: str
    step: int | None = None
    name: str | None = None
    probes: int = 0
    samples: int = 0
    against: str | None = None
    causes: tuple[Culprit, ...] = ()
    suspects: tuple[int, ...] = ()
    positions: tuple[Probe, ...] = ()
    confirmation: Probe | None = None
    other_tests: tuple[Probe, ...] = ()
    withheld: int = 0
    unverifiable: dict[str, int] = msgspec.field(default_factory=dict)
    guard: str | None = None
    file_guard: str | None = None
    contained: tuple[ContainedWrite, ...] = ()
    ran_contained: int = 0
    from_original_world: int = 0
    checked_with: str | None = None


def blame(
    runner: ExperimentRunner,
    run: Recording,
    passing: Recording | None,
    max_samples: int,
    progress: Callable[[int, int], object] | None,
    *,
    edit: ModelEdit,
    allow_effects: bool,
) -> Blame:
    if max_samples < 1:
        raise Error(f"Blame cannot run with {max_samples} samples.", "Use `max_samples=1` or more.")
    if passing:
        judged = runner.judge(passing.id)
        if judged.verdict != "pass":
            why = f" ({judged.reason})" if judged.reason else ""
            hint = "Give `against=` a run of the same task that passes, or leave it out."
            raise Error(f"Run {passing.id} does not pass the check{why}.", hint)
    report = partial(Blame, run.id, against=passing.id if passing else None)
    if obstacle := _obstacle(runner, run):
        return report(*obstacle)
    suspects = Suspects(run, passing, edit, allow_effects=allow_effects)
    if not suspects.steps:
        return report("inconclusive", "The run has no step that could be given another result.")
    investigation = _Investigation(runner, run, suspects, max_samples, progress)
    return replace(investigation.report(), against=passing.id if passing else None)


def _obstacle(runner: ExperimentRunner, run: Recording) -> tuple[str, str] | None:
    """Returns a verdict and a reason if there is no failure that forks can investigate.

    A replay that matches has the recording's steps and outcome, so it is not checked again. An
    imported run has no code to replay.
    """
    if run.pruning:
        return "unverifiable", "The run's content has expired, so it cannot be forked."
    judged = runner.judge(run.id)
    if judged.verdict == "pass":
        return "passes", "The run passes the check, so there is nothing to blame."
    if judged.reason:
        return "unverifiable", f"On the recording, {judged.reason}."
    if run.launch.imported:
        return None
    replay = runner.replay(run)
    if replay.verdict == "match":
        return None
    why = replay.first_mismatch or replay.gaps[0]
    return "unverifiable", f"A replay does not reproduce the failure: {why}."


class _Investigation:
    """Runs the forks of one blame, and keeps their results."""

    def __init__(
        self,
        runner: ExperimentRunner,
        run: Recording,
        suspects: Suspects,
        limit: int,
        progress: Callable[[int, int], object] | None,
    ) -> None:
        self._runner = runner
        self._run = run
        self._suspects = suspects
        self._limit = limit
        self._progress = progress
        self._fork_count = 0
        self._trials: dict[Question, list[Trial]] = {}
        self._kept: dict[int, list[Trial]] = {}

    def report(self) -> Blame:
        finding = search(len(self._suspects.steps), self._ask)
        found = [self._culprit(position) for position in finding.causes]
        causes = [cause for cause in found if cause]
        if doubt := self._doubt(finding, is_explained=all(found)):
            finding = Finding("inconclusive", suspects=finding.suspects)
            causes = []
        elif finding.verdict == "found":
            hidden = self._hidden_cause(finding.causes[0])
            if hidden:
                finding = finding._replace(verdict="several")
                causes.append(hidden)
        alone = self._suspects.numbers(finding.causes)
        probes = {question: self._probe(question) for question in self._trials}
        confirmation = probes.pop(Question(None, finding.causes)) if finding.is_confirmed else None
        positions = [probe for probe in probes.values() if probe.step is not None]
        other_tests = [probe for probe in probes.values() if probe.step is None]
        other_tests += [_probe(trials, None, None, alone, n) for n, trials in self._kept.items()]
        culprit = causes[0] if finding.verdict == "found" else None
        trials = self._every_trial()
        forks = [trial.fork for trial in trials if trial.fork]
        return Blame(
            run=self._run.id,
            verdict=finding.verdict,
            reason=doubt or self._reason(finding, causes),
            step=culprit.step if culprit else None,
            name=culprit.name if culprit else None,
            probes=len(positions),
            samples=self._fork_count,
            causes=tuple(causes),
            suspects=tuple(sorted(self._suspects.numbers(finding.suspects))),
            positions=tuple(sorted(positions, key=lambda probe: (probe.alone, probe.step))),
            confirmation=confirmation,
            other_tests=tuple(other_tests),
            withheld=_withheld(trials),
            unverifiable=dict(Counter(trial.reason for trial in trials if trial.reason)),
            guard=weakest(trial.fork.guard for trial in trials if trial.fork),
            file_guard=weakest(trial.fork.file_guard for trial in trials if trial.fork),
            contained=merged(trial.fork.contained for trial in trials if trial.fork),
            ran_contained=sum(bool(fork.ran_contained) for fork in forks),
            from_original_world=sum(bool(fork.from_original_world) for fork in forks),
        )

    def _ask(self, question: Question, count: int) -> Tally:
        if trials := self._sample(self._run, self._suspects.change(question), count):
            self._trials.setdefault(question, []).extend(trials)
        return _tally(trials)

    def _sample(self, parent: Recording, change: Change, count: int) -> list[Trial]:
        changes = [change] * min(count, self._limit - self._fork_count)
        trials = list(
            self._runner.map(partial(self._runner.trial, parent, must_apply=False), changes)
        )
        self._fork_count += len(trials)
        if self._progress:
            self._progress(self._fork_count, self._limit)
        return trials

    def _load(self, trial: Trial) -> Recording:
        return load(self._runner.store, trial.id)

    def _every_trial(self) -> list[Trial]:
        return [each for some in (*self._trials.values(), *self._kept.values()) for each in some]

    def _culprit(self, position: int) -> Culprit | None:
        """Returns None if no fork passed with another result at this position."""
        run = self._run
        step = self._suspects.steps[position]
        number = step.number
        recorded = result_of(run, step)
        for question, trials in reversed(self._trials.items()):
            if position not in (question.start, *question.alone):
                continue
            for trial in trials:
                if trial.verdict != "pass":
                    continue
                fork = self._load(trial)
                counterpart = counterparts(run, fork).get(number)
                if counterpart is None:
                    continue
                instead = result_of(fork, counterpart)
                if first_difference(recorded, instead):
                    asked = None if step.kind == "model" else run.tree(step.input)
                    return Culprit(number, step.kind, step.name, asked, recorded, instead, fork.id)
        return None

    def _doubt(self, finding: Finding, *, is_explained: bool) -> str | None:
        """Returns a reason not to trust the search's conclusion, if there is one."""
        count = _withheld(self._every_trial())
        if finding.verdict == "reliably_wrong" and count and self._run.launch.imported:
            return (
                f"No fork passed, but {count} of {self._fork_count} stopped where the trace has no "
                "result. Use a check that can judge a run by the calls that it made up to there."
            )
        if finding.verdict == "reliably_wrong" and count:
            return (
                f"No fork passed, but {count} of {self._fork_count} stopped at a new effect. "
                "Give the effect a `simulate=` function, or pass `allow_effects=True`."
            )
        tallies = map(_tally, self._trials.values())
        if any(tally.passed and tally.failed for tally in tallies):
            verdicts = self._runner.map(self._runner.judge, [self._run.id] * _RECHECKS)
            if "pass" in [judged.verdict for judged in verdicts]:
                return "The check both passes and fails the same recording."
        if not is_explained:
            return (
                "No fork passed because a step returned another result. The check may depend on "
                "something that was not recorded, or on a step's origin or time."
            )
        return None

    def _hidden_cause(self, position: int) -> Culprit | None:
        """Looks for a second cause behind the first.

        Changing a step repeats every later model call, which can fix a second bad reply as a side
        effect. That reply is a cause too if the model does not usually give it, and the failure
        returns when it is put into a fork that passed.
        """
        run = self._run
        number = self._suspects.steps[position].number
        after = self._trials.get(Question(position + 1), [])
        failed = [trial for trial in after if trial.verdict == "fail"]
        if len(failed) < _REPEATS or _tally(after).passed:
            return None
        step = odd_decision(run, number, [self._load(trial) for trial in failed])
        confirming = self._trials[Question(None, (position,))]
        fixed = self._load(next(trial for trial in confirming if trial.verdict == "pass"))
        counterpart = counterparts(run, fixed).get(step.number) if step else None
        if not (step and counterpart):
            return None
        result = portable_result(run, step)
        if not result:
            return None
        # The later steps run live in both forks, so only this reply differs between them.
        change = replace(
            self._suspects.change(Question(None, (position,))),
            at=counterpart.number,
            result=result,
            swaps={},
            only=(),
        )

        def sample(count: int) -> Tally:
            if trials := self._sample(fixed, change, count):
                self._kept.setdefault(step.number, []).extend(trials)
            return _tally(trials)

        good = _tally([*confirming, *self._trials[Question(position)]])
        if is_like(good, _tally(after), sample) is not False:
            return None
        results = result_of(run, step), result_of(fixed, counterpart)
        return Culprit(step.number, step.kind, step.name, None, *results, fixed.id)

    def _probe(self, question: Question) -> Probe:
        step = None if question.start is None else self._suspects.steps[question.start]
        number = step.number if step else None
        name = step.name if step else None
        return _probe(self._trials[question], number, name, self._suspects.numbers(question.alone))

    def _reason(self, finding: Finding, causes: Sequence[Culprit]) -> str:
        steps = " and ".join(f"step {cause.step} ({cause.name})" for cause in causes)
        if finding.verdict == "found":
            return f"The outcome is decided at {steps}: another result there is enough to pass."
        if len(causes) > len(finding.causes):
            return (
                f"No one step is to blame: {steps} both went wrong. Changing the first passes only "
                "because the second is then run again."
            )
        if finding.is_confirmed:
            return f"No one step is to blame: {steps} each need another result."
        if finding.verdict == "several":
            return f"Changing {steps} is not enough, and what else it takes could not be isolated."
        if finding.verdict == "reliably_wrong":
            start = self._probe(Question(0)).passes
            return (
                f"The agent is reliably wrong: with other results from the start, 0 of {start.of} "
                f"forks pass (at most {start.high:.0%}). Look at its code, instructions or "
                "model. A read that is still wrong when run live can be found with `against=RUN`."
            )
        if self._fork_count >= self._limit:
            return f"The evidence is too thin after {self._fork_count} forks. Raise `max_samples=`."
        if _tally(self._every_trial()).unverifiable:
            return "Too many forks could not be judged."
        return "Forks pass, but changing a single step does not account for it."


def _withheld(trials: Sequence[Trial]) -> int:
    return sum(bool(trial.fork and trial.fork.withheld) for trial in trials)


def _tally(trials: Sequence[Trial]) -> Tally:
    counts = Counter(trial.verdict for trial in trials)
    return Tally(counts["pass"], counts["fail"], counts["unverifiable"])


def _probe(
    trials: Sequence[Trial],
    step: int | None,
    name: str | None,
    alone: tuple[int, ...],
    kept: int | None = None,
) -> Probe:
    tally = _tally(trials)
    forks = tuple(t.id for t in trials)
    verdicts = tuple(t.verdict for t in trials)
    passes = rate(tally.passed, tally.judged)
    return Probe(step, name, alone, passes, tally.unverifiable, forks, verdicts, kept)
