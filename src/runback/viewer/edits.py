"""The changes that a page may make in a fork or a cohort."""

from __future__ import annotations

from typing import Any

import msgspec

from runback.experiments.changing import as_shown

COHORT_CHANGES = ["instructions", "model", "result", "set", "resample", "refresh", "code"]


class ForkEdits(msgspec.Struct, frozen=True, omit_defaults=True):
    """It has no field for a tool, a policy or effects, so no request can supply one."""

    result: Any = msgspec.UNSET
    state: dict[str, Any] = {}
    model: str | None = None
    set: dict[str, Any] = {}
    instructions: str | None = None
    resample: bool = False
    refresh: str | None = None
    code: bool = False

    def as_keywords(self) -> dict[str, Any]:
        """Returns the change as `Journal.fork` and `Journal.cohort` take it."""
        changes: dict[str, Any] = msgspec.to_builtins(self)
        if "result" in changes:
            changes["result"] = as_shown(changes["result"])
        for name in changes.keys() & {"state", "set"}:
            changes[name] = {key: as_shown(value) for key, value in changes[name].items()}
        return changes
