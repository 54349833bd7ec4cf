from __future__ import annotations

import click
from rich.text import Text

from runback.cli import options
from runback.cli.hints import with_store
from runback.cli.terminal import Terminal, join, text, word
from runback.core.records import Run
from runback.query import formatting
from runback.query.description import summarise

_PAGE = 50


@click.command("runs")
@options.pairs_option("--tag", "tags", "K=V", "Only runs with this tag. May be repeated.")
@click.option("--status", metavar="S", help="Only runs with this status, such as failed.")
@click.option(
    "--limit",
    type=click.IntRange(1, 10**9),
    metavar="N",
    help=f"At most this many. Default: {_PAGE}, or all with --json.",
)
@options.json_option
@options.store_option
def command(tags: dict[str, str], status: str | None, limit: int | None, as_json: bool) -> None:
    """List runs, newest first.

    \b
    Example:  runback runs --status failed --tag tier=gold
    """
    journal, status = options.journal(), status and status.lower()
    if as_json:
        found = journal.runs(tags=tags, status=status, limit=limit)
        return options.print_json([summarise(run) for run in found])
    limit = limit or _PAGE
    found = journal.runs(tags=tags, status=status, limit=limit + 1)
    notes = Terminal(stderr=True)
    if not found and (tags or status):
        return notes.line(f"No run in {journal.url} matches.")
    if not found:
        return notes.line(with_store(f"No runs in {journal.url} yet. Try: runback demo"))
    headings = "RUN", "STATUS", "STARTED", "TOOK", "STEPS", "AGENT"
    Terminal().table(headings, map(_row, found[:limit]))
    if len(found) > limit:
        notes.line(text(f"These are the newest {limit}. For more, raise --limit.", "dim"))
    return None


def _row(run: Run) -> list[Text | str]:
    notes = [f"fork of {run.parent}"] * bool(run.parent) + [f"{k}={v}" for k, v in run.tags.items()]
    took = run.ended and run.ended - run.started
    notes += filter(None, [formatting.kept(run)])
    return [
        text(run.id, "bold"),
        word(run.status),
        f"{run.started.astimezone():%Y-%m-%d %H:%M:%S}",
        formatting.duration(took.total_seconds()) if took else "",
        "" if run.step_count is None else str(run.step_count),
        join(run.name, "  ", text("  ".join(notes), "dim")),
    ]
