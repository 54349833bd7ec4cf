"""Records the clock, `random` and `uuid` as the user's own code read them.

Libraries' reads are left alone, and with them the event loop's clock, so timers still fire. The
exception is the ids that a framework hands to the agent, such as those of messages.
Randomness is recorded at its sources, `random()`, `getrandbits()` and `urandom()`. That covers
everything that is built on them, even through a reference that was taken earlier.
"""

from __future__ import annotations

import datetime as dt
import functools
import os
import pkgutil
import random
import sys
import time
import uuid
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from runback.capture.stdlib import seeds
from runback.core.log.diagnostics import Gap
from runback.core.log.nondeterministic import LIMIT, Site, later
from runback.runtime.base import call_sites
from runback.runtime.base.context import unrecorded
from runback.runtime.base.patching import patch, replace, set_on_builtin_type
from runback.runtime.state.run import RunContext
from runback.runtime.state.task import TaskContext, current_task

T = TypeVar("T")

_WRAPPING_MODULES = (
    "random",
    "secrets",
    "uuid",
    "pydantic.main",
    "redis.lock",
    "redis.asyncio.lock",
)
_ID_MODULES = frozenset(
    {
        "agents.items",
        "langchain.agents.middleware.summarization",
        "langchain.agents.structured_output",
        "langchain_core.indexing.in_memory",
        "langchain_core.utils.utils",
        "langchain_core.vectorstores.in_memory",
        "langgraph.graph.message",
        "langgraph.graph.ui",
        "langgraph.pregel._messages",
        "pydantic_ai._agent_graph",
        "pydantic_ai._utils",
    }
)
"""The library modules whose random ids are recorded. Other libraries may use theirs to name a lock,
a temporary file or a request, where a repeated id would do harm."""
_RETRY_LIBRARIES = ("tenacity", "backoff.", "stamina.", "retrying", "google.api_core.retry")
_CLOCKS = ("time", "monotonic", "perf_counter")
_DATES = ("time", "time_ns", "datetime")
_time = time.time
_timers: list[_Reader] = []
"""The clocks that measure durations."""


def install() -> None:
    for name in (*_CLOCKS, *(f"{clock}_ns" for clock in _CLOCKS)):
        clock = _Reader(name, getattr(time, name), is_clock=True)
        replace(time, name, clock)
        if name not in _DATES:
            _timers.append(clock)
    for name in ("localtime", "gmtime", "ctime"):
        replace(time, name, _DefaultsToNow(getattr(time, name), 0, lambda now: now))
    for name, given in (("asctime", 0), ("strftime", 1)):
        replace(time, name, _DefaultsToNow(getattr(time, name), given, time.localtime))
    _hook_datetime()
    if sys.version_info >= (3, 15):
        _hook_today()

    shared = random.random.__self__  # type: ignore[attr-defined]
    # `gauss` draws only on every other call, so its own result is what is kept.
    for name in ("random", "getrandbits", "gauss"):
        original = getattr(shared, name)
        reader = _Reader(name, unrecorded()(original) if name == "gauss" else original)
        setattr(shared, name, reader)
        replace(random, name, reader)
    replace(os, "urandom", _Reader("urandom", os.urandom))
    replace(random, "_urandom", os.urandom)
    replace(uuid, "uuid1", _Reader("uuid1", uuid.uuid1))
    patch(random.Random, "__init__", _new_generator)
    seeds.install()


def leave_out(run: RunContext, seconds: float) -> None:
    """Keeps the time for which a process was parked from counting towards any deadline."""
    for timer in _timers:
        timer.hold_back(seconds)
    run.readings.advance(-seconds, _DATES)


def _read(source: str, live: Any, *, is_clock: bool = False) -> Any:
    """Returns the value that the caller should see, and records it if the caller is the user's."""
    task = current_task()
    caller = call_sites.users_caller(_WRAPPING_MODULES) if task else None
    if task is None:
        return live
    if caller is None and is_clock and task.run.replayer and task.run.replayer.mode.has_fault:
        caller = _retry_library()
    if caller is None:
        return _read_for_library(live) if source == "urandom" else live
    if is_clock and task.run.readings.lead:
        live = later(source, live, task.run.readings.lead)
    site = Site(source, caller.f_code.co_qualname, task.recorded_step)
    value = live
    is_recorded = False
    # After its last recorded value, a clock continues from that value. But a resumed run is back in
    # the present, so there the date is the real one.
    runs_on = is_clock and not (task.run.mode.is_live and source in _DATES)
    # A tool that runs live in a fork calls live services, and needs the current date for that.
    if site.step is not None or source not in _DATES:
        with task.run.control.lock:
            value, is_recorded = task.run.readings.read(site, task.label, live, runs_on=runs_on)
    _note(task, site, value, is_recorded)
    return value


def _retry_library() -> FrameType | None:
    """Returns the caller if it is such a library, whose deadline has to see skipped sleeps."""
    frame = next(call_sites.frames(), None)
    module = str(frame.f_globals.get("__name__")) if frame else ""
    return frame if module.startswith(_RETRY_LIBRARIES) else None


def _read_for_library(live: bytes) -> bytes:
    for frame in call_sites.frames():
        module = frame.f_globals.get("__name__")
        if module in _ID_MODULES:
            return recorded_id(f"{module}:{frame.f_code.co_qualname}", live)
        if module != "uuid":
            break
    return live


