from __future__ import annotations

import shlex
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import click

from runback.cli import options
from runback.cli.changes import CONFOUNDED, change_options
from runback.cli.hints import hint, with_flags
from runback.cli.styled import Text
from runback.cli.terminal import Terminal, join, text, word
from runback.cli.verdicts import EXIT_CODES, explain, name_contained, name_guards
from runback.core.codec import Tree
from runback.core.compare.difference import ABSENT
from runback.core.log.diagnostics import ConversationUse
from runback.experiments.diff.steps import compare_outcomes
from runback.experiments.fork import Contrast, Fork
from runback.query import formatting
from runback.query.intervals import Shift
from runback.query.summaries import in_words, some_of


@click.command("fork")
@options.run_argument("run")
@click.option(
    "--at", metavar="STEP", help="Fork just before this step. With --fresh, the default is 1."
)
@change_options
@click.option(
    "--fault",
    metavar="KIND",
    help="Give the step a fault, such as timeout, 500 or lost_answer, as a sweep does.",
)
@click.option(
    "--samples",
    type=click.IntRange(1, 10**5),
    metavar="N",
    help="Run N forks with the change and N without, and compare them.",
)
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
    """Replay a run up to a step, change one thing, and see what the agent does.

    STEP is a number or a name, such as 14, refund or refund#2. After that step, new model calls
    and reads run for real. A tool that is not marked as a read or an effect runs contained: it has
    no network, and cannot change real files. Any other new effect is simulated if it has a
    simulate= function. Otherwise it is withheld, and the fork stops.

    \b
    Examples:  runback fork last --at get_policy --result '{"days": 30}'
               runback fork last --at get_policy --tool get_policy=fixes:get_policy
               runback fork last --at 15 --model gpt-5 --samples 20
               runback fork last --fresh
               runback fork IMPORTED -- python agent.py {input}
    """
    output = options.agent_output(as_json)
    branch = partial(options.journal().fork, run, command=words, stdout=output, **given, **changes)
    has_consent = yes

    def make(*, yes: bool, reads: Sequence[str] = ()) -> Fork:
        nonlocal has_consent
        has_consent = yes
        return branch(yes=yes, reads=reads)

    fork = options.with_consent(make, yes=yes)
    if given["from_checkpoint"] and fork.held["from_checkpoint"] is None:
        Terminal(stderr=True).line(
            "The agent did not call runback.restore(), so it ran from the start."
        )
    if as_json:
        options.print_json(fork.to_json())
    else:
        _report(Terminal(stderr=True), fork)
        reads: list[str] = []
        while name := _confirm_read(fork, reads):
            reads.append(name)
            fork = make(yes=has_consent, reads=reads)
            _report(Terminal(stderr=True), fork)
    if fork.first_mismatch:
        return EXIT_CODES["drift"]
    is_interrupted = fork.status in ("stopped", "interrupted") and not fork.withheld
    is_judged = fork.samples["outcome"]["changed"]["of"] if fork.samples else not is_interrupted
    return 0 if is_judged else EXIT_CODES["unverifiable"]


def _confirm_read(fork: Fork, reads: list[str]) -> str | None:
    """Asks on a terminal whether the withheld tool only reads. If so, returns its name."""
    names = [
        each["name"] for each in fork.withheld if each["setting"] and each["name"] not in reads
    ]
    if not (names and options.can_ask()) or fork.samples:
        return None
    Terminal(stderr=True).line(
        f"If {names[0]} only reads, Runback can repeat the fork and run that tool for real."
    )
    return names[0] if click.confirm("Does it only read?", err=True) else None


def _report(terminal: Terminal, fork: Fork) -> None:
    title = f"Fork {fork.id} of {fork.parent}, at step {fork.at}"
    terminal.line(text(title, "bold"), "  ", word(fork.status))
    if fork.first_mismatch:
        terminal.line("The agent diverged from the recording before it reached that step.")
    else:
        terminal.fields(_fields(fork))
    explain(terminal, fork.first_mismatch, fork.gaps)
    name_contained(terminal, fork.contained)
    name_guards(terminal, fork.guard, fork.file_guard)
    if fork.first_mismatch:
        return
    if fork.samples:
        _report_samples(terminal, fork.samples)
        return
    compare = shlex.join(["runback", "diff", fork.parent, fork.id])
    # Samples would leave out every fork that ends like this one.
    if not (fork.model_failure or any(gap.kind == "file" for gap in fork.gaps)):
        terminal.line(
            hint("A model may answer differently each time. To run many forks, add --samples N.")
        )
    terminal.line(hint(f"Compare the runs with: {compare}"))


