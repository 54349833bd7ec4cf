"""Names the files in the temporary folder through which the launcher and the agent's process talk.

`boot/sitecustomize.py` cannot import this module, and repeats the last four names.
"""

from __future__ import annotations

from pathlib import Path

import msgspec

BOOT_FOLDER = str(Path(__file__).with_name("boot"))
"""The folder that makes a Python attach Runback, if it is on PYTHONPATH."""

SPEC = "spec"
"""The `RunSpec`, from the launcher."""
SCOUT = "scout"
"""From the launcher, if it wants to know which modules the agent imports."""
REPORT = "report"
"""The `RunReport`, from the agent's process as it ends."""
FOUND = "found"
"""Exists once a server has loaded the function whose calls are to be recorded."""
NAMESPACE = "namespace"
"""Exists if the wrapper, and so the agent, is in an empty network namespace."""
WRAPPER = "wrapper.json"
"""The `Wrapper`, if the command is one. The launcher holds a lock on this file while it lives."""
BOOT = "boot.json"
"""What the agent's process needs in order to import Runback."""
STDOUT = "stdout"
"""What the agent has printed. It exists once Runback has attached."""
UNATTACHED = "unattached"
"""Says why Runback could not attach."""


class Wrapper(msgspec.Struct, frozen=True):
    """What a Python needs to know if a command such as `uv run` or a script has started it."""

    command: tuple[str, ...]
    directory: str
    launcher: int
    """The launcher's process id."""
    changes: dict[str, tuple[str | None, str]]
    """The variables that are set for the wrapper alone, with their old and their new values."""
    folders: list[str]
    """What the launcher has added to PYTHONPATH."""
    recorder: list[str]
    """The words that record a further program as a run of its own. A rerun has none."""
    is_server: bool
    """Whether every Python program attaches, to record the calls of one function."""
    has_proxy: bool
    """Whether the proxy records the command if no Python attaches."""
    real_temporary: str
    """The temporary folder that the agent would have without the fence."""
    terminal: str | None
    """The terminal to which the launcher copies the wrapper's output."""
