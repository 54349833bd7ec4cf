"""Dify's workflow engine, Graphon.

Its model and tool nodes make no HTTP request. For each action they start a program, Slim, which
runs a Dify plugin. So each action is a step here, and a replay does not start Slim. The plugin's
credentials are no part of a step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from runback.capture.framework_api.tools import (
    FrameworkCall,
    Tree,
    decode,
    has_capture_version,
    is_in_run,
    patch,
)
from runback.core.log.facts import Facts
from runback.core.replay.changes import ModelEdit
from runback.providers.conversation import with_system_message

Invoke = Callable[..., Iterator[Any]]


def hook(library: Any) -> None:
    patch(library.SlimClient, "invoke_chunks", _invoke_chunks)
    patch(library.SlimClient, "extract", _extract)


def _is_recorded() -> bool:
    return is_in_run() and has_capture_version(1)


def _invoke_chunks(
    original: Invoke, client: Any, *, plugin_id: str, action: str, data: Mapping[str, Any]
) -> Any:
    invoke = partial(original, client, plugin_id=plugin_id, action=action)
    if not _is_recorded():
        return invoke(data=data)
    name = str(getattr(action, "value", action))
    if name == "invoke_llm":
        return _ModelCall(invoke, dict(data)).run_stream()
    if name == "invoke_tool":
        return _ToolCall(invoke, dict(data)).run_stream()
    arguments = {key: value for key, value in data.items() if key != "credentials"}
    is_read = name.startswith(("get_", "validate_"))
    return FrameworkCall(name, arguments, _generator(invoke, data), effect=not is_read).run_stream()


def _extract(original: Callable[..., Any], client: Any, **options: Any) -> Any:
    invoke = partial(original, client, **options)
    if not _is_recorded():
        return invoke()
    return FrameworkCall("extract", options, invoke, effect=False).run()


def _generator(invoke: Invoke, data: Mapping[str, Any]) -> Callable[[], Iterator[Any]]:
    def chunks() -> Iterator[Any]:
        yield from invoke(data=data)

    return chunks


class _ToolCall(FrameworkCall):
    """A plugin's tool. It is an effect that no fork can contain, since the plugin does the work."""

    can_be_replaced = False
    is_remote = True

    def __init__(self, invoke: Invoke, data: dict[str, Any]) -> None:
        arguments = dict(data.get("tool_parameters") or {})
        super().__init__(str(data.get("tool")), arguments, _generator(invoke, data))


class _ModelCall(FrameworkCall):
    can_be_replaced = False
    editable = frozenset({"model", "instructions", "set *"})

    def __init__(self, invoke: Invoke, data: dict[str, Any]) -> None:
        arguments = {
            **data.get("model_parameters", {}),
            **{key: data[key] for key in ("provider", "model", "tools", "stop") if data.get(key)},
            "messages": data["prompt_messages"],
        }
        super().__init__("dify", arguments, _generator(invoke, data), kind="model", effect=False)
        self._invoke_action = invoke
        self._data = data

    def with_model_edit(self, edit: ModelEdit) -> FrameworkCall:
        data = dict(self._data)
        settings = {key: decode(value) for key, value in edit.settings.items()}
        data["model_parameters"] = {**data.get("model_parameters", {}), **settings}
        if edit.model:
            data["model"] = edit.model
        if edit.instructions is not None:
            messages = with_system_message(data["prompt_messages"], edit.instructions)
            data["prompt_messages"] = messages
        return _ModelCall(self._invoke_action, data)

    def from_override(self, result: Tree, recorded: Tree) -> Any:
        if not isinstance(result, str):
            return super().from_override(result, recorded)
        message = {"role": "assistant", "content": result}
        return [{"delta": {"index": 0, "message": message, "finish_reason": "stop"}}]

    def facts(self, output: Any) -> Facts:
        facts: Facts = {"model": self._data["model"]}
        for chunk in output or ():
            usage = (_as_data(chunk).get("delta") or {}).get("usage") or {}
            if "prompt_tokens" in usage and "completion_tokens" in usage:
                facts["usage"] = {
                    "input_tokens": usage["prompt_tokens"],
                    "output_tokens": usage["completion_tokens"],
                }
        return facts


def _as_data(chunk: Any) -> Any:
    """The chunks of a live stream are encoded already."""
    return chunk if isinstance(chunk, dict) else decode(chunk.data)
