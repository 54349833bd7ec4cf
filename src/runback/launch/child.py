"""The launcher's counterpart, inside the agent's process."""

from __future__ import annotations

import _thread
import atexit
import importlib
import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from traceback import format_exception_only
from types import ModuleType, TracebackType
from typing import NoReturn

import msgspec

from runback.capture.functions import instrument
from runback.core.codec.classes import SCRIPT_MODULE, name_of
from runback.core.errors import Error, Stop
from runback.core.log.diagnostics import Gap, RunDiagnostics
from runback.core.policy.guard_levels import refusal_in
from runback.isolation import network_namespace
from runback.launch import fencing, handoff
from runback.launch.inprocess import call_agent, report_of
from runback.launch.scratch_workspace import TodaysCode
from runback.runtime.base import call_sites, context, environment, private_folder
from runback.runtime.base.commands import read_arguments
from runback.runtime.base.concurrency import is_interruption
from runback.runtime.base.configuration import find_settings
from runback.runtime.base.specs import RecordSpec, RunReport, RunSpec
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


def attach(folder: str, inherited: dict[str, str]) -> None:
    spec = msgspec.msgpack.decode(Path(folder, handoff.SPEC).read_bytes(), type=RunSpec)
    if spec.relay:
        use_relay(spec.store, spec.relay)
    _adopt_entry_point()
    if isinstance(spec, RecordSpec) and spec.each:
        _attach_to_server(spec, folder, inherited)
        return
    guards = fencing.contain_this_process(spec, folder)
    network_namespace.die_with_parent()
    try:
        if isinstance(spec, RecordSpec):
            run = start_recording(spec, environment.describe_launch(spec.command))
        else:
            run = start_again(spec)
    except Error as error:
        _write(folder, RunReport(RunDiagnostics(failure=(error.message, error.hint))))
        _exit(2)
    run.mode.diagnostics.guard, run.mode.diagnostics.file_guard = (
        guards.network,
        guards.files,
    )
    private_folder.redirect_children()
    if guards.has_namespace:
        run.extensions.at_agent_end(partial(_notice_attempts, run))
    if run.replayer and (launch := run.replayer.recording.launch).each:
        agents.record_each(RecordSpec(store=spec.store, each=launch.each), launch.file)
    if not isinstance(spec, RecordSpec) and spec.path_mapping and (files := workspace_of(run)):
        TodaysCode(spec.path_mapping, files.changed_by_recorded_run()).install()
    _Attachment(run, folder)
    if run.mode.diagnostics.stopped:
        os._exit(3)
    if (orders := Path(folder, handoff.SCOUT)).exists():
        from runback.launch.warm.scouting import scout

        scout(run, orders.read_bytes())
    context.process_task = main_task(run)
    context.CURRENT_TASK.set(main_task(run))


def _adopt_entry_point() -> None:
    """An agent that is installed, and run with `-m` or as a console script, is still the user's."""
    _, script, module = read_arguments(sys.orig_argv[1:])
    if module:
        call_sites.add_users_package(module)
    elif script and not script.endswith(".py"):
        with suppress(OSError, UnicodeError):
            if entry := re.search(r"^from (\S+) import", Path(script).read_text(), re.MULTILINE):
                call_sites.add_users_package(entry[1])


def _attach_to_server(spec: RecordSpec, folder: str, inherited: dict[str, str]) -> None:
    """A server may start workers, so the job stays in its environment until it makes a run."""
    own = {name: os.environ.get(name) for name in inherited}
    os.environ.update(inherited)

    def withdraw() -> None:
        while own:
            name, value = own.popitem()
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})

    Path(folder, handoff.STDOUT).touch()
    # Before the server takes references to the clock, or makes its clients.
    install_hooks()
    child_policy.adopt_from_environment()
    if spec.workspace:
        check_workspace(spec.workspace, spec.store)
    instrument.watch_tools(find_settings(os.getcwd(), spec.policy), None)
    agents.record_each(spec, on_found=Path(folder, handoff.FOUND).touch, on_call=withdraw)


def _notice_attempts(run: RunContext) -> None:
    if network_namespace.attempts() and not run.mode.diagnostics.gaps:
        reason = "a native client or a child process tried to reach the network, and could not"
        # Whatever the agent did next follows from that, and is no drift of its own.
        run.mode.diagnostics.mismatch = None
        run.mode.cannot_tell(Gap(None, None, reason, "network"))


def _write(folder: str, report: RunReport) -> None:
    with context.unrecorded():
        Path(folder, handoff.REPORT).write_bytes(msgspec.json.encode(report))


