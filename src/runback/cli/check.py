from __future__ import annotations

import click

from runback.cli import options
from runback.cli.terminal import Terminal, text
from runback.query import formatting


@click.command("check")
@options.json_option
@options.store_option
def command(as_json: bool) -> int:
    """Verify every chain, hash and reference in the store. Exits 1 on damage.

    \b
    Example:  runback check
    """
    journal, terminal = options.journal(), Terminal()
    report = journal.check()
    if as_json:
        options.print_json(report.to_json())
        return int(not report.ok)
    for damage in report.damage:
        terminal.line(text(f"Run {damage.run}" if damage.run else "The store", "bold red"))
        terminal.fields([("damaged", damage.what), ("usable", damage.usable)])
    values, runs = formatting.count(report.values, "value"), formatting.count(report.runs, "run")
    checked = f"Checked {runs} and {values} in {journal.url}: "
    if report.ok:
        terminal.line(checked, text("no damage", "green"))
    else:
        terminal.line(checked, text("damaged", "red"), f", with {len(report.intact):,} intact.")
        terminal.line(text("Restore a backup, or export the intact runs to a new store.", "dim"))
    return int(not report.ok)
