"""Hands a member's token to the agents that it calls, over HTTP or as processes."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

from runback.runtime.extensions.groups.membership import is_member, token_at
from runback.runtime.extensions.groups.propagation import HEADER, VARIABLE
from runback.runtime.state.task import current_task


@contextmanager
def link_header(headers: MutableMapping[str, str], url: str) -> Iterator[None]:
    """Only while the request is sent, so that neither the agent nor a redirect gets to see it."""
    task = current_task()
    step = task.step if task and is_member(task.run) else None
    is_wanted = (
        task and step and task.run.settings.is_linked(url, is_model=step.call.kind == "model")
    )
    if not (token := is_wanted and token_at(task)):
        yield
        return
    # A gateway may be passing on the header that it was sent.
    given, headers[HEADER] = headers.get(HEADER), token
    try:
        yield
    finally:
        del headers[HEADER]
        headers.update({HEADER: given} if given else {})


def start_linked(init: Callable[..., None], *args: Any, **options: Any) -> None:
    """Around `Popen.__init__`, through which asyncio and `subprocess.run` go too."""
    task = current_task()
    is_step = task and task.step and task.step.call.kind == "process"
    if is_step and len(args) <= _BEFORE_ENV and (token := token_at(task)):
        given = os.environ if options.get("env") is None else options["env"]
        options["env"] = {**given, VARIABLE: token}
    init(*args, **options)


_BEFORE_ENV = 11
"""How many arguments of `Popen.__init__` come before `env`."""
