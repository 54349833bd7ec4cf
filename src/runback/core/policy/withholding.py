"""Says which line of settings would let a fork run a tool that it withheld."""

from __future__ import annotations

import json
import re

from runback.core.log.diagnostics import Withholding
from runback.core.settings import Settings


def table_of(tool: str) -> str:
    """Returns the name of a tool's table in runback.toml."""
    is_bare = re.fullmatch(r"[A-Za-z0-9_-]+", tool)
    return f"tools.{tool if is_bare else json.dumps(tool, ensure_ascii=False)}"


def of_unlabelled(tool: str, cause: str, settings: Settings) -> Withholding:
    """Returns the line that labels the tool as a read, and where in the file it has to go.

    TOML allows each table's header only once, and a dotted key only above all the tables.
    """
    table = table_of(tool)
    if tool in settings.tools:
        return Withholding(cause, "effect = false", f"under [{table}] in runback.toml")
    return Withholding(cause, f"{table}.effect = false", "at the top of runback.toml")
