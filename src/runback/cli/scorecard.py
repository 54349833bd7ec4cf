from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from runback.cli import options
from runback.cli.terminal import Terminal, text
from runback.query import formatting

_SHARE, _NUMBER = "{:.1%}".format, "{:,}".format


@click.command("scorecard")
@options.filter_options
@options.json_option
@options.store_option
def command(as_json: bool, **selection: Any) -> None:
    """Measure many runs: quality, traceability, failures and effort. NA is what was not measured.

    \b
    Example:  runback scorecard --agent support --since 7d
    """
    card = options.journal().scorecard(**selection)
    if as_json:
        return options.print_json(card.to_json())

    def row(name: str, form: Callable[[Any], str], label: str = "") -> tuple[str, str, str]:
        return label or name.replace("_", " "), _shown(getattr(card, name), form), card.basis[name]

    effort, terminal = card.total_effort, Terminal()
    rows = [
        row("accepted_quality", _SHARE),
        row("traceability", _SHARE),
        row("failure_handling", _SHARE),
        row("manual_intervention_rate", _SHARE),
        row("preventable_retries", _NUMBER),
        row("recovery_time", _duration),
        row("waiting_time", _duration, "waiting for people"),
    ]
    terminal.line(text(f"Scorecard of {formatting.count(card.runs, 'run')}", "bold"))
    width = max(len(value) for _, value, _ in rows)
    terminal.fields(
        (label, text(value.ljust(width + 2)) + text(basis, "dim")) for label, value, basis in rows
    )
    terminal.line("\n", text("Total effort", "bold"))
    terminal.fields(
        [
            ("steps", _shown(effort.steps, _NUMBER)),
            ("model calls", _shown(effort.model_calls, _NUMBER)),
            ("tokens", _shown(effort.tokens, _NUMBER)),
            ("cost", _shown(effort.cost, "{:,.4f}".format)),
            ("running time", _shown(effort.seconds, _duration)),
            ("human decisions", _shown(effort.decisions, _NUMBER)),
        ]
    )
    if card.unreadable:
        terminal.line("\n", text("Damaged, and left out: ", "red"), ", ".join(card.unreadable))
    return None


def _shown(value: float | None, form: Callable[[Any], str]) -> str:
    return "NA" if value is None else form(value)


def _duration(seconds: float) -> str:
    return formatting.duration(seconds) if seconds < 7200 else f"{seconds / 3600:,.1f} h"
