"""Works out the edits that turn the workspace, as it was just scanned, into an earlier snapshot.

The plan destroys nothing that cannot be brought back. A path that the scan did not save, because it
is ignored or could not be read, is left alone and reported. So is a path that the target snapshot
would have ignored, since the target cannot tell whether that path existed.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from runback.store.objects import Objects
from runback.workspace.differences import FileChange, change_of
from runback.workspace.disk import EntryReader, opened, unreadable
from runback.workspace.names import RULES_FILE, is_partial, joined
from runback.workspace.rules import Rules, at_root, below, inside
from runback.workspace.scanning import Bounds, Scan
from runback.workspace.trees import Listing, TreeEntry, read_folder, read_head, read_root

_EXCLUDED = "it is excluded from the workspace"
_IGNORED_NOW = "it differs, but it is ignored now and so cannot be saved first"


class Edit(NamedTuple):
    """One change to one path. An edit of a folder creates it, removes it or sets its mode, and its
    contents have edits of their own. A file or a link is replaced whole."""

    path: str
    old: TreeEntry | None
    new: TreeEntry | None


class RestorePlan(msgspec.Struct, frozen=True):
    found: bytes
    """The snapshot of what the plan starts from. Restoring it undoes the plan."""
    changes: list[FileChange]
    skipped: list[tuple[str, str]]
    """Paths that should change but will not, each with the reason."""
    edits: list[Edit]
    leftovers: list[str]
    """Temporary files of a restore that was killed."""


def make_plan(
    bounds: Bounds,
    objects: Objects,
    scan_result: Scan,
    target: bytes,
    select: Callable[[str], bool],
) -> RestorePlan:
    planner = _Planner(bounds, objects, scan_result, select)
    found = read_head(objects, scan_result.snapshot)
    head = read_head(objects, target)
    planner.folder("", read_root(objects, found), read_root(objects, head), at_root(head.outer))
    edits = _ordered(planner.edits)
    _verify(objects, edits, can_be_undone=objects.keeps and bounds.original is None)
    changes = sorted(planner.changes, key=lambda change: change.path)
    return RestorePlan(
        scan_result.snapshot, changes, sorted(planner.skipped), edits, planner.leftovers
    )


class _Planner:
    """Walks two snapshots side by side. `current` is a folder as the scan found it, and `wanted` is
    the same folder in the target. The ignore rules are always the target's, since the scan has
    already left out what the current rules ignore."""

    def __init__(
        self, bounds: Bounds, objects: Objects, scan_result: Scan, select: Callable[[str], bool]
    ) -> None:
        self._bounds = bounds
        self._objects = objects
        self._scan = scan_result
        self._select = select
        self._reader = EntryReader(bounds.max_bytes)
        self._is_disposable = bounds.original is not None and not objects.keeps
        self.edits: list[Edit] = []
        self.changes: list[FileChange] = []
        self.skipped: list[tuple[str, str]] = []
        self.leftovers = [
            joined(path, name)
            for path, seen in scan_result.folders.items()
            for name in filter(is_partial, seen.names.untouchable)
        ]

    def folder(self, path: str, current: Listing, wanted: Listing, above: Rules) -> bool:
        """Plans a folder's contents. Returns whether none of its current entries has to stay."""
        rules = inside(above, wanted.rules, wanted.repository)
        seen = self._scan.folders.get(path)
        untouchable = seen.names.untouchable if seen else []
        is_cleared = not current.ignored and all(map(is_partial, untouchable))
        # Removals come first: where case is ignored, `A` has to go before `a` can come.
        for name in sorted(
            {*current.entries, *wanted.entries}, key=lambda n: (n in wanted.entries, n)
        ):
            inner = joined(path, name)
            old, new = current.entries.get(name), wanted.entries.get(name)
            if old == new:
                is_cleared = False
            elif inner in self._bounds.excluded:
                self._skip(inner, _EXCLUDED)
            elif new and name in current.ignored:
                self._plan_ignored(inner, new, rules)
            elif not old or not _was_left_out(name, old, wanted, rules):
                is_cleared &= self._plan_entry(inner, old, new, rules)
            else:
                is_cleared = False
                if new:
                    self._skip(inner, "something that was ignored then stands in its place")
        return is_cleared

    def _plan_entry(
        self, path: str, old: TreeEntry | None, new: TreeEntry | None, rules: Rules
    ) -> bool:
        """Returns whether the path gets what the target has for it."""
        if new and new.kind == "gap":
            self._report_gap(path, new)
            return False
        if old and old.kind == "gap" and not self._is_disposable:
            self._skip(path, f"it cannot be saved first: {old.reason}")
            return False
        if not _is_folder(old) and not _is_folder(new):
            return self._edit_if_selected(path, old, new)

        current, wanted = (
            read_folder(self._objects, old, path),
            read_folder(self._objects, new, path),
        )
        rules = below(rules, path.rpartition("/")[2])
        if old and new and old.kind == new.kind:
            self.folder(path, current, wanted, rules)
            return old.mode == new.mode or self._edit_if_selected(path, old, new)
        if new and new.kind == "folder":
            return self._make_folder(path, old, new, wanted, rules)

        if not self.folder(path, current, wanted, rules):
            if new:
                self._skip(path, "a folder stands in its place and holds things that must stay")
            return False
        # A folder that is only removed shows in the changes through its contents, if it has any.
        is_listed = new is not None or not current.entries
        if is_listed and not self._select(path):
            return False
        self.edits.append(Edit(path, old, None))
        if new:
            self.edits.append(Edit(path, None, new))
        if is_listed:
            self.changes.append(change_of(path, old, new))
        return True

    def _make_folder(
        self, path: str, old: TreeEntry | None, new: TreeEntry, wanted: Listing, rules: Rules
    ) -> bool:
        first_edit, first_change = len(self.edits), len(self.changes)
        self.folder(path, Listing(), wanted, rules)
        is_filled = len(self.edits) > first_edit
        if (old or not is_filled) and not self._select(path):
            reason = f"{path} is not a folder now, and is not among what is restored"
            self.skipped += [(change.path, reason) for change in self.changes[first_change:]]
            del self.edits[first_edit:], self.changes[first_change:]
            return False
        # The folder stays writable by its owner until it is filled.
        made = replace(new, mode=new.mode | 0o700)
        removal = [Edit(path, old, None)] if old else []
        self.edits[first_edit:first_edit] = [*removal, Edit(path, None, made)]
        if made != new:
            self.edits.append(Edit(path, made, new))
        if old or not is_filled:
            self.changes.append(change_of(path, old, new))
        return True

    def _plan_ignored(self, path: str, new: TreeEntry, rules: Rules) -> None:
        """Plans a path that the target holds and the scan left out. Since the path was not saved,
        it may be written only if it is absent."""
        if new.kind == "gap":
            self._report_gap(path, new)
            return
        parent, _, name = path.rpartition("/")
        try:
            with opened(self._bounds.root, parent) as folder:
                found = self._reader.read(folder, name)
            if found and found[0].kind == new.kind == "folder":
                with opened(self._bounds.root, path) as folder:
                    partial = filter(is_partial, os.listdir(folder))
                self.leftovers += [joined(path, leftover) for leftover in partial]
        except OSError as problem:
            self._skip(path, unreadable(problem))
            return
        if not found:
            self._plan_entry(path, None, new, rules)
        elif found[0].kind == new.kind == "folder":
            if found[0].mode != new.mode:
                self._skip(path, _IGNORED_NOW)
            for child, entry in read_folder(self._objects, new, path).entries.items():
                inner = joined(path, child)
                if inner in self._bounds.excluded:
                    self._skip(inner, _EXCLUDED)
                else:
                    self._plan_ignored(inner, entry, rules)
        elif found[0] != new:
            if not (self._bounds.original and found[0].kind == new.kind == "file"):
                self._skip(path, _IGNORED_NOW)
            else:
                # A scratch copy has nothing to lose, and an older snapshot may hold a `.env`.
                self._edit_if_selected(path, found[0], new)

    def _report_gap(self, path: str, gap: TreeEntry) -> None:
        """Reports a path that the target could not capture, unless it seems to be unchanged."""
        parent, _, name = path.rpartition("/")
        with suppress(OSError), opened(self._bounds.root, parent) as folder:
            status = os.lstat(name, dir_fd=folder)
            if original := self._bounds.original:
                in_original = os.path.join(original, path)
                with suppress(OSError):
                    if os.readlink(name, dir_fd=folder) == in_original:
                        return
            if (status.st_size, status.st_mtime_ns) == gap.size_and_time:
                return
        self._skip(path, f"the snapshot does not hold it: {gap.reason}")

    def _edit_if_selected(self, path: str, old: TreeEntry | None, new: TreeEntry | None) -> bool:
        if not self._select(path):
            return False
        self.edits.append(Edit(path, old, new))
        self.changes.append(change_of(path, old, new))
        return True

    def _skip(self, path: str, reason: str) -> None:
        if self._select(path):
            self.skipped.append((path, reason))


