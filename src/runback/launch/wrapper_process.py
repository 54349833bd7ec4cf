"""Starts a wrapper, such as `uv run` or a shell script, and follows the agent below it.

The Python that is the agent takes the run by creating a file (`boot/runback_wrapped.py`). In a
recording, each later Python program becomes a run of its own. In a rerun such a program is not
started, because nothing would replay it.
"""

from __future__ import annotations

import json
import os
import shlex
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from runback.core.errors import Error
from runback.core.log.diagnostics import Gap, RunDiagnostics
from runback.core.policy.guard_levels import refusal_in
from runback.core.settings import DEFAULTS
from runback.isolation import network_namespace
from runback.isolation.caches import PrivateFolders
from runback.launch import fencing, handoff
from runback.launch.boot import runback_wrapped
from runback.launch.supervision import Output, Tee, start_process, warn
from runback.launch.wrapper_commands import is_uv_outside_project, keeping_python_path
from runback.runtime.base.environment import runback_import_paths
from runback.runtime.base.redacting import redactor_for
from runback.runtime.base.specs import RecordSpec, RunSpec, is_offline_replay

_STDERR = 2
_RUN_MAIN = (
    "import importlib, json, sys; sys.path += json.loads(sys.argv.pop(1)); "
    "sys.exit(importlib.import_module(sys.argv.pop(1)).main())"
)


