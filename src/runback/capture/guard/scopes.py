"""What the parts of the guard ask about the code that is running, and how they report it."""

from __future__ import annotations

from runback.core.findings import Gap
from runback.runtime import callers
from runback.runtime.crossing import Crossing
from runback.runtime.scope import Scope

# These start a process, or write a file, only to find something out or to keep a scratch copy.
_HARMLESS = ("importlib.", "platform", "ctypes.util", "uuid", "tempfile", "langsmith.", "_pytest.")


def enclosing_step(scope: Scope) -> Crossing | None:
    """The innermost step that is still running, leaving out sub-agents."""
    step = scope.step
    while step and (step.call.kind == "agent" or step.is_over):
        step = step.parent
    return step


def is_outside_live_step(scope: Scope) -> bool:
    """Whether no live step answers for what is done here."""
    session = scope.session
    return session.mode.is_frozen or session.is_closed or enclosing_step(scope) is None


def is_harmless_caller() -> bool:
    """Whether a library on the list above, and not the user's code, is the caller."""
    for frame in callers.frames():
        if callers.is_users(frame.f_code.co_filename):
            return False
        if f"{frame.f_globals.get('__name__')}.".startswith(_HARMLESS):
            return True
    return False


def note_or_refuse(scope: Scope, kind: str, what: str) -> None:
    """Notes a connection or process outside any step, or refuses it where effects are barred."""
    session = scope.session
    if session.mode.allows_effects:
        session.note_gap(Gap(None, callers.location(), f"{what} outside any step", kind))
    else:
        session.refuse(Gap(None, callers.location(), f"{what} outside any step was refused", kind))
