"""CrewAI's memory, knowledge, saved flows and log of task outputs, as `memory` steps."""

from __future__ import annotations

import copy
import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from runback.capture.framework_api.state import MemoryCall, memory_scope
from runback.runtime.base.context import unrecorded
from runback.runtime.base.patching import for_each_subclass, patch
from runback.runtime.state.run import RunLocal
from runback.runtime.state.task import TaskContext

_MEMORY_READS = ("recall", "list_scopes", "list_records", "list_categories", "info", "tree")
_MEMORY_WRITES = ("remember", "_background_encode_batch", "forget", "update", "reset", "reset_all")
_KNOWLEDGE = ("search", "asearch", "save", "asave", "reset", "areset")
_FLOWS = (
    *("load_state", "save_state"),
    *("load_pending_feedback", "save_pending_feedback", "clear_pending_feedback"),
)


class _Run:
    def __init__(self) -> None:
        self.loaded: set[str] = set()
        """The ids of the flows that the agent asked for. Any other id was drawn at random."""
        self.saved: dict[str, Any] = {}
        """The state that the run last saved for each flow, or None if the real store has it."""
        self.has_logged = False


_runs: RunLocal[_Run] = RunLocal()


def hook_memory(module: Any) -> None:
    for name in (*_MEMORY_READS, *_MEMORY_WRITES):
        patch(module.Memory, name, partial(_use_memory, name))


def hook_knowledge(module: Any) -> None:
    for_each_subclass(module.BaseKnowledgeStorage, partial(_cover, _KNOWLEDGE, _use_knowledge))


def hook_flows(module: Any) -> None:
    for_each_subclass(module.FlowPersistence, partial(_cover, _FLOWS, _use_flows))


def hook_log(module: Any) -> None:
    for name in ("__init__", "reset", "add", "update", "load"):
        patch(module.TaskOutputStorageHandler, name, partial(_use_log, name))


def _cover(names: tuple[str, ...], around: Callable[..., Any], cls: type) -> None:
    for name in vars(cls).keys() & names:
        patch(cls, name, partial(around, name))


def _run_of(task: TaskContext) -> _Run:
    return _runs.setdefault(task.run, _Run())


def _given(method: Callable[..., Any], store: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    arguments = inspect.signature(method).bind(store, *args, **kwargs).arguments
    return {name: value for name, value in list(arguments.items())[1:] if value is not None}


def _nothing(**_: Any) -> None:
    """Stands in for a write in a fork."""


def _use_memory(
    name: str, method: Callable[..., Any], memory: Any, /, *args: Any, **kwargs: Any
) -> Any:
    task = memory_scope()
    if task is None:
        return method(memory, *args, **kwargs)
    given, writes = _given(method, memory, args, kwargs), name in _MEMORY_WRITES
    if name == "recall" and not task.run.mode.is_live:
        # Otherwise it would stamp the records that it finds.
        memory = memory.model_copy(update={"read_only": True})
    if name == "_background_encode_batch":
        # `remember_many` only queues this.
        name = "remember_many"
    perform = partial(method, memory, *args, **kwargs)
    call = MemoryCall(f"memory.{name}", given, perform, effect=writes)
    if name == "remember":
        call.simulate = _unsaved_record
    elif name == "remember_many":
        call.simulate = lambda **_: []
    return call.take(task)


def _unsaved_record(**given: Any) -> Any:
    record = sys.modules["crewai.memory.types"].MemoryRecord
    return record(**{name: given[name] for name in given.keys() & record.model_fields.keys()})


def _use_knowledge(
    name: str, method: Callable[..., Any], store: Any, /, *args: Any, **kwargs: Any
) -> Any:
    task, perform = memory_scope(), partial(method, store, *args, **kwargs)
    if task is None:
        return perform()
    is_async = inspect.iscoroutinefunction(method)
    verb = name.removeprefix("a")
    given = _given(method, store, args, kwargs)
    given["collection"] = getattr(store, "collection_name", None)
    call = MemoryCall(f"knowledge.{verb}", given, perform, effect=verb != "search")
    # A document is stored under the hash of its text.
    call.is_idempotent = call.effect
    return call.take_async(task) if is_async else call.take(task)


def _use_flows(
    name: str, method: Callable[..., Any], store: Any, /, *args: Any, **kwargs: Any
) -> Any:
    task, perform = memory_scope(), partial(method, store, *args, **kwargs)
    if task is None:
        return perform()
    run, arguments = _run_of(task), list(_given(method, store, args, kwargs).values())
    flow = arguments[0]
    if name == "load_state" and flow in run.saved:
        if run.saved[flow] is not None:
            return copy.deepcopy(run.saved[flow])
        with unrecorded():
            return perform()
    if name.startswith("load"):
        run.loaded.add(flow)
    # A state holds ids that CrewAI draws at random, so it is not compared.
    given = {"flow": flow} if flow in run.loaded else {}
    if name == "save_state":
        given["after"] = arguments[1]
    call = MemoryCall(f"flow.{name}", given, perform, effect=not name.startswith("load"))
    if call.effect:
        call.simulate, call.is_idempotent = _nothing, True
    result = call.take(task)
    if name == "save_state":
        state = arguments[2]
        run.saved[flow] = None
        if not call.was_performed:
            fields = state if isinstance(state, dict) else state.model_dump()
            run.saved[flow] = copy.deepcopy(fields)
    return result


def _use_log(name: str, method: Callable[..., Any], log: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Each kickoff empties the log and fills it, so a resume writes it again from the start. Only
    what another run left there, for `WorkerPool.replay`, is news."""
    task, perform = memory_scope(), partial(method, log, *args, **kwargs)
    if task is None:
        return perform()
    run = _run_of(task)
    if name == "load" and not run.has_logged:
        return MemoryCall("task_outputs.load", {}, perform, effect=False).take(task)
    run.has_logged |= name != "__init__"
    if not task.run.mode.is_live:
        # It goes to the rerun's private copy.
        return perform()
    with unrecorded():
        return perform()
