"""The process that joins the cluster. It takes orders on standard input, and answers on standard
output, one line of JSON each. It leaves when its input ends."""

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
from runback.experiments.cluster.messages import LANES, Complaint, Failure, Order, Ready, Setup
from runback.experiments.cluster.worker_pool import WorkerPool, cause_of
from runback.isolation.network_namespace import die_with_parent

_MAX_LOCAL_WIDTH, _MAX_WIDTH = 8, 32
"""By default. Every worker holds connections to the store, and every check runs on the caller."""
_OBJECT_BYTES = 80 << 20
"""About the least that Ray accepts. Journals go through the store, not through Ray."""
_MAX_FOLDER = 40
"""Ray puts sockets deep below its folder, and their paths are limited."""


class _Caller:
    def __init__(self) -> None:
        """Ray and its processes must neither read an order nor print into an answer."""
        self.lines, self._answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        self._lock = threading.Lock()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)

    def tell(self, message: msgspec.Struct) -> None:
        with self._lock, suppress(OSError):
            self._answers.write(msgspec.json.encode(message) + b"\n")
            self._answers.flush()


def main() -> None:
    die_with_parent()
    caller = _Caller()
    setup = msgspec.json.decode(caller.lines.readline(), type=Setup)
    crew = WorkerPool(setup.briefing, caller.tell)
    try:
        width = _join(setup) if setup.address else _start(setup)
        crew.begin(math.ceil(width / LANES))
        caller.tell(Ready(width))
        for line in caller.lines:
            crew.orders.put(msgspec.json.decode(line, type=Order))
    except Error as error:
        caller.tell(Failure(Complaint(error.message, error.hint)))
    except Exception as problem:
        what = f"at {setup.address} cannot be joined" if setup.address else "cannot be started"
        caller.tell(Failure(Complaint(f"The Ray cluster {what}: {cause_of(problem)}")))
    finally:
        crew.end()
        ray.shutdown()


def _join(setup: Setup) -> int:
    ray.init(setup.address, **_options(setup))
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    for node in nodes:
        if complaint := setup.briefing.bars(node["NodeManagerHostname"]):
            raise Error(*complaint)
    cores = int(sum(node["Resources"]["CPU"] for node in nodes))
    return setup.width or min(LANES * max(cores, 1), _MAX_WIDTH)


def _start(setup: Setup) -> int:
    width = setup.width or min(LANES * (os.cpu_count() or 1), _MAX_LOCAL_WIDTH)
    privacy.without_services()
    ray.init(
        "local",
        num_cpus=math.ceil(width / LANES),
        object_store_memory=_OBJECT_BYTES,
        _temp_dir=setup.folder if len(setup.folder) <= _MAX_FOLDER else None,
        **privacy.NODE,
        **_options(setup),
    )
    return width


def _options(setup: Setup) -> dict[str, Any]:
    shipped = {"working_dir": setup.package}
    return {"runtime_env": shipped, "log_to_driver": False, "logging_level": logging.ERROR}


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main()
