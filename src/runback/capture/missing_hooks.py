"""What happens when a library lacks something that its adapter has to hook.

The library's calls are then no steps, so no rule can hold them and no rerun can serve them. A plain
recording goes on with a gap. A run with rules to enforce, a resume and a rollback stop.
"""

from __future__ import annotations

from runback.core.errors import Error
from runback.runtime.base import patching
from runback.runtime.state.run import Session, report_blind_spot
from runback.runtime.state.task import current_scope

_CANNOT_BE_RECORDED = "cannot be recorded"

_reasons: list[str] = []


def report_missing_hook(library: str, problem: Exception) -> None:
    reason = f"this version of {library} {_CANNOT_BE_RECORDED} ({problem!r})"
    _reasons.append(reason)
    report_blind_spot(reason)
    scope = current_scope()
    if scope and (error := _refusal(scope.session)):
        scope.session.fail(error)


def _refusal(session: Session) -> Error | None:
    if not session.is_live:
        return None
    gaps = session.turns.mode.recording.gaps if session.turns else ()
    if lost := [g.reason for g in gaps if g.kind == "hook" and _CANNOT_BE_RECORDED in g.reason]:
        return Error(
            f"Run {session.id} cannot go on, since it could repeat calls that it lacks: {lost[0]}.",
            "Find out what its tools did, and start a new run with a supported version.",
        )
    if not _reasons:
        return None
    if session.turns:
        danger = "a finished call could be made again"
    elif any(rule.has_policy for rule in session.settings.tools.values()):
        danger = "a tool could run without the approval or scope that its rule asks for"
    else:
        return None
    return Error(
        f"The run is stopped, because {danger}: {_reasons[0]}.",
        "Install a version of that library which docs/reference/frameworks.md lists.",
    )


def _require_hooks(session: Session) -> None:
    """For a library that was imported before the run began."""
    if error := _refusal(session):
        raise error


patching.on_start.append(_require_hooks)
