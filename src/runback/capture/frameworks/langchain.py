"""LangChain's tools and retrievers.

The step covers only the method that does the work, such as a tool's `_run`. Validation, callbacks,
error handlers and the making of a `ToolMessage` stay outside the step. So they also happen in a
replay, with that replay's own call ids.
"""

from __future__ import annotations

import copy
import functools
import inspect
import sys
import uuid
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import Any

from runback.capture.framework_api.state import recorded_id
from runback.capture.framework_api.tools import (
    FrameworkCall,
    Reach,
    Tree,
    Undecodable,
    declare_ambient_context,
    declare_injected,
    declare_tool_class,
    decode,
    digest_of,
    has_identity,
    is_in_run,
    is_watched,
    patch,
)

Describe = Callable[[Callable[[], Any], dict[str, Any]], FrameworkCall]
"""Describes a call, given the function that makes it and the keywords that it is passed."""

_HANDOFF = "__handoff_destination"
"""How LangGraph's supervisor and swarm mark the tools that only hand over control."""
_CONTROL_MODULES = ("langchain.agents.middleware.todo", "langgraph_supervisor.handoff")
_EARLIER_MESSAGES = {"runback": "the conversation so far"}
_TASK_NAME = "ToolCall.take_async"
"""LangChain runs an async tool as a task. The task's stored label is derived from this name."""
_RETRIEVER_TOOLS = "langchain_core.tools.retriever"
_RUNNABLE_TOOLS = "langchain_core.tools.convert"


def hook(library: Any) -> None:
    declare_tool_class("langchain_core.tools.base", "BaseTool")
    declare_injected("RunnableConfig")
    declare_ambient_context(_configured)
    tool = import_module("langchain_core.tools").BaseTool
    retriever = import_module("langchain_core.retrievers").BaseRetriever
    for owner, around, entry, method_name in (
        (tool, _run, "run", "_run"),
        (tool, _run, "arun", "_arun"),
        (retriever, _retrieve, "invoke", "_get_relevant_documents"),
        (retriever, _retrieve, "ainvoke", "_aget_relevant_documents"),
    ):
        getattr(owner, method_name)  # This raises if the method is gone.
        patch(owner, entry, functools.partial(around, method_name))
    if not hasattr(tool, "_filter_injected_args"):
        raise AttributeError("BaseTool._filter_injected_args")
    callbacks = import_module("langchain_core.callbacks.manager")
    for manager in (callbacks.CallbackManager, callbacks.AsyncCallbackManager):
        patch(manager, "on_chat_model_start", _start_chat_model)


