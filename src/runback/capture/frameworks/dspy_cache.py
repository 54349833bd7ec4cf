"""DSPy's cache of model responses, which is on by default, in memory and on disk.

A recording uses the real cache. A hit is a `memory` step, and a miss is no step, since the model
call follows. By the time of a rerun the real cache holds the recording's own responses, so a rerun
never reads it: a lookup is a hit if it was one in the recording, or if the rerun has stored that
entry itself. A replay or a fork never writes to it, because its responses may be made up.
"""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable
from typing import Any

from runback.capture.framework_api.state import (
    MemoryCall,
    RunContext,
    RunLocal,
    TaskContext,
    current_task,
    has_capture_version,
    unrecorded,
)
from runback.capture.framework_api.tools import patch
from runback.core.log.cache_hits import DSPY_CACHE
from runback.core.log.entries import StepRecord
from runback.core.replay.changes import ModelEdit
from runback.core.replay.modes.fork import ForkMode


class _RerunCache:
    """What a rerun has in place of the real cache."""

    def __init__(self, run: RunContext) -> None:
        assert run.replayer
        self.entries: dict[str, Any] = {}
        self.hits: dict[tuple[int, str, int], tuple[StepRecord, dict[str, Any]]] = {}
        """The recorded hits with their inputs, by parent, key and number of the lookup."""
        recording = run.replayer.recording
        for step in recording.records:
            if (step.kind, step.name) != ("memory", DSPY_CACHE):
                continue
            given = recording.tree_or_none(step.request)
            if isinstance(given, dict):
                self.hits[step.parent, given["entry"], given["lookup"]] = step, given


_lookups: RunLocal[Counter[tuple[int, str]]] = RunLocal()
_rerun_caches: RunLocal[_RerunCache] = RunLocal()


def hook(module: Any) -> None:
    patch(module.Cache, "__init__", _open)
    patch(module.Cache, "get", _get)
    patch(module.Cache, "put", _put)


def _task() -> TaskContext | None:
    task = current_task()
    return task if task and has_capture_version(1, task.run) else None


def _open(init: Callable[..., None], *args: Any, **options: Any) -> None:
    task = _task()
    if task is None:
        init(*args, **options)
        return
    bound = inspect.signature(init).bind(*args, **options)
    cache, wants_disk = args[0], bound.arguments["enable_disk_cache"]
    if not task.run.mode.is_live:
        bound.arguments["enable_disk_cache"] = False
    with unrecorded():
        init(*bound.args, **bound.kwargs)
    cache._runback_wants_disk = wants_disk


def _key_of(cache: Any, request: Any, ignored: Any) -> str | None:
    """Returns None where DSPy does without its cache."""
    wants_disk = getattr(cache, "_runback_wants_disk", cache.enable_disk_cache)
    if not (wants_disk or cache.enable_memory_cache):
        return None
    try:
        with unrecorded():
            return str(cache.cache_key(request, ignored))
    except Exception:
        return None


def _get(
    get: Callable[..., Any], cache: Any, request: Any, ignored_args_for_cache_key: Any = None
) -> Any:
    task = _task()
    key = _key_of(cache, request, ignored_args_for_cache_key) if task else None
    if task is None or key is None:
        return get(cache, request, ignored_args_for_cache_key)
    run = task.run
    place = (task.step.number if task.step else 0), key
    with run.control.lock:
        lookups = _lookups.setdefault(run, Counter())
        lookups[place] += 1
        given = {"entry": key, "lookup": lookups[place]}
    if run.replayer:
        return _get_in_rerun(task, cache, given)
    with unrecorded():
        value = get(cache, request, ignored_args_for_cache_key)
    return None if value is None else _hit(task, given, value)


def _get_in_rerun(task: TaskContext, cache: Any, given: dict[str, Any]) -> Any:
    run, mode = task.run, task.run.mode
    rerun = _rerun_cache(run)
    parent = task.step.recorded.number if task.step and task.step.recorded else 0
    step, recorded = rerun.hits.get((parent, given["entry"], given["lookup"]), (None, None))
    if task.step and not parent:
        step = recorded = None
    own = rerun.entries.get(given["entry"])
    assert run.replayer
    with run.control.lock:
        is_repeating = run.replayer.mode.next_expected() is not None

    if isinstance(mode, ForkMode) and not is_repeating:
        mode.has_used_change = True
        change = mode.change
        if step and step.number == change.at and change.result is not None:
            return _hit(task, recorded, None)
        if own is not None:
            # The fork may have changed this entry, so the input must match no recorded step.
            return _hit(task, {**given, "stored_by": run.id}, cache._prepare_cached_response(own))
        if change.resample or change.edit != ModelEdit():
            return None
    if recorded:
        return _hit(task, recorded, None)
    if own is not None and mode.is_live and not is_repeating:
        return _hit(task, given, cache._prepare_cached_response(own))
    return None


def _hit(task: TaskContext, given: Any, value: Any) -> Any:
    return MemoryCall(DSPY_CACHE, dict(given), lambda: value, effect=False).run(task)


def _put(
    put: Callable[..., None],
    cache: Any,
    request: Any,
    value: Any,
    ignored_args_for_cache_key: Any = None,
    *args: Any,
    **options: Any,
) -> None:
    task = _task()
    if task is None:
        put(cache, request, value, ignored_args_for_cache_key, *args, **options)
        return
    if task.run.replayer and (key := _key_of(cache, request, ignored_args_for_cache_key)):
        _rerun_cache(task.run).entries[key] = value
    if task.run.mode.is_live:
        with unrecorded():
            put(cache, request, value, ignored_args_for_cache_key, *args, **options)


def _rerun_cache(run: RunContext) -> _RerunCache:
    with run.control.lock, unrecorded():
        return _rerun_caches.get(run) or _rerun_caches.setdefault(run, _RerunCache(run))
