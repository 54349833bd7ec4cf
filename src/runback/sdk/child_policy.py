"""Carries a run's policy into the Python processes that the agent starts.

Such a process cannot add steps to the run or ask a person. It is sent a grant, which holds the
policy, and builds from the grant a run that is already closed. Its tools are then checked like any
work that has outlived its run: a call that the policy would hold for approval or refuse is denied,
and any other call is a plain call.

A command gets the grant in its environment. A worker of `multiprocessing` gets it with its start-up
data, and again with each function to call, because a fork server or a pool may be older than the
run.
"""

from __future__ import annotations

import functools
import inspect
import os
import runpy
import shlex
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from runback.capture import installation
from runback.capture.adapters import ADAPTERS
from runback.capture.functions import instrument
from runback.core.codec import encode
from runback.core.log.entries import RunStarted
from runback.core.policy.rules import Policy
from runback.core.replay.modes.record import RecordMode
from runback.core.settings import DEFAULTS, Settings
from runback.core.values.hashing import Value
from runback.runtime.base import context, patching
from runback.runtime.base.context import GRANT_VARIABLE, entered
from runback.runtime.base.environment import runback_import_paths
from runback.runtime.pipeline.definitions import decorated_names
from runback.runtime.state import process_runs
from runback.runtime.state.process_runs import originating_task
from runback.runtime.state.run import RunContext
from runback.runtime.state.task import TaskContext, current_task, main_task

_BOOT = Path(__file__).with_name("policy_boot")


class _Grant(msgspec.Struct):
    run: str
    settings: Settings
    known_tools: list[str]
    script: str | None
    """The agent's main file, for a worker that loads it under another name."""
    modules: list[str]
    frameworks: list[str]
    """Importing one of these, or of `modules`, makes the child load Runback."""
    packages: list[str]
    """Where the child finds Runback, if its own environment has none."""


@functools.cache
def install() -> None:
    """Hooks the ways to start a process, so that each passes the grant on."""
    patching.patch(subprocess.Popen, "_execute_child", _execute_child)
    if os.name == "posix":
        patching.patch(os, "system", _system)
    patching.when_imported("multiprocessing.spawn", _hook_spawning)
    patching.when_imported("multiprocessing.pool", _hook_pool)
    patching.when_imported("concurrent.futures.process", _hook_executor)


def _adapted_frameworks() -> list[str]:
    """Returns the packages whose tools an adapter can check against the policy."""
    adapted = [library for library, adapter in ADAPTERS if adapter.startswith("frameworks.")]
    return sorted({library.partition(".")[0] for library in adapted})


def _current_grant(*, is_for_worker: bool = False) -> str | None:
    task = originating_task()
    if task is None or task.run.mode.policy.version is None:
        return None
    return _grant_of(task, is_for_worker=is_for_worker)


def policy_variables(run: RunContext, python_path: str | None) -> dict[str, str]:
    """Passes the policy to any Python process that a command behind the proxy starts.

    Args:
        run: The command's run.
        python_path: The command's own PYTHONPATH.

    Returns:
        The variables to add to the command's environment. There are none without a policy.
    """
    if run.settings.policy_version is None:
        return {}
    return {GRANT_VARIABLE: _grant_of(main_task(run)), "PYTHONPATH": _path_with_boot(python_path)}


def variables_before_run(run_id: str, settings: Settings) -> dict[str, str]:
    """Like `policy_variables`, for a wrapper, whose run starts only when its agent does.

    Args:
        run_id: The id that the run has, or will have.
        settings: The run's settings.

    Returns:
        The variables to add to the wrapper's environment.
    """
    if settings.policy_version is None:
        return {}
    return policy_variables(_run_without_journal(run_id, settings), os.environ.get("PYTHONPATH"))


def _run_without_journal(run_id: str, settings: Settings) -> RunContext:
    nothing = Value.of(encode(None)).ref
    mode = RecordMode(run_id)
    mode.policy = Policy(settings, marked=decorated_names)
    run = RunContext(RunStarted(run_id, "", 0, nothing, nothing), mode, settings)
    run.control.is_closed = True
    return run


def _grant_of(task: TaskContext, *, is_for_worker: bool = False) -> str:
    run = task.run
    tools = DEFAULTS.with_policy_of(run.settings).tools
    modules = set()
    for name, rule in run.settings.tools.items():
        if rule.function and rule.has_policy:
            tools[name] = replace(tools[name], function=rule.function)
            modules.add(rule.function.partition(":")[0].partition(".")[0])
    # A tool's processes share its approval, so one of them may call that same tool.
    for step in task.step.lineage() if task.step else ():
        if not {"approved_by", "approved_in"}.isdisjoint(step.record.facts):
            tools[step.call.name] = DEFAULTS.tool(step.call.name)

    main = getattr(sys.modules.get("__main__"), "__file__", None)
    grant = _Grant(
        run=run.id,
        settings=Settings(tools=tools, authority=run.settings.authority),
        known_tools=[name for name in tools if run.mode.policy.knows(name)],
        script=main if is_for_worker else None,
        modules=sorted(modules),
        frameworks=_adapted_frameworks(),
        packages=runback_import_paths(),
    )
    return msgspec.json.encode(grant).decode()


