"""Records, replays or forks a command that is not Python, with a proxy around it."""

from __future__ import annotations

import os
import subprocess
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import IO, Any

from msgspec.structs import replace

from runback.core.errors import Error
from runback.core.log.recording import Recording
from runback.core.policy.guard_levels import refusal_in
from runback.core.values.path_mapping import PathMapping
from runback.isolation import fence
from runback.isolation.caches import PrivateFolders
from runback.launch import fencing
from runback.launch.launcher import command_of, recorded_environment
from runback.launch.scratch_workspace import moved_command
from runback.launch.supervision import Output, leased, start, supervise
from runback.runtime.base import environment as conditions
from runback.runtime.base.commands import find_program
from runback.runtime.base.context import unrecorded
from runback.runtime.base.specs import Job, RunReport
from runback.runtime.pipeline.lifecycle import close_run
from runback.runtime.state.run import RunContext
from runback.sdk import child_policy
from runback.sdk.bootstrap import start_again, start_recording

_TIME_TO_LEAVE = 10.0


def run(job: Job, recording: Recording | None, stdout: Output) -> RunReport:
    """Records if there is no `recording`."""
    # Imported here, as it brings httpx and http.server, which no other command needs.
    from runback.proxy.server import Proxy

    command, directory = command_of(job, recording)
    find_program(command, directory)
    environment = dict(os.environ)
    if recording:
        environment |= recorded_environment(recording.launch, is_frozen=job.is_replay)
    # A replay sends nothing, and has to name the addresses as the recording did.
    bases = recording.launch.base_urls if recording and job.is_replay else environment
    if job.path_mapping:
        command, directory = (
            moved_command(command, job.path_mapping),
            job.path_mapping.moved_directory,
        )
    with unrecorded(), leased(job) as job, Proxy(bases) as proxy:
        run = open_session(job, recording)
        proxy.begin(run)
        environment |= proxy.variables | _no_proxy(environment)
        environment |= child_policy.policy_variables(run, environment.get("PYTHONPATH"))
        try:
            process = _start(job, run, command, directory, environment)
        except Error:
            close_run(run, {"exit_code": 126, "stdout": ""}, "failed", {})
            raise
        run.control.on_stop = partial(_see_out, process)
        tee = _Tee(process.stdout, 1 if stdout is None else stdout)
        errors = _Tee(process.stderr, 2) if process.stderr else None

        def collect(code: int) -> RunReport:
            outcome = {"exit_code": code, "stdout": run.values.redactor.redact_text(tee.text())}
            if run.values.path_mapping:
                outcome = run.values.path_mapping.recorded(outcome)
            diagnostics = proxy.end()
            if errors and code:
                diagnostics.refusal = refusal_in(run.values.redactor.redact_text(errors.text()))
            # The closing comes from another writer, which a late request must not collide with.
            run.disown()
            return RunReport(diagnostics, outcome)

        return supervise(job, process, collect)


def _start(
    job: Job, run: RunContext, command: Sequence[str], directory: str, environment: dict[str, str]
) -> subprocess.Popen[bytes]:
    """Behind the fence if it can be. Its standard error is then read for signs of a refusal."""
    pipe = subprocess.PIPE
    if job.private and fencing.is_to_be_fenced(job):
        folders = PrivateFolders(job.private)
        folders.fill()
        # The agent sees the private folders, and must not drift by naming one in a request.
        unmoved = PathMapping(directory, directory, directory, directory)
        run.values.path_mapping = replace(
            run.values.path_mapping or unmoved, aliases=folders.aliases
        )
        begin = partial(start, command, directory, environment | folders.variables, pipe, pipe)
        if process := fence.start_enclosed(
            fencing.writable_paths(job, folders), unrecorded()(begin)
        ):
            run.mode.diagnostics.file_guard = "kernel"
            return process
    return start(command, directory, environment, pipe)


def open_session(job: Job, recording: Recording | None) -> RunContext:
    if recording:
        return start_again(job, recording)
    return start_recording(job, replace(conditions.launch(job.command), is_proxied=True))


def _see_out(process: subprocess.Popen[bytes]) -> None:
    """An agent that retries every error would outlast its stopped run for ever."""
    timer = threading.Timer(_TIME_TO_LEAVE, process.terminate)
    timer.daemon = True
    with unrecorded():
        timer.start()


def _no_proxy(environment: dict[str, str]) -> dict[str, str]:
    """Keeps the agent's calls to us from going to the network's own proxy."""
    if not any(name.lower() in ("http_proxy", "all_proxy") for name in environment):
        return {}
    hosts = environment.get("no_proxy") or environment.get("NO_PROXY")
    hosts = hosts if hosts == "*" else ",".join(filter(None, (hosts, "127.0.0.1")))
    return dict.fromkeys(("no_proxy", "NO_PROXY"), hosts)


class _Tee:
    """Passes the process's output on as it comes, and keeps it."""

    def __init__(self, pipe: IO[bytes] | None, target: IO[Any] | int) -> None:
        self._pipe, self._target = pipe, target
        self._blocks: list[bytes] = []
        self._is_writing = False
        self._thread = threading.Thread(target=self._pump, daemon=True)
        self._thread.start()

    def text(self) -> str:
        """Once the process has ended. One that it left running may hold the pipe for ever, so the
        wait goes on only while a slow reader of ours is the cause."""
        self._thread.join(1)
        while self._is_writing:
            self._thread.join(1)
        return b"".join(self._blocks).decode(errors="replace")

    def _pump(self) -> None:
        assert self._pipe
        with self._pipe:
            while block := os.read(self._pipe.fileno(), 1 << 16):
                self._blocks.append(block)
                self._is_writing = True
                # This fails for DEVNULL, and for a reader that has left. The run goes on.
                with suppress(OSError, ValueError):
                    target = self._target
                    descriptor = target if isinstance(target, int) else target.fileno()
                    while block:
                        block = block[os.write(descriptor, block) :]
                self._is_writing = False
