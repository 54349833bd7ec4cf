from __future__ import annotations

import json
import signal
import time
from contextlib import suppress
from typing import TYPE_CHECKING

import click
import msgspec

from runback.cli import options
from runback.cli.terminal import Terminal, text
from runback.query import formatting

if TYPE_CHECKING:
    from runback.interop.collector import CollectedRun


@click.command("collect")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=4318,
    metavar="N",
    help="Listen on this port instead of 4318. With 0, a free one is chosen.",
)
@options.new_tags_option
@options.json_option
@options.store_option
def command(port: int, tags: dict[str, str], as_json: bool) -> None:
    """Receive OpenTelemetry traces, and store each as a run.

    It serves OTLP over HTTP on 127.0.0.1, in protobuf or JSON, and answers once the spans are
    redacted and on disk. A request may have 32 MB and 20,000 spans, and there may be 100 requests a
    second. With --json, the endpoint and each run are one line of JSON.

    \b
    Example:  runback collect --tag source=staging
    """
    journal = options.journal()
    notes = Terminal(stderr=True)

    def show_run(run: CollectedRun) -> None:
        if as_json:
            click.echo(msgspec.json.encode(run).decode())
        elif run.has_root:
            Terminal().line(f"Run {run.id}: {run.name}, {formatting.count(run.steps, 'step')}.")
            for warning in run.warnings:
                notes.line(text("Warning: ", "yellow"), f"run {run.id}: {warning}")
        elif run.is_new:
            Terminal().line(f"Run {run.id} has begun.")

    def show_problem(problem: str) -> None:
        notes.line(text(problem, "yellow"))

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    collector = journal.collect(port=port, tags=tags, on_run=show_run, on_problem=show_problem)
    with collector, suppress(KeyboardInterrupt):
        if as_json:
            click.echo(json.dumps({"endpoint": collector.endpoint, "store": journal.url}))
        else:
            click.echo(collector.endpoint)
            notes.line(f"Collecting into {journal.url}. Stop with Ctrl-C.")
            notes.line(f"In the app, set OTEL_EXPORTER_OTLP_ENDPOINT={collector.endpoint}")
        while True:
            time.sleep(3600)
