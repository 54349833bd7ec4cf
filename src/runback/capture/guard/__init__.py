"""Watches what the agent does outside any step, below every HTTP library.

A recording notes such an access as a gap. A replay refuses connections and processes, and so does a
fork outside its live steps. One audit hook passes each event to the module for its kind: `network`,
`processes` or `files`. `reruns` sends a rerun's writes to a private copy.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from runback.capture.guard import files, network, processes, unlabelled
from runback.capture.guard.step_context import is_outside_live_step, is_watched
from runback.core.replay.modes.fork import ForkMode
from runback.runtime.extensions.workspace.observer import workspace_of
from runback.runtime.state.run import RunContext
from runback.runtime.state.task import current_task

_HANDLERS: dict[str, Callable[..., None] | None] = {
    **files.HANDLERS,
    **network.HANDLERS,
    **processes.HANDLERS,
    **unlabelled.HANDLERS,
}
_listeners: dict[str, tuple[Callable[..., None], ...]] = {}


def listen(listeners: dict[str, Callable[..., None]]) -> None:
    """Calls each function at its audit event, inside steps too, with the task and the arguments.

    All listeners share one audit hook, because each hook slows every audited call.
    """
    for event, listener in listeners.items():
        if listener not in _listeners.get(event, ()):
            _listeners[event] = (*_listeners.get(event, ()), listener)


def install() -> None:
    sys.addaudithook(_audit)
    network.install()
    processes.install()
    listen(dict.fromkeys(processes.STARTS, processes.require_fence))
    unlabelled.install()


def report(run: RunContext) -> None:
    """Notes, at the end of a run, what the guard could and could not watch."""
    _note_levels(run)
    network.note_native_clients(run)


def _note_levels(run: RunContext) -> None:
    """Stores a fork's guard levels in its run for the viewer, since its report is not stored."""
    if isinstance(run.mode, ForkMode):
        run.recorder.note("guards", [run.mode.diagnostics.guard, run.mode.diagnostics.file_guard])


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in _listeners and (task := current_task()):
        for listener in _listeners[event]:
            listener(task, *args)
    if event not in _HANDLERS:
        return
    task = current_task()
    if task is None:
        return
    if event in files.HANDLERS:
        unlabelled.note_write(task, event, args)
    if workspace_of(task.run) and files.tell_workspace(task, event, args):
        return
    handler = _HANDLERS[event]
    is_due = is_outside_live_step if event in files.HANDLERS else is_watched
    if handler and is_due(task):
        handler(task, *args)
