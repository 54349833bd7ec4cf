"""The OpenAI Agents SDK's `Session` protocol, as `memory` steps.

Each run also keeps its own view of a conversation: what it last read, with its later writes. A
fork writes to that view and reads from it, since the real store holds another run's turns. A
resume uses the view to find out whether an interrupted write happened, and to restore an in-memory
store that was lost with its process.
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

from runback.capture.framework_api.state import (
    NOT_DONE,
    EffectCall,
    MemoryCall,
    RunLocal,
    TaskContext,
    named_arguments,
    task_for_memory,
    thread_facts,
    unrecorded,
)
from runback.capture.framework_api.tools import for_each_subclass, patch
from runback.core.codec.classes import attributes_of
from runback.core.log.diagnostics import Gap
from runback.core.log.facts import Facts
from runback.core.replay.modes.rollback import RollbackMode

_METHODS = ("get_items", "add_items", "pop_item", "clear_session")
_UNRECORDED = {
    # Its requests are steps already, and it learns its id from one of them.
    "OpenAIConversationsSession",
    # It wraps another session, whose calls are the steps.
    "OpenAIResponsesCompactionSession",
}
_CONTAINERS = (list, dict, deque)
_IN_FORK: Final = "in_fork"
"""The fact that a fork made this write itself. No later read of the parent run applies then."""

Items = list[Any]


class _Conversation:
    """One run's view of one session."""

    def __init__(self, store: Any) -> None:
        self.store = store
        self.items: Items = []
        self.is_known = False
        """Whether the run has read the session. Until then, `items` holds only its own writes."""
        self.is_whole = False
        """Whether `items` is the whole session, and not only its end."""
        self.is_forked = False
        self.has_replayed_writes = False
        self.first_read: Items | None = None

    def note_read(self, items: Items, limit: int | None) -> None:
        is_whole = limit is None or len(items) < limit
        if is_whole or not self.is_known or not _ends_with(self.items, items):
            self.items = copy.deepcopy(items)
            self.is_known = True
            self.is_whole = is_whole
        if self.first_read is None:
            self.first_read = [] if self.has_replayed_writes else copy.deepcopy(items)

    def note_write(self, name: str, items: Items) -> None:
        if name == "add_items":
            self.items += items
        elif name == "pop_item":
            del self.items[-1:]
        else:
            self.items = []
            self.is_known = self.is_whole = True


class _RunSessions:
    def __init__(self) -> None:
        self.stores: dict[int, tuple[Any, bool]] = {}
        """Each session that the run has used, by its `id`, and whether its calls are steps."""
        self.conversations: dict[tuple[type, str, str], _Conversation] = {}


_sessions: RunLocal[_RunSessions] = RunLocal()
_patched: weakref.WeakSet[type] = weakref.WeakSet()
_roots: list[type] = []


def hook(library: Any) -> None:
    if not hasattr(library, "AgentRunner"):
        # This is a package of the user's own that is also called `agents`.
        return
    protocol = import_module("agents.memory.session")
    _roots.extend((protocol.Session, protocol.SessionABC))
    for root in _roots:
        for_each_subclass(root, _patch_session_class)
    patch(import_module("agents.memory.sqlite_session").SQLiteSession, "__init__", _open_sqlite)
    for name in ("run", "run_sync", "run_streamed"):
        patch(library.AgentRunner, name, _start_runner)


def _patch_session_class(cls: type) -> None:
    is_async = all(inspect.iscoroutinefunction(getattr(cls, name, None)) for name in _METHODS)
    if cls in _roots or cls in _patched or not is_async:
        return
    _patched.add(cls)
    for name in _METHODS:
        owner = next(base for base in cls.__mro__ if name in vars(base))
        if owner is cls or owner not in _patched:
            original = getattr(cls, name)
            patch(cls, name, partial(_call_session, name))
            # The SDK recognises its own read by identity.
            if vars(cls).get("_windowed_get_items") is original:
                cls._windowed_get_items = getattr(cls, name)  # type: ignore[attr-defined]


