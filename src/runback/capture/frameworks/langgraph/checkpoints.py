"""LangGraph's checkpoints.

A checkpointer is written in the background, under random ids, so its calls cannot be matched.
Instead:

- The graph's own loop takes a `checkpoint` step for each one that it saves. The step says where
  the graph stood, and holds nothing random.
- What a thread held before the run wrote to it comes from outside, and is a `memory` read.
- What the run wrote itself is no news, so reading it back is no step. A replay or a fork writes
  it to a saver in memory, and thus goes on from its own state and leaves the real one alone.
"""

from __future__ import annotations

import copy
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

from runback.capture.framework_api.calls import FrameworkCall
from runback.capture.frameworks.langgraph import ownership
from runback.capture.frameworks.langgraph.subclasses import patch_family
from runback.capture.frameworks.langgraph.threads import (
    ADDRESS,
    Threads,
    address,
    clone_saver,
    place,
    threads_of,
)
from runback.core.codec import Tree, decode
from runback.core.log.diagnostics import Gap
from runback.core.log.facts import Facts
from runback.runtime.base.concurrency import ASYNC, SYNC, Concurrency, run_sync
from runback.runtime.base.context import unrecorded
from runback.runtime.base.patching import patch
from runback.runtime.pipeline.executor import record_marker
from runback.runtime.state.task import TaskContext, current_task


def hook() -> None:
    savers = import_module("langgraph.checkpoint.base").BaseCheckpointSaver
    patch(import_module("langgraph.pregel._loop").PregelLoop, "_put_checkpoint", _put_checkpoint)
    patch(savers, "with_allowlist", clone_saver)

    handlers = {"get_tuple": _load, "put": _put, "put_writes": _write, "delete_thread": _delete}
    handlers |= dict.fromkeys(("copy_thread", "prune", "delete_for_runs"), _keep_house)
    handlers |= dict.fromkeys(("get_transcript", "get_delta_channel_history"), _read_ancestors)
    arounds: dict[str, Callable[..., Any]] = {"list": _list, "alist": _list_async}
    for name, handler in handlers.items():
        arounds[name] = partial(_on_saver, handler, name, SYNC)
        arounds[f"a{name}"] = partial(_on_saver, handler, name, ASYNC)
    patch_family(savers, arounds)


def _put_checkpoint(put: Callable[..., None], loop: Any, metadata: Any) -> None:
    task = current_task()
    if task is None or not loop.checkpointer:
        return put(loop, metadata)
    threads = threads_of(task, loop.checkpointer)
    _require_own(task, threads, loop.checkpoint_config)
    is_last = metadata is loop.checkpoint_metadata
    put(loop, metadata)
    if loop.checkpoint["id"] == loop.checkpoint_id_saved:
        return None
    threads.advanced.add(address(loop.checkpoint_config)[:2])
    if is_last or loop.durability != "exit":
        name = "exit" if is_last else metadata["source"]
        if name == "loop":
            nodes = sorted({graph_task.name.strip("_") for graph_task in loop.tasks.values()})
            name = f"after {', '.join(nodes)}"
        if not task.run.mode.diagnostics.stopped:
            threads.marked.add(loop.checkpoint["id"])
        record_marker(task, _Checkpoint(name, loop.checkpoint_config, loop.checkpoint, metadata))
    return None


def _require_own(task: TaskContext, threads: Threads, config: Any) -> None:
    thread = address(config)[0]
    if thread in threads.gone_on:
        ownership.refuse(task.run, thread)


class _Checkpoint(FrameworkCall):
    can_be_replaced = False

    def __init__(self, name: str, config: Any, checkpoint: Any, metadata: Any) -> None:
        position = {**place(config), "step": metadata.get("step")}
        super().__init__(name, position, lambda: None, kind="checkpoint", effect=False)
        self._id = checkpoint["id"]

    def facts(self, output: Any) -> Facts:
        return {"checkpoint_id": self._id}


