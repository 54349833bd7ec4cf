from __future__ import annotations

import click

from runback.cli import options
from runback.cli.terminal import Terminal
from runback.query.description import summarise


@click.command("pin")
@options.run_argument("run")
@click.option("--off", is_flag=True, help="Remove the pin.")
@options.json_option
@options.store_option
def command(run: str, off: bool, as_json: bool) -> None:
    """Protect a run from being pruned or erased.

    \b
    Example:  runback pin last
    """
    journal = options.journal()
    found = journal.unpin(run) if off else journal.pin(run)
    if as_json:
        options.print_json(summarise(found))
        return
    state = "not pinned" if off else "pinned"
    gone = "" if found.kept == "content" else " Its content is gone already."
    Terminal().line(f"Run {found.id} is {state}.{gone}")
