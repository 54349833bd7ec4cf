from __future__ import annotations

import click

from runback.cli import options
from runback.cli.terminal import Terminal


@click.command("note")
@options.run_argument("run")
@click.option("--wrong", required=True, metavar="TEXT", help="Say what was wrong.")
@click.option("--found", required=True, metavar="TEXT", help="Say how the mistake was found.")
@click.option("--change", required=True, metavar="TEXT", help="Say what should change.")
@click.option("--by", required=True, metavar="NAME", help="Record this person as the author.")
@options.json_option
@options.store_option
def command(run: str, as_json: bool, **fields: str) -> None:
    """Add a note about a mistake to a run.

    \b
    Example:  runback note last --by on-call --wrong 'Refunded twice' \\
                  --found 'Daily reconciliation' --change 'Send an idempotency key'
    """
    journal = options.journal()
    found = journal.show(run)
    note = journal.note(found, **fields)
    if as_json:
        options.print_json({"run": found.id, **note.to_json()})
    Terminal(stderr=True).line(f"The note is appended to run {found.id}.")
