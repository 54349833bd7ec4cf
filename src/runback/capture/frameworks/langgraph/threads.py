"""Tells what a run wrote to a checkpointer itself from what was there before."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable
from importlib import import_module
from typing import Any

from runback.capture.frameworks.langgraph.ownership import OwnCheckpoints
from runback.runtime.base.context import unrecorded
from runback.runtime.state.run import RunContext, RunLocal
from runback.runtime.state.task import TaskContext, current_task

ADDRESS = ("thread_id", "checkpoint_ns", "checkpoint_id")
_TASK_ID = re.compile(r":[^|]*")


class Threads:
    """What one run has done with one checkpointer. A place is a thread and a namespace in it."""

    def __init__(self, run: RunContext, saver: Any) -> None:
        self.is_live = run.mode.is_live
        self.memory = import_module("langgraph.checkpoint.memory").InMemorySaver(serde=saver.serde)
        self.own: set[str] = set()
        """The ids of the checkpoints that this run made."""
        self.advanced: set[tuple[str, str]] = set()
        self.loaded: set[tuple[str, str, str | None]] = set()
        self.older: set[tuple[str, str]] = set()
        """The places that held checkpoints before this run."""
        self.deleted: set[str] = set()
        self.marked: set[str] = set()
        """The ids of the checkpoints that have a step."""
        self.served: dict[str, Any] = {}
        """In a resume: how the run found each thread that it went on to write."""
        self.earlier: OwnCheckpoints | None = None
        self.gone_on: set[str] = set()
        """In a resume: the threads that others have written since the run loaded them."""

    def knows(self, config: Any) -> bool:
        """Whether the run has itself made, or already loaded, what this address leads to."""
        thread, namespace, checkpoint = at = address(config)
        if at in self.loaded or checkpoint in self.own or self.is_new(thread, namespace):
            return True
        return checkpoint is None and (thread, namespace) in self.advanced

    def is_new(self, thread: str, namespace: str) -> bool:
        """A subgraph's namespace names its task, whose id follows from the parent's checkpoint."""
        parts = namespace.split("|")
        return thread in self.deleted or any(
            (thread, "|".join(parts[:depth])) in self.advanced and ":" in "".join(parts[depth:])
            for depth in range(len(parts))
        )

    def remember(self, config: Any, saved: Any) -> None:
        asked = address(config)
        if saved is None:
            # Another process may yet start this thread, so the next look is a step again.
            return
        self.older.add(asked[:2])
        is_first = address(saved.config) not in self.loaded
        self.loaded |= {asked, address(saved.config)}
        if is_first and not self.is_live:
            where = {"checkpoint_ns": "", **saved.config["configurable"], "checkpoint_id": None}
            parent = {"configurable": where | (saved.parent_config or {}).get("configurable", {})}
            versions = saved.checkpoint["channel_versions"]
            tasks: dict[str, list[Any]] = {}
            for task, *write in saved.pending_writes or ():
                tasks.setdefault(task, []).append(write)
            with unrecorded():
                at = self.memory.put(parent, saved.checkpoint, saved.metadata, versions)
                for task, writes in tasks.items():
                    self.memory.put_writes(at, writes, task)


_threads: RunLocal[dict[int, tuple[Any, Threads]]] = RunLocal()
_lock = threading.Lock()


def threads_of(task: TaskContext, saver: Any) -> Threads:
    with _lock:
        known = _threads.setdefault(task.run, {})
        if id(saver) not in known:
            known[id(saver)] = saver, Threads(task.run, saver)
        return known[id(saver)][1]


def clone_saver(clone: Callable[..., Any], saver: Any, *args: Any, **kwargs: Any) -> Any:
    twin = clone(saver, *args, **kwargs)
    if task := current_task():
        threads = threads_of(task, saver)
        threads.memory.serde = twin.serde
        _threads[task.run][id(twin)] = twin, threads
    return twin


def address(config: Any) -> tuple[str, str, str | None]:
    thread, namespace, checkpoint = map((config or {}).get("configurable", {}).get, ADDRESS)
    return str(thread), namespace or "", checkpoint or None


def place(config: Any) -> dict[str, Any]:
    thread, namespace, _ = address(config)
    return {"thread": thread, **({"graph": _TASK_ID.sub("", namespace)} if namespace else {})}
