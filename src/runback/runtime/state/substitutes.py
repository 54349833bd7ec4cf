"""The functions that run in place of a tool: a fork's replacements, and the policy's fallbacks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from runback.runtime.base.import_reference import load_function

Function: TypeAlias = Callable[..., Any]


@dataclass
class Substitutes:
    replacements: dict[str, Function | tuple[str, str]] = field(default_factory=dict)
    """For each tool that a fork replaces: the function, or its name and where to look for it."""
    fallback_for: Callable[[str], Function] | None = None
    """Returns a tool's fallback. Only a run with a policy has one."""

    def replacement_for(self, tool: str) -> Function:
        """Raises `Error` if the function cannot be loaded."""
        replacement = self.replacements[tool]
        if isinstance(replacement, tuple):
            replacement = self.replacements[tool] = load_function(*replacement)
        return replacement
