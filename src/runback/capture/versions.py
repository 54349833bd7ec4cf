"""Keeps a rerun of an older recording from taking steps that the recording does not have.

A new release may record a call that was no step before, or give a step another kind, name or
input. Such a change raises `CAPTURE_VERSION`, and applies only to runs that have the new version.
"""

from __future__ import annotations

from runback.core.log.recording import CAPTURE_VERSION
from runback.runtime.base.context import unrecorded
from runback.runtime.state.run import RunContext, RunLocal
from runback.runtime.state.task import current_task

_versions: RunLocal[int] = RunLocal()


def has_capture_version(version: int, run: RunContext | None = None) -> bool:
    """Whether the run records the calls that were added in this `Launch.capture_version`.

    A replay, fork or resume has the version of its recording. `run` defaults to the current run.
    """
    if run is None:
        task = current_task()
        run = task.run if task else None
    if run is None or run.replayer is None:
        return version <= CAPTURE_VERSION
    if run not in _versions:
        with run.control.lock, unrecorded():
            _versions[run] = run.replayer.recording.launch.capture_version
    return version <= _versions[run]
