from __future__ import annotations

from typing import Any

import click
from rich.text import Text

from runback.cli import options
from runback.cli.hints import with_store
from runback.cli.terminal import Terminal, join, text, word
from runback.core.records import Run
from runback.core.scores import Score
from runback.journal import store_of
from runback.query import formatting, threads
from runback.query.description import describe_scores, summarise
from runback.query.overview import took
from runback.query.scores import scores_by_run


@click.command("runs")
@options.listing_filter_options
@options.json_option
@options.store_option
def command(conditions: dict[str, Any], as_json: bool) -> None:
    """List runs, newest first.

    \b
    Example:  runback runs --status failed --tag tier=gold
    """
    journal = options.journal()
    limit = conditions.pop("limit", None)
    if as_json:
        found = journal.runs(**conditions, limit=limit)
        scored = scores_by_run(store_of(journal), [run.id for run in found])
        options.print_json([summarise(run) | describe_scores(run, scored[run.id]) for run in found])
        return
    limit = limit or options.RUNS_LISTED
    found = journal.runs(**conditions, limit=limit + 1)
    notes = Terminal(stderr=True)
    if found:
        headings = "RUN", "STATUS", "STARTED", "TOOK", "STEPS", "AGENT"
        scored = scores_by_run(store_of(journal), [run.id for run in found])
        Terminal().table(headings, (_row(run, scored[run.id]) for run in found[:limit]))
    elif conditions:
        notes.line(f"No run in {journal.url} matches.")
    else:
        notes.line(with_store(f"No runs in {journal.url} yet. Try: runback demo"))
    if len(found) > limit:
        notes.line(text(f"These are the newest {limit}. For more, raise --limit.", "dim"))


def _row(run: Run, scores: list[Score]) -> list[Text | str]:
    shown = formatting.listed_scores(scores)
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
