"""The ids of checkpoints, from which LangGraph derives those of tasks and of interrupts.

A replay or a fork gets the recorded ids. A resume gets new ones, because the real checkpointer
still holds what the earlier execution saved under the recorded ones.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from typing import Any
from uuid import UUID

from runback.capture.framework_api.state import current_task, recorded_id
from runback.capture.framework_api.tools import patch

_UNSAVED = -2 & 0x3FFF
"""The clock sequence in the id of the empty checkpoint that a new thread starts from."""

_reserved: ContextVar[str | None] = ContextVar("reserved_checkpoint_id", default=None)


def hook() -> None:
    for module in ("langgraph.pregel._loop", "langgraph.pregel.main"):
        patch(import_module(module), "create_checkpoint", _create_checkpoint)


def draw(parent: Any, step: int) -> str:
    """Returns the id for the checkpoint that follows `parent`."""
    live = str(import_module("langgraph.checkpoint.base.id").uuid6(clock_seq=step))
    recorded = recorded_id("langgraph checkpoint", live)
    task = current_task()
    if task is None or task.run.mode.is_live:
        return live
    # A checkpointer takes the greatest id for the latest, so a recorded id has to keep the order.
    return recorded if recorded > parent["id"] or _is_unsaved(parent["id"]) else live


def _is_unsaved(checkpoint: str) -> bool:
    try:
        return UUID(checkpoint).clock_seq == _UNSAVED
    except ValueError:
        return False


@contextmanager
def reserved(checkpoint: str) -> Iterator[None]:
    """Gives this id to the checkpoint that is created inside the block."""
    token = _reserved.set(checkpoint)
    try:
        yield
    finally:
        _reserved.reset(token)


def _create_checkpoint(
    create: Callable[..., Any], parent: Any, channels: Any, step: int, **options: Any
) -> Any:
    if not options.get("id") and current_task():
        options["id"] = _reserved.get() or draw(parent, step)
    return create(parent, channels, step, **options)
