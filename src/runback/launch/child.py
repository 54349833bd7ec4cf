"""Attaches Runback inside the agent's process, and reports to the launcher when the process ends.

`attach` runs before any of the agent's code. It reads the `RunSpec` from the handoff folder, starts
the run, and makes that run the current one for the whole process.
"""

from __future__ import annotations

import _thread
import atexit
import importlib
import os
import re
import socket
import sys
import time
from contextlib import suppress
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from traceback import format_exception_only
from types import ModuleType, TracebackType
from typing import NoReturn

import msgspec

from runback.capture.functions import instrument
from runback.core.errors import Error, Stop
from runback.core.log.diagnostics import Gap, RunDiagnostics
from runback.core.policy.guard_levels import refusal_in
from runback.core.stored_names import SCRIPT_MODULE, name_of
from runback.isolation import network_namespace
from runback.launch import fencing, handoff, wrapped_agent
from runback.launch.base_imports import BaseCodeFinder
from runback.launch.inprocess import call_agent, report_of
from runback.launch.scratch_workspace import CurrentCodeFinder
from runback.runtime.base import call_sites, context, environment, private_folder
from runback.runtime.base.commands import read_arguments
from runback.runtime.base.concurrency import is_interruption
from runback.runtime.base.configuration import find_settings
from runback.runtime.base.specs import ForkSpec, RecordSpec, RerunSpec, RunReport, RunSpec
from runback.runtime.extensions.workspace.observer import workspace_of
from runback.runtime.pipeline.lifecycle import finish_run, note_fatal_error
from runback.runtime.state.run import RunContext
from runback.runtime.state.task import main_task
from runback.sdk import agents, child_policy
from runback.sdk.bootstrap import install_hooks, start_again, start_recording
from runback.sdk.workspaces import check_workspace
from runback.store import use_relay

_SECONDS_TO_UNWIND = 3
_exit = os._exit


def attach(folder: str, inherited: dict[str, str], line: socket.socket | None = None) -> None:
    """Starts the run.

    `inherited` has the variables that make a Python process attach. A process that is to park has
    a `line` to the launcher.
    """
    spec = msgspec.msgpack.decode(Path(folder, handoff.SPEC).read_bytes(), type=RunSpec)
    if spec.relay:
        use_relay(spec.store, spec.relay)
    _add_entry_point_to_users_code()
    if isinstance(spec, RecordSpec) and spec.each:
        _attach_to_server(spec, folder, inherited)
        return
    wrapper = wrapped_agent.wrapper_of(folder)
    guards = fencing.contain_this_process(spec, folder, wrapper)
    if wrapper is None:
        network_namespace.die_with_parent()
    else:
        wrapped_agent.follow_launcher(folder, wrapper)
        if not isinstance(spec, RecordSpec) and spec.path_mapping:
            wrapped_agent.enter_copy(spec.path_mapping)
    script_gap = wrapper and wrapped_agent.script_gap(wrapper)
    earlier_attempts = network_namespace.attempts() if guards.has_namespace else 0
    run = _start_or_exit(spec, folder, wrapper)
    if script_gap:
        run.recorder.note_gap(script_gap)
    run.mode.diagnostics.guard = guards.network
    run.mode.diagnostics.file_guard = guards.files
    private_folder.redirect_children()
    if guards.has_namespace:
        run.extensions.at_agent_end(partial(_report_network_attempts, run, earlier_attempts))
    if not isinstance(spec, RecordSpec):
        _prepare_imports(spec, run)
    if isinstance(spec, ForkSpec) and spec.change.fault and "experiment" in spec.tags:
        _discard_errors()
    hooks = _ProcessHooks(run, folder)
    hooks.install()
    if line and isinstance(spec, ForkSpec):
        from runback.launch.parked.parking import ParkingObserver

        run.extensions.add_observer(ParkingObserver(run, spec, line, hooks))
    if run.mode.diagnostics.stopped:
        # This is the hooked `_exit`, which writes the report first.
        os._exit(3)
    scout_file = Path(folder, handoff.SCOUT)
    if scout_file.exists():
        from runback.launch.warm.scouting import scout

        scout(run, scout_file.read_bytes())
    context.process_task = main_task(run)
    context.CURRENT_TASK.set(main_task(run))


def _discard_errors() -> None:
    """Most forks of a sweep end in a traceback, and the fork's outcome has its error."""
    if not os.environ.get("RUNBACK_LOG"):
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)


