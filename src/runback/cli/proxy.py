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
from runback.query import formatting
from runback.runtime.base.commands import find_program
from runback.runtime.base.specs import Job, checked_tags, new_id

_SHIM = "runback proxy --mcp -- SERVER COMMAND..."


@click.command("proxy")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="Default: a free one."
)
@click.option("--id", "run_id", metavar="ID", help="The run's id. Default: a random one.")
@options.pairs_option("--tag", "tags", "K=V", "A tag to find the run by. May be repeated.")
@click.option("--replay", "source", metavar="RUN", help="Answer from this recording, offline.")
@click.option("--mcp", is_flag=True, help="Be a shim around the stdio MCP server after --.")
@click.option("--via", metavar="URL", help="With --mcp: the proxy. Default: RUNBACK_PROXY.")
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

    Prints the base URLs to give them. Ctrl-C closes the run, or with --replay gives the verdict.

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
        raise Error("A standing proxy takes no command and no --via.", hint)
    if source is not None and (run_id or tags):
        raise Error("A replay writes no run, so it takes no --id or --tag.", "Leave them out.")
    return _stand(port, run_id, tags, source)


def _stand(port: int, run_id: str | None, tags: dict[str, str], source: str | None) -> int:
    from runback.proxy.standing import stand

    journal = options.journal()
    if source is not None:
        recording = journal.show(source)._recording
        replay = stand(Job(store=journal.url, source=recording.id), recording, port, _wait)
        assert replay
        return report(replay)
    job = Job(store=journal.url, run=new_id(run_id), name="proxy", tags=checked_tags(tags))
    stand(job, None, port, _wait)
    steps = formatting.count(len(journal.show(job.run).steps), "step")
    Terminal(stderr=True).line(text("Recorded run ", "dim"), text(job.run, "bold"), f": {steps}")
    return 0


def _wait(variables: dict[str, str]) -> None:
    received = []
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        # Under nohup a hang-up is meant to be ignored. A shell's `&` ignores Ctrl-C unasked.
        if number and (name != "SIGHUP" or signal.getsignal(number) is not signal.SIG_IGN):
            signal.signal(number, lambda number, _: received.append(number))
    click.echo("\n".join(f"{name}={url}" for name, url in variables.items()))
    note = "Give the agent these. Its own tools are out of reach, and run for real. Ctrl-C ends."
    Terminal(stderr=True).line(text(note, "dim"))
    while not received:
        time.sleep(0.05)


def _shim(via: str | None, words: tuple[str, ...]) -> int:
    from runback.proxy import shim
    from runback.proxy.channel import Channel
    from runback.proxy.upstreams import PROXY_VARIABLE

    url = via or os.environ.get(PROXY_VARIABLE)
    if url and shim.is_listening(port := shim.port_of(url)):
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
