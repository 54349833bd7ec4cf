"""What a benchmark module needs in order to add rows to the table of targets.

Such a module has a function `targets(options)`, which prints its own tables of figures and yields
a `Target` for each row. `__main__.py` lists the modules.
"""

from __future__ import annotations

import json
import subprocess
import sys
from typing import Any, NamedTuple


class Options(NamedTuple):
    load: str = ""
    """The file of the workload. If it is empty, the workload is generated."""
    repeat: int = 3
    """How many samples each median is taken from."""
    all: bool = False
    """Whether to add the slow measurements that no target needs."""


class Target(NamedTuple):
    """A measured ratio, and either its lower or its upper bound."""

    what: str
    measured: float
    at_least: float | None = None
    at_most: float | None = None

    @property
    def row(self) -> tuple[str, str, str, str]:
        if self.at_least is not None:
            wanted, is_met = f"at least {self.at_least:g}", self.measured >= self.at_least
        else:
            assert self.at_most is not None
            wanted, is_met = f"at most {self.at_most:g}", self.measured <= self.at_most
        return self.what, f"{self.measured:.3g}", wanted, "met" if is_met else "**missed**"


def apart(*arguments: object) -> Any:
    """Runs Python with these arguments in a new process, and returns the JSON that it prints."""
    return json.loads(subprocess.check_output([sys.executable, *map(str, arguments)]))
