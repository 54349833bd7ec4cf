"""LangGraph's checkpoints.

A checkpointer is written in the background, under random ids, so its calls cannot be matched.
Instead:

- The graph's own loop makes a `checkpoint` step for each checkpoint that it saves. The step says
  where the graph was, and holds nothing random. A fork's edits to the state are its result.
- What a thread held before the run wrote to it comes from outside, and is a `memory` read.
- Reading back what the run wrote itself is not a step. A replay or a fork writes to a saver in
  memory, so it continues from its own state and leaves the real checkpointer alone.
"""

from __future__ import annotations

import copy
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

from runback.capture.framework_api.state import (
    ASYNC,
    CURRENT_TASK,
    SYNC,
    Concurrency,
    TaskContext,
    current_task,
    record_marker,
    run_sync,
    thread_facts,
    unrecorded,
)
from runback.capture.framework_api.tools import FrameworkCall, Tree, decode, patch
from runback.capture.frameworks.langgraph import ids, interrupts, ownership, state_edits
from runback.capture.frameworks.langgraph.subclasses import patch_with_subclasses
from runback.capture.frameworks.langgraph.threads import (
    ADDRESS,
    SaverState,
    address,
    clone_saver,
    position_of,
    state_of,
)
from runback.core.errors import Error
from runback.core.log.diagnostics import Gap
from runback.core.log.facts import Facts
from runback.core.log.threads import CONTINUES

_TASK = "_runback_task"


def hook() -> None:
    savers = import_module("langgraph.checkpoint.base").BaseCheckpointSaver
    loop = import_module("langgraph.pregel._loop").PregelLoop
    patch(loop, "_put_checkpoint", _put_checkpoint)
    patch(loop, "_first", _start)
    patch(loop, "put_writes", _put_writes)
    if hasattr(savers, "with_allowlist"):
        patch(savers, "with_allowlist", clone_saver)

    handlers = {"get_tuple": _load, "put": _put, "put_writes": _write, "delete_thread": _delete}
    newer = dict.fromkeys(("copy_thread", "prune", "delete_for_runs"), _maintain)
    newer |= dict.fromkeys(("get_transcript", "get_delta_channel_history"), _read_ancestors)
    handlers |= {name: handler for name, handler in newer.items() if hasattr(savers, name)}
    arounds: dict[str, Callable[..., Any]] = {"list": _list, "alist": _list_async}
    for name, handler in handlers.items():
        arounds[name] = partial(_on_saver, handler, name, SYNC)
        arounds[f"a{name}"] = partial(_on_saver, handler, name, ASYNC)
    patch_with_subclasses(savers, arounds)


def _start(first: Callable[..., Any], loop: Any, **options: Any) -> Any:
    setattr(loop, _TASK, current_task())
    return first(loop, **options)


def _put_writes(put: Callable[..., None], loop: Any, *args: Any, **kwargs: Any) -> None:
    """Keeps the writes of parallel nodes in the run, and so away from the real checkpointer.

    A worker thread saves them after it has left the node's context.
    """
    token = CURRENT_TASK.set(current_task() or getattr(loop, _TASK, None))
    try:
        put(loop, *args, **kwargs)
    finally:
        CURRENT_TASK.reset(token)


def _put_checkpoint(put: Callable[..., None], loop: Any, metadata: Any) -> None:
    task = current_task()
    if task is None or not loop.checkpointer:
        put(loop, metadata)
        return
    state = state_of(task, loop.checkpointer)
    _require_own(task, state, loop.checkpoint_config)
    is_last = metadata is loop.checkpoint_metadata
    if is_last and loop.checkpoint["id"] == loop.checkpoint_id_saved:
        put(loop, metadata)
        return
    state.advanced.add(address(loop.checkpoint_config)[:2])
    checkpoint = loop.checkpoint["id"] if is_last else ids.draw(loop.checkpoint, loop.step)
    # The step comes first, so that the checkpoint is saved with a fork's edits.
    try:
        if is_last:
            _mark(task, state, loop, "exit", metadata.get("step"), checkpoint)
        elif loop.durability != "exit":
            _mark(task, state, loop, metadata["source"], loop.step, checkpoint)
    finally:
        with ids.reserved(checkpoint):
            put(loop, metadata)


