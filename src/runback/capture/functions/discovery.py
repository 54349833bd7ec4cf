"""Finds the Python function that carries out a tool call."""

from __future__ import annotations

from runback.capture.functions.open_call import OpenCall


def expect(calls: list[OpenCall]) -> None:
    """The model has asked for these calls, and the agent is about to see them."""


def conclude(call: OpenCall, told: str | None) -> None:
    """The model is about to be told the call's result. `told` is None if the run ends first."""
