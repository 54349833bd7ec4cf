"""LangGraph's stores, as `memory` steps."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from importlib import import_module
from typing import Any

from runback.capture.framework_api.state import (
    RunContext,
    current_task,
    named_arguments,
    unrecorded,
)
from runback.capture.framework_api.tools import FrameworkCall, Tree, decode, patch
from runback.capture.frameworks.langgraph.subclasses import patch_with_subclasses

_private_stores: weakref.WeakKeyDictionary[Any, weakref.ref[RunContext]] = (
    weakref.WeakKeyDictionary()
)
"""The in-memory stores that a replay or a fork made itself, and that no other code can see."""


def hook() -> None:
    patch(import_module("langgraph.store.memory").InMemoryStore, "__init__", _make_store)
    arounds = {}
    for name in ("get", "search", "list_namespaces", "put", "delete", "batch"):
        arounds[name] = partial(_on_store, name, False)
        arounds[f"a{name}"] = partial(_on_store, name, True)
    patch_with_subclasses(import_module("langgraph.store.base").BaseStore, arounds)


def _is_in_memory(store: Any) -> bool:
    return type(store).__module__ == "langgraph.store.memory"


def _make_store(make: Callable[..., None], store: Any, /, *args: Any, **kwargs: Any) -> None:
    make(store, *args, **kwargs)
    task = current_task()
    # A store with an index would call an embedding model to repeat a write.
    if task and task.run.replayer and _is_in_memory(store) and not store.index_config:
        _private_stores[store] = weakref.ref(task.run)


class _StoreCall(FrameworkCall):
    repeat: Callable[[], object] | None = None
    """Repeats a replayed write in a private store, so that a new read in a fork finds it."""

    def deserialize(self, data: bytes) -> Any:
        if self.repeat:
            with unrecorded():
                self.repeat()
        return decode(data)

    def from_override(self, result: Tree, recorded: Tree) -> Any:
        """For `get`, the user gives the value alone. For `search`, a value for each key."""
        stores = import_module("langgraph.store.base")
        given = super().from_override(result, None)
        if not isinstance(given, dict) or self.name not in ("store.get", "store.search"):
            return super().from_override(result, recorded)
        times = dict.fromkeys(("created_at", "updated_at"), datetime.fromtimestamp(0, UTC))
        namespace = next(iter(self.input.values()))
        if self.name == "store.get":
            return stores.Item(namespace=namespace, key=self.input["key"], value=given, **times)
        return [stores.SearchItem(namespace, key, value, **times) for key, value in given.items()]


def _on_store(
    name: str, is_async: bool, method: Callable[..., Any], store: Any, /, *args: Any, **kwargs: Any
) -> Any:
    task = current_task()
    is_nested = task and task.step and isinstance(task.step.call, _StoreCall)
    # A batching store's worker carries out calls that are steps already, in their own tasks.
    worker = getattr(store, "_task", None) if is_async else None
    if worker and worker is asyncio.current_task():
        return _unrecorded(partial(method, store, *args, **kwargs))
    if task is None or is_nested:
        return method(store, *args, **kwargs)

    given = named_arguments(method, store, args, kwargs)
    writes = name in ("put", "delete")
    if name == "batch":
        operations = list(next(iter(given.values())))
        # The operations may be an iterator, which has now been read.
        args, kwargs = (operations,), {}
        given = {"ops": operations}
        writes = any(type(operation).__name__ == "PutOp" for operation in operations)
    invoke = partial(method, store, *args, **kwargs)
    call = _StoreCall(f"store.{name}", given, invoke, kind="memory", effect=writes)
    if writes and _is_in_memory(store) and _private_stores.get(store) == weakref.ref(task.run):
        call.repeat = partial(getattr(store, name), *args, **kwargs)
    return call.run_async() if is_async else call.run()


async def _unrecorded(invoke: Callable[[], Any]) -> Any:
    with unrecorded():
        return await invoke()
