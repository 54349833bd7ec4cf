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
from runback.capture.guard.scopes import is_outside_live_step, is_watched
from runback.core.replay.modes.fork import ForkMode
from runback.runtime.base import patching
from runback.runtime.state.run import Session
from runback.runtime.state.task import current_scope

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
    patching.on_finish.append(_note_levels)
    files.install()
    network.install()
    processes.install()
    listen(dict.fromkeys(processes.STARTS, processes.require_fence))
    unlabelled.install()


def _note_levels(session: Session) -> None:
    """A fork's report is not stored, so its run keeps the levels for the viewer."""
    if isinstance(session.mode, ForkMode):
        session.note(
            "guards", [session.mode.diagnostics.guard, session.mode.diagnostics.file_guard]
        )


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in _listeners and (scope := current_scope()):
        for listener in _listeners[event]:
            listener(scope, *args)
    if event not in _HANDLERS:
        return
    scope = current_scope()
    if scope is None:
        return
    if event in files.HANDLERS:
        unlabelled.note_write(scope, event, args)
    if scope.session.files and files.tell_workspace(scope, event, args):
        return
    handler = _HANDLERS[event]
    is_due = is_outside_live_step if event in files.HANDLERS else is_watched
    if handler and is_due(scope):
        handler(scope, *args)
