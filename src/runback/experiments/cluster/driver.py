"""The process that joins the cluster.

It reads requests on standard input and writes responses on standard output, one line of JSON each.
It exits when its input ends.
"""

from __future__ import annotations

import logging
import math
import os
import threading
from contextlib import suppress
from typing import Any

import msgspec
import ray

from runback.core.errors import Error
from runback.experiments.cluster import privacy
from runback.experiments.cluster.messages import (
    JOBS_PER_WORKER,
    DriverConfig,
    ErrorMessage,
    Failure,
    JobRequest,
    Ready,
)
from runback.experiments.cluster.worker_pool import WorkerPool, cause_of
from runback.isolation.network_namespace import die_with_parent

_MAX_LOCAL_WIDTH = 8
_MAX_WIDTH = 32
"""Defaults. Each worker holds connections to the store, and each check runs in the caller."""
_OBJECT_BYTES = 80 << 20
"""About the least that Ray accepts. Journals go through the store, not through Ray."""
_MAX_FOLDER = 40
"""Ray puts sockets deep below its folder, and their paths are limited."""


class _Caller:
    def __init__(self) -> None:
        """Moves the pipes aside, so that Ray neither reads a request nor prints into a response."""
        self.lines = os.fdopen(os.dup(0), "rb")
        self._responses = os.fdopen(os.dup(1), "wb")
        self._lock = threading.Lock()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)

    def tell(self, message: msgspec.Struct) -> None:
        with self._lock, suppress(OSError):
            self._responses.write(msgspec.json.encode(message) + b"\n")
            self._responses.flush()


def main() -> None:
    die_with_parent()
    caller = _Caller()
    config = msgspec.json.decode(caller.lines.readline(), type=DriverConfig)
    pool = WorkerPool(config.worker_config, caller.tell)
    try:
        width = _join(config) if config.address else _start(config)
        pool.begin(math.ceil(width / JOBS_PER_WORKER))
        caller.tell(Ready(width))
        for line in caller.lines:
            pool.requests.put(msgspec.json.decode(line, type=JobRequest))
    except Error as error:
        caller.tell(Failure(ErrorMessage(error.message, error.hint)))
    except Exception as problem:
        what = f"at {config.address} cannot be joined" if config.address else "cannot be started"
        caller.tell(Failure(ErrorMessage(f"The Ray cluster {what}: {cause_of(problem)}")))
    finally:
        pool.end()
        ray.shutdown()


def _join(config: DriverConfig) -> int:
    ray.init(config.address, **_options(config))
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    for node in nodes:
        if refusal := config.worker_config.error_for(node["NodeManagerHostname"]):
            raise Error(*refusal)
    cores = int(sum(node["Resources"]["CPU"] for node in nodes))
    return config.width or min(JOBS_PER_WORKER * max(cores, 1), _MAX_WIDTH)


def _start(config: DriverConfig) -> int:
    width = config.width or min(JOBS_PER_WORKER * (os.cpu_count() or 1), _MAX_LOCAL_WIDTH)
    privacy.without_services()
    ray.init(
        "local",
        num_cpus=math.ceil(width / JOBS_PER_WORKER),
        object_store_memory=_OBJECT_BYTES,
        _temp_dir=config.folder if len(config.folder) <= _MAX_FOLDER else None,
        **privacy.NODE,
        **_options(config),
    )
    return width


def _options(config: DriverConfig) -> dict[str, Any]:
    shipped = {"working_dir": config.package}
    return {"runtime_env": shipped, "log_to_driver": False, "logging_level": logging.ERROR}


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main()
