"""LangChain's tools and retrievers.

The step is only the body. Validation, callbacks, error handlers and the making of a `ToolMessage`
stay outside it, so they happen in a replay too, with that replay's own call ids.
"""

from __future__ import annotations

import copy
import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import Any

from runback.capture.framework_api.calls import FrameworkCall
from runback.core.codec import Tree, Undecodable, decode
from runback.core.values.hashing import digest_of
from runback.runtime.base.patching import patch
from runback.runtime.extensions.memory.objects import has_identity
from runback.runtime.extensions.memory.reach import AMBIENT_CONTEXTS, Reach
from runback.runtime.pipeline.functions import INJECTED
from runback.runtime.state.process_runs import tasks_under_policy
from runback.runtime.state.task import current_task

Describe = Callable[[Callable[[], Any], dict[str, Any]], FrameworkCall]
"""Makes the call, given what performs it and the keywords that the body is passed."""

_HANDOFF = "__handoff_destination"
"""How LangGraph's supervisor and swarm mark the tools that only pass control."""
_CONTROL_MODULES = ("langchain.agents.middleware.todo", "langgraph_supervisor.handoff")
_SO_FAR = {"runback": "the conversation so far"}
_RETRIEVER_TOOLS = "langchain_core.tools.retriever"
_RUNNABLE_TOOLS = "langchain_core.tools.convert"


def hook(library: Any) -> None:
    INJECTED.add("RunnableConfig")
    AMBIENT_CONTEXTS.append(_configured)
    tool = import_module("langchain_core.tools").BaseTool
    retriever = import_module("langchain_core.retrievers").BaseRetriever
    for owner, around, entry, body in (
        (tool, _run, "run", "_run"),
        (tool, _run, "arun", "_arun"),
        (retriever, _retrieve, "invoke", "_get_relevant_documents"),
        (retriever, _retrieve, "ainvoke", "_aget_relevant_documents"),
    ):
        getattr(owner, body)
        patch(owner, entry, functools.partial(around, body))
    if not hasattr(tool, "_filter_injected_args"):
        raise AttributeError("BaseTool._filter_injected_args")


def _configured() -> dict[str, Any]:
    """The user's objects that any tool can get from the running graph or chain: its context, and
    what was put under `configurable`. The plain values there are ids that differ in each run."""
    running = import_module("langchain_core.runnables.config").var_child_runnable_config.get()
    configurable = (running or {}).get("configurable", {})
    found = {
        f"configurable {name}": value
        for name, value in configurable.items()
        if has_identity(type(value)) and not str(name).startswith(("__", "checkpoint"))
    }
    context = getattr(configurable.get("__pregel_runtime"), "context", None)
    return found if context is None else found | {"context": context}


def _with_recorded(owner: Any, body: str, describe: Describe) -> Any:
    """A copy for one call, as every subclass has a body of its own. The body stays bound to the
    original, which is thus the only one that the user's code sees."""
    method = getattr(owner, body)

    # LangChain reads the signature to know what to inject.
    @functools.wraps(method)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        call = describe(functools.partial(method, *args, **kwargs), kwargs)
        return call.run_async() if body.startswith("_a") else call.run()

    twin = copy.copy(owner)
    vars(twin)[body] = recorded
    return twin


def _run(
    body: str, run: Callable[..., Any], tool: Any, /, tool_input: Any, *args: Any, **kwargs: Any
) -> Any:
    if tasks_under_policy() and not _is_control(tool):
        call = _Tool(tool, body, tool_input, kwargs.get("tool_call_id"))
        tool = _with_recorded(tool, body, lambda perform, _: call.performed_by(perform))
    return run(tool, tool_input, *args, **kwargs)


def _is_control(tool: Any) -> bool:
    module = getattr(getattr(tool, "func", None), "__module__", None)
    return _HANDOFF in (tool.metadata or {}) or module in _CONTROL_MODULES


