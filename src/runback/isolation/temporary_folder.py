"""Temporary folders that are removed even if this process is killed.

Each folder has a *sweeper*: a small process that waits for its standard input to close, which
happens however this process ends, and then removes the folder.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from runback.core.errors import Error

_SHELL = "/bin/sh"

# This makes read-only folders writable, and it retries because a dying agent may still write there.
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
    quiet = subprocess.DEVNULL
    creator = os.getpid()
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    ) as sweeper:
        try:
            _make(folder)
            yield folder
        finally:
            # A child that the agent forked may leave through here too.
            if os.getpid() == creator:
                remove_tree(str(folder))
                if not folder.exists():
                    sweeper.kill()


def remove_tree(path: str) -> None:
    """Removes a file or as much of a folder as it can, read-only or not. It follows no link."""
    with suppress(OSError, RecursionError):
        if os.path.islink(path) or not os.path.isdir(path):
            os.unlink(path)
            return
        shutil.rmtree(path, ignore_errors=True)
        if os.path.exists(path):
            _make_writable(path)
            shutil.rmtree(path, ignore_errors=True)


def _make_writable(folder: str) -> None:
    with suppress(OSError):
        os.chmod(folder, 0o700)
        with os.scandir(folder) as entries:
            subfolders = [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
        for subfolder in subfolders:
            _make_writable(subfolder)


def _make(folder: Path) -> None:
    try:
        folder.mkdir(0o700)
    except OSError as problem:
        raise Error(
            f"A temporary folder cannot be made in {folder.parent}: {problem.strerror}.",
            "Free some space, or set TMPDIR to another folder.",
        ) from None
