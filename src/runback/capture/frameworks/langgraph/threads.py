"""Tells what a run wrote to a checkpointer itself from what was there before."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable
from importlib import import_module
from typing import Any

from runback.capture.framework_api.state import (
    RunContext,
    RunLocal,
    TaskContext,
    current_task,
    unrecorded,
)
from runback.capture.frameworks.langgraph.ownership import OwnCheckpoints

ADDRESS = ("thread_id", "checkpoint_ns", "checkpoint_id")
_TASK_ID = re.compile(r":[^|]*")


class SaverState:
    """What one run has done with one checkpointer."""

    def __init__(self, run: RunContext, saver: Any) -> None:
        self.is_live = run.mode.is_live
        self.memory = import_module("langgraph.checkpoint.memory").InMemorySaver(serde=saver.serde)
        """A replay or a fork writes here, and leaves the real checkpointer alone."""
        self.own: set[str] = set()
        """The ids of the checkpoints that this run made."""
        self.advanced: set[tuple[str, str]] = set()
        """The threads and namespaces to which this run has added a checkpoint."""
        self.loaded: set[tuple[str, str, str | None]] = set()
        self.older: set[tuple[str, str]] = set()
        """The threads and namespaces that held checkpoints before this run."""
        self.deleted: set[str] = set()
        self.with_step: set[str] = set()
        """The ids of the checkpoints that have a step."""
        self.first_seen: dict[str, Any] = {}
        """In a resume: the checkpoint that the run first loaded, for each thread it wrote to."""
        self.earlier_checkpoints: OwnCheckpoints | None = None
        self.changed_by_others: set[str] = set()
        """In a resume: the threads that others have written since the run loaded them."""

    def knows(self, config: Any) -> bool:
        """Whether the run has itself made, or already loaded, the checkpoint at this address."""
        thread, namespace, checkpoint = at = address(config)
        if at in self.loaded or checkpoint in self.own or self.is_new(thread, namespace):
            return True
        return checkpoint is None and (thread, namespace) in self.advanced

    def is_new(self, thread: str, namespace: str) -> bool:
        """Whether the namespace cannot hold a checkpoint from before this run.

        A subgraph's namespace contains its task's id, which is derived from the parent's
        checkpoint. So the namespace is new if this run made that checkpoint.
        """
        parts = namespace.split("|")
        return thread in self.deleted or any(
            (thread, "|".join(parts[:depth])) in self.advanced and ":" in "".join(parts[depth:])
            for depth in range(len(parts))
        )

    def remember(self, config: Any, saved: Any) -> None:
        requested = address(config)
        if saved is None:
            # Another process may yet start this thread, so the next read is a step again.
            return
        self.older.add(requested[:2])
        is_first = address(saved.config) not in self.loaded
        self.loaded |= {requested, address(saved.config)}
        if is_first and not self.is_live:
            self._copy_to_memory(saved)

    def _copy_to_memory(self, saved: Any) -> None:
        where = {"checkpoint_ns": "", **saved.config["configurable"], "checkpoint_id": None}
        parent = {"configurable": where | (saved.parent_config or {}).get("configurable", {})}
        versions = saved.checkpoint["channel_versions"]
        tasks: dict[str, list[Any]] = {}
        for task, *write in saved.pending_writes or ():
            tasks.setdefault(task, []).append(write)
        with unrecorded():
            config = self.memory.put(parent, saved.checkpoint, saved.metadata, versions)
            for task, writes in tasks.items():
                self.memory.put_writes(config, writes, task)


_states: RunLocal[dict[int, tuple[Any, SaverState]]] = RunLocal()
_lock = threading.Lock()


def state_of(task: TaskContext, saver: Any) -> SaverState:
    with _lock:
        known = _states.setdefault(task.run, {})
        if id(saver) not in known:
            known[id(saver)] = saver, SaverState(task.run, saver)
        return known[id(saver)][1]


def clone_saver(clone: Callable[..., Any], saver: Any, *args: Any, **kwargs: Any) -> Any:
    copy = clone(saver, *args, **kwargs)
    if task := current_task():
        state = state_of(task, saver)
        state.memory.serde = copy.serde
        _states[task.run][id(copy)] = copy, state
    return copy


def address(config: Any) -> tuple[str, str, str | None]:
    """Returns the thread, the namespace and the checkpoint id that a config names."""
    configurable = (config or {}).get("configurable", {})
    thread, namespace, checkpoint = (configurable.get(key) for key in ADDRESS)
    return str(thread), namespace or "", checkpoint or None


def position_of(config: Any) -> dict[str, Any]:
    """Returns the part of an address that is the same in every run, for a step's input."""
    thread, namespace, _ = address(config)
    position = {"thread": thread}
    if namespace:
        position["graph"] = _TASK_ID.sub("", namespace)
    return position
