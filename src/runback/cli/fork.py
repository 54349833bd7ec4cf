from __future__ import annotations

import shlex
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import click
from rich.text import Text

from runback.cli import options
from runback.cli.changes import CONFOUNDED, change_options
from runback.cli.hints import hint, with_flags
from runback.cli.terminal import Terminal, join, text, word
from runback.cli.verdicts import EXIT_CODES, explain, name_contained, name_guards
from runback.core.codec import Tree
from runback.experiments.fork import Contrast, Fork
from runback.query import formatting
from runback.query.intervals import Shift
from runback.query.summaries import in_words, some_of


@click.command("fork")
@options.run_argument("run")
@click.option("--at", required=True, metavar="STEP", help="Branch off just before this step.")
@change_options
@click.option("--samples", type=click.IntRange(1, 10**5), metavar="N", help="Forks in each arm.")
@options.check_options
@options.checkpoint_option
@options.yes_option
@options.json_option
@options.store_option
@options.command_argument
def command(
    run: str,
    changes: dict[str, Any],
    yes: bool,
    as_json: bool,
    words: tuple[str, ...],
    **given: Any,
) -> int:
    """Replay up to a step, change one thing, go on, and compare.

    STEP is a number or a name: 14, refund, refund#2. New model calls and reads are live. An
    unlabelled tool runs contained. Any other new effect is simulated if it can be, or withheld.

    \b
    Examples:  runback fork last --at get_policy --result '{"days": 30}'
               runback fork last --at get_policy --tool get_policy=fixes:get_policy
               runback fork last --at 15 --model gpt-5 --samples 20
    """
    output = options.agent_output(as_json)
    branch = partial(options.journal().fork, run, command=words, stdout=output, **given, **changes)
    consent = {"yes": yes}

    def make(*, yes: bool, reads: Sequence[str] = ()) -> Fork:
        consent["yes"] = yes
        return branch(yes=yes, reads=reads)

    fork = options.with_consent(make, yes=yes)
    if given["from_checkpoint"] and fork.held["from_checkpoint"] is None:
        Terminal(stderr=True).line(
            "The agent did not call runback.restore(), so it ran from the top."
        )
    if as_json:
        options.print_json(fork.to_json())
    else:
        _report(Terminal(stderr=True), fork)
        reads: list[str] = []
        while name := _read_to_go_on_with(fork, reads):
            reads.append(name)
            fork = make(yes=consent["yes"], reads=reads)
            _report(Terminal(stderr=True), fork)
    if fork.first_mismatch:
        return EXIT_CODES["drift"]
    is_cut_short = fork.status in ("stopped", "interrupted") and not fork.withheld
    is_unjudged = not fork.samples["outcome"]["changed"]["of"] if fork.samples else is_cut_short
    return EXIT_CODES["unverifiable"] if is_unjudged else 0


def _read_to_go_on_with(fork: Fork, reads: list[str]) -> str | None:
    """Asks on a terminal whether the tool that was withheld only reads."""
    names = [
        each["name"] for each in fork.withheld if each["setting"] and each["name"] not in reads
    ]
    if not (names and options.can_ask()) or fork.samples:
        return None
    Terminal(stderr=True).line(
        f"If {names[0]} only reads, the fork can be made again with it running for real."
    )
    return names[0] if click.confirm("Does it only read?", err=True) else None


def _report(terminal: Terminal, fork: Fork) -> None:
    title = f"Fork {fork.id} of {fork.parent}, at step {fork.at}"
    terminal.line(text(title, "bold"), "  ", word(fork.status))
    if fork.first_mismatch:
        terminal.line("The agent left the recording before it got there.")
        explain(terminal, fork.first_mismatch, fork.gaps)
        name_contained(terminal, fork.contained)
        return name_guards(terminal, fork.guard, fork.file_guard)
    saved = fork.saved
    calls = formatting.count(saved["model_calls"], "model call")
    tokens = f"; {formatting.tokens(saved)}" if saved["model_calls"] else ""
    terminal.fields(
        [
            ("held constant", _held(fork)),
            ("changed before", "\n".join(map(formatting.change, fork.held["kept"])) or None),
            ("changed", "\n".join(_changes(fork))),
            ("next decision", _contrast(fork.next_decision, formatting.decision)),
            (
                "effects",
                _contrast(fork.effects, formatting.effects) if _has_effects(fork) else None,
            ),
            ("outcome", _contrast(fork.outcome, formatting.outcome)),
            ("ran contained", _ran_contained(fork) if fork.ran_contained else None),
            ("withheld", _withheld(fork) if fork.withheld else None),
            ("caution", _caution(fork.from_original_world) if fork.from_original_world else None),
            ("check", _checked(fork.check) if fork.check else None),
            (
                "saved",
                f"{calls} and {formatting.count(saved['other_calls'], 'other call')}{tokens}",
            ),
        ]
    )
    explain(terminal, None, fork.gaps)
    name_contained(terminal, fork.contained)
    name_guards(terminal, fork.guard, fork.file_guard)
    if fork.samples:
        return _report_samples(terminal, fork.samples)
    compare = shlex.join(["runback", "diff", fork.parent, fork.id])
    return terminal.line(
        hint(f"One fork is one sample: see --samples. Compare the runs with: {compare}")
    )


