"""The OpenAI Agents SDK's `Session` protocol, as `memory` steps.

Each run also keeps its own view of a conversation: what it last read, with its later writes. A
fork writes to that view and reads from it, since the real store holds another run's turns. A
resume uses it to settle a write that was cut short, and to refill a store that died with its
process.
"""

from __future__ import annotations

import copy
import inspect
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from typing import Any, Final

from runback.capture.framework_api.state import MemoryCall, memory_scope
from runback.core.codec.classes import attributes_of
from runback.core.log.diagnostics import Gap
from runback.core.log.facts import Facts
from runback.core.replay.modes.rollback import RollbackMode
from runback.runtime.base.context import unrecorded
from runback.runtime.base.patching import for_each_subclass, patch
from runback.runtime.extensions.rollback.compensation import NOT_DONE, EffectCall
from runback.runtime.state.run import RunLocal
from runback.runtime.state.task import TaskContext

_METHODS = ("get_items", "add_items", "pop_item", "clear_session")
_UNRECORDED = {
    # Its requests are steps already, and it learns its id from one of them.
    "OpenAIConversationsSession",
    # It wraps another session, whose calls are the steps.
    "OpenAIResponsesCompactionSession",
}
_CONTAINERS = (list, dict, deque)
_IN_FORK: Final = "in_fork"
"""As a fact: a fork made this write itself, so no read of its parent holds from here on."""

Items = list[Any]


class _Conversation:
    """One run's view of one session."""

    def __init__(self, store: Any) -> None:
        self.store = store
        self.items: Items = []
        self.is_known = False
        """Whether `items` goes back to a read. Until then it holds only the run's own writes."""
        self.is_whole = False
        self.is_forked = False
        self.has_served_writes = False
        self.first_read: Items | None = None

    def see(self, items: Items, limit: int | None) -> None:
        is_whole = limit is None or len(items) < limit
        if is_whole or not self.is_known or not _ends_with(self.items, items):
            self.items, self.is_known, self.is_whole = copy.deepcopy(items), True, is_whole
        if self.first_read is None:
            self.first_read = [] if self.has_served_writes else copy.deepcopy(items)

    def write(self, name: str, items: Items) -> None:
        if name == "add_items":
            self.items += items
        elif name == "pop_item":
            del self.items[-1:]
        else:
            self.items, self.is_known, self.is_whole = [], True, True


class _Run:
    def __init__(self) -> None:
        self.stores: dict[int, tuple[Any, bool]] = {}
        """By identity: each session that the run has met, and whether its calls are steps."""
        self.conversations: dict[tuple[type, str, str], _Conversation] = {}


_runs: RunLocal[_Run] = RunLocal()
_covered: weakref.WeakSet[type] = weakref.WeakSet()
_roots: list[type] = []


def hook(library: Any) -> None:
    if not hasattr(library, "AgentRunner"):
        # The user's own package of that name.
        return
    protocol = import_module("agents.memory.session")
    _roots.extend((protocol.Session, protocol.SessionABC))
    for root in _roots:
        for_each_subclass(root, _cover)
    patch(import_module("agents.memory.sqlite_session").SQLiteSession, "__init__", _open_sqlite)
    for name in ("run", "run_sync", "run_streamed"):
        patch(library.AgentRunner, name, _start_runner)


def _cover(cls: type) -> None:
    is_async = all(inspect.iscoroutinefunction(getattr(cls, name, None)) for name in _METHODS)
    if cls in _roots or cls in _covered or not is_async:
        return
    _covered.add(cls)
    for name in _METHODS:
        owner = next(base for base in cls.__mro__ if name in vars(base))
        if owner is cls or owner not in _covered:
            original = getattr(cls, name)
            patch(cls, name, partial(_use, name))
            # The SDK recognises its own read by identity.
            if vars(cls).get("_windowed_get_items") is original:
                cls._windowed_get_items = getattr(cls, name)  # type: ignore[attr-defined]


