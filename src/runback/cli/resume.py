from __future__ import annotations

from functools import partial

import click

from runback.cli import endings, options, rollback
from runback.query import status


@click.command("resume")
@options.run_argument("run")
@options.checkpoint_option
@options.yes_option
@options.json_option
@options.store_option
@options.command_argument
def command(
    run: str, from_checkpoint: bool, yes: bool, as_json: bool, words: tuple[str, ...]
) -> int:
    """Continue a run that crashed, failed, is waiting or was rolled back.

    Finished steps return their recorded results, and the rest run for real. If a rollback was
    interrupted, that rollback is finished instead.

    Exits with the agent's own code, with 75 if the run waits for a person, or with 1 if the agent
    no longer does what was recorded.

    \b
    Example:  runback resume last
    """
    journal = options.journal()
    output = options.agent_output(as_json)
    found = journal.show(run)
    if status.is_rolling_back(found):
        return rollback.report(journal.rollback(found, command=words), as_json)
    resume = partial(
        journal.resume, found, from_checkpoint=from_checkpoint, command=words, stdout=output
    )
    return endings.report(partial(options.with_consent, resume, yes=yes), as_json)
