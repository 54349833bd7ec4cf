from __future__ import annotations

from collections.abc import Iterator

import click
from rich.text import Text

from runback.cli import cohort, options
from runback.cli.terminal import Terminal, text, word
from runback.core.errors import Error
from runback.query import formatting


@click.command("experiments")
@click.argument("experiment", metavar="[ID]", required=False)
@cohort.csv_option
@options.json_option
@options.store_option
def command(experiment: str | None, csv_file: str | None, as_json: bool) -> None:
    """List the stored cohorts, or report on one.

    \b
    Example:  runback experiments last --csv results.csv
    """
    journal = options.journal()
    if experiment is not None:
        return cohort.report(journal.experiment(experiment), csv_file, as_json)
    if csv_file:
        raise Error("--csv is for one experiment.", "Give its id, or: last")
    found = journal.experiments()
    if as_json:
        return options.print_json([{**each.to_json(), "rows": None} for each in found])
    if not found:
        return Terminal(stderr=True).line(f"No experiments in {journal.url} yet.")
    rows: Iterator[list[Text | str]] = (
        [
            text(each.id, "bold"),
            word(each.verdict),
            *map(
                str,
                (each.improved, each.regressed, each.unchanged, each.unverifiable, each.pending),
            ),
            "; ".join(map(formatting.change, each.changed)),
        ]
        for each in found
    )
    counts = "IMPROVED", "REGRESSED", "UNCHANGED", "UNVERIFIABLE", "PENDING"
    return Terminal().table(("EXPERIMENT", "VERDICT", *counts, "CHANGE"), rows)
