"""The options that several commands share."""

from __future__ import annotations

import json
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
import msgspec
from msgspec.structs import replace

from runback.cli.hints import with_flags
from runback.cli.terminal import Terminal
from runback.core.errors import Error, NeedsConsent
from runback.experiments.defaults import CHECK_SECONDS
from runback.journal import Journal, store_of
from runback.query.selection import (
    ExperimentFilterOptions,
    FilterOptions,
    filter_of,
    list_if_filtered,
)
from runback.store import open_store

if TYPE_CHECKING:
    from runback.core.codec import Encoded
    from runback.launch.supervision import Output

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
    help="Use this store. The default is RUNBACK_STORE, or else the nearest .runback folder.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
yes_option = click.option(
    "--yes",
    is_flag=True,
    help="Run the agent again without asking, even if that may repeat real work.",
)
checkpoint_option = click.option(
    "--from-checkpoint", is_flag=True, help="Start from the agent's last checkpoint."
)
command_argument = click.argument("words", nargs=-1, metavar="[-- COMMAND...]")


class CommandAfterArguments(click.Command):
    """Puts the words after `--` in `meta["words"]`, so that no optional argument takes them."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta["words"] = tuple(args[end + 1 :])
        return super().parse_args(ctx, args[:end])

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]


def _complete_run(context: click.Context, _: click.Parameter, prefix: str) -> list[str]:
    try:
        ids = [row.id for row in open_store(context.meta.get("store")).runs_starting(prefix, 200)]
    except Error:
        ids = []
    # An id that needs quoting is not offered, because the shell would interpret it.
    return [id for id in ("last", *ids) if id.startswith(prefix) and shlex.quote(id) == id]


run_argument = partial(click.argument, shell_complete=_complete_run)


def combined(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    """Returns one decorator that adds all these options, in this order."""

    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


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


def _lower_case(_: click.Context, __: click.Parameter, value: str | None) -> str | None:
    return None if value is None else value.lower()


_DURATION = click.FloatRange(0, 1e6, min_open=True)

_add_check_options = combined(
    click.option(
        "--check",
        metavar="CHECK",
        help="Judge each run with an expression such as 'called(\"refund\")', a name from "
        "[checks] in runback.toml, or a command. A command reads the run as JSON on standard "
        "input, and exits with 0 to pass or 1 to fail.",
    ),
    click.option(
        "--judge",
        metavar="QUESTION",
        help="Ask a model this question about each run. The run passes if the answer is yes.",
    ),
    click.option(
        "--judge-model",
        metavar="NAME[@URL]",
        help="Use this model as the judge. The default is RUNBACK_JUDGE_MODEL.",
    ),
    click.option(
        "--check-timeout",
        type=_DURATION,
        default=CHECK_SECONDS,
        metavar="SECONDS",
        help=f"Stop a check that takes longer than this. The default is {CHECK_SECONDS:g}.",
    ),
)


def check_option(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the options that give a check. The command receives `check` and `check_timeout`.

    `check` is a valid `CheckSpec`, or None if no check was given.
    """
    from runback.experiments import checks
    from runback.experiments.checks import CheckSpec

    @wraps(command)
    def with_check(
        check: str | None, judge: str | None, judge_model: str | None, **given: Any
    ) -> Any:
        if check is not None and judge is not None:
            raise Error("--check and --judge cannot be used together.", "Leave one of them out.")
        written = check if judge is None else CheckSpec(judge=judge)
        if written is None and judge_model is not None:
            raise Error("--judge-model names the model for a question.", "Add: --judge QUESTION")
        parsed = None if written is None else checks.parse(written, judge_model=judge_model)
        if isinstance(parsed, CheckSpec) and given["check_timeout"] != CHECK_SECONDS:
            parsed = replace(parsed, timeout=given["check_timeout"])
        return command(check=parsed, **given)

    return _add_check_options(with_check)


check_options = combined(
    check_option,
    click.option(
        "--fork-timeout",
        type=_DURATION,
        metavar="SECONDS",
        help="Stop a fork that takes longer than this.",
    ),
    click.option(
        "--jobs", type=click.IntRange(1, 256), metavar="N", help="Run this many forks at once."
    ),
)
engine_options = combined(
    click.option(
        "--engine",
        default="local",
        metavar="NAME",
        help="Run the forks on this engine: local or ray.",
    ),
    click.option(
        "--ray-address",
        metavar="HOST:PORT",
        help="Use this Ray cluster. The default is RAY_ADDRESS, or else a new local cluster.",
    ),
)
new_run_id_option = click.option(
    "--id", "run_id", metavar="ID", help="Give the run this id instead of a random one."
)
new_tags_option = pairs_option(
    "--tag", "tags", "K=V", "Tag each new run, to find it by later. May be repeated."
)
also_tagged_option = pairs_option(
    "--tag", "tags", "K=V", "Include the runs with this tag. May be repeated."
)