class _Use:
    """One call of a checkpointer's method."""

    def __init__(
        self, task: TaskContext, name: str, io: Concurrency, method: Callable[..., Any], *call: Any
    ) -> None:
        saver, self._args, self._kwargs = call
        self.task, self.name, self._io = task, name, io
        self.threads = threads_of(task, saver)
        self.saver, self._method = saver, partial(method, saver)

    def argument(self, index: int, name: str) -> Any:
        return self._args[index] if index < len(self._args) else self._kwargs.get(name)

    async def on_saver(self) -> Any:
        with unrecorded():
            answer = await self._io.call(lambda: self._method(*self._args, **self._kwargs))
        return answer.unwrap()

    async def get(self, config: Any) -> Any:
        """The checkpoint that the real saver has at this address."""
        get = self.saver.aget_tuple if self._io.is_async else self.saver.get_tuple
        with unrecorded():
            return (await self._io.call(lambda: get(config))).unwrap()

    async def save_journal(self) -> None:
        await self.task.run.recorder.commit_async(self._io)

    async def on_own_state(self) -> Any:
        if self.threads.is_live:
            return await self.on_saver()
        with unrecorded():
            return getattr(self.threads.memory, self.name)(*self._args, **self._kwargs)

    async def as_step(
        self, cls: type[FrameworkCall], name: str, given: Any, *, effect: bool
    ) -> Any:
        is_async = self._io.is_async
        perform = self.on_saver if is_async else lambda: run_sync(self.on_saver())
        call = cls(name, given, perform, kind="memory", effect=effect)
        return await call.run_async() if is_async else call.run()


