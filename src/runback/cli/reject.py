from __future__ import annotations

import click

from runback.cli import endings, options


@click.command("reject")
@options.run_argument("run")
@click.argument("step")
@click.option(
    "--by", required=True, metavar="NAME", help="Record this person as the one who rejected it."
)
@click.option("--reason", required=True, metavar="TEXT", help="Give the agent this reason.")
@options.json_option
@options.store_option
def command(run: str, step: str, by: str, reason: str, as_json: bool) -> None:
    """Reject a waiting call.

    When you resume the run, the call raises runback.Denied instead of running.

    \b
    Example:  runback reject last send_email --by ops --reason "It was sent already."
    """
    endings.report_decision(
        options.journal().reject(run, step, by=by, reason=reason), "rejected", as_json
    )
