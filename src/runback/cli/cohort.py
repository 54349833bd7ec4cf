from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click

from runback.cli import options
from runback.cli.changes import CONFOUNDED, change_options
from runback.cli.hints import hint, with_flags, with_store
from runback.cli.styled import Text
from runback.cli.terminal import Terminal, join, text, word
from runback.cli.verdicts import EXIT_CODES, fork_cautions, name_contained, name_guards
from runback.core.errors import Error
from runback.experiments.checks import Agreement, Weakness
from runback.experiments.cohort import Cohort
from runback.query import formatting
from runback.query.cost import Spending

_SHOWN = 5
_POSITIVE = click.FloatRange(0, min_open=True)


def writable_file(_: click.Context, option: click.Parameter, file: str | None) -> str | None:
    if file and Path(file).is_dir():
        raise Error(f"{file} is a folder.", f"Give {option.opts[0]} a file's name.")
    if file and not Path(file).parent.is_dir():
        raise Error(f"There is no folder for {file}.", "Create it, or choose another path.")
    return file


csv_option = click.option(
    "--csv",
    "csv_file",
    metavar="FILE",
    callback=writable_file,
    help="Write a CSV file with one line for each run.",
)


bound_options = options.combined(
    click.option("--budget", type=_POSITIVE, metavar="COST", help="Stop at about this cost."),
    click.option(
        "--max-tokens", type=click.IntRange(1), metavar="N", help="Stop at about this many tokens."
    ),
    click.option(
        "--rate", type=_POSITIVE, metavar="N", help="Make at most this many model calls a minute."
    ),
    options.engine_options,
)
loop_options = options.combined(
    bound_options,
    click.option("--dry-run", is_flag=True, help="Only estimate the cost."),
    click.option("--resume", metavar="ID", help="Continue this experiment."),
    click.option(
        "--retry", is_flag=True, help="With --resume, try again the runs that were not judged."
    ),
)
"""The bounds, engines and resumption that every experiment over many runs has."""


@click.command("cohort")
@options.experiment_filter_options
@click.option("--at", metavar="STEP", help="Fork each run just before this step.")
@change_options
@options.check_options
@loop_options
@csv_option
@options.checkpoint_option
@options.yes_option
@options.json_option
@options.store_option
@options.command_argument
def command(
    resume: str | None,
    retry: bool,
    csv_file: str | None,
    as_json: bool,
    yes: bool,
    words: tuple[str, ...],
    changes: dict[str, Any],
    conditions: dict[str, Any],
    **given: Any,
) -> int:
    """Try one change on many runs, and count the runs that it fixes and breaks.

    \b
    Example:  runback cohort --tag queue=refunds --at get_policy \\
                  --tool get_policy=fixes:get_policy --check 'python check.py'
    """
    journal = options.journal()
    plan: dict[str, Any] = {name: given.pop(name) for name in ("at", "from_checkpoint")}
    plan |= {"command": words, **conditions, **changes}
    if retry and not resume:
        raise Error("--retry is for an experiment that has begun.", "Add: --resume ID")
    if resume and (any(plan.values()) or given["check"]):
        raise Error(
            "--resume continues the experiment with its original options.",
            "Leave out the filters, the changes and --check.",
        )
    has_start = plan["at"] is not None or changes.get("fresh") or words
    if not resume and (given["check"] is None or not has_start):
        raise Error("A cohort needs --at STEP and --check CHECK.", "See: runback cohort --help")
    start = partial(journal.cohort, **plan)
    if resume:
        start = partial(journal.resume_cohort, resume, retry=retry)
    with progress_bar() as progress:
        confirm = partial(_confirm, asks=not yes)
        run = partial(start, confirm=confirm, progress=progress, **given)
        cohort = options.with_consent(run, yes=yes)
    report(cohort, csv_file, as_json)
    if cohort.pending and not given["dry_run"]:
        Terminal(stderr=True).line(
            "The budget did not cover the rest. To continue, use --resume with a new budget."
        )
    is_judged = given["dry_run"] or cohort.unverifiable < len(cohort.rows)
    return 0 if is_judged else EXIT_CODES["unverifiable"]


def _confirm(cohort: Cohort, *, asks: bool) -> None:
    notes = Terminal(stderr=True)
    notes.line(f"Experiment {cohort.id}: {_estimate(cohort)}")
    notes.line(hint(f"If it is interrupted: runback cohort --resume {cohort.id}"))
    options.confirm_spending(asks=asks)


