"""Adapts the library's messages to the command line, so that what they suggest works as printed."""

from __future__ import annotations

import re
import shlex

import click

from runback.cli.styled import Text
from runback.cli.terminal import Terminal, text
from runback.store import locate
from runback.store.addresses import is_url

HOW_TO_SETTLE = (
    "First check in the real system whether the effect happened.\n"
    "If it did, use --done, where JSON is the result that the tool would have returned.\n"
    "If it did not, use --not-done, and a resume runs it."
)
_BEFORE_A_COMMAND = re.compile(r"(?:^|(?<=: )|(?<=or ))runback (?=[a-z]+\b(?! --help))", re.M)


def with_flags(message: object) -> str:
    """Returns a library message with its Python keywords as the current command's flags."""
    from runback.query.flags import as_flags

    context = click.get_current_context(silent=True)
    if context is None:
        # The pytest plugin shares some reports, and its users do write Python.
        return str(message)
    return as_flags(str(message), context.invoked_subcommand or context.info_name)


def with_store(advice: str) -> str:
    """Adds this command's `--store`, without any password, to each command in the advice."""
    context = click.get_current_context(silent=True)
    given = context.meta.get("store") if context else None
    if not given or not _BEFORE_A_COMMAND.search(advice):
        return advice
    store = shlex.quote(locate(given) if is_url(given) else given)
    return _BEFORE_A_COMMAND.sub(lambda _: f"runback --store {store} ", advice)


def hint(advice: str) -> Text:
    """Returns a suggested next step, ready to print."""
    return text(with_store(with_flags(advice)), "dim")


def print_next_step(terminal: Terminal, advice: str | None) -> None:
    """Prints what the reader of a report should do next, if anything."""
    if advice:
        terminal.line(text("Next: ", "bold"), with_store(with_flags(advice)))