def _was_left_out(name: str, found: TreeEntry, wanted: Listing, rules: Rules) -> bool:
    """Whether the target left this entry out, or would have. The target holds the files that git
    tracked, whatever its rules say."""
    held = wanted.entries.get(name)
    if held and _is_folder(held) == _is_folder(found):
        return False
    return name in wanted.ignored or rules.ignores(name, _is_folder(found))


def _is_folder(entry: TreeEntry | None) -> bool:
    return entry is not None and entry.kind == "folder"


def _ordered(edits: list[Edit]) -> list[Edit]:
    """Sorts edits into three phases. Ignore files change after the other files, so that a restore
    which is killed and planned again leaves the same paths alone. Folders' modes change last, since
    a mode may make a folder unwritable."""
    removed = {edit.path for edit in edits if _is_folder(edit.old) and edit.new is None}
    folders = {edit.path for edit in edits if _is_folder(edit.old) or _is_folder(edit.new)}

    def phase(edit: Edit) -> int:
        parent, _, name = edit.path.rpartition("/")
        if _is_folder(edit.old) and _is_folder(edit.new):
            return 2
        if name == RULES_FILE and parent not in removed and edit.path not in folders:
            return 1
        return 0

    return sorted(edits, key=phase)


def _verify(objects: Objects, edits: list[Edit], *, can_be_undone: bool) -> None:
    """Checks that the store can give back every file that will be written or would be needed to
    undo the restore."""
    needed = {}
    for path, old, new in edits:
        if can_be_undone and old and old.kind == "file":
            needed[old.data] = path
        if new and new.kind == "file":
            needed[new.data] = path
    for digest, path in needed.items():
        objects.read(digest, f"the content of {path!r}")
