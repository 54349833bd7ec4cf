"""Where a run stands once its process has left, and what moves it on."""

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
from runback.core.replay.resume_plan import acts, resume_plan_of


def is_finished(recording: Recording) -> bool:
    closing = recording.closing
    return closing is not None and closing.status == "ok" and recording.timeline.rollback is None


def id_taken(run: str, detail: str) -> Error:
    return Error(
        f"There is already a run with the id {run}, {detail}.",
        f"Choose another id, or look at that run with: runback show {shlex.quote(run)}",
    )


def require_code(recording: Recording, done: str) -> None:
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
            f"Fork {branch.run} again, with --allow-effects if it is to act.",
        )
    if recording.timeline.is_rolling_back:
        raise Error(
            f"A rollback of run {recording.id} was cut short.",
            f"Finish it with: runback rollback {shlex.quote(recording.id)}",
        )


def require_no_cleanup(recording: Recording) -> None:
    """What an agent does on its way out may be to take its earlier work back."""
    if effects := acts(recording, resume_plan_of(recording).cleanup):
        raise NeedsConsent(
            f"On its way out, run {recording.id} took step {effects[0].number} "
            f"({effects[0].name}). A resumed agent goes on as if its earlier steps still stand.",
            "If they do, run `runback resume` with --yes. Otherwise roll the run back.",
        )


def waits_of(recording: Recording) -> list[Wait]:
    """Those that no person has answered yet."""
    if recording.timeline.rollback or recording.pruning or recording.is_foreign:
        return []
    steps = recording.timeline.steps
    unresolved_effects = [wait for wait in last_waits(recording) if wait.needs == "settle"]
    return [
        *(wait for wait in unresolved_effects if "settled" not in steps[wait.step].facts),
        *map(approvals.wait_for, filter(approvals.is_open, recording.records)),
    ]


def last_waits(recording: Recording) -> list[Wait]:
    """What the run was waiting for when its process left."""
    return msgspec.convert(recording.outcome.get("waits", ()), list[Wait])


def next_commands(recording: Recording, status: str) -> list[str]:
    run = shlex.quote(recording.id)
    is_over = status in ("ok", "running") or recording.pruning or recording.is_foreign
    if is_over or recording.opening.branch or recording.launch.imported:
        return []
    if recording.timeline.is_rolling_back:
        return [f"runback rollback {run}"]
    if waits := waits_of(recording):
        return [command for wait in waits for command in wait.commands(recording.id)]
    if recording.timeline.rollback and (left := leftovers(recording)):
        commands = (command for wait in left for command in commands_for(recording, wait))
        return list(dict.fromkeys(commands))
    may_go_back = status in ("failed", "stopped", "interrupted")
    return [f"runback resume {run}", *[f"runback rollback {run}"] * may_go_back]


def note_exit(diagnostics: RunDiagnostics, outcome: dict[str, Any]) -> None:
    """A script that calls `sys.exit` leaves no error to catch, only its status."""
    code = outcome.get("exit_code")
    if code and diagnostics.agent_error is None:
        diagnostics.agent_error = f"it exited with status {code}"


def failed_early(run: str, done: str, missing: Mismatch, error: str) -> Error:
    """For an agent that ended on an error of its own before it had got through its history."""
    return Error(
        f"Run {run} cannot be {done}: the agent failed before step {missing.step} "
        f"({missing.name}): {error}",
        "Nothing was changed. Fix that, for instance by setting an environment variable that the "
        "agent needs, and run the command again.",
    )


def _line_for_other_object(found: Mismatch) -> str | None:
    if found.reason == "changed" and found.name and found.path and str(found.got).startswith(HASH):
        return line_to_add(found.name, found.path)
    return None


def error_for(run: str, diagnostics: RunDiagnostics) -> Error | None:
    """Why a live run did not get to its end, for the code that started it."""
    name = shlex.quote(run)
    if diagnostics.failure:
        return Error(*diagnostics.failure)
    if diagnostics.is_held:
        commands = [command for wait in diagnostics.waits for command in wait.commands(run)]
        why = f"waits for a person: {diagnostics.waits[0]}" if diagnostics.waits else "was paused"
        hint = " or ".join(commands) or f"runback resume {name}"
        return Waiting(f"Run {run} {why}.", f"Go on with: {hint}", run)
    if (
        diagnostics.agent_error
        and diagnostics.mismatch
        and diagnostics.mismatch.reason == "missing"
    ):
        return failed_early(run, "resumed", diagnostics.mismatch, diagnostics.agent_error)
    if why_not := diagnostics.mismatch or diagnostics.stopped:
        found = diagnostics.mismatch or next(reversed(diagnostics.gaps), None)
        hint = (
            f"Go back to before it with: runback rollback {name} --to {(found and found.step) or 0}"
        )
        if diagnostics.mismatch and (line := _line_for_other_object(diagnostics.mismatch)):
            hint = (
                f"The recorded call was made with another {diagnostics.mismatch.path}. If that "
                f"differs on every run, add this to runback.toml:\n{line}\nOr: {hint}"
            )
        elif diagnostics.mismatch:
            code = "Put the code back as it was, or start later with --from-checkpoint"
            order = " (a loop over a set needs a fixed PYTHONHASHSEED)"
            hint = f"{code}{order * (diagnostics.mismatch.reason == 'reordered')}.\nOr: {hint}"
        return Diverged(f"Run {run} cannot be resumed: {why_not}.", hint, diagnostics.mismatch)
    return None
