from __future__ import annotations

import click

from runback.cli import options
from runback.cli.terminal import Terminal
from runback.query import formatting


@click.command("copy")
@options.run_argument("runs", nargs=-1, metavar="RUN...")
@options.pairs_option("--tag", "tags", "K=V", "Also the runs with this tag. May be repeated.")
@click.option("--to", required=True, metavar="DIR|URL", help="The other store.")
@click.option("--stay", is_flag=True, help="Keep the runs going on here, and not there.")
@options.json_option
@options.store_option
def command(
    runs: tuple[str, ...], tags: dict[str, str], to: str, stay: bool, as_json: bool
) -> None:
    """Copy runs to another store, with their files. They go on there.

    In the other place a run can still be shown, replayed and forked, but not resumed or rolled
    back.

    \b
    Examples:  runback copy last --to postgresql://runback@db/agents
               runback copy ticket-4821 --to .runback --stay
    """
    journal = options.journal()
    chosen = [*runs, *(run.id for run in (journal.runs(tags=tags) if tags else ()))]
    report = journal.copy(chosen, to, stay=stay)
    if as_json:
        return options.print_json(report.to_json())
    terminal = Terminal()
    terminal.line(f"Copied {formatting.count(len(report.runs), 'run')} to {report.to}.")
    for each in report.runs:
        where = {report.to: "there", journal.url: "here"}.get(each.home, f"in {each.home}")
        terminal.line(f"  {each.run} goes on {where}")
    return None