def _on_saver(
    handler: Callable[[_Use], Any],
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
    handling = handler(_Use(task, name, io, method, saver, args, kwargs))
    return handling if io.is_async else run_sync(handling)


async def _load(use: _Use) -> Any:
    config = use.argument(0, "config")
    threads = use.threads
    thread, namespace, checkpoint = address(config)
    is_latest = not (namespace or checkpoint)
    if threads.knows(config):
        if is_latest and thread in threads.served and (thread, "") not in threads.advanced:
            # The real thread already holds what this run is about to do again.
            return copy.deepcopy(threads.served[thread])
        if is_latest:
            threads.gone_on.discard(thread)
        return await use.on_own_state()
    asked = {**place(config), **({"checkpoint": checkpoint} if checkpoint else {})}
    saved = await use.as_step(_Load, "checkpointer.get", asked, effect=False)
    if is_latest and threads.is_live and use.task.run.replayer:
        await _check_thread(use, config, saved)
    threads.remember(config, saved)
    return saved


async def _check_thread(use: _Use, config: Any, loaded: Any) -> None:
    """A thread that the run may only have read is not refused until the run writes to it."""
    run, thread = use.task.run, address(config)[0]
    assert run.replayer
    with run.control.lock, unrecorded():
        own = use.threads.earlier or ownership.OwnCheckpoints(run.replayer.recording)
        use.threads.earlier = own
    use.threads.gone_on.discard(thread)
    latest = await use.get(config)
    is_as_found = ownership.is_filled_again(use.saver, loaded, latest)
    if not (is_as_found or await own.lead_from(thread, loaded, latest, use.get)):
        use.threads.gone_on.add(thread)
    if own.has_written(thread):
        _require_own(use.task, use.threads, config)
        use.threads.served[thread] = copy.deepcopy(loaded)


def _is_catching_up(task: TaskContext) -> bool:
    run = task.run
    with run.control.lock:
        return run.replayer is not None and run.replayer.mode.next_expected() is not None


async def _claim(use: _Use, thread: str, checkpoint: str) -> None:
    """Puts a checkpoint's id in the journal before the saver has it, so that a resume knows it."""
    run = use.task.run
    with run.control.lock:
        if run.control.is_closed or _is_catching_up(use.task):
            return
        if checkpoint not in use.threads.marked:
            run.recorder.note(ownership.TOPIC, [thread, checkpoint])
    await use.save_journal()


async def _put(use: _Use) -> Any:
    config, checkpoint, metadata = map(use.argument, range(3), ("config", "checkpoint", "metadata"))
    _require_own(use.task, use.threads, config)
    # `update_state` saves without the loop, and in the foreground.
    if metadata.get("source") == "update":
        use.threads.marked.add(checkpoint["id"])
        record_marker(use.task, _Checkpoint("update", config, checkpoint, metadata))
    use.threads.own.add(checkpoint["id"])
    use.threads.advanced.add(address(config)[:2])
    if use.threads.is_live:
        if use.task.run.mode.diagnostics.mismatch:
            # A resume that has drifted leaves the thread alone as its graph winds up.
            return config
        await _claim(use, address(config)[0], checkpoint["id"])
    return await use.on_own_state()


async def _write(use: _Use) -> Any:
    _require_own(use.task, use.threads, use.argument(0, "config"))
    return await use.on_own_state()


async def _delete(use: _Use) -> Any:
    thread = str(use.argument(0, "thread_id"))
    if use.threads.is_live and _is_catching_up(use.task):
        # The run has deleted it before, so whatever is not the run's own came later.
        config = {"configurable": {"thread_id": use.argument(0, "thread_id")}}
        await _check_thread(use, config, None)
        _require_own(use.task, use.threads, config)
    await use.on_own_state()
    use.threads.deleted.add(thread)
    use.threads.served.pop(thread, None)


async def _keep_house(use: _Use) -> Any:
    return await use.on_saver() if use.threads.is_live else None


async def _read_ancestors(use: _Use) -> Any:
    threads = use.threads
    if not threads.is_live and address(use.argument(0, "config"))[:2] in threads.older:
        reason = "a delta or transcript channel needs checkpoints from before the run"
        use.task.run.control.refuse(Gap(None, None, reason))
    return await use.on_own_state()


def _stored(saved: Any) -> dict[str, Any]:
    fields: dict[str, Any] = saved._asdict()
    for name in ("config", "parent_config"):
        # A saver may hand back the config that it was given, callbacks and all.
        if config := fields[name]:
            given = config["configurable"]
            fields[name] = {"configurable": {key: given[key] for key in ADDRESS if key in given}}
    return fields


def _revived(fields: dict[str, Any]) -> Any:
    return import_module("langgraph.checkpoint.base").CheckpointTuple(**fields)


class _Load(FrameworkCall):
    can_be_replaced = False

    def serialize(self, output: Any) -> Any:
        return output and _stored(output)

    def deserialize(self, data: bytes) -> Any:
        return (fields := decode(data)) and _revived(fields)

    def from_override(self, result: Tree, recorded: Tree) -> Any:
        return (fields := super().from_override(result, recorded)) and _revived(fields)


class _History(FrameworkCall):
    """Stores the checkpoints from before the run, and adds the run's own when it is served."""

    can_be_replaced = False

    def __init__(
        self, threads: Threads, perform: Callable[[], Any], config: Any, options: dict[str, Any]
    ) -> None:
        asked = place(config) if config else {}
        for name, at in (("checkpoint", config), ("before", options.get("before"))):
            if (checkpoint := address(at)[2]) and checkpoint not in threads.own:
                asked[name] = checkpoint
        asked |= {name: options[name] for name in ("filter", "limit") if options.get(name)}
        super().__init__("checkpointer.list", asked, perform, kind="memory", effect=False)
        self._threads, self._config, self._options = threads, config, options

    def serialize(self, output: Any) -> Any:
        own = self._threads.own
        return [_stored(saved) for saved in output if saved.checkpoint["id"] not in own]

    def deserialize(self, data: bytes) -> Any:
        return [_revived(fields) for fields in decode(data)]

    def from_override(self, result: Tree, recorded: Tree) -> Any:
        return [_revived(fields) for fields in super().from_override(result, recorded)]

    def completed(self, found: list[Any]) -> list[Any]:
        threads = self._threads
        if threads.is_live:
            return found
        with unrecorded():
            known = list(threads.memory.list(self._config, **self._options))
        own = [saved for saved in known if saved.checkpoint["id"] in threads.own]
        older = [saved for saved in found if address(saved.config)[0] not in threads.deleted]
        return [*own, *older][: self._options.get("limit")]


def _list(method: Callable[..., Any], saver: Any, /, config: Any, **options: Any) -> Iterator[Any]:
    def perform() -> list[Any]:
        with unrecorded():
            return list(method(saver, config, **options))

    if task := current_task():
        call = _History(threads_of(task, saver), perform, config, options)
        yield from call.completed(call.run())
    else:
        yield from method(saver, config, **options)


def _list_async(method: Callable[..., Any], saver: Any, /, config: Any, **options: Any) -> Any:
    async def perform() -> list[Any]:
        with unrecorded():
            return [saved async for saved in method(saver, config, **options)]

    async def listing(call: _History) -> AsyncIterator[Any]:
        for saved in call.completed(await call.run_async()):
            yield saved

    if task := current_task():
        return listing(_History(threads_of(task, saver), perform, config, options))
    return method(saver, config, **options)
