from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import click

from runback.cli import cohort, gate_report, options
from runback.cli.hints import hint
from runback.cli.terminal import Terminal
from runback.core.errors import Error
from runback.experiments.conversations import RECORDED_ARGUMENTS
from runback.experiments.gate.results import GateReport
from runback.experiments.gate.trials import DIFFERS_UNDER_BASE

EXIT_CODES = {"pass": 0, "fail": 1, "inconclusive": 3}


@click.command("gate", cls=options.CommandAfterArguments)
@click.argument("bundle", required=False)
@options.filter_options
@click.option("--base", metavar="REF", help="Compare with the code of this commit, such as main.")
@options.check_options
@click.option("--sweep", is_flag=True, help="Also sweep each run, and fail on a new finding.")
@click.option(
    "--accept",
    is_flag=True,
    help="Accept the change: rewrite BUNDLE so that its runs are recordings of the new code.",
)
@click.option(
    "--report",
    "report_file",
    metavar="FILE",
    callback=cohort.writable_file,
    help="Write the report as Markdown, for a pull request.",
)
@click.option(
    "--junit",
    "junit_file",
    metavar="FILE",
    callback=cohort.writable_file,
    help="Write the results as JUnit XML.",
)
@cohort.loop_options
@options.yes_option
@options.json_option
@options.store_option
def command(
    bundle: str | None,
    conditions: dict[str, Any],
    base: str | None,
    sweep: bool,
    accept: bool,
    report_file: str | None,
    junit_file: str | None,
    resume: str | None,
    retry: bool,
    yes: bool,
    as_json: bool,
    **given: Any,
) -> int:
    """Test the working tree against recorded runs, and fail if it changes what the agent does.

    Each run is replayed. One that drifts is forked with live model calls, beside a control under
    the code of REF. No effect is performed. Exits with 0 for pass, 1 for fail and 3 for
    inconclusive.

    The runs of a BUNDLE need a COMMAND, in which {args} stands for the arguments of each run. They
    are tested in a temporary store, unless --store names one.

    With --accept, it exits with 0 if every run that drifts was replaced, or else 3.

    \b
    Examples:  runback gate --base HEAD --tag queue=refunds
               runback gate tests/runs.runback --base origin/main -- python agent.py {args}
    """
    meta = click.get_current_context().meta
    words = meta["words"]
    journal = options.journal()
    is_kept = bundle is None or "store" in meta
    if retry and not resume:
        raise Error("--retry is for an experiment that has begun.", "Add: --resume ID")
    if resume and (bundle or conditions or base or sweep or accept or words or given["check"]):
        raise Error(
            "--resume continues the experiment with its original options.",
            "Leave out the bundle, filters, --base, --sweep, --accept, --check and the command.",
        )
    if resume:
        start = partial(journal.resume_gate, resume, retry=retry)
    elif base:
        start = partial(journal.gate, bundle, base=base, command=words, keep=is_kept)
        start = partial(start, sweep=sweep, accept=accept, **conditions)
    else:
        hint_text = "To test the edits that are not committed yet, add: --base HEAD"
        raise Error("A gate needs --base REF, the code before the change.", hint_text)
    with cohort.progress_bar() as progress:
        confirm = partial(_confirm, asks=not yes, can_resume=is_kept and not accept)
        run = partial(start, confirm=confirm, progress=progress, **given)
        report = options.with_consent(run, yes=yes)
    if report_file:
        Path(report_file).write_text(gate_report.as_markdown(report), "utf-8")
    if junit_file:
        Path(junit_file).write_bytes(gate_report.as_junit(report))
    show(report, as_json)
    if given["dry_run"]:
        return 0
    if report.accepted is not None:
        is_whole = not any(each.reason for each in report.accepted)
        return EXIT_CODES["pass" if is_whole else "inconclusive"]
    if bundle and report.verdict == "fail":
        Terminal(stderr=True).line(hint("If the change is intended, add --accept."))
    is_stale = any(row.reason == DIFFERS_UNDER_BASE for row in report.rows)
    if is_stale and words and RECORDED_ARGUMENTS not in words:
        advice = f"If each run needs its own arguments, end the command with {RECORDED_ARGUMENTS}."
        Terminal(stderr=True).line(hint(advice))
    _suggest(report, is_kept=is_kept, is_stale=is_stale)
    return EXIT_CODES[report.verdict]


def show(report: GateReport, as_json: bool) -> None:
    if as_json:
        options.print_json(report.to_json())
    else:
        gate_report.show(report)


def _confirm(report: GateReport, *, asks: bool, can_resume: bool) -> None:
    if not (report.estimate and report.estimate.model_calls):
        return
    notes = Terminal(stderr=True)
    notes.line(f"Experiment {report.id}: {gate_report.estimate(report)}")
    if can_resume:
        notes.line(hint(f"If it is interrupted: runback gate --resume {report.id}"))
    options.confirm_spending(asks=asks)


def _suggest(report: GateReport, *, is_kept: bool, is_stale: bool) -> None:
    notes = Terminal(stderr=True)
    forked = [row for row in report.rows if row.result == "changed" and row.forks]
    if not is_kept:
        if forked or report.verdict == "inconclusive":
            notes.line(hint("To keep the forks, and to be able to resume, add --store DIR."))
    elif report.verdict == "inconclusive" and not is_stale:
        notes.line(hint(f"To continue: runback gate --resume {report.id} --retry"))
    elif forked:
        notes.line(hint(f"See one change with: runback diff {forked[0].run} {forked[0].forks[0]}"))