def recorded_id(purpose: str, live: T) -> T:
    """Records an id that a library has drawn. A rerun gets the recorded ids of the same purpose."""
    task = current_task()
    if task is None:
        return live
    site = Site("id", purpose, task.recorded_step)
    with task.run.control.lock:
        value, is_recorded = task.run.readings.read(site, task.label, live, runs_on=False)
    _note(task, site, value, is_recorded)
    return value  # type: ignore[no-any-return]


def recorded_value(source: str) -> Any:
    """Returns the next recorded value or None, for a source that cannot be read live first."""
    located = _locate(source)
    if located is None:
        return None
    task, site = located
    with task.run.control.lock:
        return task.run.readings.next(site, task.label)


def record_value(source: str, value: Any, *, was_recorded: bool) -> None:
    if located := _locate(source):
        _note(*located, value, was_recorded)


def _locate(source: str) -> tuple[TaskContext, Site] | None:
    """Returns where the user's code reads the source, or None if a library does."""
    task = current_task()
    caller = call_sites.users_caller(_WRAPPING_MODULES) if task else None
    if task is None or caller is None:
        return None
    return task, Site(source, caller.f_code.co_qualname, task.recorded_step)


def _note(task: TaskContext, site: Site, value: Any, is_recorded: bool) -> None:
    run = task.run
    step = task.step
    if is_recorded and run.mode.is_live:
        return
    with run.control.lock:
        count = run.readings.count(site)
        if count <= LIMIT:
            inside = step.number if step else 0
            reading = [*site[:2], inside, task.label, value, run.mode.latest]
            if step and step.tool and step.is_effect:
                step.notes.readings.append(reading)
            else:
                run.recorder.note("readings", reading)
        elif count == LIMIT + 1:
            reason = f"only the first {LIMIT:,} readings of {site.source} were kept"
            run.recorder.note_gap(Gap(None, call_sites.location(), reason))


class _Reader:
    """Wraps a source of time or randomness.

    It is an object and not a function, because like a built-in it must not bind to a class that
    holds it, as `logging.Formatter` holds `converter`.
    """

    def __init__(self, source: str, original: Callable[..., Any], *, is_clock: bool = False):
        self._source = source
        self._original = original
        self._is_clock = is_clock
        self._seconds_behind = 0.0
        functools.update_wrapper(self, original)

    def hold_back(self, seconds: float) -> None:
        """Has a clock show this much less from now on, to libraries and event loops too."""
        self._seconds_behind += seconds
        behind = self._seconds_behind
        if self._source.endswith("_ns"):
            behind = int(behind * 1e9)
        clock = vars(self)["__wrapped__"]
        self._original = functools.wraps(clock)(lambda: clock() - behind)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        live = self._original(*args, **kwargs)
        if call_sites.is_called_by_runback():
            return live
        value = _read(self._source, live, is_clock=self._is_clock)
        return live if isinstance(live, bytes) and len(value) != len(live) else value

    def __reduce__(self) -> Any:
        module = self._original.__module__ or "random"
        return pkgutil.resolve_name, (f"{module}:{self._original.__name__}",)


class _DefaultsToNow(_Reader):
    """Wraps a function such as `time.localtime`, which reads the clock if given no time."""

    def __init__(self, original: Callable[..., Any], given: int, convert: Callable[[float], Any]):
        super().__init__("time", original)
        self._given = given
        """How many arguments come before the time."""
        self._convert = convert

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == self._given and current_task():
            args = (*args, self._convert(_read("time", _time(), is_clock=True)))
        return self._original(*args, **kwargs)


def _new_generator(init: Callable[..., None], generator: Any, x: Any = None) -> None:
    if x is None and current_task() and not isinstance(generator, random.SystemRandom):
        x = int.from_bytes(_read("seed", os.urandom(32)))
    init(generator, x)


def _hook_datetime() -> None:
    now, utcnow = vars(dt.datetime)["now"], vars(dt.datetime)["utcnow"]

    def recorded_now(cls: type[dt.datetime], tz: dt.tzinfo | None = None) -> dt.datetime:
        live: dt.datetime = now(cls, tz)
        if cls is not dt.datetime or not current_task():
            return live
        if tz is None:
            # A local time is stored as it was read, so a replay in another time zone sees the same.
            return _read("datetime", live, is_clock=True)  # type: ignore[no-any-return]
        seconds = live.timestamp()
        read = _read("time", seconds, is_clock=True)
        return live if read is seconds else cls.fromtimestamp(read, tz)

    def recorded_utcnow(cls: type[dt.datetime]) -> dt.datetime:
        live: dt.datetime = utcnow(cls) if not current_task() else recorded_now(cls, dt.UTC)
        return live.replace(tzinfo=None)

    _set_classmethod(dt.datetime, "now", recorded_now)
    _set_classmethod(dt.datetime, "utcnow", recorded_utcnow)


def _hook_today() -> None:
    """Hooks `date.today`. Before Python 3.15 that calls `time.time`, and needs no hook."""
    today = vars(dt.date)["today"]

    def recorded_today(cls: type[dt.date]) -> dt.date:
        if current_task():
            return cls.fromtimestamp(_read("time", _time(), is_clock=True))
        return today(cls)  # type: ignore[no-any-return]

    _set_classmethod(dt.date, "today", recorded_today)


def _set_classmethod(cls: type, name: str, method: Callable[..., Any]) -> None:
    set_on_builtin_type(cls, name, classmethod(functools.wraps(vars(cls)[name])(method)))
