"""Makes forks, judges them with a check, and runs many at once, for samples, cohorts and blame."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec.structs import asdict, replace

from runback.core.errors import Error
from runback.core.log.diagnostics import ContainedWrite
from runback.core.log.recording import Recording
from runback.core.log.usage import model_calls
from runback.core.replay.changes import Change
from runback.core.replay.verdict import Replay, judge
from runback.core.settings import Price
from runback.experiments import checks
from runback.experiments.checks import Check, Judgement
from runback.experiments.conversations import is_conversation
from runback.experiments.defaults import CHECK_SECONDS
from runback.experiments.executors import Executor
from runback.experiments.fork import Fork, fork
from runback.experiments.worker_failures import TRIES, Lost, Outage
from runback.query.cost import Spending, really_spent, total
from runback.query.description import describe_run
from runback.runtime.base.context import unrecorded
from runback.runtime.base.redacting import in_recorded_terms
from runback.runtime.base.specs import ForkSpec, ReplaySpec, new_id
from runback.store import Store, open_store
from runback.store.reader import find_run, load

A = TypeVar("A")
B = TypeVar("B")

NO_CONTROL = (
    "the current code diverges from the recording by itself, so a control would hold the change "
    "too. Name a commit whose code repeats the recording with `base=`"
)
_MODEL_FAILED = "the last model call failed"
_NO_EARLIER_AGENT = (
    "the run was imported, and the agent that made it cannot be run. To compare your agent with an "
    "earlier commit of it, give `code=True` and `base=`"
)


class Trial(NamedTuple):
    """One fork, with its verdict."""

    id: str
    """The id of the fork. No run has this id if the fork could not be started."""
    fork: Fork | None
    verdict: str
    """The check's `pass` or `fail`; `unverifiable`; or with no check, `done`."""
    reason: str | None = None
    lost: tuple[str, ...] = ()
    """Earlier tries, whose workers were lost. They count for nothing but their cost."""


class ForkOptions(msgspec.Struct, frozen=True):
    """What all the forks of an experiment have in common. The fields are those of `ForkSpec`."""

    store: str
    command: tuple[str, ...] = ()
    tags: dict[str, str] = {}
    from_checkpoint: bool = False
    model_interval: float = 0.0


