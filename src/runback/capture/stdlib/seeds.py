"""Notices that the agent gives `random.seed` another seed. Draws are served from the recording
whatever the seed, so nothing else would show it."""

from __future__ import annotations

import dis
import os
import random
from collections.abc import Callable
from types import FrameType
from typing import Any

from runback.core.compare.volatile import Volatile
from runback.core.log.nondeterministic import LIMIT, Site
from runback.core.mismatch import Mismatch
from runback.core.values.hashing import digest_of
from runback.runtime.base import call_sites
from runback.runtime.base.patching import patch
from runback.runtime.state.run import RunLocal
from runback.runtime.state.task import TaskContext, current_task

_NAME, _TOPIC = "random.seed", "seeds"
_PROCESS_ID = "the process id"
_ID_FUNCTIONS = frozenset(("getpid", "getppid", "get_ident", "get_native_id"))
_DRAWS = ("random", "getrandbits", "gauss")
_recorded: RunLocal[dict[int | str, None]] = RunLocal()


def install() -> None:
    patch(random, "seed", _seed)


def _seed(original: Callable[..., None], a: Any = None, version: int = 2) -> None:
    original(a, version)
    task = current_task()
    caller = call_sites.users_caller(())
    if task is None or task.run.control.awaited_agent or caller is None:
        return
    run = task.run
    seed = _PROCESS_ID if _is_given_a_process_id(caller) else _as_stored(a)
    with run.control.lock:
        if run.readings.count(Site(_NAME, "", 0)) <= LIMIT:
            run.recorder.note(_TOPIC, seed)
            _compare(task, seed)


def _is_given_a_process_id(caller: FrameType) -> bool:
    """Whether the call names `getpid` or its like, or a variable that the caller made from one.
    Such a seed differs in every process, and the id itself is not safe to serve."""
    if _ID_FUNCTIONS.isdisjoint(caller.f_code.co_names):
        return False
    sources = set(_ID_FUNCTIONS)
    is_derived = False
    for instruction in dis.get_instructions(caller.f_code):
        if instruction.offset >= caller.f_lasti:
            break
        operation, operand = instruction.opname, instruction.argval
        names = operand if isinstance(operand, tuple) else (operand,)
        if operation.startswith("STORE_"):
            if is_derived:
                sources.add(names[0])
            is_derived, names = False, names[1:]
        elif operation == "POP_TOP":
            is_derived = False
        if "LOAD_" in operation and "CONST" not in operation and not sources.isdisjoint(names):
            is_derived = True
    return is_derived


def _as_stored(seed: Any) -> int | str:
    if seed == os.getpid():
        return _PROCESS_ID
    if type(seed) is int and abs(seed) < 1 << 63:
        return seed
    return "none" if seed is None else f"blake3:{digest_of(ascii(seed).encode())[1:9].hex()}"


def _compare(task: TaskContext, seed: int | str) -> None:
    """With all of the recorded seeds, since which worker of a pool gets which differs. A resumed
    run has to go on with the draws that it had, so there the seed does not matter."""
    run = task.run
    if run.replayer is None or run.mode.is_live or task.recorded_step is None:
        return
    mode = run.replayer.mode
    if run not in _recorded:
        _recorded[run] = dict.fromkeys(mode.recording.noted(_TOPIC))
    seeds = _recorded[run]
    if not seeds or seed in seeds or Volatile(_NAME, run.settings.volatile)("seed", 0, 0):
        return
    if run.recorder.is_writing:
        # A fork is to show what the new seed does.
        run.readings.forget(_DRAWS)
    elif mode.recording.is_complete:
        mode.drift(Mismatch(None, "seed", "seed", next(iter(seeds)), seed, _NAME))
        run.control.stop()
