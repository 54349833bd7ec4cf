from __future__ import annotations

import shlex
from functools import partial
from typing import Any

import click

from runback.cli import options
from runback.cli.hints import hint, with_flags
from runback.cli.terminal import Terminal, text
from runback.cli.verdicts import EXIT_CODES, fork_cautions, name_contained, name_guards
from runback.core.compare.difference import first_difference
from runback.core.errors import Error
from runback.experiments.blame import Blame, Culprit, Probe
from runback.experiments.defaults import BLAME_SAMPLES
from runback.query import formatting

_SHOWN = 8


@click.command("blame")
@options.run_argument("run")
@options.check_options
@click.option(
    "--against", metavar="RUN", help="Use the results of this passing run instead of new ones."
)
@click.option("--model", metavar="NAME[@URL]", help="For an imported run, ask this model.")
@click.option(
    "--max-samples",
    type=click.IntRange(1),
    default=BLAME_SAMPLES,
    show_default=True,
    metavar="N",
    help="Run at most this many forks.",
)
@click.option("--allow-effects", is_flag=True, help="Perform new effects for real, in every fork.")
@options.engine_options
@options.yes_option
@options.json_option
@options.store_option
@options.command_argument
def command(run: str, yes: bool, as_json: bool, words: tuple[str, ...], **given: Any) -> int:
    """Find the step that makes a run fail a check.

    Runback forks the run at different steps, and runs its model calls and reads again, until it is
    clear which step decides the failure. For an imported run, name a model with --model.

    Exits with 0 if it finds the step, and otherwise with 3.

    \b
    Examples:  runback blame last --check 'python check.py'
               runback blame last --check 'python check.py' --against yesterday
    """
    from rich.console import Console

    if given["check"] is None:
        raise Error(
            "Blame needs --check or --judge, to tell whether a run fails.",
            "See: runback blame --help",
        )
    status = Console(stderr=True).status("")

    def progress(done: int, most: int) -> None:
        status.update(f"Searching: {done} of at most {most} forks")
        status.start()

    shown = progress if status.console.is_terminal else None
    start = partial(options.journal().blame, run, command=words, progress=shown, **given)
    try:
        blame = options.with_consent(start, yes=yes)
    finally:
        status.stop()
    if as_json:
        options.print_json(blame.to_json())
    else:
        report(Terminal(), blame)
    return EXIT_CODES["unverifiable"] if blame.step is None else 0


def report(terminal: Terminal, blame: Blame) -> None:
    terminal.line(text(f"Blame of {blame.run}", "bold"))
    terminal.line(text(with_flags(blame.reason), "yellow" if blame.step is None else "bold"))
    if not blame.samples:
        return
    suspects = ", ".join(map(str, blame.suspects[:_SHOWN]))
    if len(blame.suspects) > _SHOWN:
        suspects += ", …"
    left_out = "\n".join(f"{count}: {reason}" for reason, count in blame.unverifiable.items())
    withheld = f"{blame.withheld} stopped at a new effect, and were checked as far as they got"
    spent = (
        f"{formatting.count(blame.probes, 'position')}, {formatting.count(blame.samples, 'fork')}"
    )
    terminal.fields(
        [
            *((f"step {cause.step}", _cause(cause)) for cause in blame.causes),
            ("suspects", suspects or None),
            ("left out", with_flags(left_out) or None),
            ("withheld", withheld if blame.withheld else None),
            *fork_cautions(blame.ran_contained, blame.from_original_world),
            ("check", blame.checked_with),
            ("tried", spent + (f", with results from {blame.against}" if blame.against else "")),
        ]
    )
    name_contained(terminal, blame.contained)
    name_guards(terminal, blame.guard, blame.file_guard)
    terminal.line()
    probes = [*blame.positions, *blame.other_tests]
    if blame.confirmation:
        probes.append(blame.confirmation)
    terminal.table(("CHANGED", "PASSED", "95% INTERVAL"), map(_row, probes))
    if blame.causes:
        compare = shlex.join(["runback", "diff", blame.run, blame.causes[-1].fork])
        terminal.line(hint(f"Compare with a fork that passes: {compare}"))


def _cause(cause: Culprit) -> str:
    title = cause.name if cause.kind == "model" else formatting.call(cause.name, cause.input)
    results = cause.recorded, cause.instead
    found = first_difference(*results)
    if all(isinstance(each, dict) and each.keys() == {"tool_calls", "text"} for each in results):
        then, now = map(formatting.reply, results)
    elif found and max(len(str(each)) for each in results) > 100:
        sides = formatting.both_sides(found.expected, found.got)
        then, now = (f"{found.path}: {side}" if found.path else side for side in sides)
    else:
        then, now = map(formatting.brief, results)
    return f"{title}\n  recorded  {then}\n  instead   {now}"


def _row(probe: Probe) -> list[str]:
    alone = " and ".join(map(str, probe.alone))
    if probe.step is not None:
        changed = f"from {probe.step} on ({probe.name})"
        if alone:
            changed = f"step {alone}, and {changed}"
    else:
        changed = f"step {alone}" + (f", with {probe.kept} as recorded" if probe.kept else " alone")
    passes = probe.passes
    interval = f"{passes.low:.0%} to {passes.high:.0%}" if passes.of else "not known"
    return [changed, f"{passes.count} of {passes.of}", interval]
