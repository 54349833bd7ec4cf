"""Watches over an agent's process, and writes down how it ended."""

from __future__ import annotations

import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any, Protocol, TypeAlias

from msgspec.structs import replace

from runback.core.errors import Error
from runback.core.log.ending import Ending
from runback.core.log.vocabulary import RunStatus
from runback.runtime.base.clock import now
from runback.runtime.base.redacting import redactor_for, settings_of
from runback.runtime.base.specs import Job, RunReport
from runback.store import open_store
from runback.store.leases import Lease, new_token
from runback.store.reader import load
from runback.store.writer import Writer

Output: TypeAlias = IO[Any] | int | None
"""Where the agent's standard output goes, as for `subprocess`."""


class Process(Protocol):
    def wait(self) -> int: ...
    def send_signal(self, number: int, /) -> None: ...


def start(
    command: Sequence[str],
    directory: str,
    environment: Mapping[str, str],
    stdout: Output,
    stderr: Output = None,
) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(
            command, cwd=directory, env=environment, stdout=stdout, stderr=stderr
        )
    except OSError as problem:
        raise Error(f"{command[0]} could not be started: {problem}.") from None


@contextmanager
def leased(job: Job) -> Iterator[Job]:
    """This process keeps the lease of a run that it launches, since it writes the closing."""
    job = replace(job, directory=os.getcwd())
    if job.owner or not job.run:
        yield job
        return
    lease = Lease(open_store(job.store), job.run, new_token()).keep()
    try:
        yield job.under(lease)
    finally:
        lease.forget()


def supervise(job: Job, process: Process, collect: Callable[[int], RunReport]) -> RunReport:
    """Waits for the process, has `collect` make a report of its exit status, and closes the run."""
    with _passing_signals(process) as received:
        code = process.wait()
        report = collect(128 - code if code < 0 else code)
        if moved := job.path_mapping or job.worker_paths:
            report.outcome = moved.recorded(report.outcome)
        if job.run:
            _close(job, report, was_cut=code < 0 or bool(received))
    if signal.SIGINT in received and job.source:
        raise KeyboardInterrupt
    return report


def _close(job: Job, report: RunReport, *, was_cut: bool) -> None:
    store = open_store(job.store)
    try:
        recording = load(store, job.run)
        is_ours = store.lease(job.run)[0] == job.token
        if recording.closing or not is_ours or len(recording.timeline.resumes) == job.lives:
            return
        status: RunStatus = (
            "interrupted" if was_cut else "failed" if report.outcome["exit_code"] else "ok"
        )
        writer = Writer.reopen(store, recording)
        ending = Ending(report.diagnostics, report.outcome, status, report.sources, now())
        writer.add(*ending.entry(settings := settings_of(recording), redactor_for(settings)))
        writer.commit()
    except Error:
        if not report.diagnostics.failure:
            raise


@contextmanager
def _passing_signals(process: Process) -> Iterator[set[int]]:
    """The agent decides how to end. This process stays to write down that it did."""
    received: set[int] = set()

    def pass_on(number: int, frame: object) -> None:
        received.add(number)
        if number != signal.SIGINT:
            process.send_signal(number)
        elif not _is_in_foreground():
            # It may have gone to the whole process group, and a second would cut clean-up short.
            timer = threading.Timer(0.5, process.send_signal, [number])
            timer.daemon = True
            timer.start()

    previous = {}
    if threading.current_thread() is threading.main_thread():
        for name in ("SIGINT", "SIGTERM", "SIGHUP"):
            number = getattr(signal, name, None)
            if number and signal.getsignal(number) is not signal.SIG_IGN:
                previous[number] = signal.signal(number, pass_on)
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