def _start_chat_model(start: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Records the id of a model call, because the reply's own id is derived from it."""
    has_id = len(args) > 3 or kwargs.get("run_id") is not None
    if is_in_run() and not has_id:
        callbacks = import_module("langchain_core.callbacks.manager")
        live = getattr(callbacks, "uuid7", uuid.uuid4)()
        kwargs["run_id"] = uuid.UUID(recorded_id("langchain model call", str(live)))
    return start(*args, **kwargs)


def _configured() -> dict[str, Any]:
    """Returns the user's objects that any tool can get from the running graph or chain.

    These are its context and the objects under `configurable`. Plain values there are left out,
    because they are ids that differ in each run.
    """
    running = import_module("langchain_core.runnables.config").var_child_runnable_config.get()
    configurable = (running or {}).get("configurable", {})
    found = {
        f"configurable {name}": value
        for name, value in configurable.items()
        if has_identity(type(value)) and not str(name).startswith(("__", "checkpoint"))
    }
    context = getattr(configurable.get("__pregel_runtime"), "context", None)
    return found if context is None else found | {"context": context}


def _copy_with_step(owner: Any, method_name: str, describe: Describe) -> Any:
    """Returns a copy of a tool or a retriever, for one call, in which the named method is a step.

    Every subclass overrides that method, so the base class cannot be patched. The method stays
    bound to the original object, and the user's code never sees the copy.
    """
    method = getattr(owner, method_name)

    # LangChain reads the signature to know what to inject.
    @functools.wraps(method)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        call = describe(functools.partial(method, *args, **kwargs), kwargs)
        if not method_name.startswith("_a"):
            return call.run()
        coroutine: Any = call.run_async()
        coroutine.__qualname__ = _TASK_NAME
        return coroutine

    clone = copy.copy(owner)
    vars(clone)[method_name] = recorded
    return clone


def _run(
    method_name: str,
    run: Callable[..., Any],
    tool: Any,
    /,
    tool_input: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if is_watched() and not _is_control(tool):
        call = _Tool(tool, method_name, tool_input, kwargs.get("tool_call_id"))
        tool = _copy_with_step(tool, method_name, lambda invoke, _: call.invoked_by(invoke))
    return run(tool, tool_input, *args, **kwargs)


def _is_control(tool: Any) -> bool:
    """Whether the tool only steers the agent, and so is not a step."""
    module = getattr(getattr(tool, "func", None), "__module__", None)
    return _HANDOFF in (tool.metadata or {}) or module in _CONTROL_MODULES


def _is_graph(function: Any) -> bool:
    """Whether the function is a LangGraph agent that `as_tool` has wrapped."""
    pregel = sys.modules.get("langgraph.pregel")
    if pregel is None or getattr(function, "__module__", None) != _RUNNABLE_TOOLS:
        return False
    runnable = inspect.getclosurevars(function).nonlocals.get("runnable")
    return isinstance(getattr(runnable, "bound", runnable), pregel.Pregel)


def _schema(tool: Any) -> Any:
    try:
        functions = import_module("langchain_core.utils.function_calling")
        return functions.convert_to_openai_function(tool)
    except Exception:
        # A tool that is only ever called from code may take types that JSON cannot describe.
        return None


class _Tool(FrameworkCall):
    def __init__(self, tool: Any, method_name: str, given: Any, call_id: str | None) -> None:
        coroutine = getattr(tool, "coroutine", None) if method_name == "_arun" else None
        function = coroutine or getattr(tool, "func", None) or getattr(tool, method_name)
        if getattr(function, "__qualname__", None) == "BaseTool._arun":
            function = tool._run
        is_agent = _is_graph(function)
        only_reads = (
            getattr(function, "__module__", None) == _RETRIEVER_TOOLS
            or (tool.metadata or {}).get("readOnlyHint") is True
        )
        self._given = given
        self._call_id = call_id
        self._has_artifact = tool.response_format == "content_and_artifact"
        super().__init__(
            tool.name,
            tool._filter_injected_args(given) if isinstance(given, dict) else {"input": given},
            lambda: None,
            schema=_schema(tool),
            function=function,
            kind="agent" if is_agent else "tool",
            effect=not (is_agent or only_reads),
        )

    def reach(self) -> Reach:
        given = self._given if isinstance(self._given, dict) else {}
        injected = {
            name: getattr(value, "state", value) if type(value).__name__ == "ToolRuntime" else value
            for name, value in given.items()
            if name not in self.input
        }
        return Reach.of(self.function, {}, [], state=injected)

    def invoked_by(self, invoke: Callable[..., Any]) -> FrameworkCall:
        self._invoke = invoke
        if isinstance(self._given, dict) and not getattr(invoke, "args", ()):
            self._invoke_with = functools.partial(lambda call, edits: call(**edits), invoke)
        return self

    def invoke_replacement(self, function: Callable[..., Any]) -> Any:
        is_named = isinstance(self._given, dict)
        result = function(**self.input) if is_named else function(self._given)
        return (
            self._with_artifact_async(result)
            if inspect.isawaitable(result)
            else self._with_artifact(result)
        )

    def from_override(self, result: Tree, recorded: Tree) -> Any:
        return self._for_this_call(self._with_artifact(super().from_override(result, recorded)))

    def serialize(self, output: Any) -> Any:
        """Stores a placeholder for the conversation that a handoff passes on.

        Message ids may differ in a fork. If it got the recorded ids, the graph would hold
        every message twice.
        """
        messages = _updated_messages(output)
        earlier = self._conversation()
        if earlier and messages and messages[: len(earlier)] == earlier:
            shortened = [_EARLIER_MESSAGES, *messages[len(earlier) :]]
            return replace(output, update={**output.update, "messages": shortened})
        return output

    def deserialize(self, data: bytes) -> Any:
        return self._for_this_call(decode(data))

    def _conversation(self) -> list[Any]:
        """Returns the messages in the graph's state, if the tool was given the state or runtime."""
        given = self._given if isinstance(self._given, dict) else {}
        for name in given.keys() - self.input.keys():
            state = getattr(given[name], "state", given[name])
            fields = state if isinstance(state, dict) else getattr(state, "__dict__", {})
            if isinstance(messages := fields.get("messages"), list):
                return messages
        return []

    def _with_artifact(self, result: Any) -> Any:
        return (result, None) if self._has_artifact and type(result) is not tuple else result

    async def _with_artifact_async(self, result: Any) -> Any:
        return self._with_artifact(await result)

    def _for_this_call(self, output: Any) -> Any:
        """Fits a recorded output to this run's conversation and call id.

        A tool that writes its own message puts the id of the call in it. In a fork, the model may
        have made the same call under another id.
        """
        messages = _updated_messages(output)
        if messages and messages[0] == _EARLIER_MESSAGES:
            messages[:1] = self._conversation()
        messages = messages or output
        last = messages[-1] if isinstance(messages, list) and messages else messages
        if self._call_id and isinstance(last, import_module("langchain_core.messages").ToolMessage):
            last.tool_call_id = self._call_id
        return output


def _updated_messages(output: Any) -> Any:
    """Returns the messages that a LangGraph `Command` adds to the state."""
    is_command = isinstance(output, getattr(sys.modules.get("langgraph.types"), "Command", ()))
    update = output.update if is_command else None
    messages = update.get("messages") if isinstance(update, dict) else None
    return messages if isinstance(messages, list) else None


def _retrieve(
    method_name: str,
    original: Callable[..., Any],
    retriever: Any,
    /,
    input: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not is_in_run():
        return original(retriever, input, *args, **kwargs)

    def describe(invoke: Callable[[], Any], keywords: dict[str, Any]) -> FrameworkCall:
        options = {name: value for name, value in keywords.items() if name != "run_manager"}
        searched = {**getattr(retriever, "search_kwargs", {}), **options, "query": input}
        return _Retrieval(retriever.get_name(), searched, invoke, kind="retrieval", effect=False)

    return original(_copy_with_step(retriever, method_name, describe), input, *args, **kwargs)


def _document_class() -> Any:
    return import_module("langchain_core.documents").Document


class _Retrieval(FrameworkCall):
    def invoke_replacement(self, function: Callable[..., Any]) -> Any:
        return function(self.input["query"])

    def serialize(self, output: Any) -> Any:
        document = _document_class()
        if isinstance(output, list) and all(isinstance(found, document) for found in output):
            return [_stored_document(found) for found in output]
        return {"returned": output}

    def deserialize(self, data: bytes) -> Any:
        stored = decode(data)
        if isinstance(stored, dict):
            return stored["returned"]
        return [entry.get("document") or _document(entry) for entry in stored]

    def from_override(self, result: Tree, recorded: Tree) -> Any:
        try:
            return [
                _document({"page_content": entry} if isinstance(entry, str) else entry)
                for entry in (result if isinstance(result, list) else [result])
            ]
        except (AttributeError, KeyError, TypeError, ValueError):
            raise Undecodable((), "a document is text, or an object with page_content") from None


def _stored_document(document: Any) -> dict[str, Any]:
    content = document.page_content.encode(errors="surrogatepass")
    entry = {"id": document.id}
    if "version" in document.metadata:
        entry["version"] = document.metadata["version"]
    entry |= {
        "hash": f"blake3:{digest_of(content)[1:].hex()}",
        "page_content": document.page_content,
        "metadata": document.metadata,
    }
    return entry if type(document) is _document_class() else {**entry, "document": document}


def _document(entry: dict[str, Any]) -> Any:
    fields = {name: entry[name] for name in ("id", "metadata") if entry.get(name)}
    return _document_class()(entry["page_content"], **fields)
