"""Tries a change on one run: replays the run, and if it drifts, forks it beside a control."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from runback.core.errors import Error
from runback.core.log.recording import Recording
from runback.core.log.timeline import ancestors
from runback.core.log.usage import model_calls
from runback.core.mismatch import Mismatch
from runback.core.replay.changes import Change
from runback.core.settings import Price, Settings
from runback.experiments.conversations import first_step
from runback.experiments.gate.effects import compare_effects, ends_alike, first_live_model_call
from runback.experiments.gate.results import Arm, GateRow, RunDifference, Sample
from runback.experiments.runner import ExperimentRunner, Trial
from runback.experiments.worker_failures import Outage
from runback.query import formatting
from runback.query.cost import Spending, from_position
from runback.runtime.base.redacting import redactor_for

PENDING = "pending"
"""The result of a run that drifts and has not been forked yet. It is never stored."""
DIFFERS_UNDER_BASE = (
    "the run already differs from its recording under the base's code, so record it again"
)
_NEEDS_COMMAND = "the run was imported. To give its conversation to your agent, add `command=`"


class _Forked(NamedTuple):
    arm: Arm
    recording: Recording | None
    spent: Spending
    from_original_world: int = 0


def replay(runner: ExperimentRunner, run: Recording) -> GateRow:
    """Replays the run under the new code, and if it drifts, under the base's too."""
    if runner.plays_conversation(run):
        # Other code made the trace, so both versions have its conversation from the start.
        return GateRow(run.id, PENDING, at=first_step(run), control_at=first_step(run))
    if run.launch.imported:
        return GateRow(run.id, "unverifiable", _NEEDS_COMMAND)
    found = runner.replay(run)
    mismatch = found.first_mismatch
    if mismatch is None and found.gaps:
        return GateRow(run.id, "unverifiable", str(found.gaps[0]))
    if mismatch is None:
        return GateRow(run.id, "identical")
    row = GateRow(run.id, "unverifiable", first_difference=str(mismatch))
    if not run.records:
        return replace(row, reason=f"{mismatch}, and the run has no step at which to fork it")
    under_base = _mismatch_under_base(runner, run)
    if mismatch.reason == "files" and under_base != mismatch:
        files = RunDifference(
            "files", "", mismatch.path or "", mismatch.expected, mismatch.got, True
        )
        return replace(row, result="changed", differences=(files,), is_certain=True)
    control_at = _position(run, under_base) if under_base else None
    return replace(row, result=PENDING, at=_position(run, mismatch), control_at=control_at)


def withheld_end(run: Recording) -> str | None:
    """Returns the name of the effect at which an accepted run ends, if that was withheld."""
    return next((step.name for step in run.records if step.status == "withheld"), None)


def _mismatch_under_base(runner: ExperimentRunner, run: Recording) -> Mismatch | None:
    assert runner.base
    try:
        return runner.base.replay(run).first_mismatch
    except Outage:
        raise
    except Error:
        # If the run needs a control, that fails in the same way and gives the reason.
        return None


def _position(run: Recording, mismatch: Mismatch) -> int:
    """Returns the step at which to fork. An earlier one would do: equal calls are replayed."""
    if mismatch.reason in ("seed", "reordered"):
        return run.records[0].number
    for step in run.records:
        if step.number == mismatch.step:
            return step.number
    last = run.records[-1]
    return min(step.number for step in (last, *ancestors(run.timeline.steps, last)))


def add_sample(
    runner: ExperimentRunner,
    run: Recording,
    row: GateRow,
    settings: Settings,
    prices: Mapping[str, Price],
) -> GateRow:
    """Forks the run once more under the new code, with a control if one is needed."""
    assert runner.base and row.at
    change = Change(row.at, follows_drift=True)
    if runner.check and row.recorded is None:
        judgement = runner.judge(run.id)
        if judgement.reason:
            return replace(row, result="unverifiable", reason=judgement.reason)
        row = replace(row, recorded=judgement.verdict, spent=row.spent + runner.check_cost(run.id))

    changed = _fork(runner, run, change, row, settings, prices)
    forks = [changed]
    needs_control = changed.arm.is_live and not _certain(changed.arm, row)
    if row.control_at and changed.arm.differences:
        needs_control = True
    control = None
    if needs_control and changed.recording and not changed.arm.reason:
        change = _control_change(run, changed.recording, row)
        forks.append(_fork(runner.base, run, change, row, settings, prices))
        control = forks[-1].arm
        if any(difference.is_certain for difference in control.differences):
            control = replace(control, reason=DIFFERS_UNDER_BASE)
        if run.launch.imported and control.is_improved and changed.arm.check == "fail":
            # The base had fixed what failed in the trace, and the change brings that back.
            differences = (*changed.arm.differences, RunDifference("check", "", "", "pass", "fail"))
            changed = changed._replace(arm=replace(changed.arm, differences=differences))

    if not row.samples and changed.recording:
        if changed.arm.differences:
            row = replace(row, from_original_world=changed.from_original_world)
        if changed.recording.is_complete and not changed.arm.reason:
            before, after = (from_position(each, 0, prices) for each in (run, changed.recording))
            row = replace(row, before=before, after=after)
    for forked in forks:
        made = (forked.recording.id,) if forked.recording else ()
        row = replace(row, forks=row.forks + made, spent=row.spent + forked.spent)
    return _concluded(replace(row, samples=(*row.samples, Sample(changed.arm, control))))


