from __future__ import annotations

import click

from runback.cli import options
from runback.cli.hints import print_next_step
from runback.cli.terminal import Terminal, text
from runback.maintenance.checking import Check
from runback.query import formatting


@click.command("check")
@click.option("--reindex", is_flag=True, help="First build the search index again from the runs.")
@options.json_option
@options.store_option
def command(reindex: bool, as_json: bool) -> int:
    """Check the store itself for damaged or missing data.

    It verifies every hash and reference, and changes no run. Exits with 1 if it finds damage.

    \b
    Example:  runback check
    """
    journal = options.journal()
    report = journal.check(reindex=reindex)
    if as_json:
        options.print_json(report.to_json())
    else:
        _show(Terminal(), report, journal.url)
    return 0 if report.ok else 1


def _show(terminal: Terminal, report: Check, store: str) -> None:
    runs = formatting.count(report.runs, "run")
    checked = f"Checked {runs} and {formatting.count(report.values, 'value')} in {store}: "
    if report.ok:
        terminal.line(checked, text("no damage", "green"))
        return
    terminal.line(checked, text("damaged", "red"), f", with {len(report.intact):,} intact.")
    print_next_step(terminal, "Restore a backup, or export the intact runs to a new store.")
    for damage in report.damage:
        terminal.line(text(f"Run {damage.run}" if damage.run else "The store", "bold red"))
        terminal.fields([("damaged", damage.what), ("usable", damage.usable)])