class ExperimentRunner:
    def __init__(
        self,
        options: ForkOptions,
        executor: Executor,
        check: Check | None,
        seconds: float = CHECK_SECONDS,
    ) -> None:
        """`seconds` is how long a check may take."""
        self.store = open_store(options.store)
        self._options = options
        self.executor = executor
        self.base: ExperimentRunner | None = None
        """Runs the code as it was before the change."""
        self.check = None if check is None else checks.parse(check)
        self._seconds = seconds
        self._check_costs: list[tuple[str, Spending]] = []
        self.is_stopped = threading.Event()
        """Set once work in other threads is no longer wanted, as after Ctrl-C."""

    def judge(self, run: str, contained: Iterable[ContainedWrite] = ()) -> Judgement:
        described = describe_run(find_run(self.store, run), self.store)
        paths = {write.path for write in contained}
        return self.judge_described(described, paths, store=self.store)

    def judge_described(
        self, run: dict[str, Any], contained: Collection[str] = (), store: Store | None = None
    ) -> Judgement:
        """Judges a description. Leave out `store` if it is not that of a run as it is stored."""
        assert self.check
        found = checks.judge(
            self.check, run, self._seconds, self.is_stopped, contained, store=store
        )
        if found.spent.model_calls:
            self._check_costs.append((run["id"], found.spent))
        return found

    def check_cost(self, *runs: str | None) -> Spending:
        """Returns what a judge has used on these runs, or on all runs if none is named."""
        return total(cost for run, cost in list(self._check_costs) if run in runs or not runs)

    def judge_cut_short(self, made: Fork) -> Judgement:
        """Judges the parent as if it had stopped where this fork stopped."""
        parent, fork = (
            describe_run(find_run(self.store, run), self.store) for run in (made.parent, made.id)
        )
        cut = _truncated(parent, fork, made.withheld[0]["step"])
        return self.judge_described(cut)

    def replay(self, recording: Recording) -> Replay:
        spec = ReplaySpec(
            store=self._options.store, source=recording.id, command=self._options.command
        )
        report = self.executor.run(spec, recording)
        outcome = in_recorded_terms(recording, report.outcome)
        return judge(recording, report.diagnostics, outcome, strict=False)

    def add_base(self, executor: Executor) -> None:
        """Gives the controls an executor that runs the code as it was before the change."""
        self.base = copy.copy(self)
        self.base.executor = executor

    def runner_for_control(self, parent: Recording, change: Change) -> ExperimentRunner | None:
        """Returns a runner whose forks leave the change out, or None if there is none.

        If the code is the change, that is the base's code, provided that it repeats the recording.
        The current code will do only when the edit lies inside steps whose results are replayed.
        """
        if self.plays_conversation(parent):
            if change.code:
                return self.base
            return self if change.parts().keys() - {"fresh"} else None
        if not change.code:
            return self
        if self.base:
            with suppress(Error):
                if self.base.replay(parent).first_mismatch is None:
                    return self.base
        return self if self.replay(parent).verdict != "drift" else None

    def plays_conversation(self, parent: Recording) -> bool:
        """Whether the run was imported, and its forks give its conversation to the user's agent."""
        return is_conversation(parent, self._options.command)

    def why_no_control(self, parent: Recording) -> str:
        return _NO_EARLIER_AGENT if self.plays_conversation(parent) else NO_CONTROL

    def fork(self, parent: Recording, change: Change, run: str, *, must_apply: bool = True) -> Fork:
        spec = ForkSpec(run=run, source=parent.id, change=change, **asdict(self._options))
        return fork(spec, parent, self.executor.run, must_apply=must_apply)

    def trial(self, parent: Recording, change: Change, *, must_apply: bool = True) -> Trial:
        """Makes and judges one fork. An error becomes its verdict, and affects no other fork."""
        lost: tuple[str, ...] = ()
        while not self.is_stopped.is_set():
            run = new_id()
            try:
                made = self.fork(parent, change, run, must_apply=must_apply)
                return self.judged(made, parent)._replace(lost=lost)
            except Outage:
                raise
            except Error as error:
                if not (isinstance(error, Lost) and error.may_repeat and len(lost) + 1 < TRIES):
                    return Trial(run, None, "unverifiable", error.message, lost)
            lost += (run,)
        return Trial(new_id(), None, "unverifiable", "the experiment was interrupted", lost)

    def judged(self, made: Fork, parent: Recording | None = None) -> Trial:
        """A fork that stopped at a withheld effect is judged as far as it got."""
        if made.first_mismatch:
            reason = f"the agent left the recording: {made.first_mismatch}"
            if made.gaps:
                reason += f" ({made.gaps[-1]})"
            return Trial(made.id, made, "unverifiable", reason)
        if made.status in ("stopped", "interrupted") and not made.withheld:
            reason = str(made.gaps[-1]) if made.gaps else f"the fork was {made.status}"
            return Trial(made.id, made, "unverifiable", reason)
        missing = [gap for gap in made.gaps if gap.kind == "file"]
        if missing:
            # The fork saw other files than the run would have, whatever the change was.
            return Trial(made.id, made, "unverifiable", str(missing[0]))
        # A model that is down makes every fork fail, which says nothing about the change.
        failure = _model_failure(load(self.store, made.id, parent))
        if failure and failure != _model_failure(parent or load(self.store, made.parent)):
            if failure == _MODEL_FAILED and made.model_failure:
                failure += f" with {made.model_failure['reason']}"
            return Trial(made.id, made, "unverifiable", failure)
        if made.model_failure and not failure:
            reason = f"a model call failed: {made.model_failure['reason']}"
            return Trial(made.id, made, "unverifiable", reason)
        if self.check is None:
            return Trial(made.id, made, "done")
        found = self.judge(made.id, made.contained)
        return Trial(made.id, made, found.verdict, found.reason)

    def is_conclusive(self, trial: Trial, recorded: str) -> bool:
        """Whether the check saw enough of the fork to judge it.

        For a fork that stopped at a withheld effect, that is known only if its verdict changed, and
        cutting the recording off at the same point would not change it.
        """
        if not (trial.fork and trial.fork.withheld):
            return True
        return trial.verdict != recorded and self.judge_cut_short(trial.fork).verdict == recorded

    def fork_and_cost(
        self, trial: Trial, prices: Mapping[str, Price]
    ) -> tuple[Recording | None, Spending]:
        """Returns the trial's fork, and its cost including the tries whose workers were lost."""
        made = {
            run: load(self.store, run) for run in (*trial.lost, trial.id) if self.store.run(run)
        }
        return made.get(trial.id), total(really_spent(fork, prices) for fork in made.values())

    def checked(self, made: Fork) -> Fork:
        if self.check is None:
            return made
        before = self.judge(made.parent)
        after = self.judged(made)
        verdicts = {"before": before.verdict, "after": after.verdict}
        found: dict[str, Any] = {**verdicts, "reason": after.reason or before.reason}
        if isinstance(self.check, checks.CheckSpec) and self.check.judge and not after.reason:
            # The answer is stored by now, so this asks no model.
            answer = self.judge(made.id)
            found.update(explanation=answer.explanation, steps=answer.steps)
            found["spent"] = self.check_cost()
        return replace(made, check=found, checked_with=checks.label(self.check))

    def map(self, work: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
        """Yields the results in order. On Ctrl-C or an error, work not yet started is dropped."""
        pool = ThreadPoolExecutor(self.executor.width)
        try:
            yield from pool.map(unrecorded()(work), items)
        except BaseException:
            self.is_stopped.set()
            raise
        finally:
            pool.shutdown(cancel_futures=True)


def _truncated(parent: dict[str, Any], fork: dict[str, Any], withheld: int) -> dict[str, Any]:
    """Returns the parent up to its own call of the withheld effect, or if it made no such call, up
    to that step number."""
    before = [step for step in fork["steps"] if step["number"] <= withheld]
    name = before[-1]["name"]
    earlier_calls = sum(step["name"] == name for step in before[:-1])
    calls = [step for step in parent["steps"] if step["name"] == name][earlier_calls:]
    end = calls[0]["number"] if calls else withheld
    steps = [step for step in parent["steps"] if step["number"] < end]
    if calls:
        unanswered = dict.fromkeys(("output", "output_hash", "error"))
        steps.append(calls[0] | unanswered | {"status": "withheld"})
    return parent | {"status": fork["status"], "outcome": fork["outcome"], "steps": steps}


def _model_failure(run: Recording) -> str | None:
    last = next(reversed(model_calls(run.records)), None)
    if last is None or last.status != "error":
        return None
    if code := last.facts.get("model_error"):
        return f"{_MODEL_FAILED} with {code}"
    status = last.facts.get("http_status")
    detail = f" with status {status}" if status else ""
    return f"{_MODEL_FAILED}{detail}"