@functools.lru_cache(maxsize=16)
def _task_under(text: str) -> TaskContext:
    grant = msgspec.json.decode(text, type=_Grant)
    install()
    installation.install()
    run = _run_without_journal(grant.run, grant.settings)
    run.mode.policy.known_tools.update(grant.known_tools)
    instrument.watch_tools(grant.settings, grant.script)
    return main_task(run)


def adopt(text: str) -> None:
    """Puts this process's tools under a parent's policy from now on.

    Args:
        text: The grant, as JSON.
    """
    process_runs.inherited_task = _task_under(text)


def adopt_from_environment() -> None:
    """Adopts the grant in the environment, if there is one and none has been adopted yet."""
    if process_runs.inherited_task is None and GRANT_VARIABLE in os.environ:
        adopt(os.environ[GRANT_VARIABLE])


def with_inherited_policy(settings: Settings) -> Settings:
    """Gives a run in a child process its parent's policy, unless it has a policy of its own.

    Args:
        settings: The run's own settings.

    Returns:
        The settings that apply.
    """
    text = os.environ.get(GRANT_VARIABLE)
    if text is None or settings.policy_version is not None:
        return settings
    inherited = msgspec.json.decode(text, type=_Grant).settings
    authority = replace(inherited.authority, identity=settings.authority.identity)
    return settings.with_policy_of(replace(inherited, authority=authority))


def _path_with_boot(path: str | None) -> str:
    places = [place for place in (path or "").split(os.pathsep) if place]
    if str(_BOOT) not in places:
        places.insert(0, str(_BOOT))
    return os.pathsep.join(places)


def _execute_child(execute: Callable[..., None], *args: Any) -> None:
    grant = _current_grant()
    if grant is None:
        execute(*args)
        return
    call = inspect.signature(execute).bind(*args)
    given = os.environ if call.arguments["env"] is None else call.arguments["env"]
    environment = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
    environment |= {
        GRANT_VARIABLE: grant,
        "PYTHONPATH": _path_with_boot(environment.get("PYTHONPATH")),
    }
    call.arguments["env"] = environment
    execute(*call.args)


def _system(system: Callable[..., int], command: Any) -> int:
    grant = _current_grant()
    if grant is None:
        return system(command)
    path = _path_with_boot(os.environ.get("PYTHONPATH"))
    exports = f"export {GRANT_VARIABLE}={shlex.quote(grant)} PYTHONPATH={shlex.quote(path)}"
    return system(f"{exports}; {os.fsdecode(command)}")


class _WorkerBoot:
    """Runs the boot file in the worker that unpickles it, which may not yet find Runback."""

    def __init__(self, grant: str) -> None:
        self._grant = grant

    def __reduce__(self) -> tuple[Any, ...]:
        return runpy.run_path, (str(_BOOT / "sitecustomize.py"), {"GRANT": self._grant})


def _hook_spawning(module: Any) -> None:
    def prepare(get_data: Callable[..., dict[str, Any]], name: str) -> dict[str, Any]:
        data = get_data(name)
        if grant := _current_grant(is_for_worker=True):
            data["runback"] = _WorkerBoot(grant)
        return data

    patching.patch(module, "get_preparation_data", prepare)


def _hook_pool(module: Any) -> None:
    def submit(original: Callable[..., Any], pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(pool, module.ThreadPool):
            return original(pool, *args, **kwargs)
        if args:
            return original(pool, _with_grant(args[0]), *args[1:], **kwargs)
        return original(pool, _with_grant(kwargs.pop("func")), **kwargs)

    for method in ("apply_async", "_map_async", "imap", "imap_unordered"):
        patching.patch(module.Pool, method, submit)


def _hook_executor(module: Any) -> None:
    def submit(original: Any, pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return original(pool, _with_grant(function), *args, **kwargs)

    patching.patch(module.ProcessPoolExecutor, "submit", submit)


def _with_grant(function: Callable[..., Any]) -> Callable[..., Any]:
    grant = _current_grant(is_for_worker=True)
    # Under `record`, no pool is older than the run, and its workers may not find Runback.
    if grant is None or context.process_task is not None:
        return function
    return functools.partial(_call_under_grant, grant, function)


def _call_under_grant(
    grant: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    # A worker that was forked from a replay has to stay in it, or it would perform effects.
    with entered(current_task() or _task_under(grant)):
        return function(*args, **kwargs)