def _start_or_exit(spec: RunSpec, folder: str, wrapper: handoff.Wrapper | None) -> RunContext:
    try:
        if isinstance(spec, RecordSpec) and wrapper:
            return start_recording(*wrapped_agent.describe(spec, wrapper))
        if isinstance(spec, RecordSpec):
            return start_recording(spec, environment.describe_launch(spec.command))
        return start_again(spec)
    except Error as error:
        _fail(folder, error)


def _fail(folder: str, error: Error) -> NoReturn:
    _write_report_file(folder, RunReport(RunDiagnostics(failure=(error.message, error.hint))))
    _exit(2)


def _prepare_imports(spec: RerunSpec, run: RunContext) -> None:
    assert run.replayer
    launch = run.replayer.recording.launch
    if launch.each:
        # A script is traced until it defines the function. For a module that would never end.
        script = launch.file if str(launch.function).startswith("__main__:") else None
        agents.record_each(RecordSpec(store=spec.store, each=launch.each), script)
    if spec.is_base and spec.worker_paths:
        BaseCodeFinder(spec.worker_paths).install()
    workspace = workspace_of(run)
    if spec.path_mapping and workspace:
        CurrentCodeFinder(spec.path_mapping, workspace.changed_by_recorded_run()).install()


def _add_entry_point_to_users_code() -> None:
    """An agent that is installed, and run with `-m` or as a console script, is still the user's."""
    python = read_arguments(sys.orig_argv[1:])
    if python.module:
        call_sites.add_users_package(python.module)
    elif python.script and not python.script.endswith(".py"):
        with suppress(OSError, UnicodeError):
            source = Path(python.script).read_text()
            if entry := re.search(r"^from (\S+) import", source, re.MULTILINE):
                call_sites.add_users_package(entry[1])


def _attach_to_server(spec: RecordSpec, folder: str, inherited: dict[str, str]) -> None:
    """Has each call of one function recorded as a run.

    A server may start workers, which have to attach too. So the variables that make a process
    attach stay in the server's environment until its first run.
    """
    own = {name: os.environ.get(name) for name in inherited}
    os.environ.update(inherited)

    def restore_environment() -> None:
        while own:
            name, value = own.popitem()
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    Path(folder, handoff.STDOUT).touch()
    # The hooks must be in place before the server takes references to the clock or makes clients.
    install_hooks()
    child_policy.adopt_from_environment()
    if spec.workspace:
        check_workspace(spec.workspace, spec.store)
    instrument.watch_tools(find_settings(os.getcwd(), spec.policy), None)
    agents.record_each(
        spec, on_found=Path(folder, handoff.FOUND).touch, on_call=restore_environment
    )


def _report_network_attempts(run: RunContext, earlier_attempts: int) -> None:
    if network_namespace.attempts() > earlier_attempts and not run.mode.diagnostics.gaps:
        reason = "a native client or a child process tried to reach the network, and could not"
        # Whatever the agent did next follows from the failed attempt, so it is not drift.
        run.mode.diagnostics.mismatch = None
        run.mode.cannot_tell(Gap(None, None, reason, "network"))


def _write_report_file(folder: str, report: RunReport) -> None:
    with context.unrecorded():
        Path(folder, handoff.REPORT).write_bytes(msgspec.json.encode(report))


