"""Chromium from the PATH, kept to loopback, and a viewer in a thread or in a process of its own."""

import shutil
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

from werkzeug.serving import WSGIRequestHandler, make_server

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--no-proxy-server"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


@contextmanager
def viewer(store):
    """Gives the address that it prints."""
    words = "ui", "--store", str(store), "--port", "0", "--no-browser"
    command = [sys.executable, "-m", "runback", *words]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.send_signal(signal.SIGTERM)


class _QuietHandler(WSGIRequestHandler):
    def log_request(self, *details):
        pass


@contextmanager
def serving(app):
    """Serves an app from a thread, which starts far sooner than a process. Gives its origin."""
    server = make_server("127.0.0.1", 0, app, threaded=True, request_handler=_QuietHandler)
    thread = threading.Thread(target=server.serve_forever, args=[0.02])
    thread.start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()
        thread.join()
