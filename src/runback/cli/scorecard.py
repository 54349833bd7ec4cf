from __future__ import annotations

from typing import Any

import click

from runback.cli import options
from runback.cli.hints import print_next_step
from runback.cli.styled import Text
from runback.cli.terminal import Terminal, join, text
from runback.query import formatting
from runback.reports import next_steps
from runback.reports.score_summary import SOURCES, ScoreSummary, values_in_words
from runback.reports.scorecard import Scorecard


@click.command("scorecard")
@options.filter_options
@options.json_option
@options.store_option
def command(as_json: bool, conditions: dict[str, Any]) -> None:
    """Sum up failures, cost and human effort over many runs.

    A figure that could not be measured is left out. With --json it is null, and `basis` says why.

    \b
    Example:  runback scorecard --agent support --since 7d
    """
    card = options.journal().scorecard(**conditions)
    if as_json:
        options.print_json(card.to_json())
        return
    terminal = Terminal()
    terminal.line(text(f"Scorecard of {formatting.count(card.runs, 'run')}", "bold"))
    print_next_step(terminal, next_steps.after_scorecard(card))
    _show_figures(terminal, card)
    if card.scores:
        terminal.line("\n", text("Scores", "bold"))
        terminal.fields((summary.name, _describe(summary)) for summary in card.scores)
    terminal.line("\n", text("Total effort", "bold"))
    effort = card.total_effort
    terminal.fields(
        [
            ("steps", _number(effort.steps)),
            ("model calls", _number(effort.model_calls)),
            ("tokens", _number(effort.tokens)),
            ("cost", None if effort.cost is None else f"{effort.cost:,.4f}"),
            ("running time", _duration(effort.seconds)),
            ("human decisions", _number(effort.decisions)),
        ]
    )
    if card.unreadable:
        terminal.line("\n", text("Damaged, and left out: ", "red"), ", ".join(card.unreadable))


def _show_figures(terminal: Terminal, card: Scorecard) -> None:
    figures = {
        "failed": _share(card.failed / card.runs) if card.failed else None,
        "accepted_quality": _share(card.accepted_quality),
        "traceability": _share(card.traceability),
        "failure_handling": _share(card.failure_handling),
        "manual_intervention_rate": _share(card.manual_intervention_rate),
        "preventable_retries": _number(card.preventable_retries),
        "recovery_time": _duration(card.recovery_time),
        "waiting_time": _duration(card.waiting_time),
        "deciding_time": _duration(card.deciding_time),
        "correcting_time": _duration(card.correcting_time),
    }
    measured = {name: value for name, value in figures.items() if value is not None}
    if not measured:
        return
    width = max(map(len, measured.values())) + 2
    terminal.line()
    terminal.fields(
        (name.replace("_", " "), text(value.ljust(width)) + text(card.basis[name], "dim"))
        for name, value in measured.items()
    )


def _describe(summary: ScoreSummary) -> Text:
    basis = f"{formatting.count(summary.runs, 'run')}, {summary.failing:,} failing"
    return join(values_in_words(summary), "  ", text(f"{basis}; {SOURCES[summary.source]}", "dim"))


def _share(value: float | None) -> str | None:
    return None if value is None else f"{value:.1%}"


def _number(value: int | None) -> str | None:
    return None if value is None else f"{value:,}"


def _duration(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return formatting.duration(seconds) if seconds < 7200 else f"{seconds / 3600:,.1f} h"
