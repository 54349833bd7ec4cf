"""Agents that reach Runback through the proxy alone."""

import os
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace


def upstreams(server):
    """Every provider is the stand-in."""
    return {
        "OPENAI_BASE_URL": f"{server.url}/v1",
        "ANTHROPIC_BASE_URL": server.url,
        "GOOGLE_GEMINI_BASE_URL": server.url,
    }


def foreign(script):
    """A command that is not Python as far as Runback can tell, because of Python's -E."""
    return ["sh", "-c", shlex.join([sys.executable, "-E", str(script)])]


@contextmanager
def standing(*words, stop=signal.SIGINT):
    """`runback proxy`: its `urls`, and afterwards its `code` and `notes`."""
    command = [sys.executable, "-m", "runback", "proxy", *words]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            lines = [process.stdout.readline().strip() for _ in range(4)]
            assert all(lines), process.stderr.read()
            proxy = SimpleNamespace(urls=dict(line.split("=") for line in lines))
            yield proxy
        finally:
            if process.poll() is None:
                os.kill(process.pid, stop)
        proxy.notes, proxy.code = process.stderr.read(), process.wait()
