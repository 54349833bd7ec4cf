from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from runback.cli import cohort, options
from runback.cli.hints import hint, with_store
from runback.cli.terminal import Terminal, text
from runback.cli.verdicts import EXIT_CODES
from runback.core.settings import CheckSpec
from runback.experiments.sweep.regression import bundle_beside, name_for
from runback.experiments.sweep.report import Case, Finding, Sweep
from runback.query import formatting
from runback.query.summaries import some_of


@click.command("sweep", cls=options.CommandAfterArguments)
@options.run_argument("runs", nargs=-1, required=True, metavar="RUN...")
@click.option(
    "--faults",
    metavar="KIND,...",
    help="Try only these faults: error, timeout, 429, 500, empty, cut_off, malformed, denied, "
    "lost_answer, die_before, die_after or reorder.",
)
@click.option("--at", metavar="STEP", help="Try only this step, and the steps inside it.")
@options.check_options
@click.option("--offline", is_flag=True, help="Never ask the model.")
@cohort.bound_options
@click.option("--dry-run", is_flag=True, help="Only list the faults, and estimate the cost.")
@click.option(
    "--write-test",
    metavar="FILE",
    help="Write a pytest file with a test for each finding, and the runs beside it.",
)
@click.option(
    "--yes",
    is_flag=True,
    help="Ask the model where the recording has no answer, and run the agent again even if that "
    "may repeat real work.",
)
@options.json_option
@options.store_option
def command(
    runs: tuple[str, ...],
    faults: str | None,
    write_test: str | None,
    yes: bool,
    as_json: bool,
    **given: Any,
) -> int:
    """Try every fault at every step of a good run, and find what the agent would get wrong.

    No effect is performed, and no service is called. The model is asked only with your consent,
    after an estimate. Exits with 1 if there are findings, and with 3 if no case could be covered.

    \b
    Examples:  runback sweep last
               runback sweep last --at refund --faults lost_answer,timeout
    """
    journal = options.journal()
    words = click.get_current_context().meta["words"]
    if write_test:
        bundle_beside(Path(write_test))
    with cohort.progress_bar() as progress:
        start = partial(
            journal.sweep,
            runs,
            faults=() if faults is None else faults,
            command=words,
            confirm=partial(_confirm, yes=yes),
            progress=progress,
            **given,
        )
        sweep = options.with_consent(start, yes=yes)
    repeat = [*_check_words(given["check"]), *(("--", *words) if words else ())]
    report(sweep, as_json, repeat=None if write_test else repeat)
    if write_test and sweep.findings:
        journal.write_tests(sweep, write_test)
        Terminal(stderr=True).line(f"Wrote {write_test}. Run it with: pytest {write_test}")
    elif write_test:
        Terminal(stderr=True).line("There is no finding, so no test was written.")
    if sweep.findings:
        return 1
    return EXIT_CODES["unverifiable"] if sweep.verdict == "not covered" else 0


def _check_words(check: CheckSpec | None) -> list[str]:
    if check is None:
        return []
    if check.judge and not check.name:
        return ["--judge", check.judge, *(("--judge-model", check.model) if check.model else ())]
    return ["--check", str(check.name or check.expression or check.command)]


def _confirm(so_far: Sweep, *, yes: bool) -> bool:
    if not (yes or options.can_ask()):
        return False
    Terminal(stderr=True).line(_model_estimate(so_far))
    return yes or click.confirm("Ask the model?", default=False, err=True)


def _model_estimate(sweep: Sweep) -> str:
    count = formatting.count(sum(case.cause == "model" for case in sweep.not_covered), "case")
    return (
        f"Asking the model for {count} would take about {cohort.spending_in_words(sweep.estimate)}."
    )


def report(sweep: Sweep, as_json: bool, *, repeat: Sequence[str] | None = ()) -> None:
    """`repeat` holds the words that a command for one finding needs, or None to suggest none."""
    if as_json:
        options.print_json(sweep.to_json())
        return
    terminal = Terminal()
    if sweep.verdict == "planned":
        _print_plan(terminal, sweep)
        return
    verdict = formatting.count(len(sweep.findings), "finding") if sweep.findings else sweep.verdict
    terminal.line(text(f"Sweep {sweep.id} of {some_of(list(sweep.runs))}: {verdict}", "bold"))
    for number, finding in enumerate(sweep.findings, 1):
        terminal.line(f"\n{number}. ", text(finding.kind, "bold red"), f": {finding.summary}")
        terminal.fields(_fields(finding, repeat))
    cases = len(sweep.covered) + len(sweep.not_covered)
    forks = formatting.count(sweep.forks, "fork")
    terminal.line(
        f"\nCovered {len(sweep.covered)} of {formatting.count(cases, 'case')} in {forks}."
    )
    terminal.line(
        f"Taken to be effects: {some_of(list(sweep.effects)) if sweep.effects else 'none'}."
    )
    if sweep.checked_with:
        terminal.line(f"Checked with: {formatting.one_line(sweep.checked_with)}")
    if sweep.spent.model_calls:
        terminal.line(f"Spent {cohort.spending_in_words(sweep.spent)}.")
    _print_not_covered(terminal, sweep)


def _fields(finding: Finding, repeat: Sequence[str] | None) -> list[tuple[str, str | None]]:
    fields: list[tuple[str, str | None]] = [
        ("when", f"{finding.fault} at step {finding.step} ({finding.name})"),
        ("also", some_of(list(map(_case, finding.also))) if finding.also else None),
        ("code", short_place(finding.place)),
        ("cure", finding.cure),
        ("see it", with_store(shlex.join(["runback", "show", finding.fork]))),
    ]
    if repeat is None:
        return fields
    words = ["runback", "sweep", finding.run, "--at", str(finding.step), "--faults", finding.fault]
    if finding.needs_model:
        words.append("--yes")
    words += ["--write-test", f"tests/test_{name_for(finding)}.py", *repeat]
    return [*fields, ("test it", with_store(shlex.join(words)))]


def _case(case: Case) -> str:
    return f"{case.fault} at step {case.step}"


def short_place(place: str | None) -> str | None:
    return place and place.removeprefix(os.getcwd() + os.sep)


def _print_not_covered(terminal: Terminal, sweep: Sweep) -> None:
    reasons = ((case.run, case.reason) for case in sweep.not_covered)
    for line in cohort.counted_reasons(reasons, "--json"):
        terminal.line(text("Not covered, ", "yellow"), line)
    if any(case.cause == "model" for case in sweep.not_covered):
        terminal.line(hint(f"{_model_estimate(sweep)} To do that, add --yes."))


def _print_plan(terminal: Terminal, sweep: Sweep) -> None:
    by_step: dict[tuple[str, str, str], list[str]] = {}
    for case in sweep.planned:
        by_step.setdefault((case.run, str(case.step), case.name), []).append(case.fault)
    rows = ([*step, ", ".join(faults)] for step, faults in by_step.items())
    terminal.table(("RUN", "STEP", "NAME", "FAULTS"), rows)
    cases = formatting.count(len(sweep.planned), "case")
    terminal.line(f"\n{cases}, and one more for each fault after which the agent retries.")
    if sweep.estimate.model_calls:
        terminal.line(f"If all needed the model: about {cohort.spending_in_words(sweep.estimate)}.")
