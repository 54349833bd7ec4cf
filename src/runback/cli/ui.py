from __future__ import annotations

import os
import sys
import threading
import webbrowser

import click

from runback.cli import options
from runback.cli.terminal import Terminal, text


@click.command("ui")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="N",
    help="Listen on this port. The default is 7862, or a free one if that is taken.",
)
@click.option(
    "--host", default="127.0.0.1", metavar="H", help="Listen on this address instead of 127.0.0.1."
)
@click.option("--no-browser", is_flag=True, help="Print the address without opening a browser.")
@options.store_option
def command(port: int | None, host: str, no_browser: bool) -> None:
    """Open the viewer in a browser, to read, fork and compare runs.

    The printed address contains a token. The viewer refuses any request without that token.

    \b
    Example:  runback ui
    """
    from runback.viewer.access import is_loopback
    from runback.viewer.server import Viewer

    journal = options.journal()
    notes = Terminal(stderr=True)
    host = host.strip() or "127.0.0.1"
    # If the store cannot be read, fail now and not on the first page.
    journal.runs(limit=1)
    viewer = Viewer(journal, host, port)
    click.echo(viewer.address)
    notes.line(f"Showing the runs in {journal.url}. Stop with Ctrl-C.")
    if not is_loopback(host):
        risk = "Other machines can reach the viewer, and nothing is encrypted, the token included."
        notes.line(text(risk, "yellow"))
    if not no_browser and sys.stdout.isatty() and _has_a_screen():
        threading.Thread(target=webbrowser.open, args=[viewer.address], daemon=True).start()
    viewer.serve()


def _has_a_screen() -> bool:
    """Without a display, `webbrowser` would start a text browser in this terminal."""
    return sys.platform != "linux" or any(
        map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))
    )
