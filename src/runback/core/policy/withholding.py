"""Says which line of settings would let a fork run a tool that it withheld."""

from __future__ import annotations

import json
import re

from runback.core.log.diagnostics import Withholding
from runback.core.settings import Settings


def table_of(tool: str) -> str:
    """The name of a tool's table in runback.toml."""
    is_bare = re.fullmatch(r"[A-Za-z0-9_-]+", tool)
    return f"tools.{tool if is_bare else json.dumps(tool, ensure_ascii=False)}"


def of_unlabelled(tool: str, cause: str, settings: Settings) -> Withholding:
    """TOML allows a table to be begun only once, and a dotted key only above the other tables."""
    table = table_of(tool)
    if tool in settings.tools:
        return Withholding(cause, "effect = false", f"under [{table}] in runback.toml")
    return Withholding(cause, f"{table}.effect = false", "at the top of runback.toml")
