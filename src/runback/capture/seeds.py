"""Notices that the agent gives `random.seed` another seed. Draws are served from the recording
whatever the seed, so nothing else would show it."""

from __future__ import annotations

import os
import random
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from runback.core.findings import Mismatch
from runback.core.readings import LIMIT, Site
from runback.core.values import digest_of
from runback.core.volatile import Volatile
from runback.runtime import callers
from runback.runtime.hooks import patch
from runback.runtime.scope import Scope, current_scope
from runback.runtime.session import Session

_NAME, _TOPIC = "random.seed", "seeds"
_DRAWS = ("random", "getrandbits", "gauss")
_recorded: WeakKeyDictionary[Session, dict[int | str, None]] = WeakKeyDictionary()


def install() -> None:
    patch(random, "seed", _seed)


def _seed(original: Callable[..., None], a: Any = None, version: int = 2) -> None:
    original(a, version)
    scope = current_scope()
    if scope is None or scope.session.awaited or not callers.users_caller(()):
        return
    session, seed = scope.session, _as_stored(a)
    with session.lock:
        if session.readings.count(Site(_NAME, "", 0)) <= LIMIT:
            session.note(_TOPIC, seed)
            _compare(scope, seed)


def _as_stored(seed: Any) -> int | str:
    if seed == os.getpid():
        return "the process id"
    if type(seed) is int and abs(seed) < 1 << 63:
        return seed
    return "none" if seed is None else f"blake3:{digest_of(ascii(seed).encode())[1:9].hex()}"


def _compare(scope: Scope, seed: int | str) -> None:
    """With all of the recorded seeds, since which worker of a pool gets which differs. A resumed
    run has to go on with the draws that it had, so there the seed does not matter."""
    session = scope.session
    if session.turns is None or session.is_live or scope.recorded_step is None:
        return
    mode = session.turns.mode
    if session not in _recorded:
        _recorded[session] = dict.fromkeys(mode.recording.noted(_TOPIC))
    seeds = _recorded[session]
    if not seeds or seed in seeds or Volatile(_NAME, session.settings.volatile)("seed", 0, 0):
        return
    if session.is_written:
        # A fork is to show what the new seed does.
        session.readings.forget(_DRAWS)
    elif mode.recording.is_complete:
        mode.drift(Mismatch(None, "seed", "seed", next(iter(seeds)), seed, _NAME))
        session.stop()