class _ProcessHooks:
    """Saves what the agent prints, and writes the report however the process ends."""

    def __init__(self, run: RunContext, folder: str) -> None:
        self._run = run
        self._folder = folder
        self._pid = os.getpid()
        self._is_function = run.control.awaited_agent is not None
        """Whether the run is one call of an `@agent`, and not the whole process."""
        self._has_reported = False
        self._excepthook = sys.excepthook
        # The file is unbuffered, so that what was printed survives a kill.
        self._stdout = Path(folder, handoff.STDOUT).open("a+b", buffering=0)  # noqa: SIM115

    def install(self) -> None:
        if not self._is_function:
            self._run.output.keep = self._save_printed
        self._run.control.on_stop = lambda: _thread.start_new_thread(self._exit_after_stop, ())
        sys.excepthook = self._show_uncaught
        os._exit = self._report_and_exit
        # This is registered before any of the agent's exit handlers, so it runs after them.
        atexit.register(self._report)

    @property
    def descriptor(self) -> int:
        return self._stdout.fileno()

    def move_to(self, folder: str) -> None:
        """Makes a copy of a parked process report to its own folder."""
        old_folder, self._folder = self._folder, folder
        self._pid = os.getpid()
        self._stdout.close()
        self._stdout = Path(folder, handoff.STDOUT).open("a+b", buffering=0)  # noqa: SIM115
        self._stdout.write(Path(old_folder, handoff.STDOUT).read_bytes())

    def fail(self, error: Error) -> NoReturn:
        _fail(self._folder, error)

    def _save_printed(self, text: str) -> None:
        # The launcher stores the text, but does not know the secrets that were found here.
        text = self._run.values.redactor.redact_text(text)
        with suppress(OSError, ValueError):
            self._stdout.write(text.encode(errors="replace"))

    def _redact_printed(self) -> None:
        """Redacts the output again as a whole, since a secret may have been printed in pieces."""
        with suppress(OSError, ValueError):
            self._stdout.seek(0)
            text = self._stdout.readall().decode(errors="replace")
            if self._run.values.redactor.redact_text(text) != text:
                self._stdout.truncate(0)
                self._save_printed(text)

    def _show_uncaught(
        self, cls: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if not (is_interruption(error) and self._is_stopping()):
            self._excepthook(cls, error, trace)

    def _is_stopping(self) -> bool:
        return bool(self._run.mode.diagnostics.stopped) or self._is_function

    def _exit_after_stop(self) -> None:
        """Ends the process, since an agent may catch the stop or wait for a stopped thread."""
        context.CURRENT_TASK.set(None)
        time.sleep(_SECONDS_TO_UNWIND)
        in_flight = self._run.control.in_flight
        while in_flight.effects or in_flight.is_rolling_back:
            if self._run.mode.diagnostics.failure:
                break
            time.sleep(0.05)
        self._report_and_exit(1)

    def _report_and_exit(self, status: int) -> NoReturn:
        self._report()
        _exit(status)

    def _report(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._run.control.lock:
            if not self._has_reported:
                self._has_reported = True
                self._write_report()

    def _write_report(self) -> None:
        if self._is_function:
            report = report_of(self._run)
        else:
            note_fatal_error(self._run, getattr(sys, "last_value", None))
            report = RunReport(finish_run(self._run), _uncaught_error(), environment.sources())
            self._redact_printed()
            if refusal := _uncaught_refusal():
                report.diagnostics.refusal = self._run.values.redactor.redact_text(refusal)
        with suppress(OSError):
            _write_report_file(self._folder, report)
        with suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()


def _uncaught_error() -> dict[str, object]:
    error = getattr(sys, "last_value", None)
    if error is None or is_interruption(error):
        return {}
    # The message is left out, because it may hold an address or a port that differs in each run.
    return {"error": name_of(type(error))}


def _uncaught_refusal() -> str | None:
    """Returns the line of the uncaught error's message that shows a refusal by the kernel."""
    error = getattr(sys, "last_value", None)
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return refusal_in("".join(line for each in chain for line in format_exception_only(each)))


def call_recorded_agent() -> None:
    """Is the main program of a process that runs an `@agent` again.

    It loads the agent's file without the `__main__` block, and calls the agent. Loading ends early
    if the file makes a step, or calls the agent itself.
    """
    run: RunContext = context.process_task.run
    assert run.replayer
    launch = run.replayer.recording.launch
    assert launch.function
    try:
        with suppress(Stop):
            _load_module(launch.function.partition(":")[0], launch.file, launch.command, run)
    except (Exception, SystemExit) as problem:
        # A script may well end by exiting, once it has defined the agent.
        is_harmless = isinstance(problem, SystemExit) and (
            not problem.code or launch.function in agents.defined
        )
        if not is_harmless:
            note_fatal_error(run, problem)
            error = run.values.redactor.redact_text(repr(problem))
            hint = "Fix that error, or give the command that calls the agent with `command=`."
            run.control.fail(Error(f"{launch.function} cannot be loaded: {error}.", hint))
    agent = agents.defined.get(launch.function)
    if run.control.awaited_agent and agent:
        call_agent(run, agent)


def _load_module(module: str, file: str | None, command: tuple[str, ...], run: RunContext) -> None:
    """Imports the agent's module, or executes its script under another name than `__main__`."""
    import_name = command[2] if command[1:2] == ("-m",) else module
    if file and os.path.isfile(file):
        depth = import_name.count(".")
        if os.path.basename(file) == "__init__.py":
            depth += 1
        parents = Path(file).parents
        sys.path.insert(0, str(parents[min(depth, len(parents) - 1)]))
    if module != "__main__":
        importlib.import_module(module)
        return
    script = ModuleType(SCRIPT_MODULE)
    script.__file__ = file
    if file and run.values.path_mapping:
        script.__file__ = run.values.path_mapping.moved(file)
    script.__package__ = import_name.rpartition(".")[0]
    script.__loader__ = SourceFileLoader("__main__", str(file))
    sys.modules["__main__"] = sys.modules[SCRIPT_MODULE] = script
    sys.argv[0] = str(file)
    exec(compile(Path(str(file)).read_bytes(), str(file), "exec"), vars(script))