def _start_runner(start: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Patches a session's class if it follows the protocol without inheriting from it."""
    store = kwargs.get("session")
    task = task_for_memory()
    if task and store is not None:
        _patch_session_class(type(store))
        _register(task, store)
    return start(*args, **kwargs)


def _open_sqlite(make: Callable[..., None], store: Any, /, *args: Any, **kwargs: Any) -> None:
    task = task_for_memory()
    # The constructor only creates missing tables, which a resume may safely do again.
    with unrecorded() if task and task.run.mode.is_live else nullcontext():
        make(store, *args, **kwargs)
    # A database in memory holds only what this run writes, and every rerun writes that again.
    if task and str(store.db_path) == ":memory:":
        _sessions.setdefault(task.run, _RunSessions()).stores[id(store)] = store, False


def _register(task: TaskContext, store: Any) -> None:
    stores = _sessions.setdefault(task.run, _RunSessions()).stores
    if id(store) not in stores:
        names = {cls.__name__ for cls in type(store).__mro__}
        stores[id(store)] = store, not (names & _UNRECORDED or _is_empty_and_local(store))


def _is_empty_and_local(store: Any) -> bool:
    """Whether the session is only empty containers, with no path, address or client."""
    attributes = attributes_of(store)
    for name in ("session_id", "session_settings"):
        attributes.pop(name, None)
    others = [value for value in attributes.values() if type(value) not in _CONTAINERS]
    containers = [value for value in attributes.values() if type(value) in _CONTAINERS]
    is_plain = all(
        isinstance(value, int | None) or type(value).__name__.lower().endswith("lock")
        for value in others
    )
    return is_plain and bool(containers) and not any(containers)


def _conversation_of(task: TaskContext, store: Any) -> _Conversation | None:
    if any(root in type(store).__mro__ for root in _roots):
        _register(task, store)
    sessions = _sessions.setdefault(task.run, _RunSessions())
    if not sessions.stores.get(id(store), (None, False))[1]:
        return None
    # An agent may open the same conversation anew for each turn.
    key = type(store), str(getattr(store, "db_path", "")), str(getattr(store, "session_id", ""))
    conversation = sessions.conversations.setdefault(key, _Conversation(store))
    conversation.store = store
    return conversation


async def _call_session(
    name: str, method: Callable[..., Any], store: Any, /, *args: Any, **kwargs: Any
) -> Any:
    task = task_for_memory()
    conversation = _conversation_of(task, store) if task else None
    if task is None or conversation is None:
        return await method(store, *args, **kwargs)
    given = named_arguments(method, store, args, kwargs)
    # A session may ask for the run's context, which is not part of the step's input.
    context = {"wrapper": given.pop("wrapper")} if "wrapper" in given else {}
    invoke = partial(method, store, *args, **kwargs)
    if name == "get_items":
        return await _Read(task, conversation, given, invoke, context).run_and_track()
    return await _Write(task, conversation, name, given, invoke, context).run_and_track()


class _SessionCall(MemoryCall):
    def __init__(
        self,
        task: TaskContext,
        conversation: _Conversation,
        name: str,
        given: dict[str, Any],
        invoke: Callable[[], Any],
        context: dict[str, Any],
    ) -> None:
        store = conversation.store
        given = {"session": getattr(store, "session_id", None), **given}
        super().__init__(f"session.{name}", given, invoke, effect=name != "get_items")
        if given["session"] is not None:
            self.per_run_facts = thread_facts(task.run, str(given["session"]))
        self._task = task
        self._conversation = conversation
        self._store = store
        self._context = context

    async def invoke(self) -> Any:
        await self._restore_if_lost()
        return await super().invoke()

    async def _read_store(self, limit: int | None = None) -> Items:
        with unrecorded():
            return list(await self._store.get_items(limit, **self._context))

    async def _restore_if_lost(self) -> None:
        """Restores an in-memory store in a resume, where replayed writes did not reach it.

        If such a store is as it was before those writes, it was lost with the process. A file in
        that state was emptied on purpose, and is left alone.
        """
        conversation = self._conversation
        if not (conversation.has_replayed_writes and self._task.run.mode.is_live):
            return
        conversation.has_replayed_writes = False
        if str(getattr(self._store, "db_path", ":memory:")) != ":memory:":
            return
        stored = await self._read_store()
        if stored == (conversation.first_read or []) and stored != conversation.items:
            with unrecorded():
                await self._store.clear_session(**self._context)
                await self._store.add_items(copy.deepcopy(conversation.items), **self._context)


class _Read(_SessionCall):
    def __init__(
        self,
        task: TaskContext,
        conversation: _Conversation,
        given: dict[str, Any],
        invoke: Callable[[], Any],
        context: dict[str, Any],
    ) -> None:
        given = {name: value for name, value in given.items() if value is not None}
        if conversation.is_forked:
            given[_IN_FORK] = True
        super().__init__(task, conversation, "get_items", given, invoke, context)
        default = getattr(getattr(self._store, "session_settings", None), "limit", None)
        self._limit: int | None = given.get("limit", default)

    async def run_and_track(self) -> Any:
        items = await self.run_async(self._task)
        self._conversation.note_read(list(items), self._limit)
        return items

    async def invoke(self) -> Any:
        conversation = self._conversation
        limit = self._limit
        has_written = conversation.is_forked or conversation.has_replayed_writes
        if self._task.run.mode.is_live or not has_written:
            return await super().invoke()
        items = conversation.items
        if not conversation.is_whole and (limit is None or limit > len(items)):
            reason = "the recording does not hold as much of this session as is now asked for"
            self._task.run.control.refuse(Gap(self.step.number, None, reason, "memory"))
        return copy.deepcopy(items if limit is None else items[max(len(items) - limit, 0) :])


class _Write(_SessionCall):
    def __init__(
        self,
        task: TaskContext,
        conversation: _Conversation,
        name: str,
        given: dict[str, Any],
        invoke: Callable[[], Any],
        context: dict[str, Any],
    ) -> None:
        super().__init__(task, conversation, name, given, invoke, context)
        self._method = name
        self._items: Items = []
        self.simulate = self._simulate
        if name == "add_items":
            self._items = copy.deepcopy(list(next(iter(given.values()))))
            self.undo = self._remove_items
            self.settle = self._settle
        elif name == "pop_item":
            self.undo = self._put_back
        else:
            self.is_idempotent = True

    async def run_and_track(self) -> Any:
        result = await self.run_async(self._task)
        conversation = self._conversation
        step = self.step
        conversation.note_write(self._method, self._items)
        if step.is_replayed and step.recorded:
            conversation.has_replayed_writes = True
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
        await self._restore_if_lost()
        conversation = self._conversation
        before = conversation.items
        after = before + self._items
        stored = await self._read_store(len(after) + 1)
        if conversation.is_known and not self._is_undoing():
            if _ends_with(stored, after):
                return None
            is_unchanged = stored == before if conversation.is_whole else _ends_with(stored, before)
            if is_unchanged:
                return NOT_DONE
        elif _ends_with(stored, self._items):
            return None
        elif not any(item in stored for item in self._items):
            return NOT_DONE
        raise LookupError("the session has changed, and does not show whether it got these items")

    def _is_undoing(self) -> bool:
        return isinstance(self._task.run.mode, RollbackMode)

    async def _remove_items(self, _: EffectCall) -> None:
        stored = await self._read_store(len(self._items))
        if not stored:
            return
        if stored != self._items:
            raise LookupError(
                "the conversation has continued, so these items are no longer its last"
            )
        with unrecorded():
            for _item in self._items:
                await self._store.pop_item(**self._context)

    async def _put_back(self, call: EffectCall) -> None:
        if call.result is not None:
            with unrecorded():
                await self._store.add_items([call.result], **self._context)


def _ends_with(items: Items, tail: Items) -> bool:
    return len(items) >= len(tail) and items[len(items) - len(tail) :] == tail
