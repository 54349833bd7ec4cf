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
@click.option("--id", "run_id", metavar="ID", help="The run's id. Default: a random one.")
@options.pairs_option("--tag", "tags", "K=V", "A tag to find the run by. May be repeated.")
@click.option("--identity", metavar="NAME", help="On whose authority the agent acts.")
@click.option("--group", metavar="NAME", help="Runs that work, and are rolled back, together.")
@click.option("--policy", metavar="FILE", help="Settings. Default: the nearest runback.toml.")
@click.option("--workspace", metavar="DIR", help="A folder whose files are saved at each step.")
@click.option("--each", metavar="module:function", help="For servers: each call of it is a run.")
@options.json_option
@options.store_option
@click.argument("words", nargs=-1, metavar="-- COMMAND...")
def command(
    run_id: str | None,
    tags: dict[str, str],
    each: str | None,
    as_json: bool,
    words: tuple[str, ...],
    **given: Any,
) -> int:
    """Run an agent and record it. It need not import runback, nor be Python.

    If the id exists, that run is resumed, or its result is given again.

    \b
    Examples:  runback record --tag ticket=4821 -- python agent.py
               runback record --each app:handle -- uvicorn app:app
    """
    journal, output = options.journal(), options.agent_output(as_json)
    if each is None:
        record = partial(journal.record, words, id=run_id, tags=tags, stdout=output, **given)
        return endings.report(record, as_json)
    if run_id:
        raise Error("--id names one run, and --each makes many.", "Use --tag to find them again.")
    batch = journal.record_each(each, words, tags=tags, stdout=output, **given)
    if as_json:
        options.print_json(batch.to_json())
    recorded = f"Recorded {formatting.count(len(batch.runs), 'run')}. List them with: runback runs"
    Terminal(stderr=True).line(hint(recorded))
    return batch.exit_code
