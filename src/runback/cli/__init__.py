"""The `runback` command. Each subcommand has a file of its own, and errors are printed here."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from keyword import iskeyword
from typing import NoReturn, cast

import click

from runback.cli.hints import with_flags, with_store
from runback.cli.options import store_option
from runback.cli.terminal import Terminal, text
from runback.core.errors import Error, Unavailable

SECTIONS = {
    "Record and look": ("demo", "record", "runs", "show", "replay", "ui", "mcp"),
    "Find a cause": ("triage", "diff", "blame"),
    "Test a change": ("fork", "cohort", "gate", "sweep", "experiments"),
    "Resume and roll back": ("resume", "pause", "rollback", "restore"),
    "Decide for a waiting run": ("inbox", "approve", "reject", "answer", "settle"),
    "Report on runs": ("review", "claims", "audit", "score", "scorecard", "note", "signoff"),
    "Move runs in and out": ("import", "collect", "export", "copy", "proxy"),
    "Maintain the store": ("prune", "pin", "check"),
}
COMMANDS = tuple(name for names in SECTIONS.values() for name in names)


class _Commands(click.Group):
    """Imports only the subcommand that is called, and lists the subcommands by job."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in COMMANDS:
            return _load(cmd_name)
        from difflib import get_close_matches

        similar = get_close_matches(cmd_name, COMMANDS, n=1)
        if similar and not ctx.resilient_parsing:
            ctx.fail(f"No such command {cmd_name!r}. Did you mean {similar[0]}?")
        return None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, COMMANDS))
        for title, names in SECTIONS.items():
            rows = [(name.ljust(width), _load(name).get_short_help_str(200)) for name in names]
            with formatter.section(title):
                formatter.write_dl(rows)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except Error as error:
            # Only here is it still known which subcommand ran, and with which store.
            error.message = with_flags(error.message)
            error.hint = with_store(with_flags(error.hint))
            raise


def _load(name: str) -> click.Command:
    module = f"{name}_" if iskeyword(name) else name
    return cast(click.Command, import_module(f"{__name__}.{module}").command)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="runback")
@store_option
def runback() -> None:
    """Record what an AI agent does, then replay it, fork it, resume it or roll it back.

    \b
    Start with:  runback demo
    Then:        runback record -- python agent.py
    """


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115
    try:
        code = runback.main(arguments, "runback", standalone_mode=False)
        sys.stdout.flush()
    except Error as error:
        code = _print_error(error.message, error.hint)
        if isinstance(error, Unavailable):
            code = 3
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else "runback"
        if type(error).__name__ == "NoArgsIsHelpError":
            error.show()
            sys.exit(2)
        code = _print_error(error.format_message(), f"See: {path} --help")
    except (click.Abort, KeyboardInterrupt):
        code = 130
    except BrokenPipeError:
        _drop_output()
        code = 141
    except OSError as error:
        _drop_output()
        place = f" ({error.filename})" if error.filename else ""
        hint = "Check that the working folder exists, and that the output can be written."
        code = _print_error(f"{error.strerror or error}{place}.", hint)
    sys.exit(code or 0)


def _drop_output() -> None:
    """Discards standard output, because Python would fail again when it flushes at exit."""
    with suppress(OSError, ValueError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _print_error(message: str, hint: str) -> int:
    terminal = Terminal(stderr=True)
    terminal.line(text("Error: ", "bold red"), message)
    if hint:
        terminal.line(text(hint, "dim"))
    return 2