@contextmanager
def progress_bar() -> Iterator[Callable[[int, int], object]]:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    bar = Progress(console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("Forking")

    def update(done: int, total: int) -> None:
        bar.start()
        bar.update(task, completed=done, total=total)

    try:
        yield update
    finally:
        if bar.live.is_started:
            bar.stop()


def report(cohort: Cohort, csv_file: str | None, as_json: bool) -> None:
    if csv_file:
        Path(csv_file).write_text(cohort.to_csv(), "utf-8", errors="replace", newline="")
    terminal = Terminal()
    if as_json:
        options.print_json(cohort.to_json())
    elif cohort.estimate and cohort.pending:
        terminal.line(_estimate(cohort))
    else:
        runs = formatting.count(len(cohort.rows), "run")
        terminal.line(text(f"Experiment {cohort.id}: {runs}, at {cohort.at}", "bold"))
        terminal.fields(_fields(cohort))
        name_contained(terminal, cohort.contained)
        name_guards(terminal, cohort.guard, cohort.file_guard)


def _fields(cohort: Cohort) -> Iterator[tuple[str, Text | str | None]]:
    resume = f"runback cohort --resume {cohort.id}"
    regressions = [str(row.fork) for row in cohort.rows if row.result == "regressed"]
    yield "changed", "\n".join(_changes(cohort))
    yield (
        "check",
        "\n".join(about_check(cohort.checked_with, cohort.weakness, cohort.agreement)) or None,
    )
    yield "improved", str(cohort.improved)
    yield "regressed", "  ".join([str(cohort.regressed), *regressions[:_SHOWN]])
    yield "unchanged", str(cohort.unchanged)
    reasons = counted_reasons((row.run, row.reason) for row in cohort.rows)
    if reasons:
        reasons.append(with_store(f"Once that is fixed: {resume} --retry"))
    yield "unverifiable", "\n".join([str(cohort.unverifiable), *reasons])
    if cohort.withheld:
        yield "withheld", _withheld(cohort)
    left = counted_reasons((row.run, row.left_trace) for row in cohort.rows)
    yield "left the trace", "\n".join(left) or None
    yield from fork_cautions(cohort.ran_contained, cohort.from_original_world)
    if cohort.pending:
        yield "pending", with_store(f"{cohort.pending}. Continue with: {resume}")
    rerun, improved, regressed = cohort.control.values()
    if rerun:
        effect = f"improved {improved} and regressed {regressed}"
        yield "control", f"with nothing changed, running {rerun} again {effect}"
    no_control = counted_reasons((row.run, row.control_reason) for row in cohort.rows)
    yield "no control", "\n".join(no_control) or None
    shift = formatting.shift(cohort.difference)
    yield "verdict", join(word(cohort.verdict, "bold"), f": passes {shift}")
    yield "why", cohort.reason.replace(". ", ".\n")
    yield "before", spending_in_words(cohort.before)
    yield "after", spending_in_words(cohort.after)
    yield "spent", spending_in_words(cohort.spent)


def about_check(
    label: str | None, weakness: Weakness | None, agreement: Agreement | None
) -> list[str]:
    """Returns the lines that name an experiment's check, and say how far it can be trusted."""
    lines = [formatting.one_line(label)] if label else []
    if weakness and weakness.warning:
        lines.append(weakness.warning)
    if agreement:
        lines.append(agreement.summary)
    return lines


def _changes(cohort: Cohort) -> Iterator[str]:
    yield from map(formatting.change, cohort.changed)
    if edited := sum(row.is_code_edited for row in cohort.rows):
        yield f"the code, since {edited} of the runs were recorded"
    if cohort.confounded:
        yield CONFOUNDED


def _withheld(cohort: Cohort) -> str:
    lines = [
        f"{cohort.withheld} stopped at a new effect, and count only if the check could tell.",
        "To continue, give the effect a simulate= function or --tool.",
    ]
    settings = {(row.setting, row.setting_place) for row in cohort.rows if row.setting}
    for setting, place in sorted(settings)[:_SHOWN]:
        lines.append(f"If the tool only reads, put this line {place}: {setting}")
    return "\n".join(lines)


def counted_reasons(reasons: Iterable[tuple[str, str | None]], flag: str = "--csv") -> list[str]:
    """Returns the most common reasons, each with the number of runs that it applies to."""
    counts = Counter(
        re.sub(rf"^Run {re.escape(run)} (.*?)(?: Its last step is .*)?$", r"The run \1", reason)
        for run, reason in reasons
        if reason
    )
    shown = counts.most_common(_SHOWN)
    rest = counts.total() - sum(count for _, count in shown)
    lines = [f"{count}: {with_flags(reason)}" for reason, count in shown]
    if rest:
        lines.append(f"{rest}: others, see {flag}")
    return lines


def _estimate(cohort: Cohort) -> str:
    assert cohort.estimate
    runs = formatting.count(cohort.pending, "run")
    return f"{runs} to try, for about {spending_in_words(cohort.estimate)}, control forks included."


def spending_in_words(spending: Spending) -> str:
    tokens = "tokens not known" if spending.tokens is None else f"{spending.tokens:,} tokens"
    cost = "cost not known" if spending.cost is None else f"cost {spending.cost:,.4f}"
    calls = formatting.count(spending.model_calls, "model call")
    return f"{calls}, {tokens}, {cost}, {formatting.duration(spending.seconds)} in steps"
