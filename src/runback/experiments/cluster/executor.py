"""Starts the driver, and sends it jobs from any thread of the calling process."""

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

from runback.core.credentials import scrub_text, scrub_url
from runback.core.errors import Error
from runback.core.log.recording import Recording
from runback.core.stored_names import name_of
from runback.experiments.changing import Functions
from runback.experiments.cluster import privacy, shipping
from runback.experiments.cluster.messages import (
    DriverConfig,
    ErrorMessage,
    Failure,
    JobRequest,
    JobResponse,
    Ready,
    Result,
    WorkerConfig,
)
from runback.experiments.worker_failures import TRIES, Outage, write_off
from runback.isolation.temporary_folder import swept_folder
from runback.runtime.base.context import unrecorded
from runback.runtime.base.specs import ExperimentSpec, ForkSpec, RunReport
from runback.store import open_store
from runback.store.addresses import is_url
from runback.store.relay import RelayServer

_ADDRESS = re.compile(r"(?:ray://)?(?:\[([\w:.]+)\]|([\w.-]+)):(\d{1,5})")
_SECONDS_TO_CONNECT = 5
_SECONDS_TO_EXIT = 15
_LOG = "driver.log"
_DRIVER_ENVIRONMENT = {
    **privacy.ENVIRONMENT,
    # Under `uv run`, Ray would ship the whole folder, and start its workers from the lock file.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_JOIN_TIMEOUTS = {
    "RAY_NUM_REDIS_GET_RETRIES": "2",
    "RAY_gcs_server_request_timeout_seconds": "15",
}
"""Ray's default timeouts for joining a cluster last many minutes."""


class Cluster:
    def __init__(self, driver: subprocess.Popen[bytes], config: DriverConfig) -> None:
        self._driver = driver
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._awaited: dict[int, Future[Result | None]] = {}
        self._fatal_error: ErrorMessage | None = None
        self._ready: Future[int] = Future()
        self._log = Path(config.folder, _LOG)
        threading.Thread(target=self._listen, daemon=True).start()
        self._send(config)
        self.width = self._ready.result()

    def run(self, spec: ExperimentSpec, recording: Recording) -> RunReport:
        """A replay writes nothing, so it is retried here. A fork needs a new id to be retried."""
        for tries_left in reversed(range(1 if isinstance(spec, ForkSpec) else TRIES)):
            if result := self._submit(spec):
                return _report_in(result)
            lost = write_off(spec, recording)
            if self._fatal_error:
                raise Outage(*self._fatal_error)
            if not (tries_left and lost.may_repeat):
                break
        raise lost

    def _submit(self, spec: ExperimentSpec) -> Result | None:
        awaited: Future[Result | None] = Future()
        with self._lock:
            if self._fatal_error:
                raise Outage(*self._fatal_error)
            number = next(self._numbers)
            self._awaited[number] = awaited
        self._send(JobRequest(number, spec))
        return awaited.result()

    def _send(self, message: DriverConfig | JobRequest) -> None:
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
        error = ErrorMessage("The Ray cluster was lost.", "See whether it is up with: ray status")
        with self._driver.stdout as lines, suppress(msgspec.MsgspecError):
            for line in lines:
                match msgspec.json.decode(line, type=Ready | JobResponse | Failure):
                    case Ready(width):
                        self._ready.set_result(width)
                    case JobResponse(number, result):
                        self._awaited.pop(number).set_result(result)
                    case Failure(error):
                        break
            else:
                if not self._ready.done():
                    error = self._startup_error()
        with self._lock:
            self._fatal_error = error
        if not self._ready.done():
            self._ready.set_exception(Outage(*error))
        for awaited in self._awaited.values():
            awaited.set_result(None)

    def _startup_error(self) -> ErrorMessage:
        lines = []
        with suppress(OSError):
            lines = self._log.read_text(errors="replace").strip().splitlines()
        cause = scrub_text(lines[-1].strip()) if lines else "it gave no reason"
        return ErrorMessage(f"Ray ended before it had a worker: {cause}")


def _report_in(result: Result) -> RunReport:
    # The agent's standard error goes where it would go if the agent ran on this machine.
    with suppress(OSError):
        os.write(2, result.printed.encode())
    if result.report is None:
        assert result.error
        raise Error(*result.error)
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
    address: str | None,
    store: str,
    width: int | None,
    seconds: float | None,
    code: Path | None = None,
) -> Iterator[Cluster]:
    """Joins the cluster at `address` or `RAY_ADDRESS`, or else starts a temporary local one.

    The workers get the folder `code`, if it is given, in place of the working folder.
    """
    if not find_spec("ray"):
        raise Error("`engine=\"ray\"` needs Ray. Install it with: pip install 'runback[ray]'")
    address = address or os.environ.get("RAY_ADDRESS")
    if address in ("", "local"):
        address = None
    if address and address != "auto":
        _require_reachable(address)
    with unrecorded(), ExitStack() as stack:
        root = Path.cwd()
        folder = stack.enter_context(swept_folder())
        package = folder / "code.zip"
        shipping.pack(code or root, store, package)
        relay = None
        if is_url(store) and not address:
            relay = stack.enter_context(closing(RelayServer(open_store(store).database))).path
        machine = None if is_url(store) else platform.node()
        paths = shipping.import_paths(root)
        worker_config = WorkerConfig(
            version("runback"), store, machine, relay, str(root), paths, seconds
        )
        driver = stack.enter_context(_driver(folder, is_joining=address is not None))
        yield Cluster(
            driver, DriverConfig(address, str(package), str(folder), width, worker_config)
        )


def _require_reachable(address: str) -> None:
    """Fails at once, where Ray itself would keep retrying."""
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
    environment = {**(_JOIN_TIMEOUTS if is_joining else {}), **os.environ, **_DRIVER_ENVIRONMENT}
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
                driver.wait(_SECONDS_TO_EXIT)
        finally:
            driver.kill()
            driver.wait()
