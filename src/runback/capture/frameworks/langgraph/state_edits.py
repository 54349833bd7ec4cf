"""Applies a fork's `state=` to a running graph, just before the graph saves a checkpoint.

An edit replaces a value, and does not pass through a reducer. The nodes that have just finished
have already followed their conditional edges. So those edges are evaluated for the state before the
edit and after it, and the graph's next tasks are corrected by the difference.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any

from runback.capture.framework_api.tools import Undecodable, decode, serialise
from runback.core.codec import encode_checked, parse
from runback.core.errors import Error
from runback.core.replay.changes import edited_state

_SENDS = "__pregel_tasks"
_BRANCH = "branch:to:"
_ELSEWHERE = "Edit the state at an earlier checkpoint, or fork at the step that gave the value."

Write = tuple[str, Any]


def apply(loop: Any, edits: dict[str, Any]) -> None:
    """`edits` has a value for each path. Raises `Error` if the state cannot take them."""
    keys = [loop.stream_keys] if isinstance(loop.stream_keys, str) else loop.stream_keys
    state = {
        key: parse(encode_checked(loop.channels[key].get()).data)
        for key in keys
        if loop.channels[key].is_available()
    }
    edited = edited_state(state, {path: encode_checked(v).data for path, v in edits.items()})
    if not isinstance(edited, dict) or not state.keys() <= edited.keys() <= set(keys):
        raise Error(
            f"The graph's state has only the keys {', '.join(keys)}.",
            "Start the path with one of them.",
        )
    changed = [key for key in edited if key not in state or edited[key] != state[key]]
    if not changed:
        return
    routes_before = _routes(loop)
    for key in changed:
        try:
            _replace_value(loop, key, decode(serialise(edited[key])))
        except Undecodable as problem:
            raise Error(
                f"The state's {key} cannot be edited: {problem.reason}.", _ELSEWHERE
            ) from None
    _reroute(loop, routes_before, _routes(loop))
    # `invoke` returns the last values that were streamed.
    output_values = import_module("langgraph.pregel._io").map_output_values
    loop._emit("values", output_values, loop.output_keys, True, loop.channels)


def _replace_value(loop: Any, key: str, value: Any) -> None:
    channels = import_module("langgraph.channels")
    plain = (channels.LastValue, channels.BinaryOperatorAggregate, channels.EphemeralValue)
    channel = loop.channels[key]
    if not isinstance(channel, plain):
        kind = type(channel).__name__
        raise Error(f"The state's {key} is a {kind}, which a fork cannot edit.", _ELSEWHERE)
    loop.channels[key] = channel.from_checkpoint(value)
    # A checkpointer saves only the channels that have a new version.
    versions = loop.checkpoint["channel_versions"]
    versions[key] = loop.checkpointer_get_next_version(max(versions.values()), None)


def _routes(loop: Any) -> list[Write]:
    """Returns what the conditional edges of the finished nodes write, given the current state."""
    read_channels = import_module("langgraph.pregel._io").read_channels
    plain_writer = import_module("langgraph.pregel._write").ChannelWrite
    routes: list[Write] = []

    def read(select: Any, fresh: bool = False) -> Any:
        return read_channels(loop.channels, select)

    access = {"__pregel_send": routes.extend, "__pregel_read": read}
    for task in loop.tasks.values():
        configurable = task.config["configurable"] | access
        config = {**task.config, "callbacks": None, "configurable": configurable}
        for edge in task.writers:
            if isinstance(edge, plain_writer):
                continue
            try:
                edge.invoke({}, config)
            except Exception as problem:
                raise Error(
                    f"The edges from the node {task.name} cannot be followed again: {problem!r}.",
                    _ELSEWHERE,
                ) from None
    return routes


def _reroute(loop: Any, before: list[Write], after: list[Write]) -> None:
    if before == after:
        return
    affected = {channel for channel, _ in (*before, *after)}
    writes = [w for task in loop.tasks.values() for w in task.writes if w[0] in affected]
    for route in before:
        if route not in writes:
            raise Error("A conditional edge chose another way for the same state.", _ELSEWHERE)
        writes.remove(route)
    for name in affected:
        is_deferred = "AfterFinish" in type(loop.channels[name]).__name__
        if is_deferred or not (name == _SENDS or name.startswith(_BRANCH)):
            raise Error("The edit changes the way to a deferred node.", _ELSEWHERE)
        loop.channels[name].update([])
    algorithm = import_module("langgraph.pregel._algo")
    updated = algorithm.apply_writes(
        loop.checkpoint,
        loop.channels,
        [algorithm.PregelTaskWrites((), "__input__", [*writes, *after], [])],
        loop.checkpointer_get_next_version,
        loop.trigger_to_nodes,
    )
    loop.updated_channels = (loop.updated_channels - affected) | updated
    versions = loop.checkpoint["channel_versions"]
    for name in affected - updated:
        versions[name] = loop.checkpointer_get_next_version(max(versions.values()), None)
