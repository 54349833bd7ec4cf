from __future__ import annotations

import datetime as dt
import json
import shlex

import click

from runback.cli import options
from runback.cli.hints import hint, with_store
from runback.cli.terminal import Terminal, text
from runback.core.policy.inbox import Pending

_SHOWN = 2000


@click.command("inbox")
@options.json_option
@options.store_option
def command(as_json: bool) -> None:
    """List what waits for a person: approvals, questions, and effects in doubt.

    \b
    Example:  runback inbox
    """
    journal, terminal = options.journal(), Terminal()
    requests = journal.inbox()
    if as_json:
        return options.print_json([request.to_json() for request in requests])
    for request in requests:
        _show(terminal, request)
    if not requests:
        terminal.line("Nothing waits for a person.")
    undecided = {request.run for request in requests}
    for run in journal.runs(status="waiting"):
        if run.id not in undecided:
            terminal.line(hint(f"Decided, and ready: runback resume {shlex.quote(run.id)}"))
    return None


def _show(terminal: Terminal, request: Pending) -> None:
    title = f"Run {request.run}, step {request.step} ({request.name})"
    terminal.line(text(title, "bold"), f" {request.reason}")
    given, ends = json.dumps(request.input, ensure_ascii=False), request.expires
    rest = f"… See the rest with: runback show {shlex.quote(request.run)} {request.step}"
    is_over = ends is not None and ends < dt.datetime.now(dt.UTC)
    again = [f"runback resume {shlex.quote(request.run)}"]
    terminal.fields(
        [
            ("input", given if len(given) <= _SHOWN else given[:_SHOWN] + with_store(rest)),
            ("identity", request.identity),
            ("since", _time(request.since)),
            ("expired" if is_over else "expires", _time(ends) if ends else None),
            ("next", with_store("\n".join(again if is_over else request.commands))),
        ]
    )


def _time(moment: dt.datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"
