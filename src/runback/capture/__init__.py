"""Turns what an unmodified agent does into steps."""

from __future__ import annotations

from functools import partial
from importlib import import_module
from typing import Any

from runback.capture.adapters import ADAPTERS
from runback.capture.missing_hooks import report_missing_hook
from runback.runtime import hooks
from runback.runtime.memory import steps


def install() -> None:
    for part in (
        "chance",
        "races",
        "waits",
        "typed",
        "processes",
        "guard",
        "outside",
    ):
        import_module(f"{__name__}.{part}").install()
    steps.install()
    for library, adapter in ADAPTERS:
        hooks.when_imported(library, partial(_hook, adapter))


def _hook(adapter: str, library: Any) -> None:
    module, _, function = adapter.partition(":")
    try:
        getattr(import_module(f"{__name__}.{module}"), function or "hook")(library)
    except Exception as problem:
        report_missing_hook(library.__name__, problem)
