"""Keeps a local cluster from contacting or listening to other machines.

By default, Ray finds its own address by opening a socket to a public name server, and listens on
that address. Its API server, which runs even with the dashboard and usage statistics off, queries
the metadata services of three clouds. So does its search for TPUs, if it finds one.
"""

from __future__ import annotations

from typing import Any

from runback.core.errors import Error

ENVIRONMENT = {
    # Despite its name, this holds on Linux too: Ray then takes loopback for its own address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # A worker that is started ahead lacks the shipped code, so it would never be used.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
"""These variables have to be set before Ray is imported."""

NODE: dict[str, Any] = {"include_dashboard": False, "num_gpus": 0, "resources": {"TPU": 0}}
"""The arguments of a node that looks for no accelerators."""


def without_services() -> None:
    """Disables the services that no option turns off. The autoscaler would take a fixed port."""
    from ray._private.node import Node

    for name in ("start_api_server", "start_monitor", "start_log_monitor"):
        if not hasattr(Node, name):
            raise Error(
                "This version of Ray cannot be started without its API server.",
                "Start a cluster yourself, and pass `ray_address=`.",
            )
        setattr(Node, name, lambda *_, **__: None)
