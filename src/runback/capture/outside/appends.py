"""Follows the files that are held open or appended to, whose single writes are too many to note.

A recording flushes such a file around each step, and notes its size. Whatever the file holds beyond
the last noted size was written after the last step. A resume that has caught up compares the
agent's writes with those bytes, and passes on only what is not among them.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from runback.capture.outside import open_files
from runback.capture.outside.kept_files import KeptFiles
from runback.capture.outside.tracker import AccessTracker, Role
from runback.core.log.accesses import FILE_WRITES, Access
from runback.runtime.extensions.resume.repeated_work import is_log_or_cache
from runback.runtime.state.step import StepState
from runback.runtime.state.task import TaskContext

if TYPE_CHECKING:
    from runback.capture.guard.overlay import Overlay

_MAX_COMPARED = 16_000_000
_TIMES = re.compile(rb"\d{4}-\d\d-\d\d|\d\d:\d\d:\d\d([.,]\d+)?|\b1\d{9}\.\d+")


class Appends:
    def __init__(self, tracker: AccessTracker, overlay: Overlay | None) -> None:
        self._tracker = tracker
        self._overlay = overlay
        inherited = open_files.find() if tracker.takes_notes else []
        self.opened: dict[str, StepState | None] = {
            file.path: None for file in inherited if not is_log_or_cache(file.path)
        }
        """The files that may be open, each with the step that opened it. At first these are the
        ones that were opened before the run."""
        self._kept = KeptFiles(tracker)
        self.held: dict[str, Iterable[Any]] = {}
        """The files that were open at a step, with their buffers."""
        self._sizes: dict[str, int] = {}
        self._replaced: dict[str, Access] = {}
        """For each file, the last note of a change that was no append."""
        self._written: dict[str, bytes] = {}
        """What the run has added to each file since that change, and since its last step."""
        self.emptied: list[str] = []
        """Files that the program has opened with "w" again, before the resume began."""
        if tracker.role is Role.RESUME:
            self._find_written({file.path for file in inherited if not file.is_appending})

    def _find_written(self, overwritten: set[str]) -> None:
        for path, start in self._starts().items():
            self._written[path] = b""
            with suppress(OSError), open(path, "rb") as file:
                if path in overwritten and os.fstat(file.fileno()).st_size < start:
                    self.emptied.append(path)
                file.seek(start)
                self._written[path] = file.read(_MAX_COMPARED)

    def _starts(self) -> dict[str, int]:
        """Returns, for each file that may grow, its size before the writes that no step
        followed."""
        earlier = self._tracker.earlier
        assert earlier
        starts: dict[str, int] = {}
        settled: set[str] = set()
        for access in earlier.of(*FILE_WRITES, "size before", "size after"):
            path = access.path
            is_trailing = earlier.is_trailing(access)
            if access.verb in ("append", "size after", "size before"):
                # The size before a step that the history lacks has those writes in it.
                if path not in settled and not (access.verb == "size before" and is_trailing):
                    starts[path] = max(access.size, 0)
                if access.verb == "append" and is_trailing:
                    settled.add(path)
                continue
            for changed in (path, access.value):
                if not changed:
                    continue
                self._replaced[changed] = access
                starts.pop(changed, None)
                settled.discard(changed)
            if access.verb == "write" and not is_trailing:
                starts[path] = 0
        return starts

    def open(self, path: str, step: StepState | None = None) -> None:
        """Notes that the agent opens a file for writing, and may still hold it at its next step."""
        self.opened[path] = step
        open_files.forget(path)

    def note_sizes(self, task: TaskContext, verb: str, ending: StepState | None = None) -> bool:
        """Flushes the files that are held open. Returns whether it has noted the size of one."""
        if self._tracker.is_behind(task):
            return False
        opened = self.opened
        self.opened = {}
        for file in open_files.find() if opened else ():
            path = self._overlay.original_of(file.path) if self._overlay else file.path
            if path in opened:
                # Logs flush themselves, and so do the files that write to a private copy.
                is_buffered = path == file.path and not is_log_or_cache(path)
                self.held[path] = open_files.buffers_of(file) if is_buffered else ()
                if not is_log_or_cache(path):
                    self._kept.add(task, path, file, opened[path])
        has_noted = self._kept.look(task, ending)
        for path, buffers in self.held.copy().items():
            for buffer in list(buffers):
                with suppress(OSError, ValueError, RuntimeError):
                    buffer.flush()
            size = _real_size(path)
            if size != self._sizes.get(path):
                self._sizes[path] = size
                self._tracker.note(task, verb, path, size=size)
                has_noted = True
        return has_noted

    def remainder(self, task: TaskContext, path: str, data: bytes) -> bytes:
        """Returns the part of a write, after the last recorded step, that has yet to be made."""
        earlier = self._tracker.earlier
        claims = self._tracker.claims
        assert earlier and claims
        if claims.is_live(task.label):
            return data
        replacing = self._replaced.get(path)
        if replacing and claims.is_awaited(replacing):
            return b""
        if path not in self._written:
            return b"" if replacing and earlier.is_trailing(replacing) else data
        data, self._written[path] = _subtract(data, self._written[path])
        return data


def _real_size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0


def _subtract(data: bytes, written: bytes) -> tuple[bytes, bytes]:
    """Removes what `data` and `written` have in common, and returns the rest of each.

    Lines are compared without their timestamps. They need not be adjacent, since other programs may
    write to the file too.
    """
    if written.startswith(data):
        return b"", written[len(data) :]
    if data.startswith(written):
        return data[len(written) :], b""
    lines = written.splitlines(keepends=True)
    timeless = [_TIMES.sub(b"", line) for line in lines]
    left = []
    for line in data.splitlines(keepends=True):
        wanted = _TIMES.sub(b"", line)
        if wanted in timeless:
            index = timeless.index(wanted)
            del lines[index], timeless[index]
        elif not line.endswith(b"\n") and wanted + b"\n" in timeless:
            # `print` writes the end of the line by itself.
            index = timeless.index(wanted + b"\n")
            del lines[index], timeless[index]
            lines.insert(0, b"\n")
            timeless.insert(0, b"\n")
        else:
            left.append(line)
    return b"".join(left), b"".join(lines)
