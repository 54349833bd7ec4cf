"""Notes the files that are used outside any step, and sends a resume's repeated writes to a copy.

A write is noted on disk before it is made, with the state of its file at that time. So after a
kill, only a task's last write has an unknown outcome, and the file shows whether it took place.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from runback.capture.outside import contents
from runback.capture.outside.appends import Appends
from runback.capture.outside.tracker import AccessTracker, Role
from runback.core.log.accesses import ABSENT, FILE_WRITES, Access
from runback.runtime.base import call_sites, signals
from runback.runtime.base.context import unrecorded
from runback.runtime.extensions.resume.repeated_work import is_log_or_cache, stamp
from runback.runtime.state.task import TaskContext, main_task

if TYPE_CHECKING:
    from runback.capture.guard.overlay import Overlay

_MAX_APPENDED_COPY = 8_000_000


class FileAccesses:
    """One run's file accesses. The methods use real files, so call them under `unrecorded()`."""

    def __init__(self, tracker: AccessTracker, overlay: Overlay | None) -> None:
        self._tracker = tracker
        self._overlay = overlay
        self._read: dict[str, tuple[str, str]] = {}
        """The stamp and fingerprint of each file at its last noted read."""
        self._has_saved: set[tuple[str, str]] = set()
        self._replaced: set[str] = set()
        """In a replay: the files that the agent has written from their start."""
        self._saved = {(a.path, a.digest): a.value for a in tracker.recorded("saved")}
        self._changed = {a.path for a in tracker.recorded(*FILE_WRITES, "changed")}
        self._removed = {a.path for a in tracker.recorded("remove")}
        self._removed |= {a.value for a in tracker.recorded("rename")}
        self._changed |= self._removed
        self._first: dict[str, Access] = {}
        for access in tracker.recorded("read", *FILE_WRITES):
            self._first.setdefault(access.path, access)
        self._last_changes = {access.path: access for access in tracker.recorded(*FILE_WRITES)}
        if tracker.role is Role.RESUME:
            self._drop_unmade_writes()
        self.appends = Appends(tracker, overlay)
        if overlay and tracker.leaves_out:
            self._prepare(overlay)

    def _drop_unmade_writes(self) -> None:
        earlier = self._tracker.earlier
        assert earlier
        last_writes = {access.task: access for access in earlier.of(*FILE_WRITES)}
        unmade = [
            last.id
            for last in last_writes.values()
            if earlier.is_trailing(last)
            and last.verb != "append"
            and stamp(last.path) == last.stamp
        ]
        self._tracker.void(main_task(self._tracker.run), unmade)

    def _prepare(self, overlay: Overlay) -> None:
        """Sets the private copy up as the agent first found the files, without those it made
        later."""
        assert self._tracker.earlier
        if self._tracker.role is Role.RESUME:
            # What the run cleared away as it was stopped has to be made again, for real.
            for access in self._tracker.recorded("remove"):
                is_cleanup = access.is_leaving and self._tracker.earlier.is_trailing(access)
                if is_cleanup and not os.path.lexists(access.path):
                    overlay.set_free(access.path)
            for path in self.appends.emptied:
                overlay.set_free(path)
        for path, first in self._first.items():
            is_known = first.verb == "read" or (first.size == ABSENT and first.verb != "mkdir")
            if is_known and path in self._changed:
                self._restore(first)

    def _restore(self, read: Access) -> bool:
        assert self._overlay
        try:
            saved = self._saved.get((read.path, read.digest))
            if saved is not None:
                saved = self._tracker.run.values.redactor.restore_text(saved)
            return contents.restore(self._overlay, read, saved)
        except OSError:
            return False

    def read(self, task: TaskContext, path: str) -> bool:
        """Notes or compares a file that is about to be read. Returns whether to read the private
        copy."""
        tracker = self._tracker
        earlier = tracker.claim("read", path)
        if tracker.role is Role.REPLAY:
            self._compare(path, earlier)
            return True
        if earlier and path in self._changed and self._overlay:
            self._read[path] = earlier.stamp, earlier.digest
            is_restored = self._overlay.is_free(path) or self._restore(earlier)
            if not is_restored:
                tracker.report_change(path)
            return True
        if earlier:
            self._read[path] = earlier.stamp, earlier.digest
        if tracker.is_behind(task):
            return True
        if earlier is None and tracker.has_room(task, "read"):
            self._note_read(task, path)
        return False

    def _note_read(self, task: TaskContext, path: str) -> None:
        found = stamp(path)
        size = contents.size_of(path)
        if path not in self._read or self._read[path][0] != found:
            self._read[path] = found, contents.fingerprint(path, size)
        self._tracker.note(task, "read", path, stamp=found, size=size, digest=self._read[path][1])

    def _compare(self, path: str, earlier: Access | None) -> None:
        if path in self._replaced or (contents.is_settings(path) and path not in self._changed):
            return
        if earlier:
            location = self._overlay.locate(path) if self._overlay else path
            has_changed = not contents.holds(location, earlier)
        elif first := self._first.get(path):
            is_as_before = first.verb == "read" and contents.holds(path, first)
            has_changed = not (is_as_before or first.stamp == stamp(path))
        else:
            has_changed = path in self._tracker.written_unnoted
        if has_changed:
            self._tracker.report_change(path)

    def write(self, task: TaskContext, verb: str, path: str, source: str | None) -> Access | bool:
        """Notes a change that is about to be made outside any step. A `rename` has a `source`.

        Returns whether the change goes to the private copy. If the run has made the change before,
        returns that note instead.
        """
        tracker = self._tracker
        overlay = self._overlay
        if tracker.role is Role.REPLAY:
            if verb == "write" or source in self._replaced:
                self._replaced.add(path)
            return True
        if verb in ("write", "append", "update"):
            self.appends.open(path)
        earlier = tracker.claim(verb, path)
        is_behind = tracker.is_behind(task)
        if overlay and verb == "mkdir" and (earlier or is_behind) and self._has_vanished(path):
            overlay.set_free(path)
        if overlay and overlay.is_free(path) and (earlier or is_behind):
            return False
        if earlier and not is_behind and self._may_be_cut_short(earlier):
            tracker.void(task, [earlier.id])
        elif earlier or is_behind:
            self._make_way(verb, path, earlier)
            return earlier or True
        self._note_write(task, verb, path, source)
        return False

    def _has_vanished(self, folder: str) -> bool:
        """Whether a folder that the run left behind is gone, as it is on another machine.

        The live part of the resume will need the folder, so it is made again for real.
        """
        is_missing = not os.path.lexists(folder) and os.path.isdir(os.path.dirname(folder))
        return self._tracker.role is Role.RESUME and is_missing and folder not in self._removed

    def _may_be_cut_short(self, write: Access) -> bool:
        """Whether the kill may have interrupted this write of a whole file, which is safe to
        redo."""
        assert self._tracker.earlier
        is_last = write is self._last_changes.get(write.path)
        is_whole_file = write.verb == "write" and os.path.isfile(write.path)
        return is_last and is_whole_file and self._tracker.earlier.was_killed

    def _make_way(self, verb: str, path: str, earlier: Access | None) -> None:
        if verb == "append":
            self.spare_large(path)
        if earlier and earlier.size == ABSENT and verb in ("write", "append"):
            self._restore(replace(earlier, digest=""))

    def spare_large(self, path: str) -> None:
        """Gives a large file an empty private copy, so that a long log is not copied for a few
        lines."""
        overlay = self._overlay
        if overlay and not overlay.is_private(path) and contents.size_of(path) > _MAX_APPENDED_COPY:
            with suppress(OSError), overlay.changing(path, keep_content=False):
                pass

    def _note_write(self, task: TaskContext, verb: str, path: str, source: str | None) -> None:
        tracker = self._tracker
        size = contents.size_of(path)
        is_in_vain = (verb == "mkdir" and size != ABSENT) or (verb == "remove" and size == ABSENT)
        if is_in_vain:
            return
        if tracker.has_room(task, "write"):
            if verb != "append":
                self._save(task, path)
            if source:
                self._save(task, source)
            run = tracker.run
            is_leaving = bool(run.mode.diagnostics.stopped or signals.handling(*run.control.began))
            fields = {"stamp": stamp(path), "size": size, "value": source, "is_leaving": is_leaving}
            tracker.note(task, verb, path, **fields)
        elif tracker.is_first(task, "unnoted write") and not is_log_or_cache(path):
            noted = tracker.note(task, "unnoted", path, line=call_sites.location())
            tracker.note(task, "committed", value=[noted])
        tracker.sync(task, path)

    @property
    def has_read(self) -> bool:
        return bool(self._read)

    def change_in_step(self, task: TaskContext, verb: str, path: str) -> None:
        """Notes that a live step is about to change a file that code outside steps has read."""
        if path not in self._read:
            return
        has_noted = verb != "append" and self._save(task, path)
        if path not in self._changed:
            self._changed.add(path)
            self._tracker.note(task, "changed", path)
            has_noted = True
        if has_noted:
            self._tracker.sync(task, path)

    def _save(self, task: TaskContext, path: str) -> bool:
        """Keeps the text that the agent has read, before it is lost."""
        if path not in self._read or not self._tracker.keeps_content or is_log_or_cache(path):
            return False
        digest = self._read[path][1]
        if (path, digest) in self._saved or (path, digest) in self._has_saved:
            return False
        self._has_saved.add((path, digest))
        found = contents.small_text(path)
        if found is None or found[0] != digest:
            return False
        self._tracker.note(task, "saved", path, digest=digest, value=found[1])
        return True

    def make_temporary_folder(self, task: TaskContext, make: Callable[[], str]) -> str:
        """Runs `mkdtemp`. A resumed agent gets its earlier folder, with what its tools put
        there."""
        tracker = self._tracker
        earlier = tracker.claim("temporary", "")
        with unrecorded():
            if earlier and os.path.isdir(earlier.path):
                return earlier.path
            if earlier and self._overlay and tracker.role is Role.RESUME:
                with suppress(OSError):
                    os.mkdir(earlier.path, 0o700)
                    self._overlay.set_free(earlier.path)
                    return earlier.path
        folder = make()
        if not tracker.is_behind(task):
            tracker.note(task, "temporary", os.path.abspath(folder))
        return folder
