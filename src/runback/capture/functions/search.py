"""Looks for the Python functions that may carry out a tool.

However a program gets from a tool's name to its code, the function exists on the heap, and so does
whatever ties it to the name. In order of strength, the evidence is:

1. The function has the tool's name.
2. A dict holds it under that name, or an object with that `name` holds it or has it as a method.
3. It only has the tool's parameters, or looks them up in a dict.

A function with the tool's name is certain if it has no rival. Any other is a guess, which the
conversation has to confirm (see `discovery`).
"""

from __future__ import annotations

import dis
import functools
import gc
import inspect
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from runback.core.codec.classes import attributes_of
from runback.core.stored_names import SCRIPT_MODULE
from runback.runtime.base import call_sites, heap, patching
from runback.runtime.base.interception import Invocation, nested_code, original_code

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR", "LOAD_METHOD", "LOAD_DEREF")
_HOLDER_DEPTH = 3
_SMALL = 64
"""A dict or list that is longer than this is no description of one tool."""
_FROZEN_AT_START = 2000
"""Some versions of Python freeze a few hundred objects of their own."""

_Definition = tuple[FunctionType, CodeType]
"""A function, and the code that it has when it is not intercepted."""

_was_frozen = False
_preloaded: dict[str, list[FunctionType]] = {}
"""In a warm process: by name, the functions of the installed packages that it has frozen."""
_libraries: dict[str, dict[FunctionType, None]] = {}
"""Where someone else froze the heap: by package, the installed functions that modules lead to."""
_listed_modules: set[str] = set()
"""The modules whose functions are in `_libraries`."""


@dataclass(frozen=True)
class Candidate:
    reference: weakref.ref[FunctionType]
    """The function to intercept: the candidate itself, or the one that will define it."""
    code: CodeType
    name: str
    """`module:qualified.name`."""
    is_named: bool = False
    """Whether anything ties the function to the tool's name."""
    is_listed: bool = False
    """Whether a table or a tool object holds the function."""
    is_certain: bool = False
    receiver: int | None = None
    """For a method that several tools share, the `id` of this tool's object."""

    @property
    def is_local(self) -> bool:
        """Whether the program may make any number of functions from this code."""
        return "<locals>" in self.name or self.code.co_filename.startswith("<")

    @property
    def is_defined(self) -> bool:
        """False if the candidate is only code, from which an outer function may define it later."""
        function = self.reference()
        return function is not None and original_code(function) is self.code

    def is_called_by(self, intercepted: FunctionType, invocation: Invocation) -> bool:
        if self.code is not invocation.function.__code__ or self.reference() is not intercepted:
            return False
        return self.receiver is None or self.receiver in map(id, invocation.args[:1])


def find_at_top_level(tool: str, keys: frozenset[str]) -> list[Candidate]:
    """Searches only the top level of the user's modules, which takes milliseconds.

    Returns nothing unless the result is certain.
    """
    found = named_at_top_level(tool, keys)
    if any(each.is_local or not each.is_certain for each in found):
        return []
    return [each for each in found if takes_by_name(each.code, keys)]


def named_at_top_level(tool: str, keys: frozenset[str]) -> list[Candidate]:
    """Returns all that the top level of the user's modules ties to the tool's name."""
    functions, tables = _functions_and_tables(_near(_users_namespaces()), tool)
    return _named_candidates(_users_functions(functions), tables, tool, keys)


def find_candidates(tool: str, keys: frozenset[str]) -> list[Candidate]:
    """Searches the whole heap. `keys` are the names of the arguments in the model's call."""
    functions, tables = _functions_and_tables(_heap(), tool)
    own = _users_functions(functions)
    if named := _named_candidates(own, tables, tool, keys):
        return named
    if held := [each for holder in _holders(tool) for each in _held_by(holder, keys)]:
        return _judged(held, tool, keys)

    spellings = _spellings(tool)
    namesakes = [each for each in functions if each.__name__ in spellings]
    for library in list(_libraries.values()):
        namesakes += [each for each in list(library) if each.__name__ in spellings]
    for name in spellings:
        namesakes += [each for each in _preloaded.get(name, ()) if each.__module__ in sys.modules]
    installed = map(_candidate, dict.fromkeys(namesakes))
    guesses = [each for each in installed if each and takes_by_name(each.code, keys)]
    if not keys:
        return guesses
    for function, code in own:
        fits = takes_by_name(code, keys) or _looks_up(code, keys)
        if fits and (candidate := _candidate(function, code)):
            guesses.append(candidate)
    return guesses


def freeze_preloaded() -> None:
    """Freezes a heap that holds none of the user's code, and lists its functions once and for all.

    Otherwise each search in a child of this process would copy every page that holds a function.
    """
    for function in heap.instances_of(FunctionType):
        if call_sites.package_of(str(function.__globals__.get("__file__"))):
            _preloaded.setdefault(function.__name__, []).append(function)
    gc.freeze()
    patching.patch(gc, "freeze", _freeze_again)


def _freeze_again(freeze: Callable[[], None]) -> None:
    global _was_frozen
    _was_frozen = True
    freeze()


