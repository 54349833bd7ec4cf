from __future__ import annotations

import datetime as dt
import json
import shlex

import click

from runback.cli import options
from runback.cli.hints import HOW_TO_SETTLE, hint, with_store
from runback.cli.terminal import Terminal, text
from runback.core.replay.inbox import Pending

_SHOWN = 2000


@click.command("inbox")
@options.json_option
@options.store_option
def command(as_json: bool) -> None:
    """List approvals, questions and effects with an unknown outcome.

    \b
    Example:  runback inbox
    """
    journal = options.journal()
    terminal = Terminal()
    requests = journal.inbox()
    if as_json:
        options.print_json([request.to_json() for request in requests])
        return
    for request in requests:
        _show(terminal, request)
    if not requests:
        terminal.line("Nothing is waiting for a person.")
    undecided = {request.run for request in requests}
    for run in journal.runs(status="waiting"):
        if run.id not in undecided:
            terminal.line(hint(f"Ready to resume: runback resume {shlex.quote(run.id)}"))


def _show(terminal: Terminal, request: Pending) -> None:
    run = shlex.quote(request.run)
    title = f"Run {request.run}, step {request.step} ({request.name})"
    terminal.line(text(title, "bold"), f" {request.reason}")
    arguments = json.dumps(request.input, ensure_ascii=False)
    if len(arguments) > _SHOWN:
        rest = with_store(f"… See the rest with: runback show {run} {request.step}")
        arguments = arguments[:_SHOWN] + rest
    expires = request.expires
    has_expired = expires is not None and expires < dt.datetime.now(dt.UTC)
    commands = [f"runback resume {run}"] if has_expired else request.commands
    if request.needs == "settle":
        commands = [HOW_TO_SETTLE, *commands]
    if request.needs == "reply":
        commands = ["Give the reply to the agent. Its next run on the thread closes this entry."]
    terminal.fields(
        [
            ("input", arguments),
            ("approved before", _earlier_approval(request)),
            ("idempotency key", request.idempotency_key),
            ("identity", request.identity),
            ("since", _time(request.since)),
            ("expired" if has_expired else "expires", _time(expires) if expires else None),
            ("next", with_store("\n".join(commands))),
        ]
    )


def _earlier_approval(request: Pending) -> str | None:
    earlier = request.earlier_approval
    if earlier is None:
        return None
    if not earlier.is_edited:
        return f"by {earlier.by}"
    arguments = json.dumps(earlier.input, ensure_ascii=False)[:_SHOWN]
    return f"by {earlier.by}, who changed the input to {arguments}"


def _time(moment: dt.datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"
