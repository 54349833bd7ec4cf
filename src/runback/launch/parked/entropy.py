"""Gives each copy of a parked process the random state that a cold start would have.

A generator that was seeded continues where it was, although Python reseeds `random` at `fork()`.
A generator that was not gets new entropy, or every sample would draw the same values. A generator
that the user's own code creates is left alone, because its seed is replayed in a cold start too.
"""

from __future__ import annotations

import os
import random
import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from runback.runtime.base import call_sites, patching

_NUMPY = "numpy.random"


class Entropy:
    def __init__(self) -> None:
        self._unseeded: WeakSet[random.Random] = WeakSet()
        self._seeded_modules: set[str] = set()
        self._state = random.getstate()
        patching.patch(random.Random, "__init__", self._create)
        patching.patch(random.Random, "seed", self._seed)
        patching.patch(random.Random, "setstate", self._seed)
        self._hook_module(random, "setstate")
        patching.when_imported(_NUMPY, lambda module: self._hook_module(module, "set_state"))

    def _hook_module(self, module: Any, set_state: str) -> None:
        def seed(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            if _is_repeatable(*args, *kwargs.values()):
                self._seeded_modules.add(module.__name__)
            else:
                self._seeded_modules.discard(module.__name__)

        patching.patch(module, "seed", seed)
        patching.patch(module, set_state, seed)

    def _create(self, init: Callable[..., None], generator: random.Random, x: Any = None) -> None:
        init(generator, x)
        if x is None and call_sites.users_caller(("random",)) is None:
            self._unseeded.add(generator)

    def _seed(
        self, original: Callable[..., None], generator: random.Random, /, *args: Any, **kwargs: Any
    ) -> None:
        original(generator, *args, **kwargs)
        if _is_repeatable(*args, *kwargs.values()):
            self._unseeded.discard(generator)
        else:
            self._unseeded.add(generator)

    def save(self) -> None:
        self._state = random.getstate()

    def renew(self) -> None:
        if random.__name__ in self._seeded_modules:
            random.setstate(self._state)
        if _NUMPY in sys.modules and _NUMPY not in self._seeded_modules:
            sys.modules[_NUMPY].seed()
        for generator in list(self._unseeded):
            generator.seed()


def _is_repeatable(seed: object = None, *_: object) -> bool:
    """Whether another process would get the same seed."""
    return seed is not None and not (type(seed) is int and seed == os.getpid())
