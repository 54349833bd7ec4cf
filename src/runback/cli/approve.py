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
@click.option("--withdraw", is_flag=True, help="Take back an approval that has not been used yet.")
@options.json_option
@options.store_option
def command(run: str, step: str, by: str, edits: str | None, withdraw: bool, as_json: bool) -> None:
    """Approve a waiting call.

    The call runs once, with exactly the approved arguments, when you resume the run.

    \b
    Examples:  runback approve last send_email --by ops
               runback approve last refund --by ops --args '{"cents": 5000}'
               runback approve last refund --by ops --withdraw
    """
    if withdraw and edits is not None:
        raise click.UsageError("--withdraw takes no --args. Withdraw first, then approve again.")
    if withdraw:
        waiting = options.journal().withdraw_approval(run, step, by=by)
        endings.report_decision(waiting, "no longer approved", as_json)
        return
    args = None if edits is None else options.read_json("--args", edits)
    endings.report_decision(
        options.journal().approve(run, step, by=by, args=args), "approved", as_json
    )
