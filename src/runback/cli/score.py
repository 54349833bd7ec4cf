from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import Any

import click

from runback.cli import options
from runback.cli.hints import print_next_step
from runback.cli.styled import Text
from runback.cli.terminal import Terminal, text
from runback.cli.verdicts import EXIT_CODES
from runback.core.errors import Error
from runback.core.scores import Score, score_text
from runback.experiments import checks
from runback.experiments.scoring import JOBS, Scoring
from runback.journal import store_of
from runback.query import formatting
from runback.query.cost import total
from runback.query.selection import filter_of, select

_SHOWN = 5
_HELP_HINT = "See: runback score --help"


# A negative number is a value, and not an unknown option.
@click.command("score", context_settings={"ignore_unknown_options": True})
@options.run_argument("words", nargs=-1, metavar="[RUN] [NAME=VALUE]")
@click.option("--step", metavar="STEP", help="Score this step instead of the whole run.")
@click.option("--reason", metavar="TEXT", help="Say why you give the score.")
@click.option("--by", metavar="NAME", help="Record this giver. The default is your login name.")
@click.option("--file", metavar="FILE", help="Add the scores in this CSV or JSON Lines file.")
@options.check_option
@click.option(
    "--name", "score_name", metavar="NAME", help="Name the scores of a check, or of a file."
)
@click.option(
    "--jobs",
    type=click.IntRange(1, 256),
    metavar="N",
    help=f"Check this many runs at once. The default is {JOBS}.",
)
@click.option("--yes", is_flag=True, help="Start a judge without asking about its cost.")
@options.filter_options
@options.json_option
@options.store_option
def command(
    words: tuple[str, ...],
    step: str | None,
    reason: str | None,
    by: str | None,
    file: str | None,
    check: checks.CheckSpec | None,
    score_name: str | None,
    conditions: dict[str, Any],
    yes: bool,
    as_json: bool,
    **limits: Any,
) -> int:
    """Score runs by hand, from a file, or with a check.

    A value is a number, pass or fail, or a label. A check scores the runs that you name, or else
    those that the filter selects. With only a run, this lists every score that it was ever given.

    \b
    Examples:  runback score last correct=fail --reason 'Refunded twice'
               runback score --file labels.csv
               runback score --check 'python check.py' --name refunded --since 7d
    """
    for word in words:
        if word.startswith("-") and not word[1:].lstrip(".")[:1].isdigit():
            raise click.NoSuchOption(word, ctx=click.get_current_context())
    journal = options.journal()
    by_hand = {"--step": step, "--reason": reason}
    if check:
        _refuse("--check", {**by_hand, "--file": file, "--by": by})
        runs = _runs_to_check(words, conditions)
        if check.judge:
            _confirm_cost(check, runs, asks=not yes)
        return _report(journal.score_runs(runs, check=check, name=score_name, **limits), as_json)
    if conditions:
        raise Error("A filter selects the runs for a check.", "Add --check, or name one run.")

    if file:
        _refuse("--file", {**by_hand, "a run": words or None})
        scores = journal.score_file(file, name=score_name, by=by)
        runs_scored = formatting.count(len({score.run for score in scores}), "run")
        done = f"Added {formatting.count(len(scores), 'score')} to {runs_scored}."
    elif len(words) == 1 and not (score_name or step or reason or by):
        _list(journal.scores(words[0], history=True), as_json)
        return 0
    else:
        name, value = _name_and_value(words, score_name)
        scores = [journal.score(words[0], name, value, step=step, by=by, reason=reason)]
        done = _confirmation(scores[0])
    if as_json:
        options.print_json({"scores": [score.to_json() for score in scores]})
    else:
        Terminal().line(done)
    return 0


def _refuse(flag: str, others: dict[str, object]) -> None:
    for other, value in others.items():
        if value is not None:
            raise Error(f"{flag} cannot be used with {other}.", _HELP_HINT)


def _name_and_value(words: Sequence[str], name: str | None) -> tuple[str, str]:
    """Accepts `NAME=VALUE`, `NAME VALUE`, or a value whose name was given as an option."""
    given = [name, *words[1:]] if name else list(words[1:])
    if len(given) == 1:
        given = given[0].split("=", 1)
    if not words or len(given) != 2 or "=" in given[0]:
        raise Error(
            "Give a run and one score, or --file, or --check.",
            "For example: runback score last reward=1",
        )
    return given[0], given[1]


def _confirmation(score: Score) -> str:
    subject = f"Step {score.step} of run {score.run}" if score.step else f"Run {score.run}"
    ending = ", so the run counts as failed." if score.is_failing else "."
    return f"{subject} has the score {score_text(score)}{ending}"


def _list(scores: Sequence[Score], as_json: bool) -> None:
    if as_json:
        options.print_json({"scores": [score.to_json() for score in scores]})
        return
    if not scores:
        Terminal(stderr=True).line("The run has no score.")
        return
    rows: list[list[Text | str]] = [
        [
            f"{score.time.astimezone():%Y-%m-%d %H:%M:%S}",
            str(score.step or ""),
            text(score_text(score), "red" if score.is_failing else ""),
            formatting.giver(score),
            " ".join((score.reason or "").split()),
        ]
        for score in scores
    ]
    Terminal().table(("GIVEN", "STEP", "SCORE", "BY", "REASON"), rows)


def _runs_to_check(named: Sequence[str], conditions: dict[str, Any]) -> list[str]:
    if named and conditions:
        raise Error("Runs were named, and also selected by a filter.", "Leave out one of the two.")
    store = store_of(options.journal())
    return list(named) or [run.id for run in select(store, filter_of(conditions))]


def _confirm_cost(check: checks.CheckSpec, runs: Sequence[str], *, asks: bool) -> None:
    journal = options.journal()
    estimates = (checks.estimate(check, store_of(journal), journal.show(run).id) for run in runs)
    cost = total(estimates).cost
    price = "at a cost that is not known" if cost is None else f"for about {cost:,.4f}"
    Terminal(stderr=True).line(f"A model judges {formatting.count(len(runs), 'run')}, {price}.")
    options.confirm_spending(asks=asks)


def _report(scoring: Scoring, as_json: bool) -> int:
    if as_json:
        options.print_json(scoring.to_json())
    else:
        terminal = Terminal()
        scored = formatting.count(scoring.passed + scoring.failed, "run")
        counts = f"{scoring.passed:,} passed and {scoring.failed:,} failed"
        terminal.line(f"Gave {scored} the score {scoring.name}: {counts}.")
        unscored = [each for each in scoring.runs if each.verdict == "unverifiable"]
        if unscored:
            terminal.line(text(f"{formatting.count(len(unscored), 'run')} got no score:", "yellow"))
            terminal.fields((each.run, each.reason) for each in unscored[:_SHOWN])
        if len(unscored) > _SHOWN:
            terminal.line(text("  For the others, use --json.", "dim"))
        if scoring.failed:
            condition = shlex.quote(f"{scoring.name}=fail")
            print_next_step(terminal, f"runback runs --score {condition}")
    return 0 if scoring.passed or scoring.failed else EXIT_CODES["unverifiable"]