def _fields(fork: Fork) -> Iterator[tuple[str, Text | str]]:
    yield "held constant", _held(fork)
    if fork.held["kept"]:
        yield "changed before", "\n".join(map(formatting.change, fork.held["kept"]))
    yield "changed", "\n".join(_changes(fork))
    if fork.conversation:
        yield "conversation", _conversation(fork.conversation)
    if fork.repeated_at:
        yield "note", _repeated(fork.at, fork.repeated_at)
    failure = fork.model_failure

    def unless_failed(contrast: Contrast, line: Text) -> Text:
        if not failure or contrast.changed or contrast.is_compared:
            return line
        cause = f", because the model call (step {failure['step']}) failed"
        return join(word("unknown", "bold"), cause)

    decision = _contrast(fork.next_decision, formatting.decision)
    yield "next decision", unless_failed(fork.next_decision, decision)
    if failure:
        yield "model failed", _model_failure(failure)
    if (fork.effects.before or fork.effects.after) and not fork.fault:
        yield "effects", unless_failed(fork.effects, _effects(fork))
    if fork.conversation:
        yield "outcome", formatting.outcome(fork.outcome.after)
    else:
        yield "outcome", unless_failed(fork.outcome, _outcome(fork.outcome))
    if fork.ran_contained:
        yield "ran contained", _ran_contained(fork)
    if fork.fault:
        yield from _fault_fields(fork.fault)
    elif fork.withheld:
        yield "withheld", _withheld(fork)
    if fork.from_original_world and not fork.fault:
        yield "caution", _caution(fork.from_original_world)
    if fork.check:
        yield "check", _checked(fork.check, fork.checked_with)
    elif fork.checked_with:
        yield "check", fork.checked_with
    yield "reused", _reused(fork.saved)


def _conversation(use: ConversationUse) -> str:
    turns = formatting.count(use.turns, "user turn")
    results = formatting.count(use.results, "tool result")
    supplied = f"supplied {use.turns_supplied} of {turns} and {use.results_supplied} of {results}"
    if use.left_at is None:
        return f"{supplied}\nThe agent asked for nothing that the trace could not answer."
    return f"{supplied}\nIt left the trace at step {use.left_at}: {use.reason}."


def _fault_fields(fault: dict[str, Any]) -> Iterator[tuple[str, str]]:
    entries = [f"step {each['step']}, {each['name']}: {each['status']}" for each in fault["ledger"]]
    yield "ledger", "\n".join(entries) or "no effect would have taken place"
    for each in fault["findings"]:
        lines = [f"{each['kind']}: {each['summary']}", each["place"], each["cure"]]
        yield "finding", "\n".join(filter(None, lines))
    if fault["not_covered"]:
        yield "not covered", with_flags(fault["not_covered"])


def _repeated(asked: int, again: int) -> str:
    return (
        f"In the recording, step {asked} only ended in an interrupt, to ask a person.\n"
        f"The call was made again with the answer at step {again}. To fork there: --at {again}"
    )


def _model_failure(failure: dict[str, Any]) -> str:
    return (
        f"step {failure['step']}: {failure['reason']}\n"
        "A fork calls the model for real. Check its address, your API key and the request, and "
        "fork again."
    )


def _reused(saved: dict[str, Any]) -> str:
    model_calls = formatting.count(saved["model_calls"], "model call")
    other_calls = formatting.count(saved["other_calls"], "other call")
    tokens = f"; {formatting.tokens(saved)}" if saved["model_calls"] else ""
    return f"{model_calls} and {other_calls} from the recording{tokens}"


def _ran_contained(fork: Fork) -> str:
    names = some_of(list(dict.fromkeys(each["name"] for each in fork.ran_contained)))
    steps = in_words([each["step"] for each in fork.ran_contained])
    files = "the current files"
    if fork.ran_contained[0]["files"] == "scratch":
        files = "a scratch copy of the workspace and the current files outside it"
    return f"{names} ({steps}) saw {files}, made no connection of its own, and changed nothing real"


def _withheld(fork: Fork) -> str:
    lines = [f"{formatting.called(each)}, step {each['step']}" for each in fork.withheld]
    first = fork.withheld[0]
    if first["reason"]:
        lines.append(f"The call {first['reason']}, and a fork does not wait for a person.")
        lines.append("To continue, fork again at that step with --result.")
        return "\n".join(lines)
    is_fresh = any(part["change"] == "fresh" for part in fork.changed)
    allow = "" if is_fresh or fork.conversation else ", or pass --allow-effects"
    if first["cause"]:
        lines.append(f"It {with_flags(first['cause'])}.")
    if first["setting"]:
        lines.append(f"If it only reads, put this line {first['setting_place']}:")
        lines.append(f"  {first['setting']}")
        lines.append(f"Otherwise, replace it with --tool{allow}.")
    else:
        lines.append(f"To continue, give the effect a simulate= function or --tool{allow}.")
    return "\n".join(lines)


