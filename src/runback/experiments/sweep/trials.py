"""Tries the faults on one run, and keeps what each has shown."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from runback.core.errors import Error
from runback.core.log import found_tools
from runback.core.log.recording import Recording
from runback.core.replay.changes import Change
from runback.core.replay.faults import kinds
from runback.core.replay.faults.kinds import Fault
from runback.core.replay.faults.words import title_of
from runback.core.replay.verdict import Replay
from runback.core.settings import Price
from runback.experiments.fork import Fork
from runback.experiments.runner import ExperimentRunner
from runback.experiments.sweep.findings import ForkAnalysis
from runback.experiments.sweep.ledger import ledger_of
from runback.experiments.sweep.planning import FaultPlanner
from runback.experiments.sweep.report import Case, Finding, SweepRow
from runback.experiments.worker_failures import Outage
from runback.query.cost import Spending, from_position, really_spent, total
from runback.runtime.base.redacting import redactor_for
from runback.runtime.base.specs import new_id
from runback.store.reader import load

_OUTSIDE_A_STEP = ("network", "process")
_CURE_FOR_DRIFT = (
    "Get whatever differs from run to run inside a step, or list that field under [volatile] in "
    "runback.toml."
)
_CURE_FOR_GAP = "Make that call inside a function with @runback.step or @runback.effect."


class RunSweep:
    """The sweep of one run. Several threads call `try_fault`, each with another fault."""

    def __init__(
        self,
        recording: Recording,
        wanted: Sequence[Fault],
        at: int | None,
        prices: Mapping[str, Price],
    ) -> None:
        """`wanted` holds the kinds of fault to try, or is empty for all of them."""
        self.recording = recording
        self._prices = prices
        self._planner = planner = FaultPlanner(recording)
        self._steps = list(recording.records)
        if at is not None:
            self._steps = planner.with_inner_steps(recording.timeline.steps[at])
        fitting = [fault for step in self._steps for fault in planner.faults_at(step)]
        self.planned = [
            replace(fault, persists=choice.persists, asks_model=False)
            for fault in fitting
            for choice in wanted or [fault]
            if choice.kind == fault.kind
        ]
        self._retried: list[Fault] = []
        """The faults after which the agent tried again, and which are now to persist."""
        self.obstacle: str | None = None
        """Why the current code cannot get through the recording, even without a fault."""
        self._cases: dict[Fault, Case] = {}
        self._findings: dict[Fault, list[Finding]] = {}
        self._forks: list[str] = []
        self._spent: list[Spending] = []
        self._control: Recording | None = None

    def case_of(self, fault: Fault, fork: str | None = None) -> Case:
        name = title_of(self.recording, self.recording.timeline.steps[fault.step])
        return Case(self.recording.id, fault.step, name, fault.label, fork)

    def estimate(self, fault: Fault) -> Spending:
        """Returns what the model would cost if every call after the fault were new."""
        return replace(from_position(self.recording, fault.step + 1, self._prices), seconds=0)

    @property
    def needing_model(self) -> list[Fault]:
        return [fault for fault, case in self._cases.items() if case.cause == "model"]

    def prepare(self, runner: ExperimentRunner) -> list[Fault]:
        """Checks that the agent repeats its run without a fault. Returns the faults to fork for.

        That replay is also what a resume does after a death, up to the step at which it died.
        """
        if runner.check is not None:
            self._require_passing(runner)
        replay = runner.replay(self.recording)
        is_repeated = replay.first_mismatch is None and replay.matched >= replay.steps
        if not is_repeated:
            self._find_failing_resume(runner, replay)
            self.obstacle = self._run_control(runner)
        to_fork = []
        for fault in self.planned:
            step = self.recording.timeline.steps[fault.step]
            is_in_flight = fault.kind == "die_after" and step.effect
            is_only_replay = fault.kind in kinds.DEATHS and not is_in_flight
            if fault in self._cases:
                continue
            if self.obstacle or (is_only_replay and not is_repeated):
                reason = self.obstacle or replay.first_mismatch or "it stops early"
                self.leave_out(fault, "drift", f"the agent does not repeat the run: {reason}")
            elif is_only_replay:
                self._cases[fault] = self.case_of(fault)
            elif is_in_flight and not (self._planner.acts(step) or "idempotent" in step.facts):
                reason = (
                    f"{step.name} was not seen to change anything, but a resume asks a person "
                    "about it until it is labelled as a read"
                )
                self.leave_out(fault, "unlabelled", reason)
            else:
                to_fork.append(fault)
        return to_fork

    def try_fault(self, runner: ExperimentRunner, fault: Fault, *, asks_model: bool) -> Spending:
        """Makes and judges one fork, and returns what it spent."""
        given = replace(fault, asks_model=asks_model)
        change = self._planner.change_for(given, from_start=self._control is not None)
        try:
            made, fork = self._fork(runner, change)
        except Outage:
            raise
        except Error as error:
            self.leave_out(fault, "model_failed" if asks_model else "stopped", error.message)
            return Spending()
        analysis = ForkAnalysis(self.recording, fork, given, self._control)
        findings = analysis.findings(made)
        open_end = analysis.not_covered(made)
        if runner.check is not None and not open_end and fork.is_complete:
            judged = runner.judge(fork.id, made.contained)
            name = self.case_of(fault).name
            if judged.verdict == "fail":
                summary = f"the check fails after a fault at {name}"
                findings.append(analysis.finding("check_fails", name, summary))
            elif judged.verdict != "pass":
                open_end = "check", str(judged.reason)

        self._findings[fault] = findings
        self._cases[fault] = self.case_of(fault, fork.id)
        if open_end and not findings:
            self.leave_out(fault, *open_end, fork=fork.id)
        lasting = replace(fault, persists=True)
        is_planned = lasting in self.planned or lasting in self._retried
        if analysis.was_retried and fault.can_persist and not is_planned:
            self._retried.append(lasting)
        spent = really_spent(fork, self._prices) + runner.check_cost(fork.id)
        self._spent.append(spent)
        return spent

    def leave_out(self, fault: Fault, cause: str, reason: str, fork: str | None = None) -> None:
        reason = redactor_for().redact_text(reason)
        self._cases[fault] = replace(self.case_of(fault, fork), cause=cause, reason=reason)

    def cause_of(self, fault: Fault) -> tuple[str | None, str | None]:
        return self._cases[fault].cause, self._cases[fault].reason

    def still_to_persist(self) -> list[Fault]:
        return [fault for fault in self._retried if fault not in self._cases]

    def row(self) -> SweepRow:
        faults = sorted(self._cases, key=lambda f: (f.step, kinds.KINDS.index(f.kind), f.persists))
        cases = [self._cases[fault] for fault in faults]
        for step in filter(found_tools.is_inferred, self._steps):
            reason = f"{step.name} ran outside any step, so it cannot be given a fault"
            cases.append(
                Case(self.recording.id, step.number, step.name, "any", None, "tool", reason)
            )
        ledger = ledger_of(self.recording, self.recording, self._planner.effects)
        return SweepRow(
            run=self.recording.id,
            cases=tuple(cases),
            findings=tuple(each for fault in faults for each in self._findings.get(fault, ())),
            forks=tuple(self._forks),
            effects=tuple(dict.fromkeys(entry.name for entry in ledger)),
            spent=total(self._spent),
            estimate=total(map(self.estimate, self.needing_model)),
        )

    def _fork(self, runner: ExperimentRunner, change: Change) -> tuple[Fork, Recording]:
        made = runner.fork(self.recording, change, new_id(), must_apply=False)
        self._forks.append(made.id)
        return made, load(runner.store, made.id, self.recording)

    def _require_passing(self, runner: ExperimentRunner) -> None:
        judged = runner.judge(self.recording.id)
        self._spent.append(runner.check_cost(self.recording.id))
        if judged.verdict != "pass":
            raise Error(
                f"Run {self.recording.id} does not pass the check even without a fault"
                f"{f': {judged.reason}' if judged.reason else ''}.",
                "Sweep a run that passes, or correct the check.",
            )

    def _run_control(self, runner: ExperimentRunner) -> str | None:
        """Lets changed code go its own way through the recording. Returns why it cannot."""
        made, control = self._fork(runner, self._planner.control())
        if made.status != "ok":
            ending = control.outcome.get("stopped") or f"it {made.status} without any fault"
            return str(made.gaps[-1] if made.gaps else ending)
        self._control = control
        return None

    def _find_failing_resume(self, runner: ExperimentRunner, replay: Replay) -> None:
        """A resume fails as the replay did, unless the code or its surroundings have changed."""
        mismatch = replay.first_mismatch
        deaths = [fault for fault in self.planned if fault.kind == "die_before"]
        gaps = [gap for gap in self.recording.gaps if gap.kind in _OUTSIDE_A_STEP]
        if not deaths or not (gaps or (mismatch and replay.verdict == "drift")):
            return
        fault = deaths[-1]
        made, fork = self._fork(runner, self._planner.change_for(fault))
        again = made.first_mismatch
        if made.changed_files or made.status != "stopped":
            return
        analysis = ForkAnalysis(self.recording, fork, fault)
        if gaps:
            summary = f"a resume asks a person, because it would repeat {gaps[0].reason}"
            found = analysis.finding("resume_fails", "code outside steps", summary)
            found = replace(found, place=gaps[0].path, cure=_CURE_FOR_GAP)
        elif mismatch and again and again.got != mismatch.got:
            # Two tries differ from each other too, so the cause is in the agent.
            found = analysis.finding("resume_fails", str(again.name), f"a resume drifts: {again}")
            found = replace(found, place=self._place_of(runner, again.step), cure=_CURE_FOR_DRIFT)
        else:
            return
        self._findings[fault] = [found]
        self._cases[fault] = self.case_of(fault, fork.id)

    def _place_of(self, runner: ExperimentRunner, number: int | None) -> str | None:
        """Only a fork's own steps say where they were called, so this makes a control fork."""
        _, control = self._fork(runner, self._planner.control())
        step = control.step(number)
        return step.facts.get("place") if step else None
