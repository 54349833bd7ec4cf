"""Records psycopg 3. `hooks.py` says how."""

from __future__ import annotations

from importlib import import_module
from typing import Any


def hook(psycopg: Any) -> None:
    """Leaves an older psycopg to the guard, which makes a gap of its use outside a step.

    It is not reported as a missing hook, because a tool or Runback's store can use it all the same.
    """
    if hasattr(psycopg.Cursor, "_set_results"):
        import_module(f"{__name__}.hooks").install()
