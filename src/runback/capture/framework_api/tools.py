"""Everything that the adapter for a framework's tools needs.

An adapter is one module in `frameworks/`, and one line in `capture/adapters.py`. Its
`hook(library)` patches the method with which the framework runs a tool. The patch describes the
call as a `FrameworkCall`, and runs that. An adapter that also records memory stores, checkpoints or
connections uses `state.py` as well.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from runback.capture.framework_api.calls import FrameworkCall
from runback.capture.framework_api.ownership import declare_tool_class, declare_tool_lookup
from runback.capture.missing_hooks import report_missing_hook
from runback.capture.versions import has_capture_version
from runback.core.codec import Tree, Undecodable, decode, register, serialise
from runback.core.values.hashing import digest_of
from runback.runtime.base import call_sites
from runback.runtime.base.concurrency import ASYNC
from runback.runtime.base.patching import for_each_subclass, patch, when_imported
from runback.runtime.extensions.memory.objects import has_identity
from runback.runtime.extensions.memory.reach import AMBIENT_CONTEXTS, CONTEXTS, Reach
from runback.runtime.pipeline.definitions import INJECTED
from runback.runtime.pipeline.wrappers import is_marked
from runback.runtime.state.process_runs import tasks_under_policy
from runback.runtime.state.task import current_task

__all__ = [
    "FrameworkCall",
    "Reach",
    "Tree",
    "Undecodable",
    "call_and_await",
    "call_sites",
    "declare_ambient_context",
    "declare_context",
    "declare_injected",
    "declare_tool_class",
    "declare_tool_lookup",
    "decode",
    "digest_of",
    "editable",
    "for_each_subclass",
    "has_capture_version",
    "has_identity",
    "is_in_run",
    "is_marked",
    "is_watched",
    "patch",
    "register",
    "report_missing_hook",
    "serialise",
    "tool_schema",
    "when_imported",
]


def is_in_run() -> bool:
    return current_task() is not None


def is_watched() -> bool:
    """Whether a tool call made now is recorded, or is at least checked against a run's policy.

    If not, an adapter can skip describing the call.
    """
    return bool(tasks_under_policy())


def tool_schema(name: str, description: str | None, parameters: Any) -> dict[str, Any]:
    return {"name": name, "description": description, "parameters": parameters}


def editable(invoke: Callable[[dict[str, Any]], Any], arguments: Any) -> Callable[..., Any]:
    """Returns an `invoke_with` that calls `invoke` with the arguments and an approver's edits."""
    # `FrameworkCall.copy_arguments` can reach the arguments of a partial, but not of a closure.
    return partial(lambda given, edits: invoke({**given, **edits}), arguments)


async def call_and_await(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Calls a replacement, which may be sync or async."""
    outcome = await ASYNC.call(partial(function, **arguments))
    return outcome.unwrap()


def declare_context(cls: type, data: str | None = None) -> None:
    """Keeps a framework's context object out of the input of a decorated tool that is given it.

    `data` names the attribute in which the context holds the user's own object.
    """
    if data:
        CONTEXTS[cls] = data

    def refuse(_: None) -> NoReturn:
        raise LookupError(f"a tool's {cls.__name__} is not recorded")

    register(cls, encode=lambda _: None, decode=refuse)


def declare_injected(annotation: str) -> None:
    """Says that the framework fills in the parameters that are annotated with this class name."""
    INJECTED.add(annotation)


def declare_ambient_context(find: Callable[[], dict[str, Any]]) -> None:
    """`find` returns the user's objects that a tool is not given, but can ask its framework for."""
    AMBIENT_CONTEXTS.append(find)
