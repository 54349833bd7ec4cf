"""Decides what is ignored, as git does: one folder at a time, from the top.

pathspec translates the wildcards of each part of a pattern. It is not given whole paths, because
it lets a pattern that names a folder decide for everything below it: after `*.log` and `!src`,
git still ignores `src/a.log`. Like git, this matches bytes, which are held here as Latin-1 text.
"""

from __future__ import annotations

import os
import re
import warnings
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeAlias

import msgspec

_DEEP = "**"
_NOTHING = "(?!)"
_END = "/x"
"""Appended to every part and name, so that pathspec does not treat a part's end as a line's end."""
_CLASSES = {
    "[:alnum:]": "a-zA-Z0-9",
    "[:alpha:]": "a-zA-Z",
    "[:blank:]": " \t",
    "[:cntrl:]": "\x01-\x1f\x7f",
    "[:digit:]": "0-9",
    "[:graph:]": '"-.0-~!',
    "[:lower:]": "a-z",
    "[:print:]": " -.0-~",
    "[:punct:]": ":-@!-.[-`{-~",
    "[:space:]": " \t\n\r",
    "[:upper:]": "A-Z",
    "[:xdigit:]": "0-9a-fA-F",
}


class OuterRules(msgspec.Struct, frozen=True, array_like=True):
    """The rules that come from outside the workspace."""

    repository: bytes
    """The user's global excludes, then those of .git/info/exclude."""
    parents: tuple[tuple[bytes, bytes], ...]
    """From the repository's root down: a .gitignore, and the name of the next folder."""
    settings: bytes
    folds_case: bool


class _Pattern(NamedTuple):
    parts: tuple[str, ...]
    """What is left to match from the present folder."""
    ignores: bool
    is_for_folders: bool


_Patterns: TypeAlias = tuple[_Pattern, ...]


class Rules:
    """The patterns that are in force in one folder. Later patterns are stronger.

    Equal rules are nearly always the same object, so a scan can tell by identity that a folder's
    rules have not changed.
    """

    def __init__(self, patterns: _Patterns, settings: _Patterns, folds_case: bool) -> None:
        self.patterns = patterns
        self.settings = settings
        self.flags = re.ASCII | re.DOTALL | (re.IGNORECASE if folds_case else 0)
        self.folds_case = folds_case

    def ignores(self, name: str, is_folder: bool) -> bool:
        return bool(self.verdict(name, is_folder))

    def verdict(self, name: str, is_folder: bool) -> bool | None:
        """Whether the strongest matching pattern ignores the name. None if no pattern matches."""
        expression, verdicts = self._for_folders if is_folder else self._for_files
        match = expression.fullmatch(_subject(name))
        return verdicts[match.lastindex or 0] if match else None

    @cached_property
    def _for_files(self) -> tuple[re.Pattern[str], list[bool]]:
        return self._combined(is_folder=False)

    @cached_property
    def _for_folders(self) -> tuple[re.Pattern[str], list[bool]]:
        return self._combined(is_folder=True)

    def _combined(self, *, is_folder: bool) -> tuple[re.Pattern[str], list[bool]]:
        """Builds one expression with a group for each pattern that can match in this folder,
        strongest first, and a list of what each group's pattern decides."""
        ending = [
            pattern
            for pattern in reversed(self.patterns + self.settings)
            if pattern.parts[:-1] in ((), (_DEEP,)) and (is_folder or not pattern.is_for_folders)
        ]
        groups = "".join(f"|(?:{_translated(pattern.parts[-1])})()" for pattern in ending)
        verdicts = [False, *(pattern.ignores for pattern in ending)]
        return _compiled(_NOTHING + groups, self.flags), verdicts


_interned_rules = lru_cache(maxsize=1024)(Rules)


@lru_cache(maxsize=64)
def at_root(outer: OuterRules) -> Rules:
    """Returns the rules that reach the workspace from outside. A user who names a workspace wants
    it captured, so a pattern that would hide all of it is dropped: `ws/*`, or `*` if that hides the
    workspace's folder too."""
    rules = _interned_rules(_parsed(outer.repository), (), outer.folds_case)
    is_hidden = False
    for text, name in outer.parents:
        rules = inside(rules, text, None)
        is_hidden = is_hidden or rules.ignores(os.fsdecode(name), True)
        rules = below(rules, os.fsdecode(name))
    patterns = rules.patterns
    if outer.parents:
        # A bare `*` that does not hide the folder is the start of a list of exceptions.
        written = _parsed(b"\n".join([outer.repository, *(text for text, _ in outer.parents)]))
        is_exception = not is_hidden and _Pattern((_DEEP, "*"), True, False) in written
        blankets = [("*",)] if is_exception else [("*",), (_DEEP, "*")]
        patterns = tuple(p for p in patterns if not (p.ignores and p.parts in blankets))
    return _interned_rules(patterns, _parsed(outer.settings), outer.folds_case)


