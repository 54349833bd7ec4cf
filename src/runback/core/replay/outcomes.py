"""Where a run stands after its process has exited, and what the user can do next."""

from __future__ import annotations

import shlex
from typing import Any

import msgspec

from runback.core.compare.volatile import line_to_add
from runback.core.errors import Diverged, Error, NeedsConsent, Waiting
from runback.core.log.diagnostics import RunDiagnostics, Wait
from runback.core.log.leftovers import commands_for, leftovers
from runback.core.log.recording import Recording
from runback.core.mismatch import Mismatch
from runback.core.policy import approvals
from runback.core.replay.matcher import HASH
from runback.core.replay.resume_plan import effects_among, resume_plan_of

FAILED_AGAIN = (
    "The run failed on recorded results, and nothing was tried again. To retry, roll it back first."
)


def is_finished(recording: Recording) -> bool:
    closing = recording.closing
    return closing is not None and closing.status == "ok" and recording.timeline.rollback is None


def id_taken(run: str, detail: str) -> Error:
    return Error(
        f"There is already a run with the id {run}, {detail}.",
        f"Choose another id, or look at that run with: runback show {shlex.quote(run)}",
    )


def require_code(recording: Recording, done: str) -> None:
    """Raises an error unless the run's code is here. `done` is a word such as "resumed"."""
    recording.require_content()
    if recording.is_foreign and not recording.launch.imported:
        raise Error(
            f"Run {recording.id} is a copy that came in a bundle, so it cannot be {done} here.",
            "Do that in the store that recorded it. A copy can be replayed and forked.",
        )
    if recording.launch.imported:
        raise Error(
            f"Run {recording.id} comes from an imported trace, which has no code, tools or undo "
            f"functions, so it cannot be {done}.",
            f"To try another way from a step: runback fork {shlex.quote(recording.id)} --at STEP",
        )


def require_resumable(recording: Recording) -> None:
    require_code(recording, "resumed")
    if branch := recording.opening.branch:
        raise Error(
            f"Run {recording.id} is a fork, and a fork is not resumed.",
            f"Fork {branch.run} again, with `allow_effects=True` if its effects should be real.",
        )
    if recording.timeline.is_rolling_back:
        raise Error(
            f"A rollback of run {recording.id} was interrupted.",
            f"Finish it with: runback rollback {shlex.quote(recording.id)}",
        )


def require_no_cleanup(recording: Recording) -> None:
    """Asks for consent if the agent made effects while exiting, which may have undone its work."""
    effects = effects_among(recording, resume_plan_of(recording).cleanup)
    if effects:
        raise NeedsConsent(
            f"On its way out, run {recording.id} took step {effects[0].number} "
            f"({effects[0].name}). A resumed agent assumes that its earlier steps were not undone.",
            "If that is so, resume with `yes=True`. Otherwise roll the run back.",
        )


def waits_of(recording: Recording) -> list[Wait]:
    """Returns the waits that no person has dealt with yet."""
    if recording.timeline.rollback or recording.pruning or recording.is_foreign:
        return []
    steps = recording.timeline.steps
    to_settle = [wait for wait in last_waits(recording) if wait.needs == "settle"]
    return [
        *(wait for wait in to_settle if "settled" not in steps[wait.step].facts),
        *map(approvals.wait_for, filter(approvals.is_open, recording.records)),
    ]


def last_waits(recording: Recording) -> list[Wait]:
    """Returns what the run was waiting for when its process exited."""
    return msgspec.convert(recording.outcome.get("waits", ()), list[Wait])


def next_commands(recording: Recording, status: str) -> list[str]:
    """Returns the commands that would move the run on."""
    run = shlex.quote(recording.id)
    is_over = status in ("ok", "asked", "running") or recording.pruning or recording.is_foreign
    if is_over or recording.opening.branch or recording.launch.imported:
        return []
    if recording.timeline.is_rolling_back:
        return [f"runback rollback {run}"]
    if waits := waits_of(recording):
        return [command for wait in waits for command in wait.commands(recording.id)]
    left = leftovers(recording) if recording.timeline.rollback else []
    if left:
        commands = (command for wait in left for command in commands_for(recording, wait))
        return list(dict.fromkeys(commands))
    if status in ("failed", "stopped", "interrupted"):
        return [f"runback resume {run}", f"runback rollback {run}"]
    return [f"runback resume {run}"]


