"""Makes a temporary copy of a commit's files, in which the controls of a code change run.

The copy is checked out through an index file of its own, so the repository gains no worktree,
stash or staged change. What the agent needs besides its code, such as `.env`, a virtual
environment or data, is linked into the copy.
"""

from __future__ import annotations

import os
import subprocess
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from runback.core.errors import Error
from runback.core.log.recording import Recording
from runback.core.replay.changes import Change
from runback.core.values.path_mapping import PathMapping
from runback.isolation.temporary_folder import swept_folder
from runback.runtime.base.configuration import FILE, settings_file
from runback.runtime.base.context import unrecorded
from runback.store import Store
from runback.store.reader import load

_NEVER_LINKED = {"__pycache__", ".runback", ".git"}
_SUBMODULE_MODE = "160000"


class BaseCode(NamedTuple):
    """The code before a change."""

    commit: str
    root: Path
    """The top folder of the user's repository."""
    copy: Path

    @property
    def paths(self) -> PathMapping:
        """Maps the repository to the copy."""
        root, copy = str(self.root), str(self.copy)
        return PathMapping(root, copy, root, copy)

    def require_inside(self, run: Recording, command: Sequence[str]) -> None:
        """Raises `Error` if the run's own command would start code outside the repository."""
        launch = run.launch
        if command or launch.is_foreign or launch.imported:
            return
        if not Path(launch.directory).is_relative_to(self.root):
            raise Error(
                f"The run was recorded in {launch.directory}, outside this repository.",
                "Give the command that runs the agent here with `command=`.",
            )

    def changed_files(self) -> list[str]:
        """Returns the files that differ from the commit's, and the new ones that git would add."""
        edited = _listed(self.root, "diff-index", "--name-only", "--no-renames", self.commit)
        new = _listed(self.root, "ls-files", "--others", "--exclude-standard")
        # `git diff` would refresh the user's index, so files that were only touched are listed too.
        return sorted(name for name in {*edited, *new} if self._differs(name))

    def _differs(self, name: str) -> bool:
        old, new = self.copy / name, self.root / name
        if not (old.is_file() and new.is_file()):
            return old.is_file() or new.is_file()
        return not old.samefile(new) and old.read_bytes() != new.read_bytes()


def resolve(ref: str) -> str:
    """Returns the commit that a name stands for in the repository around the working folder."""
    root = _root()
    commit = _commit(root, ref)
    if commit:
        return commit
    hint = "Name a commit, a branch or a tag, such as HEAD or origin/main."
    if _git(root, "rev-parse", "--is-shallow-repository").strip() == "true":
        hint = "This clone is shallow. Fetch the rest with: git fetch --unshallow"
    raise Error(f"{ref!r} names no commit in {root}.", hint)


def _recorded_commit(recordings: Iterable[Recording]) -> str | None:
    """Returns the commit at which most of these runs were recorded, or else `HEAD`.

    Returns None outside a repository.
    """
    try:
        root = _root()
    except Error:
        return None
    conditions = (run.tree_or_none(run.opening.conditions) or {} for run in recordings)
    commits = Counter(str(each["commit"]) for each in conditions if each.get("commit"))
    for name in (*dict(commits.most_common(1)), "HEAD"):
        if commit := _commit(root, name):
            return commit
    return None


def commit_for_change(change: Change, ref: str | None) -> str | None:
    """Checks the `base=` of a fork or a cohort, and returns its commit."""
    if ref is None:
        return None
    if not change.code:
        raise Error("`base=` is the control for a change of code.", "Add `code=True`.")
    return resolve(ref)


@contextmanager
def base_of_change(
    store: Store, change: Change, commit: str | None, runs: Iterable[str]
) -> Iterator[BaseCode | None]:
    """Yields the code for the controls of a fork or a cohort, if the code is what it changes."""
    recordings = []
    if change.code:
        recordings = readable(store, runs)
        commit = commit or _recorded_commit(recordings)
    if commit is None:
        yield None
        return
    with open_base(commit, recordings) as base:
        yield base


