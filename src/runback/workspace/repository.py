"""Finds the ignore rules that git keeps outside the files of a workspace.

It reads git's files itself: git may not be installed, and starting it costs as much as a snapshot.
"""

from __future__ import annotations

import os
import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence

from runback.workspace.disk import rule_text
from runback.workspace.names import RULES_FILE
from runback.workspace.rules import Outer

_MAX_INCLUDES = 10
_LINE = re.compile(
    r"\s*(?:\[(?P<section>[^\]]*)\])?\s*(?P<key>[\w-]*)\s*"
    r'(?:=(?P<value>(?:\\.|"(?:\\.|[^"])*"|[^#;])*))?'
)


def repository_around(root: str) -> tuple[str, list[tuple[str, str]]]:
    """Its top, and from `root` up to there, each parent with the name of the folder below it.
    Where there is none, the top is `root`."""
    parents: list[tuple[str, str]] = []
    top = root
    while not os.path.lexists(os.path.join(top, ".git")):
        top, name = os.path.split(top)
        if not name:
            return root, []
        parents.append((top, name))
    return top, parents


def outer_rules(root: str, settings: Sequence[str]) -> Outer:
    top, parents = repository_around(root)
    texts = tuple(
        (rule_text(os.path.join(folder, RULES_FILE), follows=False), os.fsencode(name))
        for folder, name in reversed(parents)
    )
    text, folds_case = repository_rules(top)
    return Outer(text, texts, os.fsencode("\n".join(settings)), folds_case)


def repository_rules(top: str) -> tuple[bytes, bool]:
    """The rules that are weaker than any .gitignore, and whether case is ignored. There need not
    be a repository at `top`."""
    git = _common_folder(top)
    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    files = [os.path.join(home, "git/config"), os.path.expanduser("~/.gitconfig")]
    if "GIT_CONFIG_GLOBAL" in os.environ:
        files = [os.environ["GIT_CONFIG_GLOBAL"]]
    if not _is_true(os.environ.get("GIT_CONFIG_NOSYSTEM", "")):
        files.insert(0, os.environ.get("GIT_CONFIG_SYSTEM", "/etc/gitconfig"))
    config = dict(pair for file in (*files, f"{git}/config") for pair in _config(file, git))
    excludes = config.get("core.excludesfile", os.path.join(home, "git/ignore"))
    sources = os.path.join(top, os.path.expanduser(excludes)), f"{git}/info/exclude"
    text = b"\n".join(rule_text(file).removeprefix(BOM_UTF8) for file in sources)
    return text, _is_true(config.get("core.ignorecase", ""))


def git_folder(top: str) -> str:
    """In a submodule or a linked work tree, `.git` is a file that says where the folder is."""
    git = os.path.join(top, ".git")
    pointer = _text(git).removeprefix("gitdir:").strip()
    return os.path.join(top, pointer) if pointer else git


def hash_bytes(top: str) -> int:
    git = _common_folder(top)
    return 32 if ("extensions.objectformat", "sha256") in _config(f"{git}/config", git) else 20


def _common_folder(top: str) -> str:
    git = git_folder(top)
    common = _text(os.path.join(git, "commondir")).strip()
    return os.path.normpath(os.path.join(git, common)) if common else git


def _config(file: str, git: str, depth: int = 0) -> Iterator[tuple[str, str]]:
    section = ""
    for line in _text(file).replace("\\\n", "").split("\n"):
        if not (match := _LINE.match(line)):
            continue
        section = (match["section"] or section).strip()
        key = f"{section}.{match['key']}".lower()
        given = "true" if match["value"] is None else match["value"].strip()
        value = re.sub(r'\\(.)|"', lambda escape: escape[1] or "", given)
        if key == "include.path" or (key.endswith(".path") and _applies(section, git)):
            if depth < _MAX_INCLUDES:
                included = os.path.join(os.path.dirname(file), os.path.expanduser(value))
                yield from _config(included, git, depth + 1)
        else:
            yield key, value


def _applies(section: str, git: str) -> bool:
    """Of the conditions for including a file, only the usual one is known: a plain folder."""
    match = re.fullmatch(r'(?i:includeif)\s+"gitdir:([~/].*/)(?:\*\*)?"', section)
    return match is not None and git.startswith(os.path.expanduser(match[1]))


def _is_true(value: str) -> bool:
    return value.lower() in ("true", "yes", "on", "1")


def _text(file: str) -> str:
    return os.fsdecode(rule_text(file).removeprefix(BOM_UTF8))
