from __future__ import annotations

import click

from runback.cli import endings, options
from runback.core.errors import Error
from runback.runtime.extensions.rollback.compensation import NOT_DONE


@click.command("settle")
@options.run_argument("run")
@click.argument("step")
@click.option("--done", metavar="JSON|@FILE", help="It took place, with this result.")
@click.option("--not-done", is_flag=True, help="It did not, so it may be run.")
@click.option("--undone", is_flag=True, help="A rollback left it, and you have undone it by hand.")
@click.option("--keep", is_flag=True, help="A rollback left it, and it is to stay.")
@click.option("--by", metavar="NAME", help="Who decides. Default: your login name.")
@click.option("--replace", is_flag=True, help="Overrule an earlier settlement. Both stay visible.")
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
    """Say what became of an effect in doubt, or of what a rollback has left.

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
        endings.ruled(closed, "undone by hand" if undone else "kept", as_json)
        return
    result = NOT_DONE if done is None else options.read_json("--done", done)
    settled = options.journal().settle(run, step, result, by=by, replace=replace)
    endings.ruled(settled, "settled as not done" if not_done else "settled as done", as_json)
