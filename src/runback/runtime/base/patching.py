"""Replaces functions and methods of other libraries, now or when the agent imports them.

`wrapt` does this job too, but importing it takes longer than all of Runback.
"""

from __future__ import annotations

import functools
import gc
import inspect
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from logging import DEBUG
from types import ModuleType
from typing import Any

from runback.runtime.base import log
from runback.runtime.base.call_sites import is_runbacks, is_users

due_on_import: dict[str, list[Callable[[Any], None]]] = {}
_replaced: dict[int, tuple[object, object]] = {}
lock = threading.RLock()
"""Held while hooks are being installed."""


def patch(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Makes calls of `owner.name(...)` go to `around(original, ...)`."""
    original = getattr(owner, name)

    def plain(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await around(original, *args, **kwargs)

    patched = coroutine if inspect.iscoroutinefunction(original) else plain
    replace(owner, name, functools.wraps(original)(patched))


def replace(owner: Any, name: str, new: object) -> None:
    original = getattr(owner, name)
    if isinstance(owner, ModuleType):
        _replaced[id(original)] = original, new
    setattr(owner, name, new)
    if log.logger.isEnabledFor(DEBUG):
        log.debug("hook on %s.%s", getattr(owner, "__name__", type(owner).__name__), name)


def patch_builtin_type(cls: type, name: str, around: Callable[..., Any]) -> None:
    """Like `patch`, for a method or a read-only attribute of a type that is written in C."""
    original = vars(cls)[name]
    call = original if callable(original) else original.__get__

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        try:
            return around(call, *args, **kwargs)
        except Exception as error:
            # Like the original, it has no frames of its own in a traceback.
            trace = error.__traceback__
            while trace and is_runbacks(trace.tb_frame.f_code.co_filename):
                trace = trace.tb_next
            error.__traceback__ = trace
            raise

    set_on_builtin_type(cls, name, patched if callable(original) else property(patched))


def set_on_builtin_type(cls: type, name: str, value: object) -> None:
    """A subclass in the place of such a type would change `type(x)`, and miss the objects and the
    references that exist already. So the type's own table of attributes is edited."""
    import ctypes

    gc.get_referents(vars(cls))[0][name] = value
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(cls))


def update_references() -> None:
    """The user's modules may have done `from time import time` before the first run."""
    if not _replaced:
        return
    for module in sys.modules.copy().values():
        names = vars(module) if type(module) is ModuleType else {}
        file = names.get("__file__")
        if is_users(file) if isinstance(file, str) else names.get("__name__") == "__main__":
            for name, value in names.copy().items():
                if id(value) in _replaced:
                    names[name] = _replaced[id(value)][1]
    _replaced.clear()


def for_each_subclass(root: Any, cover: Callable[[Any], None]) -> None:
    """Calls `cover` with a class and every subclass of it, those still to come included."""
    own = vars(root).get("__init_subclass__")

    def on_subclass(cls: Any, /, **options: Any) -> None:
        if own:
            own.__func__(cls, **options)
        else:
            super(root, cls).__init_subclass__(**options)
        cover(cls)

    family = [root]
    for cls in family:
        family += [child for child in cls.__subclasses__() if child not in family]
        cover(cls)
    root.__init_subclass__ = classmethod(on_subclass)


def when_imported(name: str, hook: Callable[[Any], None]) -> None:
    """Calls `hook` with a module, now if it is loaded and otherwise when the agent loads it."""
    if module := sys.modules.get(name):
        hook(module)
        return
    due_on_import.setdefault(name, []).append(hook)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in due_on_import:
            return None
        for finder in sys.meta_path[sys.meta_path.index(cls) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                spec.loader = spec.loader and _Loader(spec)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        for hook in due_on_import.pop(self._spec.name, ()):
            hook(sys.modules.get(self._spec.name, module))
