"""Checkpointers and stores are written by many hands, each as a subclass."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from runback.runtime.base.patching import for_each_subclass, patch


def patch_family(root: Any, arounds: Mapping[str, Callable[..., Any]]) -> None:
    """Patches a class, and every override in its subclasses, those still to come included."""

    def cover(cls: Any) -> None:
        for name, around in arounds.items():
            owner = next(base for base in cls.__mro__ if name in vars(base))
            # A method that comes from a mixin has not been patched with its own class.
            if cls is owner or not issubclass(owner, root):
                patch(cls, name, around)

    for name in arounds:
        getattr(root, name)
    for_each_subclass(root, cover)