def uncaught_denial(recording: Recording) -> str | None:
    """If the run failed because the agent did not catch `Denied`, says so and gives the cure."""
    error = recording.outcome.get("error")
    name = error.get("class") if isinstance(error, dict) else error
    is_denial = str(name).startswith("runback") and str(name).endswith(":Denied")
    denied = [step for step in recording.records if step.status == "denied"]
    if not (is_denial and denied) or recording.timeline.rollback:
        return None
    step = denied[-1]
    verb = "rejected" if approvals.decision_of(step) == "rejected" else "denied"
    return (
        f"Step {step.number} ({step.name}) was {verb}, and the agent did not catch "
        "runback.Denied. Catch that exception in the agent, and then resume."
    )


def note_exit(diagnostics: RunDiagnostics, outcome: dict[str, Any]) -> None:
    """A script that calls `sys.exit` leaves no error to catch, only its status."""
    code = outcome.get("exit_code")
    if code and diagnostics.agent_error is None:
        diagnostics.agent_error = f"it exited with status {code}"


def failed_early(run: str, done: str, missing: Mismatch, error: str) -> Error:
    """Returns the error for an agent that failed before it had repeated its recorded steps."""
    return Error(
        f"Run {run} cannot be {done}: the agent failed before step {missing.step} "
        f"({missing.name}): {error}",
        "Nothing was changed. Fix that, for instance by setting an environment variable that the "
        "agent needs, and run the command again.",
    )


def error_for(run: str, diagnostics: RunDiagnostics) -> Error | None:
    """Returns the error that tells the caller why a live run did not finish, if it did not."""
    mismatch = diagnostics.mismatch
    if diagnostics.failure:
        return Error(*diagnostics.failure)
    if diagnostics.is_held:
        return _waiting_error(run, diagnostics.waits)
    if mismatch and mismatch.reason == "missing" and diagnostics.agent_error:
        return failed_early(run, "resumed", mismatch, diagnostics.agent_error)
    if mismatch:
        message = f"Run {run} cannot be resumed: {mismatch}."
        hint = f"{_advice_for(mismatch)}\nOr: {_rollback_hint(run, mismatch.step)}"
        return Diverged(message, hint, mismatch)
    if diagnostics.stopped:
        step = diagnostics.gaps[-1].step if diagnostics.gaps else None
        message = f"Run {run} cannot be resumed: {diagnostics.stopped}."
        return Diverged(message, _rollback_hint(run, step))
    return None


def _waiting_error(run: str, waits: list[Wait]) -> Waiting:
    if not waits:
        hint = f"Continue with: runback resume {shlex.quote(run)}"
        return Waiting(f"Run {run} was paused.", hint, run)
    commands = " or ".join(command for wait in waits for command in wait.commands(run))
    return Waiting(f"Run {run} waits for a person: {waits[0]}.", f"Continue with: {commands}", run)


def _rollback_hint(run: str, step: int | None) -> str:
    return f"Roll back to before that step: runback rollback {shlex.quote(run)} --to {step or 0}"


def _advice_for(mismatch: Mismatch) -> str:
    is_other_object = mismatch.reason == "changed" and str(mismatch.got).startswith(HASH)
    if is_other_object and mismatch.name and mismatch.path:
        return (
            f"The recorded call was made with another {mismatch.path}. If that differs on every "
            f"run, add this to runback.toml:\n{line_to_add(mismatch.name, mismatch.path)}"
        )
    advice = "Put the code back as it was, or start later with `from_checkpoint=True`"
    if mismatch.reason == "reordered":
        advice += " (a loop over a set needs a fixed PYTHONHASHSEED)"
    return f"{advice}."
