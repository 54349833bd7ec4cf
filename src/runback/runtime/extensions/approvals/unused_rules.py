"""Names the approval rules that guarded nothing, when a run ends."""

from __future__ import annotations

import functools
import warnings
from contextlib import suppress

from runback.capture.functions import instrument
from runback.core.policy.rules import UNMATCHED, unmatched_rule
from runback.runtime.base import patching
from runback.runtime.pipeline import begin
from runback.runtime.state.run import Session


@functools.cache
def install() -> None:
    begin.on_step.append(_note_tool)
    patching.on_finish.append(_report)


def _note_tool(step: begin.Crossing) -> None:
    policy = step.session.mode.policy
    if policy.version is not None:
        policy.known_tools.add(step.call.name)


def _report(session: Session) -> None:
    mode = session.mode
    if not session.is_live or mode.policy.version is None or mode.diagnostics.stopped:
        return
    if session.turns:
        mode.policy.known_tools.update(s.name for s in session.turns.mode.recording.records)
    for name, rule in session.settings.tools.items():
        if rule.approval and not mode.policy.knows(name) and rule.function not in instrument.found:
            session.note(UNMATCHED, name)
            # A whole process has no input, and the command that started it prints the note.
            if session.opening.input is not None:
                with suppress(Warning):
                    warnings.warn(f"RUNBACK: {unmatched_rule(name)}", stacklevel=1)
