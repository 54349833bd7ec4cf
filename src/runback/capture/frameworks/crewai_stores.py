"""CrewAI's memory, knowledge, saved flows and log of task outputs, as `memory` steps."""

from __future__ import annotations

import copy
import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from runback.capture.framework_api.state import (
    MemoryCall,
    RunLocal,
    TaskContext,
    named_arguments,
    task_for_memory,
    unrecorded,
)
from runback.capture.framework_api.tools import for_each_subclass, patch

_MEMORY_READS = ("recall", "list_scopes", "list_records", "list_categories", "info", "tree")
_MEMORY_WRITES = ("remember", "_background_encode_batch", "forget", "update", "reset", "reset_all")
_KNOWLEDGE = ("search", "asearch", "save", "asave", "reset", "areset")
_FLOWS = (
    *("load_state", "save_state"),
    *("load_pending_feedback", "save_pending_feedback", "clear_pending_feedback"),
)


class _CrewState:
    def __init__(self) -> None:
        self.loaded: set[str] = set()
        """The ids of the flows that the agent asked for. Any other id was drawn at random."""
        self.saved: dict[str, Any] = {}
        """The state that the run last saved for each flow, or None if the real store has it."""
        self.has_logged = False


_states: RunLocal[_CrewState] = RunLocal()


def hook_memory(module: Any) -> None:
    for name in (*_MEMORY_READS, *_MEMORY_WRITES):
        patch(module.Memory, name, partial(_use_memory, name))


def hook_knowledge(module: Any) -> None:
    for_each_subclass(
        module.BaseKnowledgeStorage, partial(_patch_methods, _KNOWLEDGE, _use_knowledge)
    )


def hook_flows(module: Any) -> None:
    for_each_subclass(module.FlowPersistence, partial(_patch_methods, _FLOWS, _use_flows))


def hook_log(module: Any) -> None:
    for name in ("__init__", "reset", "add", "update", "load"):
        patch(module.TaskOutputStorageHandler, name, partial(_use_log, name))


def _patch_methods(names: tuple[str, ...], around: Callable[..., Any], cls: type) -> None:
    for name in vars(cls).keys() & names:
        patch(cls, name, partial(around, name))


def _state_of(task: TaskContext) -> _CrewState:
    return _states.setdefault(task.run, _CrewState())


def _stored_arguments(
    method: Callable[..., Any], store: Any, args: Any, kwargs: Any
) -> dict[str, Any]:
    arguments = named_arguments(method, store, args, kwargs)
    return {name: value for name, value in arguments.items() if value is not None}


def _skip_write(**_: Any) -> None:
    """Simulates a write in a fork."""


def _use_memory(
    name: str, method: Callable[..., Any], memory: Any, /, *args: Any, **kwargs: Any
) -> Any:
    task = task_for_memory()
    if task is None:
        return method(memory, *args, **kwargs)
    given = _stored_arguments(method, memory, args, kwargs)
    writes = name in _MEMORY_WRITES
    if name == "recall" and not task.run.mode.is_live:
        # Otherwise `recall` would write the time of access to the records that it finds.
        memory = memory.model_copy(update={"read_only": True})
    if name == "_background_encode_batch":
        # `remember_many` only queues this method, which does the work.
        name = "remember_many"
    invoke = partial(method, memory, *args, **kwargs)
    call = MemoryCall(f"memory.{name}", given, invoke, effect=writes)
    if name == "remember":
        call.simulate = _unsaved_record
    elif name == "remember_many":
        call.simulate = lambda **_: []
    return call.run(task)


def _unsaved_record(**given: Any) -> Any:
    record = sys.modules["crewai.memory.types"].MemoryRecord
    return record(**{name: given[name] for name in given.keys() & record.model_fields.keys()})


def _use_knowledge(
    name: str, method: Callable[..., Any], store: Any, /, *args: Any, **kwargs: Any
) -> Any:
    invoke = partial(method, store, *args, **kwargs)
    task = task_for_memory()
    if task is None:
        return invoke()
    is_async = inspect.iscoroutinefunction(method)
    verb = name.removeprefix("a")
    given = _stored_arguments(method, store, args, kwargs)
    given["collection"] = getattr(store, "collection_name", None)
    call = MemoryCall(f"knowledge.{verb}", given, invoke, effect=verb != "search")
    # A document is stored under the hash of its text.
    call.is_idempotent = call.effect
    return call.run_async(task) if is_async else call.run(task)


def _use_flows(
    name: str, method: Callable[..., Any], store: Any, /, *args: Any, **kwargs: Any
) -> Any:
    invoke = partial(method, store, *args, **kwargs)
    task = task_for_memory()
    if task is None:
        return invoke()
    state = _state_of(task)
    arguments = list(_stored_arguments(method, store, args, kwargs).values())
    flow = arguments[0]
    if name == "load_state" and flow in state.saved:
        if state.saved[flow] is not None:
            return copy.deepcopy(state.saved[flow])
        with unrecorded():
            return invoke()
    if name.startswith("load"):
        state.loaded.add(flow)
    # A state holds ids that CrewAI draws at random, so it is not compared.
    given = {"flow": flow} if flow in state.loaded else {}
    if name == "save_state":
        given["after"] = arguments[1]
    call = MemoryCall(f"flow.{name}", given, invoke, effect=not name.startswith("load"))
    if call.effect:
        call.simulate = _skip_write
        call.is_idempotent = True
    result = call.run(task)
    if name == "save_state":
        flow_state = arguments[2]
        state.saved[flow] = None
        if not call.was_invoked:
            fields = flow_state if isinstance(flow_state, dict) else flow_state.model_dump()
            state.saved[flow] = copy.deepcopy(fields)
    return result


def _use_log(name: str, method: Callable[..., Any], log: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Each kickoff empties the log and fills it, so a resume writes it again from the start.

    The only step is a read of what another run left in the log, as `Crew.replay` makes.
    """
    invoke = partial(method, log, *args, **kwargs)
    task = task_for_memory()
    if task is None:
        return invoke()
    state = _state_of(task)
    if name == "load" and not state.has_logged:
        return MemoryCall("task_outputs.load", {}, invoke, effect=False).run(task)
    state.has_logged |= name != "__init__"
    if not task.run.mode.is_live:
        # The guard sends the write to the rerun's private copy.
        return invoke()
    with unrecorded():
        return invoke()
