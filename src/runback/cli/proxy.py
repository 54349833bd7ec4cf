from __future__ import annotations

import os
import signal
import subprocess
import sys
import time

import click

from runback.cli import options
from runback.cli.terminal import Terminal, text
from runback.cli.verdicts import report
from runback.core.errors import Error
from runback.query import formatting, status
from runback.runtime.base.commands import find_program
from runback.runtime.base.labels import checked_tags
from runback.runtime.base.specs import RecordSpec, ReplaySpec, new_id

_SHIM = "runback proxy --mcp -- SERVER COMMAND..."


@click.command("proxy")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=0,
    metavar="N",
    help="Listen on this port instead of a free one.",
)
@options.new_run_id_option
@options.new_tags_option
@click.option(
    "--replay", "source", metavar="RUN", help="Replay this run offline instead of recording."
)
@click.option("--mcp", is_flag=True, help="Wrap the stdio MCP server whose command follows --.")
@click.option(
    "--via", metavar="URL", help="With --mcp, use the proxy at this URL instead of RUNBACK_PROXY."
)
@options.store_option
@options.command_argument
def command(
    port: int,
    run_id: str | None,
    tags: dict[str, str],
    source: str | None,
    mcp: bool,
    via: str | None,
    words: tuple[str, ...],
) -> int:
    """Record the model calls of programs that Runback does not start.

    It prints the base URLs to give those programs. Ctrl-C ends the run, or with --replay, prints
    the verdict.

    \b
    Examples:  runback proxy --port 8787
               runback proxy --port 8787 --replay last
               runback proxy --mcp --via http://127.0.0.1:8787 -- python server.py
    """
    if mcp:
        if port or run_id or tags or source or not words:
            raise Error("--mcp takes a server's command, and no option but --via.", f"Use: {_SHIM}")
        return _shim(via, words)
    if via or words:
        hint = f"To record a command: runback record -- COMMAND... For an MCP server: {_SHIM}"
        raise Error("Without --mcp, the proxy takes no command and no --via.", hint)
    if source is not None and (run_id or tags):
        raise Error("A replay writes no run, so it takes no --id or --tag.", "Leave them out.")
    return _serve(port, run_id, tags, source)


def _serve(port: int, run_id: str | None, tags: dict[str, str], source: str | None) -> int:
    from runback.proxy.standalone import run_proxy

    journal = options.journal()
    if source is not None:
        recording = status.recording_of(journal.show(source))
        replay = run_proxy(
            ReplaySpec(store=journal.url, source=recording.id), recording, port, _wait
        )
        assert replay
        return report(replay)
    spec = RecordSpec(store=journal.url, run=new_id(run_id), name="proxy", tags=checked_tags(tags))
    run_proxy(spec, None, port, _wait)
    steps = formatting.count(len(journal.show(spec.run).steps), "step")
    Terminal(stderr=True).line(text("Recorded run ", "dim"), text(spec.run, "bold"), f": {steps}")
    return 0


def _wait(variables: dict[str, str]) -> None:
    received = []
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        # An ignored SIGHUP stays ignored, for nohup. SIGINT does not, as `&` always ignores it.
        if number and (name != "SIGHUP" or signal.getsignal(number) is not signal.SIG_IGN):
            signal.signal(number, lambda number, _: received.append(number))
    click.echo("\n".join(f"{name}={url}" for name, url in variables.items()))
    note = (
        "Set these variables for the agent. Its own tools are not recorded, and run for real. "
        "Stop with Ctrl-C."
    )
    Terminal(stderr=True).line(text(note, "dim"))
    while not received:
        time.sleep(0.05)


def _shim(via: str | None, words: tuple[str, ...]) -> int:
    from runback.proxy import shim
    from runback.proxy.channel import Channel
    from runback.proxy.upstreams import PROXY_VARIABLE

    url = via or os.environ.get(PROXY_VARIABLE)
    port = shim.port_of(url) if url else None
    if port is not None and shim.is_listening(port):
        shim.Shim(port, words, Channel(sys.stdin.buffer, sys.stdout.buffer)).run()
        return 0
    why = f"none listens at {url}" if url else f"{PROXY_VARIABLE} is not set, nor --via given"
    Terminal(stderr=True).line(
        text("Runback: ", "yellow"),
        f"there is no proxy around this MCP server ({why}). It runs for real, unrecorded.",
    )
    find_program(words, os.getcwd())
    try:
        return subprocess.call(words)
    except OSError as problem:
        raise Error(f"{words[0]} could not be started: {problem}.") from None
