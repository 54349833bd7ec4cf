from __future__ import annotations

import shlex
from itertools import groupby

import click

from runback.cli import options
from runback.cli.hints import hint
from runback.cli.styled import Text
from runback.cli.terminal import Terminal, text, word
from runback.core.compare.difference import Difference
from runback.experiments.diff.steps import Cause, Diff, Row
from runback.journal import store_of
from runback.query import formatting
from runback.query.forks import newest_forks
from runback.store import Store

_CAUSES_SHOWN = 10
_LINES_SHOWN = 40


@click.command("diff")
@options.run_argument("left", metavar="RUN")
@options.run_argument("right", metavar="RUN")
@click.option("--html", metavar="FILE", help="Also write the comparison as one HTML file.")
@options.json_option
@options.store_option
def command(left: str, right: str, html: str | None, as_json: bool) -> None:
    """Compare two runs, and show where they first differ and why.

    \b
    Example:  runback diff last 3f9a
    """
    journal = options.journal()
    diff = journal.diff(left, right)
    if html:
        from runback.viewer.exporting import comparison_as_html, save

        save(journal, comparison_as_html(journal, journal.show(left), journal.show(right)), html)
        Terminal(stderr=True).line(f"Wrote the comparison to {html}, with content.")
    if as_json:
        options.print_json(diff.to_json())
    else:
        _report(Terminal(), diff)
    if diff.left == diff.right:
        _say_same_run(store_of(journal), diff.left, left, right)


def _say_same_run(store: Store, run: str, left: str, right: str) -> None:
    notes = Terminal(stderr=True)
    why = ", because last is never a fork" if "last" in (left, right) and left != right else ""
    notes.line(text(f"Both names mean the same run, {run}{why}.", "yellow"))
    for fork in newest_forks(store, [run], 1):
        compare = shlex.join(["runback", "diff", run, fork.id])
        notes.line(hint(f"Compare it with its newest fork: {compare}"))


def _report(terminal: Terminal, diff: Diff) -> None:
    terminal.line(text(f"A is {diff.left}, B is {diff.right}", "bold"))
    if diff.first_difference is None and (diff.uncompared or not diff.is_outcome_compared):
        terminal.line("No difference in what could be compared.")
    elif diff.first_difference is None:
        terminal.line(
            f"No difference in {formatting.count(len(diff.rows), 'step')} or in the outcome."
        )
    else:
        _steps(terminal, diff)
        _explanation(terminal, diff)
    if diff.uncompared:
        steps = formatting.count(len(diff.uncompared), "step")
        terminal.line(text(f"Content is missing in {steps}, so more may differ.", "yellow"))
    if not diff.is_outcome_compared:
        terminal.line(text("An outcome has expired or was not captured.", "yellow"))
    if diff.changed_files and "code" not in diff.factors:
        terminal.line(text(f"Source files that differ: {', '.join(diff.changed_files)}", "dim"))


def _steps(terminal: Terminal, diff: Diff) -> None:
    lines: list[list[Text | str]] = []
    for is_same, group in groupby(diff.rows, lambda row: row.state == "same"):
        rows = list(group)
        if is_same and len(rows) > 1:
            lines.append(_folded(rows))
        else:
            lines.extend(map(_line, rows))
    if lines:
        terminal.table(("A", "B", "STATE", "WHY", "STEP"), lines[:_LINES_SHOWN])
    if len(lines) > _LINES_SHOWN:
        steps = formatting.count(len(diff.rows), "step")
        terminal.line(text(f"… --json lists all {steps}.", "dim"))


def _explanation(terminal: Terminal, diff: Diff) -> None:
    if row := diff.first:
        only = {"removed": ", only in A", "added": ", only in B"}.get(row.state, "")
        place = f", at {row.difference.path}" if row.difference else ""
        step = f"step {row.left or row.right} ({row.name}){only}"
        terminal.line("\n", text(f"First difference: {step}", "bold"), place)
    for number, cause in enumerate(diff.causes[:_CAUSES_SHOWN], 1):
        _cause(terminal, number, cause)
    more = len(diff.causes) - _CAUSES_SHOWN
    if more > 0:
        terminal.line("\n", text(f"--json lists {formatting.count(more, 'more cause')}.", "dim"))
    if diff.outcome and diff.first:
        terminal.line("\n", text("The outcome differs", "bold"), f", at {diff.outcome.path}")
        terminal.fields(_sides(diff.outcome))
    title = "Factors: " if len(diff.factors) > 1 else "Factor: "
    terminal.line("\n", text(title, "bold"), ", ".join(diff.factors) or "not known")


def _cause(terminal: Terminal, number: int, cause: Cause) -> None:
    title = f"Cause {number}, {cause.factor or 'factor not known'}: "
    terminal.line("\n", text(title, "bold"), cause.explanation)
    place = f"step {cause.left or cause.right} ({cause.name})" if cause.steps else "the outcome"
    if len(cause.steps) > 1:
        place += f" and {len(cause.steps) - 1:,} more"
    fields: list[tuple[str, Text | str | None]] = [("at", place)]
    if cause.difference:
        fields += [("field", cause.difference.path), *_sides(cause.difference)]
    terminal.fields(fields)


def _folded(rows: list[Row]) -> list[Text | str]:
    first, last = rows[0], rows[-1]
    spans = f"{first.left}-{last.left}", f"{first.right}-{last.right}"
    return [text(cell, "dim") for cell in (*spans, "same", "", formatting.count(len(rows), "step"))]


def _line(row: Row) -> list[Text | str]:
    place = f", at {row.difference.path}" if row.difference else ""
    if row.cause is None:
        why = text("")
    elif row.role == "cause":
        why = text(f"cause {row.cause + 1}", "bold")
    else:
        why = text(f"follows {row.cause + 1}", "dim")
    return [str(row.left or ""), str(row.right or ""), word(row.state), why, f"{row.name}{place}"]


def _sides(difference: Difference) -> list[tuple[str, Text]]:
    one, other = formatting.both_sides(difference.expected, difference.got)
    return [("A", text(one, "red")), ("B", text(other, "green"))]
