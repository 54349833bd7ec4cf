from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from runback.core.errors import Error
from runback.core.settings import CheckSpec

Function: TypeAlias = Callable[[dict[str, Any]], object]
Check: TypeAlias = str | CheckSpec | Function


def parse(check: Check, *, commands: bool = True) -> CheckSpec | Function:
    if callable(check) or isinstance(check, CheckSpec):
        return check
    if not (isinstance(check, str) and check.strip() and commands):
        raise Error(
            "A check is a command, or from Python a function.",
            "It gets the run as JSON on standard input: exit 0 passes, and 1 fails.",
        )
    return CheckSpec(command=check)


def storable(check: Check | None) -> CheckSpec | None:
    """Returns what a plan keeps of a check. A function cannot be kept."""
    parsed = None if check is None else parse(check)
    return parsed if isinstance(parsed, CheckSpec) else None


def label(check: Check) -> str:
    """Returns the words by which a report names the check."""
    if isinstance(check, str):
        return check
    if isinstance(check, CheckSpec):
        return check.label
    return f"the function {getattr(check, '__name__', type(check).__name__)}"
