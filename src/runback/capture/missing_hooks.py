"""Handles a library that lacks something which its adapter has to hook.

The library's calls are then not steps, so no rule applies to them and no rerun can replay them. A
plain recording continues with a gap. A run with rules to enforce, a resume and a rollback stop.
"""

from __future__ import annotations

from runback.core.errors import Error
from runback.runtime.state.process_runs import report_unrecordable
from runback.runtime.state.run import RunContext
from runback.runtime.state.task import current_task

_CANNOT_BE_RECORDED = "cannot be recorded"
"""A resume recognises a stored gap by these words, so they must not change."""

_SUPPORTED = {
    "langchain_core": "langchain-core 1.2 to 1.9",
    "langgraph": "LangGraph 1.0.5 to 1.3",
    "agents": "openai-agents 0.6.4 to 0.30",
    "pydantic_ai": "pydantic-ai 1.39 to 2.85",
}
"""For each package, the oldest and the newest version that are tested."""

_reasons: list[str] = []


def report_missing_hook(library: str, problem: Exception) -> None:
    reason = f"this version of {library} {_CANNOT_BE_RECORDED} ({problem!r})"
    if supported := _SUPPORTED.get(library.partition(".")[0]):
        reason += f", and the versions that work are {supported}"
    _reasons.append(reason)
    report_unrecordable(reason)
    task = current_task()
    if task is None:
        return
    if error := _refusal(task.run):
        task.run.control.fail(error)


def require_hooks(run: RunContext) -> None:
    """Raises `Error` if a library that was imported before the run lacks a hook that it needs."""
    if error := _refusal(run):
        raise error


def _refusal(run: RunContext) -> Error | None:
    if not run.mode.is_live:
        return None
    for gap in run.replayer.recording.gaps if run.replayer else ():
        if gap.kind == "hook" and _CANNOT_BE_RECORDED in gap.reason:
            return Error(
                f"Run {run.id} cannot continue, because it could repeat calls that are missing "
                f"from its recording: {gap.reason}.",
                "Find out what its tools did, and start a new run with a supported version.",
            )
    if not _reasons:
        return None
    if run.replayer:
        danger = "a finished call could be made again"
    elif any(rule.has_policy for rule in run.settings.tools.values()):
        danger = "a tool could run without the approval or scope that its rule asks for"
    else:
        return None
    return Error(
        f"The run is stopped, because {danger}: {_reasons[0]}.",
        "Install a version of that library which docs/reference/supported.md lists.",
    )
