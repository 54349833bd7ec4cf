"""Finds the step that makes a run fail its check, or says why none can be named."""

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
from runback.core.replay.changes import Change
from runback.core.reports import Reportable
from runback.experiments.blame_search import Finding, Question, Tally, is_like, search
from runback.experiments.runner import ExperimentRunner, Trial
from runback.experiments.suspects import Suspects, answer_of, counterparts, odd_decision, portable
from runback.query.intervals import Rate, rate
from runback.store.reader import load

MAX_SAMPLES = 120
_REPEATS = 3
"""How often a result has to come before anything is built on it."""
_RECHECKS = 8


class Probe(msgspec.Struct, frozen=True):
    """The forks that had the same steps changed."""

    step: int | None
    """Every answer was changed from this step on. None where only those in `alone` were."""
    name: str | None
    alone: tuple[int, ...]
    """The steps that were changed singly."""
    passes: Rate
    """Among the forks that could be judged."""
    unverifiable: int
    forks: tuple[str, ...]
    verdicts: tuple[str, ...]
    """What the check said of each of the forks."""
    kept: int | None = None
    """A later step that was given its recorded answer, although its request had changed."""


class Culprit(msgspec.Struct, frozen=True):
    step: int
    kind: str
    name: str
    input: Tree
    """None for a model call, whose request is the whole conversation."""
    recorded: Tree
    instead: Tree
    fork: str
    """A fork that passes, in which the step answered `instead`."""


class Blame(Reportable, frozen=True):
    """The report of a blame."""

    run: str
    verdict: str
    """`found`, `several`, `reliably_wrong`, `inconclusive`, `passes` or `unverifiable`."""
    reason: str
    step: int | None = None
    name: str | None = None
    """These two are set only when one step was `found`."""
    probes: int = 0
    """The positions that were tried."""
    samples: int = 0
    """The forks that were run."""
    against: str | None = None
    causes: tuple[Culprit, ...] = ()
    suspects: tuple[int, ...] = ()
    """Where a cause that was not pinned down most likely lies."""
    positions: tuple[Probe, ...] = ()
    confirmation: Probe | None = None
    """The forks in which the causes were changed, and nothing else."""
    other_tests: tuple[Probe, ...] = ()
    """Of whether a change is enough."""
    withheld: int = 0
    """The forks that stopped at a new effect, and were checked as far as they got."""
    unverifiable: dict[str, int] = msgspec.field(default_factory=dict)
    """Why forks counted as neither pass nor fail, and how many."""
    guard: str | None = None
    file_guard: str | None = None
    """The weakest levels at which a fork was contained."""
    contained: tuple[ContainedWrite, ...] = ()
    """What any fork changed in its private copy of the files."""
    ran_contained: int = 0
    """The forks that ran an unlabelled tool or a command, contained."""
    from_original_world: int = 0
    """The forks that were served a result after they had parted from the recording."""


def blame(
    lab: ExperimentRunner,
    run: Recording,
    passing: Recording | None,
    max_samples: int,
    progress: Callable[[int, int], object] | None,
    *,
    allow_effects: bool,
) -> Blame:
    if max_samples < 1:
        raise Error(f"{max_samples} samples show nothing.", "Give --max-samples 1 or more.")
    if passing and (judged := lab.judge(passing.id)).verdict != "pass":
        why = f" ({judged.reason})" if judged.reason else ""
        hint = "Give --against a run of the same task that passes, or leave it out."
        raise Error(f"Run {passing.id} does not pass the check{why}.", hint)
    report = partial(Blame, run.id, against=passing.id if passing else None)
    if obstacle := _obstacle(lab, run):
        return report(*obstacle)
    suspects = Suspects(run, passing, allow_effects=allow_effects)
    if not suspects.steps:
        return report("inconclusive", "The run has no step that could be given another answer.")
    inquiry = _Inquiry(lab, run, suspects, max_samples, progress or max)
    return replace(inquiry.report(), against=passing.id if passing else None)


def _obstacle(lab: ExperimentRunner, run: Recording) -> tuple[str, str] | None:
    """A replay that matches has the recording's steps and outcome, so it fails as that does."""
    if run.pruning:
        return "unverifiable", "The run's content has expired, so it cannot be forked."
    judged = lab.judge(run.id)
    if judged.verdict == "pass":
        return "passes", "The run passes the check, so there is nothing to blame."
    if judged.reason:
        return "unverifiable", f"On the recording, {judged.reason}."
    replay = lab.replay(run)
    if replay.verdict == "match":
        return None
    why = replay.first_mismatch or replay.gaps[0]
    return "unverifiable", f"Frozen replay does not repeat the failure: {why}."


