"""Waits for an agent's process, and records how it ended."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any, Protocol, TypeAlias, TypeVar

from msgspec.structs import replace

from runback.core.errors import Error
from runback.core.log.ending import Ending
from runback.core.log.recording import Recording
from runback.core.log.vocabulary import RunStatus
from runback.runtime.base.clock import now
from runback.runtime.base.redacting import redactor_for, settings_of
from runback.runtime.base.specs import (
    ForkSpec,
    RecordSpec,
    ResumeSpec,
    RunReport,
    RunSpec,
    with_lease,
    working_directory,
)
from runback.store import open_store
from runback.store.leases import Lease, new_token
from runback.store.reader import load
from runback.store.writer import Writer

Output: TypeAlias = IO[Any] | int | None
"""Where the agent's standard output goes, as for `subprocess`."""

_WritingSpec: TypeAlias = RecordSpec | ForkSpec | ResumeSpec
"""The kinds of run whose journal the launcher closes."""

S = TypeVar("S", RecordSpec, RunSpec)

_SECONDS_BEFORE_INTERRUPT = 0.5


class Process(Protocol):
    def wait(self) -> int: ...
    def send_signal(self, number: int, /) -> None: ...


def warn(message: str) -> None:
    """Tells the user about a command, on the standard error that the command itself writes to."""
    with suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"RUNBACK: {message}\n")


def start_process(
    command: Sequence[str],
    directory: str,
    environment: Mapping[str, str],
    stdout: Output,
    stderr: Output = None,
    descriptors: Sequence[int] = (),
) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(
            command,
            cwd=directory,
            env=environment,
            stdout=stdout,
            stderr=stderr,
            pass_fds=descriptors,
        )
    except OSError as problem:
        raise Error(f"{command[0]} could not be started: {problem}.") from None


@contextmanager
def leased(spec: S) -> Iterator[S]:
    """Holds the run's lease in this process, which writes the run's last entry."""
    if not isinstance(spec, RecordSpec):
        spec = replace(spec, directory=working_directory(spec))
    if not isinstance(spec, _WritingSpec) or spec.owner or not spec.run:
        yield spec
        return
    lease = Lease(open_store(spec.store), spec.run, new_token()).keep()
    try:
        yield with_lease(spec, lease)
    finally:
        lease.forget()


def supervise(
    spec: RunSpec,
    process: Process,
    collect: Callable[[int], RunReport],
    parent: Recording | None = None,
) -> RunReport:
    """Waits for the process, has `collect` make a report from its exit code, and closes the run.

    `parent` is a fork's parent, if the caller has loaded it.
    """
    with _forwarding_signals(process) as received:
        code = process.wait()
        was_killed = code < 0
        report = collect(128 - code if was_killed else code)
        if not isinstance(spec, RecordSpec):
            mapping = spec.path_mapping or spec.worker_paths
            if mapping:
                report.outcome = mapping.recorded(report.outcome)
        if isinstance(spec, _WritingSpec) and spec.run:
            was_interrupted = was_killed or bool(received)
            close_journal(spec, report, parent, was_interrupted=was_interrupted)
    if signal.SIGINT in received and not isinstance(spec, RecordSpec):
        raise KeyboardInterrupt
    return report


def close_journal(
    spec: _WritingSpec,
    report: RunReport,
    parent: Recording | None = None,
    *,
    was_interrupted: bool = False,
) -> None:
    store = open_store(spec.store)
    try:
        recording = load(store, spec.run, parent)
        holds_lease = store.lease(spec.run)[0] == spec.token
        if recording.closing or not holds_lease:
            return
        if isinstance(spec, ResumeSpec) and len(recording.timeline.resumes) == spec.resume_count:
            # The resume stopped before its first live step, so the journal must stay as it was.
            return
        status: RunStatus
        if was_interrupted:
            status = "interrupted"
        elif report.outcome["exit_code"]:
            status = "failed"
        else:
            status = "ok"
        writer = Writer.reopen(store, recording)
        ending = Ending(report.diagnostics, report.outcome, status, report.sources, now())
        settings = settings_of(recording)
        writer.add(*ending.entry(settings, redactor_for(settings)))
        writer.commit()
    except Error:
        # The agent's process may have failed to create the run, and its error says why.
        if not report.diagnostics.failure:
            raise


@contextmanager
def _forwarding_signals(process: Process) -> Iterator[set[int]]:
    """Leaves it to the agent how to end, and keeps this process alive to record the end."""
    received: set[int] = set()

    def forward(number: int, frame: object) -> None:
        received.add(number)
        if number != signal.SIGINT:
            process.send_signal(number)
        elif not _is_in_foreground():
            # The signal may have gone to the whole process group. A second one at once would
            # interrupt the agent's clean-up.
            timer = threading.Timer(_SECONDS_BEFORE_INTERRUPT, process.send_signal, [number])
            timer.daemon = True
            timer.start()

    previous = {}
    if threading.current_thread() is threading.main_thread():
        for name in ("SIGINT", "SIGTERM", "SIGHUP"):
            number = getattr(signal, name, None)
            if number and signal.getsignal(number) is not signal.SIG_IGN:
                previous[number] = signal.signal(number, forward)
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _is_in_foreground() -> bool:
    """Whether Ctrl-C comes from a terminal, which sends it to the agent too."""
    if os.name != "posix":
        return True
    for descriptor in (0, 1, 2):
        with suppress(OSError):
            return os.tcgetpgrp(descriptor) == os.getpgrp()
    return False


class Tee:
    """Passes a process's output on as it comes, and keeps a copy."""

    def __init__(self, pipe: IO[bytes] | None, target: IO[Any] | int) -> None:
        self._pipe = pipe
        self._target = target
        self._blocks: list[bytes] = []
        self._is_writing = False
        self._thread = threading.Thread(target=self._pump, daemon=True)
        self._thread.start()

    def text(self) -> str:
        """Returns all of the output of a process that has ended.

        A child that the process left running may hold the pipe for ever. So this waits longer than
        a second only while the target is slow to read.
        """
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
                # This fails for DEVNULL, and for a reader that has left. The run continues.
                with suppress(OSError, ValueError):
                    target = self._target
                    descriptor = target if isinstance(target, int) else target.fileno()
                    while block:
                        block = block[os.write(descriptor, block) :]
                self._is_writing = False