def _start_runner(start: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A class that has only the protocol's shape is known once a runner is given one."""
    store, task = kwargs.get("session"), memory_scope()
    if task and store is not None:
        _cover(type(store))
        _meet(task, store)
    return start(*args, **kwargs)


def _open_sqlite(make: Callable[..., None], store: Any, /, *args: Any, **kwargs: Any) -> None:
    task = memory_scope()
    # It only creates the tables that are missing, which a resume may safely do again.
    with unrecorded() if task and task.run.mode.is_live else nullcontext():
        make(store, *args, **kwargs)
    # It holds only what this run puts in it, and every rerun puts that in again.
    if task and str(store.db_path) == ":memory:":
        _runs.setdefault(task.run, _Run()).stores[id(store)] = store, False


def _meet(task: TaskContext, store: Any) -> None:
    stores = _runs.setdefault(task.run, _Run()).stores
    if id(store) not in stores:
        names = {cls.__name__ for cls in type(store).__mro__}
        stores[id(store)] = store, not (names & _UNRECORDED or _is_an_empty_list(store))


def _is_an_empty_list(store: Any) -> bool:
    """Whether it is empty containers, with no path, address or client that leads anywhere else."""
    held = attributes_of(store)
    for name in ("session_id", "session_settings"):
        held.pop(name, None)
    others = [value for value in held.values() if type(value) not in _CONTAINERS]
    containers = [value for value in held.values() if type(value) in _CONTAINERS]
    is_plain = all(
        isinstance(value, int | None) or type(value).__name__.lower().endswith("lock")
        for value in others
    )
    return is_plain and bool(containers) and not any(containers)


def _conversation_of(task: TaskContext, store: Any) -> _Conversation | None:
    if any(root in type(store).__mro__ for root in _roots):
        _meet(task, store)
    run = _runs.setdefault(task.run, _Run())
    if not run.stores.get(id(store), (None, False))[1]:
        return None
    # An agent may open the same conversation anew for each turn.
    key = type(store), str(getattr(store, "db_path", "")), str(getattr(store, "session_id", ""))
    conversation = run.conversations.setdefault(key, _Conversation(store))
    conversation.store = store
    return conversation


async def _use(
    name: str, method: Callable[..., Any], store: Any, /, *args: Any, **kwargs: Any
) -> Any:
    task = memory_scope()
    conversation = _conversation_of(task, store) if task else None
    if task is None or conversation is None:
        return await method(store, *args, **kwargs)
    parameters = inspect.signature(method).bind(store, *args, **kwargs).arguments
    given = dict(list(parameters.items())[1:])
    # A session may ask for the run's context, which is no part of what it is told.
    context = {"wrapper": given.pop("wrapper")} if "wrapper" in given else {}
    perform = partial(method, store, *args, **kwargs)
    if name == "get_items":
        return await _Read(task, conversation, given, perform, context).run()
    return await _Write(task, conversation, name, given, perform, context).run()


class _Use(MemoryCall):
    def __init__(
        self,
        task: TaskContext,
        conversation: _Conversation,
        name: str,
        given: dict[str, Any],
        perform: Callable[[], Any],
        context: dict[str, Any],
    ) -> None:
        store = conversation.store
        given = {"session": getattr(store, "session_id", None), **given}
        super().__init__(f"session.{name}", given, perform, effect=name != "get_items")
        self._task, self._conversation, self._store = task, conversation, store
        self._context = context

    async def invoke(self) -> Any:
        await self._refill()
        return await super().invoke()

    async def _stored(self, limit: int | None = None) -> Items:
        with unrecorded():
            return list(await self._store.get_items(limit, **self._context))

    async def _refill(self) -> None:
        """A resume serves the writes that the run has made. If the store is as it was before them,
        it lived in the process that died. A file that is so was emptied on purpose."""
        conversation = self._conversation
        if not (conversation.has_served_writes and self._task.run.mode.is_live):
            return
        conversation.has_served_writes = False
        if str(getattr(self._store, "db_path", ":memory:")) != ":memory:":
            return
        stored = await self._stored()
        if stored == (conversation.first_read or []) and stored != conversation.items:
            with unrecorded():
                await self._store.clear_session(**self._context)
                await self._store.add_items(copy.deepcopy(conversation.items), **self._context)


class _Read(_Use):
    def __init__(
        self,
        task: TaskContext,
        conversation: _Conversation,
        given: dict[str, Any],
        perform: Callable[[], Any],
        context: dict[str, Any],
    ) -> None:
        given = {name: value for name, value in given.items() if value is not None}
        if conversation.is_forked:
            given[_IN_FORK] = True
        super().__init__(task, conversation, "get_items", given, perform, context)
        default = getattr(getattr(self._store, "session_settings", None), "limit", None)
        self._limit: int | None = given.get("limit", default)

    async def run(self) -> Any:
        items = await self.take_async(self._task)
        self._conversation.see(list(items), self._limit)
        return items

    async def invoke(self) -> Any:
        conversation, limit = self._conversation, self._limit
        has_written = conversation.is_forked or conversation.has_served_writes
        if self._task.run.mode.is_live or not has_written:
            return await super().invoke()
        items = conversation.items
        if not conversation.is_whole and (limit is None or limit > len(items)):
            reason = "the recording does not hold as much of this session as is now asked for"
            self._task.run.control.refuse(Gap(self.step.number, None, reason, "memory"))
        return copy.deepcopy(items if limit is None else items[max(len(items) - limit, 0) :])


class _Write(_Use):
    def __init__(
        self,
        task: TaskContext,
        conversation: _Conversation,
        name: str,
        given: dict[str, Any],
        perform: Callable[[], Any],
        context: dict[str, Any],
    ) -> None:
        super().__init__(task, conversation, name, given, perform, context)
        self._method = name
        self._items: Items = []
        self.simulate = self._simulate
        if name == "add_items":
            self._items = copy.deepcopy(list(next(iter(given.values()))))
            self.undo, self.settle = self._remove_items, self._settle
        elif name == "pop_item":
            self.undo = self._put_back
        else:
            self.is_idempotent = True

    async def run(self) -> Any:
        result = await self.take_async(self._task)
        conversation, step = self._conversation, self.step
        conversation.write(self._method, self._items)
        if step.is_replayed and step.recorded:
            conversation.has_served_writes = True
            conversation.is_forked |= _IN_FORK in step.recorded.facts
        elif not self._task.run.mode.is_live:
            conversation.is_forked = True
        return result

    def facts(self, output: Any) -> Facts:
        facts: Facts = {} if self._task.run.mode.is_live else {_IN_FORK: True}
        if self.undo:
            facts["undo"] = "session.pop_item" if self._items else "session.add_items"
        return facts

    def _simulate(self, **_: Any) -> Any:
        items = self._conversation.items
        return copy.deepcopy(items[-1]) if self._method == "pop_item" and items else None

    async def _settle(self, _: EffectCall) -> Any:
        await self._refill()
        conversation = self._conversation
        before, after = conversation.items, conversation.items + self._items
        stored = await self._stored(len(after) + 1)
        if conversation.is_known and not self._is_undoing():
            if _ends_with(stored, after):
                return None
            if stored == before if conversation.is_whole else _ends_with(stored, before):
                return NOT_DONE
        elif _ends_with(stored, self._items):
            return None
        elif not any(item in stored for item in self._items):
            return NOT_DONE
        raise LookupError("the session has changed, and does not show whether it got these items")

    def _is_undoing(self) -> bool:
        return isinstance(self._task.run.mode, RollbackMode)

    async def _remove_items(self, _: EffectCall) -> None:
        stored = await self._stored(len(self._items))
        if not stored:
            return
        if stored != self._items:
            raise LookupError("the conversation has gone on, so these items are not its last")
        with unrecorded():
            for _item in self._items:
                await self._store.pop_item(**self._context)

    async def _put_back(self, call: EffectCall) -> None:
        if call.result is not None:
            with unrecorded():
                await self._store.add_items([call.result], **self._context)


def _ends_with(items: Items, tail: Items) -> bool:
    return len(items) >= len(tail) and items[len(items) - len(tail) :] == tail