def _control_change(run: Recording, fork: Recording, row: GateRow) -> Change:
    """The control asks the model again for just those replies that the fork could not replay.

    So both are exposed to the same noise.
    """
    assert row.at
    at = min(row.at, row.control_at or row.at)
    replayed = {
        step.request.digest for step in model_calls(fork.records) if not fork.has_performed(step)
    }
    asked = [step for step in model_calls(run.records) if step.request.digest not in replayed]
    only = tuple(step.number for step in asked)
    return Change(at, resample=True, only=only, is_sampled=True, follows_drift=True)


def _fork(
    runner: ExperimentRunner,
    run: Recording,
    change: Change,
    row: GateRow,
    settings: Settings,
    prices: Mapping[str, Price],
) -> _Forked:
    trial = runner.trial(run, change, must_apply=False)
    start = run.records[0].number
    if trial.fork and trial.fork.first_mismatch and change.at > start:
        # Concurrent tasks, or a crash, can take the agent off the recording before the position.
        trial = runner.trial(run, replace(change, at=start), must_apply=False)
    fork, spent = runner.fork_and_cost(trial, prices)
    if not (fork and trial.fork):
        return _Forked(_redacted(Arm(reason=trial.reason)), fork, spent)
    arm = _compared(runner, trial, run, fork, row.recorded, settings)
    spent += runner.check_cost(fork.id)
    return _Forked(_redacted(arm), fork, spent, len(trial.fork.from_original_world))


def _redacted(arm: Arm) -> Arm:
    """The reason may quote an error or a check's output, which no journal has redacted."""
    return replace(arm, reason=redactor_for().redact_text(arm.reason)) if arm.reason else arm


def _compared(
    runner: ExperimentRunner,
    trial: Trial,
    run: Recording,
    fork: Recording,
    recorded: str | None,
    settings: Settings,
) -> Arm:
    assert trial.fork
    is_live = first_live_model_call(fork) is not None
    arm = Arm(fork.id, is_live=is_live, is_withheld=bool(trial.fork.withheld))
    if trial.fork.conversation:
        arm = replace(arm, left_trace=trial.fork.conversation.reason)
    differences = compare_effects(run, fork, settings)
    if trial.reason:
        # What the agent asked for before things went wrong is still evidence.
        asked = tuple(each for each in differences if each.is_certain and each.kind != "missing")
        if asked and recorded != "fail":
            return replace(arm, differences=asked)
        return replace(arm, reason=trial.reason)

    if trial.fork.status == "failed" and run.closing and run.closing.status == "ok":
        if trial.fork.gaps and not is_live and _lacks_credentials(trial):
            return replace(arm, reason=str(trial.fork.gaps[-1]))
        ending = formatting.outcome(fork.outcome)
        differences.insert(0, RunDifference("crash", after=ending, is_certain=not is_live))
    if recorded and runner.is_conclusive(trial, recorded):
        is_improved = (recorded, trial.verdict) == ("fail", "pass")
        arm = replace(arm, check=trial.verdict, is_improved=is_improved)
        if (recorded, trial.verdict) == ("pass", "fail"):
            # A judge is a live model too.
            is_certain = not (is_live or runner.check_cost(run.id, fork.id).model_calls)
            differences.append(RunDifference("check", "", "", "pass", "fail", is_certain))
    if arm.is_withheld and not (differences or arm.is_improved or ends_alike(run, fork)):
        return replace(arm, reason=_why_withheld(trial))
    return replace(arm, differences=tuple(differences))


def _lacks_credentials(trial: Trial) -> bool:
    assert trial.fork
    return any("gets no placeholder" in gap.reason for gap in trial.fork.gaps)


def _why_withheld(trial: Trial) -> str:
    assert trial.fork
    call = trial.fork.withheld[0]
    reason = f"the fork stopped at {call['name']}, which the recording cannot answer"
    if call["setting"]:
        reason += f". If it only reads, put this line {call['setting_place']}: {call['setting']}"
    return reason


def _certain(arm: Arm, row: GateRow) -> list[RunDifference]:
    """Returns the differences that count against the change whatever a model would answer."""
    may_yet_pass = row.recorded == "fail" and arm.is_live
    if arm.is_improved or may_yet_pass:
        return []
    return [difference for difference in arm.differences if difference.is_certain]


def _concluded(row: GateRow) -> GateRow:
    """Gives the row the result that most of its samples show."""
    row = replace(row, result="unverifiable", reason=None, differences=(), is_improved=False)
    judged = []
    for sample in row.samples:
        arm, control = sample.changed, sample.control
        inherited = control.differences if control else ()
        own = tuple(each for each in _certain(arm, row) if each not in inherited)
        if own:
            return replace(row, result="changed", differences=arm.differences, is_certain=True)
        reason = arm.reason
        if control and arm.severity > 0:
            reason = control.reason
        if reason is None:
            judged.append(arm)
        elif arm.reason or reason == DIFFERS_UNDER_BASE:
            row = replace(row, reason=reason)
        else:
            reason = f"it differs from the recording, but has no control: {reason}"
            row = replace(row, reason=reason, differences=arm.differences)
    if not judged:
        return row
    row = replace(row, reason=None, differences=())
    differing = [arm for arm in judged if arm.severity]
    if 2 * len(differing) <= len(judged):
        return replace(row, result="equivalent")
    improved = [arm for arm in differing if arm.is_improved]
    is_improved = 2 * len(improved) > len(differing)
    typical = next(arm for arm in differing if arm.is_improved == is_improved)
    return replace(row, result="changed", differences=typical.differences, is_improved=is_improved)
