"""Tells the guard which step the running code is in, and notes or refuses what that code does."""

from __future__ import annotations

from pathlib import Path

from runback.core.log.diagnostics import Gap
from runback.core.replay.modes.resume import ResumeMode
from runback.core.stored_names import SCRIPT_MODULE
from runback.runtime.base import call_sites
from runback.runtime.extensions import sandbox
from runback.runtime.state.step import StepState
from runback.runtime.state.task import TaskContext

# These start a process, or write a file, only to find something out or to keep a scratch copy.
_HARMLESS = ("importlib.", "platform", "ctypes.util", "uuid", "tempfile", "langsmith.", "_pytest.")


def enclosing_step(task: TaskContext) -> StepState | None:
    """Returns the innermost step that is still running, leaving out sub-agents."""
    step = task.step
    while step and (step.call.kind == "agent" or step.is_over):
        step = step.parent
    return step


def is_outside_live_step(task: TaskContext) -> bool:
    """Whether the task is outside every live step, so that what it does is not recorded."""
    run = task.run
    return run.mode.is_frozen or run.control.is_closed or enclosing_step(task) is None


def repeated_step(task: TaskContext) -> StepState | None:
    """Returns the finished step whose function a resume is running again here, if any."""
    step = enclosing_step(task)
    is_repeated = step and step.recorded and not step.is_new and task.run.mode.is_live
    return step if is_repeated else None


def contained_step(task: TaskContext) -> StepState | None:
    """Returns the effect that a fork is running contained here, if any."""
    step = enclosing_step(task)
    return step if step and sandbox.is_contained(step) else None


def unlabelled_tool(task: TaskContext) -> StepState | None:
    step = enclosing_step(task)
    return step if step and step.request.is_unlabelled and step.call.kind == "tool" else None


def is_watched(task: TaskContext) -> bool:
    """Whether the guard checks this task's connections and processes.

    It does outside live steps, in a contained or repeated step, and in an unlabelled tool.
    """
    if is_outside_live_step(task):
        return True
    return bool(contained_step(task) or unlabelled_tool(task) or repeated_step(task))


def is_harmless_caller() -> bool:
    """Whether the caller is one of the `_HARMLESS` libraries, and not the user's code."""
    for frame in call_sites.frames():
        if call_sites.is_users(frame.f_code.co_filename):
            return False
        if f"{frame.f_globals.get('__name__')}.".startswith(_HARMLESS):
            return True
    return False


def note_or_refuse(task: TaskContext, kind: str, what: str) -> None:
    """Notes a connection or process, or refuses it where effects are barred."""
    run = task.run
    step = contained_step(task)
    if step and not run.control.is_closed:
        sandbox.withhold(run, step, _cause(task, kind, what))
    step = repeated_step(task)
    if step and isinstance(run.mode, ResumeMode) and not run.mode.has_consent:
        reason = f"{what} would be repeated (resume with `yes=True` to allow that)"
        run.control.refuse(Gap(step.number, call_sites.location(), reason, kind))
    if not is_outside_live_step(task):
        if step := unlabelled_tool(task):
            step.notes.facts["connects" if kind == "network" else "starts_process"] = True
        return
    place = call_sites.location()
    function = _users_function()
    if run.mode.allows_effects:
        noted = len(run.mode.diagnostics.uncaptured)
        run.recorder.note_gap(Gap(None, place, f"{what} outside any step", kind, function))
        if len(run.mode.diagnostics.uncaptured) > noted and not run.control.is_closed:
            # A resume has to know of it, even if the run is killed before its next step.
            run.recorder.commit()
    else:
        run.control.refuse(Gap(None, place, f"{what} outside any step was refused", kind, function))


def _cause(task: TaskContext, kind: str, what: str) -> str:
    if not what.startswith("starting "):
        return f"makes {what}" if kind == "network" else f"sends {what}"
    place = sandbox.sandbox_of(task.run)
    obstacle = place.obstacle_to_commands() if place else None
    process = what.removeprefix("starting ")
    return f"starts {process}, and {obstacle or 'that cannot be contained'}"


def _users_function() -> str | None:
    """Returns the innermost of the user's functions on the stack that runback.toml can name."""
    for frame in call_sites.frames():
        code = frame.f_code
        if not call_sites.is_users(code.co_filename) or "<" in code.co_qualname:
            continue
        module = frame.f_globals.get("__name__")
        if module in ("__main__", SCRIPT_MODULE):
            spec = frame.f_globals.get("__spec__")
            module = spec.name if spec else Path(code.co_filename).stem
        if isinstance(module, str) and all(part.isidentifier() for part in module.split(".")):
            return f"{module}:{code.co_qualname}"
        return f"__main__:{code.co_qualname}"
    return None
