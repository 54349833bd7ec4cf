"""Keeps a resume from dropping the turns that a thread has had since its run stopped.

A resume continues from the checkpoint that the run first loaded, and its checkpoints become the
thread's latest. That is only right if the thread's latest checkpoint is still the run's own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

from runback.capture.framework_api.state import RunContext
from runback.core.errors import Error
from runback.core.log.recording import Recording

TOPIC = "checkpoint ids"
"""The thread and id of each checkpoint that was saved before its step, or without one."""


class OwnCheckpoints:
    """The checkpoints that a run saved before it was resumed."""

    def __init__(self, recording: Recording) -> None:
        noted = recording.noted(TOPIC)
        self._ids: set[str] = {checkpoint for _, checkpoint in noted}
        self._threads: set[str] = {thread for thread, _ in noted}
        self._positions: dict[str, set[tuple[int, str]]] = defaultdict(set)
        for step in recording.every_step:
            if "checkpoint_id" not in step.facts:
                continue
            self._ids.add(step.facts["checkpoint_id"])
            position = recording.tree_or_none(step.input) or {}
            if "thread" in position and "graph" not in position:
                source = "loop" if step.name.startswith("after ") else step.name
                self._positions[position["thread"]].add((position["step"], source))

    def has_written(self, thread: str) -> bool:
        return thread in self._threads or bool(self._positions[thread])

    async def cover_changes(
        self, thread: str, loaded: Any, latest: Any, get: Callable[[Any], Awaitable[Any]]
    ) -> bool:
        """Whether every checkpoint that the thread has gained since `loaded` is the run's own.

        An earlier resume has saved the run's checkpoints again under new ids. Those are recognised
        by their position.
        """
        while latest is not None and latest.checkpoint["id"] not in self._ids:
            step, source = latest.metadata.get("step"), latest.metadata.get("source")
            if loaded is not None and loaded.checkpoint["id"] == latest.checkpoint["id"]:
                return True
            if self._positions[thread].isdisjoint({(step, source), (step, "exit")}):
                return False
            latest = await get(latest.parent_config) if latest.parent_config else None
        return True


def is_refilled_in_memory(saver: Any, loaded: Any, latest: Any) -> bool:
    """Whether this is an in-memory saver that the program filled again, under new ids."""
    if type(saver).__name__ != "InMemorySaver" or loaded is None or latest is None:
        return False
    return bool(loaded.metadata.get("step") == latest.metadata.get("step"))


def refuse(run: RunContext, thread: str) -> NoReturn:
    run.control.fail(
        Error(
            f"The LangGraph thread {thread!r} has new turns since run {run.id} stopped. "
            "Resuming the run would drop those turns from the thread.",
            f"See what the run has done with `runback show {run.id}`, and send what is left "
            "as a new turn.",
        )
    )
