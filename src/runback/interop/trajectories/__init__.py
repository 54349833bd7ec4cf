"""Formats that hold a conversation turn by turn, one file for each."""

from __future__ import annotations

from typing import Any

from runback.interop.traces import Trace
from runback.interop.trajectories import atif, codex_exec, codex_rollout, messages, tau
from runback.interop.trajectories.shapes import Malformed

__all__ = ["Malformed", "read_documents"]


def read_documents(documents: list[Any]) -> list[Trace] | None:
    """The runs in the JSON documents of one file. None if it is in none of these formats."""
    readers = (tau, atif, codex_rollout, codex_exec, messages)
    return next(filter(None, (reader.read(documents) for reader in readers)), None)
