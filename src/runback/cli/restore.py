from __future__ import annotations

import shlex

import click

from runback.cli import options
from runback.cli.hints import hint
from runback.cli.terminal import Terminal, text, word
from runback.core.log.rollbacks import Restoring
from runback.query import formatting

_SHOWN = 200


@click.command("restore")
@options.run_argument("run")
@click.argument("snapshot")
@click.option("--dry-run", is_flag=True, help="Show what would change, and change nothing.")
@options.json_option
@options.store_option
def command(run: str, snapshot: str, dry_run: bool, as_json: bool) -> int:
    """Restore a workspace's files from a snapshot, and undo no effect.

    The current files are saved first. Also use it to get back the files that a rollback replaced.

    \b
    Example:  runback restore last 3fa9c01b77de
    """
    journal = options.journal()
    found = journal.show(run)
    files = journal.restore(found, snapshot, dry_run=dry_run)
    if as_json:
        options.print_json(files.to_json())
    else:
        show(Terminal(), found.id, files, is_over=not dry_run)
    return 1 if files.skipped else 0


def show(terminal: Terminal, run: str, files: Restoring, *, is_over: bool) -> None:
    count = formatting.count(len(files.changes), "path")
    terminal.line(f"\n  In {files.root}, {count} {'restored' if is_over else 'to restore'}")
    # Changes that the run did not make come first, because they would surprise the reader.
    for change in sorted(files.changes, key=lambda c: not c["is_foreign"])[:_SHOWN]:
        since = text("  (changed outside the run)" if change["is_foreign"] else "", "yellow")
        padding = " " * (14 - len(change["change"]))
        terminal.line("  ", word(change["change"]), padding, repr(change["path"])[1:-1], since)
    if len(files.changes) > _SHOWN:
        terminal.line(text("  … and more: use --json", "dim"))
    for each in files.skipped:
        terminal.line("  ", text("not restored  ", "red"), f"{each['path']}: {each['reason']}")
    for path in files.kept:
        terminal.line("  ", text("kept          ", "dim"), f"{path}: not the run's work")
    recorded, current = files.commits
    if current and current != recorded:
        newer = f", newer than the run's {recorded[:12]}" if recorded else ""
        terminal.line(f"  Git is left as it is: HEAD is the commit {current[:12]}{newer}.")
    if is_over and files.changes:
        undo = f"runback restore {shlex.quote(run)} {files.saved}"
        terminal.line(hint(f"  What was replaced is saved. Get it back with: {undo}"))
