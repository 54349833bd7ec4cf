"""Tells whether a run passes a check: an expression, a judge, a command or a function."""

from __future__ import annotations

import threading
from collections.abc import Collection
from typing import Any

from runback.core.settings import CheckSpec
from runback.experiments.checks.judgement import Judgement, TimeLimit
from runback.experiments.checks.parsing import Check, label, parse, storable
from runback.experiments.checks.programs import run_program
from runback.query.cost import Spending
from runback.store import Store

__all__ = [
    "SECONDS",
    "Check",
    "CheckSpec",
    "Judgement",
    "estimate",
    "judge",
    "label",
    "parse",
    "require_check",
    "storable",
]

SECONDS = 60.0


def require_check(check: Any) -> None:
    parse(check)


def judge(
    check: Check,
    run: dict[str, Any],
    seconds: float = SECONDS,
    stop: threading.Event | None = None,
    contained: Collection[str] = (),
    *,
    store: Store | None = None,
) -> Judgement:
    """Runs the check on a run as `describe_run` gives it, for at most `seconds`."""
    parsed = parse(check)
    program = parsed.command or "exit 2" if isinstance(parsed, CheckSpec) else parsed
    return run_program(program, run, TimeLimit(seconds, stop), contained)


def estimate(check: Check | None, store: Store, run: str) -> Spending:
    """Estimates what it costs to judge this run, or one fork of it, once."""
    return Spending()