def _mark(
    task: TaskContext, state: SaverState, loop: Any, name: str, step: int | None, checkpoint: str
) -> None:
    """Takes the step for a checkpoint that the graph's loop is about to save."""
    if name == "loop":
        nodes = sorted({graph_task.name.strip("_") for graph_task in loop.tasks.values()})
        name = f"after {', '.join(nodes)}"
    is_turn = not loop.is_nested and not interrupts.has_asked(loop)
    marker = _CheckpointMarker(task, name, loop.checkpoint_config, step, checkpoint, is_turn)
    edits = record_marker(task, marker)
    state.with_step.add(checkpoint)
    if edits:
        try:
            state_edits.apply(loop, edits)
        except Error as error:
            task.run.control.fail(error)


def _require_own(task: TaskContext, state: SaverState, config: Any) -> None:
    """Stops a resume that is about to write to a thread which others have changed."""
    thread = address(config)[0]
    if thread in state.changed_by_others:
        ownership.refuse(task.run, thread)


class _CheckpointMarker(FrameworkCall):
    can_be_replaced = False

    def __init__(
        self,
        task: TaskContext,
        name: str,
        config: Any,
        step: int | None,
        checkpoint: str,
        is_turn: bool,
    ) -> None:
        position = {**position_of(config), "step": step}
        super().__init__(name, position, lambda: None, kind="checkpoint", effect=False)
        self._facts = thread_facts(task.run, position["thread"], CONTINUES if is_turn else None)
        self._facts["checkpoint_id"] = checkpoint

    def facts(self, output: Any) -> Facts:
        return self._facts

    def from_override(self, result: Tree, recorded: Tree) -> Any:
        """The result is a fork's edits to the state: a value for each path."""
        return super().from_override(result, None)


