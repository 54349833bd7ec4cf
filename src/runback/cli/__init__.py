"""The `runback` command. One file for each subcommand; errors are printed here and nowhere else."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from difflib import get_close_matches
from importlib import import_module
from keyword import iskeyword
from typing import NoReturn, cast

import click

from runback.cli.hints import with_flags, with_store
from runback.cli.options import store_option
from runback.cli.terminal import Terminal, text
from runback.core.errors import Error, Unavailable

COMMANDS = (
    *("demo", "record", "runs", "show", "replay", "fork", "diff", "cohort", "experiments", "blame"),
    *("pause", "resume", "inbox", "settle", "approve", "reject", "answer", "rollback", "restore"),
    *("review", "note", "signoff", "scorecard", "audit", "claims"),
    *("import", "export", "copy", "prune", "pin", "check", "ui", "proxy"),
)


class _Commands(click.Group):
    """Loads only the command that is called."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in COMMANDS:
            module = import_module(f"{__name__}.{cmd_name}{'_' * iskeyword(cmd_name)}")
            return cast(click.Command, module.command)
        if not ctx.resilient_parsing and (close := get_close_matches(cmd_name, COMMANDS, n=1)):
            ctx.fail(f"No such command {cmd_name!r}. Did you mean {close[0]}?")
        return None

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except Error as error:
            error.message = with_flags(error.message)
            error.hint = with_store(with_flags(error.hint))
            raise


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="runback")
@store_option
def runback() -> None:
    """A flight recorder and a save button for AI agents.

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
        code = _complain(error.message, error.hint)
        code = 3 if isinstance(error, Unavailable) else code
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else "runback"
        if type(error).__name__ == "NoArgsIsHelpError":
            error.show()
            sys.exit(2)
        code = _complain(error.format_message(), f"See: {path} --help")
    except (click.Abort, KeyboardInterrupt):
        code = 130
    except BrokenPipeError:
        _drop_output()
        code = 141
    except OSError as error:
        _drop_output()
        place = f" ({error.filename})" if error.filename else ""
        hint = "Check the working folder, and where the output goes."
        code = _complain(f"{error.strerror or error}{place}.", hint)
    sys.exit(code or 0)


def _drop_output() -> None:
    """Python would otherwise fail again when it flushes at exit."""
    with suppress(OSError, ValueError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _complain(message: str, hint: str) -> int:
    terminal = Terminal(stderr=True)
    terminal.line(text("Error: ", "bold red"), message)
    if hint:
        terminal.line(text(hint, "dim"))
    return 2
