"""A Ray cluster on loopback, each of whose nodes is a process tree that can be killed.

`ray start` would run the API server, which reaches out even with usage statistics off.
"""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from runback.experiments.cluster import privacy
from runback.isolation.network_namespace import die_with_parent

_NOTICES_A_DEATH_SOON = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 300,
    "health_check_failure_threshold": 5,
}


class Node:
    def __init__(self, folder, head=None, env=None):
        """It has one CPU, and its agents find its `name` in NODE."""
        self.name = "second" if head else "head"
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, str(folder), *([head.address] if head else [])],
            env={**os.environ, **privacy.ENVIRONMENT, "NODE": self.name, **(env or {})},
            cwd="/",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.address = json.loads(self._process.stdout.readline())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        """As when the machine loses its power."""
        if self._process.poll() is None:
            for pid in family(self._process.pid):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self._process.communicate()


def family(pid):
    """The process and its descendants, parents first."""
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            parents[int(stat.parent.name)] = int(stat.read_bytes().rpartition(b")")[2].split()[1])
    found = [pid]
    for each in found:
        found += [child for child, parent in parents.items() if parent == each]
    return found


def _serve(folder, head=None):
    from ray._private import node, parameter

    die_with_parent()
    privacy.without_services()
    place = {"gcs_address": head} if head else {"_system_config": _NOTICES_A_DEATH_SOON}
    parameters = parameter.RayParams(
        num_cpus=1,
        object_store_memory=80 << 20,
        temp_dir=folder,
        min_worker_port=0,
        max_worker_port=0,
        node_manager_port=0,
        **privacy.NODE,
        **place,
    )
    running = node.Node(parameters, head=not head)
    print(json.dumps(running.gcs_address), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _serve(*sys.argv[1:])
