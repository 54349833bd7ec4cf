"""Detects a check that reads a file which the fork changed only in its private copy.

The real file says nothing about the fork, so the verdict of such a check would be wrong. An audit
hook sees each file that Python opens. For other programs, and for tests such as whether a file
exists, the check's own text is searched for the name of the file.
"""

from __future__ import annotations

import os
import re
import sqlite3
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any
from urllib.parse import unquote, urlsplit

from runback.runtime.base import patching

_BOOT = str(Path(__file__).with_name("boot"))
_MAX_SCRIPT_BYTES = 100_000

_opened: ContextVar[list[str] | None] = ContextVar("opened by the check", default=None)


def named_in(check: object, paths: Collection[str]) -> str | None:
    """Returns a path whose file name appears in the check's text, if there is one."""
    if not paths:
        return None
    text = _text_of_command(check) if isinstance(check, str) else _text_of_function(check)
    for path in paths:
        name = re.escape(os.path.basename(path))
        # A name such as `output` is also an ordinary word, and a key of the run. It counts only
        # as part of a path, or as a word of the command line itself.
        if re.search(rf"/{name}(?![\w.-])", text):
            return path
        if "." in name and re.search(rf"(?<![\w.-]){name}(?![\w.-])", text):
            return path
        if isinstance(check, str) and re.search(rf"[\s<]{name}(?![^\s/;|)])", check):
            return path
    return None


def _text_of_command(command: str) -> str:
    """Returns the command, with the text of the scripts that it names."""
    texts = [command]
    for word in re.findall(r"[^\s;|&<>()'\"]+", command):
        with suppress(OSError, ValueError):
            if os.path.isfile(word) and os.path.getsize(word) <= _MAX_SCRIPT_BYTES:
                texts.append(Path(word).read_text(encoding="utf-8"))
    return "\n".join(texts)


def _text_of_function(function: object) -> str:
    """Returns the function's string constants."""
    constants = [getattr(function, "__code__", None)]
    for constant in constants:
        if isinstance(constant, CodeType):
            constants += constant.co_consts
    return "\n".join(constant for constant in constants if isinstance(constant, str))


@contextmanager
def watching(paths: Collection[str]) -> Iterator[tuple[list[str], dict[str, str] | None]]:
    """Watches which of `paths` are opened.

    Yields a list and an environment. After the block, the list holds the paths that were opened in
    this context, or by a Python process that was started with that environment.
    """
    if not paths:
        yield [], None
        return
    _install()
    opened: list[str] = []
    token = _opened.set(opened)
    with tempfile.TemporaryDirectory(prefix="runback-") as folder:
        log = Path(folder, "opened")
        log.touch()
        inherited = os.environ.get("PYTHONPATH")
        search_path = f"{_BOOT}{os.pathsep}{inherited}" if inherited else _BOOT
        try:
            yield opened, {**os.environ, "PYTHONPATH": search_path, "RUNBACK_CHECK_LOG": str(log)}
        finally:
            _opened.reset(token)
        fields = os.fsdecode(log.read_bytes()).split("\0")
        for directory, name in zip(fields[::2], fields[1::2], strict=False):
            opened.append(_real_path(name, directory))
    opened[:] = [path for path in opened if path in paths]


def _real_path(name: str, directory: str = ".") -> str:
    if name.startswith("file:"):
        name = unquote(urlsplit(name).path)
    return os.path.realpath(os.path.join(directory, name))


@cache
def _install() -> None:
    sys.addaudithook(_note_opening)
    # A function may use a connection that is open already.
    execute = sqlite3.Cursor.execute

    def note_databases(original: Callable[..., Any], owner: Any, *args: Any) -> Any:
        opened = _opened.get()
        if opened is not None:
            connection = owner.connection if isinstance(owner, sqlite3.Cursor) else owner
            rows = execute(sqlite3.Cursor(connection), "PRAGMA database_list").fetchall()
            opened += [os.fsdecode(file) for _, _, file in rows]
        return original(owner, *args)

    for cls in (sqlite3.Connection, sqlite3.Cursor):
        patching.patch_builtin_type(cls, "execute", note_databases)


def _note_opening(event: str, args: tuple[Any, ...]) -> None:
    is_read = event == "open" and not args[2] & os.O_WRONLY
    if is_read or event == "sqlite3.connect":
        opened = _opened.get()
        if opened is not None and not isinstance(args[0], int):
            opened.append(_real_path(os.fsdecode(args[0])))
