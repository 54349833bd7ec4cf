"""Passes a group's link token to the agents that a run calls, over HTTP or as subprocesses."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

from runback.runtime.extensions.groups.membership import is_member, token_at
from runback.runtime.extensions.groups.propagation import HEADER, VARIABLE
from runback.runtime.state.task import current_task

_ARGUMENTS_BEFORE_ENV = 11
"""How many positional arguments of `Popen.__init__` come before `env`."""


@contextmanager
def link_header(headers: MutableMapping[str, str], url: str) -> Iterator[None]:
    """Adds the token only while the request is sent, so that no agent or redirect sees it."""
    token = _token_for(url)
    if not token:
        yield
        return
    # A gateway may be forwarding the header that it received.
    previous = headers.get(HEADER)
    headers[HEADER] = token
    try:
        yield
    finally:
        del headers[HEADER]
        if previous:
            headers[HEADER] = previous


def _token_for(url: str) -> str | None:
    task = current_task()
    if task is None or task.step is None or not is_member(task.run):
        return None
    if not task.run.settings.is_linked(url, is_model=task.step.call.kind == "model"):
        return None
    return token_at(task)


def start_linked(init: Callable[..., None], *args: Any, **options: Any) -> None:
    """Wraps `Popen.__init__`, which asyncio and `subprocess.run` use too."""
    task = current_task()
    is_process_step = task and task.step and task.step.call.kind == "process"
    if is_process_step and len(args) <= _ARGUMENTS_BEFORE_ENV:
        token = token_at(task)
        if token:
            environment = os.environ if options.get("env") is None else options["env"]
            options["env"] = {**environment, VARIABLE: token}
    init(*args, **options)
