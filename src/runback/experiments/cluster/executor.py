"""The caller's side: starts the driver, and hands it jobs from any thread."""

from __future__ import annotations

import itertools
import os
import platform
import re
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from runback.core.codec.classes import name_of
from runback.core.credentials import scrub_text, scrub_url
from runback.core.errors import Error
from runback.core.log.recording import Recording
from runback.experiments.changing import Functions
from runback.experiments.cluster import privacy, shipping
from runback.experiments.cluster.messages import (
    Answer,
    Briefing,
    Complaint,
    Failure,
    Order,
    Ready,
    Result,
    Setup,
)
from runback.experiments.worker_failures import TRIES, Outage, write_off
from runback.isolation.temporary_folder import swept_folder
from runback.runtime.base.specs import Job, RunReport
from runback.runtime.state.task import outside
from runback.store import open_store
from runback.store.addresses import is_url
from runback.store.relay import RelayServer

_ADDRESS = re.compile(r"(?:ray://)?(?:\[([\w:.]+)\]|([\w.-]+)):(\d{1,5})")
_SECONDS_TO_CONNECT, _SECONDS_TO_LEAVE = 5, 15
_LOG = "driver.log"
_DRIVER = {
    **privacy.ENVIRONMENT,
    # Under `uv run`, Ray would ship the whole folder, and start its workers from the lock file.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_PATIENCE = {
    "RAY_NUM_REDIS_GET_RETRIES": "2",
    "RAY_gcs_server_request_timeout_seconds": "15",
}
"""For joining. Ray's own is many minutes."""


class Cluster:
    def __init__(self, driver: subprocess.Popen[bytes], setup: Setup) -> None:
        self._driver, self._lock, self._numbers = driver, threading.Lock(), itertools.count()
        self._awaited: dict[int, Future[Result | None]] = {}
        self._last_word: Complaint | None = None
        self._ready: Future[int] = Future()
        self._log = Path(setup.folder, _LOG)
        threading.Thread(target=self._listen, daemon=True).start()
        self._send(setup)
        self.width = self._ready.result()

    def run(self, job: Job, recording: Recording) -> RunReport:
        """A replay writes nothing, so it is tried again here. A fork needs another id for that."""
        for left in reversed(range(1 if job.run else TRIES)):
            if result := self._hand_over(job):
                return _report_in(result)
            lost = write_off(job, recording)
            if self._last_word:
                raise Outage(*self._last_word)
            if not (left and lost.may_repeat):
                break
        raise lost

    def _hand_over(self, job: Job) -> Result | None:
        awaited: Future[Result | None] = Future()
        with self._lock:
            if self._last_word:
                raise Outage(*self._last_word)
            self._awaited[number := next(self._numbers)] = awaited
        self._send(Order(number, job))
        return awaited.result()

    def _send(self, message: Setup | Order) -> None:
        assert self._driver.stdin
        try:
            line = msgspec.json.encode(message) + b"\n"
        except UnicodeEncodeError as problem:
            raise Error(f"{problem.object!r} is not valid text.", "Rename it.") from None
        # If the driver has gone, the listener says why.
        with suppress(OSError, ValueError):
            self._driver.stdin.write(line)
            self._driver.stdin.flush()

    def _listen(self) -> None:
        assert self._driver.stdout
        complaint = Complaint("The Ray cluster was lost.", "See whether it is up with: ray status")
        with self._driver.stdout as lines, suppress(msgspec.MsgspecError):
            for line in lines:
                match msgspec.json.decode(line, type=Ready | Answer | Failure):
                    case Ready(width):
                        self._ready.set_result(width)
                    case Answer(number, result):
                        self._awaited.pop(number).set_result(result)
                    case Failure(complaint):
                        break
            else:
                complaint = complaint if self._ready.done() else self._why_it_never_began()
        with self._lock:
            self._last_word = complaint
        if not self._ready.done():
            self._ready.set_exception(Outage(*complaint))
        for awaited in self._awaited.values():
            awaited.set_result(None)

    def _why_it_never_began(self) -> Complaint:
        lines = []
        with suppress(OSError):
            lines = self._log.read_text(errors="replace").strip().splitlines()
        cause = scrub_text(lines[-1].strip()) if lines else "it gave no reason"
        return Complaint(f"Ray ended before it had a worker: {cause}")


def _report_in(result: Result) -> RunReport:
    # Where an agent that is run on this machine writes it.
    with suppress(OSError):
        os.write(2, result.printed.encode())
    if result.report is None:
        assert result.complaint
        raise Error(*result.complaint)
    return result.report


def require_importable(agent: Callable[..., Any] | None, functions: Functions) -> None:
    if agent:
        hint = "Leave it out: each worker loads the agent from its file. Or give `command=`."
        raise Error("`agent=` lives in this process, so it cannot run on a cluster.", hint)
    for name, function in functions.items():
        if "<" in name_of(function):
            hint = "Define that function at the top level of a module."
            raise Error(f"A cluster's workers cannot import the new {name}.", hint)


@contextmanager
def open_cluster(
    address: str | None, store: str, width: int | None, seconds: float | None
) -> Iterator[Cluster]:
    """Without an address, here or in `RAY_ADDRESS`, it starts a cluster, and ends it after."""
    if not find_spec("ray"):
        raise Error("--engine ray needs Ray. Install it with: pip install 'runback[ray]'")
    address = address or os.environ.get("RAY_ADDRESS")
    address = None if address in ("", "local") else address
    if address and address != "auto":
        _require_reachable(address)
    with outside(), ExitStack() as stack:
        root, folder = Path.cwd(), stack.enter_context(swept_folder())
        shipping.pack(root, store, package := folder / "code.zip")
        relay = None
        if is_url(store) and not address:
            relay = stack.enter_context(closing(RelayServer(open_store(store).database))).path
        machine, paths = None if is_url(store) else platform.node(), shipping.import_paths(root)
        briefing = Briefing(version("runback"), store, machine, relay, str(root), paths, seconds)
        driver = stack.enter_context(_driver(folder, is_joining=address is not None))
        yield Cluster(driver, Setup(address, str(package), str(folder), width, briefing))


def _require_reachable(address: str) -> None:
    """Ray itself would go on trying."""
    found = _ADDRESS.fullmatch(address)
    if not found or int(found[3]) >= 1 << 16:
        raise Error(
            f"{scrub_url(address)} is not the address of a Ray cluster.",
            "Write HOST:PORT on one of its nodes, and ray://HOST:PORT from elsewhere.",
        )
    try:
        socket.create_connection((found[1] or found[2], int(found[3])), _SECONDS_TO_CONNECT).close()
    except (OSError, UnicodeError) as problem:
        cause = getattr(problem, "strerror", None) or problem
        raise Error(f"The Ray cluster at {address} cannot be reached: {cause}.") from None


@contextmanager
def _driver(folder: Path, *, is_joining: bool) -> Iterator[subprocess.Popen[bytes]]:
    environment = {**(_PATIENCE if is_joining else {}), **os.environ, **_DRIVER}
    if not is_joining:
        # Otherwise any user of this machine could run code on the cluster.
        environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(32).hex()}
        environment.pop("RAY_ADDRESS", None)
    command = [sys.executable, "-P", "-m", "runback.experiments.cluster.driver"]
    pipe = subprocess.PIPE
    with (folder / _LOG).open("wb") as log:
        driver = subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, stderr=log)
    assert driver.stdin
    try:
        yield driver
    finally:
        try:
            with suppress(OSError):
                driver.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                driver.wait(_SECONDS_TO_LEAVE)
        finally:
            driver.kill()
            driver.wait()
