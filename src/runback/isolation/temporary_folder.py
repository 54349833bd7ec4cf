"""A temporary folder that is removed even if this process is killed."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from runback.core.errors import Error

_SHELL = "/bin/sh"

# It waits for its standard input to close, which happens however this process ends. It opens up
# read-only folders, and it tries again, because a dying agent may still write there.
_SWEEPER = """
import contextlib, os, shutil, sys, time
sys.stdin.read()
for _ in range(20):
    for parent, folders, _ in os.walk(sys.argv[1]):
        for folder in (os.path.join(parent, name) for name in folders):
            if not os.path.islink(folder):
                with contextlib.suppress(OSError):
                    os.chmod(folder, 0o700)
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    if not os.path.exists(sys.argv[1]):
        break
    time.sleep(0.1)
"""


@contextmanager
def swept_folder() -> Iterator[Path]:
    folder = Path(os.path.realpath(tempfile.gettempdir()), f"runback-{os.urandom(8).hex()}")
    command = [sys.executable, "-I", "-S", "-c", _SWEEPER, str(folder)]
    if os.path.exists(_SHELL):
        # Python is slow to start and seldom needed, so a shell does the waiting.
        command = [_SHELL, "-c", 'read line; exec "$@"', "sweeper", *command]
    quiet, maker = subprocess.DEVNULL, os.getpid()
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    ) as sweeper:
        try:
            _make(folder)
            yield folder
        finally:
            # A child that the agent forked may leave through here too.
            if os.getpid() == maker:
                shutil.rmtree(folder, ignore_errors=True)
                if not folder.exists():
                    sweeper.kill()


def _make(folder: Path) -> None:
    try:
        folder.mkdir(0o700)
    except OSError as problem:
        raise Error(
            f"A temporary folder cannot be made in {folder.parent}: {problem.strerror}.",
            "Free some space, or set TMPDIR to another folder.",
        ) from None
