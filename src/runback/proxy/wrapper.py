"""Records a wrapper, such as a shell script, that may or may not start a Python agent.

The wrapper is given both the proxy's address and the means to attach to Python. Whichever is used
first takes the run, and the proxy takes it if neither is used.
"""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from runback.launch import launcher
from runback.launch.boot import runback_wrapped
from runback.launch.supervision import Output, Tee, close_journal, leased, supervise, warn
from runback.launch.wrapper_commands import python_script_text, starts_python
from runback.launch.wrapper_process import WrapperProcess
from runback.proxy import command
from runback.proxy.server import Proxy
from runback.runtime.base.configuration import find_settings
from runback.runtime.base.context import unrecorded
from runback.runtime.base.specs import RecordSpec, RunReport, new_id
from runback.runtime.state.run import RunContext
from runback.sdk import child_policy

_STDOUT = 1
_REPLACES_PYTHON_PATH = re.compile(r"\bPYTHONPATH *:?=(?!\S*PYTHONPATH)")


def record(spec: RecordSpec, stdout: Output) -> RunReport:
    if starts_python(spec.command, os.getcwd()):
        try:
            return launcher.record(spec, stdout)
        except launcher.Unattached as problem:
            _warn_of_fallback(problem)
            return command.record(spec, stdout)
    if spec.workspace and not python_script_text(spec.command):
        # Only a run that starts before the command has the files as they were then.
        return command.record(spec, stdout)
    with unrecorded(), ExitStack() as stack:
        return _Recording(spec, stack).record(stdout)


def _warn_of_fallback(problem: launcher.Unattached) -> None:
    warn(f"{problem.message} The agent is recorded through the proxy. {problem.hint}")


class _Recording:
    def __init__(self, spec: RecordSpec, stack: ExitStack) -> None:
        self._stack = stack
        self._settings = child_policy.with_inherited_policy(find_settings(os.getcwd(), spec.policy))
        self._spec = stack.enter_context(leased(spec))
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="runback-")))
        self._relay = stack.enter_context(ExitStack())
        self._proxy = stack.enter_context(Proxy(os.environ))
        self._proxied: RecordSpec | None = None
        """The proxy's run, once that has started."""

    def record(self, stdout: Output) -> RunReport:
        spec = self._spec
        launcher.write_handoff(self._folder, spec, self._relay)
        self._wrapper = WrapperProcess(
            spec,
            spec.command,
            os.getcwd(),
            self._folder,
            launcher.hash_seed_for(spec),
            self._temporary_variables(),
            subprocess.PIPE,
            has_proxy=True,
            terminal=_terminal() if stdout is None else None,
        )
        self._stack.enter_context(closing(self._wrapper))
        self._output = Tee(self._wrapper.process.stdout, _STDOUT if stdout is None else stdout)
        self._proxy.begin_on_demand(self._start_proxied_run)
        return supervise(spec, self._wrapper, self._collect)

    def _temporary_variables(self) -> dict[str, str]:
        script = python_script_text(self._spec.command)
        # A script may give a variable a default, which the proxy's address must not displace.
        variables = {
            name: value
            for name, value in self._proxy.variables.items()
            if name in os.environ or f"{name}:-" not in script
        }
        variables |= command.no_proxy_variables(dict(os.environ))
        return variables | child_policy.variables_before_run(self._spec.run, self._settings)

    def _start_proxied_run(self) -> RunContext:
        spec = self._spec
        runback_wrapped.claim_for_launcher(str(self._folder))
        if self._wrapper.has_agent:
            runback_wrapped.note_other_program(str(self._folder), "one that calls the proxy")
            spec = self._stack.enter_context(leased(replace(spec, run=new_id(), owner=None)))
        run = command.start_run(spec, None)
        run.control.on_stop = partial(command.terminate_later, self._wrapper.process)
        self._proxied = spec
        return run

    def _collect(self, code: int) -> RunReport:
        printed = self._output.text()
        if not self._wrapper.has_agent:
            if unattached := launcher.unattached_error(self._folder):
                _warn_of_fallback(unattached)
            elif _REPLACES_PYTHON_PATH.search(python_script_text(self._spec.command)):
                warn(
                    "The script replaces PYTHONPATH, so its Python was recorded through the proxy. "
                    "To record it in full, keep the old value: PYTHONPATH=src:$PYTHONPATH"
                )
            return self._end_proxied_run(code, printed)
        if self._proxied:
            close_journal(self._proxied, self._end_proxied_run(code, printed))
        self._relay.close()
        report = launcher.read_report(self._spec, self._folder, self._spec.command, code)
        self._wrapper.add_findings(report.diagnostics)
        return report

    def _end_proxied_run(self, code: int, printed: str) -> RunReport:
        run = self._proxy.run
        outcome = {"exit_code": code, "stdout": run.values.redactor.redact_text(printed)}
        diagnostics = self._proxy.end()
        run.disown()
        return RunReport(diagnostics, outcome)


def _terminal() -> str | None:
    with suppress(OSError):
        return os.ttyname(_STDOUT)
    return None
