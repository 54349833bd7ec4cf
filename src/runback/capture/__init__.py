"""Turns what an unmodified agent does into steps."""

from __future__ import annotations

from functools import partial
from importlib import import_module
from typing import Any

from runback.capture.adapters import ADAPTERS
from runback.capture.missing_hooks import report_missing_hook
from runback.runtime.base import patching
from runback.runtime.extensions.memory import steps


def install() -> None:
    for part in (
        "stdlib.time_and_random",
        "stdlib.races",
        "stdlib.retry_sleep",
        "stdlib.stdin",
        "processes",
        "guard",
        "outside",
    ):
        import_module(f"{__name__}.{part}").install()
    steps.install()
    for library, adapter in ADAPTERS:
        patching.when_imported(library, partial(_hook, adapter))


def _hook(adapter: str, library: Any) -> None:
    module, _, function = adapter.partition(":")
    try:
        getattr(import_module(f"{__name__}.{module}"), function or "hook")(library)
    except Exception as problem:
        report_missing_hook(library.__name__, problem)