def _ran_contained(fork: Fork) -> str:
    names = some_of(list(dict.fromkeys(each["name"] for each in fork.ran_contained)))
    steps = in_words([each["step"] for each in fork.ran_contained])
    files = "today's files"
    if fork.ran_contained[0]["files"] == "scratch":
        files = "a scratch copy of the workspace, and today's files beside it"
    return f"{names} ({steps}) met {files}, had no network, and changed nothing real"


def _withheld(fork: Fork) -> str:
    lines = [f"{formatting.called(each)}, step {each['step']}" for each in fork.withheld]
    if reason := next((each["reason"] for each in fork.withheld), None):
        advice = f"It {reason}, and a fork does not wait. To go on, fork again there with --result."
        return "\n".join([*lines, advice])
    first = fork.withheld[0]
    if first["cause"]:
        lines.append(f"It {with_flags(first['cause'])}.")
    if first["setting"]:
        lines.append(f"If it only reads, put this line {first['setting_place']}:")
        lines.append(f"  {first['setting']}")
        lines.append("Otherwise, replace it with --tool, or pass --allow-effects.")
    else:
        lines.append(
            "To go on, give the effect a simulate= function or --tool, or pass --allow-effects."
        )
    return "\n".join(lines)


def _caution(steps: Sequence[int]) -> str:
    return (
        f"{formatting.count(len(steps), 'result')} from the original world ({in_words(steps)}): "
        "served from the recording after the fork's effects or files had parted from it"
    )


def _checked(check: dict[str, Any]) -> str:
    reason = f" ({with_flags(check['reason'])})" if check["reason"] else ""
    return f"{check['before']} before, {check['after']} after{reason}"


def _report_samples(terminal: Terminal, samples: dict[str, Any]) -> None:
    def share(rate: dict[str, Any]) -> str:
        if not rate["of"]:
            return "none judged"
        return f"{rate['count']} of {rate['of']} ({rate['low']:.0%} to {rate['high']:.0%})"

    count = formatting.count(samples["count"], "sample")
    beside = "" if samples["no_control"] else ", each beside a control with nothing changed"
    title = f"\nThat is the first of {count}{beside}: "
    terminal.line(title, word(samples["verdict"], "bold"))
    names = {"decision": "decision differs", "outcome": "outcome differs", "passes": "check passes"}
    rows = (
        [
            label,
            share(each["changed"]),
            share(each["control"]),
            formatting.shift(Shift(**each["difference"])),
        ]
        for name, label in names.items()
        if (each := samples[name])
    )
    terminal.table(("", "CHANGED", "CONTROL", "DIFFERENCE"), rows)
    for reason, number in samples["unverifiable"].items():
        terminal.line(text(f"Left out, {number}: ", "yellow"), with_flags(reason))
    if samples["no_control"]:
        terminal.line(text("No control: ", "yellow"), f"{with_flags(samples['no_control'])}.")


def _held(fork: Fork) -> str:
    steps, served = fork.held["steps"], len(fork.held["served"])
    held = [f"steps 1 to {steps}" if steps > 1 else "step 1"] if steps else []
    held += [f"{formatting.count(served, 'later answer')} from the recording"] if served else []
    code = {True: "the code", False: "", None: "(whether the code is the same is not known)"}
    return ", ".join(filter(None, [*held, code[fork.held["code"]]])) or "nothing"


def _changes(fork: Fork) -> list[str]:
    lines = []
    for change in fork.changed:
        what = formatting.change(change)
        steps = change["steps"]
        lines.append(f"{what} ({f'step {steps[0]}' if len(steps) == 1 else f'{len(steps)} steps'})")
    lines += [f"the code: {', '.join(fork.changed_files)}"] if fork.changed_files else []
    lines += [f"no longer {formatting.change(lost)}: give it again" for lost in fork.held["lost"]]
    return [*lines, CONFOUNDED] if fork.confounded else lines


def _has_effects(fork: Fork) -> bool:
    return bool(fork.effects.before or fork.effects.after)


def _contrast(contrast: Contrast, phrase: Callable[[Tree], str]) -> Text:
    before, after = phrase(contrast.before), phrase(contrast.after)
    if not (contrast.changed or contrast.is_compared):
        return join(word("unknown", "bold"), ": its content is not kept")
    if not contrast.changed:
        return join(text("unchanged: ", "bold"), after)
    lines = text("\n  before  ", "dim"), before, text("\n  after   ", "dim"), text(after, "bold")
    return join(word("changed", "bold"), *lines)