class _Inquiry:
    def __init__(
        self,
        lab: ExperimentRunner,
        run: Recording,
        suspects: Suspects,
        limit: int,
        progress: Callable[[int, int], object],
    ) -> None:
        self._lab, self._run, self._suspects = lab, run, suspects
        self._limit, self._progress, self._spent = limit, progress, 0
        self._trials: dict[Question, list[Trial]] = {}
        self._kept: dict[int, list[Trial]] = {}

    def report(self) -> Blame:
        finding = search(len(self._suspects.steps), self._ask)
        found = [self._culprit(position) for position in finding.causes]
        causes = [cause for cause in found if cause]
        if doubt := self._doubt(finding, is_explained=all(found)):
            finding, causes = Finding("inconclusive", suspects=finding.suspects), []
        elif finding.verdict == "found" and (hidden := self._hidden_cause(finding.causes[0])):
            finding, causes = finding._replace(verdict="several"), [*causes, hidden]
        alone = self._suspects.numbers(finding.causes)
        probes = {question: self._probe(question) for question in self._trials}
        confirmation = probes.pop(Question(None, finding.causes)) if finding.is_confirmed else None
        positions = [probe for probe in probes.values() if probe.step is not None]
        other_tests = [probe for probe in probes.values() if probe.step is None]
        other_tests += [_probe(trials, None, None, alone, n) for n, trials in self._kept.items()]
        one, trials = causes[0] if finding.verdict == "found" else None, self._every_trial()
        forks = [trial.fork for trial in trials if trial.fork]
        return Blame(
            run=self._run.id,
            verdict=finding.verdict,
            reason=doubt or self._reason(finding, causes),
            step=one.step if one else None,
            name=one.name if one else None,
            probes=len(positions),
            samples=self._spent,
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
        changes = [change] * min(count, self._limit - self._spent)
        trials = list(self._lab.map(partial(self._lab.trial, parent, must_apply=False), changes))
        self._spent += len(trials)
        self._progress(self._spent, self._limit)
        return trials

    def _load(self, trial: Trial) -> Recording:
        return load(self._lab.store, trial.id)

    def _every_trial(self) -> list[Trial]:
        return [each for some in (*self._trials.values(), *self._kept.values()) for each in some]

    def _culprit(self, position: int) -> Culprit | None:
        """None if no fork passed with another answer there, for then the step explains nothing."""
        run, step = self._run, self._suspects.steps[position]
        number, recorded = step.number, answer_of(run, step)
        for question, trials in reversed(self._trials.items()):
            is_aimed = position in (question.start, *question.alone)
            for trial in (each for each in trials if is_aimed and each.verdict == "pass"):
                fork = self._load(trial)
                twin = counterparts(run, fork).get(number)
                if twin and first_difference(recorded, instead := answer_of(fork, twin)):
                    asked = None if step.kind == "model" else run.tree(step.input)
                    return Culprit(number, step.kind, step.name, asked, recorded, instead, fork.id)
        return None

    def _doubt(self, finding: Finding, *, is_explained: bool) -> str | None:
        """Why the search's finding cannot be taken at its word."""
        if finding.verdict == "reliably_wrong" and (count := _withheld(self._every_trial())):
            return (
                f"No fork passed, but {count} of {self._spent} stopped at a new effect. Give the "
                "effect a simulate= function, or pass --allow-effects."
            )
        tallies = map(_tally, self._trials.values())
        if any(tally.passed and tally.failed for tally in tallies):
            verdicts = self._lab.map(self._lab.judge, [self._run.id] * _RECHECKS)
            if "pass" in [judged.verdict for judged in verdicts]:
                return "The check both passes and fails the same recording."
        if not is_explained:
            return (
                "No fork passed because a step answered differently. The check may depend on "
                "something that was not recorded, or on a step's origin or time."
            )
        return None

    def _hidden_cause(self, position: int) -> Culprit | None:
        """Changing a step asks every later model call again, which mends a second bad answer in
        passing. It is a cause too if it is not what the model usually says there, and brings the
        failure back when it is put into a fork that passed."""
        run, (number,) = self._run, self._suspects.numbers([position])
        after = self._trials.get(Question(position + 1), [])
        failed = [trial for trial in after if trial.verdict == "fail"]
        if len(failed) < _REPEATS or _tally(after).passed:
            return None
        step = odd_decision(run, number, [self._load(trial) for trial in failed])
        confirming = self._trials[Question(None, (position,))]
        mended = self._load(next(trial for trial in confirming if trial.verdict == "pass"))
        twin = counterparts(run, mended).get(step.number) if step else None
        if not (step and twin and (answer := portable(run, step))):
            return None
        # What follows is asked afresh either way, so only this answer sets the two apart.
        change = replace(
            self._suspects.change(Question(None, (position,))),
            at=twin.number,
            result=answer,
            swaps={},
            only=(),
        )

        def sample(count: int) -> Tally:
            if trials := self._sample(mended, change, count):
                self._kept.setdefault(step.number, []).extend(trials)
            return _tally(trials)

        good = _tally([*confirming, *self._trials[Question(position)]])
        if is_like(good, _tally(after), sample) is not False:
            return None
        answers = answer_of(run, step), answer_of(mended, twin)
        return Culprit(step.number, step.kind, step.name, None, *answers, mended.id)

    def _probe(self, question: Question) -> Probe:
        step = None if question.start is None else self._suspects.steps[question.start]
        number, name = (step.number, step.name) if step else (None, None)
        return _probe(self._trials[question], number, name, self._suspects.numbers(question.alone))

    def _reason(self, finding: Finding, causes: Sequence[Culprit]) -> str:
        steps = " and ".join(f"step {cause.step} ({cause.name})" for cause in causes)
        if finding.verdict == "found":
            return f"The outcome is decided at {steps}: another answer there is enough to pass."
        if len(causes) > len(finding.causes):
            return (
                f"No one step is to blame: {steps} both went wrong. Changing the first passes only "
                "because the second is then asked again."
            )
        if finding.is_confirmed:
            return f"No one step is to blame: {steps} each have to answer differently."
        if finding.verdict == "several":
            return f"Changing {steps} is not enough, and what else it takes was not pinned down."
        if finding.verdict == "reliably_wrong":
            start = self._probe(Question(0)).passes
            return (
                f"The agent is reliably wrong: with other answers from the start, 0 of {start.of} "
                f"forks pass (at most {start.high:.0%}). Look at its code, instructions or "
                "model. A read that is still wrong today can be found with --against RUN."
            )
        if self._spent >= self._limit:
            return f"The evidence is too thin after {self._spent} forks. Raise --max-samples."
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
    forks, verdicts = tuple(t.id for t in trials), tuple(t.verdict for t in trials)
    passes = rate(tally.passed, tally.judged)
    return Probe(step, name, alone, passes, tally.unverifiable, forks, verdicts, kept)
