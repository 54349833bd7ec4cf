"""Works out the edits that take a workspace from what was just found to an earlier snapshot."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from runback.store.objects import Objects
from runback.workspace.differences import FileChange, change_of
from runback.workspace.disk import Reader, opened, unreadable
from runback.workspace.names import RULES_FILE, is_partial, joined
from runback.workspace.rules import Rules, at_root, below, inside
from runback.workspace.scanning import Scope, Survey
from runback.workspace.trees import Listing, TreeEntry, read_folder, read_head, read_root

_EXCLUDED = "it is excluded from the workspace"
_IGNORED_NOW = "it differs, but it is ignored now and so cannot be saved first"


class Edit(NamedTuple):
    """A folder is made or removed alone, or has its mode set. Anything else is replaced whole."""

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
    scope: Scope, objects: Objects, survey: Survey, target: bytes, select: Callable[[str], bool]
) -> RestorePlan:
    planner = _Planner(scope, objects, survey, select)
    found, head = read_head(objects, survey.snapshot), read_head(objects, target)
    planner.folder("", read_root(objects, found), read_root(objects, head), at_root(head.outer))
    edits = _ordered(planner.edits)
    _verify(objects, edits, can_be_undone=objects.keeps and scope.original is None)
    changes = sorted(planner.changes, key=lambda change: change.path)
    return RestorePlan(survey.snapshot, changes, sorted(planner.skipped), edits, planner.leftovers)


class _Planner:
    """`now` is what was found and `then` what the target holds. Rules are always the target's:
    what today's rules ignore was left out of `now` by the scan."""

    def __init__(
        self, scope: Scope, objects: Objects, survey: Survey, select: Callable[[str], bool]
    ) -> None:
        self._scope = scope
        self._objects = objects
        self._survey = survey
        self._select = select
        self._reader = Reader(scope.max_bytes)
        self._may_lose = scope.original is not None and not objects.keeps
        self.edits: list[Edit] = []
        self.changes: list[FileChange] = []
        self.skipped: list[tuple[str, str]] = []
        self.leftovers = [
            joined(path, name)
            for path, seen in survey.folders.items()
            for name in filter(is_partial, seen.names.untouchable)
        ]

    def folder(self, path: str, now: Listing, then: Listing, above: Rules) -> bool:
        """Returns whether nothing that is in the folder now has to stay."""
        rules = inside(above, then.rules, then.repository)
        seen = self._survey.folders.get(path)
        is_cleared = not now.ignored and all(
            map(is_partial, seen.names.untouchable if seen else ())
        )
        # Removals come first: where case is ignored, `A` has to go before `a` can come.
        for name in sorted({*now.entries, *then.entries}, key=lambda n: (n in then.entries, n)):
            inner, old, new = joined(path, name), now.entries.get(name), then.entries.get(name)
            if old == new:
                is_cleared = False
            elif inner in self._scope.excluded:
                self._skip(inner, _EXCLUDED)
            elif new and name in now.ignored:
                self._ignored(inner, new, rules)
            elif not old or not _was_left_out(name, old, then, rules):
                is_cleared &= self._entry(inner, old, new, rules)
            else:
                is_cleared = False
                if new:
                    self._skip(inner, "something that was ignored then stands in its place")
        return is_cleared

    def _entry(self, path: str, old: TreeEntry | None, new: TreeEntry | None, rules: Rules) -> bool:
        """Returns whether the path gets what the target has for it."""
        if new and new.kind == "gap":
            return self._gap(path, new)
        if old and old.kind == "gap" and not self._may_lose:
            return self._skip(path, f"it cannot be saved first: {old.reason}")
        if not _is_folder(old) and not _is_folder(new):
            return self._select(path) and self._edit(path, old, new)

        now, then = read_folder(self._objects, old, path), read_folder(self._objects, new, path)
        rules = below(rules, path.rpartition("/")[2])
        if old and new and old.kind == new.kind:
            self.folder(path, now, then, rules)
            return old.mode == new.mode or (self._select(path) and self._edit(path, old, new))
        if new and new.kind == "folder":
            return self._make_folder(path, old, new, then, rules)

        if not self.folder(path, now, then, rules):
            if new:
                self._skip(path, "a folder stands in its place and holds things that must stay")
            return False
        if (new or not now.entries) and not self._select(path):
            return False
        self.edits.append(Edit(path, old, None))
        if new:
            self.edits.append(Edit(path, None, new))
        if new or not now.entries:
            self.changes.append(change_of(path, old, new))
        return True

    def _make_folder(
        self, path: str, old: TreeEntry | None, new: TreeEntry, then: Listing, rules: Rules
    ) -> bool:
        first_edit, first_change = len(self.edits), len(self.changes)
        self.folder(path, Listing(), then, rules)
        is_filled = len(self.edits) > first_edit
        if (old or not is_filled) and not self._select(path):
            reason = f"{path} is no folder now, and is not among what is restored"
            self.skipped += [(change.path, reason) for change in self.changes[first_change:]]
            del self.edits[first_edit:], self.changes[first_change:]
            return False
        # It stays open to its owner until it is filled.
        made = replace(new, mode=new.mode | 0o700)
        removal = [Edit(path, old, None)] if old else []
        self.edits[first_edit:first_edit] = [*removal, Edit(path, None, made)]
        if made != new:
            self.edits.append(Edit(path, made, new))
        if old or not is_filled:
            self.changes.append(change_of(path, old, new))
        return True

    def _ignored(self, path: str, new: TreeEntry, rules: Rules) -> None:
        """The target holds a path that the scan left out. Only what is absent may be written."""
        if new.kind == "gap":
            self._gap(path, new)
            return
        parent, _, name = path.rpartition("/")
        try:
            with opened(self._scope.root, parent) as folder:
                found = self._reader.look(folder, name)
            if found and found[0].kind == new.kind == "folder":
                with opened(self._scope.root, path) as folder:
                    partial = filter(is_partial, os.listdir(folder))
                self.leftovers += [joined(path, leftover) for leftover in partial]
        except OSError as problem:
            self._skip(path, unreadable(problem))
            return
        if not found:
            self._entry(path, None, new, rules)
        elif found[0].kind == new.kind == "folder":
            if found[0].mode != new.mode:
                self._skip(path, _IGNORED_NOW)
            for child, entry in read_folder(self._objects, new, path).entries.items():
                if (inner := joined(path, child)) in self._scope.excluded:
                    self._skip(inner, _EXCLUDED)
                else:
                    self._ignored(inner, entry, rules)
        elif found[0] != new:
            if not (self._scope.original and found[0].kind == new.kind == "file"):
                self._skip(path, _IGNORED_NOW)
            elif self._select(path):
                # A scratch copy has nothing to lose, and an older snapshot may hold a `.env`.
                self._edit(path, found[0], new)

    def _gap(self, path: str, gap: TreeEntry) -> bool:
        parent, _, name = path.rpartition("/")
        with suppress(OSError), opened(self._scope.root, parent) as folder:
            status = os.lstat(name, dir_fd=folder)
            if original := self._scope.original:
                lender = os.path.join(original, path)
                with suppress(OSError):
                    if os.readlink(name, dir_fd=folder) == lender:
                        return False
            if (status.st_size, status.st_mtime_ns) == gap.size_and_time:
                return False
        return self._skip(path, f"the snapshot does not hold it: {gap.reason}")

    def _edit(self, path: str, old: TreeEntry | None, new: TreeEntry | None) -> bool:
        self.edits.append(Edit(path, old, new))
        self.changes.append(change_of(path, old, new))
        return True

    def _skip(self, path: str, reason: str) -> bool:
        if self._select(path):
            self.skipped.append((path, reason))
        return False


