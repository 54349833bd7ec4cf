"""Imports the formats that hold a conversation turn by turn. Each format has its own module."""

from __future__ import annotations

from typing import Any

from runback.interop.traces import Trace
from runback.interop.trajectories import (
    atif,
    claude_code,
    codex_exec,
    codex_rollout,
    message_lists,
    tau,
)
from runback.interop.trajectories.validation import MalformedFile

__all__ = ["MalformedFile", "read_documents"]


def read_documents(documents: list[Any]) -> list[Trace] | None:
    """Returns the runs in the JSON documents of one file, or None if its format is unknown."""
    for module in (tau, atif, codex_rollout, codex_exec, message_lists, claude_code):
        traces: list[Trace] | None = module.read(documents)
        if traces:
            return traces
    return None
