from __future__ import annotations

import click

from runback.cli import options
from runback.core.errors import Error
from runback.experiments.changing import change_of

_SECONDS = 300


@click.command("mcp")
@click.option(
    "--model",
    "models",
    metavar="NAME@URL",
    multiple=True,
    help="Let forks use this model at this address, by its name. May be repeated.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(0, 1e6, min_open=True),
    default=_SECONDS,
    metavar="SECONDS",
    help=f"Stop a replay or a fork that takes longer than this. The default is {_SECONDS}.",
)
@options.store_option
def command(models: tuple[str, ...], timeout: float) -> None:
    """Let a coding agent search, triage, replay and fork runs, over MCP.

    The coding agent starts this command, and speaks to it over standard input and output. It
    cannot approve, resume, roll back or allow effects.

    \b
    Example:  runback mcp --store .runback
    """
    try:
        from runback.mcp_server.server import serve
    except ImportError as problem:
        raise Error(
            f"This command needs the mcp package, version 2.4 or later ({problem}).",
            "Install it with: pip install 'runback[mcp]'",
        ) from None
    for model in models:
        change_of(model=model)
    serve(options.journal(), models, timeout)