def _filter_options(model_flag: str, limit_help: str) -> Callable[[Any], Any]:
    """Returns a decorator that adds the filter's options. The command receives those that were
    given as `conditions`, which are keywords for `Journal`."""
    add_options = combined(
        click.option(
            "--search",
            metavar="TEXT",
            help="Select only runs whose messages, arguments, results or errors hold all these "
            "words. Put a phrase in double quotes.",
        ),
        pairs_option("--tag", "tags", "K=V", "Select only runs with this tag. May be repeated."),
        click.option(
            "--status",
            metavar="S",
            callback=_lower_case,
            help="Select only runs with this status, such as failed.",
        ),
        click.option(
            "--failed", is_flag=True, help="Select only runs that crashed or have a failing score."
        ),
        click.option(
            "--score",
            metavar="CONDITION",
            multiple=True,
            help="Select only runs with such a score, as in reward=0. May be repeated.",
        ),
        click.option(
            "--since",
            metavar="TIME",
            help="Select only runs started since this time, such as 2026-03-01 or 7d.",
        ),
        click.option("--until", metavar="TIME", help="Select only runs started up to this time."),
        click.option("--agent", "name", metavar="NAME", help="Select only runs of this agent."),
        click.option("--calling", metavar="TOOL", help="Select only runs that called this tool."),
        click.option(model_flag, metavar="NAME", help="Select only runs that called this model."),
        click.option("--thread", metavar="ID", help="Select only runs in this thread."),
        click.option("--limit", type=click.IntRange(1, 10**9), metavar="N", help=limit_help),
    )
    keywords = FilterOptions if model_flag == "--model" else ExperimentFilterOptions

    def decorate(command: Any) -> Any:
        @wraps(command)
        def with_conditions(**given: Any) -> Any:
            values = {name: given.pop(name) for name in keywords.__annotations__}
            conditions = {name: value for name, value in values.items() if value or value == ""}
            return command(conditions=conditions, **given)

        return add_options(with_conditions)

    return decorate


RUNS_LISTED = 50
_LIMIT_HELP = "Keep only the newest N of the selected runs."
filter_options = _filter_options("--model", _LIMIT_HELP)
experiment_filter_options = _filter_options("--recorded-model", _LIMIT_HELP)
"""The filter of a command whose `--model` is a change to try."""
listing_filter_options = _filter_options(
    "--model", f"List at most this many. The default is {RUNS_LISTED}, or all with --json."
)


def named_and_selected(runs: Sequence[str], conditions: dict[str, Any]) -> list[str]:
    """Returns the runs that were named, followed by those that the conditions select, if any."""
    selected = list_if_filtered(store_of(journal()), filter_of(conditions))
    return [*runs, *(run.id for run in selected)]


def read_json(flag: str, given: str) -> Encoded:
    """Parses an option's value as JSON. A value of the form @FILE names a file to read."""
    from runback.experiments.changing import as_shown

    is_file = given.startswith("@")
    where = given[1:] if is_file else flag
    try:
        if is_file:
            # From bytes, `json` works out the encoding and drops a byte order mark.
            return as_shown(json.loads(Path(where).expanduser().read_bytes()))
        return as_shown(json.loads(given.removeprefix("\ufeff")))
    except OSError as problem:
        raise Error(f"{where} cannot be read: {problem.strerror}.", "Check the path.") from None
    except (ValueError, RecursionError) as problem:
        if is_file:
            hint = "The file must hold one JSON value and nothing else."
        else:
            hint = """Text needs quotes of its own, as in '"some text"'. Or name a file: @FILE"""
        raise Error(f"{where} is not valid JSON: {problem}.", hint) from None


def journal() -> Journal:
    return Journal(click.get_current_context().meta.get("store"))


def can_ask() -> bool:
    return bool(sys.stdin and sys.stdin.isatty() and sys.stderr.isatty())


def confirm_spending(*, asks: bool) -> None:
    """On a terminal, lets the user cancel after an estimate has been printed."""
    if asks and can_ask() and not click.confirm("Go ahead?", default=True, err=True):
        raise Error("Nothing was spent.")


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
    """With --json, standard output carries only the JSON, so the agent prints to stderr."""
    return sys.stderr if as_json else None


def print_json(document: object) -> None:
    click.echo(_as_json(document))


def print_json_ending_with(document: dict[str, Any], key: str, items: Iterable[object]) -> None:
    """Prints a document whose last field is a list, with one item of it in memory at a time."""
    click.echo(_as_json({**document, key: []}).removesuffix("]\n}"), nl=False)
    separator = ""
    for item in items:
        indented = f"\n{_as_json(item)}".replace("\n", "\n    ")
        sys.stdout.write(separator + indented)
        separator = ","
    click.echo("\n  ]\n}" if separator else "]\n}")


def _as_json(document: object) -> str:
    try:
        # Indenting afterwards is ten times as fast as `indent=`, which `json` does in Python.
        text = msgspec.json.format(json.dumps(document), indent=2)
    except msgspec.DecodeError:
        text = json.dumps(document, indent=2)
    # The output is ASCII, so it survives any locale and no recorded character controls a terminal.
    return text.replace("\x7f", "\\u007f")