def _is_graph(function: Any) -> bool:
    """Whether this is what `as_tool` made of a LangGraph agent."""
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
    def __init__(self, tool: Any, body: str, given: Any, call_id: str | None) -> None:
        coroutine = getattr(tool, "coroutine", None) if body == "_arun" else None
        function = coroutine or getattr(tool, "func", None) or getattr(tool, body)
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
        return Reach.of(self._function, {}, [])._replace(state=injected)

    def performed_by(self, perform: Callable[..., Any]) -> FrameworkCall:
        self._perform = perform
        if isinstance(self._given, dict) and not getattr(perform, "args", ()):
            self._perform_with = functools.partial(lambda call, edits: call(**edits), perform)
        return self

    def invoke_replacement(self, function: Callable[..., Any]) -> Any:
        is_named = isinstance(self._given, dict)
        result = function(**self.input) if is_named else function(self._given)
        return self._paired_later(result) if inspect.isawaitable(result) else self._paired(result)

    def from_override(self, result: Tree, recorded: Tree) -> Any:
        return self._addressed(self._paired(super().from_override(result, recorded)))

    def serialize(self, output: Any) -> Any:
        """A handoff passes on the conversation, whose ids are new in each run: served with the
        recorded ones, every message would be there twice."""
        messages, earlier = _updated_messages(output), self._conversation()
        if earlier and messages and messages[: len(earlier)] == earlier:
            shortened = [_SO_FAR, *messages[len(earlier) :]]
            return replace(output, update={**output.update, "messages": shortened})
        return output

    def deserialize(self, data: bytes) -> Any:
        return self._addressed(decode(data))

    def _conversation(self) -> list[Any]:
        """The messages in the graph's state, if the tool was handed that or its runtime."""
        given = self._given if isinstance(self._given, dict) else {}
        for name in given.keys() - self.input.keys():
            state = getattr(given[name], "state", given[name])
            fields = state if isinstance(state, dict) else getattr(state, "__dict__", {})
            if isinstance(messages := fields.get("messages"), list):
                return messages
        return []

    def _paired(self, result: Any) -> Any:
        return (result, None) if self._has_artifact and type(result) is not tuple else result

    async def _paired_later(self, result: Any) -> Any:
        return self._paired(await result)

    def _addressed(self, output: Any) -> Any:
        """A tool that writes its own message named the recorded call. In a fork, the model may
        have asked for the same thing under another id."""
        if (messages := _updated_messages(output)) and messages[0] == _SO_FAR:
            messages[:1] = self._conversation()
        messages = messages or output
        last = messages[-1] if isinstance(messages, list) and messages else messages
        if self._call_id and isinstance(last, import_module("langchain_core.messages").ToolMessage):
            last.tool_call_id = self._call_id
        return output


def _updated_messages(output: Any) -> Any:
    """The messages that a LangGraph `Command` adds to the state."""
    is_command = isinstance(output, getattr(sys.modules.get("langgraph.types"), "Command", ()))
    update = output.update if is_command else None
    messages = update.get("messages") if isinstance(update, dict) else None
    return messages if isinstance(messages, list) else None


def _retrieve(
    body: str, invoke: Callable[..., Any], retriever: Any, /, input: Any, *args: Any, **kwargs: Any
) -> Any:
    if current_task() is None:
        return invoke(retriever, input, *args, **kwargs)

    def describe(perform: Callable[[], Any], keywords: dict[str, Any]) -> FrameworkCall:
        options = {name: value for name, value in keywords.items() if name != "run_manager"}
        searched = {**getattr(retriever, "search_kwargs", {}), **options, "query": input}
        return _Retrieval(retriever.get_name(), searched, perform, kind="retrieval", effect=False)

    return invoke(_with_recorded(retriever, body, describe), input, *args, **kwargs)


def _document_class() -> Any:
    return import_module("langchain_core.documents").Document


class _Retrieval(FrameworkCall):
    def invoke_replacement(self, function: Callable[..., Any]) -> Any:
        return function(self.input["query"])

    def serialize(self, output: Any) -> Any:
        document = _document_class()
        if isinstance(output, list) and all(isinstance(found, document) for found in output):
            return [_entry(found) for found in output]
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


def _entry(document: Any) -> dict[str, Any]:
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
