from __future__ import annotations

import shlex
import sys
from collections import Counter
from functools import partial

import click

from runback.cli import options
from runback.cli.hints import hint, print_next_step
from runback.cli.terminal import Terminal, text, word
from runback.cli.verdicts import EXIT_CODES
from runback.query import formatting
from runback.reports import next_steps
from runback.reports.claims import Claim, Claims
from runback.reports.claims.report import CAVEAT, what_was_checked

_INDENT = len("unverifiable") + 2


@click.command("claims")
@options.run_argument("run")
@click.option(
    "--live",
    is_flag=True,
    help="Also run each read for real, and check the claims against the live results.",
)
@options.yes_option
@options.json_option
@options.store_option
@options.command_argument
def command(run: str, live: bool, yes: bool, as_json: bool, words: tuple[str, ...]) -> int:
    """Check the agent's final answer against its tool results (a heuristic).

    It also checks each call of runback.claim(). Other turns are not checked.

    Exits with 0 if every claim is a match, with 1 if any is drift, and otherwise with 3.

    \b
    Examples:  runback claims last
               runback claims last --live
    """
    check = partial(options.journal().claims, run, live=live, command=words, stdout=sys.stderr)
    claims = options.with_consent(check, yes=yes)
    if as_json:
        options.print_json(claims.to_json())
    else:
        _report(Terminal(), claims)
    return EXIT_CODES[claims.verdict]


def _report(terminal: Terminal, claims: Claims) -> None:
    counts = Counter(claim.verdict for claim in claims.claims)
    tally = ", ".join(f"{counts[verdict]} {verdict}" for verdict in EXIT_CODES if counts[verdict])
    title = text(f"Claims of {claims.run}: ", "bold")
    terminal.line(title, word(claims.verdict, "bold"), f" ({tally or 'nothing to check'})")
    print_next_step(terminal, next_steps.after_claims(claims))
    terminal.line(text(what_was_checked(claims), "dim"))
    terminal.line(text(CAVEAT, "dim"), "\n")
    for claim in claims.claims:
        _claim(terminal, claim)
    if not claims.claims:
        terminal.line("The run has no claim(), and no amount, id, date, quotation or action.")
    if any(claim.evidence for claim in claims.claims):
        show = f"See a step with: runback show {shlex.quote(claims.run)} STEP"
        terminal.line("\n", hint(show))


def _claim(terminal: Terminal, claim: Claim) -> None:
    gap = " " * (_INDENT - len(claim.verdict))
    margin = " " * _INDENT
    said = text(formatting.one_line(claim.text), "bold")
    terminal.line(word(claim.verdict), gap, said, text(f"  ({claim.kind})", "dim"))
    terminal.line(margin, formatting.one_line(claim.reason))
    if found := claim.evidence:
        value = found.status if found.path == "status" else found.value
        shown = "" if value is None else f" = {formatting.brief(value, 60)}"
        terminal.line(margin, text(f"{found.path}{shown}  {found.hash or '':.19}".strip(), "dim"))
