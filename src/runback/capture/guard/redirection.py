"""Puts the overlay's operations in the place of Python's file functions.

That happens when a process starts its first rerun, so a process that only records pays nothing.
Each replacement asks `current_overlay()` first, and calls the original where there is none.
"""

from __future__ import annotations

import functools
import io
import os
import sqlite3
import sys
import tempfile
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from types import BuiltinMethodType, FrameType, FunctionType, ModuleType
from typing import Any

from runback.capture.guard import handles, operations
from runback.capture.guard.containment import current_overlay, database_overlay
from runback.capture.guard.overlay import Overlay
from runback.runtime.base import call_sites, context, patching
from runback.runtime.base.context import entered, unrecorded
from runback.runtime.state.process_runs import originating_task

Original = Callable[..., Any]

_READING: dict[str, Original] = {
    **dict.fromkeys(("stat", "statvfs", "getxattr", "listxattr"), operations.read),
    **dict.fromkeys(("lstat", "readlink"), operations.read_link),
    **dict.fromkeys(("getcwd", "getcwdb"), operations.getcwd),
    "access": operations.access,
    "listdir": operations.listdir,
    "scandir": operations.scandir,
    "chdir": operations.chdir,
}
_CHANGING: dict[str, Original] = {
    **dict.fromkeys(("mkdir", "mkfifo", "mknod"), operations.create),
    **dict.fromkeys(("remove", "unlink"), operations.remove),
    **dict.fromkeys(("rename", "replace"), operations.rename),
    **dict.fromkeys(("chmod", "chown", "utime", "chflags"), operations.change_metadata),
    **dict.fromkeys(("setxattr", "removexattr"), operations.change_metadata),
    "fchmod": operations.by_way_of("chmod"),
    "fchown": operations.by_way_of("chown"),
    "lchmod": operations.by_way_of("chmod", follow_symlinks=False),
    "lchown": operations.by_way_of("chown", follow_symlinks=False),
    "open": operations.open_descriptor,
    "truncate": operations.truncate,
    "rmdir": operations.rmdir,
    "symlink": operations.symlink,
    "link": operations.link,
}
_WRITING_TO_A_DESCRIPTOR = ("write", "writev", "pwrite", "pwritev", "ftruncate", "sendfile")
_FEATURE_SETS = ("dir_fd", "fd", "follow_symlinks", "effective_ids")
# These keep file functions in classes and in default arguments.
_KEEPERS = ("glob", "pathlib", "shutil", "tempfile")
_DATABASE_OBJECTS = (sqlite3.Connection, sqlite3.Cursor)
_DBM_ENDINGS = ("", ".db", ".dir", ".pag")

_replacements: dict[int, _RedirectedFunction] = {}
"""Each replacement, by the id of the original function."""


class _RedirectedFunction:
    """Replaces a built-in function. Like one, it does not become a method in a class."""

    def __init__(self, original: Original, around: Original) -> None:
        functools.update_wrapper(self, original)
        self._original = original
        self._around = around

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._around(self._original, *args, **kwargs)
        except OSError as problem:
            # Like the built-in function's, its traceback ends at the caller.
            problem.__traceback__ = None
            raise

    def __reduce__(self) -> str:
        return self._original.__name__

    def __repr__(self) -> str:
        return repr(self._original)


def install() -> None:
    for name, operation in _READING.items():
        replace(os, name, functools.partial(_read, operation))
    for name, operation in _CHANGING.items():
        replace(os, name, functools.partial(_change, operation))
    for name in _WRITING_TO_A_DESCRIPTOR:
        replace(os, name, _write)
    replace(os, "close", _close)
    replace(io, "open", _open)
    replace(io, "open_code", functools.partial(_read, operations.read))
    patching.patch(tempfile, "_sanitize_params", _choose_temporary_folder)
    patching.patch(SourceFileLoader, "set_data", _write_bytecode)
    for module in ("dbm.gnu", "dbm.ndbm"):
        patching.when_imported(module, lambda dbm: patching.patch(dbm, "open", _open_dbm))


def intercept(module: ModuleType, name: str, outer: Original) -> None:
    """Has calls of a replaced function go to `outer(call, ...)` first."""
    replacement = getattr(module, name, None)
    if isinstance(replacement, _RedirectedFunction):
        call = functools.partial(replacement._around, replacement._original)
        replacement._around = lambda _, /, *args, **kwargs: outer(call, *args, **kwargs)


def replace(module: ModuleType, name: str, around: Original) -> None:
    original = getattr(module, name, None)
    if original is None:
        return
    replacement = _replacements[id(original)] = _RedirectedFunction(original, around)
    setattr(module, name, replacement)
    for feature in _FEATURE_SETS:
        functions = getattr(os, f"supports_{feature}")
        if original in functions:
            functions.add(replacement)


def update_references() -> None:
    """Replaces the references in code that has already done `from os import remove`.

    The audit hook in `reruns` refuses a change through any reference that is missed here.
    """
    for name, module in sys.modules.copy().items():
        if type(module) is not ModuleType:
            continue
        _update_attributes(module)
        file = vars(module).get("__file__")
        is_users = isinstance(file, str) and call_sites.is_users(file)
        if is_users or name.partition(".")[0] in _KEEPERS:
            for member in _definitions(module):
                _update_attributes(member)
    # A `FileHandler` keeps `open`, to have it while the interpreter shuts down.
    for reference in list(getattr(sys.modules.get("logging"), "_handlerList", ())):
        if handler := reference():
            _update_attributes(handler)


