from __future__ import annotations

from functools import partial
from typing import Any

import click

from runback.cli import endings, options
from runback.cli.hints import hint
from runback.cli.terminal import Terminal
from runback.core.errors import Error
from runback.query import formatting


@click.command("record", context_settings={"allow_interspersed_args": False})
@options.new_run_id_option
@options.new_tags_option
@click.option(
    "--identity", metavar="NAME", help="Record that the agent acts on behalf of this user or role."
)
@click.option(
    "--group", metavar="NAME", help="Join this group of runs, which are rolled back together."
)
@click.option(
    "--policy",
    metavar="FILE",
    help="Read the settings from this file instead of the nearest runback.toml.",
)
@click.option("--workspace", metavar="DIR", help="Save the files in this folder at each step.")
@click.option(
    "--each",
    metavar="module:function",
    help="Record each call of this function as a run. Use it for a server.",
)
@click.option(
    "--proxy", is_flag=True, help="Record through the proxy, even if the command starts Python."
)
@options.json_option
@options.store_option
@click.argument("words", nargs=-1, metavar="-- COMMAND...")
def command(
    run_id: str | None,
    tags: dict[str, str],
    each: str | None,
    proxy: bool,
    as_json: bool,
    words: tuple[str, ...],
    **given: Any,
) -> int:
    """Run an agent and record it.

    The agent does not have to import runback, or be written in Python. If a run with the given id
    exists, it is resumed. If that run has finished, its result is printed again.

    \b
    Examples:  runback record --tag ticket=4821 -- python agent.py
               runback record --each app:handle -- uvicorn app:app
    """
    journal = options.journal()
    output = options.agent_output(as_json)
    if each is None:
        record = partial(
            journal.record, words, id=run_id, tags=tags, stdout=output, proxy=proxy, **given
        )
        return endings.report(record, as_json)
    if proxy:
        raise Error("--each records a Python function, which --proxy cannot see.", "Leave one out.")
    if run_id:
        raise Error("--id names one run, and --each makes many.", "Use --tag to find them again.")
    batch = journal.record_each(each, words, tags=tags, stdout=output, **given)
    if as_json:
        options.print_json(batch.to_json())
    recorded = f"Recorded {formatting.count(len(batch.runs), 'run')}. List them with: runback runs"
    Terminal(stderr=True).line(hint(recorded))
    return batch.exit_code
