"""Subprocesses that the user's own code starts, as `process` steps."""

from __future__ import annotations

import os
import subprocess
from functools import partial

from runback.capture.links import start_linked
from runback.capture.processes import contained, handles, whole
from runback.capture.stdlib import environment_changes
from runback.runtime.base.patching import patch, when_imported


def install() -> None:
    contained.install()
    environment_changes.install()
    patch(subprocess, "run", whole.run)
    patch(subprocess, "call", whole.status_of)
    patch(os, "system", whole.status_of)
    for name in filter(partial(hasattr, os), ("kill", "killpg", "getpgid")):
        patch(os, name, whole.about_other)
    patch(subprocess.Popen, "__init__", start_linked)
    patch(subprocess.Popen, "__init__", handles.open_process)
    when_imported("asyncio", handles.hook_asyncio)
