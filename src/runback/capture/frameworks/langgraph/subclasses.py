"""Patches checkpointers and stores, of which any package may define subclasses."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from runback.capture.framework_api.tools import for_each_subclass, patch


def patch_with_subclasses(root: Any, arounds: Mapping[str, Callable[..., Any]]) -> None:
    """Patches a class, and every override in its subclasses, including later subclasses."""

    def patch_class(cls: Any) -> None:
        for name, around in arounds.items():
            owner = next(base for base in cls.__mro__ if name in vars(base))
            # A method that comes from a mixin has not been patched with its own class.
            if cls is owner or not issubclass(owner, root):
                patch(cls, name, around)

    for name in arounds:
        getattr(root, name)
    for_each_subclass(root, patch_class)
