"""What the reports of commands have in common."""

from __future__ import annotations

from typing import Any

import msgspec


class Reportable(msgspec.Struct, frozen=True):
    def to_json(self) -> dict[str, Any]:
        """Returns the report as plain data, with the keys that the command line prints as JSON."""
        return dict(msgspec.to_builtins(self))
