"""Records a function that the user named in `runback.toml` or with `record --each`.

The function object itself gets new code, which forwards to a wrapper. Replacing the module's
attribute would miss every reference that exists by then: a table of tools, a web framework's route,
a `from shop import refund`.
"""

from __future__ import annotations

import functools
import inspect
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import FrameType, FunctionType
from typing import Any

from runback.core.errors import Error
from runback.core.settings import Settings
from runback.core.stored_names import SCRIPT_MODULE
from runback.runtime.base import call_sites, patching
from runback.runtime.base.commands import read_arguments
from runback.runtime.base.fingerprints import source_of
from runback.runtime.pipeline.begin import begin_step
from runback.runtime.pipeline.begun_step import BegunStep
from runback.runtime.pipeline.definitions import Definition, note_names
from runback.runtime.pipeline.denials import check_policy_outside_run
from runback.runtime.pipeline.functions import FunctionCall
from runback.runtime.pipeline.wrappers import is_marked, mark, wrap
from runback.runtime.state.process_runs import note_unrecordable, report_unrecordable
from runback.runtime.state.run import RunContext
from runback.runtime.state.task import current_task

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]

_SCRIPT_NAMES = ("__main__", "__mp_main__", SCRIPT_MODULE)
"""What a script is called: by Python, in a worker of `multiprocessing`, and in a rerun."""
_NO_SUCH_FUNCTION = "{} is to be recorded, but there is no such Python function"

_watched: dict[str, Wrap] = {}
_in_script: dict[str, Wrap] = {}
found: set[str] = set()
"""The references whose functions have been instrumented."""


def watch_tools(settings: Settings, script: str | None) -> None:
    for name, rule in settings.tools.items():
        if rule.function:
            watch(rule.function, functools.partial(_as_tool, name), script)


def require_guarded(settings: Settings, script: str | None) -> None:
    """Raises `Error` if a tool has a policy, but the function that it names cannot be found.

    Such a function would not become a step, and so would run whatever its rule says.
    """
    scripts = [Path(w) for w in (*sys.orig_argv[1:], script or "") if w.endswith(".py")]
    for name, rule in settings.tools.items():
        is_due = rule.function and rule.has_policy and rule.function not in found
        if is_due and not _may_turn_up(str(rule.function), list(filter(os.path.isfile, scripts))):
            raise _unguarded(name, str(rule.function))


def _may_turn_up(reference: str, scripts: list[Path]) -> bool:
    """Whether the function may exist, as far as can be told without running the user's code."""
    module = reference.partition(":")[0]
    if own := [script for script in scripts if _goes_by(module, script)]:
        return any(_mentions(script, reference) for script in own)
    if module in sys.modules:
        return module == "__main__" or _function(reference, vars(sys.modules[module])) is not None
    package, *below = module.split(".")
    # The interpreter may not have put the script's folder on the path yet.
    folders = [os.getcwd(), *(str(script.resolve().parent) for script in scripts)]
    spec = PathFinder.find_spec(package, folders) or (find_spec(package) if package else None)
    for part in below:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    return spec is not None


def _goes_by(module: str, script: Path) -> bool:
    """Whether this module name may mean the script, which Python knows only as `__main__`."""
    *folders, stem = *Path(os.path.abspath(script)).parent.parts, script.stem
    paths = [[*folders, stem], folders] if stem == "__main__" else [[*folders, stem]]
    parts = module.split(".")
    return module == "__main__" or any(path[-len(parts) :] == parts for path in paths)


def _is_started(module: str, script: str | None) -> bool:
    """Whether the module is the script that this process runs.

    Any word of the command may be the script, since the command may start a profiler or a server.
    """
    words = [*sys.orig_argv[1:], script or ""]
    if main := read_arguments(sys.orig_argv[1:]).module:
        words += [main, f"{main}.__main__"]
    return any(module == word or _goes_by(module, Path(word)) for word in words)


def _mentions(script: Path, reference: str) -> bool:
    name = re.split("[:.]", reference)[-1]
    with suppress(OSError):
        return bool(re.search(rb"\b%b\b" % re.escape(name.encode()), script.read_bytes()))
    return False


def _unguarded(name: str, reference: str) -> Error:
    return Error(
        f"`function` in [tools.{name}] names {reference}, and no such Python function is found, "
        "so the rule would guard nothing.",
        "Fix the name in runback.toml, put the module's folder on PYTHONPATH, or decorate the "
        "function with @runback.effect.",
    )


def report_lost_functions(run: RunContext) -> None:
    """Reports the named functions that were never found.

    A misspelt module is never imported, so this is known only at the end of the run.
    """
    for rule in run.settings.tools.values():
        if rule.function and rule.function not in found and not _may_be_unused(rule.function):
            note_unrecordable(run, _NO_SUCH_FUNCTION.format(rule.function))


