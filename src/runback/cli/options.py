"""The options that several commands share."""

from __future__ import annotations

import json
import shlex
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import click

from runback.cli.hints import with_flags
from runback.cli.terminal import Terminal
from runback.core.codec import Encoded
from runback.core.errors import Error, NeedsConsent
from runback.experiments.changing import as_shown
from runback.experiments.checks import SECONDS
from runback.journal import Journal
from runback.launch.supervision import Output
from runback.store import open_store

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")


def _remember_store(context: click.Context, _: click.Parameter, store: str | None) -> None:
    if store:
        context.meta["store"] = store


store_option = click.option(
    "--store",
    metavar="DIR|URL",
    expose_value=False,
    callback=_remember_store,
    help="The store. Default: RUNBACK_STORE, else the nearest .runback folder.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
yes_option = click.option(
    "--yes", is_flag=True, help="Agree to run the agent again where that needs consent."
)
checkpoint_option = click.option(
    "--from-checkpoint", is_flag=True, help="Start at the last saved state, not from the top."
)
command_argument = click.argument("words", nargs=-1, metavar="[-- COMMAND...]")


def _runs_starting(context: click.Context, _: click.Parameter, prefix: str) -> list[str]:
    try:
        ids = [row.id for row in open_store(context.meta.get("store")).runs_starting(prefix, 200)]
    except Error:
        ids = []
    # A shell would run what some ids spell.
    return [id for id in ("last", *ids) if id.startswith(prefix) and shlex.quote(id) == id]


run_argument = partial(click.argument, shell_complete=_runs_starting)


def check_options(command: F) -> F:
    explained = "Gets the run as JSON on standard input: exit 0 passes, 1 fails."
    seconds, given_up = click.FloatRange(0, 1e6, min_open=True), "Give up a fork that takes longer."
    slow = f"Give up a check that takes longer. Default: {SECONDS:g}."
    for option in (
        click.option("--jobs", type=click.IntRange(1, 256), metavar="N", help="Forks at once."),
        click.option("--fork-timeout", type=seconds, metavar="SECONDS", help=given_up),
        click.option(
            "--check-timeout", type=seconds, default=SECONDS, metavar="SECONDS", help=slow
        ),
        click.option("--check", metavar="CMD", help=explained),
    ):
        command = option(command)
    return command


def engine_options(command: F) -> F:
    cluster = "The Ray cluster. Default: RAY_ADDRESS, else one is started on this machine."
    engines = "Where the forks run: local or ray."
    for option in (
        click.option("--ray-address", metavar="HOST:PORT", help=cluster),
        click.option("--engine", default="local", metavar="NAME", help=engines),
    ):
        command = option(command)
    return command


def selection_options(command: F) -> F:
    def lower(_: click.Context, __: click.Parameter, status: str | None) -> str | None:
        return status and status.lower()

    newest = click.IntRange(1)
    for option in (
        click.option("--limit", type=newest, metavar="N", help="Only the newest N of those."),
        click.option("--calling", metavar="TOOL", help="Only runs that called this tool."),
        click.option("--agent", "name", metavar="NAME", help="Only runs of this agent."),
        click.option("--until", metavar="TIME", help="Only runs begun until then."),
        click.option("--since", metavar="TIME", help="Only runs begun since, as 2026-03-01 or 7d."),
        click.option("--status", metavar="S", callback=lower, help="Only runs with this status."),
        pairs_option("--tag", "tags", "K=V", "Only runs with this tag. May be repeated."),
    ):
        command = option(command)
    return command


def pairs_option(flag: str, name: str, form: str, help: str) -> Callable[[F], F]:
    def split(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
        pairs = {}
        for item in given:
            key, equals, value = item.partition("=")
            if not (key and equals):
                raise Error(f"{flag} {item} is not of the form {form}.", f"Write: {flag} {form}")
            pairs[key] = value
        return pairs

    return click.option(flag, name, metavar=form, multiple=True, callback=split, help=help)


def read_json(flag: str, given: str) -> Encoded:
    source, where = given.removeprefix("\ufeff"), flag
    try:
        if given.startswith("@"):
            where = given[1:]
            # From bytes, `json` works out the encoding and drops a byte order mark.
            return as_shown(json.loads(Path(where).expanduser().read_bytes()))
        return as_shown(json.loads(source))
    except OSError as problem:
        raise Error(f"{where} cannot be read: {problem.strerror}.", "Check the path.") from None
    except (ValueError, RecursionError) as problem:
        inline = """Text needs quotes of its own, as in '"some text"'. Or name a file: @FILE"""
        hint = "It must hold one JSON value and nothing else." if given[:1] == "@" else inline
        raise Error(f"{where} is not valid JSON: {problem}.", hint) from None


def journal() -> Journal:
    return Journal(click.get_current_context().meta.get("store"))


def can_ask() -> bool:
    return bool(sys.stdin and sys.stdin.isatty() and sys.stderr.isatty())


def with_consent(run: Callable[..., T], *, yes: bool) -> T:
    """Calls `run(yes=...)`, and on a terminal asks for consent if that turns out to be needed."""
    try:
        return run(yes=yes)
    except NeedsConsent as need:
        if not can_ask():
            raise
        Terminal(stderr=True).line(with_flags(need.message))
        if not click.confirm("Run it again?", err=True):
            raise Error("The agent was not run.") from None
    return run(yes=True)


def agent_output(as_json: bool) -> Output:
    """With `--json`, standard output is for the document alone."""
    return sys.stderr if as_json else None


def print_json(document: object) -> None:
    # ASCII, so that it survives any locale and no recorded character can steer a terminal.
    click.echo(json.dumps(document, indent=2).replace("\x7f", "\\u007f"))
