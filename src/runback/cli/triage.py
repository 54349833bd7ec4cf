from __future__ import annotations

from typing import Any

import click

from runback.cli import options
from runback.cli.hints import hint, with_store
from runback.cli.terminal import Terminal, text
from runback.query import formatting
from runback.reports.triage.report import UNEXPLAINED, Group, Triage

_GROUPS_SHOWN = 8
_SUSPECTS_SHOWN = 5


@click.command("triage")
@options.run_argument("run", required=False)
@options.filter_options
@click.option("--all", "shows_all", is_flag=True, help="List every group or suspect.")
@options.json_option
@options.store_option
def command(run: str | None, conditions: dict[str, Any], shows_all: bool, as_json: bool) -> None:
    """Find what goes wrong in many runs, or the suspect steps of one.

    Without RUN, it groups the selected runs by what goes wrong in them, and compares failing with
    passing runs. It reads the newest 1,000 unless you give --limit. It asks no model.

    \b
    Examples:  runback triage --agent support --since 7d
               runback triage last
    """
    report = options.journal().triage(run, **conditions)
    terminal = Terminal(stderr=as_json)
    if as_json:
        options.print_json(report.to_json())
    elif report.run is None:
        _show_groups(terminal, report, shows_all=shows_all)
    else:
        _show_suspects(terminal, report, shows_all=shows_all)
    for note in report.notes:
        terminal.line(hint(note))
    if report.next and not as_json:
        terminal.line()
        for description, words in report.next:
            terminal.line(text(f"{description}: ", "bold"), with_store(words))


def _show_groups(terminal: Terminal, report: Triage, *, shows_all: bool) -> None:
    total = formatting.count(report.failing + report.passing + report.unscored, "run")
    terminal.line(text(f"Triage of {total}: ", "bold"), _counts(report), "\n")
    if not report.groups:
        terminal.line("Nothing was found.")
    found = [group for group in report.groups if group.kind != UNEXPLAINED]
    hidden = [] if shows_all else found[_GROUPS_SHOWN:]
    for group in found[: len(found) - len(hidden)]:
        _show_group(terminal, group, report)
    if hidden:
        more = formatting.count(len(hidden), "smaller group")
        terminal.line(text(f"And {more}. To list them, add --all.\n", "dim"))
    for group in report.groups[len(found) :]:
        _show_group(terminal, group, report)


def _show_group(terminal: Terminal, group: Group, report: Triage) -> None:
    example = group.runs[0]
    place = "" if example.step is None else f"step {example.step}: "
    terminal.line(text(formatting.one_line(group.title), "bold"))
    terminal.fields(
        [
            ("runs", _counts(group, shows_passing=bool(report.passing))),
            ("example", _fitted(terminal, place + example.reason)),
            ("next", with_store(group.next)),
        ]
    )
    terminal.line()


def _counts(counted: Triage | Group, *, shows_passing: bool = False) -> str:
    parts = []
    if counted.failing:
        parts.append(f"{counted.failing:,} failing")
    if counted.passing or (shows_passing and counted.failing):
        parts.append(f"{counted.passing:,} passing")
    if counted.unscored:
        parts.append(f"{counted.unscored:,} with no score")
    return ", ".join(parts) or "none could be read"


def _show_suspects(terminal: Terminal, report: Triage, *, shows_all: bool) -> None:
    terminal.line(text(f"Suspect steps of {report.run}", "bold"), ", likeliest first\n")
    if not report.suspects:
        terminal.line("The run has no steps.")
        return
    for suspect in report.suspects if shows_all else report.suspects[:_SUSPECTS_SHOWN]:
        terminal.line(text(f"step {suspect.step}  ", "bold"), _fitted(terminal, suspect.what))
        terminal.line("  ", formatting.one_line(suspect.reason))
    terminal.line()
    if report.passing:
        terminal.line(text("This run has a passing score.", "dim"))
    terminal.line(hint("These are suspects. To test them, see: runback blame --help"))


def _fitted(terminal: Terminal, content: str) -> str:
    return formatting.shortened(formatting.one_line(content), max(terminal.width - 12, 60))
