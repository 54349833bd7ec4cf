"""Notes which of a change's functions a rerun executes, and which edited tools it only replays."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Collection
from types import FrameType

from runback.core.replay.decision import Source
from runback.runtime.state.extension_points import StepObserver
from runback.runtime.state.run import RunContext
from runback.runtime.state.step import StepState


class ReachedCodeObserver(StepObserver):
    def __init__(self, run: RunContext, functions: Collection[str]) -> None:
        """Each of `functions` is a file's name without its folder, a colon and a qualified name."""
        self._diagnostics = run.mode.diagnostics
        self._awaited = set(functions)
        self._names = {function.partition(":")[2] for function in functions}
        if functions and sys.getprofile() is None:
            sys.setprofile(self._note_call)
            threading.setprofile(self._note_call)

    def _note_call(self, frame: FrameType, event: str, _: object) -> None:
        code = frame.f_code
        if event == "call" and code.co_qualname in self._names:
            function = f"{os.path.basename(code.co_filename)}:{code.co_qualname}"
            if function in self._awaited:
                self._awaited.discard(function)
                self._diagnostics.reached.append(function)
        if not self._awaited:
            sys.setprofile(None)

    def after_decision(self, step: StepState) -> None:
        recorded, source = step.decision.recorded, step.request.source
        if step.decision.source is not Source.RECORDED or not (recorded and source):
            return
        is_edited = recorded.facts.get("source", source) != source
        if is_edited and recorded.name not in self._diagnostics.edited_tools:
            self._diagnostics.edited_tools.append(recorded.name)

    def on_run_end(self) -> None:
        # The profile function then removes itself from each thread at its next call.
        self._awaited.clear()
        if threading.getprofile() == self._note_call:
            threading.setprofile(None)
