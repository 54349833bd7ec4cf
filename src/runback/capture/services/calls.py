"""What the adapters for databases and mail servers share.

These clients hold a connection, and a connection has state: a login, settings, a transaction. A
replayed step opens no connection. Its adapter remembers what the step did to that state, and
repeats it on a real connection when a live step first needs one. The adapters call this catching
up.
"""

from __future__ import annotations

import inspect
from collections.abc import Coroutine
from typing import Any

from runback.capture.guard.step_context import enclosing_step
from runback.capture.versions import has_capture_version
from runback.core.codec import Tree
from runback.core.log.facts import Facts
from runback.runtime.base.concurrency import Concurrency, run_sync
from runback.runtime.pipeline.begin import begin_step
from runback.runtime.pipeline.executor import run_step
from runback.runtime.state.call import Call
from runback.runtime.state.step import StepState
from runback.runtime.state.task import TaskContext, current_task

HIDDEN = "(not stored)"
"""Stands in a step's input for a password."""


def task_for_service() -> TaskContext | None:
    """Returns the task in which a call of a client is a step, or None if the call is not one."""
    task = current_task()
    if task is None or enclosing_step(task):
        return None
    control = task.run.control
    if control.is_closed or control.awaited_agent or not has_capture_version(1, task.run):
        return None
    return task


async def resolved(value: Any) -> Any:
    """Returns the result of a client's method, whether the client is sync or async."""
    return await value if inspect.isawaitable(value) else value


def finish(work: Coroutine[Any, Any, Any], io: Concurrency) -> Any:
    """Returns the coroutine to an async caller, and its result to a sync caller."""
    return work if io.is_async else run_sync(work)


def readable(data: bytes, encoding: str = "utf-8") -> str | bytes:
    """Returns bytes as text if they are text, so that a person can read the step."""
    try:
        return data.decode(encoding)
    except UnicodeError:
        return data


class ServiceCall(Call):
    """One exchange with a server. A subclass implements `perform`."""

    kind = "service"
    is_remote = True
    step: StepState | None = None
    was_performed = False
    """Whether the real server was asked, or was about to be."""
    default_result: Any = None
    """What the agent gets if a person has settled the step as done, and gave no result."""

    def __init__(self, name: str, given: dict[str, Any], io: Concurrency, *, effect: bool) -> None:
        self.name = name
        self.input = given
        self.effect = effect
        self.io = io
        self.live_facts: Facts = {}
        """What `perform` has found out about the connection."""

    async def perform(self) -> Any:
        raise NotImplementedError

    def invoke(self) -> Any:
        self.was_performed = True
        return finish(self.perform(), self.io)

    def facts(self, output: Any) -> Facts:
        return dict(self.live_facts)

    def from_override(self, result: Tree, recorded: Tree) -> Any:
        if result is None and recorded is None:
            return self.default_result
        return super().from_override(result, recorded)

    @property
    def known_facts(self) -> Facts:
        """The facts that go with the result which the agent got, whether live or recorded."""
        step = self.step
        if step and step.is_replayed and step.recorded:
            return step.recorded.facts
        return self.live_facts

    async def run(self, task: TaskContext) -> Any:
        self.step = begin_step(task, self)
        outcome = await run_step(task.run, self.step, self.io)
        return outcome.unwrap()