def is_called_by_name(candidate: Candidate) -> bool:
    """Whether any of the user's code mentions this function, other than to define it."""
    functions = [each for each in _heap() if type(each) is FunctionType]
    codes = [code for _, code in _users_functions(functions)]
    codes += [frame.f_code for frame in call_sites.frames()]
    name = candidate.code.co_name
    return any(
        instruction.argval == name and instruction.opname.startswith(_LOADS)
        for code in codes
        if call_sites.is_users(code.co_filename) and name in (*code.co_names, *code.co_freevars)
        for instruction in dis.get_instructions(code)
    )


def may_define(code: CodeType, tool: str, keys: frozenset[str]) -> bool:
    """Whether running this module or `exec` text is likely to make a candidate."""
    return any(
        _has_name(inner, tool) or (keys and takes_by_name(inner, keys) and inner.co_name[0] != "_")
        for inner in nested_code(code)
    )


def parameters_of(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def takes_by_name(code: CodeType, keys: frozenset[str]) -> bool:
    return keys.issubset(parameters_of(code))


def _looks_up(code: CodeType, keys: frozenset[str]) -> bool:
    """Whether the function takes an argument, and has each of the keys as a string constant."""
    texts = [constant for constant in code.co_consts if type(constant) is str]
    return keys.issubset(texts) and bool(parameters_of(code))


def _named_candidates(
    own: list[_Definition], tables: list[dict[Any, Any]], tool: str, keys: frozenset[str]
) -> list[Candidate]:
    """Returns the functions that have the tool's name, or that a table lists under it.

    A program may have several functions for one name: the tool, its check, its undo.
    """
    named = [replace(each, is_named=True) for each in _with_tools_name(own, tool)]
    listed = [each for table in tables for each in _held_by(table.get(tool), keys)]
    named_codes = {each.code for each in named}
    found = [each for each in listed if each.code in named_codes] or [*named, *listed]
    return _judged(found, tool, keys)


def _judged(found: list[Candidate], tool: str, keys: frozenset[str]) -> list[Candidate]:
    """Prefers the candidates that take the arguments, and marks one as certain if it has no
    rival."""
    fitting = [each for each in found if takes_by_name(each.code, keys)]
    found = list(dict.fromkeys(fitting or found))
    is_alone = len({each.code for each in found}) == 1
    return [replace(each, is_certain=is_alone and _has_name(each.code, tool)) for each in found]


@functools.lru_cache(maxsize=1024)
def _spellings(tool: str) -> frozenset[str]:
    """Returns a tool's possible function names: `shop.getOrder` may be `get_order`."""
    last = re.split(r"[.:/]", tool)[-1]
    snake = re.sub(r"(?<=[a-z0-9])([A-Z])", r"_\1", last).lower().replace("-", "_")
    return frozenset((tool, last, snake))


def _has_name(code: CodeType, tool: str) -> bool:
    return code.co_name in _spellings(tool)


def _is_users(candidate: Candidate) -> bool:
    return call_sites.is_users(candidate.code.co_filename)


def _candidate(function: FunctionType, code: CodeType | None = None) -> Candidate | None:
    code = code or original_code(function)
    is_body = code.co_flags & inspect.CO_OPTIMIZED and not code.co_flags & _GENERATOR
    # A comprehension's only parameter is called `.0`.
    has_parameters = all(name.isidentifier() for name in parameters_of(code))
    is_agents = call_sites.is_users(code.co_filename) or call_sites.package_of(code.co_filename)
    if not (is_body and has_parameters and is_agents):
        return None
    module = function.__globals__.get("__name__", "")
    module = "__main__" if module == SCRIPT_MODULE else module
    return Candidate(weakref.ref(function), code, f"{module}:{code.co_qualname}")


def _users_functions(functions: list[FunctionType]) -> list[_Definition]:
    """Picks out the user's own functions, which are a small part of those in a process."""
    # Each read of `__code__` runs every audit hook. The collector gives all the code in one call.
    codes = [each for each in gc.get_referents(*functions) if type(each) is CodeType]
    if len(codes) != len(functions):
        codes = [function.__code__ for function in functions]
    return [
        (function, original_code(function))
        for function, code in zip(functions, codes, strict=True)
        if call_sites.is_users(code.co_filename)
    ]


def _with_tools_name(own: list[_Definition], tool: str) -> Iterator[Candidate]:
    """Yields the functions with the tool's name, including those that a call will define."""
    spellings = _spellings(tool)
    for function, outer in own:
        for code in (outer, *nested_code(outer)):
            if code.co_name in spellings and (candidate := _candidate(function, code)):
                yield candidate


def _functions_and_tables(
    found: list[Any], tool: str
) -> tuple[list[FunctionType], list[dict[Any, Any]]]:
    """Returns every function, and every dict with the tool's name as a key, except namespaces."""
    functions = list(dict.fromkeys([each for each in found if type(each) is FunctionType]))
    tables = [each for each in found if type(each) is dict and tool in each]
    return functions, [table for table in tables if not _is_own_entry(table, tool)]


def _is_own_entry(table: dict[Any, Any], tool: str) -> bool:
    """Whether the table is a module or a class that only lists a member under its own name."""
    if "__builtins__" not in table and "__module__" not in table:
        return False
    member = table.get(tool)
    if type(member) is FunctionType:
        return member.__name__ == tool
    return type(member) is not functools.partial


def _heap() -> list[Any]:
    """Lists the functions and dicts of this process, some of them more than once.

    The frozen functions of other people's packages are many, and are kept apart in `_libraries`.
    """
    global _was_frozen
    objects = heap.instances_of(FunctionType, dict)
    # Counting the frozen objects visits every one of them, so a yes is remembered.
    if not (_was_frozen or _preloaded):
        _was_frozen = gc.get_freeze_count() >= _FROZEN_AT_START
    if not _was_frozen:
        return objects
    # The collector does not list what a server froze before it forked. Modules still lead there.
    objects += _near(_users_namespaces())
    _list_new_modules()
    for package, library in list(_libraries.items()):
        if call_sites.is_users_package(package):
            objects += library
    return objects


def _list_new_modules() -> None:
    """Adds to `_libraries` the functions of the modules that were loaded since the last call."""
    modules = sys.modules.copy()
    names = [name for name in modules if name not in _listed_modules]
    new = [modules[name] for name in names if type(modules[name]) is ModuleType]
    near = _near(list(map(vars, new)))
    for function in {each: None for each in near if type(each) is FunctionType}:
        if package := call_sites.package_of(function.__code__.co_filename):
            _libraries.setdefault(package, {})[function] = None
    _listed_modules.update(names)


def _users_namespaces() -> list[dict[str, Any]]:
    modules = [each for each in sys.modules.copy().values() if type(each) is ModuleType]
    return [vars(each) for each in modules if call_sites.is_users_module(each)]


def _near(namespaces: list[dict[str, Any]]) -> list[Any]:
    """Lists these namespaces, their members, and what those hold: a class's methods, or a table."""
    members = gc.get_referents(*namespaces)
    classes = [each for each in members if issubclass(type(each), type)]
    methods = [method for cls in classes for method in list(vars(cls).values())]
    holders = [each for each in members if type(each) not in (ModuleType, FunctionType)]
    return [*namespaces, *members, *methods, *gc.get_referents(*holders)]


def _holders(tool: str) -> Iterator[object]:
    """Yields the objects, classes and dicts whose `name` is the tool's.

    Python interns a literal such as that name, so they all refer to one string.
    """
    name = sys.intern(tool)
    for holder in heap.referrers_of(name):
        if type(holder) is dict:
            if holder.get("name") is name:
                yield holder
        elif not issubclass(type(holder), type) and _attributes(holder).get("name") is name:
            yield holder


def _attributes(instance: object) -> dict[str, Any]:
    with suppress(Exception):
        return attributes_of(instance)
    return {}


def _held_by(holder: object, keys: frozenset[str]) -> list[Candidate]:
    """Returns the user's functions in a table's entry or a tool object.

    Those that take the arguments by name are preferred to the others.
    """
    found = []
    for function, receiver in _functions_in(holder, _HOLDER_DEPTH):
        candidate = _candidate(function)
        if candidate and _is_users(candidate):
            found.append(replace(candidate, is_named=True, is_listed=True, receiver=receiver))
    fitting = [each for each in found if keys and takes_by_name(each.code, keys)]
    return fitting or found


def _functions_in(held: Any, depth: int) -> Iterator[tuple[FunctionType, int | None]]:
    """Yields each function that an object holds, with the `id` of a method's instance."""
    cls = type(held)
    if cls is FunctionType:
        wrapped = vars(held).get("__wrapped__")
        if wrapped is None or not depth:
            yield held, None
        else:
            yield from _functions_in(wrapped, depth - 1)
    elif cls is MethodType:
        for function, _ in _functions_in(held.__func__, depth):
            yield function, id(held.__self__)
    elif cls is functools.partial:
        yield from _functions_in(held.func, depth)
    elif depth and cls is not ModuleType:
        yield from _methods_of(held)
        for member in _members_of(held):
            if callable(member) or (depth == _HOLDER_DEPTH and cls in (dict, tuple)):
                yield from _functions_in(member, depth - 1)


def _members_of(held: Any) -> Iterable[Any]:
    if type(held) in (dict, tuple, list) and len(held) > _SMALL:
        return ()
    if type(held) is dict:
        return [member for key, member in held.copy().items() if not _is_special(key)]
    if type(held) in (tuple, list):
        return list(held)
    return () if isinstance(held, type) else _attributes(held).values()


def _methods_of(held: object) -> Iterator[tuple[FunctionType, int | None]]:
    """Yields the methods of an object or of a class. A table may hold only a tool's class."""
    is_class = issubclass(type(held), type)
    cls: Any = held if is_class else type(held)
    for base in cls.__mro__:
        for name, member in vars(base).copy().items():
            if type(member) is FunctionType and not _is_special(name):
                yield member, None if is_class else id(held)


def _is_special(name: object) -> bool:
    return type(name) is str and name.startswith("__") and name != "__call__"