class _SaverCall:
    """One call of a checkpointer's method."""

    def __init__(
        self,
        task: TaskContext,
        name: str,
        io: Concurrency,
        method: Callable[..., Any],
        saver: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self.task = task
        self.name = name
        self.saver = saver
        self.state = state_of(task, saver)
        self._io = io
        self._method = partial(method, saver)
        self._args = args
        self._kwargs = kwargs

    def argument(self, index: int, name: str) -> Any:
        return self._args[index] if index < len(self._args) else self._kwargs.get(name)

    async def on_saver(self) -> Any:
        """Makes the call on the real checkpointer."""
        with unrecorded():
            outcome = await self._io.call(lambda: self._method(*self._args, **self._kwargs))
        return outcome.unwrap()

    async def get(self, config: Any) -> Any:
        """Returns the checkpoint that the real saver has at this address."""
        get = self.saver.aget_tuple if self._io.is_async else self.saver.get_tuple
        with unrecorded():
            return (await self._io.call(lambda: get(config))).unwrap()

    async def commit_journal(self) -> None:
        await self.task.run.recorder.commit_async(self._io)

    async def on_own_state(self) -> Any:
        """Makes the call on the real checkpointer, or for a replay or fork on that in memory."""
        if self.state.is_live:
            return await self.on_saver()
        with unrecorded():
            return getattr(self.state.memory, self.name)(*self._args, **self._kwargs)

    async def as_step(
        self, cls: type[FrameworkCall], name: str, given: Any, *, effect: bool
    ) -> Any:
        is_async = self._io.is_async
        invoke = self.on_saver if is_async else lambda: run_sync(self.on_saver())
        step_call = cls(name, given, invoke, kind="memory", effect=effect)
        step_call.per_run_facts = thread_facts(self.task.run, given["thread"])
        return await step_call.run_async() if is_async else step_call.run()


def _on_saver(
    handler: Callable[[_SaverCall], Any],
    name: str,
    io: Concurrency,
    method: Callable[..., Any],
    saver: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    task = current_task()
    if task is None:
        return method(saver, *args, **kwargs)
    handling = handler(_SaverCall(task, name, io, method, saver, args, kwargs))
    return handling if io.is_async else run_sync(handling)


async def _load(call: _SaverCall) -> Any:
    config = call.argument(0, "config")
    state = call.state
    thread, namespace, checkpoint = address(config)
    is_latest = not (namespace or checkpoint)
    if state.knows(config):
        if is_latest and thread in state.first_seen and (thread, "") not in state.advanced:
            # The real thread already holds what this run is about to do again.
            return copy.deepcopy(state.first_seen[thread])
        if is_latest:
            state.changed_by_others.discard(thread)
        return await call.on_own_state()
    arguments = position_of(config)
    if checkpoint:
        arguments["checkpoint"] = checkpoint
    saved = await call.as_step(_Load, "checkpointer.get", arguments, effect=False)
    if is_latest and state.is_live and call.task.run.replayer:
        await _check_thread(call, config, saved)
    state.remember(config, saved)
    return saved


async def _check_thread(call: _SaverCall, config: Any, loaded: Any) -> None:
    """Finds out, in a resume, whether others have changed the thread since the run loaded it.

    The run may only have read the thread, so a changed thread is an error only if the run writes.
    """
    run = call.task.run
    thread = address(config)[0]
    assert run.replayer
    with run.control.lock, unrecorded():
        own = call.state.earlier_checkpoints or ownership.OwnCheckpoints(run.replayer.recording)
        call.state.earlier_checkpoints = own
    call.state.changed_by_others.discard(thread)
    latest = await call.get(config)
    is_as_found = ownership.is_refilled_in_memory(call.saver, loaded, latest)
    if not (is_as_found or await own.cover_changes(thread, loaded, latest, call.get)):
        call.state.changed_by_others.add(thread)
    if own.has_written(thread):
        _require_own(call.task, call.state, config)
        call.state.first_seen[thread] = copy.deepcopy(loaded)


def _is_catching_up(task: TaskContext) -> bool:
    """Whether a resume still has recorded steps to replay."""
    run = task.run
    with run.control.lock:
        return run.replayer is not None and run.replayer.mode.next_expected() is not None


async def _note_checkpoint_id(call: _SaverCall, thread: str, checkpoint: str) -> None:
    """Puts a checkpoint's id in the journal before the saver has it, so that a resume knows it."""
    run = call.task.run
    with run.control.lock:
        if run.control.is_closed or _is_catching_up(call.task):
            return
        if checkpoint not in call.state.with_step:
            run.recorder.note(ownership.TOPIC, [thread, checkpoint])
    await call.commit_journal()


async def _put(call: _SaverCall) -> Any:
    config = call.argument(0, "config")
    checkpoint = call.argument(1, "checkpoint")
    metadata = call.argument(2, "metadata")
    _require_own(call.task, call.state, config)
    # `update_state` saves without the loop, and in the foreground.
    if metadata.get("source") == "update":
        call.state.with_step.add(checkpoint["id"])
        step = metadata.get("step")
        marker = _CheckpointMarker(call.task, "update", config, step, checkpoint["id"], True)
        record_marker(call.task, marker)
    call.state.own.add(checkpoint["id"])
    call.state.advanced.add(address(config)[:2])
    if call.state.is_live:
        if call.task.run.mode.diagnostics.mismatch:
            # A resume that has drifted leaves the thread alone while its graph shuts down.
            return config
        await _note_checkpoint_id(call, address(config)[0], checkpoint["id"])
    return await call.on_own_state()


async def _write(call: _SaverCall) -> Any:
    _require_own(call.task, call.state, call.argument(0, "config"))
    return await call.on_own_state()


async def _delete(call: _SaverCall) -> Any:
    thread = str(call.argument(0, "thread_id"))
    if call.state.is_live and _is_catching_up(call.task):
        # The run has deleted it before, so whatever is not the run's own came later.
        config = {"configurable": {"thread_id": call.argument(0, "thread_id")}}
        await _check_thread(call, config, None)
        _require_own(call.task, call.state, config)
    await call.on_own_state()
    call.state.deleted.add(thread)
    call.state.first_seen.pop(thread, None)


async def _maintain(call: _SaverCall) -> Any:
    return await call.on_saver() if call.state.is_live else None


async def _read_ancestors(call: _SaverCall) -> Any:
    state = call.state
    if not state.is_live and address(call.argument(0, "config"))[:2] in state.older:
        reason = "a delta or transcript channel needs checkpoints from before the run"
        call.task.run.control.refuse(Gap(None, None, reason))
    return await call.on_own_state()


def _stored(saved: Any) -> dict[str, Any]:
    fields: dict[str, Any] = saved._asdict()
    for name in ("config", "parent_config"):
        # A saver may return the config that it was given, including its callbacks.
        if config := fields[name]:
            given = config["configurable"]
            fields[name] = {"configurable": {key: given[key] for key in ADDRESS if key in given}}
    return fields


def _checkpoint_tuple(fields: dict[str, Any]) -> Any:
    return import_module("langgraph.checkpoint.base").CheckpointTuple(**fields)


class _Load(FrameworkCall):
    can_be_replaced = False

    def serialize(self, output: Any) -> Any:
        return _stored(output) if output else output

    def deserialize(self, data: bytes) -> Any:
        fields = decode(data)
        return _checkpoint_tuple(fields) if fields else fields

    def from_override(self, result: Tree, recorded: Tree) -> Any:
        fields = super().from_override(result, recorded)
        return _checkpoint_tuple(fields) if fields else fields


class _History(FrameworkCall):
    """Lists checkpoints. Only those from before the run are stored, and a replay adds its own."""

    can_be_replaced = False

    def __init__(
        self, state: SaverState, invoke: Callable[[], Any], config: Any, options: dict[str, Any]
    ) -> None:
        arguments = position_of(config) if config else {}
        for name, at in (("checkpoint", config), ("before", options.get("before"))):
            checkpoint = address(at)[2]
            if checkpoint and checkpoint not in state.own:
                arguments[name] = checkpoint
        arguments |= {name: options[name] for name in ("filter", "limit") if options.get(name)}
        super().__init__("checkpointer.list", arguments, invoke, kind="memory", effect=False)
        self._state = state
        self._config = config
        self._options = options

    def serialize(self, output: Any) -> Any:
        own = self._state.own
        return [_stored(saved) for saved in output if saved.checkpoint["id"] not in own]

    def deserialize(self, data: bytes) -> Any:
        return [_checkpoint_tuple(fields) for fields in decode(data)]

    def from_override(self, result: Tree, recorded: Tree) -> Any:
        return [_checkpoint_tuple(fields) for fields in super().from_override(result, recorded)]

    def with_own_checkpoints(self, found: list[Any]) -> list[Any]:
        state = self._state
        if state.is_live:
            return found
        with unrecorded():
            known = list(state.memory.list(self._config, **self._options))
        own = [saved for saved in known if saved.checkpoint["id"] in state.own]
        older = [saved for saved in found if address(saved.config)[0] not in state.deleted]
        return [*own, *older][: self._options.get("limit")]


def _list(method: Callable[..., Any], saver: Any, /, config: Any, **options: Any) -> Iterator[Any]:
    def invoke() -> list[Any]:
        with unrecorded():
            return list(method(saver, config, **options))

    if task := current_task():
        step_call = _History(state_of(task, saver), invoke, config, options)
        yield from step_call.with_own_checkpoints(step_call.run())
    else:
        yield from method(saver, config, **options)


def _list_async(method: Callable[..., Any], saver: Any, /, config: Any, **options: Any) -> Any:
    async def invoke() -> list[Any]:
        with unrecorded():
            return [saved async for saved in method(saver, config, **options)]

    async def listing(step_call: _History) -> AsyncIterator[Any]:
        for saved in step_call.with_own_checkpoints(await step_call.run_async()):
            yield saved

    if task := current_task():
        return listing(_History(state_of(task, saver), invoke, config, options))
    return method(saver, config, **options)