def _may_be_unused(reference: str) -> bool:
    package = reference.partition(":")[0].partition(".")[0]
    return reference not in _in_script and (package in sys.modules or bool(find_spec(package)))


def _as_tool(name: str, function: Callable[..., Any]) -> Any:
    definition = Definition(function, "tool", name, effect=True)
    note_names(definition)

    def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> BegunStep | None:
        def describe(run: RunContext) -> FunctionCall:
            call = FunctionCall(definition, args, kwargs)
            call.effect = run.settings.is_effect(name, True)
            call.is_unlabelled = True
            call.source = source_of(function)
            return call

        if task := current_task():
            return BegunStep(task.run, begin_step(task, describe(task.run)))
        check_policy_outside_run(describe)
        return None

    return wrap(function, begin)


def watch(reference: str, make: Wrap, script: str | None = None) -> None:
    """Wraps `module:function` with `make`, now or as soon as the function is defined."""
    module = reference.partition(":")[0]
    if reference not in _watched:
        _watched[reference] = make
        call_sites.add_users_package(module)
        if module != "__main__":
            patching.when_imported(module, lambda loaded: _require(reference, vars(loaded), make))
        if _is_started(module, script):
            _in_script[reference] = make
    _look_in_script(vars(sys.modules["__main__"]))
    if _in_script and not hasattr(sys.modules["__main__"], "__file__"):
        sys.settrace(_trace)


def _trace(frame: FrameType, event: str, _: object) -> Any:
    """Follows a script line by line until it defines the function. No import hook sees a script."""
    names = frame.f_globals
    if frame.f_code.co_name != "<module>" or names.get("__name__") not in _SCRIPT_NAMES:
        return None
    _look_in_script(names)
    if _in_script:
        return _trace
    sys.settrace(None)
    return None


def _look_in_script(names: dict[str, Any]) -> None:
    for reference, make in _in_script.copy().items():
        if _instrument(reference, names, make):
            del _in_script[reference]


def _require(reference: str, names: dict[str, Any], make: Wrap) -> None:
    if _instrument(reference, names, make):
        return
    # `python -m` imports a package first, and then runs the script that lies in it.
    scripts = (Path(folder, "__main__.py") for folder in names.get("__path__", ()))
    if reference in _in_script and any(_mentions(script, reference) for script in scripts):
        return
    task = current_task()
    if task and task.run.mode.is_live:
        for name, rule in task.run.settings.tools.items():
            if rule.function == reference and rule.has_policy:
                task.run.control.fail(_unguarded(name, reference))
    report_unrecordable(_NO_SUCH_FUNCTION.format(reference))


def _function(reference: str, names: dict[str, Any]) -> FunctionType | None:
    first, *rest = reference.partition(":")[2].split(".")
    function = names.get(first)
    for part in rest:
        function = inspect.getattr_static(function, part, None)
    function = getattr(function, "__func__", function)
    return function if isinstance(function, FunctionType) else None


def _instrument(reference: str, names: dict[str, Any], make: Wrap) -> bool:
    """Makes the function forward to its wrapper. Returns whether the function exists."""
    if (function := _function(reference, names)) is None:
        return False
    found.add(reference)
    if is_marked(function):
        return True
    original = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    original.__kwdefaults__ = function.__kwdefaults__
    for attribute in functools.WRAPPER_ASSIGNMENTS:
        setattr(original, attribute, getattr(function, attribute))
    vars(original).update(vars(function))
    function.__kwdefaults__ = {"_runback": make(original)}
    function.__code__ = _forwarder(function).replace(co_name=function.__name__)
    mark(function).__wrapped__ = original
    return True


def _forwarder(function: FunctionType) -> Any:
    """Returns code of the same kind as the function's, which passes its arguments to the wrapper.

    Python accepts the code only if it closes over as many variables as the function does.
    """
    call = "_runback(*args, **kwargs)"
    if inspect.isasyncgenfunction(function):
        prefix = "async "
        body = f"async for part in {call}: yield part"
    elif inspect.iscoroutinefunction(function):
        prefix = "async "
        body = f"return await {call}"
    elif inspect.isgeneratorfunction(function):
        prefix = ""
        body = f"return (yield from {call})"
    else:
        prefix = ""
        body = f"return {call}"
    cells = ", ".join(f"cell{index}" for index in range(len(function.__code__.co_freevars)))
    source = (
        f"def outer({cells}):\n"
        f" {prefix}def forward(*args, _runback, **kwargs):\n"
        f"  if False: [{cells}]\n"
        f"  {body}\n"
    )
    code = compile(source, __file__, "exec")
    for _ in range(2):
        code = next(constant for constant in code.co_consts if inspect.iscode(constant))
    return code
