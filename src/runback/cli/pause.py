from __future__ import annotations

import shlex

import click

from runback.cli import options
from runback.cli.hints import hint
from runback.cli.terminal import Terminal


@click.command("pause")
@options.run_argument("run")
@options.store_option
def command(run: str) -> None:
    """Stop a run before its next step, so that you can resume it later.

    \b
    Example:  runback pause last
    """
    journal = options.journal()
    notes = Terminal(stderr=True)
    found = journal.show(run)
    journal.pause(found)
    notes.line(f"Run {found.id} will pause before its next step.")
    notes.line(hint(f"Continue with: runback resume {shlex.quote(found.id)}"))
