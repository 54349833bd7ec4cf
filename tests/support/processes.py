"""Looks at processes through /proc."""

import time
from pathlib import Path


def children(parent="self"):
    files = Path(f"/proc/{parent}/task").glob("*/children")
    return {int(pid) for file in files for pid in file.read_text().split()}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
