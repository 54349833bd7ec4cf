"""LangGraph's stores, as `memory` steps."""

from __future__ import annotations

import asyncio
import inspect
import weakref
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from importlib import import_module
from typing import Any

from runback.capture.framework_api.calls import FrameworkCall
from runback.capture.frameworks.langgraph.subclasses import patch_family
from runback.core.codec import Tree, decode
from runback.runtime.base.context import unrecorded
from runback.runtime.base.patching import patch
from runback.runtime.state.run import RunContext
from runback.runtime.state.task import current_task

_scratch: weakref.WeakKeyDictionary[Any, weakref.ref[RunContext]] = weakref.WeakKeyDictionary()
"""The stores in memory that a replay or a fork made itself, and that nobody else can see."""


def hook() -> None:
    patch(import_module("langgraph.store.memory").InMemoryStore, "__init__", _make_store)
    methods = ("get", "search", "list_namespaces", "put", "delete", "batch")
    arounds = {a + name: partial(_on_store, name, bool(a)) for name in methods for a in ("", "a")}
    patch_family(import_module("langgraph.store.base").BaseStore, arounds)


def _is_in_memory(store: Any) -> bool:
    return type(store).__module__ == "langgraph.store.memory"


def _make_store(make: Callable[..., None], store: Any, /, *args: Any, **kwargs: Any) -> None:
    make(store, *args, **kwargs)
    task = current_task()
    # One with an index would call an embedding model to make a write again.
    if task and task.run.replayer and _is_in_memory(store) and not store.index_config:
        _scratch[store] = weakref.ref(task.run)


class _Memory(FrameworkCall):
    repeat: Callable[[], object] | None = None
    """Makes a served write again, so that a fork which asks something new finds it."""

    def deserialize(self, data: bytes) -> Any:
        if self.repeat:
            with unrecorded():
                self.repeat()
        return decode(data)

    def from_override(self, result: Tree, recorded: Tree) -> Any:
        """For `get`, the user gives the value alone. For `search`, a value for each key."""
        given, stores = super().from_override(result, None), import_module("langgraph.store.base")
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
    is_nested = task and task.step and isinstance(task.step.call, _Memory)
    # A batching store's worker carries out calls that are steps already, in their own tasks.
    if is_async and (worker := getattr(store, "_task", None)) and worker is asyncio.current_task():
        return _unrecorded(partial(method, store, *args, **kwargs))
    if task is None or is_nested:
        return method(store, *args, **kwargs)

    bound = inspect.signature(method).bind(store, *args, **kwargs)
    given = dict(list(bound.arguments.items())[1:])
    writes = name in ("put", "delete")
    if name == "batch":
        operations = list(next(iter(given.values())))
        args, kwargs, given = (operations,), {}, {"ops": operations}
        writes = any(type(operation).__name__ == "PutOp" for operation in operations)
    perform = partial(method, store, *args, **kwargs)
    call = _Memory(f"store.{name}", given, perform, kind="memory", effect=writes)
    if writes and _is_in_memory(store) and _scratch.get(store) == weakref.ref(task.run):
        call.repeat = partial(getattr(store, name), *args, **kwargs)
    return call.run_async() if is_async else call.run()


async def _unrecorded(perform: Callable[[], Any]) -> Any:
    with unrecorded():
        return await perform()
