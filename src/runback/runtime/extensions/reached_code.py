"""Notes which of a change's functions and files a rerun uses, and which tools it only replays."""

from __future__ import annotations

import functools
import os
import sys
import threading
from types import FrameType

from runback.core.replay.decision import Source
from runback.runtime.base.specs import RerunSpec
from runback.runtime.state.extension_points import StepObserver
from runback.runtime.state.run import RunContext, RunLocal
from runback.runtime.state.step import StepState
from runback.runtime.state.task import current_task


class ReachedCodeObserver(StepObserver):
    def __init__(self, run: RunContext, spec: RerunSpec) -> None:
        functions = spec.watched or ()
        self._diagnostics = run.mode.diagnostics
        self._awaited = set(functions)
        self._names = {function.partition(":")[2] for function in functions}
        if functions and sys.getprofile() is None:
            sys.setprofile(self._note_call)
            threading.setprofile(self._note_call)
        self._unopened = {_as_opened(file, spec): file for file in spec.data_files}
        if self._unopened:
            _observers[run] = self
            _watch_openings()

    def note_opening(self, path: str) -> None:
        if self._unopened:
            file = self._unopened.pop(os.path.realpath(path), None)
            if file:
                self._diagnostics.reached.append(file)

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


_observers: RunLocal[ReachedCodeObserver] = RunLocal()


def _as_opened(file: str, spec: RerunSpec) -> str:
    for mapping in (spec.worker_paths, spec.path_mapping):
        if mapping:
            file = mapping.moved(file)
    return os.path.realpath(file)


@functools.cache
def _watch_openings() -> None:
    """An audit hook cannot be removed, so all the reruns in a process share one."""
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[object, ...]) -> None:
    if event != "open" or not isinstance(arguments[0], str | bytes | os.PathLike):
        return
    task = current_task()
    observer = _observers.get(task.run) if task else None
    if observer:
        observer.note_opening(os.fsdecode(arguments[0]))