class _Attachment:
    def __init__(self, run: RunContext, folder: str) -> None:
        self._run, self._folder, self._pid = run, folder, os.getpid()
        self._is_function = run.control.awaited_agent is not None
        self._has_reported = False
        self._excepthook = sys.excepthook
        # Unbuffered, so that what was printed outlives a kill.
        self._stdout = Path(folder, handoff.STDOUT).open("a+b", buffering=0)  # noqa: SIM115
        if not self._is_function:
            run.output.keep = self._printed
        run.control.on_stop = lambda: _thread.start_new_thread(self._see_out, ())
        sys.excepthook = self._uncaught
        os._exit = self._leave
        # Registered before any of the agent's, so run after them.
        atexit.register(self._report)

    def _printed(self, text: str) -> None:
        # The launcher, which stores it, does not know the secrets that have turned up here.
        text = self._run.values.redactor.redact_text(text)
        with suppress(OSError, ValueError):
            self._stdout.write(text.encode(errors="replace"))

    def _redact_printed(self) -> None:
        """Once more, as a whole: an agent may print a model's answer a few letters at a time."""
        with suppress(OSError, ValueError):
            self._stdout.seek(0)
            text = self._stdout.readall().decode(errors="replace")
            if self._run.values.redactor.redact_text(text) != text:
                self._stdout.truncate(0)
                self._printed(text)

    def _uncaught(
        self, cls: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if not (is_interruption(error) and self._is_stopping()):
            self._excepthook(cls, error, trace)

    def _is_stopping(self) -> bool:
        return bool(self._run.mode.diagnostics.stopped) or self._is_function

    def _see_out(self) -> None:
        """An agent may ignore a stop, or wait for ever on the thread that met it."""
        context.CURRENT_TASK.set(None)
        time.sleep(_SECONDS_TO_UNWIND)
        in_flight = self._run.control.in_flight
        while in_flight.effects or in_flight.is_rolling_back:
            if self._run.mode.diagnostics.failure:
                break
            time.sleep(0.05)
        self._leave(1)

    def _leave(self, status: int) -> NoReturn:
        self._report()
        _exit(status)

    def _report(self) -> None:
        if os.getpid() == self._pid:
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
            _write(self._folder, report)
        with suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()


def _uncaught_error() -> dict[str, object]:
    error = getattr(sys, "last_value", None)
    if error is None or is_interruption(error):
        return {}
    # Only the class: messages hold addresses and ports, which differ from run to run.
    return {"error": name_of(type(error))}


def _uncaught_refusal() -> str | None:
    """The outcome has only the class of an uncaught error, which may not tell that it was one."""
    error = getattr(sys, "last_value", None)
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return refusal_in("".join(line for each in chain for line in format_exception_only(each)))


def call_recorded_agent() -> None:
    """Loads the file that defines the awaited agent, without its `__main__` block, and calls the
    agent. Loading ends early at the first step, or at the first call of the agent."""
    run: RunContext = context.process_task.run
    assert run.replayer
    launch = run.replayer.recording.launch
    assert launch.function
    try:
        with suppress(Stop):
            _loader(launch.function.partition(":")[0], launch.file, launch.command, run)()
    except (Exception, SystemExit) as problem:
        # A script may well end by exiting, once it has defined the agent.
        is_harmless = isinstance(problem, SystemExit) and (
            not problem.code or launch.function in agents.defined
        )
        if not is_harmless:
            note_fatal_error(run, problem)
            error = run.values.redactor.redact_text(repr(problem))
            hint = "Mend it, or give the command that calls the agent, after --."
            run.control.fail(Error(f"{launch.function} cannot be loaded: {error}.", hint))
    if run.control.awaited_agent and (agent := agents.defined.get(launch.function)):
        call_agent(run, agent)


def _loader(
    module: str, file: str | None, command: tuple[str, ...], run: RunContext
) -> Callable[[], object]:
    named = command[2] if command[1:2] == ("-m",) else module
    if file and os.path.isfile(file):
        depth = named.count(".") + (os.path.basename(file) == "__init__.py")
        sys.path.insert(0, str(Path(file).parents[min(depth, len(Path(file).parents) - 1)]))
    if module != "__main__":
        return lambda: importlib.import_module(module)
    script = ModuleType(SCRIPT_MODULE)
    script.__file__ = (
        run.values.path_mapping.moved(file) if run.values.path_mapping and file else file
    )
    script.__package__ = named.rpartition(".")[0]
    script.__loader__ = SourceFileLoader("__main__", str(file))
    sys.modules["__main__"] = sys.modules[SCRIPT_MODULE] = script
    sys.argv[0] = str(file)
    return lambda: exec(compile(Path(str(file)).read_bytes(), str(file), "exec"), vars(script))
