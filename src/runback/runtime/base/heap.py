"""Searches all the objects that the garbage collector tracks, safely while other threads run.

The collector's lists include tuples that another thread is still building, and that thread fails if
anything else refers to its tuple. So each list is made, filtered and dropped within one call into
C, during which no Python code runs, and so no other thread.
"""

from __future__ import annotations

import gc
import itertools
import operator
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

_address_of = object.__hash__
"""Identifies a class without asking its metaclass, which may be written in Python."""
_lock = threading.RLock()


def instances_of(*classes: type) -> list[Any]:
    """Returns the instances of exactly these classes, and not of their subclasses."""
    return _filtered(gc.get_objects, frozenset(map(_address_of, classes)).__contains__)


def referrers_of(target: object) -> list[Any]:
    """Returns the objects that refer to the target, except for tuples."""
    return _filtered(partial(gc.get_referrers, target), _address_of(tuple).__ne__)


def _filtered(find: Callable[[], list[Any]], is_wanted: Callable[[int], bool]) -> list[Any]:
    found: list[Any] = []
    wanted: list[Any] = []
    # These iterators are lazy. The `steps` consume them, all within one call of `list`.
    everything = itertools.chain.from_iterable(map(operator.call, [find]))
    choices = map(is_wanted, map(_address_of, map(type, found)))
    steps: list[Any] = [
        partial(found.extend, everything),
        partial(wanted.extend, itertools.compress(found, choices)),
        found.clear,
    ]
    with _lock:
        # A collection would run Python code.
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            list(map(operator.call, steps))
        finally:
            if was_enabled:
                gc.enable()
    return wanted
