from __future__ import annotations

from typing import Any

import click

from runback.cli import options
from runback.cli.hints import with_store
from runback.cli.styled import Text
from runback.cli.terminal import Terminal, join, text, word
from runback.journal import store_of
from runback.query import formatting, indexing, threads
from runback.query.listing import ListedRun
from runback.query.overview import took

_INDEXED_QUICKLY = 500


@click.command("runs")
@options.listing_filter_options
@options.json_option
@options.store_option
def command(conditions: dict[str, Any], as_json: bool) -> None:
    """List or search runs, newest first.

    It shows each run's first request and outcome, and the step at which a search matched.

    \b
    Examples:  runback runs --failed --tag tier=gold
               runback runs --search '"gift card" refund' --calling cancel_order
    """
    journal = options.journal()
    notes = Terminal(stderr=True)
    lists_all = as_json and not conditions
    if lists_all or conditions.keys() & {"search", "calling", "model"}:
        backlog = indexing.backlog(store_of(journal))
        if backlog > _INDEXED_QUICKLY:
            notes.line(text(f"Indexing up to {backlog:,} runs first. This takes a while.", "dim"))
    if as_json:
        options.print_json([listed.to_json() for listed in journal.listing(**conditions)])
        return
    limit = conditions.pop("limit", options.RUNS_LISTED)
    found = journal.listing(**conditions, limit=limit + 1)
    shown = found[:limit]
    if found:
        terminal = Terminal()
        headings = "RUN", "STATUS", "STARTED", "TOOK", "STEPS", "AGENT"
        below = [_lines_below(listed, terminal.width) for listed in shown]
        terminal.table(headings, map(_row, shown), below)
    elif conditions:
        notes.line(f"No run in {journal.url} matches.")
    else:
        notes.line(with_store(f"No runs in {journal.url} yet. Try: runback demo"))
    if len(found) > limit:
        notes.line(text(f"These are the newest {limit}. For more, raise --limit.", "dim"))


def _lines_below(listed: ListedRun, width: int) -> list[Text]:
    lines = []
    about = text(listed.request or "", "dim")
    if listed.outcome:
        # A long request must leave room for the outcome.
        about = about.shortened(max(width // 2, width - len(listed.outcome) - 5))
        about += text(f" → {listed.outcome}" if about else f"→ {listed.outcome}", "dim")
    if about:
        lines.append(about)
    if hit := listed.hit:
        place = f"step {hit.step}" if hit.step else "the run"
        lines.append(join(text(f"{place}, {hit.part}: ", "cyan"), hit.snippet))
    return lines


def _row(listed: ListedRun) -> list[Text | str]:
    run = listed.run
    shown = formatting.listed_scores(listed.scores)
    marks = [text(f"{score}  ", "red" if fails else "") for score, fails in shown.items()]
    tags = (f"{name}={value}" for name, value in run.tags.items())
    notes = [tag for tag in tags if tag not in shown]
    if run.parent:
        notes.insert(0, f"fork of {run.parent}")
    if kept := formatting.kept(run):
        notes.append(kept)
    if questions := threads.questions_of(run):
        notes.insert(0, f"interrupted for a person: {', '.join(questions)}")
    return [
        text(run.id, "bold"),
        word(run.status),
        f"{run.started.astimezone():%Y-%m-%d %H:%M:%S}",
        took(run) or "",
        "" if run.step_count is None else str(run.step_count),
        join(run.name, "  ", *marks, text("  ".join(notes), "dim")),
    ]