class WrapperProcess:
    """The wrapper and its agent, as one process to wait for and to signal.

    `variables` are for the wrapper and the agent. `temporary` ones are for the wrapper and its
    other commands, and the agent does not see them.
    """

    def __init__(
        self,
        spec: RunSpec,
        command: Sequence[str],
        directory: str,
        folder: Path,
        variables: Mapping[str, str],
        temporary: Mapping[str, str],
        stdout: Output,
        *,
        has_proxy: bool = False,
        terminal: str | None = None,
    ) -> None:
        import fcntl

        self._spec = spec
        self._name = os.path.basename(command[0])
        self._folder = folder
        self._resources = ExitStack()
        self._counters: socket.socket | None = None
        self._has_agent_ended = False
        environment = {**os.environ, **variables}
        temporary = dict(temporary)
        own_path = environment.get("PYTHONPATH", "").split(os.pathsep)
        added_path = temporary.pop("PYTHONPATH", "").split(os.pathsep)
        folders = [
            handoff.BOOT_FOLDER,
            *(place for place in added_path if place not in ("", *own_path)),
        ]
        is_fenced = not isinstance(spec, RecordSpec) and fencing.should_fence(spec)
        temporary |= _variables_for_uv(spec, is_fenced)
        if "UV_NO_SYNC" in temporary and is_uv_outside_project(command, directory, environment):
            # There is nothing to sync, and uv would warn that the variable has no effect.
            del temporary["UV_NO_SYNC"]
        changes = {name: (environment.get(name), value) for name, value in temporary.items()}
        if is_fenced and not isinstance(spec, RecordSpec) and spec.private_folder:
            # The enclosure sets this variable.
            changes["TMPDIR"] = (
                environment.get("TMPDIR"),
                PrivateFolders(spec.private_folder).temporary,
            )
        wrapper = handoff.Wrapper(
            command=tuple(command),
            directory=directory,
            launcher=os.getpid(),
            changes=changes,
            folders=folders,
            recorder=_recorder(spec),
            is_server=isinstance(spec, RecordSpec) and bool(spec.each),
            has_proxy=has_proxy,
            real_temporary=tempfile.gettempdir(),
            terminal=terminal,
        )
        command = keeping_python_path(command, os.pathsep.join(folders))
        environment |= temporary
        environment["RUNBACK_JOB"] = str(folder)
        environment["PYTHONPATH"] = os.pathsep.join(place for place in folders + own_path if place)
        with ExitStack() as resources:
            description = resources.enter_context((folder / handoff.WRAPPER).open("wb", 0))
            description.write(msgspec.json.encode(wrapper))
            # The agent waits for this lock, to end when the launcher does.
            fcntl.flock(description, fcntl.LOCK_EX)
            if is_fenced or is_offline_replay(spec):
                self._counters, theirs = map(resources.enter_context, socket.socketpair())
                enclosure = _main_of("runback.launch.enclosure")
                words = [*enclosure, str(folder), str(theirs.fileno()), *command]
                self.process = start_process(
                    words, directory, environment, stdout, subprocess.PIPE, [theirs.fileno()]
                )
            else:
                self.process = start_process(command, directory, environment, stdout)
            self._resources = resources.pop_all()
        self._errors = Tee(self.process.stderr, _STDERR) if self.process.stderr else None

    @property
    def has_agent(self) -> bool:
        return runback_wrapped.agent_process(str(self._folder)) is not None

    def wait(self) -> int:
        """Also waits for an agent that the wrapper has left running."""
        import fcntl

        code = self.process.wait()
        if not runback_wrapped.claim_for_launcher(str(self._folder)):
            with (self._folder / runback_wrapped.CLAIM).open("rb") as claim:
                fcntl.lockf(claim, fcntl.LOCK_SH)
        self._has_agent_ended = True
        return code

    def send_signal(self, number: int, /) -> None:
        """A shell passes no signal on, so the agent gets its own. `uv` would pass on a second."""
        agent = self._running_agent()
        if agent:
            with suppress(ProcessLookupError):
                os.kill(agent, number)
        if not agent or (agent != self.process.pid and self._name not in ("uv", "uvx", "timeout")):
            self.process.send_signal(number)

    def _running_agent(self) -> int | None:
        import fcntl

        agent = runback_wrapped.agent_process(str(self._folder))
        if agent is None or self._has_agent_ended:
            return None
        with (self._folder / runback_wrapped.CLAIM).open("rb") as claim:
            try:
                fcntl.lockf(claim, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except OSError:
                return agent
        return None

    def close(self) -> None:
        self._resources.close()

    def no_agent_error(self) -> Error:
        message = f"{self._name} ended without starting a Python agent that Runback could attach to"
        if refusal := self._refusal():
            return Error(
                f"{message}. The kernel keeps a rerun from real files, and it said: {refusal}",
                "Give the command that starts only the agent with `command=`.",
            )
        return Error(
            f"{message}.",
            "If it sets PYTHONPATH, have it keep the old value, as in PYTHONPATH=src:$PYTHONPATH.",
        )

    def add_findings(self, diagnostics: RunDiagnostics) -> None:
        """Adds to the agent's report what the wrapper and its other commands did."""
        others = self._other_programs()
        if isinstance(self._spec, RecordSpec):
            if others:
                run = shlex.quote(self._spec.run)
                warn(
                    f"{self._name} started several programs. Run {run} holds only the first Python "
                    f"program, and each of these is a run of its own: {others}. To replay the "
                    f"first, give its command: runback replay {run} -- python SCRIPT"
                )
            return
        if others and not diagnostics.mismatch:
            reason = (
                f"{self._name} starts a second Python program, {others}, which is not part of this "
                "run and was not started. Give the agent's own command with `command=`"
            )
            diagnostics.gaps.append(Gap(None, None, reason, "script"))
            diagnostics.stopped = diagnostics.stopped or reason
        if refusal := self._refusal():
            diagnostics.refusal = diagnostics.refusal or refusal
            reason = f"the kernel keeps {self._name} from real files, and it said: {refusal}"
            diagnostics.changed_reads.append(Gap(None, None, reason, "kernel"))
        has_script = any(gap.kind == "script" for gap in diagnostics.uncaptured)
        if has_script and not diagnostics.gaps and self._network_attempts():
            reason = f"a command of {self._name} tried to reach the network, and could not"
            diagnostics.gaps.append(Gap(None, None, reason, "script"))
            # Whatever else differs may follow from the failed attempt, so it is not drift.
            diagnostics.changed_reads.append(diagnostics.gaps[-1])

    def _other_programs(self) -> str:
        try:
            listed = (self._folder / runback_wrapped.OTHERS).read_text(errors="replace")
        except OSError:
            return ""
        return ", ".join(dict.fromkeys(listed.splitlines()))

    def _refusal(self) -> str | None:
        if self._errors is None:
            return None
        return refusal_in(redactor_for(DEFAULTS).redact_text(self._errors.text()))

    def _network_attempts(self) -> int:
        if self._counters is None or not (self._folder / handoff.NAMESPACE).exists():
            return 0
        (descriptor,) = socket.recv_fds(self._counters, 1, 1)[1]
        with open(descriptor, encoding="ascii") as counters:
            return network_namespace.attempts_in(counters.read())


def _variables_for_uv(spec: RunSpec, is_fenced: bool) -> dict[str, str]:
    """Has uv use the environment as it is, where it could neither install nor download."""
    variables = {}
    if is_fenced or is_offline_replay(spec):
        variables["UV_NO_SYNC"] = "1"
    if is_offline_replay(spec):
        variables["UV_OFFLINE"] = "1"
    return variables


def _main_of(module: str) -> list[str]:
    """Returns a command that calls a module's `main`, whatever the wrapper's environment holds."""
    return [sys.executable, "-I", "-c", _RUN_MAIN, json.dumps(runback_import_paths()), module]


def _recorder(spec: RunSpec) -> list[str]:
    """Returns the words that record another program of the same command as a run of its own."""
    if not isinstance(spec, RecordSpec):
        return []
    options = [
        ("store", spec.store),
        ("identity", spec.identity),
        ("group", spec.group),
        ("policy", spec.policy),
        ("workspace", spec.workspace),
        *(("tag", f"{name}={value}") for name, value in spec.tags.items()),
    ]
    words = [f"--{name}={value}" for name, value in options if value]
    return [*_main_of("runback.cli"), "record", *words, "--"]
