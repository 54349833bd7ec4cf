from __future__ import annotations

import click

from runback.cli import cohort, gate, options, sweep
from runback.cli.styled import Text
from runback.cli.terminal import Terminal, text, word
from runback.core.errors import Error
from runback.experiments.cohort import Cohort
from runback.experiments.gate.results import GateReport
from runback.experiments.sweep.report import Sweep
from runback.query import formatting


@click.command("experiments")
@click.argument("experiment", metavar="[ID]", required=False)
@cohort.csv_option
@options.json_option
@options.store_option
def command(experiment: str | None, csv_file: str | None, as_json: bool) -> None:
    """List the stored cohorts, gates and sweeps, or show the report of one.

    \b
    Example:  runback experiments last --csv results.csv
    """
    journal = options.journal()
    if experiment is not None:
        report = journal.experiment(experiment)
        if isinstance(report, Cohort):
            cohort.report(report, csv_file, as_json)
        elif csv_file:
            raise Error("--csv is for a cohort.", "Use --json instead.")
        elif isinstance(report, Sweep):
            sweep.report(report, as_json, repeat=None)
        else:
            gate.show(report, as_json)
        return
    if csv_file:
        raise Error("--csv is for one experiment.", "Give its id, or: last")
    found = journal.experiments()
    if as_json:
        options.print_json([{**each.to_json(), "rows": None} for each in found])
    elif found:
        counts = "IMPROVED", "REGRESSED", "UNCHANGED", "UNVERIFIABLE", "PENDING"
        Terminal().table(("EXPERIMENT", "VERDICT", *counts, "CHANGE"), map(_row, found))
    else:
        Terminal(stderr=True).line(f"No experiments in {journal.url} yet.")


def _row(each: Cohort | GateReport | Sweep) -> list[Text | str]:
    if isinstance(each, Sweep):
        found = formatting.count(len(each.findings), "finding")
        summary = f"sweep of {formatting.count(len(each.runs), 'run')}: {found}"
        unverifiable = str(len(each.not_covered))
        return [text(each.id, "bold"), word(each.verdict), "", "", "", unverifiable, "", summary]
    if isinstance(each, GateReport):
        regressed, unchanged = each.changed - each.improved, each.identical + each.equivalent
        counts = each.improved, regressed, unchanged, each.unverifiable, each.pending
        change = f"gate against {each.base[:10]}" if each.base else "gate"
        return [text(each.id, "bold"), word(each.verdict), *map(str, counts), change]
    counts = each.improved, each.regressed, each.unchanged, each.unverifiable, each.pending
    changes = "; ".join(map(formatting.change, each.changed))
    return [text(each.id, "bold"), word(each.verdict), *map(str, counts), changes]