def _definitions(module: ModuleType) -> Iterator[Any]:
    """Yields the functions, classes and methods that a module defines."""
    for member in list(vars(module).values()):
        is_class = issubclass(type(member), type)
        if (is_class or type(member) is FunctionType) and member.__module__ == module.__name__:
            yield member
            yield from (each for each in vars(member).values() if type(each) is FunctionType)


def _update_attributes(owner: Any) -> None:
    for name, value in vars(owner).copy().items():
        function = value.__func__ if type(value) is staticmethod else value
        if id(function) in _replacements:
            setattr(owner, name, _replacements[id(function)])
        elif type(value) is BuiltinMethodType and type(value.__self__) in _DATABASE_OBJECTS:
            setattr(owner, name, getattr(value.__self__, value.__name__))
    if type(owner) is FunctionType and owner.__defaults__:
        owner.__defaults__ = tuple(_replacements.get(id(each), each) for each in owner.__defaults__)


def _read(operation: Original, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    overlay = current_overlay()
    if overlay is None or overlay.is_empty:
        return original(*args, **kwargs)
    return _run(operation, overlay, original, args, kwargs)


def _change(operation: Original, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    overlay = current_overlay()
    if overlay is None:
        return original(*args, **kwargs)
    return _run(operation, overlay, original, args, kwargs)


def _run(
    operation: Original,
    overlay: Overlay,
    original: Original,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Runs an operation unrecorded. Only the original runs as the agent's, for the audit hook to
    see."""
    agents_task = originating_task()

    def call_original(*located: Any, **options: Any) -> Any:
        with entered(agents_task):
            return original(*located, **options)

    try:
        with unrecorded():
            return operation(overlay, call_original, *args, **kwargs)
    except OSError as problem:
        # The agent may pass the message on to its model, so it must be the recording's.
        names = [os.fspath(arg) for arg in args[:2] if isinstance(arg, str | bytes | os.PathLike)]
        if names:
            problem.filename = names[0]
        if len(names) == 2 and operation is not operations.change_metadata:
            problem.filename2 = names[1]
        raise


def _open(original: Original, /, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    overlay = current_overlay()
    if overlay is None:
        return original(file, mode, *args, **kwargs)
    # With an opener, the file object keeps the agent's name for the file.
    positional = args[:5]
    users_opener = args[5] if len(args) > 5 else kwargs.get("opener")

    def opener(path: Any, flags: int) -> int:
        return users_opener(path, flags) if users_opener else os.open(path, flags, 0o666)

    opened = original(file, mode, *positional, **{**kwargs, "opener": opener})
    handles.take_over(opened, may_cross=overlay.can_be_lifted or not is_the_whole_process())
    return opened


def is_the_whole_process() -> bool:
    """Whether this process was started for the run, so that no other code comes after it."""
    running = originating_task()
    return bool(running and context.process_task and running.run is context.process_task.run)


def is_redirected_open(frame: FrameType | None) -> bool:
    """Whether this frame calls `open` with an opener that will raise an audit event of its own."""
    return frame is not None and frame.f_code is _open.__code__


def _write(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], int):
        if original.__name__ == "write" and len(args) == 2 and handles.finish_write(*args):
            return memoryview(args[1]).nbytes
        args = handles.descriptor_in(current_overlay(), args[0]), *args[1:]
    return original(*args, **kwargs)


def _close(original: Original, /, fd: int) -> Any:
    handles.forget(fd)
    return original(fd)


def _choose_temporary_folder(original: Original, prefix: Any, suffix: Any, folder: Any) -> Any:
    """Puts a rerun's temporary files in a real folder inside its private folder.

    Native code and child processes have to find such a file where its name says.
    """
    overlay = current_overlay()
    # A live step or an undo may need it later, when the private folder is gone.
    if overlay is None or folder is not None or overlay.is_taken_over:
        return original(prefix, suffix, folder)
    folder = os.path.join(os.path.dirname(overlay.folder), "tmp")
    if isinstance(prefix, bytes) or isinstance(suffix, bytes):
        folder = os.fsencode(folder)
    return original(prefix, suffix, folder)


def _write_bytecode(original: Original, *args: Any, **kwargs: Any) -> None:
    """Skips the bytecode cache in a rerun, since the private copy is thrown away."""
    if current_overlay() is None:
        original(*args, **kwargs)


def _open_dbm(original: Original, filename: Any, flag: str = "r", *args: Any) -> Any:
    """Opens the private copy of a `dbm` database, as `shelve` uses. Its files are opened in C."""
    overlay = database_overlay()
    if overlay is None:
        return original(filename, flag, *args)
    with unrecorded():
        path = operations.resolve(overlay, filename, to_change=True)
        for ending in _DBM_ENDINGS:
            overlay.database(path + ending, overlay.copy_whole_file)
        return original(overlay.locate(path), flag, *args)