def _was_left_out(name: str, found: TreeEntry, then: Listing, rules: Rules) -> bool:
    """Whether the target left this entry out, or would have. It holds tracked files, whatever its
    rules say."""
    if (held := then.entries.get(name)) and _is_folder(held) == _is_folder(found):
        return False
    return name in then.ignored or rules.ignores(name, _is_folder(found))


def _is_folder(entry: TreeEntry | None) -> bool:
    return entry is not None and entry.kind == "folder"


def _ordered(edits: list[Edit]) -> list[Edit]:
    """Ignore rules change after the files, so that a restore which is killed and planned anew
    spares what this one spares. Modes come last, since one may close a folder."""
    removed = {edit.path for edit in edits if _is_folder(edit.old) and edit.new is None}
    folders = {edit.path for edit in edits if _is_folder(edit.old) or _is_folder(edit.new)}

    def turn(edit: Edit) -> int:
        parent, _, name = edit.path.rpartition("/")
        if _is_folder(edit.old) and _is_folder(edit.new):
            return 2
        return name == RULES_FILE and parent not in removed and edit.path not in folders

    return sorted(edits, key=turn)


def _verify(objects: Objects, edits: list[Edit], *, can_be_undone: bool) -> None:
    """Both what will be written and what would undo it can be read back."""
    needed = {
        entry.data: path
        for path, old, new in edits
        for entry in (old if can_be_undone else None, new)
        if entry and entry.kind == "file"
    }
    for digest, path in needed.items():
        objects.read(digest, f"the content of {path!r}")
