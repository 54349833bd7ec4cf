"""Runs what Python's command line names, as Python itself would."""

from __future__ import annotations

import builtins
import linecache
import os
import runpy
import sys
import textwrap
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib.machinery import BuiltinImporter, SourceFileLoader
from types import ModuleType, TracebackType

from runback.core.errors import Stop
from runback.runtime.base import context, environment
from runback.runtime.base.call_sites import is_users
from runback.runtime.base.commands import PythonCommand, read_arguments

_INHERITED_FLAGS = set("bBOPqsu")
_exit = os._exit
"""The original function, taken before a run patches it."""
_exit_status: int | None = None


def parse(words: Sequence[str]) -> PythonCommand | None:
    """Returns None for a command line that a fork cannot imitate."""
    command = read_arguments(words)
    if command.target and _INHERITED_FLAGS.issuperset(command.flags):
        return command
    return None


def enter(words: Sequence[str]) -> PythonCommand:
    """Makes this process look as it would have just after a start with these words."""
    program = parse(words[1:])
    assert program
    sys.orig_argv[:] = words
    sys.argv[:] = [program.switch or program.target, *program.arguments]
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__loader__=BuiltinImporter, __builtins__=builtins)
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    return program


def runner(program: PythonCommand) -> Callable[[], object]:
    target, names = program.target, vars(sys.modules["__main__"])
    if not sys.flags.safe_path:
        first = {"-m": os.getcwd(), "-c": "", "": os.path.dirname(os.path.realpath(target))}
        sys.path.insert(0, first[program.switch])
    if program.switch == "-m":
        return partial(runpy._run_module_as_main, target)  # type: ignore[attr-defined]
    if program.switch == "-c":
        if sys.version_info >= (3, 14):
            target = textwrap.dedent(target)
        if sys.version_info >= (3, 13):
            linecache.cache["<string>"] = len(target), None, target.splitlines(True), "<string>"
        return lambda: exec(compile(target, "<string>", "exec", dont_inherit=True), names)
    file = os.path.join(os.getcwd(), target)
    loader = SourceFileLoader("__main__", file)
    names.update(__file__=file, __loader__=loader)
    if sys.version_info < (3, 15):
        names["__cached__"] = None
    source = loader.get_data(file)
    return lambda: exec(compile(source, file, "exec", dont_inherit=True), names)


def without_our_frames(trace: TracebackType | None) -> TracebackType | None:
    trace = trace and trace.tb_next
    return trace.tb_next if trace and trace.tb_frame.f_code.co_filename == __file__ else trace


def note_end(error: BaseException | None) -> None:
    """Notes the status with which Python is going to exit, where that is certain."""
    global _exit_status
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            _exit_status = (error.code or 0) & 0xFF
    elif error is None:
        _exit_status = 0
    elif isinstance(error, Exception | Stop):
        _exit_status = 1


def exit_without_teardown() -> None:
    """Ends the process now, unless the agent has a `__del__`, or may have real files to flush.

    Python would take every object apart, and so copy every page that the process still shares.
    """
    task = context.process_task
    if _exit_status is None or task is None or task.run.mode.allows_effects:
        return
    for name in environment.sources():
        values = list(getattr(sys.modules.get(name), "__dict__", {}).values())
        for cls in (value for value in values if issubclass(type(value), type)):
            destructor = getattr(vars(cls).get("__del__"), "__code__", None)
            if destructor and is_users(destructor.co_filename):
                return
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
    _exit(_exit_status)
