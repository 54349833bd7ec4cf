from __future__ import annotations

import click

from runback.cli import endings, options


@click.command("answer", context_settings={"ignore_unknown_options": True})
@options.run_argument("run")
@click.argument("step")
@click.argument("given", metavar="JSON")
@click.option(
    "--by", required=True, metavar="NAME", help="Record this person as the one who answered."
)
@options.json_option
@options.store_option
def command(run: str, step: str, given: str, by: str, as_json: bool) -> None:
    """Answer a question that the agent asked with runback.ask().

    \b
    Example:  runback answer last ask '"the blue one"' --by ops
    """
    answer = options.read_json("The answer", given)
    endings.report_decision(options.journal().answer(run, step, answer, by=by), "answered", as_json)
