from __future__ import annotations

import click

from runback.cli import endings, options
from runback.core.errors import Error
from runback.runtime.extensions.rollback.compensation import NOT_DONE


@click.command("settle")
@options.run_argument("run")
@click.argument("step")
@click.option(
    "--done", metavar="JSON|@FILE", help="Declare that the effect happened, with this result."
)
@click.option(
    "--not-done", is_flag=True, help="Declare that the effect did not happen, so it may run again."
)
@click.option(
    "--undone",
    is_flag=True,
    help="Declare that you undid, by hand, an effect that a rollback left.",
)
@click.option("--keep", is_flag=True, help="Keep an effect that a rollback left.")
@click.option("--by", metavar="NAME", help="Record this name instead of your login name.")
@click.option(
    "--replace", is_flag=True, help="Replace an earlier settlement. Both stay in the history."
)
@options.json_option
@options.store_option
def command(
    run: str,
    step: str,
    done: str | None,
    not_done: bool,
    undone: bool,
    keep: bool,
    by: str | None,
    replace: bool,
    as_json: bool,
) -> None:
    """Declare whether an interrupted effect happened.

    Also use it to close an effect that a rollback could not undo.

    \b
    Examples:  runback settle last refund --done '{"id": "re_81"}'
               runback settle last 7 --not-done --by ops
               runback settle last send_email --keep
    """
    if sum((done is not None, not_done, undone, keep)) != 1:
        raise Error(
            "Give either --done JSON or --not-done, or after a rollback --undone or --keep.",
            "See: runback settle --help",
        )
    if undone or keep:
        closed = options.journal().close_leftover(run, step, undone=undone, by=by)
        endings.report_decision(closed, "undone by hand" if undone else "kept", as_json)
        return
    result = NOT_DONE if done is None else options.read_json("--done", done)
    settled = options.journal().settle(run, step, result, by=by, replace=replace)
    endings.report_decision(
        settled, "settled as not done" if not_done else "settled as done", as_json
    )
