"""Watches what the agent does outside any step, below every HTTP library.

While recording, that is noted as a gap of the run. In a replay, and in a fork wherever no live step
answers for it, the network and processes are refused. One audit hook hands each event to the module
for its kind: `network`, `processes` or `files`. `reruns` contains a rerun's writes.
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
    """Has each function told of its audit event, inside steps too. It is given the scope and the
    event's arguments. One hook serves all, because each hook slows every audited call."""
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
    """A fork's report is not stored, so its run keeps the levels for the viewer."""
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
