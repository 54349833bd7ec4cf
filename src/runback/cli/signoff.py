from __future__ import annotations

import click

from runback.cli import options, review, review_sections
from runback.cli.terminal import Terminal


@click.command("signoff")
@options.run_argument("run")
@click.option(
    "--owner",
    required=True,
    metavar="NAME",
    help="Name the person who is responsible for the agent.",
)
@click.option("--version", required=True, metavar="TEXT", help="Name the version that is accepted.")
@click.option(
    "--fallback", required=True, metavar="TEXT", help="Say what to do if the agent goes wrong."
)
@options.json_option
@options.store_option
def command(run: str, as_json: bool, **fields: str) -> None:
    """Record that a person accepts the agent as it was in this run.

    The sign-off becomes stale when the agent's model, instructions, tools, policy, data sources
    or acceptance check change.

    \b
    Example:  runback signoff last --owner support-lead --version 1.4 \\
                  --fallback 'Route refunds to the manual queue'
    """
    journal = options.journal()
    found = journal.show(run)
    signoff = journal.signoff(found, **fields)
    if as_json:
        options.print_json({"run": found.id, **signoff.to_json()})
    else:
        review.show(Terminal(), [review_sections.signoff(signoff)])
    Terminal(stderr=True).line(f"The sign-off is appended to run {found.id}.")
