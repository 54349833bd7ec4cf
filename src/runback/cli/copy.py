from __future__ import annotations

import click

from runback.cli import options
from runback.cli.terminal import Terminal
from runback.query import formatting


@click.command("copy")
@options.run_argument("runs", nargs=-1, metavar="RUN...")
@options.also_tagged_option
@click.option("--to", required=True, metavar="DIR|URL", help="Copy the runs to this store.")
@click.option(
    "--stay",
    is_flag=True,
    help="Keep this store as the one where the runs can be resumed or rolled back.",
)
@options.json_option
@options.store_option
def command(
    runs: tuple[str, ...], tags: dict[str, str], to: str, stay: bool, as_json: bool
) -> None:
    """Copy runs to another store, with their files.

    A run can be resumed or rolled back in only one store, which becomes the other store. In both,
    it can be shown, replayed and forked.

    \b
    Examples:  runback copy last --to postgresql://runback@db/agents
               runback copy ticket-4821 --to .runback --stay
    """
    journal = options.journal()
    chosen = options.named_and_selected(runs, {"tags": tags})
    report = journal.copy(chosen, to, stay=stay)
    if as_json:
        options.print_json(report.to_json())
        return
    terminal = Terminal()
    terminal.line(f"Copied {formatting.count(len(report.runs), 'run')} to {report.to}.")
    for each in report.runs:
        where = {report.to: "there", journal.url: "here"}.get(each.home, f"in {each.home}")
        terminal.line(f"  {each.run} can be resumed {where}")
