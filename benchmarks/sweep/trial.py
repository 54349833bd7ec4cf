"""Records one good run of each agent of a pair, and sweeps it."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import io
import os
import tempfile
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import runback
from benchmarks.sweep.services import Services, serving


@dataclass(frozen=True)
class Trial:
    """A pair, and the JSON of the sweep of each of its agents."""

    name: str
    kind: str
    buggy: dict[str, Any]
    fixed: dict[str, Any]

    @property
    def is_found(self) -> bool:
        return any(finding["kind"] == self.kind for finding in self.buggy["findings"])

    @property
    def is_twin_accused(self) -> bool:
        return any(finding["kind"] == self.kind for finding in self.fixed["findings"])


def try_pair(name: str) -> Trial:
    """Sweeps a pair. Call it once in a process, because the pair reads addresses on import."""
    with serving() as services, tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ):
        os.environ.update(services.environment, NO_PROXY="*", LANGSMITH_TRACING="false")
        # The stand-ins speak plain HTTP, and loading certificates would take most of each fork.
        os.environ.pop("SSL_CERT_FILE", None)
        os.environ["SSL_CERT_DIR"] = empty
        pair = import_module(f"benchmarks.sweep.pairs.{name}")
        check = getattr(pair, "check", None)
        buggy = record_and_sweep(pair.buggy, check, services)
        fixed = record_and_sweep(pair.fixed, check, services)
    return Trial(name, pair.KIND, buggy, fixed)


def record_and_sweep(function: Any, check: Any, services: Services) -> dict[str, Any]:
    """Sweeps with no model at hand, and asserts that the sweep touched nothing real."""
    with (
        tempfile.TemporaryDirectory() as store,
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        agent = runback.agent(store=store)(function)
        record(agent.with_options(id="good"))
        requests, files = list(services.requests), contents(Path(folder))
        sweep = runback.Journal(store).sweep(
            "good", agent=agent, check=check, offline=True, fork_timeout=20
        )
        assert services.requests == requests, "The sweep reached a service."
        assert contents(Path(folder)) == files, "The sweep changed a real file."
        return sweep.to_json()


def record(agent: Any) -> None:
    result = agent()
    if inspect.iscoroutine(result):
        asyncio.run(result)


def contents(folder: Path) -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