def _caution(steps: Sequence[int]) -> str:
    return (
        f"{formatting.count(len(steps), 'result')} may be stale ({in_words(steps)}): "
        "the fork had already changed its effects or files, but reused what was recorded.\n"
        "To run such a read again, add --refresh NAME."
    )


def _checked(check: dict[str, Any], label: str | None) -> str:
    reason = f" ({check['reason']})" if check["reason"] else ""
    lines = [f"{check['before']} before, {check['after']} after{reason}", f"by {label}"]
    if check.get("steps"):
        lines.append(f"The judge, citing {in_words(check['steps'])}: {check['explanation']}")
    return "\n".join(lines)


def _report_samples(terminal: Terminal, samples: dict[str, Any]) -> None:
    def share(rate: dict[str, Any]) -> str:
        if not rate["of"]:
            return "none judged"
        return f"{rate['count']} of {rate['of']} ({rate['low']:.0%} to {rate['high']:.0%})"

    count = formatting.count(samples["count"], "sample")
    beside = "" if samples["no_control"] else ", each paired with a control with nothing changed"
    title = f"\nThe fork above is the first of {count}{beside}: "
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
    steps = fork.held["steps"]
    replayed = len(fork.held["served"])
    held = []
    if steps:
        held.append(f"steps 1 to {steps}" if steps > 1 else "step 1")
    if replayed:
        held.append(f"{formatting.count(replayed, 'later result')} from the recording")
    if fork.held["code"]:
        held.append("the code")
    listed = ", ".join(held) or "nothing"
    if fork.held["code"] is None:
        return f"{listed} (whether the code is the same is not known)"
    return listed


def _changes(fork: Fork) -> list[str]:
    lines = []
    for change in fork.changed:
        steps = change["steps"]
        if change["change"] == "code":
            lines.append(_changed_code(fork, steps))
        else:
            lines.append(f"{formatting.change(change)} ({in_words(steps) if steps else 'no step'})")
    if fork.changed_files and all(change["change"] != "code" for change in fork.changed):
        lines.append(f"the code: {', '.join(fork.changed_files)}")
    for lost in fork.held["lost"]:
        lines.append(f"no longer {formatting.change(lost)}: give it again")
    if fork.confounded:
        lines.append(CONFOUNDED)
    return lines


def _changed_code(fork: Fork, steps: Sequence[int]) -> str:
    files = f" in {', '.join(fork.changed_files)}" if fork.changed_files else ""
    withheld = {each["step"] for each in fork.withheld}
    ran = [step for step in steps if step not in withheld]
    which = in_words(ran) if ran else "no step"
    return f"the code{files}, to the current version ({which} ran again)"


def _contrast(contrast: Contrast, phrase: Callable[[Tree], str]) -> Text:
    before, after = phrase(contrast.before), phrase(contrast.after)
    if not (contrast.changed or contrast.is_compared):
        return join(word("unknown", "bold"), ": its content is not stored")
    if not contrast.changed:
        return join(text("unchanged: ", "bold"), after)
    return join(word("changed", "bold"), _sides(before, after))


def _sides(before: str, after: str) -> Text:
    lines = text("\n  before  ", "dim"), before, text("\n  after   ", "dim"), text(after, "bold")
    return join(*lines)


def _effects(fork: Fork) -> Text:
    effects = fork.effects
    calls = formatting.effects(effects.after)
    if fork.effect_differences:
        title = text("same calls, with other results or writes: ", "bold")
        sides = [_sides(*formatting.effect_difference(each)) for each in fork.effect_differences]
        return join(title, calls, *sides)
    if effects.is_compared and not effects.changed:
        return join(text("same calls: ", "bold"), calls)
    return _contrast(effects, formatting.effects)


def _outcome(outcome: Contrast) -> Text:
    """Shows the part that differs, if the usual summaries of both outcomes would be alike."""
    before, after = outcome.before, outcome.after
    found = compare_outcomes(before, after) if outcome.changed else None
    if found is None or formatting.outcome(before) != formatting.outcome(after):
        return _contrast(outcome, formatting.outcome)
    if found.path == "stdout":
        place, expected, got = _changed_line(before.get("stdout", ""), after.get("stdout", ""))
    else:
        place, expected, got = found.path, found.expected, found.got
    sides = _sides(*formatting.both_sides(expected, got))
    return join(word("changed", "bold"), f", at {place}", sides)


def _changed_line(before: str, after: str) -> tuple[str, Tree, Tree]:
    """Returns the last printed line if that differs, and otherwise the first line that does."""
    last_before, last_after = (side.strip().rpartition("\n")[2] for side in (before, after))
    if last_before != last_after:
        return "the last printed line", last_before, last_after
    pairs = zip_longest(before.split("\n"), after.split("\n"), fillvalue=ABSENT)
    for number, (expected, got) in enumerate(pairs, 1):
        if expected != got:
            return f"printed line {number}", expected, got
    return "stdout", before, after
