"""Subprocesses that the user's own code starts, as `process` steps."""

from __future__ import annotations

import os
import subprocess

from runback.capture.links import start_linked
from runback.capture.processes import contained, handles, whole
from runback.capture.stdlib import environment_changes
from runback.runtime.base.patching import patch, when_imported


def install() -> None:
    contained.install()
    environment_changes.install()
    patch(subprocess, "run", whole.run)
    patch(subprocess, "call", whole.run_for_status)
    patch(os, "system", whole.run_for_status)
    for name in ("kill", "killpg", "getpgid"):
        if hasattr(os, name):
            patch(os, name, whole.call_with_pid)
    patch(subprocess.Popen, "__init__", start_linked)
    patch(subprocess.Popen, "__init__", handles.open_process)
    when_imported("asyncio", handles.hook_asyncio)
