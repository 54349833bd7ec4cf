from __future__ import annotations

from functools import partial

import click

from runback.cli import options
from runback.cli.verdicts import EXIT_CODES, report


@click.command("replay")
@options.run_argument("run")
@click.option(
    "--live",
    is_flag=True,
    help="Also run each read for real, and report the results that differ from the recording.",
)
@click.option(
    "--strict",
    is_flag=True,
    help="Count any difference in standard output as drift, even an added line. Without this, "
    "a line that your code printed and that is now changed or missing still counts.",
)
@click.option(
    "--break",
    "break_at",
    metavar="STEP",
    help="Open the debugger (PYTHONBREAKPOINT, or else pdb) in your code, just before this step.",
)
@options.yes_option
@options.json_option
@options.store_option
@options.command_argument
def command(
    run: str,
    live: bool,
    strict: bool,
    break_at: str | None,
    yes: bool,
    as_json: bool,
    words: tuple[str, ...],
) -> int:
    """Run the agent offline against a recording, and check that it does the same.

    Exits with 0 for match, 1 for drift and 3 for unverifiable.

    \b
    Examples:  runback replay last
               runback replay last --break refund
               runback replay last -- python agent_v2.py
    """
    output = options.agent_output(as_json)
    again = partial(
        options.journal().replay,
        run,
        live=live,
        strict=strict,
        break_at=break_at,
        command=words,
        stdout=output,
    )
    replay = options.with_consent(again, yes=yes)
    if as_json:
        options.print_json(replay.to_json())
        return EXIT_CODES[replay.verdict]
    return report(replay)
