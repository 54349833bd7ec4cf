"""Notices when the agent calls `random.seed` with another seed than it did in the recording.

Random draws are replayed whatever the seed is, so nothing else would show the change.
"""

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

_NAME = "random.seed"
_TOPIC = "seeds"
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
    """Whether the seed comes from `getpid` or a similar function, directly or through a variable.

    Such a seed differs in every process, and the id itself is not safe to replay.
    """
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
            is_derived = False
            names = names[1:]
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
    if seed is None:
        return "none"
    return f"blake3:{digest_of(ascii(seed).encode())[1:9].hex()}"


def _compare(task: TaskContext, seed: int | str) -> None:
    """Compares a seed with all recorded ones, since a pool's workers may get them in any order.

    A resumed run has to continue with the draws that it had, so there the seed does not matter.
    """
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
        # A fork should show what the new seed does, so its draws become live.
        run.readings.forget(_DRAWS)
    elif mode.recording.is_complete:
        mode.drift(Mismatch(None, "seed", "seed", next(iter(seeds)), seed, _NAME))
        run.control.stop()