def readable(store: Store, runs: Iterable[str]) -> list[Recording]:
    """Loads the runs, without those that are damaged or gone."""
    recordings = []
    for run in runs:
        with suppress(Error):
            recordings.append(load(store, run))
    return recordings


@contextmanager
def open_base(commit: str, recordings: Iterable[Recording]) -> Iterator[BaseCode]:
    """Yields a copy of the commit, which is removed afterwards even if this process is killed."""
    root = _root()
    ends = [run.closing.ended for run in recordings if run.closing]
    with ExitStack() as stack:
        with unrecorded():
            folder = stack.enter_context(swept_folder())
            base = BaseCode(commit, root, folder / "code" / (root.name or "root"))
            base.copy.mkdir(parents=True)
            _check_out(root, commit, base.copy, folder / "index")
            _link_other_files(base, max(ends, default=0) / 1e6)
            Path(base.paths.moved(os.getcwd())).mkdir(parents=True, exist_ok=True)
        yield base


def _check_out(repository: Path, commit: str, copy: Path, index: Path) -> None:
    index.unlink(missing_ok=True)
    _git(repository, "read-tree", commit, index=index)
    _git(repository, "checkout-index", "--all", f"--prefix={copy}{os.sep}", index=index)
    for line in _listed(repository, "ls-tree", "-r", commit):
        fields, _, name = line.partition("\t")
        mode, _, pinned = fields.split()
        if mode == _SUBMODULE_MODE and (repository / name / ".git").exists():
            _check_out(repository / name, pinned, copy / name, index)


def _link_other_files(base: BaseCode, recorded_until: float) -> None:
    """Links the files that git ignores, and the untracked files that the recorded runs had too.

    An untracked file that was written after the last run is a part of the change.
    """
    others = "ls-files", "--others", "--exclude-standard"
    names = _listed(base.root, *others, "--ignored", "--directory")
    for name in _listed(base.root, *others):
        with suppress(OSError):
            if (base.root / name).stat().st_mtime <= recorded_until:
                names.append(name)
    for name in sorted(names):
        link = base.copy / name
        if _NEVER_LINKED.isdisjoint(Path(name).parts) and not os.path.lexists(link):
            # A link in the commit may lead out of the copy, and nothing must be created there.
            with suppress(OSError):
                if link.parent.resolve().is_relative_to(base.copy):
                    link.parent.mkdir(parents=True, exist_ok=True)
                    link.symlink_to(base.root / name)
    if outer_settings := settings_file(str(base.root.parent), None):
        (base.copy.parent / FILE).symlink_to(outer_settings)


def _root() -> Path:
    try:
        return Path(_git(Path.cwd(), "rev-parse", "--show-toplevel").removesuffix("\n"))
    except Error as error:
        hint = "Run this inside the git repository that holds the agent's code."
        raise Error(f"The code before the change cannot be found. {error.message}", hint) from None


def _commit(root: Path, ref: str) -> str | None:
    try:
        return _git(root, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}").strip()
    except Error:
        return None


def _listed(folder: Path, command: str, *arguments: str) -> list[str]:
    return _git(folder, command, "-z", *arguments).split("\0")[:-1]


def _git(folder: Path, *arguments: str, index: Path | None = None) -> str:
    command = ["git", "--no-optional-locks", "-C", str(folder)]
    environment = dict(os.environ)
    if index:
        environment["GIT_INDEX_FILE"] = str(index)
        for setting in ("core.sparseCheckout", "core.splitIndex", "core.fsmonitor"):
            command += ["-c", f"{setting}=false"]
        command += ["-c", f"core.hooksPath={os.devnull}"]
    try:
        with unrecorded():
            done = subprocess.run(
                [*command, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                env=environment,
                check=False,
            )
    except (OSError, ValueError) as problem:
        raise Error(f"git cannot be run: {problem}.", "Install git.") from None
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise Error(f"git said: {said.removeprefix('fatal: ')}.", "Check the repository.")
    return os.fsdecode(done.stdout)
