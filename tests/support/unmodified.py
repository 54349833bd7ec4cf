"""What the tests of unmodified agents share: their environment, and a way to kill them."""

import os
import signal
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest

PYTHON = os.environ.get("RUNBACK_TEST_AGENTS_PYTHON", "")
SCRIPTS = Path(PYTHON).parent
NEEDS_FRAMEWORKS = [
    pytest.mark.slow,
    pytest.mark.skipif(not PYTHON, reason="RUNBACK_TEST_AGENTS_PYTHON is not set"),
]


def rows(database, table):
    with closing(sqlite3.connect(database)) as connection:
        return connection.execute(f"SELECT * FROM {table}").fetchall()


def tool_results(prompt):
    return [message.text for message in prompt.messages if message.role == "tool"]


def tool_call(name, **arguments):
    return {"tool_calls": [{"name": name, "arguments": arguments}]}


def tool_steps(run):
    return [step for step in run["steps"] if step["kind"] == "tool"]


def kill_when(is_time, *words):
    """Starts a Runback command, and sends SIGKILL to it and its agent once `is_time()` is true."""
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "runback", *map(str, words)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            deadline = time.monotonic() + 120
            while not is_time() and process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.02)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        assert (is_time(), process.returncode) == (True, -signal.SIGKILL), output.read()


def kill_at_model_call(server, is_the_call, *words):
    """Kills a Runback command while its agent waits for the model to answer a certain request."""
    answer = server.answer
    arrived, killed = threading.Event(), threading.Event()

    def answer_too_late(request):
        if is_the_call(request):
            arrived.set()
            killed.wait()
        return answer(request)

    server.answer = answer_too_late
    try:
        kill_when(arrived.is_set, *words)
    finally:
        server.answer = answer
        killed.set()