@lru_cache(maxsize=4096)
def inside(rules: Rules, text: bytes, repository: bytes | None) -> Rules:
    """Adds a folder's own .gitignore to the rules that reach it."""
    inherited = rules.patterns if repository is None else _parsed(repository)
    return _interned_rules(inherited + _parsed(text), rules.settings, rules.folds_case)


@lru_cache(maxsize=16384)
def below(rules: Rules, name: str) -> Rules:
    """Returns the rules that reach the subfolder of this name."""

    def advanced(patterns: _Patterns) -> _Patterns:
        onward = []
        for pattern in patterns:
            parts = pattern.parts
            if parts[0] == _DEEP:
                onward.append(pattern)
                parts = parts[1:]
            if parts[1:] and _compiled(_translated(parts[0]), rules.flags).fullmatch(subject):
                onward.append(pattern._replace(parts=parts[1:]))
        # Of equal patterns only the last, which is the strongest, is kept.
        return tuple(dict.fromkeys(reversed(onward)))[::-1]

    subject = _subject(name)
    return _interned_rules(advanced(rules.patterns), advanced(rules.settings), rules.folds_case)


def _subject(name: str) -> str:
    return (name if name.isascii() else os.fsencode(name).decode("latin-1")) + _END


def _parsed(text: bytes) -> _Patterns:
    return tuple(_patterns(text.removeprefix(BOM_UTF8).decode("latin-1")))


def _patterns(text: str) -> Iterator[_Pattern]:
    for whole in text.split("\n"):
        padded = whole.removesuffix("\r")
        line = padded.rstrip(" ")
        backslashes = len(line) - len(line.rstrip("\\"))
        if line != padded and backslashes % 2:
            # The first of the trailing spaces was escaped.
            line += " "
        glob = line.removeprefix("!").removesuffix("/")
        if not glob or line.startswith("#"):
            continue
        # A pattern without a slash matches at any depth.
        anchored = glob.removeprefix("/") if "/" in glob else f"{_DEEP}/{glob}"
        parts: list[str] = []
        for part in anchored.split("/"):
            is_deep = part.startswith(_DEEP) and not part.strip("*")
            if not is_deep:
                parts.append(part)
            elif parts[-1:] != [_DEEP]:
                parts.append(_DEEP)
        if parts[-1] == _DEEP:
            parts.append("*")
        yield _Pattern(tuple(parts), not line.startswith("!"), line.endswith("/"))


@lru_cache(maxsize=4096)
def _translated(part: str) -> str:
    """Translates one part of a pattern to an expression without groups. A malformed part matches
    nothing."""
    if not any(special in part for special in "*?[\\"):
        return re.escape(part + _END)
    # Imported late: it takes longer than a snapshot, and many workspaces have no wildcard.
    from pathspec import GitIgnoreSpec

    for name, members in _CLASSES.items():
        part = part.replace(name, members)
    try:
        with _without_warnings(part):
            (pattern,) = GitIgnoreSpec.from_lines([f"/{part}{_END}"]).patterns
    except (ValueError, re.error):
        return _NOTHING
    expression = getattr(pattern, "regex", None)
    return re.sub(r"\(\?P<\w+>", "(?:", expression.pattern) if expression else _NOTHING


@lru_cache(maxsize=1024)
def _compiled(expression: str, flags: int) -> re.Pattern[str]:
    with _without_warnings(expression):
        return re.compile(expression, flags)


def _without_warnings(text: str) -> AbstractContextManager[object]:
    """Silences Python's warning about sets such as `[[a]`, which would appear in the agent's
    output. That affects every thread, so it is done only for text that could cause the warning."""
    is_odd = re.search(r"\[[!^]?\[|--|&&|~~|\|\|", text)
    return warnings.catch_warnings(action="ignore") if is_odd else nullcontext()
