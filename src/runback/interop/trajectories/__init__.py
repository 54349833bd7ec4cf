"""Imports the formats that hold a conversation turn by turn. Each format has its own module."""

from __future__ import annotations

from typing import Any

from runback.interop.traces import Trace
from runback.interop.trajectories import atif, codex_exec, codex_rollout, message_lists, tau
from runback.interop.trajectories.validation import MalformedFile

__all__ = ["MalformedFile", "read_documents"]


def read_documents(documents: list[Any]) -> list[Trace] | None:
    """Returns the runs in the JSON documents of one file, or None if its format is unknown."""
    for read in (tau.read, atif.read, codex_rollout.read, codex_exec.read, message_lists.read):
        if traces := read(documents):
            return traces
    return None
