"""Finds the ignore rules that git keeps outside the files of a workspace.

Git is asked where those rules are, once for each repository in a run. The files of rules are read
again for every snapshot. If git is not installed, only its default locations are read.
"""

from __future__ import annotations

import os
import subprocess
from codecs import BOM_UTF8
from collections.abc import Sequence
from typing import NamedTuple

from runback.workspace.disk import read_rules_file
from runback.workspace.names import RULES_FILE
from runback.workspace.rules import OuterRules

_CONFIG_KEYS = r"^(core\.excludesfile|core\.ignorecase|extensions\.objectformat)$"
_REDIRECTING_VARIABLES = ("GIT_COMMON_DIR", "GIT_CONFIG", "GIT_WORK_TREE")
"""These would make git describe another repository than the one that it is asked about."""
_TIMEOUT_SECONDS = 10


class Repository(NamedTuple):
    """What git says about a folder. There need not be a repository in the folder."""

    top: str
    git_folder: str
    rule_files: tuple[str, str]
    """The user's global excludes, and the repository's `info/exclude`."""
    folds_case: bool
    hash_bytes: int

    def read_rules(self) -> bytes:
        """Returns the rules that are weaker than any .gitignore."""
        return b"\n".join(read_rules_file(file).removeprefix(BOM_UTF8) for file in self.rule_files)


class Repositories:
    """Remembers git's answers, because starting git takes as long as a whole snapshot."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, bool], Repository] = {}

    def at(self, top: str) -> Repository:
        # The agent may create or remove a repository during the run.
        key = top, os.path.lexists(os.path.join(top, ".git"))
        if key not in self._known:
            self._known[key] = _ask_git(top)
        return self._known[key]

    def around(self, root: str) -> Repository:
        """Returns the nearest repository at or above `root`. Without one, its top is `root`."""
        top = root
        while not os.path.lexists(os.path.join(top, ".git")):
            top, name = os.path.split(top)
            if not name:
                return self.at(root)
        return self.at(top)


def outer_rules(root: str, repository: Repository, settings: Sequence[str]) -> OuterRules:
    """Reads the rules that reach `root` from its repository, and adds those of the settings."""
    parents = []
    folder = root
    while folder != repository.top:
        folder, name = os.path.split(folder)
        text = read_rules_file(os.path.join(folder, RULES_FILE), follow_link=False)
        parents.append((text, os.fsencode(name)))
    return OuterRules(
        repository=repository.read_rules(),
        parents=tuple(reversed(parents)),
        settings=os.fsencode("\n".join(settings)),
        folds_case=repository.folds_case,
    )


def _ask_git(top: str) -> Repository:
    git_folder = common_folder = os.path.join(top, ".git")
    if os.path.isfile(git_folder):
        # In a submodule or a linked work tree, `.git` is a file that points to the real folder.
        lines = _git(git_folder, "rev-parse", "--absolute-git-dir", "--git-common-dir").splitlines()
        if len(lines) == 2:
            git_folder, common_folder = lines

    config = {}
    for item in _git(git_folder, "config", "--null", "--get-regexp", _CONFIG_KEYS).split("\0"):
        key, has_value, value = item.partition("\n")
        config[key] = value if has_value else "true"

    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    excludes = config.get("core.excludesfile", os.path.join(home, "git/ignore"))
    return Repository(
        top=top,
        git_folder=git_folder,
        rule_files=(
            os.path.join(top, os.path.expanduser(excludes)),
            os.path.join(common_folder, "info/exclude"),
        ),
        folds_case=config.get("core.ignorecase", "").lower() in ("true", "yes", "on", "1"),
        hash_bytes=32 if config.get("extensions.objectformat") == "sha256" else 20,
    )


def _git(git_folder: str, *arguments: str) -> str:
    """Returns what git prints, which is nothing if git fails or is not installed."""
    environment = {k: v for k, v in os.environ.items() if k not in _REDIRECTING_VARIABLES}
    # With `--git-dir`, git also reads a repository that another user owns, as in a container.
    # Neither of the commands used here runs anything that the repository's configuration names.
    command = ["git", "--git-dir", git_folder, *arguments]
    try:
        done = subprocess.run(
            command,
            cwd="/",
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
            check=True,
        )
    except (OSError, ValueError, subprocess.SubprocessError):
        return ""
    return os.fsdecode(done.stdout)
