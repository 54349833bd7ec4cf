from __future__ import annotations

import os
import sys
import threading
import webbrowser

import click

from runback.cli import options
from runback.cli.terminal import Terminal, text
from runback.core.errors import Error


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
@click.option(
    "--url",
    metavar="URL",
    help="The address at which people reach the viewer through a proxy. It may have a path.",
)
@click.option(
    "--user-header",
    metavar="NAME",
    help="Take the user from this header of a sign-in proxy, and use no token.",
)
@click.option(
    "--groups-header", metavar="NAME", help="Take the user's groups from this header of the proxy."
)
@click.option(
    "--trusted-proxy",
    "proxies",
    multiple=True,
    metavar="ADDRESS",
    help="Accept requests only from this IP address or network. Can be repeated.",
)
@click.option(
    "--approver",
    "approvers",
    multiple=True,
    metavar="USER",
    help="Let this user, or group:NAME, decide and start work. Can be repeated.",
)
@click.option(
    "--reader",
    "readers",
    multiple=True,
    metavar="USER",
    help="Let only this user, or group:NAME, read besides the approvers. Can be repeated.",
)
@options.store_option
def command(
    port: int | None,
    host: str,
    no_browser: bool,
    url: str | None,
    user_header: str | None,
    groups_header: str | None,
    proxies: tuple[str, ...],
    approvers: tuple[str, ...],
    readers: tuple[str, ...],
) -> None:
    """Open the viewer in a browser, to read, fork and compare runs.

    The printed address contains a token. The viewer refuses any request without that token.
    Behind a sign-in proxy, --user-header and roles take the place of the token.

    \b
    Example:  runback ui
    """
    from runback.viewer import team
    from runback.viewer.access import is_loopback
    from runback.viewer.server import Viewer

    sign_in = team.sign_in(user_header, groups_header, proxies, approvers, readers)
    public_url = None if url is None else team.public_url(url)
    if sign_in and not public_url:
        raise Error(
            "Behind a proxy, the viewer has to know its address, to refuse other sites' forms.",
            "Give it as people type it, as in: --url https://tools.example.com/runback",
        )
    journal = options.journal()
    notes = Terminal(stderr=True)
    host = host.strip() or "127.0.0.1"
    # If the store cannot be read, fail now and not on the first page.
    journal.runs(limit=1)
    viewer = Viewer(journal, host, port, public_url, sign_in)
    click.echo(viewer.address)
    notes.line(f"Showing the runs in {journal.url}. Stop with Ctrl-C.")
    if public_url:
        notes.line(f"The proxy should send its requests to {viewer.own_origin}")
    if sign_in and not approvers:
        notes.line(text("Everyone can only read. Name who may decide with --approver.", "yellow"))
    if not (sign_in or is_loopback(host)):
        risk = "Other machines can reach the viewer, and nothing is encrypted, the token included."
        notes.line(text(risk, "yellow"))
    if not (no_browser or sign_in) and sys.stdout.isatty() and _has_a_screen():
        threading.Thread(target=webbrowser.open, args=[viewer.address], daemon=True).start()
    viewer.serve()


def _has_a_screen() -> bool:
    """Without a display, `webbrowser` would start a text browser in this terminal."""
    return sys.platform != "linux" or any(
        map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))
    )
