from __future__ import annotations

import shlex
import sys
import time
from collections import Counter
from typing import TYPE_CHECKING

import click

from runback.cli import options
from runback.cli.hints import hint, with_flags
from runback.cli.terminal import Terminal, text
from runback.query import formatting

if TYPE_CHECKING:
    from runback.interop.importing import Import, ImportedRun, LeftOut

_LISTED = 10
_LISTED_SKIPS = 3
_LISTED_WARNINGS = 4
_CLEAR_LINE = "\r\x1b[K"


@click.command("import")
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@options.new_tags_option
@options.json_option
@options.store_option
def command(files: tuple[str, ...], tags: dict[str, str], as_json: bool) -> int:
    """Import bundles, and traces that other tools recorded.

    Each FILE is a file or a folder. The format is detected: OTLP (JSON or protobuf), Jaeger, Tempo,
    flat span dumps, Langfuse, LangSmith, MLflow, Phoenix, lists of messages, tau-bench, ATIF,
    Claude Code, Codex, or a Runback bundle. JSON Lines, gzip and zstd work. Importing twice adds
    nothing.

    \b
    Example:  runback import traces/ --tag source=production
    """
    with _Progress() as progress:
        report = options.journal().import_(files, tags=tags, progress=progress.show)
    _note(Terminal(stderr=True), report, has_tags=bool(tags))
    if as_json:
        options.print_json(report.to_json())
    else:
        _summarise(Terminal(), report)
    return 2 if report.refused else 0


class _Progress:
    """Shows progress as one line that is rewritten on a terminal, or as occasional log lines."""

    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._interval = 0.1 if self._is_terminal else 2.0
        self._due = time.monotonic() + self._interval

    def __enter__(self) -> _Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_terminal:
            click.echo(_CLEAR_LINE, err=True, nl=False)

    def show(self, done: int, total: int, what: str) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + self._interval
            line = f"Importing: {done:,} of {total:,} {what}"
            if self._is_terminal:
                line = _CLEAR_LINE + line
            click.echo(line, err=True, nl=not self._is_terminal)


def _note(terminal: Terminal, report: Import, *, has_tags: bool) -> None:
    for note in _skipped_notes(report.skipped):
        terminal.line(text(note, "dim"))
    about_files = [f"{each.file}: {each.reason} {each.hint}".strip() for each in report.incomplete]
    new_runs = [run for run in report.found if run.is_new]
    for warnings, limit in ((about_files, _LISTED), (_run_warnings(new_runs), _LISTED_WARNINGS)):
        for warning in warnings[:limit]:
            terminal.line(text("Warning: ", "yellow"), warning)
        if len(warnings) > limit:
            more = formatting.count(len(warnings) - limit, "more warning")
            terminal.line(text(f"And {more}, which --json lists.", "dim"))
    for run in new_runs:
        if run.other_versions:
            others = ", ".join(run.other_versions)
            terminal.line(f"Run {run.id} is another version of {others}, which stays as it is.")
    if has_tags and len(report.added) < len(report.runs):
        terminal.line("Runs that were already in the store keep the tags that they have.")
    for each in report.refused:
        terminal.line(
            text("Refused ", "bold red"),
            with_flags(f"{each.file}: {each.reason} {each.hint}".strip()),
        )


def _skipped_notes(skipped: tuple[LeftOut, ...]) -> list[str]:
    if len(skipped) <= _LISTED_SKIPS:
        return [f"Skipped {each.file}: {each.reason}" for each in skipped]
    return [f"Skipped {len(skipped):,} files that are not traces, which --json lists."]


def _run_warnings(runs: list[ImportedRun]) -> list[str]:
    """Returns each warning once, with the runs that have it. The most common comes first."""
    by_warning: dict[str, list[str]] = {}
    for run in runs:
        for warning in run.warnings:
            by_warning.setdefault(warning, []).append(run.id)
    lines = []
    for warning, ids in sorted(by_warning.items(), key=lambda item: -len(item[1])):
        others = f" and {len(ids) - 1:,} more" if len(ids) > 1 else ""
        lines.append(f"run {ids[0]}{others}: {warning}")
    return lines


def _summarise(terminal: Terminal, report: Import) -> None:
    formats = Counter(run.format for run in report.found if run.is_new)
    detail = ", ".join(f"{count:,} {name}" for name, count in formats.most_common())
    line = f"Imported {formatting.count(len(report.added), 'run')}"
    if detail:
        line += f" ({detail})"
    if known := len(report.runs) - len(report.added):
        line += f"; {known:,} already in the store"
    if report.refused:
        line += f"; {formatting.count(len(report.refused), 'file')} refused"
    terminal.line(f"{line}.")
    words = ["show", *report.runs] if len(report.runs) == 1 else ["runs"]
    terminal.line(hint(f"Next: runback {shlex.join(words)}"))
