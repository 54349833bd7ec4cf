from __future__ import annotations

import shlex
from typing import TYPE_CHECKING

import click
from rich.filesize import decimal

from runback.cli import options
from runback.cli.hints import with_flags, with_store
from runback.cli.terminal import Terminal, text
from runback.core.errors import Error
from runback.query import formatting

if TYPE_CHECKING:
    from runback.maintenance.pruning import Prune

_SHOWN = 50
_LEFT = {
    "hashes": "content removed; hashes and metadata kept",
    "metadata": "content and hashes removed; metadata kept",
    "erased": "erased",
    "nothing": "damaged, so deleted whole",
}


@click.command("prune")
@click.option("--content", metavar="SPAN", help="Keep content for this long, such as 30d.")
@click.option("--hashes", metavar="SPAN", help="Keep hashes for this long, such as 1y.")
@click.option("--erase", metavar="RUN", multiple=True, help="Erase this run now. May be repeated.")
@options.pairs_option("--erase-tag", "tags", "K=V", "Erase every run with this tag now.")
@click.option("--forks", is_flag=True, help="Erase the forks of those runs too.")
@click.option("--dry-run", is_flag=True, help="Show what would be removed, and change nothing.")
@options.json_option
@options.store_option
def command(
    content: str | None,
    hashes: str | None,
    erase: tuple[str, ...],
    tags: dict[str, str],
    forks: bool,
    dry_run: bool,
    as_json: bool,
) -> int:
    """Remove old content from the store, or erase runs now.

    This cannot be undone. The periods come from [retention] in runback.toml, unless you give them.

    \b
    Examples:  runback prune --content 30d --dry-run
               runback prune --erase-tag customer=4821
    """
    journal = options.journal()
    is_erasure = erase or tags or forks
    if is_erasure and (content or hashes):
        raise Error("An erasure takes no periods.", "Run the two as separate commands.")
    if is_erasure:
        report = journal.erase(erase, tags=tags, forks=forks, dry_run=dry_run)
    else:
        report = journal.prune(content=content, hashes=hashes, dry_run=dry_run)
    if as_json:
        options.print_json(report.to_json())
    else:
        _show(Terminal(), report)
    return 1 if report.unfinished else 0


def _show(terminal: Terminal, report: Prune) -> None:
    rows = [(each.run, text(_LEFT[each.kept])) for each in report.pruned]
    rows += [
        (each.run, text(f"spared: {with_flags(each.reason)}", "yellow")) for each in report.spared
    ]
    if rows:
        terminal.table(("RUN", "WHAT"), rows[:_SHOWN])
    if len(rows) > _SHOWN:
        terminal.line(text(f"And {len(rows) - _SHOWN:,} more. For all of them: --json", "dim"))
    runs = formatting.count(len(report.pruned), "run")
    if report.dry_run:
        terminal.line(f"A dry run: {runs} would be pruned. Nothing was changed.")
    else:
        terminal.line(f"Pruned {runs}, and freed {decimal(report.freed_bytes or 0)}.")
    if not rows:
        terminal.line(text("Periods are set by [retention] in runback.toml, or --content.", "dim"))
    for each in report.pruned:
        if each.kept == "erased" and each.shared_with:
            forks = formatting.count(len(each.shared_with), "fork")
            again = with_store(f"runback prune --erase {shlex.quote(each.run)} --forks")
            terminal.line(
                text(f"What {each.run} shares is still in {forks}. Use: {again}", "yellow")
            )
    # Erased runs have no tags, so the same command would not find them again.
    erased = [each.run for each in report.pruned if each.kept == "erased"]
    again = "run this again."
    if erased and not (report.spared or report.dry_run):
        again = with_store(f"finish it with: runback prune --erase {shlex.quote(erased[0])}")
    for reason in report.unfinished:
        terminal.line(text(f"{with_flags(reason)} Once that has changed, {again}", "red"))
