from __future__ import annotations

import click

from runback.cli import endings, options


@click.command("approve")
@options.run_argument("run")
@click.argument("step")
@click.option("--by", required=True, metavar="NAME", help="Record this person as the approver.")
@click.option(
    "--args",
    "edits",
    metavar="JSON",
    help="Replace some of the call's arguments with these values.",
)
@options.json_option
@options.store_option
def command(run: str, step: str, by: str, edits: str | None, as_json: bool) -> None:
    """Approve a waiting call.

    The call runs once, with exactly the approved arguments, when you resume the run.

    \b
    Examples:  runback approve last send_email --by ops
               runback approve last refund --by ops --args '{"cents": 5000}'
    """
    args = None if edits is None else options.read_json("--args", edits)
    endings.report_decision(
        options.journal().approve(run, step, by=by, args=args), "approved", as_json
    )
