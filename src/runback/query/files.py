"""Reads what a run did to the files of its workspace, as JSON data."""

from __future__ import annotations

import os
from typing import Any

import msgspec

from runback.core.log.checkpoints import snapshot_id
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.store import Store
from runback.store.objects import Objects


class WorkspaceFiles:
    def __init__(self, recording: Recording, store: Store) -> None:
        self._recording = recording
        self._objects = Objects(store, keeps=False)
        self._read: dict[int, list[str]] = {}
        code = recording.files("code")
        for verb, path, step in recording.noted("files"):
            if verb == "read" and (step or path not in code):
                self._read.setdefault(step, []).append(path)

    def of_run(self) -> dict[str, Any] | None:
        """Describes the whole run. Its `read` lists only the files read outside any step."""
        if (start := self._recording.workspace) is None:
            return None
        snapshots = self._recording.timeline.snapshots
        ends = [snapshot.digest for snapshot in snapshots if snapshot.purpose == "end"]
        return {
            "root": os.fsdecode(start.root),
            "commit": start.commit,
            "start": snapshot_id(start.digest),
            "end": snapshot_id(ends[-1]) if ends else None,
            "saved": [snapshot_id(each.digest) for each in snapshots if each.purpose == "saved"],
            "changed": self._changes(start.digest, ends[-1]) if ends else None,
            "read": self._read.get(0, []),
        }

    def of_step(self, step: StepRecord) -> dict[str, Any] | None:
        if step.files is None or self._recording.workspace is None:
            return None
        return {
            "before": snapshot_id(step.files[0]),
            "after": snapshot_id(step.files[1]) if step.ended else None,
            "changed": self._changes(*step.files) if step.ended else None,
            "read": self._read.get(step.number, []),
        }

    def _changes(self, old: bytes, new: bytes) -> Any:
        from runback.workspace import changes

        return msgspec.to_builtins(changes(self._objects, old, new))
