"""LangGraph's checkpoints, interrupts and stores. The LangChain adapter records its tools."""

from __future__ import annotations

from functools import partial
from importlib import import_module
from typing import Any

from runback.capture.framework_api.tools import declare_context, register, when_imported
from runback.capture.frameworks.langgraph import checkpoints, ids, interrupts, stores


def hook(library: Any) -> None:
    checkpoints.hook()
    ids.hook()
    interrupts.hook()
    stores.hook()
    items = import_module("langgraph.store.base")
    for cls in (items.Item, items.SearchItem, import_module("langgraph.types").Send):
        register(cls, encode=_slots, decode=partial(_from_slots, cls))
    when_imported("langgraph.prebuilt.tool_node", _declare_runtime)


def _slots(instance: Any) -> dict[str, Any]:
    names = (name for cls in type(instance).__mro__ for name in getattr(cls, "__slots__", ()))
    return {name: getattr(instance, name) for name in names}


def _from_slots(cls: Any, slots: dict[str, Any]) -> Any:
    instance = object.__new__(cls)
    for name, value in slots.items():
        setattr(instance, name, value)
    return instance


def _declare_runtime(module: Any) -> None:
    if runtime := getattr(module, "ToolRuntime", None):
        declare_context(runtime)
