from __future__ import annotations

from typing import Any

import click

from runback.cli import options
from runback.cli.terminal import Terminal, text
from runback.core.errors import Error
from runback.query import formatting

_FORMAT_NAMES = {"bundle": "a bundle", "otlp": "spans", "html": "a page"}


@click.command("export")
@options.run_argument("runs", nargs=-1, metavar="RUN...")
@options.filter_options
@click.option("-o", "--output", metavar="FILE", help="Write to this file.")
@click.option(
    "--format",
    type=click.Choice(["bundle", "receipts", "otlp", "html"], case_sensitive=False),
    help="Use this format. The default is receipts for .jsonl, html for .html, or else bundle.",
)
@click.option("--endpoint", metavar="URL", help="Send spans to this OTLP/HTTP collector.")
@click.option("--content", is_flag=True, help="Include inputs and outputs in receipts or spans.")
@click.option(
    "--files",
    is_flag=True,
    help="Include workspace snapshots in the bundle. They are not redacted.",
)
@options.json_option
@options.store_option
def command(
    runs: tuple[str, ...],
    conditions: dict[str, Any],
    output: str | None,
    format: str | None,
    endpoint: str | None,
    content: bool,
    files: bool,
    as_json: bool,
) -> None:
    """Export runs as a bundle, JSON Lines, OpenTelemetry spans or an HTML page.

    It exports the runs that you name, and those that the filter selects.

    \b
    Examples:  runback export last -o bug.runback
               runback export last -o receipts.jsonl
               runback export last -o run.html
               runback export last --endpoint http://localhost:4318
    """
    journal = options.journal()
    chosen = options.named_and_selected(runs, conditions)
    if format == "html" or (not format and (output or "").lower().endswith((".html", ".htm"))):
        if len(chosen) != 1 or not output or endpoint or files:
            raise Error(
                "A page holds one run, and no files.", "Write: runback export RUN -o run.html"
            )
        from runback.viewer.exporting import export_run

        report = export_run(journal, journal.show(chosen[0]), output)
    else:
        report = journal.export(
            chosen, output, format=format, endpoint=endpoint, content=content, files=files
        )
    if as_json:
        options.print_json(report.to_json())
        return
    notes = Terminal(stderr=True)
    form = _FORMAT_NAMES.get(report.format, report.format)
    content_is = "with content" if report.has_content else "without content"
    exported = formatting.count(len(report.runs), "run")
    notes.line(f"Exported {exported} to {report.to} as {form}, {content_is}.")
    if report.files_left_out:
        why = "The workspace's files are left out, so a replay cannot be a match."
        notes.line(text(f"{why} To include them, unredacted, add --files.", "yellow"))
